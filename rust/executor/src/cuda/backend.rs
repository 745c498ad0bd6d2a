//! The [`Backend`] of a GPU.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use ferry_core::Result;
use ferry_core::abi::Address;

use super::context::Context;
use super::driver::{cuda, output};
use super::gpu::Gpu;
use super::memory::{GpuMemory, Private, Purpose};
use super::pinned::Pinned;
use super::rdma::RdmaMemory;
use super::stream::{Owned, Stream};
use crate::backend::{Backend, ForAdapter, Mark, Region, Replay, VirtualMemory, Work};

/// An instantiated CUDA graph, and the stream on which it was captured.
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

/// A rank's streams on one GPU.
pub struct Cuda {
    main: Stream,
    /// The stream for overlapped work, which is made on first use.
    side: Option<Stream>,
    /// Whether work goes to `side`.
    forked: bool,
    /// Whether someone else can begin a capture on the main stream.
    foreign: bool,
    /// Whether Ferry itself is capturing the main stream.
    capturing: bool,
}

impl Cuda {
    pub fn new(context: &'static Context) -> Result<Self> {
        Ok(Self::with(Stream::new(context, false)?, false))
    }

    /// # Safety
    ///
    /// `stream` must belong to `context`, and outlive the result.
    pub unsafe fn on_stream(context: &'static Context, stream: sys::CUstream) -> Self {
        Self::with(Stream::borrowed(context, stream), true)
    }

    fn with(main: Stream, foreign: bool) -> Self {
        Self { main, side: None, forked: false, foreign, capturing: false }
    }

    pub fn stream(&self) -> sys::CUstream {
        self.main.raw
    }

    pub fn gpu(&self) -> Gpu {
        Gpu(self.context())
    }

    fn current(&self) -> &Stream {
        self.side.as_ref().filter(|_| self.forked).unwrap_or(&self.main)
    }

    fn context(&self) -> &'static Context {
        self.main.context
    }
}

impl Backend for Cuda {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Region>> {
        Ok(Box::new(Private::new(self.context(), bytes, Purpose::Own)?))
    }

    fn virtual_memory(&self) -> Arc<dyn VirtualMemory> {
        Arc::new(GpuMemory(self.context()))
    }

    fn host_memory(&self, bytes: usize) -> Result<Box<dyn Region>> {
        Ok(Box::new(Pinned::new(self.context(), bytes)?))
    }

    fn memory_for_adapter(&self, bytes: usize) -> Result<Arc<dyn ForAdapter>> {
        Ok(Arc::new(RdmaMemory::new(self.context(), bytes)?))
    }

    unsafe fn submit(&mut self, work: &Work) -> Result<()> {
        let entered = self.context().enter()?;
        // SAFETY: the caller vouches for the memory.
        unsafe { self.context().kernels.submit(&entered, self.current().raw, work) }
    }

    unsafe fn transfer(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // A copy of pageable memory goes through a buffer that all streams share. Queued behind a
        // kernel that waits for a peer, it could block that peer's copies, so wait first.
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
            let next = Stream::borrowed(self.context(), stream.cast());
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
            Ok(Box::new(Executable { graph, stream: Stream::borrowed(context, stream) }))
        }
    }

    fn fork(&mut self) -> Result<()> {
        let side = match self.side.take() {
            Some(side) => side,
            // The stream has high priority, so that its blocks get SMs while the main stream keeps
            // the GPU full.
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
