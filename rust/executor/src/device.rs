//! A rank's queue of work, and the memory of its ordinary tensors.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;
use std::{env, fmt, mem};

use ferry_core::{Error, Result};

use crate::backend::{Backend, Capabilities, Mark, Region, Work};
use crate::capture_guard::Turnstile;
use crate::cuda::Cuda;
use crate::cuda::driver::{self, Context};
use crate::interop::Allocator;
use crate::pool::{ALIGNMENT, Block, Pool};
use crate::{cpu, lock};

/// Small tensors share regions of this size.
const SMALLEST_REGION: usize = 32 << 20;

/// The two executors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The calling thread, over shared memory.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Cpu { "cpu" } else { "cuda" })
    }
}

/// Where one rank's work runs, in order: a CUDA stream, or the calling thread.
///
/// On a GPU, calls return once their work is queued. On the CPU they return once it is done. Clones
/// share the queue, so every rank needs a device of its own, even on the same GPU.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    capabilities: Capabilities,
    stream: usize,
    queue: Mutex<Queue>,
    turnstile: Turnstile,
}

/// Things that recorded or overlapped work uses, by their address.
pub(crate) type Kept = HashMap<usize, Arc<dyn Send + Sync>>;

pub(crate) struct Queue {
    pub backend: Box<dyn Backend>,
    heap: Vec<Arc<Pool>>,
    /// While Ferry captures a graph: whether that has been replayed, and what it uses.
    pub capture: Option<(Arc<AtomicBool>, Kept)>,
    /// Whether work goes to the second queue.
    pub forked: bool,
    /// What the second queue uses, until the main one has waited for it.
    pub overlapped: Option<Kept>,
    /// What a graph that the stream's owner captured may use, for as long as the device lives.
    foreign: Kept,
    /// The windows of closed groups, which tensors, graphs and queued work may still use.
    pub closed: Vec<Arc<dyn Region>>,
    pub allocator: Option<Arc<Allocator>>,
}

impl Queue {
    /// Keeps memory from being reused while work that is not in the main queue may touch it.
    pub fn keep(&mut self, memory: Arc<dyn Send + Sync>) {
        let key = Arc::as_ptr(&memory).cast::<()>() as usize;
        let kept = match (&mut self.capture, &mut self.overlapped) {
            (Some((_, kept)), _) => kept,
            _ if self.backend.is_capturing() => &mut self.foreign,
            (_, Some(kept)) if self.forked => kept,
            _ => return,
        };
        kept.insert(key, memory);
    }

    /// Orders what follows after overlapped work, unless it is part of that.
    pub fn join(&mut self) -> Result<()> {
        if !self.forked && self.overlapped.is_some() {
            self.backend.join()?;
            self.overlapped = None;
        }
        Ok(())
    }

    /// The same, before something that cannot be captured.
    pub fn join_for_host(&mut self, what: &str) -> Result<()> {
        if self.backend.is_capturing() {
            return Err(Error::invalid(
                what,
                "it cannot be part of a graph that is being captured",
            ));
        }
        self.join()
    }

    /// Frees the closed windows that nothing uses any more. It does not wait for the queue.
    pub fn free_closed(&mut self) {
        let may_free = !self.closed.is_empty() && self.overlapped.is_none();
        if may_free && !self.backend.is_capturing() && self.backend.is_idle() {
            self.closed.retain(|window| Arc::strong_count(window) > 1);
        }
    }

    /// # Safety
    ///
    /// As for [`Backend::submit`].
    pub unsafe fn submit(&mut self, work: &Work) -> Result<()> {
        self.join()?;
        // SAFETY: the caller's promise.
        unsafe { self.backend.submit(work) }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // The heap goes next. Groups, whose kernels wait for peers, have all gone before.
        self.forked = false;
        if self.join_for_host("dropping a device").is_ok() {
            let _ = self.backend.synchronize();
        } else {
            mem::forget((mem::take(&mut self.heap), mem::take(&mut self.closed)));
        }
    }
}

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

    fn new(backend: Box<dyn Backend>, capabilities: Capabilities, stream: usize) -> Self {
        let queue = Mutex::new(Queue {
            backend,
            heap: Vec::new(),
            capture: None,
            forked: false,
            overlapped: None,
            foreign: Kept::new(),
            closed: Vec::new(),
            allocator: None,
        });
        Self(Arc::new(Inner { capabilities, stream, queue, turnstile: Turnstile::default() }))
    }

    pub(crate) fn queue(&self) -> MutexGuard<'_, Queue> {
        lock(&self.0.queue)
    }

    /// `None` while another thread has the queue, which it may while it waits for a peer.
    pub(crate) fn try_queue(&self) -> Option<MutexGuard<'_, Queue>> {
        match self.0.queue.try_lock() {
            Ok(queue) => Some(queue),
            Err(TryLockError::Poisoned(queue)) => Some(queue.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    pub(crate) fn turnstile(&self) -> &Turnstile {
        &self.0.turnstile
    }

    /// What its kernels are sized by.
    pub(crate) fn capabilities(&self) -> &Capabilities {
        &self.0.capabilities
    }

    /// The same for two devices exactly if their work shares a queue.
    pub(crate) fn queue_id(&self) -> u64 {
        match self.kind() {
            DeviceKind::Cpu => Arc::as_ptr(&self.0) as u64,
            DeviceKind::Cuda => self.0.stream as u64 ^ self.0.capabilities.uuid as u64,
        }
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
        if let Some(block) = self.borrow_in_capture(bytes) {
            return block;
        }
        let mut queue = self.queue();
        if let Some(block) = queue.heap.iter().find_map(|pool| pool.take(bytes)) {
            return Ok(block);
        }
        // Unused regions are all too small. On a GPU, giving them back takes a wait for the queue.
        let trim = |queue: &mut Queue| {
            queue.heap.retain(|pool| Arc::strong_count(pool) > 1);
            queue.free_closed();
        };
        if self.kind() == DeviceKind::Cpu {
            trim(&mut queue);
        }
        let size = bytes.next_multiple_of(ALIGNMENT as usize).max(SMALLEST_REGION);
        let (region, _) = match queue.backend.allocate(size, false) {
            Err(Error::OutOfMemory { .. })
                if !queue.forked && queue.join_for_host("allocation").is_ok() =>
            {
                queue.backend.synchronize()?;
                trim(&mut queue);
                queue.backend.allocate(size, false)?
            }
            other => other?,
        };
        let whole = 0..region.bytes();
        let pool = Pool::new(region.into(), whole);
        queue.heap.push(pool.clone());
        Ok(pool.take(bytes).expect("the region was made for it"))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("name", &self.name()).finish_non_exhaustive()
    }
}
