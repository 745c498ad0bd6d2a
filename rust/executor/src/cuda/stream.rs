//! Streams and events that are destroyed when they are dropped.

use std::any::Any;
use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use ferry_core::Result;

use super::context::Context;
use super::driver::{cuda, output};
use crate::backend::Mark;

/// A handle of the driver's, and the call that destroys it.
pub struct Owned<T: Copy> {
    pub context: &'static Context,
    pub raw: T,
    pub destroy: unsafe fn(T) -> CUresult,
}

// SAFETY: the driver's handles may be used from any thread, and the device's lock orders the uses.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the handle is this value's own, and the driver lets queued work finish.
            unsafe { (self.destroy)(self.raw) };
        }
    }
}

pub type Stream = Owned<sys::CUstream>;
pub type Event = Owned<sys::CUevent>;

impl Stream {
    /// A stream that someone else owns, and that is not destroyed on drop.
    pub fn borrowed(context: &'static Context, raw: sys::CUstream) -> Self {
        Self { context, raw, destroy: |_| CUresult::CUDA_SUCCESS }
    }

    pub fn new(context: &'static Context, urgent: bool) -> Result<Self> {
        let _entered = context.enter()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // The driver clamps a priority to its range.
        let priority = if urgent { i32::MIN } else { 0 };
        // SAFETY: the call writes through the pointer that it is given.
        let raw = unsafe { output(|raw| cuda!(cuStreamCreateWithPriority(raw, flags, priority)))? };
        Ok(Self { context, raw, destroy: sys::cuStreamDestroy_v2 })
    }

    pub fn record(&self) -> Result<Event> {
        let _entered = self.context.enter()?;
        // SAFETY: the first call writes through its pointer, and both handles are alive.
        unsafe {
            let raw = output(|raw| cuda!(cuEventCreate(raw, 0)))?;
            let event = Event { context: self.context, raw, destroy: sys::cuEventDestroy_v2 };
            cuda!(cuEventRecord(raw, self.raw))?;
            Ok(event)
        }
    }

    /// The id of the capture that the stream is in, if any.
    pub fn capture(&self) -> Option<u64> {
        // The default stream is never captured, and querying it could invalidate another stream's
        // capture.
        let _entered = (!self.raw.is_null()).then(|| self.context.enter().ok())??;
        let mut id = 0;
        // SAFETY: the stream is alive, and the call writes through the pointers that are not null.
        let status = unsafe {
            output(|status| {
                cuda!(cuStreamGetCaptureInfo_v3(
                    self.raw,
                    status,
                    &mut id,
                    null_mut(),
                    null_mut(),
                    null_mut(),
                    null_mut()
                ))
            })
        };
        (status.ok()? != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE).then_some(id)
    }

    pub fn wait_for(&self, other: &Self) -> Result<()> {
        let event = other.record()?;
        let _entered = self.context.enter()?;
        // SAFETY: both handles are alive.
        unsafe { cuda!(cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }
}

impl Mark for Event {
    fn is_reached(&self) -> bool {
        // SAFETY: the event is alive.
        let query = |_entered| unsafe { sys::cuEventQuery(self.raw) };
        self.context.enter().map(query) != Ok(CUresult::CUDA_ERROR_NOT_READY)
    }

    fn time_until(&self, later: &dyn Mark) -> Result<Duration> {
        let later: &Self =
            (later as &dyn Any).downcast_ref().expect("marks of one device are alike");
        let _entered = self.context.enter()?;
        // SAFETY: both events are alive, and the second call writes through its pointer.
        let milliseconds = unsafe {
            cuda!(cuEventSynchronize(later.raw))?;
            output(|time| cuda!(cuEventElapsedTime_v2(time, self.raw, later.raw)))?
        };
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}
