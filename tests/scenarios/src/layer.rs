//! One whole layer in normal mode, with every output compared with the reference.

use anyhow::{Context, Result};
use bytemuck::cast_slice;
use ferry::{
    CombineOptions, DType, DispatchOptions, Group, GroupOptions, Padding, Plan, PlanOptions, Tensor,
};
use ferry_reference::{Real, Routing, Token, combine, partial_sum, returned_rows};
use ferry_test_support::{
    Executor, Memory, Pattern, Slab, capture, finish_calls, id_bytes, options, random_bytes,
    random_reals, random_weights, with_real,
};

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
    /// With a row per expert, the alignment of each expert's rows. `None` gives a row per token.
    pub per_expert: Option<usize>,
    /// Whether the plan has room for the worst case, and the layer is captured and replayed as a
    /// graph.
    pub captured: bool,
    pub padding: Padding,
    pub weighted: bool,
    pub biases: usize,
    /// The layer runs once for each of these.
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
    per_expert: None,
    captured: false,
    padding: Padding::Untouched,
    weighted: false,
    biases: 0,
    memories: &Memory::ALL,
    misaligned: false,
    sms: 4,
    staging_bytes: 32 << 20,
};

/// A dispatched row: its token, and with a row per expert its expert. Padding is `None`.
type Row = Option<(Token, Option<usize>)>;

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
        outcome.map(drop).with_context(|| format!("{self:?}"))
    }

    /// Runs this rank's part of the layer in an existing group.
    pub fn check_rank(&self, group: &mut Group) -> Result<()> {
        for (turn, &memory) in self.memories.iter().enumerate() {
            self.check_memory(group, memory, turn).with_context(|| format!("{memory:?}"))?;
        }
        Ok(())
    }

    pub fn routing(&self, seed: usize) -> Routing {
        let tokens: Vec<usize> = self.tokens.iter().copied().cycle().take(self.ranks).collect();
        self.pattern.routing(seed, &tokens, self.experts, self.topk)
    }

    fn check_memory(&self, group: &mut Group, memory: Memory, turn: usize) -> Result<()> {
        let mut layer = Layer::new(self, group, memory, turn)?;
        if !self.captured {
            return layer.check(group, turn, |layer, group| layer.queue(group).map(drop));
        }
        let (graph, _) = capture(group, |group| layer.queue(group))?;
        (0..3).try_for_each(|replay| layer.check(group, 10 * turn + replay, |_, _| graph.replay()))
    }

    fn rows(&self, routing: &Routing, rank: usize) -> Vec<Row> {
        match self.per_expert {
            None => {
                routing.rank_plan(rank).rows.into_iter().map(|token| Some((token, None))).collect()
            }
            Some(alignment) => (routing.expert_plan(rank, alignment).rows.into_iter())
                .map(|row| row.map(|row| (row.token, Some(row.expert))))
                .collect(),
        }
    }

    fn max_rows(&self, local_experts: usize) -> usize {
        let tokens: usize = self.tokens.iter().cycle().take(self.ranks).sum();
        self.per_expert.map_or(tokens, |alignment| {
            tokens * self.topk.min(local_experts) + (alignment - 1) * local_experts
        })
    }
}

/// The tensors of one rank.
pub struct Layer<'a> {
    scenario: &'a Scenario,
    ids: Tensor,
    weights: Tensor,
    later_weights: Tensor,
    input: Tensor,
    output: Tensor,
    scales: Option<(Tensor, Tensor)>,
    expert_output: Tensor,
    row_weights: Tensor,
    gradients: Tensor,
    biases: Vec<Tensor>,
    result: Tensor,
    /// Copies of the tensors that Ferry allocates itself, so that the slab can check them. They are
    /// in the order in which `queue` lists them.
    tables: [Tensor; 8],
    slab: Slab,
}

impl<'a> Layer<'a> {
    pub fn new(s: &'a Scenario, group: &Group, memory: Memory, turn: usize) -> Result<Self> {
        let (rank, mut slab) = (group.rank(), Slab::new(s.misaligned));
        let routing = s.routing(turn).without(&group.masked());
        let (tokens, experts) = (routing.token_count(rank), routing.local_experts(rank).len());
        let (received, rows) = match s.captured {
            true => (s.max_rows(experts), s.max_rows(experts)),
            false => (routing.rank_plan(rank).rows.len(), s.rows(&routing, rank).len()),
        };
        let lends = memory.lends(rank, 0);
        let mut scales = |lent, name, rows| match s.column_major_scales {
            true => slab
                .place_in(group, lent, name, [s.scale_columns, rows], DType::F32)
                .map(Tensor::transposed),
            false => slab.place_in(group, lent, name, [rows, s.scale_columns], DType::F32),
        };
        let scales =
            (scales(false, "input scales", tokens)?, scales(lends, "output scales", rows)?);
        let output =
            slab.place_in(group, lends, "dispatched rows", [rows, s.hidden], s.dispatched)?;
        let expert_output = slab.place_in(
            group,
            memory.lends(rank, 1),
            "expert output",
            [rows, s.hidden],
            s.combined,
        )?;
        let mut place =
            |name, rows, columns, dtype| slab.place(group, name, [rows, columns], dtype);
        let weight_columns = if s.per_expert.is_some() { 1 } else { s.topk };
        Ok(Self {
            scenario: s,
            ids: place("topk_idx", tokens, s.topk, s.id_type)?,
            weights: place("weights", tokens, s.topk, DType::F32)?,
            later_weights: place("later weights", tokens, s.topk, DType::F32)?,
            input: place("input", tokens, s.hidden, s.dispatched)?,
            output,
            scales: (s.scale_columns > 0).then_some(scales),
            expert_output,
            row_weights: place("row weights", rows, 1, DType::F32)?,
            gradients: place("gradients", rows, weight_columns, DType::F32)?,
            biases: (0..s.biases)
                .map(|_| place("bias", tokens, s.hidden, s.combined))
                .collect::<Result<_>>()?,
            result: place("combined rows", tokens, s.hidden, s.combined)?,
            tables: [
                place("source_end", s.ranks, 1, DType::I32)?,
                place("source_token", received, 1, DType::I32)?,
                place("received ids", received, s.topk, s.id_type)?,
                place("rows_per_expert", experts, 1, DType::I32)?,
                place("expert_begin", experts + 1, 1, DType::I32)?,
                place("the plan's weights", rows, weight_columns, DType::F32)?,
                place("dispatched weights", rows, weight_columns, DType::F32)?,
                place("combined weights", tokens, s.topk, DType::F32)?,
            ],
            slab,
        })
    }

    pub fn queue(&mut self, group: &mut Group) -> ferry::Result<Plan> {
        let s = self.scenario;
        let layout = group.layout(&self.ids, s.experts)?;
        let mut options = PlanOptions::default().weights(&self.weights);
        options = s.per_expert.map_or(options, |alignment| options.per_expert(alignment));
        options = if s.captured { options.max_rows(self.output.rows()) } else { options };
        let plan = group.plan(&layout, &options)?;
        drop(layout);

        let mut options = DispatchOptions::default().padding(s.padding);
        if let Some((input, output)) = &mut self.scales {
            options = options.scales(input, output);
        }
        group.dispatch(&plan, &self.input, &mut self.output, options)?;
        let mut options = self.biases.iter().fold(CombineOptions::default(), CombineOptions::bias);
        options = if s.weighted { options.weights(&self.row_weights) } else { options };
        group.combine(&plan, &self.expert_output, &mut self.result, options)?;
        let dispatched = group.dispatch_weights(&plan, &self.later_weights)?;
        let combined = group.combine_weights(&plan, &self.gradients)?;

        let weights = plan.weights().expect("they were sent");
        let tables = [
            plan.source_end(),
            plan.source_token(),
            plan.topk_idx(),
            plan.rows_per_expert(),
            plan.expert_begin(),
            weights,
            &dispatched,
            &combined,
        ];
        self.tables.iter_mut().zip(tables).try_for_each(|(copy, table)| copy.copy_from(table))?;
        Ok(plan)
    }

    /// Uploads the inputs for `seed`, calls `run` to queue or replay the layer, and checks the
    /// outputs.
    pub fn check(
        &mut self,
        group: &mut Group,
        seed: usize,
        run: impl FnOnce(&mut Self, &mut Group) -> ferry::Result<()>,
    ) -> Result<()> {
        let (s, rank) = (self.scenario, group.rank());
        let routing = s.routing(seed).without(&group.masked());
        let case = Case {
            routing: &routing,
            rows: s.rows(&routing, rank),
            rank,
            seed,
            nodes: group.nodes(),
        };
        self.slab.poison();
        self.describe_plan(&case);
        self.describe_dispatch(&case);
        with_real!(s.combined, T => self.describe_combine::<T>(&case));
        self.describe_gradients(&case);
        self.slab.upload()?;
        run(self, group)?;
        finish_calls(group, !routing.out_of_range(rank).is_empty())?;
        self.slab.verify()
    }

    fn describe_plan(&mut self, case: &Case) {
        let (s, slab, routing) = (self.scenario, &mut self.slab, case.routing);
        let [
            source_end,
            source_token,
            received_ids,
            rows_per_expert,
            expert_begin,
            first,
            later,
            _,
        ] = &self.tables;
        slab.give(&self.ids, 0, &id_bytes(s.routing(case.seed).ids(case.rank), s.id_type));
        let plan = routing.rank_plan(case.rank);
        let mut tokens: Vec<i32> = plan.rows.iter().map(|token| token.index as i32).collect();
        let mut ids = plan.local_ids.clone();
        tokens.resize(source_token.rows(), -1);
        ids.resize(received_ids.rows() * s.topk, -1);
        slab.expect(source_end, 0, &plan.source_end);
        slab.expect(source_token, 0, &tokens);
        slab.expect(received_ids, 0, &id_bytes(&ids, s.id_type));
        slab.expect(rows_per_expert, 0, &plan.rows_per_expert);
        slab.expect(
            expert_begin,
            0,
            &routing.expert_plan(case.rank, s.per_expert.unwrap_or(1)).expert_begin,
        );

        for (name, input, output) in
            [("first", &self.weights, first), ("later", &self.later_weights, later)]
        {
            let weights = |token: Token| random_weights((name, case.seed, token), s.topk);
            routing
                .tokens(case.rank)
                .for_each(|token| slab.give(input, token.index, &weights(token)));
            slab.expect(output, 0, &vec![0.0_f32; output.rows() * output.columns()]);
            for (row, token, expert) in case.token_rows() {
                let weights = weights(token);
                let local = |slot: usize| {
                    if plan.local_ids[row * s.topk + slot] < 0 { 0.0 } else { weights[slot] }
                };
                match expert {
                    Some(expert) => {
                        slab.expect(output, row, &[routing.row_weight(token, expert, &weights)])
                    }
                    None => slab.expect(output, row, &(0..s.topk).map(local).collect::<Vec<_>>()),
                }
            }
        }
    }

    fn describe_dispatch(&mut self, case: &Case) {
        let (s, slab) = (self.scenario, &mut self.slab);
        let scales = self.scales.as_ref().map(|(input, output)| ("scales", input, output));
        for (name, input, output) in [("rows", &self.input, &self.output)].into_iter().chain(scales)
        {
            let bytes = input.columns() * input.dtype().size();
            let data = |token: Token| random_bytes((name, case.seed, token), bytes);
            case.routing
                .tokens(case.rank)
                .for_each(|token| slab.give(input, token.index, &data(token)));
            for row in 0..output.rows() {
                match (case.rows.get(row), s.padding) {
                    (Some(Some((token, _))), _) => slab.expect(output, row, &data(*token)),
                    (Some(None), Padding::ZeroGaps) | (_, Padding::ZeroAll) => {
                        slab.expect(output, row, &vec![0_u8; bytes])
                    }
                    _ => {}
                }
            }
        }
    }

    fn describe_combine<T: Real>(&mut self, case: &Case) {
        let (s, slab, routing) = (self.scenario, &mut self.slab, case.routing);
        let term = |expert_rank: usize, token: Token, expert: Option<usize>| {
            let key = (case.seed, expert_rank, token, expert);
            (
                if s.weighted { random_weights(key, 1)[0] } else { 1.0 },
                random_reals::<T>(key, s.hidden),
            )
        };
        for (row, token, expert) in case.token_rows() {
            let (weight, values) = term(case.rank, token, expert);
            slab.give(&self.row_weights, row, &[weight]);
            slab.give(&self.expert_output, row, &values);
        }
        for token in routing.tokens(case.rank) {
            let mut terms = Vec::new();
            for (index, bias) in self.biases.iter().enumerate() {
                terms.push(random_reals::<T>(("bias", index, case.seed, token), s.hidden));
                slab.give(bias, token.index, &terms[index]);
            }
            let partial_sum_of = |expert_rank| match s.per_expert {
                Some(_) => partial_sum(
                    s.hidden,
                    routing
                        .experts_on(token, expert_rank)
                        .into_iter()
                        .map(|expert| term(expert_rank, token, Some(expert))),
                ),
                None if s.weighted => partial_sum(s.hidden, [term(expert_rank, token, None)]),
                None => term(expert_rank, token, None).1,
            };
            terms.extend(returned_rows(&case.nodes, routing.expert_ranks(token), partial_sum_of));
            slab.expect(&self.result, token.index, cast_slice::<T, u8>(&combine(s.hidden, terms)));
        }
    }

    fn describe_gradients(&mut self, case: &Case) {
        let (s, slab, routing) = (self.scenario, &mut self.slab, case.routing);
        let columns = self.gradients.columns();
        let values = |expert_rank: usize, token: Token, expert: Option<usize>| {
            random_weights(("gradient", case.seed, expert_rank, token, expert), columns)
        };
        for (row, token, expert) in case.token_rows() {
            slab.give(&self.gradients, row, &values(case.rank, token, expert));
        }
        for token in routing.tokens(case.rank) {
            let of_slot = |slot| {
                routing
                    .expert(token, slot)
                    .map_or(0.0, |expert| values(routing.rank_of(expert), token, Some(expert))[0])
            };
            let expected: Vec<f32> = match s.per_expert {
                Some(_) => (0..s.topk).map(of_slot).collect(),
                None => combine(
                    s.topk,
                    returned_rows(&case.nodes, routing.expert_ranks(token), |expert_rank| {
                        values(expert_rank, token, None)
                    }),
                ),
            };
            slab.expect(&self.tables[7], token.index, &expected);
        }
    }
}

/// One routing and its data, as one rank sees them.
struct Case<'a> {
    routing: &'a Routing,
    rows: Vec<Row>,
    rank: usize,
    seed: usize,
    nodes: Vec<usize>,
}

impl Case<'_> {
    /// The index, the token and the expert of each row that is not padding.
    fn token_rows(&self) -> impl Iterator<Item = (usize, Token, Option<usize>)> {
        self.rows
            .iter()
            .enumerate()
            .filter_map(|(index, row)| row.map(|(token, expert)| (index, token, expert)))
    }
}
