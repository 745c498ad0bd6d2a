//! Moving one float for each slot along a plan, in either direction.

use ferry_core::abi::{self, Address};
use ferry_core::{DType, Result};
use ferry_executor::{LaunchContext, Tensor};

use crate::expand;
use crate::plan::Plan;
use crate::transport::Transport;

pub(crate) fn check_weights(
    context: &LaunchContext,
    shape: &abi::PlanView,
    weights: &Tensor,
) -> Result<Address> {
    let operand = context.operand("the weights", weights).dtype(&[DType::F32])?;
    operand.shape(shape.tokens as usize, shape.topk as usize, "[tokens, topk]")?.address()
}

/// Queues sending new weights along `plan`.
pub fn dispatch_weights(
    context: &LaunchContext,
    transport: &dyn Transport,
    plan: &Plan,
    weights: &Tensor,
) -> Result<Tensor> {
    let view = plan.view(context)?;
    let address = check_weights(context, &view, weights)?;
    let arriving = ArrivingWeights::allocate(context, transport, plan, None)?;
    let mut args = abi::PlanArgs {
        peers: *context.window.peers(),
        signature: plan.signature(abi::OP_DISPATCH_WEIGHTS, &[]),
        plan: view,
        tiles: view.tiles,
        ids: context.table(&plan.sent_ids),
        weights: address,
        held_ids: context.table(&plan.held_ids),
        id_bytes: plan.held_ids.dtype().size() as u32,
        follows_ids: plan.follows_ids.into(),
        keeps_weights: plan.keeps_weights.into(),
        ..abi::zeroed()
    };
    arriving.describe(context, &mut args);
    transport.plan(context, args)?;
    arriving.finish(context, plan)
}

/// Queues bringing back one value for each slot.
pub fn combine_weights(
    context: &LaunchContext,
    transport: &dyn Transport,
    plan: &Plan,
    input: &Tensor,
) -> Result<Tensor> {
    let [rows, columns] = plan.weights_shape();
    let operand = context.operand("the weights", input).dtype(&[DType::F32])?;
    let input = operand.shape(rows, columns, "that of the plan's weights")?.address()?;
    bring_back(context, transport, plan, abi::CombineWeightsArgs { input, ..abi::zeroed() })
}

/// Queues the kernel that brings back a value for each slot. `input` has the arguments that describe
/// those values.
pub(crate) fn bring_back(
    context: &LaunchContext,
    transport: &dyn Transport,
    plan: &Plan,
    input: abi::CombineWeightsArgs,
) -> Result<Tensor> {
    let view = plan.view(context)?;
    let output = context.device().empty(view.tokens as usize, view.topk as usize, DType::F32)?;
    let args = abi::CombineWeightsArgs {
        peers: *context.window.peers(),
        signature: plan.signature(abi::OP_COMBINE_WEIGHTS, &[]),
        plan: view,
        output: context.table(&output),
        ..input
    };
    transport.combine_weights(context, args)?;
    Ok(output)
}

/// Room for the weights that a plan delivers.
pub(crate) struct ArrivingWeights {
    /// In the shape of [`Plan::weights`].
    result: Tensor,
    per_expert: bool,
    /// The weights by slot, if another kernel has to turn them into weights by row.
    by_slot: Option<Tensor>,
}

impl ArrivingWeights {
    /// `result` is the caller's tensor for them, if there is one.
    pub fn allocate(
        context: &LaunchContext,
        transport: &dyn Transport,
        plan: &Plan,
        result: Option<Tensor>,
    ) -> Result<Self> {
        let floats =
            |[rows, columns]: [usize; 2]| context.device().empty(rows, columns, DType::F32);
        let per_expert = plan.is_per_expert();
        let has_two_steps = per_expert && !transport.plans_in_one_kernel();
        let by_slot = [plan.held_ids.rows(), plan.held_ids.columns()];
        Ok(Self {
            result: result.map_or_else(|| floats(plan.weights_shape()), Ok)?,
            per_expert,
            by_slot: has_two_steps.then(|| floats(by_slot)).transpose()?,
        })
    }

    /// Tells the planning kernel where to write.
    pub fn describe(&self, context: &LaunchContext, args: &mut abi::PlanArgs) {
        match &self.by_slot {
            Some(by_slot) => args.held_weights = context.table(by_slot),
            None if self.per_expert => args.row_weights = context.table(&self.result),
            None => args.held_weights = context.table(&self.result),
        }
    }

    /// Returns the weights in the shape of [`Plan::weights`]. Their arrival must be queued already.
    pub fn finish(mut self, context: &LaunchContext, plan: &Plan) -> Result<Tensor> {
        if let Some(by_slot) = &self.by_slot {
            self.result.fill(0)?;
            expand::weigh_rows(context, plan, by_slot, &self.result)?;
        }
        Ok(self.result)
    }
}
