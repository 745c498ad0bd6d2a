//! Normal mode on one node. `ferry_layout` checks a call's arguments, and this crate sizes and
//! launches its kernel. Each call is one kernel, whose protocol is at the top of its file in
//! `cuda/intranode`.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod geometry;
mod roles;

use ferry_core::{Kernel, Result, abi, check_limit};
use ferry_executor::LaunchContext;
use ferry_layout::Transport;

/// The transport of a group whose ranks all map each other's windows.
pub struct OneNode;

impl Transport for OneNode {
    fn barrier(&self, context: &LaunchContext) -> Result<()> {
        let args = abi::BarrierArgs {
            peers: *context.window.peers(),
            signature: abi::CallSignature::new(abi::OP_BARRIER, 1, &[]),
        };
        context.launch(Kernel::Barrier(args), geometry::ONE_THREAD_PER_PEER)
    }

    fn refuse(&self, context: &LaunchContext) -> Result<()> {
        let args = abi::RefuseArgs { peers: *context.window.peers() };
        context.launch(Kernel::Refuse(args), geometry::ONE_THREAD_PER_PEER)
    }

    fn plan(&self, context: &LaunchContext, mut args: abi::PlanArgs) -> Result<()> {
        let grid = geometry::plan(&context.budget, &mut args)?;
        context.launch(Kernel::Plan(args), grid)
    }

    fn dispatch(&self, context: &LaunchContext, mut args: abi::DispatchArgs) -> Result<()> {
        let grid = geometry::dispatch(&context.budget, &mut args)?;
        context.launch(Kernel::Dispatch(args), grid)
    }

    fn combine(&self, context: &LaunchContext, mut args: abi::CombineArgs) -> Result<()> {
        let grid = geometry::combine(&context.budget, &mut args)?;
        // A ring counts its chunks in 32 bits.
        let most_tokens = i32::MAX as u32 / args.chunks_per_row.value;
        check_limit(
            "the number of tokens of this size",
            args.plan.tokens as usize,
            0,
            most_tokens,
        )?;
        context.launch(Kernel::Combine(args), grid)
    }

    fn combine_weights(
        &self,
        context: &LaunchContext,
        mut args: abi::CombineWeightsArgs,
    ) -> Result<()> {
        let grid = geometry::combine_weights(&context.budget, &mut args)?;
        context.launch(Kernel::CombineWeights(args), grid)
    }
}
