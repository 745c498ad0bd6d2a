//! The proxy's end of `abi::ProxyQueue`: a ring in pinned host memory, to which kernels write a
//! command for each put. The rank's signals follow the ring.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use ferry_bootstrap::Settings;
use ferry_core::Result;
use ferry_core::abi::{self, Address, Command};
use ferry_executor::{Device, WireMemory};

use crate::signals::GpuSignals;

#[derive(Clone)]
pub struct ProxyQueue {
    /// An `abi::ProxyQueue`, followed by a 64-bit count for each signal.
    memory: WireMemory,
    signals: usize,
    /// With GDRCopy, a copy of the signals on the GPU, which kernels poll instead.
    on_gpu: Option<Arc<GpuSignals>>,
}

impl ProxyQueue {
    pub fn new(device: &Device, signals: usize, settings: &Settings) -> Result<Self> {
        let memory = WireMemory::on_host(device, size_of::<abi::ProxyQueue>() + 8 * signals)?;
        let queue = Self {
            memory,
            signals,
            on_gpu: GpuSignals::new(device, signals, settings).map(Arc::new),
        };
        queue.clear_on_host();
        Ok(queue)
    }

    /// Empties the ring and zeroes the signals. No kernel and no proxy may be using them.
    pub fn clear(&self) -> Result<(), String> {
        self.clear_on_host();
        self.on_gpu.iter().try_for_each(|signals| signals.clear())
    }

    /// Where kernels find the signals.
    pub fn signals(&self) -> Address {
        let on_host = self.address() + size_of::<abi::ProxyQueue>() as u64;
        self.on_gpu.as_ref().map_or(on_host, |signals| signals.address())
    }

    pub fn address(&self) -> Address {
        self.memory.address()
    }

    /// The command with this number, if a kernel has posted it. It must not have been completed.
    pub fn command(&self, number: u64) -> Option<Command> {
        // SAFETY: the entry is in the ring. A kernel writes its tag last, and none writes it again
        // before the proxy has completed it.
        self.is_posted(number).then(|| unsafe { self.entry(number).read_volatile() })
    }

    /// Whether every command that has been posted is completed. Any thread may ask.
    pub fn is_empty(&self) -> bool {
        !self.is_posted(self.word(offset_of!(abi::ProxyQueue, completed)).load(Acquire))
    }

    /// Tells the kernels that the first `count` puts have been sent, so that they may reuse those
    /// entries and their bytes.
    pub fn complete(&self, count: u64) {
        self.word(offset_of!(abi::ProxyQueue, completed)).store(count, Release);
    }

    /// Adds one to a signal. Only the proxy writes signals, so this needs no atomic addition.
    pub fn raise(&self, signal: u32) -> Result<(), String> {
        assert!((signal as usize) < self.signals);
        let count = self.word(size_of::<abi::ProxyQueue>() + 8 * signal as usize);
        let raised = count.load(Relaxed) + 1;
        count.store(raised, Release);
        self.on_gpu.iter().try_for_each(|signals| signals.set(signal, raised))
    }

    /// While this flag is set, a CPU rank rings the doorbell after each command. The proxy looks at
    /// the ring once more after setting it, and the fence ensures that every command is seen or
    /// rung for.
    pub fn set_sleeping(&self, sleeping: bool) {
        self.word(offset_of!(abi::ProxyQueue, sleeping)).store(sleeping.into(), Relaxed);
        fence(SeqCst);
    }

    fn clear_on_host(&self) {
        (0..self.memory.bytes()).step_by(8).for_each(|offset| self.word(offset).store(0, Release));
    }

    fn is_posted(&self, number: u64) -> bool {
        // SAFETY: the tag is a word of the ring, which kernels access atomically.
        let tag = unsafe { AtomicU32::from_ptr(&raw mut (*self.entry(number)).tag) }.load(Acquire);
        (tag >> abi::TAG_LAP_SHIFT) as u16 == (number / u64::from(abi::RING_COMMANDS) + 1) as u16
    }

    fn entry(&self, number: u64) -> *mut Command {
        let ring =
            (self.address() as usize + offset_of!(abi::ProxyQueue, commands)) as *mut Command;
        ring.wrapping_add((number % u64::from(abi::RING_COMMANDS)) as usize)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offset is that of a word of the memory, which kernels access atomically.
        unsafe { AtomicU64::from_ptr((self.address() as usize + offset) as *mut u64) }
    }
}
