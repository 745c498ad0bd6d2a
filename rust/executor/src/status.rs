//! The host's end of `abi::Status`.

use std::mem::offset_of;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use bytemuck::Pod;
use ferry_core::Result;
use ferry_core::abi::{Address, Fault, Status, Unrouted};

use crate::{Device, DeviceKind, lock};

/// Blocks that are free. Giving pinned memory back to the driver would wait for the whole GPU.
static SPARE: Mutex<Vec<(DeviceKind, Address)>> = Mutex::new(Vec::new());

/// Host memory that a rank's kernels poll and report to. None of its methods waits for them.
pub struct StatusBlock {
    kind: DeviceKind,
    address: Address,
}

impl StatusBlock {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let kind = device.kind();
        let spare = lock(&SPARE).extract_if(.., |(other, _)| *other == kind).next();
        let address = match spare {
            Some((_, address)) => address,
            None => device.queue().backend.leak_host_memory(size_of::<Status>())?,
        };
        // SAFETY: the memory is never freed, and nobody else has it now.
        unsafe { (address as *mut Status).write(bytemuck::Zeroable::zeroed()) };
        Ok(Self { kind, address })
    }

    /// For a kernel's arguments.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Makes every wait for a peer fail.
    pub fn abort(&self) {
        self.word(offset_of!(Status, abort)).store(1, Release);
    }

    /// Makes every wait for `peer` fail.
    pub fn mark_gone(&self, peer: usize) {
        assert!(peer < ferry_core::abi::MAX_NODE_RANKS as usize);
        self.word(offset_of!(Status, gone) + 4 * peer).store(1, Release);
    }

    /// Why the rank has stopped, if it has.
    pub fn fault(&self) -> Option<Fault> {
        let recorded = self.word(offset_of!(Status, fault.kind)).load(Acquire) != 0;
        recorded.then(|| self.read(offset_of!(Status, fault)))
    }

    /// The first id out of range since this was last called.
    pub fn take_unrouted(&self) -> Option<Unrouted> {
        let pending = self.word(offset_of!(Status, unrouted.pending));
        (pending.load(Acquire) != 0).then(|| {
            let report = self.read(offset_of!(Status, unrouted));
            pending.store(0, Release);
            report
        })
    }

    /// The rows that a finished count found: at one per token, and at one per expert.
    pub fn counts(&self) -> (u64, u64) {
        (self.read(offset_of!(Status, rank_rows)), self.read(offset_of!(Status, expert_rows)))
    }

    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the offset is that of a word of the block, which kernels access atomically.
        unsafe { AtomicU32::from_ptr((self.address as usize + offset) as *mut u32) }
    }

    fn read<T: Pod>(&self, offset: usize) -> T {
        // SAFETY: the offset is that of a `T` in the block, which the kernel has finished writing.
        unsafe { ((self.address as usize + offset) as *const T).read_volatile() }
    }
}

impl Drop for StatusBlock {
    fn drop(&mut self) {
        lock(&SPARE).push((self.kind, self.address));
    }
}
