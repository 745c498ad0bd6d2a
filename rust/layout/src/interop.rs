//! Options and tables of normal mode that Ferry's own crates and Python packages need, mostly to
//! match DeepEP's results. These are functions rather than methods so that they stay out of the
//! public API.

use ferry_core::abi;
use ferry_executor::Tensor;

use crate::combine::CombineOptions;
pub use crate::copies::PlanCopies;
use crate::plan::Plan;
use crate::plan_options::PlanOptions;

/// With a row per token, delivers all of a token's weights. By default the weights of the slots
/// whose experts are on other ranks arrive as 0.
pub fn keep_weights(mut options: PlanOptions<'_>, keeps_weights: bool) -> PlanOptions<'_> {
    options.keeps_weights = keeps_weights;
    options
}

/// Sets `max_rows`, unless it is set already.
pub fn or_max_rows(options: PlanOptions<'_>, rows: usize) -> PlanOptions<'_> {
    PlanOptions { max_rows: options.max_rows.or(Some(rows)), ..options }
}

/// Has planning write its tables to the caller's tensors too.
pub fn copy_tables<'a>(options: PlanOptions<'a>, copies: PlanCopies<'a>) -> PlanOptions<'a> {
    PlanOptions { copies, ..options }
}

/// Adds the partial sums of the ranks, and those of the nodes, in the order of the last top-k slot
/// that each serves. By default they are added in rank order.
pub fn in_slot_order(mut options: CombineOptions<'_>, by_slot: bool) -> CombineOptions<'_> {
    options.order = if by_slot { abi::SUM_BY_SLOT } else { abi::SUM_BY_RANK };
    options
}

/// As [`in_slot_order`], but the ranks' partial sums are not first summed and rounded on each node.
pub fn without_node_sums(mut options: CombineOptions<'_>) -> CombineOptions<'_> {
    options.order = abi::SUM_WITHOUT_NODES;
    options
}

/// With a row per expert, takes each held token's rows from `table` instead of from the plan, so that
/// the input may have any number of rows. It is `[held tokens, topk]` of `i32`, with -1 for no row.
/// With one rounding, only the entries of the slots whose experts are local are read.
///
/// Kernels trust the table: every entry must be below the input's number of rows.
pub fn with_slot_rows<'a>(
    mut options: CombineOptions<'a>,
    table: &'a Tensor,
) -> CombineOptions<'a> {
    options.slot_rows = Some(table);
    options
}

/// With a row per expert, the row of each slot of each held token. `abi::PlanView::slot_row` gives
/// the encoding.
pub fn slot_row(plan: &Plan) -> Option<&Tensor> {
    plan.slot_row.as_ref()
}

/// This rank's own ids, `[tokens, topk]` of `i16`, with -1 for every slot that was not routed.
pub fn sent_ids(plan: &Plan) -> &Tensor {
    &plan.sent_ids
}
