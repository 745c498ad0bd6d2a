//! How a rank maps the windows of the other ranks of its node.
//!
//! It reserves each window's addresses once, with [`Window::attach`]. It maps the peer's memory there
//! when the group forms, and again whenever the peers have allocated new memory.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::process;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Weak};

use ferry_core::{Error, Result};
use parking_lot::Mutex;

use crate::backend::Region;
use crate::device::Device;
use crate::fabric::Shareable;
use crate::mapping::Mapping;
use crate::window::Window;

/// This process's own windows, by serial number. Ranks that are threads share one mapping of each.
static WINDOWS: Mutex<BTreeMap<u64, Weak<Mapping>>> = Mutex::new(BTreeMap::new());

/// What a peer needs to know of a window besides the handles of its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Differs between processes.
    pub process: u64,
    /// Differs between the devices of a process.
    pub queue: u64,
    /// Differs between the windows of a process.
    pub serial: u64,
    /// The size of the mapping.
    pub bytes: u64,
}

impl Identity {
    /// Numbers a new window, and lets the other threads of this process find it.
    pub(crate) fn register(device: &Device, window: &Arc<Mapping>) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let mut windows = WINDOWS.lock();
        windows.retain(|_, window| window.strong_count() > 0);
        windows.insert(serial, Arc::downgrade(window));
        let bytes = window.bytes() as u64;
        Self { process: this_process(), queue: device.queue_id(), serial, bytes }
    }
}

fn this_process() -> u64 {
    static SALT: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..));
    *SALT ^ u64::from(process::id())
}

/// The parts of a window that peers map one by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// All that lies before the arena.
    Base,
    /// The arena, which other groups may share.
    Arena,
}

/// The window of another rank of the node.
#[derive(Clone)]
pub(crate) struct Peer {
    pub mapping: Arc<Mapping>,
    /// Whether the peer is a thread of this process, which maps and unmaps the memory for both.
    pub is_thread: bool,
}

impl Window {
    /// Gives the window of another rank of the node its addresses. [`Window::map_peer`] must follow.
    pub fn attach(&mut self, local_rank: usize, identity: Identity) -> Result<()> {
        let shared = (identity.process == this_process() && !self.is_replaced())
            .then(|| WINDOWS.lock().get(&identity.serial).and_then(Weak::upgrade));
        let peer = match shared.flatten() {
            Some(mapping) => Peer { mapping, is_thread: true },
            None => return self.reserve(local_rank, identity.bytes as usize),
        };
        self.add_peer(local_rank, peer);
        Ok(())
    }

    /// [`Window::attach`] for a window of `bytes` in another process, which need not exist yet.
    pub fn reserve(&mut self, local_rank: usize, bytes: usize) -> Result<()> {
        if self.options().has_far_data {
            let problem = "a node's ranks must be threads of one process";
            return Err(Error::invalid("far data", problem));
        }
        let mapping = Arc::new(Mapping::new(self.device(), bytes)?);
        // SAFETY: nothing knows the addresses yet.
        unsafe { mapping.empty()? };
        self.add_peer(local_rank, Peer { mapping, is_thread: false });
        Ok(())
    }

    /// Whether this rank uses that peer's own mapping of its window, so that no other process's
    /// window can take its place.
    pub fn shares_mapping_with(&self, local_rank: usize) -> bool {
        self.memory().peers.lock().get(&local_rank).is_some_and(|peer| peer.is_thread)
    }

    fn add_peer(&mut self, local_rank: usize, peer: Peer) {
        self.peers.windows[local_rank] = peer.mapping.address();
        self.memory().peers.lock().insert(local_rank, peer);
    }

    /// What peers pass to [`Window::map_peer`]. For an arena that they do not map by a handle, it
    /// is the base's. The window must not be suspended.
    pub fn export(&self, part: Part) -> Result<Shareable> {
        let backing = self.memory().backing.lock();
        let backing = backing.as_ref().expect("the window is not suspended");
        match &backing.lender {
            Some(lender) if part == Part::Arena && !self.options().has_far_data => {
                lender.arena.pages.export()
            }
            _ => backing.base.export(),
        }
    }

    /// Maps a part of a peer's window, in place of what was there. No call may be under way.
    pub fn map_peer(
        &self,
        local_rank: usize,
        part: Part,
        from: Shareable<BorrowedFd<'_>>,
    ) -> Result<()> {
        let Peer { mapping, is_thread } = self.memory().peers.lock()[&local_rank].clone();
        let (memory, seam) = (self.device().virtual_memory(), self.layout().arena.start);
        let range = if part == Part::Base { 0..seam } else { seam..mapping.bytes() };
        match (is_thread, part) {
            (true, Part::Base) => mapping.share_with(self.device()),
            _ if is_thread || range.is_empty() => Ok(()),
            _ => {
                let pages = memory.import(from, range.len())?;
                let _no_kernel_is_queued = self.device().queue();
                // SAFETY: only this rank's kernels use the mapping.
                unsafe { mapping.map(range.start, &*pages) }
            }
        }
    }

    /// The window of a rank of this node, which may be this rank.
    pub(crate) fn mapping(&self, local_rank: usize) -> Arc<Mapping> {
        let memory = self.memory();
        memory.peers.lock().get(&local_rank).map_or(&memory.own, |peer| &peer.mapping).clone()
    }
}
