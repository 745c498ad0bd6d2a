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
    let arriving = ArrivingWeights::allocate(context, plan)?;
    transport.plan(
        context,
        abi::PlanArgs {
            peers: *context.window.peers(),
            signature: plan.signature(abi::OP_DISPATCH_WEIGHTS, &[]),
            plan: view,
            tiles: view.tiles,
            weights: address,
            held_ids: context.table(&plan.held_ids),
            held_weights: context.table(&arriving.held),
            id_bytes: plan.held_ids.dtype().size() as u32,
            keeps_weights: plan.keeps_weights.into(),
            ..abi::zeroed()
        },
    )?;
    arriving.finish(context, plan)
}

/// Queues bringing back one value for each slot.
pub fn combine_weights(
    context: &LaunchContext,
    transport: &dyn Transport,
    plan: &Plan,
    input: &Tensor,
) -> Result<Tensor> {
    let view = plan.view(context)?;
    let topk = view.topk as usize;
    let columns = if plan.is_per_expert() { 1 } else { topk };
    let operand = context.operand("the weights", input).dtype(&[DType::F32])?;
    let input = operand.shape(plan.rows(), columns, "that of the plan's weights")?.address()?;
    let output = context.device().empty(view.tokens as usize, topk, DType::F32)?;
    let args = abi::CombineWeightsArgs {
        peers: *context.window.peers(),
        signature: plan.signature(abi::OP_COMBINE_WEIGHTS, &[]),
        plan: view,
        input,
        output: context.table(&output),
        ..abi::zeroed()
    };
    transport.combine_weights(context, args)?;
    Ok(output)
}

/// Room for weights: by slot as they arrive, and by row if the plan has a row per expert.
pub(crate) struct ArrivingWeights {
    pub held: Tensor,
    by_row: Option<Tensor>,
}

impl ArrivingWeights {
    pub fn allocate(context: &LaunchContext, plan: &Plan) -> Result<Self> {
        let floats = |rows, columns| context.device().empty(rows, columns, DType::F32);
        Ok(Self {
            held: floats(plan.held_ids.rows(), plan.held_ids.columns())?,
            by_row: plan.is_per_expert().then(|| floats(plan.rows(), 1)).transpose()?,
        })
    }

    /// Returns the weights in the shape of [`Plan::weights`]. Their arrival must be queued already.
    pub fn finish(self, context: &LaunchContext, plan: &Plan) -> Result<Tensor> {
        let Some(mut by_row) = self.by_row else { return Ok(self.held) };
        by_row.fill(0)?;
        expand::weigh_rows(context, plan, &self.held, &by_row)?;
        Ok(by_row)
    }
}
