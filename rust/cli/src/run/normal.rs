//! The layer in normal mode. The experts' rows are in lent (zero-copy) tensors.

use std::ops::Range;

use anyhow::Result;
use bytemuck::cast_slice;
use ferry::{DType, Group, Plan, PlanOptions, Tensor, bf16};
use ferry_reference::Token;

use super::experts::{Multipliers, expected};
use super::layer::{Cost, Outcome, POISON, timed, with_arena};
use super::rows::{Delivered, Rows, read_words, same_bits};
use crate::machine::{Hardware, Machine};
use crate::variant::{Scales, Variant, dispatch_options};
use crate::workload::Workload;

/// The host looks at this much of a tensor at a time.
const CHUNK_BYTES: usize = 8 << 20;

pub fn run(
    machine: &Machine,
    workload: &Workload,
    variant: Variant,
) -> Result<(Hardware, Vec<Outcome>)> {
    let (rows, most_rows) =
        (Rows::new(workload)?, workload.received_rows().into_iter().max().unwrap_or(0));
    let (options, arena) = workload.shape.normal_options(
        most_rows * (workload.shape.dispatched_bytes() + 2 * workload.shape.hidden),
    );
    machine.run(workload.shape.ranks, with_arena(options, arena), |rank| {
        Layer { workload, variant, rows: &rows, outcome: Outcome::default() }.run(&mut rank.group)
    })
}

struct Layer<'a> {
    workload: &'a Workload,
    variant: Variant,
    rows: &'a Rows,
    outcome: Outcome,
}

/// The scales in row-major order.
fn read_by_row(scales: Tensor, order: Scales) -> Result<Vec<i32>> {
    if order == Scales::RowMajor {
        return read_words(&scales);
    }
    let (rows, columns) = (scales.rows(), scales.columns());
    let stored = read_words(&scales.transposed())?;
    Ok((0..rows * columns).map(|index| stored[index % columns * rows + index / columns]).collect())
}

impl Layer<'_> {
    fn run(mut self, group: &mut Group) -> Result<Outcome> {
        let (device, rank, shape) = (group.device().clone(), group.rank(), &self.workload.shape);
        let (own, [values, scales]) = (&self.rows.ranks[rank], shape.dispatched());
        let (ids, weights) = self.workload.upload(&device, rank)?;
        let mut input_scales = device.empty(ids.rows(), scales.count, scales.dtype)?;
        input_scales.write::<u8>(cast_slice(&own.scales))?;
        let is_cast_before = scales.count > 0 && shape.cast().is_none();
        let dtype = if is_cast_before { values.dtype } else { DType::BF16 };
        let mut input = device.empty(ids.rows(), shape.hidden, dtype)?;
        if is_cast_before { input.write(&own.cast) } else { input.write(&own.values) }?;

        let variant = self.variant;
        let make_plan = |group: &mut Group| {
            let layout = group.layout(&ids, shape.experts)?;
            let options = PlanOptions::default().weights(&weights);
            group.plan(
                &layout,
                &if variant.is_per_expert() { options.per_expert(1) } else { options },
            )
        };
        let received_rows = make_plan(group)?.rows();
        let fused = variant.plan_options(&weights, received_rows, shape.ranks * shape.tokens);
        let mut received = group.lend(received_rows, values.count, values.dtype)?;
        let mut results = group.lend(received_rows, shape.hidden, DType::BF16)?;
        let mut output = device.empty(ids.rows(), shape.hidden, DType::BF16)?;

        // Each call runs twice, so that the timed one does not touch memory for the first time.
        let mut dispatch = |group: &mut Group, cost: &mut Cost| {
            received.fill(POISON)?;
            let mut scales =
                variant.output_scales(received_rows, scales, |rows, columns, dtype| {
                    let mut scales = group.lend(rows, columns, dtype)?;
                    scales.fill(POISON).map(|()| scales)
                })?;
            let plan = timed(group, cost, |group| {
                let options = dispatch_options(shape, &input_scales, &mut scales);
                if variant.fused {
                    return group.plan_and_dispatch(
                        &ids,
                        shape.experts,
                        &fused,
                        &input,
                        &mut received,
                        options,
                    );
                }
                let plan = make_plan(group)?;
                group.dispatch(&plan, &input, &mut received, options).map(|()| plan)
            })?;
            anyhow::Ok((plan, read_by_row(scales, variant.scales)?))
        };
        dispatch(group, &mut Cost::default())?;
        self.outcome.wire_rows = group.traffic()?.wire_rows;
        let (plan, scales) = dispatch(group, &mut self.outcome.dispatch)?;
        let row_weights = self.apply_experts(group, &plan, &received, &scales, &mut results)?;
        let row_weights = device.upload(&row_weights, received_rows, 1)?;
        for cost in [&mut Cost::default(), &mut self.outcome.combine] {
            output.fill(POISON)?;
            timed(group, cost, |group| {
                group.combine(
                    &plan,
                    &results,
                    &mut output,
                    variant.combine_options(shape, &row_weights),
                )
            })?;
        }
        self.check_output(group, &output)?;
        self.outcome.tokens = plan.source_end().read::<i32>()?[shape.ranks - 1] as usize;
        self.outcome.dispatch.bytes = received_rows * shape.dispatched_bytes();
        self.outcome.combine.bytes = received_rows * 2 * shape.hidden;
        Ok(self.outcome)
    }

    fn chunks(&self, rows: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let step = CHUNK_BYTES.div_ceil(2 * self.workload.shape.hidden);
        (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
    }

    /// Checks the rows that have arrived, and computes the experts' results from those very rows.
    /// Returns each row's weight for combine.
    fn apply_experts(
        &mut self,
        group: &Group,
        plan: &Plan,
        received: &Tensor,
        scales: &[i32],
        results: &mut Tensor,
    ) -> Result<Vec<f32>> {
        let (routing, rows) = (&self.workload.routing, self.rows);
        let (topk, first_expert) = (routing.topk(), group.local_experts(routing.experts()).start);
        let mut expected = routing.rank_plan(group.rank());
        let by_expert = self.variant.is_per_expert().then(|| routing.expert_plan(group.rank(), 1));
        if let Some(by_expert) = &by_expert {
            expected.rows = by_expert.rows.iter().flatten().map(|row| row.token).collect();
            // The table has room for the tokens of all ranks.
            expected.local_ids.resize(routing.ranks() * self.workload.shape.tokens * topk, -1);
        }
        let ids = plan.topk_idx().read::<i64>()?;
        let weights = plan.weights().expect("they were sent").read::<f32>()?;
        let counts = plan.rows_per_expert().read::<i32>()?;
        self.outcome.check(ids == expected.local_ids, || "the table of received ids".to_owned());
        self.outcome.check(counts == expected.rows_per_expert, || {
            "the count of rows per expert".to_owned()
        });
        self.outcome.rows_per_expert = counts.into_iter().map(|count| count as usize).collect();

        let mut row_weights = Vec::new();
        for chunk in self.chunks(plan.rows()) {
            let bytes = received.read_rows::<u8>(chunk.clone())?;
            let mut outputs: Vec<bf16> = Vec::new();
            for (index, row) in chunk.clone().enumerate() {
                let arrived = Delivered {
                    bytes: &bytes[index * rows.row_bytes..][..rows.row_bytes],
                    scales: &scales[row * rows.scale_columns..][..rows.scale_columns],
                };
                let is_right =
                    expected.rows.get(row).is_some_and(|&token| rows.delivered(token) == arrived);
                self.outcome.check(is_right, || format!("dispatched row {row}"));
                let multipliers = if let Some(by_expert) = &by_expert {
                    let expert = by_expert.rows.get(row).copied().flatten().map(|row| row.expert);
                    Multipliers::of_expert(self.variant, weights[row], expert.unwrap_or(0))
                } else {
                    let local = (row * topk..(row + 1) * topk).filter(|&slot| ids[slot] >= 0);
                    let slots =
                        local.map(|slot| (weights[slot], first_expert + ids[slot] as usize));
                    Multipliers::of_rank(self.variant, slots)
                };
                outputs.extend(rows.scaled(arrived, multipliers.factor));
                row_weights.push(multipliers.weight);
            }
            results.write_rows(chunk, &outputs)?;
        }
        Ok(row_weights)
    }

    fn check_output(&mut self, group: &Group, output: &Tensor) -> Result<()> {
        let (rank, nodes, hidden) = (group.rank(), group.nodes(), self.workload.shape.hidden);
        for chunk in self.chunks(output.rows()) {
            for (index, actual) in
                chunk.clone().zip(output.read_rows::<bf16>(chunk)?.chunks(hidden))
            {
                let token = Token { rank, index };
                let expected = expected(self.workload, self.variant, self.rows, &nodes, token);
                self.outcome
                    .check(same_bits(actual, &expected), || format!("combined token {index}"));
            }
        }
        Ok(())
    }
}
