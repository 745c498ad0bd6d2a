//! The CPU twins of the kernels in `cuda/`: the same arguments, protocols and bits, with one
//! channel, on the calling thread.

mod call;
mod channel;
mod combine;
mod dispatch;
mod fp8;
mod layout;
mod low_latency;
mod memory;
mod plan;
mod routing;
mod rows;
mod sum;

use ferry_core::Kernel;

use crate::memory::Memory;

/// Runs a kernel to its end. A fault is left in the status block.
///
/// # Safety
///
/// Every address in `kernel` must be valid for what `cuda/common/abi.h` says of it, and no other
/// kernel of the same rank may be running.
pub unsafe fn run(kernel: &Kernel) {
    // SAFETY: that is this function's own contract.
    let memory = unsafe { Memory::trust() };
    let _recorded = match kernel {
        Kernel::Layout(args) => return layout::run(memory, args),
        Kernel::Refuse(args) => return call::refuse(memory, args),
        Kernel::Expand(args) => return plan::expand(memory, args),
        Kernel::Barrier(args) => channel::barrier(memory, args),
        Kernel::Plan(args) => plan::run(memory, args),
        Kernel::Dispatch(args) => dispatch::run(memory, args),
        Kernel::Combine(args) => combine::rows(memory, args),
        Kernel::CombineWeights(args) => combine::weights(memory, args),
        Kernel::LowLatencyDispatch(args) => low_latency::dispatch(memory, args),
        Kernel::LowLatencyCombine(args) => low_latency::combine(memory, args),
    };
}
