//! Resets a window for a new membership after a recovery. Its addresses stay the same, because
//! captured graphs have them.
//!
//! A masked rank may still be alive, and must not write to the others' windows again. On a GPU its
//! kernels keep running even if its process is stopped, so a peer fences them by setting a word in
//! its window. A CPU rank can be stopped in the middle of a copy and resume it at any time, so
//! there the others map new memory at the same addresses, and leave the old memory to the masked
//! rank.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::bytes_of;
use ferry_core::abi::{self, Address, WindowHeader};
use ferry_core::{Result, Topology};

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
        self.set_failed(local_rank, abi::FENCED)
    }

    /// Keeps this rank's kernels from beginning another call, as a fault of their own would.
    pub fn stop_kernels(&self) -> Result<()> {
        self.set_failed(self.peers().local_rank as usize, 1)
    }

    /// A window that is not mapped is left alone, since its rank cannot begin a call.
    fn set_failed(&self, local_rank: usize, value: u32) -> Result<()> {
        let (window, queue) = (self.mapping(local_rank), self.device().queue());
        window.with_header(|header| {
            let to = header + offset_of!(WindowHeader, failed) as u64;
            // SAFETY: both ranges hold a word.
            unsafe { queue.backend.transfer(to, &raw const value as Address, 4) }
        })
    }

    /// Whether a peer has fenced this rank.
    pub fn is_fenced(&self) -> Result<bool> {
        let (mut word, from) = (0_u32, self.header() + offset_of!(WindowHeader, failed) as u64);
        // SAFETY: both ranges hold a word.
        unsafe { self.device().queue().backend.transfer(&raw mut word as Address, from, 4)? };
        Ok(word == abi::FENCED)
    }

    /// Clears all signals and the fault. No rank of `topology` may be in a call. If the memory
    /// [is replaced](Window::is_replaced), the node's ranks must then map each other's again.
    pub fn restart(&self, topology: &Topology) -> Result<()> {
        let traffic = self.traffic()?;
        self.restarts.fetch_add(1, Relaxed);
        if self.is_replaced() {
            assert!(self.layout().arena.is_empty());
            self.renew()?;
        } else {
            self.write(0, &vec![0; offset_of!(WindowHeader, traffic)])?;
        }
        self.write_state(topology, &traffic)?;
        self.status().clear();
        Ok(())
    }

    /// For timing this rank alone across nodes: raises all signals of its node's other ranks for good.
    pub fn stop_waiting_for_node(&self) -> Result<()> {
        let abi::Peers { local_rank, local_ranks, .. } = *self.peers();
        let tables = [
            offset_of!(WindowHeader, internode.entered),
            offset_of!(WindowHeader, internode.filled),
            offset_of!(WindowHeader, internode.freed),
            offset_of!(WindowHeader, internode.sent),
            offset_of!(WindowHeader, internode.forwarded),
            offset_of!(WindowHeader, internode.summed),
        ];
        let others = (0..local_ranks).filter(|&other| other != local_rank);
        let mut words = others.flat_map(|other| tables.map(|table| table + 8 * other as usize));
        words.try_for_each(|offset| self.write(offset, bytes_of(&u64::MAX)))
    }

    /// Writes what a header keeps when its signals are cleared.
    pub fn write_state(&self, topology: &Topology, traffic: &abi::Traffic) -> Result<()> {
        let rank = self.peers().rank as usize;
        let mut membership = abi::Membership { restarts: self.restarts() as u32, ..abi::zeroed() };
        for peer in (0..topology.ranks()).filter(|&peer| topology.is_masked(peer)) {
            membership.masked[peer] = 1;
            if topology.node_of(peer) == topology.node_of(rank) {
                membership.masked_local_ranks[topology.local_rank_of(peer)] = 1;
            }
        }
        self.write(offset_of!(WindowHeader, membership), bytes_of(&membership))?;
        self.write(offset_of!(WindowHeader, traffic), bytes_of(traffic))
    }
}
