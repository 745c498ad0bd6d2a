//! Normal mode inside a node. Each function checks its arguments, sizes its kernel and queues it;
//! the protocols are in `cuda/intranode`.
//!
//! A function that fails has not begun the call that the peers are waiting for, so its caller
//! follows it with [`refuse`].
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod combine;
mod dispatch;
mod geometry;
mod plan;

pub use combine::{CombineOptions, combine, combine_weights};
pub use dispatch::{DispatchOptions, Padding, dispatch};
use ferry_core::{Kernel, Result, abi};
use ferry_executor::Launcher;
pub use plan::{Plan, PlanOptions, dispatch_weights, plan};

/// Queues a call that ends on no rank before it has begun on all.
pub fn barrier(launcher: &Launcher) -> Result<()> {
    let args = abi::BarrierArgs {
        peers: *launcher.window.peers(),
        terms: abi::Terms::new(abi::OP_BARRIER, 1, &[]),
    };
    launcher.launch(Kernel::Barrier(args), geometry::ONE_THREAD_PER_PEER)
}

/// Queues word to the peers that this rank will not make a call, in either mode.
pub fn refuse(launcher: &Launcher) -> Result<()> {
    let args = abi::RefuseArgs { peers: *launcher.window.peers() };
    launcher.launch(Kernel::Refuse(args), geometry::ONE_THREAD_PER_PEER)
}
