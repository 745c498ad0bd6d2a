//! The kernels that the NVSHMEM link launches itself, outside any call.

use std::ffi::c_void;

use bytemuck::bytes_of;
use cudarc::driver::sys::{self, CUresult};
use ferry_core::Result;
use ferry_core::abi::{self, Address};

use super::driver::{check, cuda};
use super::gpu::Gpu;
use super::kernels::{Function, Linked};
use super::stream::Stream;
use crate::backend::Grid;

/// The module that is linked with NVSHMEM, and a stream for its trial and flush kernels. They may
/// wait inside NVSHMEM without a deadline, so they stay out of the rank's queue.
pub struct NvshmemKernels {
    linked: &'static Linked,
    stream: Stream,
}

impl NvshmemKernels {
    /// Loads `image`, which is `//cuda/nvshmem:kernels` aligned to 16 bytes. Loading waits for the
    /// GPU's running kernels. A GPU loads only the first image that it is given.
    pub fn load(Gpu(context): Gpu, image: &'static [u8]) -> Result<Self> {
        let linked = context.kernels.link(&context.enter()?, image, &context.capabilities)?;
        Ok(Self { linked, stream: Stream::new(context, true)? })
    }

    /// The `CUmodule`.
    pub fn module(&self) -> *mut c_void {
        self.linked.module.cast()
    }

    /// Copies `bytes` to the GPU, and waits for that.
    ///
    /// # Safety
    ///
    /// `to` must have room for them.
    pub unsafe fn write(&self, to: Address, bytes: &[u8]) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        // SAFETY: the caller vouches for the one range, and the copy ends before this returns.
        unsafe {
            cuda!(cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.stream.raw))?
        };
        self.synchronize()
    }

    /// Queues the trial kernel, with which the link's set-up checks that puts reach the peers.
    ///
    /// # Safety
    ///
    /// The module must be registered with NVSHMEM, and the memory in `args` must be valid until the
    /// kernel has run.
    pub unsafe fn try_out(&self, args: &abi::TrialArgs) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch(self.linked.trial, bytes_of(args), abi::TRIAL_WARPS) }
    }

    /// Queues a wait for the puts of the kernels that have ended.
    ///
    /// # Safety
    ///
    /// The module must be registered with NVSHMEM.
    pub unsafe fn flush(&self) -> Result<()> {
        // SAFETY: the caller's promise. The kernel takes no argument.
        unsafe { self.launch(self.linked.flush, &[], 1) }
    }

    /// Whether what is queued has ended.
    pub fn is_idle(&self) -> Result<bool> {
        let _entered = self.stream.context.enter()?;
        // SAFETY: the stream is alive.
        match unsafe { sys::cuStreamQuery(self.stream.raw) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuStreamQuery", status).map(|()| true),
        }
    }

    /// Waits for what is queued, without a deadline.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        // SAFETY: the stream is alive.
        unsafe { cuda!(cuStreamSynchronize(self.stream.raw)) }
    }

    unsafe fn launch(&self, function: Function, args: &[u8], warps: u32) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe {
            let grid = Grid { blocks: 1, warps, shared_bytes: 0 };
            function.launch(self.stream.raw, args, grid, Default::default())
        }
    }
}
