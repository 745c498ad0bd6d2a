//! Gives a window's memory back, and later maps new memory at the same addresses.
//!
//! Between calls a window holds nothing that a later call needs but its header, and all ranks may
//! clear their headers together, as they do in a recovery. So only the statistics are saved.

use std::sync::atomic::{AtomicBool, Ordering};

use ferry_core::{Result, Topology, abi};
use parking_lot::Mutex;

use crate::backing::Backing;
use crate::mapping::PLACEHOLDER_BYTES;
use crate::window::Window;

/// Whether a window is suspended, and what it has saved.
#[derive(Default)]
pub(crate) struct Suspension {
    is_on: AtomicBool,
    /// The traffic until the last suspension, if there has been one.
    saved: Mutex<Option<Box<abi::Traffic>>>,
}

impl Suspension {
    /// The saved traffic, while the window is suspended.
    pub fn traffic(&self) -> Option<abi::Traffic> {
        self.saved.lock().as_deref().filter(|_| self.is_on.load(Ordering::Relaxed)).copied()
    }
}

impl Window {
    /// Whether the window's memory has been given back.
    pub fn is_suspended(&self) -> bool {
        self.suspension.is_on.load(Ordering::Relaxed)
    }

    /// Whether the window has ever been suspended. A peer that was masked then still maps its old
    /// memory.
    pub fn has_been_suspended(&self) -> bool {
        self.suspension.saved.lock().is_some()
    }

    /// The bytes of memory before the arena, and those of the arena. A suspended window has only the
    /// placeholder for its header.
    pub fn held_bytes(&self) -> [usize; 2] {
        let seam = self.layout().arena.start;
        match self.is_suspended() {
            true => [PLACEHOLDER_BYTES, 0],
            false => [seam, self.identity().bytes as usize - seam],
        }
    }

    /// Waits for the device, and gives up the memory of this window and of the peers'. It also frees
    /// what the device holds and nothing uses. No rank of the node may be in a call.
    pub fn suspend(&self) -> Result<()> {
        let traffic = self.traffic()?;
        *self.suspension.saved.lock() = Some(Box::new(traffic));
        self.empty()
    }

    /// Allocates a suspended window anew, with no signal raised and the masks of `topology`. The
    /// node's ranks must then map each other's again. After an error the window stays suspended.
    pub fn restore(&self, topology: &Topology) -> Result<()> {
        let traffic = self.traffic()?;
        let restored = self.renew().and_then(|()| self.write_state(topology, &traffic));
        self.suspension.is_on.store(restored.is_err(), Ordering::Relaxed);
        restored.or_else(|error| self.empty().and(Err(error)))
    }

    /// Maps new memory as this rank's own window. No rank that shares the mapping may be in a call.
    pub(crate) fn renew(&self) -> Result<()> {
        let (device, memory) = (self.device(), self.memory());
        let new = Backing::allocate(device, self.layout(), &self.options(), self.status())?;
        device.synchronize()?;
        // SAFETY: this rank's kernels have ended, the caller vouches for the peers', and no tensor
        // lies at the window's addresses.
        let installed = unsafe { new.install(device, &memory.own) };
        *memory.backing.lock() = Some(new);
        installed
    }

    fn empty(&self) -> Result<()> {
        let memory = self.memory();
        self.device().synchronize()?;
        self.suspension.is_on.store(true, Ordering::Relaxed);
        if let Some(lender) = memory.backing.lock().take().and_then(|backing| backing.lender) {
            lender.arena.leave(self.status());
        }
        let mut queue = self.device().queue();
        let peers = memory.peers.lock();
        let imported = peers.values().filter(|peer| !peer.is_thread).map(|peer| &peer.mapping);
        // SAFETY: as in `renew`.
        [&memory.own]
            .into_iter()
            .chain(imported)
            .try_for_each(|window| unsafe { window.empty() })?;
        if queue.backend.is_idle() {
            queue.trim();
        }
        Ok(())
    }
}
