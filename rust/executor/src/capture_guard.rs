//! Keeps other threads from beginning or ending a capture in the middle of a call.

use parking_lot::ReentrantMutexGuard;

use crate::device::Device;

/// While a thread holds this, no other can begin or end a capture or an overlap on the device.
///
/// A call that queues several kernels holds it, so that either all of them are captured or none is.
/// The thread that holds it may take it again.
#[must_use]
pub struct CaptureGuard<'a> {
    _lock: ReentrantMutexGuard<'a, ()>,
}

impl<'a> CaptureGuard<'a> {
    /// Waits until no other thread holds the guard of `device`.
    pub fn take(device: &'a Device) -> Self {
        Self { _lock: device.capture_lock().lock() }
    }
}
