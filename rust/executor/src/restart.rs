//! Resets a window for a new membership after a recovery. Its addresses stay the same, because
//! captured graphs have them.
//!
//! A masked rank may still be alive, and must not write to the others' windows again. On a GPU its
//! kernels keep running even if its process is stopped, so a peer fences them by setting a word in
//! its window. A CPU rank can be stopped in the middle of a copy and resume it at any time, so
//! there the others map new memory at the same addresses, and leave the old memory to the masked
//! rank.

use std::mem::offset_of;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::bytes_of;
use ferry_core::abi::{self, Address, WindowHeader};
use ferry_core::{Result, Topology};

use crate::cpu;
use crate::window::Window;

impl Window {
    /// How many times the window has been restarted. Tables made before a restart are invalid after
    /// it.
    pub fn restarts(&self) -> u64 {
        self.restarts.load(Relaxed)
    }

    /// Fences a rank of this node: its kernels begin no further call, and on a GPU they give up at
    /// their next wait.
    pub fn fence(&self, local_rank: usize) -> Result<()> {
        let to = self.region(local_rank).address() + offset_of!(WindowHeader, failed) as u64;
        let fenced = abi::FENCED;
        // SAFETY: both ranges hold a word.
        unsafe { self.device().queue().backend.transfer(to, &raw const fenced as Address, 4) }
    }

    /// Whether a peer has fenced this rank.
    pub fn is_fenced(&self) -> Result<bool> {
        let (mut word, from) = (0_u32, self.header() + offset_of!(WindowHeader, failed) as u64);
        // SAFETY: both ranges hold a word.
        unsafe { self.device().queue().backend.transfer(&raw mut word as Address, from, 4)? };
        Ok(word == abi::FENCED)
    }

    /// Clears all signals and the fault. No rank of `topology` may be in a call. If the memory is
    /// replaced, this returns the new memory's file descriptor, which the node's peers pass to
    /// [`Window::follow`].
    pub fn restart(&self, topology: &Topology) -> Result<Option<OwnedFd>> {
        let (rank, traffic) = (self.peers().rank as usize, self.traffic()?);
        let restarts = self.restarts.fetch_add(1, Relaxed) as u32 + 1;
        let mut fd = None;
        if self.is_replaced() {
            assert!(self.layout().arena.is_empty());
            fd = self.replace(self.peers().local_rank as usize, None)?;
        } else {
            self.write(0, &vec![0; offset_of!(WindowHeader, traffic)])?;
        }
        let mut membership = abi::Membership { restarts, ..abi::zeroed() };
        for peer in (0..topology.ranks()).filter(|&peer| topology.is_masked(peer)) {
            membership.masked[peer] = 1;
            if topology.node_of(peer) == topology.node_of(rank) {
                membership.masked_local_ranks[topology.local_rank_of(peer)] = 1;
            }
        }
        self.write(offset_of!(WindowHeader, membership), bytes_of(&membership))?;
        self.write(offset_of!(WindowHeader, traffic), bytes_of(&traffic))?;
        self.status().clear();
        Ok(fd)
    }

    /// Maps the new memory of a rank of this node in place of its old window.
    pub fn follow(&self, local_rank: usize, fd: BorrowedFd<'_>) -> Result<()> {
        self.replace(local_rank, Some(fd)).map(drop)
    }

    fn replace(&self, local_rank: usize, fd: Option<BorrowedFd<'_>>) -> Result<Option<OwnedFd>> {
        assert!(self.is_replaced());
        let (region, _no_kernel_runs) = (self.region(local_rank), self.device().queue());
        // SAFETY: no other rank shares this mapping, and no tensor lies in it.
        unsafe { cpu::replace(&*region, fd) }
    }
}
