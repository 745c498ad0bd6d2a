//! The host's access to `abi::Status`, the block through which it stops kernels and learns of
//! faults.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::Pod;
use ferry_core::Result;
use ferry_core::abi::{Address, Fault, Status, Unrouted};

use crate::backend::Region;
use crate::device::Device;

/// Host memory that a rank's kernels poll and report to. None of its methods waits for them.
pub struct StatusBlock(Box<dyn Region>);

impl StatusBlock {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let memory = device.queue().backend.host_memory(size_of::<Status>())?;
        // SAFETY: nobody else has the memory yet.
        unsafe { (memory.address() as *mut Status).write(bytemuck::Zeroable::zeroed()) };
        Ok(Self(memory))
    }

    /// The block's address, for a kernel's arguments.
    pub fn address(&self) -> Address {
        self.0.address()
    }

    /// Makes every wait for a peer fail.
    pub fn abort(&self) {
        self.word(offset_of!(Status, abort)).store(1, Release);
    }

    /// Makes every wait for `peer` fail.
    pub fn mark_gone(&self, peer: usize) {
        assert!(peer < ferry_core::abi::MAX_RANKS as usize);
        self.word(offset_of!(Status, gone) + 4 * peer).store(1, Release);
    }

    /// Tells the kernels which rank is at fault.
    pub fn blame(&self, rank: usize) {
        self.word(offset_of!(Status, blamed)).store(rank as u32 + 1, Release);
    }

    /// The fault on which the rank's kernels have given up, if any.
    pub fn fault(&self) -> Option<Fault> {
        let recorded = self.word(offset_of!(Status, fault.kind)).load(Acquire) != 0;
        recorded.then(|| self.read(offset_of!(Status, fault)))
    }

    /// A kernel's report of a long wait, if there is one since the last call. See
    /// `Status::waiting`.
    pub fn take_wait(&self) -> Option<u64> {
        let address = self.address() as usize + offset_of!(Status, waiting);
        // SAFETY: the word is in the block, and kernels access it atomically.
        Some(unsafe { AtomicU64::from_ptr(address as *mut u64) }.swap(0, Relaxed))
            .filter(|&report| report != 0)
    }

    /// Forgets the fault and all that the host has set. No kernel may be running.
    pub fn clear(&self) {
        let gone = (0..ferry_core::abi::MAX_RANKS as usize)
            .map(|peer| offset_of!(Status, gone) + 4 * peer);
        let words =
            [offset_of!(Status, abort), offset_of!(Status, blamed), offset_of!(Status, fault.kind)];
        for offset in gone.chain(words) {
            self.word(offset).store(0, Release);
        }
        self.take_wait();
    }

    /// The first expert id that was out of range since this was last called.
    pub fn take_unrouted(&self) -> Option<Unrouted> {
        let pending = self.word(offset_of!(Status, unrouted.pending));
        (pending.load(Acquire) != 0).then(|| {
            let report = self.read(offset_of!(Status, unrouted));
            pending.store(0, Release);
            report
        })
    }

    /// Whether a kernel has found the window suspended since this was last called.
    pub fn take_ran_suspended(&self) -> bool {
        let flag = self.word(offset_of!(Status, ran_suspended));
        flag.load(Relaxed) != 0 && flag.swap(0, Relaxed) != 0
    }

    /// How many rows this rank will receive, by a count that has finished: with a row for each
    /// token, and with a row for each token and expert.
    pub fn counts(&self) -> (u64, u64) {
        (self.read(offset_of!(Status, rank_rows)), self.read(offset_of!(Status, expert_rows)))
    }

    /// The rows that the same count found for each of the rank's `experts`.
    pub fn rows_per_expert(&self, experts: usize) -> Vec<u32> {
        assert!(experts <= ferry_core::abi::MAX_EXPERTS as usize);
        (0..experts)
            .map(|local| self.read(offset_of!(Status, rows_per_expert) + 4 * local))
            .collect()
    }

    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the offset is that of a word of the block, which kernels access atomically.
        unsafe { AtomicU32::from_ptr((self.address() as usize + offset) as *mut u32) }
    }

    fn read<T: Pod>(&self, offset: usize) -> T {
        // SAFETY: the offset is that of a `T` in the block, which the kernel has finished writing.
        unsafe { ((self.address() as usize + offset) as *const T).read_volatile() }
    }
}
