//! The layer in normal mode. A token reaches each rank once, in a lent (zero-copy) tensor.

use std::ops::Range;

use anyhow::Result;
use ferry::{CombineOptions, DType, DispatchOptions, Group, Plan, PlanOptions, Tensor, bf16};
use ferry_reference::{Token, combine, returned_rows};

use super::layer::{Cost, Outcome, POISON, timed, with_arena};
use super::rows::{Delivered, Rows, gain, same_bits};
use crate::machine::{Hardware, Machine};
use crate::workload::Workload;

/// The host looks at this much of a tensor at a time.
const CHUNK_BYTES: usize = 8 << 20;

pub fn run(machine: &Machine, workload: &Workload) -> Result<(Hardware, Vec<Outcome>)> {
    let (rows_per_rank, tokens) = (workload.received_rows(), workload.token_bytes());
    machine.check_memory(
        tokens,
        2 * tokens + rows_per_rank.iter().sum::<usize>() * 3 * workload.shape.hidden,
    )?;
    let (rows, most_rows) = (Rows::new(workload)?, rows_per_rank.into_iter().max().unwrap_or(0));
    let (options, arena) = workload.normal_options(
        most_rows * (workload.shape.dispatched_bytes() + 2 * workload.shape.hidden),
    );
    machine.run(workload.shape.ranks, with_arena(options, arena), |rank| {
        Layer { workload, rows: &rows, outcome: Outcome::default() }.run(&mut rank.group)
    })
}

struct Layer<'a> {
    workload: &'a Workload,
    rows: &'a Rows,
    outcome: Outcome,
}

/// The factor by which a rank's stand-in experts together multiply a token, given each one's
/// weight.
fn factor(slots: impl Iterator<Item = (f32, usize)>) -> f32 {
    slots.fold(0.0, |sum, (weight, expert)| sum + weight * gain(expert))
}

impl Layer<'_> {
    fn run(mut self, group: &mut Group) -> Result<Outcome> {
        let (device, rank, shape) = (group.device().clone(), group.rank(), &self.workload.shape);
        let (own, columns) = (&self.rows.ranks[rank], self.rows.scale_columns);
        let (ids, weights) = self.workload.upload(&device, rank)?;
        let mut input = device.empty(ids.rows(), shape.hidden, shape.dispatched().0)?;
        if columns > 0 { input.write(&own.fp8) } else { input.write(&own.values) }?;
        let input_scales = device.upload(&own.scales, ids.rows(), columns)?;

        let make_plan = |group: &mut Group| {
            let layout = group.layout(&ids, shape.experts)?;
            group.plan(&layout, &PlanOptions::default().weights(&weights))
        };
        let received_rows = make_plan(group)?.rows();
        let mut received = group.lend(received_rows, shape.hidden, input.dtype())?;
        let mut scales = group.lend(received_rows, columns, DType::F32)?;
        let mut results = group.lend(received_rows, shape.hidden, DType::BF16)?;
        let mut output = device.empty(ids.rows(), shape.hidden, DType::BF16)?;

        // Each call runs twice, so that the timed one does not touch memory for the first time.
        let mut dispatch = |group: &mut Group, cost: &mut Cost| {
            received.fill(POISON).and_then(|()| scales.fill(POISON))?;
            timed(group, cost, |group| {
                let (plan, plain) = (make_plan(group)?, DispatchOptions::default());
                let options =
                    if columns > 0 { plain.scales(&input_scales, &mut scales) } else { plain };
                group.dispatch(&plan, &input, &mut received, options).map(|()| plan)
            })
        };
        dispatch(group, &mut Cost::default())?;
        self.outcome.wire_rows = group.traffic()?.wire_rows;
        let plan = dispatch(group, &mut self.outcome.dispatch)?;
        self.apply_experts(group, &plan, &received, &scales, &mut results)?;
        for cost in [&mut Cost::default(), &mut self.outcome.combine] {
            output.fill(POISON)?;
            timed(group, cost, |group| {
                group.combine(&plan, &results, &mut output, CombineOptions::default())
            })?;
        }
        self.check_output(group, &output)?;
        self.outcome.tokens = received_rows;
        self.outcome.dispatch.bytes = received_rows * shape.dispatched_bytes();
        self.outcome.combine.bytes = received_rows * 2 * shape.hidden;
        Ok(self.outcome)
    }

    fn chunks(&self, rows: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let step = CHUNK_BYTES.div_ceil(2 * self.workload.shape.hidden);
        (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
    }

    /// Checks the rows that have arrived, and computes the experts' results from those very rows.
    fn apply_experts(
        &mut self,
        group: &Group,
        plan: &Plan,
        received: &Tensor,
        scales: &Tensor,
        results: &mut Tensor,
    ) -> Result<()> {
        let (routing, rows) = (&self.workload.routing, self.rows);
        let (topk, first_expert) = (routing.topk(), group.local_experts(routing.experts()).start);
        let expected = routing.rank_plan(group.rank());
        let ids = plan.topk_idx().read::<i64>()?;
        let weights = plan.weights().expect("they were sent").read::<f32>()?;
        let counts = plan.rows_per_expert().read::<i32>()?;
        self.outcome.check(ids == expected.local_ids, || "the table of received ids".to_owned());
        self.outcome.check(counts == expected.rows_per_expert, || {
            "the count of rows per expert".to_owned()
        });
        self.outcome.rows_per_expert = counts.into_iter().map(|count| count as usize).collect();

        for chunk in self.chunks(plan.rows()) {
            let (bytes, scales) =
                (received.read_rows::<u8>(chunk.clone())?, scales.read_rows::<f32>(chunk.clone())?);
            let mut outputs: Vec<bf16> = Vec::new();
            for (index, row) in chunk.clone().enumerate() {
                let arrived = Delivered {
                    bytes: &bytes[index * rows.row_bytes..][..rows.row_bytes],
                    scales: &scales[index * rows.scale_columns..][..rows.scale_columns],
                };
                let is_right =
                    expected.rows.get(row).is_some_and(|&token| rows.delivered(token) == arrived);
                self.outcome.check(is_right, || format!("dispatched row {row}"));
                let local = (row * topk..(row + 1) * topk).filter(|&slot| ids[slot] >= 0);
                outputs.extend(rows.scaled(
                    arrived,
                    factor(local.map(|slot| (weights[slot], first_expert + ids[slot] as usize))),
                ));
            }
            results.write_rows(chunk, &outputs)?;
        }
        Ok(())
    }

    fn check_output(&mut self, group: &Group, output: &Tensor) -> Result<()> {
        let (rank, nodes) = (group.rank(), group.nodes());
        let (workload, hidden) = (self.workload, self.workload.shape.hidden);
        let routing = &workload.routing;
        for chunk in self.chunks(output.rows()) {
            for (index, actual) in
                chunk.clone().zip(output.read_rows::<bf16>(chunk)?.chunks(hidden))
            {
                let token = Token { rank, index };
                let partial_sum = |expert_rank: usize| {
                    let slots = routing
                        .routed_slots(token)
                        .filter(|&(_, expert)| routing.rank_of(expert) == expert_rank);
                    self.rows.scaled(
                        self.rows.delivered(token),
                        factor(slots.map(|(slot, expert)| (workload.weights(token)[slot], expert))),
                    )
                };
                let expected = combine(
                    hidden,
                    returned_rows(&nodes, routing.expert_ranks(token), partial_sum),
                );
                self.outcome
                    .check(same_bits(actual, &expected), || format!("combined token {index}"));
            }
        }
        Ok(())
    }
}
