//! Dense routing, for `deep_ep.HybridEPBuffer`: a token has a flag and a probability for every
//! expert, in place of top-k ids and weights. The plans here must have a row per expert.

use ferry_core::Result;
use ferry_executor::Tensor;
pub use ferry_layout::dense::{Choices, PlanSummary, Probs};
use ferry_layout::{Plan, dense};

use crate::group::Group;

/// Fills `ids`, `[tokens, topk]` of `i32`, with each token's experts in ascending order, and the
/// tensor beside the probabilities with their weights. A plan can be made from the two. It waits
/// for no peer.
///
/// If a map gives a token more experts than `ids` has columns, the group ends with an error that
/// names the token.
pub fn gather_routing(
    group: &mut Group,
    choices: Choices,
    ids: &mut Tensor,
    weights: Option<(Probs, &mut Tensor)>,
) -> Result<()> {
    group.call(|context| dense::gather_routing(context, choices, ids, weights))
}

/// [`Group::dispatch_weights`] from `probs`, which is `[tokens, experts]` of `f32`.
pub fn dispatch_probs(group: &mut Group, plan: &Plan, probs: &Tensor) -> Result<Tensor> {
    group.call(|context| dense::dispatch_probs(context, &*group.state.transport, plan, probs))
}

/// [`Group::combine_weights`] into `probs`, which is `[tokens, experts]` of `f32`. It gets 0 where
/// a token has no row with an expert.
pub fn combine_probs(
    group: &mut Group,
    plan: &Plan,
    by_row: &Tensor,
    probs: &mut Tensor,
) -> Result<()> {
    let transport = &*group.state.transport;
    group.call(|context| dense::combine_probs(context, transport, plan, by_row, probs))
}

/// Writes a plan's counts to the caller's tensors, without waiting for a peer. If the plan ends in
/// a fault after this is queued, every count is 0 and the flag is 1.
pub fn summarize_plan(group: &mut Group, plan: &Plan, summary: PlanSummary) -> Result<()> {
    group.call(|context| dense::summarize_plan(context, plan, summary))
}
