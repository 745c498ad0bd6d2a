//! The CUDA executor: a stream, a second one for overlap, and graphs.
//!
//! Ranks that are threads of one process share a context, and one's kernel may be waiting for a
//! launch of another's. So nothing here waits for the whole context: there is no `cuMemFree`, no
//! use of the default stream, and no kernel that loads lazily.

pub mod driver;
mod gpu;
mod kernels;
mod memory;
mod nvshmem;
mod pinned;
mod rdma;

use std::any::Any;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use ferry_core::Result;
use ferry_core::abi::Address;

use self::driver::{Context, cuda, output};
pub use self::gpu::Gpu;
use self::memory::{Mapping, Purpose};
pub use self::nvshmem::NvshmemKernels;
use self::pinned::Pinned;
use self::rdma::RdmaMemory;
use crate::backend::{Backend, ForAdapter, Mark, Region, Replay, Work};

/// A handle of the driver's, and the call that destroys it.
struct Owned<T: Copy> {
    context: &'static Context,
    raw: T,
    destroy: unsafe fn(T) -> CUresult,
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

type Stream = Owned<sys::CUstream>;
type Event = Owned<sys::CUevent>;

impl Stream {
    fn new(context: &'static Context, urgent: bool) -> Result<Self> {
        let _entered = context.enter()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // The driver clamps a priority to its range.
        let priority = if urgent { i32::MIN } else { 0 };
        // SAFETY: the call writes through the pointer that it is given.
        let raw = unsafe { output(|raw| cuda!(cuStreamCreateWithPriority(raw, flags, priority)))? };
        Ok(Self { context, raw, destroy: sys::cuStreamDestroy_v2 })
    }

    fn record(&self) -> Result<Event> {
        let _entered = self.context.enter()?;
        // SAFETY: the first call writes through its pointer, and both handles are alive.
        unsafe {
            let raw = output(|raw| cuda!(cuEventCreate(raw, 0)))?;
            let event = Event { context: self.context, raw, destroy: sys::cuEventDestroy_v2 };
            cuda!(cuEventRecord(raw, self.raw))?;
            Ok(event)
        }
    }

    /// The id of the capture that it is in.
    fn capture(&self) -> Option<u64> {
        // The default stream is in none, and asking it could spoil another's.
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

    fn wait_for(&self, other: &Self) -> Result<()> {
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

struct Executable {
    graph: Owned<sys::CUgraphExec>,
    stream: Stream,
}

impl Replay for Executable {
    unsafe fn replay(&self) -> Result<()> {
        let _entered = self.graph.context.enter()?;
        // SAFETY: the caller vouches for the memory, and a `Graph` keeps its device alive.
        unsafe { cuda!(cuGraphLaunch(self.graph.raw, self.stream.raw)) }
    }
}

pub struct Cuda {
    main: Stream,
    side: Option<Stream>,
    forked: bool,
    /// Whether someone else can begin a capture on the main stream.
    foreign: bool,
    capturing: bool,
}

fn borrowed(context: &'static Context, raw: sys::CUstream) -> Stream {
    Stream { context, raw, destroy: |_| CUresult::CUDA_SUCCESS }
}

impl Cuda {
    pub fn new(context: &'static Context) -> Result<Self> {
        Ok(Self::with(Stream::new(context, false)?, false))
    }

    /// # Safety
    ///
    /// `stream` must belong to `context`, and outlive the result.
    pub unsafe fn on_stream(context: &'static Context, stream: sys::CUstream) -> Self {
        Self::with(borrowed(context, stream), true)
    }

    fn with(main: Stream, foreign: bool) -> Self {
        Self { main, side: None, forked: false, foreign, capturing: false }
    }

    pub fn stream(&self) -> sys::CUstream {
        self.main.raw
    }

    fn current(&self) -> &Stream {
        self.side.as_ref().filter(|_| self.forked).unwrap_or(&self.main)
    }

    fn context(&self) -> &'static Context {
        self.main.context
    }
}

impl Backend for Cuda {
    fn allocate(&self, bytes: usize, shared: bool) -> Result<(Box<dyn Region>, Option<OwnedFd>)> {
        let purpose = if shared { Purpose::Peers } else { Purpose::Own };
        let (mapping, fd) = Mapping::allocate(self.context(), bytes, purpose)?;
        Ok((Box::new(mapping), fd))
    }

    fn import(&self, fd: BorrowedFd<'_>, bytes: usize) -> Result<Box<dyn Region>> {
        Ok(Box::new(Mapping::import(self.context(), fd, bytes)?))
    }

    fn adopt(&self, region: &dyn Region) -> Result<()> {
        memory::grant(self.context(), region)
    }

    fn host_memory(&self, bytes: usize) -> Result<Box<dyn Region>> {
        Ok(Box::new(Pinned::new(self.context(), bytes)?))
    }

    fn memory_for_adapter(&self, bytes: usize) -> Result<Arc<dyn ForAdapter>> {
        Ok(Arc::new(RdmaMemory::new(self.context(), bytes)?))
    }

    fn gpu(&self) -> Option<Gpu> {
        Some(Gpu(self.context()))
    }

    unsafe fn submit(&mut self, work: &Work) -> Result<()> {
        let entered = self.context().enter()?;
        // SAFETY: the caller vouches for the memory.
        unsafe { self.context().kernels.submit(&entered, self.current().raw, work) }
    }

    unsafe fn transfer(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // A copy of pageable memory takes a buffer that all streams share, so it must not sit
        // behind a kernel that waits for a peer.
        self.synchronize()?;
        let _entered = self.context().enter()?;
        // SAFETY: the caller vouches for the memory, and the copy ends before this returns.
        unsafe { cuda!(cuMemcpyAsync(to, from, bytes, self.current().raw))? };
        self.synchronize()
    }

    fn synchronize(&self) -> Result<()> {
        let _entered = self.context().enter()?;
        // SAFETY: the stream is alive.
        unsafe { cuda!(cuStreamSynchronize(self.current().raw)) }
    }

    fn is_idle(&self) -> bool {
        // SAFETY: the stream is alive.
        let query = |_entered| unsafe { sys::cuStreamQuery(self.main.raw) };
        self.context().enter().map(query) != Ok(CUresult::CUDA_ERROR_NOT_READY)
    }

    fn mark(&self) -> Result<Box<dyn Mark>> {
        Ok(Box::new(self.current().record()?))
    }

    fn is_capturing(&self) -> bool {
        self.capturing || self.foreign && self.main.capture().is_some()
    }

    unsafe fn move_to(&mut self, stream: *mut std::ffi::c_void) -> Result<()> {
        if self.main.raw != stream.cast() {
            let next = borrowed(self.context(), stream.cast());
            if next.capture() == self.main.capture() {
                next.wait_for(&self.main)?;
            }
            self.main = next;
        }
        Ok(())
    }

    fn begin_capture(&mut self) -> Result<()> {
        let _entered = self.context().enter()?;
        // The stricter modes forbid allocation, and would bind the other ranks' threads too.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is alive.
        unsafe { cuda!(cuStreamBeginCapture_v2(self.main.raw, mode))? };
        self.capturing = true;
        Ok(())
    }

    fn end_capture(&mut self) -> Result<Box<dyn Replay>> {
        let (context, stream) = (self.context(), self.main.raw);
        let _entered = context.enter()?;
        self.capturing = false;
        // SAFETY: the handles are alive, and the calls write through their pointers.
        unsafe {
            let raw = output(|raw| cuda!(cuStreamEndCapture(stream, raw)))?;
            let recorded = Owned { context, raw, destroy: sys::cuGraphDestroy };
            let raw = output(|raw| cuda!(cuGraphInstantiateWithFlags(raw, recorded.raw, 0)))?;
            let graph = Owned { context, raw, destroy: sys::cuGraphExecDestroy };
            cuda!(cuGraphUpload(raw, stream))?;
            Ok(Box::new(Executable { graph, stream: borrowed(context, stream) }))
        }
    }

    fn fork(&mut self) -> Result<()> {
        let side = match self.side.take() {
            Some(side) => side,
            // Its blocks must find SMs while the main stream keeps the GPU full.
            None => Stream::new(self.context(), true)?,
        };
        self.side.insert(side).wait_for(&self.main)?;
        self.forked = true;
        Ok(())
    }

    fn leave_fork(&mut self) {
        self.forked = false;
    }

    fn join(&mut self) -> Result<()> {
        self.side.as_ref().map_or(Ok(()), |side| self.main.wait_for(side))
    }
}
