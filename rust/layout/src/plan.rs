//! A finished plan and its tables.

use std::sync::Arc;

use ferry_core::abi::{self, Address};
use ferry_core::{Error, Result};
use ferry_executor::{LaunchContext, Provenance, Tensor};

pub(crate) const MAX_ALIGNMENT: u32 = 1 << 16;
pub(crate) const NEEDS_IDS: &str = "this needs a routing that follows the ids";

/// Where every row of a routing goes. It is the counterpart of DeepEP's handle, and serves any
/// number of dispatches and combines, of any hidden size, type and SM budget. A group may have many
/// at once.
///
/// A rank *holds* the tokens that reach at least one of its experts. They are ordered by source
/// rank and then by source token. A *slot* is one of a token's top-k choices.
///
/// A plan has either *a row per token*, where each held token has one row, or *a row per expert*,
/// where it has one for each of its local experts. [`PlanOptions::per_expert`] chooses. If
/// [`PlanOptions::max_rows`] was given, the tables of held tokens have that many rows, unless
/// `max_tokens` sets them apart.
///
/// [`PlanOptions::per_expert`]: crate::PlanOptions::per_expert
/// [`PlanOptions::max_rows`]: crate::PlanOptions::max_rows
#[derive(Debug)]
pub struct Plan {
    pub(crate) header: Tensor,
    pub(crate) tiles: Tensor,
    pub(crate) source_end: Tensor,
    pub(crate) source_token: Tensor,
    pub(crate) rows_per_expert: Tensor,
    pub(crate) expert_begin: Tensor,
    pub(crate) held_ids: Tensor,
    /// `Some` exactly if the plan has a row per expert.
    pub(crate) slot_row: Option<Tensor>,
    pub(crate) row_token: Option<Tensor>,
    pub(crate) dropped: Option<Tensor>,
    pub(crate) weights: Option<Tensor>,
    pub(crate) keeps_weights: bool,
    /// This rank's own ids in 16 bits, and whether its tokens go where those say.
    pub(crate) sent_ids: Arc<Tensor>,
    pub(crate) follows_ids: bool,
    pub(crate) counts: Option<Vec<u32>>,
    /// The plan's sizes, with every address 0.
    pub(crate) shape: abi::PlanView,
    pub(crate) provenance: Provenance,
}

impl Plan {
    /// The rows of the tensors that dispatch fills and combine reads.
    pub fn rows(&self) -> usize {
        self.shape.output_rows as usize
    }

    /// `[ranks, 1]` of `i32`: entry `r` is the number of held tokens from ranks 0 to `r`.
    pub fn source_end(&self) -> &Tensor {
        &self.source_end
    }

    /// `[held tokens, 1]` of `i32`: each token's index on its source rank, and -1 past the last
    /// held token.
    pub fn source_token(&self) -> &Tensor {
        &self.source_token
    }

    /// `[held tokens, topk]` of the layout's id type: each slot's expert, counted from this rank's
    /// first expert. It is -1 where the expert is on another rank, and past the last held token.
    pub fn topk_idx(&self) -> &Tensor {
        &self.held_ids
    }

    /// The weights, if they were sent. With a row per token they are `[rows, topk]`, and 0 where
    /// [`Plan::topk_idx`] is -1. With a row per expert they are `[rows, 1]`: the sum over the slots
    /// that name the row's expert, and 0 for padding.
    pub fn weights(&self) -> Option<&Tensor> {
        self.weights.as_ref()
    }

    /// `[local experts, 1]` of `i32`: how many tokens reach each expert, not counting padding.
    pub fn rows_per_expert(&self) -> &Tensor {
        &self.rows_per_expert
    }

    /// `[local experts + 1, 1]` of `i32`: the running sum of [`Plan::rows_per_expert`], each count
    /// rounded up to the alignment. With a row per expert, that is where each expert's rows begin.
    pub fn expert_begin(&self) -> &Tensor {
        &self.expert_begin
    }

    /// [`Plan::rows_per_expert`] on the host. It is `None` for a plan made with `max_rows`, since
    /// the host has then not waited for the counts.
    pub fn counts(&self) -> Option<&[u32]> {
        self.counts.as_deref()
    }

    /// `[1, 1]` of `i32`, with [`PlanOptions::drop_overflow`](crate::PlanOptions::drop_overflow): how many rows
    /// this rank has dropped. The rows per expert, and where they begin, are those that remain.
    pub fn dropped_rows(&self) -> Option<&Tensor> {
        self.dropped.as_ref()
    }

    /// The shape of [`Plan::weights`].
    pub(crate) fn weights_shape(&self) -> [usize; 2] {
        [self.rows(), if self.is_per_expert() { 1 } else { self.shape.topk as usize }]
    }

    pub(crate) fn sent_ids(&self) -> Result<&Tensor> {
        self.follows_ids
            .then_some(&*self.sent_ids)
            .ok_or_else(|| Error::invalid("the plan", NEEDS_IDS))
    }

    pub(crate) fn is_per_expert(&self) -> bool {
        self.slot_row.is_some()
    }

    /// The plan as a kernel takes it. It fails if this group's kernels could not trust the tables.
    pub(crate) fn view(&self, context: &LaunchContext) -> Result<abi::PlanView> {
        self.provenance.check("the plan", context)?;
        Ok(abi::PlanView {
            header: context.table(&self.header),
            tiles: context.table(&self.tiles),
            source_end: context.table(&self.source_end),
            source_token: context.table(&self.source_token),
            rows_per_expert: context.table(&self.rows_per_expert),
            expert_begin: context.table(&self.expert_begin),
            slot_row: optional(context, self.slot_row.as_ref()),
            row_token: optional(context, self.row_token.as_ref()),
            dropped: optional(context, self.dropped.as_ref()),
            ..self.shape
        })
    }

    /// The signature of a call that follows this plan. The transport fills in the channels.
    pub(crate) fn signature(
        &self,
        operation: u32,
        others: &[(abi::SignatureField, u32)],
    ) -> abi::CallSignature {
        signature(operation, &self.shape, self.is_per_expert(), others)
    }
}

pub(crate) fn signature(
    operation: u32,
    shape: &abi::PlanView,
    per_expert: bool,
    others: &[(abi::SignatureField, u32)],
) -> abi::CallSignature {
    let of_plan = [
        (abi::FIELD_EXPERTS, shape.experts),
        (abi::FIELD_TOPK, shape.topk),
        (abi::FIELD_ALIGNMENT, if per_expert { shape.alignment } else { 0 }),
    ];
    abi::CallSignature::new(operation, 0, &[&of_plan, others].concat())
}

/// The address of a table, or 0 if there is none.
pub(crate) fn optional(context: &LaunchContext, table: Option<&Tensor>) -> Address {
    table.map_or(0, |table| context.table(table))
}
