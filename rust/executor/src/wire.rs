//! Memory that a rank's kernels share with its link.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ferry_core::Result;
use ferry_core::abi::Address;

use crate::backend::{ForAdapter, Region};
use crate::device::Device;

/// A buffer between a rank's kernels and its link: host memory that kernels can use, or GPU memory
/// that an RDMA adapter can. Its contents start out unspecified.
#[derive(Clone)]
pub struct WireMemory {
    region: Arc<dyn Region>,
    on_gpu: Option<Arc<dyn ForAdapter>>,
    bytes: usize,
}

impl WireMemory {
    /// Allocates host memory.
    pub fn on_host(device: &Device, bytes: usize) -> Result<Self> {
        let region = device.queue().backend.host_memory(bytes)?.into();
        Ok(Self { region, on_gpu: None, bytes })
    }

    /// Allocates GPU memory. It fails unless an adapter's writes to that memory can be made visible
    /// to a running kernel.
    pub fn on_gpu(device: &Device, bytes: usize) -> Result<Self> {
        let memory = device.queue().backend.memory_for_adapter(bytes)?;
        Ok(Self { region: memory.clone(), on_gpu: Some(memory), bytes })
    }

    /// The memory's address, which is the same for the host and for kernels.
    pub fn address(&self) -> Address {
        self.region.address()
    }

    /// The size that was asked for.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether the host can read and write the memory directly.
    pub fn is_on_host(&self) -> bool {
        self.on_gpu.is_none()
    }

    /// Waits for `device`, and copies the bytes from `offset` on.
    pub fn read(&self, device: &Device, offset: usize, bytes: &mut [u8]) -> Result<()> {
        assert!(offset + bytes.len() <= self.bytes);
        let (to, from) = (bytes.as_mut_ptr() as Address, self.address() + offset as u64);
        // SAFETY: the one range is the slice's, and the other lies in the memory.
        unsafe { device.queue().backend.transfer(to, from, bytes.len()) }
    }

    /// Gives the memory back and keeps its addresses, unless it is pinned host memory. No kernel and
    /// no link may use it until [`WireMemory::restore`], and no adapter may have it registered.
    pub fn release(&self) {
        // SAFETY: Ferry's crates are trusted with that, as they are with a kernel's addresses.
        unsafe { self.region.release() }
    }

    /// Undoes [`WireMemory::release`]. The contents are unspecified.
    pub fn restore(&self) -> Result<()> {
        self.region.restore()
    }

    /// A dma-buf of GPU memory, if the driver can make one.
    pub fn dma_buf(&self) -> Option<Result<OwnedFd>> {
        self.on_gpu.as_ref().map(|memory| memory.dma_buf())
    }

    /// Lets the rank's kernels see what an adapter has reported as written.
    pub fn make_visible(&self) -> Result<()> {
        self.on_gpu.as_ref().map_or(Ok(()), |memory| memory.make_visible())
    }
}

/// Wakes a CPU rank that waits for its link.
pub struct Waker(pub(crate) Arc<dyn Region>);

impl Waker {
    /// The link must call this after every signal that it delivers from `peer`.
    pub fn wake(&self, peer: usize) {
        // SAFETY: the region is the rank's window.
        unsafe { ferry_cpu_kernels::wake(self.0.address(), peer) };
    }
}
