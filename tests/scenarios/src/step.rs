//! One decoding step, a dispatch and a combine, with every output compared with the reference.

use anyhow::{Context, Result};
use ferry::{
    Cast, DType, Group, GroupOptions, LowLatencyCombine, LowLatencyDispatch, LowLatencyOptions,
    LowLatencyPlan, Ready, ReturnPath, ScaleLayout, Tensor,
};
use ferry_reference::{
    Real, Routing, Token, combine_fp8, low_latency_combine, low_latency_node_sums, node_sums,
    tiled_index,
};
use ferry_test_support::{
    Executor, Memory, Pattern, Slab, failed_in, finish_calls, id_bytes, options, random_bytes, random_reals,
    random_weights, rng, with_real,
};

use crate::casts::{cast_row, global_scale, real_row};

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

/// One rank's tensors for a step.
pub struct Step {
    pub scenario: Scenario,
    /// The ranks that the group has masked.
    pub masked: Vec<usize>,
    /// The node of each rank, if nodes sum their rows.
    summing_nodes: Option<Vec<usize>>,
    way: Way,
    rank: usize,
    pub dispatch: DispatchTensors,
    pub combine: CombineTensors,
    /// Copies of the plan's rows per expert, source tokens and source ranges.
    tables: [Tensor; 3],
}

pub struct DispatchTensors {
    scenario: Scenario,
    input: Tensor,
    input_scales: Tensor,
    ids: Tensor,
    output: Tensor,
    scales: Tensor,
    global_scale: Tensor,
    payload: [Tensor; 2],
    arrived: Tensor,
    expert_load: Tensor,
    wait_ns: Tensor,
}

pub struct CombineTensors {
    scenario: Scenario,
    pub counters: Tensor,
    input: Tensor,
    weights: Tensor,
    pub ids: Option<Tensor>,
    output: Tensor,
}

impl DispatchTensors {
    pub fn request(&mut self) -> LowLatencyDispatch<'_, '_> {
        let s = self.scenario;
        let request = LowLatencyDispatch::new(&self.input, &self.ids, s.experts, &mut self.output)
            .max_tokens(s.max_tokens)
            .expert_load(&mut self.expert_load);
        let request = if s.timed { request.wait_ns(&mut self.wait_ns) } else { request };
        let request = if s.counts_arrivals { request.arrived(&mut self.arrived) } else { request };
        let [input, output] = &mut self.payload;
        let request = if s.payload_words > 0 { request.payload(input, output) } else { request };
        match s.form {
            Form::AsIs => return request,
            Form::Cast(Cast::Nvfp4) => {
                request.cast(Cast::Nvfp4, &mut self.scales).global_scale(&self.global_scale)
            }
            Form::Cast(cast) => request.cast(cast, &mut self.scales),
            Form::Scaled(_) => request.scales(&self.input_scales, &mut self.scales),
        }
        .scale_layout(s.scale_layout)
    }
}

impl CombineTensors {
    pub fn request<'a>(&'a mut self, plan: &'a LowLatencyPlan) -> LowLatencyCombine<'a, 'a> {
        let request = LowLatencyCombine::new(plan, &self.input, &self.weights, &mut self.output);
        let request = if self.scenario.returns_fp8 { request.fp8() } else { request };
        let ready = |rows| Ready::new(&self.counters, READY).block_rows(rows).sms(2);
        let ready = self.scenario.ready_rows.map(ready);
        let request = ready.into_iter().fold(request, LowLatencyCombine::when_ready);
        self.ids.iter().fold(request, LowLatencyCombine::topk_idx)
    }
}

impl Step {
    pub fn new(s: Scenario, way: Way, group: &Group, slab: &mut Slab) -> Result<Self> {
        let rank = group.rank();
        let (tokens, experts) =
            (s.tokens[rank % s.tokens.len()], group.local_experts(s.experts).len());
        let capacity = s.ranks * s.max_tokens;
        let (columns, output_type, scale_columns, scale_type) = match s.form {
            Form::AsIs => (s.hidden, s.input, 0, DType::F32),
            Form::Cast(to) => {
                (to.columns(s.hidden), to.dtype(), to.scale_columns(s.hidden), to.scale_dtype())
            }
            Form::Scaled(columns) => (s.hidden, s.input, columns, DType::I32),
        };
        let scales = match s.scale_layout {
            ScaleLayout::Columns => [experts * scale_columns, capacity],
            ScaleLayout::Rows => [experts * capacity, scale_columns],
            _ => [experts * capacity.next_multiple_of(128), scale_columns],
        };
        let counters = s.ready_rows.map_or(0, |rows| experts * capacity.div_ceil(rows));
        let (sums, terms) = match s.combine_ids {
            CombineIds::Redrawn { topk, fewer_tokens } => {
                (tokens.saturating_sub(fewer_tokens), topk)
            }
            _ => (tokens, s.topk),
        };
        let expert_output = slab.place_in(
            group,
            way.memory.lends(rank, 0),
            "expert output",
            [experts * capacity, s.hidden],
            s.combined,
        )?;
        let mut place =
            |name, rows, columns, dtype| slab.place(group, name, [rows, columns], dtype);
        Ok(Self {
            scenario: s,
            masked: group.masked(),
            summing_nodes: (s.return_path == Some(ReturnPath::NodeSums) && group.link().is_some())
                .then(|| group.nodes()),
            way,
            rank,
            dispatch: DispatchTensors {
                scenario: s,
                input: place("input", tokens, s.hidden, s.input)?,
                input_scales: place("input scales", scale_columns, tokens, scale_type)?
                    .transposed(),
                ids: place("topk_idx", tokens, s.topk, s.id_type)?,
                output: place("packed rows", experts * capacity, columns, output_type)?,
                scales: place("packed scales", scales[0], scales[1], scale_type)?,
                global_scale: place("global scale", 1, 1, DType::F32)?,
                payload: [
                    place("payload", tokens, s.payload_words, DType::I32)?,
                    place("packed payload", experts * capacity, s.payload_words, DType::I32)?,
                ],
                arrived: place("arrived", experts, 1, DType::I32)?,
                expert_load: place("expert_load", experts, 1, DType::I32)?,
                wait_ns: place("wait_ns", s.ranks, 1, DType::I64)?,
            },
            combine: CombineTensors {
                scenario: s,
                counters: place("ready counters", counters, 1, DType::I32)?,
                input: expert_output,
                weights: place("weights", sums, terms, DType::F32)?,
                ids: match s.combine_ids {
                    CombineIds::None => None,
                    _ => Some(place("combine's ids", sums, terms, s.id_type)?),
                },
                output: place("combined rows", sums, s.hidden, s.combined)?,
            },
            tables: [
                place("rows_per_expert", experts, 1, DType::I32)?,
                place("source_token", experts, capacity, DType::I32)?,
                place("source_range", experts, s.ranks, DType::I64)?,
            ],
        })
    }

    pub fn queue(&mut self, group: &mut Group) -> ferry::Result<()> {
        let plan = match self.way.split {
            true => group.send_dispatch(self.dispatch.request())?.receive()?,
            false => group.low_latency_dispatch(self.dispatch.request())?,
        };
        match self.way.split {
            true => group.send_combine(self.combine.request(&plan))?.receive()?,
            false => group.low_latency_combine(self.combine.request(&plan))?,
        }
        self.record(&plan)
    }

    /// Copies the plan's tables into the slab, which checks them.
    pub fn record(&mut self, plan: &LowLatencyPlan) -> ferry::Result<()> {
        let tables = [plan.rows_per_expert(), plan.source_token(), plan.source_range()];
        self.tables.iter_mut().zip(tables).try_for_each(|(copy, table)| copy.copy_from(table))
    }

    /// Gives `slab` the inputs and the expected outputs for `seed`. Returns whether this rank has
    /// ids out of range.
    pub fn describe(&self, slab: &mut Slab, seed: usize) -> bool {
        let s = self.scenario;
        let routing = s.routing(seed).without(&self.masked);
        let packed = routing.packed(self.rank);
        self.describe_dispatch(slab, seed, &routing, &packed);
        with_real!(s.combined, T => self.describe_combine::<T>(slab, seed, &routing, &packed));
        !routing.out_of_range(self.rank).is_empty()
    }

    fn input_row(&self, seed: usize, token: Token) -> Vec<u8> {
        let s = self.scenario;
        match s.form {
            Form::Cast(_) => real_row(s.input, s.hidden, seed, token),
            _ => random_bytes((seed, token), s.hidden * s.input.size()),
        }
    }

    /// A token's row and scale words as they arrive.
    fn arrival(&self, seed: usize, token: Token) -> (Vec<u8>, Vec<u32>) {
        let s = self.scenario;
        let format = match s.form {
            Form::AsIs => return (self.input_row(seed, token), Vec::new()),
            Form::Scaled(columns) => {
                let mut random = rng(("scales", seed, token));
                return (
                    self.input_row(seed, token),
                    (0..columns).map(|_| random.u32(..)).collect(),
                );
            }
            Form::Cast(format) => format,
        };
        let cast = cast_row(format, s.input, s.hidden, seed, token);
        (cast.values, cast.scale_words)
    }

    fn describe_dispatch(
        &self,
        slab: &mut Slab,
        seed: usize,
        routing: &Routing,
        packed: &[ferry_reference::PackedExpert],
    ) {
        let (s, tensors, [rows_per_expert, source_token, source_range]) =
            (self.scenario, &self.dispatch, &self.tables);
        let capacity = s.ranks * s.max_tokens;
        slab.ignore(&tensors.wait_ns, 0..if s.timed { s.ranks } else { 0 });
        slab.give(&tensors.ids, 0, &id_bytes(s.routing(seed).ids(self.rank), s.id_type));
        slab.give(&tensors.global_scale, 0, &[global_scale(self.rank)]);
        let payload = |token: Token| random_bytes(("payload", seed, token), 4 * s.payload_words);
        for token in routing.tokens(self.rank) {
            slab.give(&tensors.payload[0], token.index, &payload(token));
            slab.give(&tensors.input, token.index, &self.input_row(seed, token));
            if let Form::Scaled(_) = s.form {
                slab.give(&tensors.input_scales, token.index, &self.arrival(seed, token).1);
            }
        }
        for (local, expert) in packed.iter().enumerate() {
            let (first, count) = (local * capacity, expert.rows.len());
            let (rows, scales): (Vec<_>, Vec<_>) =
                expert.rows.iter().map(|&token| self.arrival(seed, token)).unzip();
            slab.expect(&tensors.output, first, &rows.concat());
            let columns = tensors.input_scales.columns();
            for (row, words) in scales.iter().enumerate() {
                slab.expect(&tensors.payload[1], first + row, &payload(expert.rows[row]));
                for (column, &word) in words.iter().enumerate() {
                    let index = match s.scale_layout {
                        ScaleLayout::Columns => (local * columns + column) * capacity + row,
                        ScaleLayout::Rows => (first + row) * columns + column,
                        _ => tiled_index(
                            local * capacity.next_multiple_of(128) + row,
                            column,
                            columns,
                        ),
                    };
                    slab.expect_word(&tensors.scales, index, word);
                }
            }
            if s.counts_arrivals {
                slab.start_with(&tensors.arrived, local, &[0]);
                slab.expect(&tensors.arrived, local, &[capacity as i32 + 1]);
            }
            slab.start_with(&tensors.expert_load, local, &[1000 * local as i32]);
            slab.expect(&tensors.expert_load, local, &[(1000 * local + count) as i32]);
            slab.expect(rows_per_expert, local, &[count as i32]);
            slab.expect(
                source_token,
                local,
                &expert.rows.iter().map(|token| token.index as i32).collect::<Vec<_>>(),
            );
            slab.ignore(source_token, first + count..first + capacity);
            slab.expect(source_range, local, &expert.source_range);
        }
    }

    /// What this rank's combine is given, or goes by if it is given no ids. Ids on masked ranks and
    /// out of range are still there.
    fn combine_ids(&self, seed: usize) -> Vec<i64> {
        let (s, weights) = (self.scenario, &self.combine.weights);
        let mut random = rng(("combine's ids", seed, self.rank));
        let mut ids = Vec::new();
        for (token, own) in
            s.routing(seed).ids(self.rank).chunks(s.topk).take(weights.rows()).enumerate()
        {
            ids.extend((0..weights.columns()).map(|slot| match s.combine_ids {
                CombineIds::Thinned if random.bool() => -1,
                CombineIds::Redrawn { .. } if token % 3 < 2 => own[random.usize(..s.topk)],
                _ => own.get(slot).copied().unwrap_or(-1),
            }));
        }
        ids
    }

    fn describe_combine<T: Real>(
        &self,
        slab: &mut Slab,
        seed: usize,
        routing: &Routing,
        packed: &[ferry_reference::PackedExpert],
    ) {
        let (s, tensors) = (self.scenario, &self.combine);
        let row = |token: Token, expert: usize| random_reals::<T>((seed, token, expert), s.hidden);
        for (local, expert) in routing.local_experts(self.rank).enumerate() {
            let rows: Vec<T> =
                packed[local].rows.iter().flat_map(|&token| row(token, expert)).collect();
            slab.give(&tensors.input, local * s.ranks * s.max_tokens, &rows);
            let Some(block_rows) = s.ready_rows else { continue };
            let blocks = (s.ranks * s.max_tokens).div_ceil(block_rows);
            let counter = |block| READY - u32::from(block * block_rows >= packed[local].rows.len());
            slab.give(
                &tensors.counters,
                local * blocks,
                &(0..blocks).map(counter).collect::<Vec<_>>(),
            );
        }
        let (mut ids, terms) = (vec![Vec::new(); s.ranks], tensors.weights.columns());
        ids[self.rank] = self.combine_ids(seed);
        if let Some(given) = &tensors.ids {
            slab.give(given, 0, &id_bytes(&ids[self.rank], s.id_type));
        }
        let remaining = Routing::new(s.experts, terms, ids).without(&self.masked);
        for token in remaining.tokens(self.rank) {
            let weights = random_weights((seed, token), terms);
            slab.give(&tensors.weights, token.index, &weights);
            let row_of = |expert| row(token, expert);
            let result: Vec<T> = match &self.summing_nodes {
                Some(nodes) if s.returns_fp8 => {
                    let sums = node_sums(&remaining, nodes, token, s.hidden, &weights, row_of);
                    combine_fp8(s.hidden, &[], sums.into_iter().map(|sum| (1.0, sum)))
                }
                None if s.returns_fp8 => {
                    let slots = remaining.routed_slots(token);
                    combine_fp8(
                        s.hidden,
                        &[],
                        slots.map(|(slot, expert)| (weights[slot], row_of(expert))),
                    )
                }
                Some(nodes) => {
                    low_latency_node_sums(&remaining, nodes, token, s.hidden, &weights, row_of)
                }
                None => low_latency_combine(&remaining, token, s.hidden, &weights, row_of),
            };
            slab.expect(&tensors.output, token.index, &result);
        }
    }
}
