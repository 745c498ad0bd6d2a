//! What the NVSHMEM link runs on a GPU by itself.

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

/// The module that is linked with NVSHMEM, and a stream for its own kernels. One of those may wait
/// without a deadline, so they stay out of the rank's queue.
pub struct NvshmemKernels {
    linked: &'static Linked,
    stream: Stream,
}

impl NvshmemKernels {
    /// `image` is `//cuda/nvshmem:kernels`, aligned to 16. A GPU loads only the first that it is
    /// given, which waits for its running kernels.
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

    /// Queues the trial.
    ///
    /// # Safety
    ///
    /// NVSHMEM must have taken the module, and the memory in `args` must be valid until it has run.
    pub unsafe fn try_out(&self, args: &abi::TrialArgs) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch(self.linked.trial, bytes_of(args), abi::TRIAL_WARPS) }
    }

    /// Queues a wait for the puts of the kernels that have ended.
    ///
    /// # Safety
    ///
    /// NVSHMEM must have taken the module.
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

    /// Waits for that, without a deadline.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        // SAFETY: the stream is alive.
        unsafe { cuda!(cuStreamSynchronize(self.stream.raw)) }
    }

    unsafe fn launch(&self, function: Function, args: &[u8], warps: u32) -> Result<()> {
        let _entered = self.stream.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe {
            function.launch(self.stream.raw, args, Grid { blocks: 1, warps, shared_bytes: 0 })
        }
    }
}
