//! Parts of the arena, and the allocator through which torch takes one as a segment.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use ferry::{Device, Tensor};
use pyo3::prelude::*;

use crate::errors::raise;

thread_local! {
    static OFFERED: RefCell<Option<Arc<Tensor>>> = const { RefCell::new(None) };
}

/// What torch has taken, by address. Each keeps its window mapped.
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

    /// Makes it, or nothing, the answer to this thread's next request for a segment.
    fn offer(&self, is_offered: bool) {
        OFFERED.set(is_offered.then(|| self.0.clone()));
    }
}

/// A stream that is never destroyed. torch hands each of its own out again after 32 others.
#[pyfunction]
pub fn private_stream(gpu: usize) -> PyResult<usize> {
    Ok(ManuallyDrop::new(Device::cuda(gpu).map_err(raise)?).stream() as usize)
}

/// The addresses of the two functions of a pluggable allocator.
pub fn segment_functions() -> (usize, usize) {
    (take_segment as *const () as usize, return_segment as *const () as usize)
}

/// There is nothing else to give: torch would cache other memory, and prefer it to the arena.
extern "C" fn take_segment(bytes: usize, _gpu: c_int, _stream: *mut c_void) -> *mut c_void {
    let Some(block) = OFFERED.take().filter(|block| bytes <= block.rows()) else {
        return ptr::null_mut();
    };
    let address = block.as_ptr();
    SEGMENTS.lock().unwrap_or_else(PoisonError::into_inner).insert(address as usize, block);
    address
}

extern "C" fn return_segment(
    address: *mut c_void,
    _bytes: usize,
    _gpu: c_int,
    _stream: *mut c_void,
) {
    let block = SEGMENTS.lock().unwrap_or_else(PoisonError::into_inner).remove(&(address as usize));
    // Only now, since the last block of a closed group waits for its device.
    drop(block);
}
