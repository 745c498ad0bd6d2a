//! One decoding step, a dispatch and a combine, with every output compared with the reference.

mod calls;
mod expected;

use anyhow::{Context, Result};
use ferry::{Cast, DType, Group, GroupOptions, LowLatencyOptions, ReturnPath, ScaleLayout};
use ferry_reference::Routing;
use ferry_test_support::{Executor, Memory, Pattern, Slab, failed_in, finish_calls, options};

pub use calls::{CombineTensors, DispatchTensors, Step};

/// The value at which a counter says that its rows are ready.
pub const READY: u32 = 5;

/// What a dispatch does with the rows.
#[derive(Clone, Copy, Debug)]
pub enum Form {
    AsIs,
    Cast(Cast),
    /// Rows that are quantised already, with this many column-major scales.
    Scaled(usize),
}

/// The ids that a combine is given.
#[derive(Clone, Copy, Debug)]
pub enum CombineIds {
    None,
    /// The dispatch's, with further slots set to -1.
    Thinned,
    /// Each token has `topk` slots, drawn at random from the dispatch's, so that they are permuted,
    /// repeated and left out. Every third token keeps its first slots as they were. The last
    /// `fewer_tokens` tokens are not combined.
    Redrawn {
        topk: usize,
        fewer_tokens: usize,
    },
}

/// The shapes and options of a step.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub ranks: usize,
    /// The ranks' token counts, repeated as needed.
    pub tokens: &'static [usize],
    pub max_tokens: usize,
    pub hidden: usize,
    pub experts: usize,
    pub topk: usize,
    pub pattern: Pattern,
    pub id_type: DType,
    pub input: DType,
    pub form: Form,
    pub scale_layout: ScaleLayout,
    pub payload_words: usize,
    /// Whether dispatch counts the rows that have arrived.
    pub counts_arrivals: bool,
    pub returns_fp8: bool,
    /// With counters for combine, the rows of a block. Those of the rows in use are ready from the start.
    pub ready_rows: Option<usize>,
    pub combined: DType,
    pub combine_ids: CombineIds,
    /// Whether dispatch is asked for its waiting times, which are not checked here.
    pub timed: bool,
    pub misaligned: bool,
    pub sms: usize,
    /// `None` leaves the choice to the variable, which must not ask for node sums.
    pub return_path: Option<ReturnPath>,
}

/// A small step, which the tests vary.
pub const BASE: Scenario = Scenario {
    ranks: 4,
    tokens: &[16, 5, 1, 11],
    max_tokens: 16,
    hidden: 512,
    experts: 16,
    topk: 4,
    pattern: Pattern::Messy,
    id_type: DType::I64,
    input: DType::BF16,
    form: Form::Cast(Cast::Fp8),
    scale_layout: ScaleLayout::Columns,
    payload_words: 0,
    counts_arrivals: false,
    returns_fp8: false,
    ready_rows: None,
    combined: DType::BF16,
    combine_ids: CombineIds::None,
    timed: false,
    misaligned: false,
    sms: 4,
    return_path: None,
};

/// How a step's calls are made: whole or split into send and receive halves, and where the experts'
/// output lies.
#[derive(Clone, Copy, Debug)]
pub struct Way {
    pub split: bool,
    pub memory: Memory,
}

pub const WAYS: [Way; 4] = [
    Way { split: false, memory: Memory::Lent },
    Way { split: true, memory: Memory::Mixed },
    Way { split: false, memory: Memory::Mixed },
    Way { split: false, memory: Memory::Caller },
];

impl Scenario {
    /// The low-latency options that make room for this step.
    pub fn room(&self) -> LowLatencyOptions {
        let room = LowLatencyOptions::new(self.max_tokens, self.hidden, self.experts, self.topk)
            .element_bytes(self.input.size().max(self.combined.size()));
        self.return_path.into_iter().fold(room, LowLatencyOptions::return_path)
    }

    pub fn options(&self) -> GroupOptions {
        options().sms(self.sms).low_latency(self.room())
    }

    /// Runs the step in a new group of threads.
    pub fn check(self, executor: Executor) -> Result<()> {
        let outcome = executor.run(self.ranks, &self.options(), |group| self.check_rank(group));
        outcome.map(drop).map_err(failed_in(self))
    }

    /// Runs this rank's part of the step in an existing group, in each of the [`WAYS`].
    pub fn check_rank(self, group: &mut Group) -> Result<()> {
        WAYS.into_iter().enumerate().try_for_each(|(seed, way)| self.check_way(group, way, seed))
    }

    /// Queues eight steps with no wait between them, and checks them all afterwards.
    pub fn check_back_to_back(self, group: &mut Group) -> Result<()> {
        let mut slab = Slab::new(false);
        let ways = WAYS.into_iter().cycle().take(8);
        let steps = ways.map(|way| Step::new(self, way, group, &mut slab));
        let mut steps = steps.collect::<Result<Vec<_>>>()?;
        for (seed, step) in steps.iter().enumerate() {
            step.describe(&mut slab, seed);
        }
        slab.upload()?;
        steps.iter_mut().try_for_each(|step| step.queue(group))?;
        group.synchronize()?;
        slab.verify()
    }

    pub fn check_way(self, group: &mut Group, way: Way, seed: usize) -> Result<()> {
        let mut slab = Slab::new(self.misaligned);
        let mut step = Step::new(self, way, group, &mut slab)?;
        let has_bad_ids = step.describe(&mut slab, seed);
        slab.upload()?;
        step.queue(group)?;
        finish_calls(group, has_bad_ids)?;
        slab.verify().with_context(|| format!("{way:?}"))
    }

    pub fn routing(&self, seed: usize) -> Routing {
        let tokens: Vec<usize> = self.tokens.iter().copied().cycle().take(self.ranks).collect();
        self.pattern.routing(seed, &tokens, self.experts, self.topk)
    }
}
