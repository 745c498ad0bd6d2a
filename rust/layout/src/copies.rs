//! Tensors of the caller's that planning fills, so that no copy kernel has to follow it.
//!
//! Kernels trust a plan's own tables, so the Python packages never hand those out.

use ferry_core::abi::{self, Address};
use ferry_core::{DType, Result, check_limit};
use ferry_executor::{LaunchContext, Tensor, interop};

use crate::plan::{MAX_ALIGNMENT, Plan};

/// Where to write a plan's tables. Each has the shape and type of the [`Plan`] method of its name.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "`Plan` describes the tables")]
pub struct PlanCopies<'a> {
    pub source_end: Option<&'a Tensor>,
    pub source_token: Option<&'a Tensor>,
    pub topk_idx: Option<&'a Tensor>,
    pub rows_per_expert: Option<&'a Tensor>,
    /// The plan then has no weights of its own.
    pub weights: Option<&'a Tensor>,
    /// `[local experts, 1]` of `i32`, and an alignment. With a row per expert it gets the row after each
    /// expert's last. Otherwise it gets the running sum of the rows per expert, each rounded up to that
    /// alignment.
    pub expert_end: Option<(&'a Tensor, usize)>,
    /// `[local experts, 1]` of `i32`, to which the rows per expert are added.
    pub expert_load: Option<&'a Tensor>,
    /// A copy of the router's ids, for a plan that is made from those and not from a layout.
    pub sent_idx: Option<&'a Tensor>,
}

/// The address of `copy`, which must be like `original`, or 0 if there is none.
fn like(
    context: &LaunchContext,
    name: &str,
    copy: Option<&Tensor>,
    original: &Tensor,
) -> Result<Address> {
    copy.map_or(Ok(0), |copy| {
        let operand = context.operand(name, copy).dtype(&[original.dtype()])?;
        operand.shape(original.rows(), original.columns(), "that of the plan's table")?.address()
    })
}

impl PlanCopies<'_> {
    pub(crate) fn of_experts(
        &self,
        context: &LaunchContext,
        plan: &Plan,
    ) -> Result<abi::ExpertCopies> {
        let by_expert = |name, copy| like(context, name, copy, &plan.rows_per_expert);
        let (expert_end, alignment) = self.expert_end.unzip();
        Ok(abi::ExpertCopies {
            rows_per_expert: by_expert("the rows per expert", self.rows_per_expert)?,
            expert_end: by_expert("the experts' ends", expert_end)?,
            expert_load: by_expert("the experts' load", self.expert_load)?,
            alignment: check_limit(
                "the expert alignment",
                alignment.unwrap_or(1),
                1,
                MAX_ALIGNMENT,
            )?,
            reserved: 0,
        })
    }

    /// `topk_idx` is the router's, if the plan is made from it.
    pub(crate) fn of_tokens(
        &self,
        context: &LaunchContext,
        plan: &Plan,
        topk_idx: Option<&Tensor>,
    ) -> Result<abi::TokenCopies> {
        let sent = match (self.sent_idx, topk_idx) {
            (Some(_), None) => {
                return Err(ferry_core::Error::invalid(
                    "the copy of topk_idx",
                    "a plan from a layout has none",
                ));
            }
            (copy, original) => {
                original.map_or(Ok(0), |ids| like(context, "the copy of topk_idx", copy, ids))?
            }
        };
        Ok(abi::TokenCopies {
            source_end: like(context, "the sources' ends", self.source_end, &plan.source_end)?,
            source_token: like(
                context,
                "the source tokens",
                self.source_token,
                &plan.source_token,
            )?,
            held_ids: like(context, "the received ids", self.topk_idx, &plan.held_ids)?,
            topk_idx: sent,
        })
    }

    /// Queues copy kernels for what [`PlanCopies::of_tokens`] has checked, where the planning kernel
    /// does not write it.
    pub(crate) fn queue_token_copies(&self, plan: &Plan, topk_idx: Option<&Tensor>) -> Result<()> {
        let pairs = [
            (self.source_end, Some(&plan.source_end)),
            (self.source_token, Some(&plan.source_token)),
            (self.topk_idx, Some(&plan.held_ids)),
            (self.sent_idx, topk_idx),
        ];
        let mut pairs = pairs.into_iter().filter_map(|(copy, original)| copy.zip(original));
        pairs.try_for_each(|(copy, original)| interop::alias(copy).copy_from(original))
    }

    /// The tensor that the weights go to, checked against its shape.
    pub(crate) fn for_weights(
        &self,
        context: &LaunchContext,
        [rows, columns]: [usize; 2],
    ) -> Result<Option<Tensor>> {
        let Some(weights) = self.weights else { return Ok(None) };
        let operand = context.operand("the received weights", weights).dtype(&[DType::F32])?;
        operand.shape(rows, columns, "that of the plan's weights")?.address()?;
        Ok(Some(interop::alias(weights)))
    }
}
