//! The CPU twins of the kernels in `cuda/`.

use ferry_core::Kernel;

/// Runs a kernel to its end on the calling thread.
///
/// # Safety
///
/// Every address in `kernel` must be valid for what `cuda/common/abi.h` says of it.
pub unsafe fn run(kernel: &Kernel) {
    unimplemented!("{kernel:?}");
}
