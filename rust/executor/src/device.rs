//! [`Device`], the handle through which a rank queues work and allocates tensors.

use std::any::Any;
use std::ffi::c_void;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt, process};

use ferry_core::{Error, Result};
use parking_lot::{Mutex, MutexGuard, ReentrantMutex};

use crate::backend::{Backend, Capabilities, DeviceKind, Mark, VirtualMemory};
use crate::cpu;
use crate::cuda::backend::Cuda;
use crate::cuda::context::Context;
use crate::cuda::driver;
use crate::cuda::gpu::Gpu;
use crate::pool::{ALIGNMENT, Block};
use crate::queue::Queue;

/// Where one rank's work runs, in order: a CUDA stream, or the calling thread.
///
/// On a GPU, calls return once their work is queued. On the CPU they return once it is done. Clones
/// share the queue, so every rank needs a device of its own, even on the same GPU.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

/// The same for two devices whose memory is the same: those of one process on one GPU, or on the
/// CPU. A forked child has another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Home {
    process: u32,
    kind: DeviceKind,
    uuid: u128,
}

struct Inner {
    capabilities: Capabilities,
    stream: usize,
    memory: Arc<dyn VirtualMemory>,
    queue: Mutex<Queue>,
    /// The lock behind `CaptureGuard`.
    capture_lock: ReentrantMutex<()>,
}

// A device stays usable after a panic, since nothing panics while the queue is half changed. The
// public `Device` is unwind-safe through this, which parking_lot's locks do not say by themselves.
impl RefUnwindSafe for Inner {}

impl Device {
    /// The CPU executor.
    pub fn cpu() -> Self {
        Self::new(Box::new(cpu::Cpu::default()), cpu::capabilities(), 0)
    }

    /// A new stream on the GPU with this number.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        let context = Context::of(ordinal)?;
        Ok(Self::on_gpu(context, Cuda::new(context)?))
    }

    /// The caller's own `CUstream` or `cudaStream_t` on the GPU with this number.
    ///
    /// If the caller captures the stream, all memory that Ferry uses meanwhile stays allocated for
    /// as long as the device lives.
    ///
    /// # Safety
    ///
    /// The stream must belong to the GPU's primary context and outlive the device. A graph that the
    /// caller captures must not outlive the device, must be replayed in the stream's order, and
    /// must have been replayed before a layout or plan made in it is used outside it.
    pub unsafe fn cuda_on_stream(ordinal: usize, stream: *mut c_void) -> Result<Self> {
        let context = Context::of(ordinal)?;
        // SAFETY: the caller's promise.
        Ok(Self::on_gpu(context, unsafe { Cuda::on_stream(context, stream.cast()) }))
    }

    /// The device that `FERRY_DEVICE` names: `cpu`, `cuda`, or by default `auto`, which is a GPU if
    /// there is one. Ranks go round the GPUs by `local_rank`.
    pub fn from_env(local_rank: usize) -> Result<Self> {
        let choice = env::var_os("FERRY_DEVICE").unwrap_or_default();
        let gpu = |count: usize| Self::cuda(local_rank % count.max(1));
        match &*choice.to_string_lossy() {
            "cpu" => Ok(Self::cpu()),
            "cuda" => gpu(Self::cuda_count()?),
            "auto" | "" => match Self::cuda_count()? {
                0 => Ok(Self::cpu()),
                count => gpu(count),
            },
            other => {
                Err(Error::invalid("FERRY_DEVICE", format!("{other:?} is not auto, cuda or cpu")))
            }
        }
    }

    /// How many GPUs are visible. Without NVIDIA's driver that is 0; a broken one is an error.
    pub fn cuda_count() -> Result<usize> {
        driver::gpu_count()
    }

    /// Which executor this is.
    pub fn kind(&self) -> DeviceKind {
        self.0.capabilities.kind
    }

    /// The GPU's product name, or "CPU".
    pub fn name(&self) -> &str {
        &self.0.capabilities.name
    }

    /// The CUDA stream on which to queue other kernels in order with Ferry's. Null on the CPU.
    pub fn stream(&self) -> *mut c_void {
        self.0.stream as *mut c_void
    }

    /// Waits for all queued work. Whether a group's calls succeeded is for the group to say.
    pub fn synchronize(&self) -> Result<()> {
        let mut queue = self.queue();
        queue.join_for_host("synchronize")?;
        queue.backend.synchronize()?;
        queue.free_closed();
        Ok(())
    }

    /// Runs `work`, waits for what it queues, and returns how long that took on the device.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let start = self.mark("time")?;
        work()?;
        start.time_until(&*self.mark("time")?)
    }

    fn on_gpu(context: &Context, backend: Cuda) -> Self {
        let stream = backend.stream() as usize;
        Self::new(Box::new(backend), context.capabilities.clone(), stream)
    }

    pub(crate) fn new(
        backend: Box<dyn Backend>,
        capabilities: Capabilities,
        stream: usize,
    ) -> Self {
        Self(Arc::new(Inner {
            capabilities,
            stream,
            memory: backend.virtual_memory(),
            queue: Mutex::new(Queue::new(backend)),
            capture_lock: ReentrantMutex::new(()),
        }))
    }

    pub(crate) fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.queue.lock()
    }

    /// Returns `None` while another thread holds the queue's lock. That can last long, because the
    /// thread may be waiting for a peer.
    pub(crate) fn try_queue(&self) -> Option<MutexGuard<'_, Queue>> {
        self.0.queue.try_lock()
    }

    pub(crate) fn capture_lock(&self) -> &ReentrantMutex<()> {
        &self.0.capture_lock
    }

    /// The hardware limits by which this device's kernels are sized.
    pub(crate) fn capabilities(&self) -> &Capabilities {
        &self.0.capabilities
    }

    /// An id that is equal for two devices of a process exactly if their work goes to the same
    /// queue.
    pub(crate) fn queue_id(&self) -> u64 {
        match self.kind() {
            DeviceKind::Cpu => Arc::as_ptr(&self.0) as u64,
            DeviceKind::Cuda => self.0.stream as u64 ^ self.0.capabilities.uuid as u64,
        }
    }

    pub(crate) fn home(&self) -> Home {
        Home { process: process::id(), kind: self.kind(), uuid: self.0.capabilities.uuid }
    }

    pub(crate) fn virtual_memory(&self) -> Arc<dyn VirtualMemory> {
        self.0.memory.clone()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn mark(&self, what: &str) -> Result<Box<dyn Mark>> {
        let mut queue = self.queue();
        queue.join_for_host(what)?;
        queue.backend.mark()
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<Block> {
        let mut queue = self.queue();
        let Some(allocator) = queue.allocator.clone().filter(|_| queue.backend.is_capturing())
        else {
            return queue.allocate(bytes, self.kind());
        };
        // The allocator is the framework's code, so it must not run under the queue's lock.
        drop(queue);
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT as usize);
        let (address, owner) = allocator(bytes)?;
        Ok(Block::borrowed(address, bytes, owner))
    }
}

impl Gpu {
    /// The GPU on which `device` runs, or `None` if it runs on the CPU.
    pub fn of(device: &Device) -> Option<Self> {
        let queue = device.queue();
        (&*queue.backend as &dyn Any).downcast_ref().map(Cuda::gpu)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("name", &self.name()).finish_non_exhaustive()
    }
}
