//! What queues the kernels of a checked call.

use ferry_core::{Kernel, Result, abi, check_limit};
use ferry_executor::Launcher;

use crate::geometry;

/// Each method takes arguments in which all but the kernel's geometry is filled in.
#[allow(missing_docs, reason = "`cuda/common/abi.h` describes the calls")]
pub trait Carrier {
    /// Queues a call that ends on no rank before it has begun on all.
    fn barrier(&self, launcher: &Launcher) -> Result<()>;

    /// Queues word to the peers that this rank will not make a call, in either mode.
    fn refuse(&self, launcher: &Launcher) -> Result<()>;

    fn plan(&self, launcher: &Launcher, args: abi::PlanArgs) -> Result<()>;

    fn dispatch(&self, launcher: &Launcher, args: abi::DispatchArgs) -> Result<()>;

    fn combine(&self, launcher: &Launcher, args: abi::CombineArgs) -> Result<()>;

    fn combine_weights(&self, launcher: &Launcher, args: abi::CombineWeightsArgs) -> Result<()>;
}

/// The carrier of a group whose ranks all map each other's windows.
pub struct OneNode;

impl Carrier for OneNode {
    fn barrier(&self, launcher: &Launcher) -> Result<()> {
        let args = abi::BarrierArgs {
            peers: *launcher.window.peers(),
            terms: abi::Terms::new(abi::OP_BARRIER, 1, &[]),
        };
        launcher.launch(Kernel::Barrier(args), geometry::ONE_THREAD_PER_PEER)
    }

    fn refuse(&self, launcher: &Launcher) -> Result<()> {
        let args = abi::RefuseArgs { peers: *launcher.window.peers() };
        launcher.launch(Kernel::Refuse(args), geometry::ONE_THREAD_PER_PEER)
    }

    fn plan(&self, launcher: &Launcher, mut args: abi::PlanArgs) -> Result<()> {
        let grid = geometry::plan(&launcher.budget, &mut args)?;
        launcher.launch(Kernel::Plan(args), grid)
    }

    fn dispatch(&self, launcher: &Launcher, mut args: abi::DispatchArgs) -> Result<()> {
        let grid = geometry::dispatch(&launcher.budget, &mut args)?;
        launcher.launch(Kernel::Dispatch(args), grid)
    }

    fn combine(&self, launcher: &Launcher, mut args: abi::CombineArgs) -> Result<()> {
        let grid = geometry::combine(&launcher.budget, &mut args)?;
        // A ring counts its pieces in 32 bits.
        let most_tokens = i32::MAX as u32 / args.pieces_per_row.value;
        check_limit(
            "the number of tokens of this size",
            args.plan.tokens as usize,
            0,
            most_tokens,
        )?;
        launcher.launch(Kernel::Combine(args), grid)
    }

    fn combine_weights(
        &self,
        launcher: &Launcher,
        mut args: abi::CombineWeightsArgs,
    ) -> Result<()> {
        let grid = geometry::combine_weights(&launcher.budget, &mut args)?;
        launcher.launch(Kernel::CombineWeights(args), grid)
    }
}
