//! The arena and its blocks, and the pluggable allocator through which torch takes a block as a
//! segment of its memory pool. `ferry_ep._arena` drives them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use ferry::Device;
use ferry::interop::{self, ArenaBlock};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::raise;

thread_local! {
    static OFFERED: RefCell<Option<Block>> = const { RefCell::new(None) };
}

/// The blocks that torch has taken, by address. Each keeps its arena allocated.
static SEGMENTS: Mutex<BTreeMap<usize, Block>> = Mutex::new(BTreeMap::new());

/// An [`interop::Arena`], whose methods these are.
#[pyclass(frozen, module = "ferry_ep._native")]
pub struct Arena(pub Arc<interop::Arena>);

#[pymethods]
impl Arena {
    #[getter]
    fn address(&self) -> u64 {
        self.0.addresses().start
    }

    #[getter]
    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    fn take(&self, bytes: usize) -> Option<Block> {
        self.0.take(bytes).map(|block| Block { block: Arc::new(block), bytes })
    }

    fn is_safe(&self) -> bool {
        self.0.is_safe()
    }

    fn withdraw(&self) {
        self.0.withdraw();
    }
}

#[pyclass(frozen, module = "ferry_ep._native")]
#[derive(Clone)]
pub struct Block {
    block: Arc<ArenaBlock>,
    bytes: usize,
}

#[pymethods]
impl Block {
    #[getter]
    fn address(&self) -> usize {
        self.block.address() as usize
    }

    /// Offers this block as the next segment that torch asks for on this thread, or withdraws the
    /// offer.
    fn offer(&self, is_offered: bool) {
        OFFERED.set(is_offered.then(|| self.clone()));
    }
}

/// A new stream that nobody else has, and that is never destroyed. torch's own streams will not do,
/// because it hands each out again after 32 others.
#[pyfunction]
pub fn private_stream(gpu: usize) -> PyResult<usize> {
    Ok(ManuallyDrop::new(Device::cuda(gpu).map_err(raise)?).stream() as usize)
}

/// The addresses of the two functions of a pluggable allocator.
pub fn segment_functions() -> (usize, usize) {
    (take_segment as *const () as usize, return_segment as *const () as usize)
}

/// Gives torch the block on offer, or fails. If it fell back to other memory, torch would cache
/// that in the pool, and prefer it to the arena.
extern "C" fn take_segment(bytes: usize, _gpu: c_int, _stream: *mut c_void) -> *mut c_void {
    let Some(block) = OFFERED.take().filter(|block| bytes <= block.bytes) else {
        return ptr::null_mut();
    };
    let address = block.address();
    SEGMENTS.lock().insert(address, block);
    address as *mut c_void
}

extern "C" fn return_segment(
    address: *mut c_void,
    _bytes: usize,
    _gpu: c_int,
    _stream: *mut c_void,
) {
    SEGMENTS.lock().remove(&(address as usize));
}
