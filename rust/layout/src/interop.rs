//! Options and tables of normal mode that only `deep_ep` needs, to match DeepEP's results. These
//! are functions rather than methods so that they stay out of the public API.

use ferry_executor::Tensor;

use crate::combine::CombineOptions;
use crate::plan::Plan;
use crate::planning::PlanOptions;

/// With a row per token, delivers all of a token's weights. By default the weights of the slots
/// whose experts are on other ranks arrive as 0.
pub fn keep_weights(mut options: PlanOptions<'_>, keeps_weights: bool) -> PlanOptions<'_> {
    options.keeps_weights = keeps_weights;
    options
}

/// Adds the partial sums of the ranks, and those of the nodes, in the order of the last top-k slot
/// that each serves. By default they are added in rank order.
pub fn in_slot_order(mut options: CombineOptions<'_>, by_slot: bool) -> CombineOptions<'_> {
    options.by_slot = by_slot;
    options
}

/// With a row per expert, the row of each slot of each held token. `abi::PlanView::slot_row` gives
/// the encoding.
pub fn slot_row(plan: &Plan) -> Option<&Tensor> {
    plan.slot_row.as_ref()
}
