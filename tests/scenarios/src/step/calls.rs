//! A step's tensors on one rank, and the calls that it makes.

use anyhow::Result;
use ferry::{
    Cast, DType, Graph, Group, LowLatencyCombine, LowLatencyDispatch, LowLatencyPlan, Ready,
    ReturnPath, ScaleLayout, Tensor,
};
use ferry_test_support::Slab;

use super::{CombineIds, Form, READY, Scenario, Way};

/// One rank's tensors for a step.
pub struct Step {
    pub scenario: Scenario,
    /// The ranks that the group has masked.
    pub masked: Vec<usize>,
    /// The node of each rank, if nodes sum their rows.
    pub(super) summing_nodes: Option<Vec<usize>>,
    way: Way,
    pub(super) rank: usize,
    pub dispatch: DispatchTensors,
    pub combine: CombineTensors,
    /// Copies of the plan's rows per expert, source tokens and source ranges.
    pub(super) tables: [Tensor; 3],
}

pub struct DispatchTensors {
    scenario: Scenario,
    pub(super) input: Tensor,
    pub(super) input_scales: Tensor,
    pub(super) ids: Tensor,
    pub(super) output: Tensor,
    pub(super) scales: Tensor,
    pub(super) global_scale: Tensor,
    pub(super) payload: [Tensor; 2],
    pub(super) arrived: Tensor,
    pub(super) expert_load: Tensor,
    pub(super) wait_ns: Tensor,
}

pub struct CombineTensors {
    scenario: Scenario,
    pub counters: Tensor,
    pub(super) input: Tensor,
    pub(super) weights: Tensor,
    pub ids: Option<Tensor>,
    pub(super) output: Tensor,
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

    /// [`Step::new`], with the inputs for the seed 0 on the device.
    pub fn prepared(s: Scenario, way: Way, group: &Group, slab: &mut Slab) -> Result<Self> {
        let step = Self::new(s, way, group, slab)?;
        step.describe(slab, 0);
        slab.upload()?;
        Ok(step)
    }

    /// Replays `graph`, which has captured this step, on the inputs for `seed`, and checks the
    /// outputs.
    pub fn check_replay(
        &self,
        group: &Group,
        slab: &mut Slab,
        graph: &Graph,
        seed: usize,
    ) -> Result<()> {
        slab.poison();
        self.describe(slab, seed);
        slab.upload()?;
        graph.replay()?;
        group.synchronize()?;
        slab.verify()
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
}
