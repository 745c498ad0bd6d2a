//! One whole layer in normal mode, with every output compared with the reference.

mod calls;
mod expected;

use anyhow::{Context, Result};
use ferry::{DType, Group, GroupOptions, Padding, RowFormat};
use ferry_reference::Routing;
use ferry_test_support::{Executor, Memory, Pattern, Slab, capture, failed_in, options};

pub use calls::Layer;

/// How combine groups, orders and rounds the terms of a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    ByRank,
    BySlot,
    WithoutNodeSums,
    RoundOnce,
}

/// The room that a plan has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    /// The rows are counted, unless the layer is captured. It then has room as for `MaxRows`.
    Exact,
    /// `max_rows` for the worst case.
    MaxRows,
    /// That and `max_tokens`.
    MaxTokens,
    /// `max_tokens` for the worst case, and `drop_overflow` beyond this many rows.
    DropsBeyond(usize),
}

/// Choices that must not change a layer's results.
#[derive(Clone, Copy, Debug)]
pub struct Way {
    pub memory: Memory,
    /// Whether small batches are sent eagerly. It matters only on one node.
    pub is_eager: bool,
    /// Whether one call plans and dispatches, and also fills the caller's copies of the tables.
    pub is_fused: bool,
}

/// The shapes and options of a layer: layout, plan, dispatch, combine, and both calls for weights.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub ranks: usize,
    /// The ranks' token counts, repeated as needed.
    pub tokens: &'static [usize],
    pub hidden: usize,
    pub experts: usize,
    pub topk: usize,
    pub pattern: Pattern,
    pub id_type: DType,
    pub dispatched: DType,
    pub combined: DType,
    pub scale_columns: usize,
    pub column_major_scales: bool,
    /// With a cast, `dispatched` is the input's type, and `scale_columns` is not used.
    pub cast: Option<RowFormat>,
    pub tiled_scales: bool,
    pub payload_words: usize,
    pub returns_fp8: bool,
    /// With a row per expert, the alignment of each expert's rows. `None` gives a row per token.
    pub per_expert: Option<usize>,
    /// Whether the plan has room for the worst case, and the layer is captured and replayed as a
    /// graph.
    pub captured: bool,
    pub room: Room,
    /// Whether the plan follows a layout whose tables the caller has given.
    pub is_given: bool,
    pub padding: Padding,
    pub order: Order,
    /// Whether combine's input has its rows in another order, which a table of the caller's gives.
    pub has_slot_rows: bool,
    pub weighted: bool,
    pub biases: usize,
    /// The layer runs with each of these; see [`Scenario::ways`].
    pub memories: &'static [Memory],
    pub misaligned: bool,
    pub sms: usize,
    pub staging_bytes: usize,
}

/// A small layer, which the tests vary.
pub const BASE: Scenario = Scenario {
    ranks: 4,
    tokens: &[70, 33, 1, 129],
    hidden: 512,
    experts: 32,
    topk: 4,
    pattern: Pattern::Messy,
    id_type: DType::I64,
    dispatched: DType::BF16,
    combined: DType::BF16,
    scale_columns: 0,
    column_major_scales: false,
    cast: None,
    tiled_scales: false,
    payload_words: 0,
    returns_fp8: false,
    per_expert: None,
    captured: false,
    room: Room::Exact,
    is_given: false,
    padding: Padding::Untouched,
    order: Order::ByRank,
    has_slot_rows: false,
    weighted: false,
    biases: 0,
    memories: &Memory::ALL,
    misaligned: false,
    sms: 4,
    staging_bytes: 32 << 20,
};

impl Scenario {
    pub fn options(&self) -> GroupOptions {
        options().sms(self.sms).staging_bytes(self.staging_bytes)
    }

    /// The options for several nodes, where even a round of one token needs up to eight rows of
    /// staging for each rank.
    pub fn options_across(&self) -> GroupOptions {
        let row =
            self.hidden * self.dispatched.size().max(self.combined.size()) + 4 * self.scale_columns;
        self.options().staging_bytes(self.staging_bytes.max(8 * self.ranks * (row + 512)))
    }

    /// Runs the layer in a new group of threads.
    pub fn check(self, executor: Executor) -> Result<()> {
        let options = if executor.nodes.is_some() { self.options_across() } else { self.options() };
        let outcome = executor.run(self.ranks, &options, |group| self.check_rank(group));
        outcome.map(drop).map_err(failed_in(self))
    }

    /// Runs this rank's part of the layer in an existing group.
    pub fn check_rank(&self, group: &mut Group) -> Result<()> {
        let is_one_node = group.nodes().iter().all(|&node| node == 0);
        let mut ways = self.ways().filter(|way| is_one_node || way.is_eager).enumerate();
        ways.try_for_each(|(turn, way)| self.check_way(group, way, turn))
    }

    /// Each kind of memory with both protocols of one node. One of the two runs is fused, and they
    /// swap from one kind of memory to the next. Across nodes only the first of them is needed.
    pub fn ways(&self) -> impl Iterator<Item = Way> {
        self.memories.iter().enumerate().flat_map(|(index, &memory)| {
            [true, false].map(|is_eager| Way {
                memory,
                is_eager,
                is_fused: is_eager == (index % 2 == 0),
            })
        })
    }

    pub fn routing(&self, seed: usize) -> Routing {
        let tokens: Vec<usize> = self.tokens.iter().copied().cycle().take(self.ranks).collect();
        self.pattern.routing(seed, &tokens, self.experts, self.topk)
    }

    /// Runs the layer in one way. Unless it is captured, its routing is that of the seed `turn`.
    pub fn check_way(&self, group: &mut Group, way: Way, turn: usize) -> Result<()> {
        let mut slab = Slab::new(self.misaligned);
        let mut layer = Layer::new(*self, way, group, &mut slab, turn)?;
        let outcome = if self.captured {
            let (graph, _) = capture(group, |group| layer.queue(group))?;
            (0..3).try_for_each(|replay| {
                layer.check(group, &mut slab, 10 * turn + replay, |_, _| graph.replay())
            })
        } else {
            layer.check(group, &mut slab, turn, |layer, group| layer.queue(group).map(drop))
        };
        outcome.with_context(|| format!("{way:?}"))
    }

    /// The plan's `max_rows` and `max_tokens`, on a rank with that many experts.
    fn limits(&self, local_experts: usize) -> (Option<usize>, Option<usize>) {
        let tokens: usize = self.tokens.iter().cycle().take(self.ranks).sum();
        let rows = self.per_expert.map_or(tokens, |alignment| {
            tokens * self.topk.min(local_experts) + (alignment - 1) * local_experts
        });
        match self.room {
            Room::Exact => (self.captured.then_some(rows), None),
            Room::MaxRows => (Some(rows), None),
            Room::MaxTokens => (Some(rows), Some(tokens)),
            Room::DropsBeyond(rows) => (Some(rows), Some(tokens)),
        }
    }
}
