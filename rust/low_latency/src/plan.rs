//! What a dispatch leaves for its caller and for its combines.

use ferry_core::abi;
use ferry_executor::{LaunchContext, Provenance, Tensor};

use crate::shape::Shape;

/// Describes the rows that a low-latency dispatch delivered, and tells a combine where to return
/// them. It is the counterpart of DeepEP's handle, and serves any number of combines.
#[derive(Debug)]
pub struct LowLatencyPlan {
    pub(crate) rows_per_expert: Tensor,
    pub(crate) source_token: Tensor,
    pub(crate) source_range: Tensor,
    /// This and the next two are the tables of an `abi::LowLatencyPlanView`.
    pub(crate) slot_source: Tensor,
    pub(crate) header: Tensor,
    pub(crate) returns: Tensor,
    /// Across nodes, the tables of an `abi::InternodePlanView` end to end.
    pub(crate) internode_tables: Option<Tensor>,
    pub(crate) shape: Shape,
    pub(crate) provenance: Provenance,
}

impl LowLatencyPlan {
    /// `[local experts, 1]` of `i32`: how many rows of each expert hold a token.
    pub fn rows_per_expert(&self) -> &Tensor {
        &self.rows_per_expert
    }

    /// `[local experts, capacity]` of `i32`: for each row that holds a token, that token's index on
    /// its source rank. `capacity` is `ranks * max_tokens`.
    pub fn source_token(&self) -> &Tensor {
        &self.source_token
    }

    /// `[local experts, ranks]` of `i64`: which of an expert's rows came from each source rank, as
    /// `first row << 32 | number of rows`.
    pub fn source_range(&self) -> &Tensor {
        &self.source_range
    }

    pub(crate) fn tokens(&self) -> usize {
        self.slot_source.rows()
    }

    pub(crate) fn packed_rows(&self) -> usize {
        self.source_token.rows() * self.source_token.columns()
    }

    /// The tables that a combine reads.
    pub(crate) fn tables(&self) -> impl Iterator<Item = &Tensor> {
        [&self.slot_source, &self.header, &self.returns].into_iter().chain(&self.internode_tables)
    }

    pub(crate) fn view(&self, context: &LaunchContext) -> abi::LowLatencyPlanView {
        let [slot_source, header, returns] =
            [&self.slot_source, &self.header, &self.returns].map(|table| context.table(table));
        abi::LowLatencyPlanView {
            slot_source,
            header,
            returns,
            most_returns: self.returns.rows() as u64,
        }
    }

    /// The addresses of the three tables that the caller can read.
    pub(crate) fn outputs(&self, context: &LaunchContext) -> [abi::Address; 3] {
        [&self.rows_per_expert, &self.source_token, &self.source_range]
            .map(|table| context.table(table))
    }
}

/// The plan's `abi::Return`s, as `[most rows, 2]` of `i32`. Tests check their order, which shows in
/// no result.
///
/// It is a function rather than a method so that it stays out of the public API.
pub fn returns_of(plan: &LowLatencyPlan) -> &Tensor {
    &plan.returns
}
