//! The caller's choices for a plan.

use ferry_core::{Error, Result};
use ferry_executor::Tensor;

use crate::copies::PlanCopies;

/// What kind of plan to make. By default it has a row per token, exact sizes and no weights.
///
/// All ranks must choose the same options, except for `drop_overflow` and the values of `max_rows`
/// and `max_tokens`.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct PlanOptions<'a> {
    pub(crate) weights: Option<&'a Tensor>,
    pub(crate) alignment: Option<usize>,
    pub(crate) max_rows: Option<usize>,
    pub(crate) max_tokens: Option<usize>,
    pub(crate) drops_overflow: bool,
    pub(crate) copies: PlanCopies<'a>,
    /// Set by [`interop::keep_weights`](crate::interop::keep_weights).
    pub(crate) keeps_weights: bool,
}

impl<'a> PlanOptions<'a> {
    /// Sends the router's weights, `[tokens, topk]` of `f32`, to the experts' ranks. They arrive in
    /// [`Plan::weights`](crate::Plan::weights).
    pub fn weights(self, weights: &'a Tensor) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// Gives a token one row for each of its local experts, and groups the rows by expert, as a
    /// grouped GEMM needs them. Each expert's rows begin on a multiple of `alignment`. A token is
    /// still sent to a rank only once.
    pub fn per_expert(self, alignment: usize) -> Self {
        Self { alignment: Some(alignment), ..self }
    }

    /// Makes room for `rows` instead of waiting to learn how many arrive, so that a graph can
    /// capture the call. If more arrive, the group ends with
    /// [`Error::Overflow`](ferry_core::Error::Overflow).
    ///
    /// With a row per token, the tokens of all ranks together are always enough. With a row per
    /// expert, multiply that by `min(topk, local experts)` and add `alignment - 1` for each local
    /// expert.
    pub fn max_rows(self, rows: usize) -> Self {
        Self { max_rows: Some(rows), ..self }
    }

    /// Gives the tables by held token room for `tokens` instead of for `max_rows`. The tokens of all
    /// ranks together are always enough. With a row per expert that is far less than the safe
    /// `max_rows`, so the plan is smaller and is made sooner. It needs `max_rows` and a row per expert.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// Drops the rows that do not fit `max_rows`, instead of ending the group. They are the last ones
    /// in the usual order: by expert, then by source rank, then by token. A dropped row counts as
    /// zeros in a combine, and [`Plan::dropped_rows`](crate::Plan::dropped_rows) says how many there are.
    ///
    /// It needs a row per expert, and [`PlanOptions::max_tokens`], which must still be enough.
    pub fn drop_overflow(self) -> Self {
        Self { drops_overflow: true, ..self }
    }

    /// Refuses options that do not go together.
    pub(crate) fn check(&self) -> Result<()> {
        if self.max_tokens.is_some() && (self.max_rows.is_none() || self.alignment.is_none()) {
            return Err(Error::invalid("max_tokens", "it needs max_rows and a row per expert"));
        }
        if self.drops_overflow && self.max_tokens.is_none() {
            let problem = "it needs max_rows, max_tokens and a row per expert";
            return Err(Error::invalid("drop_overflow", problem));
        }
        Ok(())
    }
}
