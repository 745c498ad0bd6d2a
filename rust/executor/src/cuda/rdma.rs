//! GPU memory that an RDMA adapter reads and writes.

use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use ferry_core::abi::Address;
use ferry_core::{Error, Result};

use super::context::Context;
use super::driver::{attribute, cuda, output};
use super::memory::{Private, Purpose};
use crate::backend::{ForAdapter, Region};

pub struct RdmaMemory {
    context: &'static Context,
    mapping: Private,
    /// Whether a running kernel may miss an adapter's writes until they are flushed.
    needs_flush: bool,
}

fn unsupported(cause: &str) -> Error {
    Error::Device { call: "GPUDirect RDMA".to_owned(), cause: cause.to_owned() }
}

impl RdmaMemory {
    pub fn new(context: &'static Context, bytes: usize) -> Result<Self> {
        let has = |name| attribute(context.device, name);
        if has(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)? == 0 {
            return Err(unsupported("this GPU does not support it"));
        }
        // Only this GPU's own kernels read the memory, so ordering in the driver's `OWNER` scope is
        // enough. The driver numbers the scopes so that they can be compared.
        let needs_flush = has(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)?
            < sys::CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER as usize;
        let can_flush = has(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)?
            & sys::CUflushGPUDirectRDMAWritesOptions::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST
                as usize;
        if needs_flush && can_flush == 0 {
            return Err(unsupported(
                "this GPU neither orders an adapter's writes nor can flush them",
            ));
        }
        Ok(Self { context, mapping: Private::new(context, bytes, Purpose::Adapter)?, needs_flush })
    }
}

impl Region for RdmaMemory {
    fn addresses(&self) -> Range<Address> {
        self.mapping.addresses()
    }

    unsafe fn release(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.mapping.release() }
    }

    fn restore(&self) -> Result<()> {
        self.mapping.restore()
    }
}

impl ForAdapter for RdmaMemory {
    fn dma_buf(&self) -> Result<OwnedFd> {
        if attribute(self.context.device, Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)? == 0 {
            return Err(unsupported("this driver makes no dma-buf; the open kernel modules do"));
        }
        let _entered = self.context.enter()?;
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: the range is mapped, and the call writes a new file descriptor to its pointer.
        unsafe {
            output(|fd: *mut RawFd| {
                cuda!(cuMemGetHandleForAddressRange(
                    fd.cast(),
                    self.address(),
                    self.bytes(),
                    kind,
                    0
                ))
            })
            .map(|fd| OwnedFd::from_raw_fd(fd))
        }
    }

    fn make_visible(&self) -> Result<()> {
        if !self.needs_flush {
            return Ok(());
        }
        let _entered = self.context.enter()?;
        let target = sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
        let scope = sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
        // SAFETY: the call takes no pointer.
        unsafe { cuda!(cuFlushGPUDirectRDMAWrites(target, scope)) }
    }
}
