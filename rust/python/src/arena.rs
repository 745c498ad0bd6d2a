//! Blocks of the arena, and the pluggable allocator through which torch takes one as a segment of
//! its memory pool. `ferry_ep._arena` drives them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use ferry::{Device, Tensor};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::raise;

thread_local! {
    static OFFERED: RefCell<Option<Arc<Tensor>>> = const { RefCell::new(None) };
}

/// The blocks that torch has taken, by address. Each keeps its window mapped.
static SEGMENTS: Mutex<BTreeMap<usize, Arc<Tensor>>> = Mutex::new(BTreeMap::new());

#[pyclass(frozen, module = "ferry_ep._native")]
pub struct Block(Arc<Tensor>);

impl Block {
    pub fn new(bytes: Tensor) -> Self {
        Self(Arc::new(bytes))
    }
}

#[pymethods]
impl Block {
    #[getter]
    fn address(&self) -> usize {
        self.0.as_ptr() as usize
    }

    /// Offers this block as the next segment that torch asks for on this thread, or withdraws the
    /// offer.
    fn offer(&self, is_offered: bool) {
        OFFERED.set(is_offered.then(|| self.0.clone()));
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
    let Some(block) = OFFERED.take().filter(|block| bytes <= block.rows()) else {
        return ptr::null_mut();
    };
    let address = block.as_ptr();
    SEGMENTS.lock().insert(address as usize, block);
    address
}

extern "C" fn return_segment(
    address: *mut c_void,
    _bytes: usize,
    _gpu: c_int,
    _stream: *mut c_void,
) {
    let block = SEGMENTS.lock().remove(&(address as usize));
    // Dropping the last block of a closed group waits for its device, so the lock is released
    // first.
    drop(block);
}
