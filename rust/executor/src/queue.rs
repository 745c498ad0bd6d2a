//! The state behind a device's lock: its backend, its heap, and the memory that queued work uses.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ferry_core::abi::Address;
use ferry_core::{Error, Result};

use crate::arena::Arena;
use crate::backend::{Backend, DeviceKind, PAGE_BYTES, Region, Work};
use crate::pool::{ALIGNMENT, Block, Pool};
use crate::window::Window;

/// Small tensors share regions. Each new one doubles the heap, from a page up to this size.
const LARGEST_SHARED_REGION: usize = 32 << 20;

/// A framework's allocator. Given a size in bytes, it returns an address and a value that keeps the
/// memory allocated.
pub type Allocator = dyn Fn(usize) -> Result<(Address, Box<dyn Send + Sync>)> + Send + Sync;

/// The memory that captured or overlapped work uses, keyed by address so that each is kept once.
pub(crate) type Kept = HashMap<usize, Arc<dyn Send + Sync>>;

fn key(memory: &Arc<dyn Send + Sync>) -> usize {
    Arc::as_ptr(memory).cast::<()>() as usize
}

/// A backend, and the memory that must outlive its work.
///
/// Work in the main queue runs in order, so a dropped tensor's memory can be reused at once.
/// Captured and overlapped work runs outside that order, so [`Queue::keep`] holds on to its memory.
pub(crate) struct Queue {
    pub backend: Box<dyn Backend>,
    /// The regions from which ordinary tensors are allocated.
    heap: Vec<Arc<Pool>>,
    /// Set while Ferry captures a graph: a flag that the graph's first replay sets, and the memory
    /// that the graph uses.
    pub capture: Option<(Arc<AtomicBool>, Kept)>,
    /// Whether work goes to the second queue.
    pub forked: bool,
    /// The memory that the second queue uses, until the main one has waited for it.
    pub overlapped: Option<Kept>,
    /// The memory used in graphs that the stream's owner captured. Ferry cannot know when those are
    /// destroyed, so it keeps this for as long as the device lives.
    foreign: Kept,
    /// The windows of closed groups, which graphs and queued work may still use.
    pub closed: Vec<Arc<dyn Region>>,
    /// The arenas of the device's groups. Queued work may use one after its last tensor is dropped.
    pub arenas: Vec<Arc<Arena>>,
    /// Supplies tensors while the stream's owner is capturing it.
    pub allocator: Option<Arc<Allocator>>,
}

impl Queue {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self {
            backend,
            heap: Vec::new(),
            capture: None,
            forked: false,
            overlapped: None,
            foreign: Kept::new(),
            closed: Vec::new(),
            arenas: Vec::new(),
            allocator: None,
        }
    }

    /// Takes `bytes` from the heap, which grows by a region if none has room.
    pub fn allocate(&mut self, bytes: usize, kind: DeviceKind) -> Result<Block> {
        if let Some(block) = self.heap.iter().find_map(|pool| pool.take(bytes)) {
            return Ok(block);
        }
        // Every unused region is too small. A GPU keeps them until it runs out of memory, because
        // it must wait for its queue before it can free them.
        if kind == DeviceKind::Cpu {
            self.trim();
        }
        let least = self.heap_bytes().clamp(PAGE_BYTES, LARGEST_SHARED_REGION);
        let size = bytes.next_multiple_of(ALIGNMENT as usize).max(least);
        let region = match self.backend.allocate(size) {
            Err(Error::OutOfMemory { .. })
                if !self.forked && self.join_for_host("allocation").is_ok() =>
            {
                self.backend.synchronize()?;
                self.trim();
                self.backend.allocate(size)?
            }
            other => other?,
        };
        let whole = 0..region.bytes();
        let pool = Pool::new(region.into(), whole);
        self.heap.push(pool.clone());
        Ok(pool.take(bytes).expect("the region was made for it"))
    }

    /// The size of the heap, whether or not tensors use it.
    pub fn heap_bytes(&self) -> usize {
        self.heap.iter().map(|pool| pool.region_bytes()).sum()
    }

    /// Frees the heap's regions, the closed windows and the arenas that nothing uses. The queue must
    /// be idle.
    pub fn trim(&mut self) {
        self.heap.retain(|pool| Arc::strong_count(pool) > 1);
        self.free_closed();
    }

    /// Keeps memory from being reused while work that is not in the main queue may touch it.
    pub fn keep(&mut self, memory: Arc<dyn Send + Sync>) {
        let kept = match (&mut self.capture, &mut self.overlapped) {
            (Some((_, kept)), _) => kept,
            _ if self.backend.is_capturing() => &mut self.foreign,
            (_, Some(kept)) if self.forked => kept,
            _ => return,
        };
        kept.insert(key(&memory), memory);
    }

    /// [`Queue::keep`] for a window. A graph that the stream's owner captures keeps only the
    /// window's addresses, or else closing the group would not free its memory.
    pub fn keep_window(&mut self, window: &Window) {
        if self.capture.is_none() && self.backend.is_capturing() {
            self.foreign.extend(window.remains().map(|part| (key(&part), part)));
        } else if self.capture.is_some() || self.forked {
            self.keep(window.memory().clone());
        }
    }

    /// Whether the stream's owner has captured any of Ferry's work.
    pub fn is_in_foreign_graph(&self) -> bool {
        !self.foreign.is_empty()
    }

    /// Makes further work wait for the overlapped work. Inside `Device::overlap` it does nothing.
    pub fn join(&mut self) -> Result<()> {
        if !self.forked && self.overlapped.is_some() {
            self.backend.join()?;
            self.overlapped = None;
        }
        Ok(())
    }

    /// Like [`Queue::join`], before an operation that cannot be captured, such as a wait by the
    /// host. During a capture it returns an error that names `what`.
    pub fn join_for_host(&mut self, what: &str) -> Result<()> {
        if self.backend.is_capturing() {
            return Err(Error::invalid(
                what,
                "it cannot be part of a graph that is being captured",
            ));
        }
        self.join()
    }

    /// Frees the closed windows and the arenas that nothing uses any more, and with a window the
    /// heap's unused regions. It does not wait for the queue.
    pub fn free_closed(&mut self) {
        let is_used = |arena: &Arc<Arena>| Arc::strong_count(arena) > 1;
        let is_due = !self.closed.is_empty() || !self.arenas.iter().all(is_used);
        let may_free = is_due && self.overlapped.is_none();
        if may_free && !self.backend.is_capturing() && self.backend.is_idle() {
            let windows = self.closed.len();
            self.closed.retain(|window| Arc::strong_count(window) > 1);
            self.arenas.retain(is_used);
            if self.closed.len() < windows {
                self.heap.retain(|pool| Arc::strong_count(pool) > 1);
            }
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
        // The heap is freed next, so wait for the work that uses it, or else leak it. The wait
        // ends, since the groups, whose kernels wait for peers, have all been closed before.
        self.forked = false;
        if self.join_for_host("dropping a device").is_ok() {
            let _ = self.backend.synchronize();
        } else {
            mem::forget((mem::take(&mut self.heap), mem::take(&mut self.closed)));
            mem::forget(mem::take(&mut self.arenas));
        }
    }
}
