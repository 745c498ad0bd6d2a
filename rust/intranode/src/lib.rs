//! Normal mode on one node. `ferry_layout` checks a call's arguments, and this crate sizes and
//! launches its kernel. Each call is one kernel, whose protocol is at the top of its file in
//! `cuda/intranode`.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod geometry;
mod roles;

use ferry_core::{DType, Kernel, Result, abi, check_limit};
use ferry_executor::{Grid, LaunchContext, Tensor};
use ferry_layout::Transport;

/// The transport of a group whose ranks all map each other's windows.
pub struct OneNode;

/// A dispatch that can no longer be refused.
struct SizedDispatch {
    args: abi::DispatchArgs,
    grid: Grid,
    /// Keeps `args.held_scales` allocated until the kernel is queued.
    _held_scales: Option<Tensor>,
}

impl SizedDispatch {
    fn new(context: &LaunchContext, mut args: abi::DispatchArgs) -> Result<Self> {
        // Scales that are not row-major would each be a lone 4-byte store, here or across NVLink. So
        // they travel with their rows, and the receiver transposes them.
        let mut held_scales = None;
        let scales = args.output_scales;
        if scales.is_tiled != 0 || (args.scale_columns > 1 && scales.column_stride != 1) {
            let (held, pitch) = (args.plan.capacity, args.scale_columns.next_multiple_of(4));
            let scratch = context.device().empty(held as usize, pitch as usize, DType::I32)?;
            args.held_scales = context.table(held_scales.insert(scratch));
            (args.output_offset, args.output_scales_offset) = (0, 0);
        }
        let grid = geometry::dispatch(&context.budget, &mut args)?;
        Ok(Self { args, grid, _held_scales: held_scales })
    }

    fn queue(self, context: &LaunchContext) -> Result<()> {
        context.launch(Kernel::Dispatch(self.args), self.grid)
    }
}

impl Transport for OneNode {
    fn barrier(&self, context: &LaunchContext, signature: abi::CallSignature) -> Result<()> {
        let args = abi::BarrierArgs { peers: *context.window.peers(), signature };
        context.launch(Kernel::Barrier(args), geometry::ONE_THREAD_PER_PEER)
    }

    fn refuse(&self, context: &LaunchContext) -> Result<()> {
        let args = abi::RefuseArgs { peers: *context.window.peers() };
        context.launch(Kernel::Refuse(args), geometry::ONE_THREAD_PER_PEER)
    }

    fn plan(&self, context: &LaunchContext, mut args: abi::PlanArgs) -> Result<()> {
        let grid = geometry::plan(&context.budget, &mut args);
        context.launch(Kernel::Plan(args), grid)
    }

    fn plans_in_one_kernel(&self) -> bool {
        true
    }

    fn plan_and_dispatch(
        &self,
        context: &LaunchContext,
        mut plan: abi::PlanArgs,
        dispatch: abi::DispatchArgs,
    ) -> Result<()> {
        let dispatch = SizedDispatch::new(context, abi::DispatchArgs { is_staged: 1, ..dispatch })?;
        let args = &dispatch.args;
        plan.signature.values[abi::FIELD_OPERATION as usize] = abi::OP_PLAN_DISPATCH;
        // An eager dispatch kernel exchanges no signature, so the planning kernel compares its shapes.
        for field in [abi::FIELD_TYPE, abi::FIELD_HIDDEN, abi::FIELD_SCALES, abi::FIELD_VARIANT] {
            plan.signature.values[field as usize] = args.signature.values[field as usize];
        }
        plan.rows = args.eager_rows();
        self.plan(context, plan)?;
        dispatch.queue(context)
    }

    fn dispatch(&self, context: &LaunchContext, args: abi::DispatchArgs) -> Result<()> {
        SizedDispatch::new(context, args)?.queue(context)
    }

    fn combine(&self, context: &LaunchContext, mut args: abi::CombineArgs) -> Result<()> {
        if args.packs != 0 {
            args.input_offset = 0;
        }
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
