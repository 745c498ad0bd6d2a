//! The layer in low-latency mode, as decoding steps until every token has been through it.

use std::collections::HashSet;

use anyhow::Result;
use ferry::{DType, Group, LowLatencyCombine, LowLatencyDispatch, LowLatencyPlan, Tensor, bf16};
use ferry_reference::{Token, node_sums};

use super::experts::last_sum;
use super::layer::{Outcome, POISON, timed, with_arena};
use super::rows::{Delivered, Rows, gain, read_words, same_bits};
use crate::machine::{Hardware, Machine, Rank};
use crate::workload::Workload;

pub fn run(
    machine: &Machine,
    workload: &Workload,
    max_tokens: usize,
) -> Result<(Hardware, Vec<Outcome>)> {
    let shape = &workload.shape;
    let ((options, arena), rows) = (shape.low_latency_options(max_tokens)?, Rows::new(workload)?);
    machine.run(shape.ranks, with_arena(options, arena), |Rank { group, .. }| {
        let (experts, capacity) =
            (group.local_experts(shape.experts).len(), shape.ranks * max_tokens);
        let [values, scales] = shape.dispatched();
        let mut layer = Layer {
            rows: &rows,
            capacity,
            received: group.device().empty(experts * capacity, values.count, values.dtype)?,
            scales: group.device().empty(experts * scales.count, capacity, scales.dtype)?,
            results: group.lend(experts * capacity, shape.hidden, DType::BF16)?,
            outcome: Outcome { rows_per_expert: vec![0; experts], ..Outcome::default() },
        };
        for first in (0..shape.tokens.max(1)).step_by(max_tokens) {
            layer.step(group, &workload.slice(first..first + max_tokens), first)?;
        }
        Ok(Outcome { wire_rows: group.traffic()?.wire_rows, ..layer.outcome })
    })
}

struct Layer<'a> {
    rows: &'a Rows,
    /// The rows that each expert has room for.
    capacity: usize,
    received: Tensor,
    scales: Tensor,
    results: Tensor,
    outcome: Outcome,
}

impl<'a> Layer<'a> {
    /// Runs and checks one decoding step. `step` is the slice of the workload that begins at token
    /// `first`.
    fn step(&mut self, group: &mut Group, step: &Workload, first: usize) -> Result<()> {
        let (device, rank, hidden, rows) =
            (group.device().clone(), group.rank(), step.shape.hidden, self.rows);
        let delivered =
            |token: Token| rows.delivered(Token { index: first + token.index, ..token });
        let (ids, weights) = step.upload(&device, rank)?;
        let values = rows.ranks[rank].values.get(first * hidden..).unwrap_or_default();
        let input = device.upload(&values[..ids.rows() * hidden], ids.rows(), hidden)?;
        let mut output = device.empty(ids.rows(), hidden, DType::BF16)?;
        for tensor in [&mut self.received, &mut self.scales, &mut output] {
            tensor.fill(POISON)?;
        }

        let mut request =
            LowLatencyDispatch::new(&input, &ids, step.shape.experts, &mut self.received);
        if let Some(format) = step.shape.cast() {
            request = request.cast(format, &mut self.scales);
        }
        let plan =
            timed(group, &mut self.outcome.dispatch, |group| group.low_latency_dispatch(request))?;
        self.apply_experts(group, step, &plan, delivered)?;
        let request = LowLatencyCombine::new(&plan, &self.results, &weights, &mut output);
        let request = if step.shape.fp8_combine { request.fp8() } else { request };
        timed(group, &mut self.outcome.combine, |group| group.low_latency_combine(request))?;

        let nodes = group.nodes();
        for (token, actual) in step.routing.tokens(rank).zip(output.read::<bf16>()?.chunks(hidden))
        {
            let row = |expert| rows.scaled(delivered(token), gain(expert));
            let (routing, weights) = (&step.routing, step.weights(token));
            let returned = match step.shape.has_node_sums() && group.link().is_some() {
                true => {
                    let sums = node_sums(routing, &nodes, token, hidden, weights, row);
                    sums.into_iter().map(|sum| (1.0, sum)).collect()
                }
                false => {
                    let slots = routing.routed_slots(token);
                    slots.map(|(slot, expert)| (weights[slot], row(expert))).collect()
                }
            };
            let expected = last_sum(&step.shape, returned);
            self.outcome.check(same_bits(actual, &expected), || {
                format!("combined token {}", first + token.index)
            });
        }
        Ok(())
    }

    /// Checks the rows that have arrived, and computes the experts' results from those very rows.
    fn apply_experts(
        &mut self,
        group: &Group,
        step: &Workload,
        plan: &LowLatencyPlan,
        delivered: impl Fn(Token) -> Delivered<'a>,
    ) -> Result<()> {
        let (rows, capacity, ranks) = (self.rows, self.capacity, group.ranks());
        let (counts, scales) = (plan.rows_per_expert().read::<i32>()?, read_words(&self.scales)?);
        let (source_token, source_range) =
            (plan.source_token().read::<i32>()?, plan.source_range().read::<i64>()?);
        let mut tokens = HashSet::new();
        let experts =
            group.local_experts(step.shape.experts).zip(step.routing.packed(group.rank()));
        for (local, (expert, expected)) in experts.enumerate() {
            let (first, count) = (local * capacity, expected.rows.len());
            let counts_agree = counts[local] as usize == count
                && source_range[local * ranks..][..ranks] == expected.source_range;
            self.outcome.check(counts_agree, || format!("the count of expert {expert}"));
            self.outcome.rows_per_expert[local] += counts[local] as usize;
            let bytes = self.received.read_rows::<u8>(first..first + count)?;
            let mut outputs: Vec<bf16> = Vec::new();
            for (row, (&token, bytes)) in
                expected.rows.iter().zip(bytes.chunks(rows.row_bytes)).enumerate()
            {
                let columns = local * rows.scale_columns..(local + 1) * rows.scale_columns;
                let scales: Vec<i32> =
                    columns.map(|column| scales[column * capacity + row]).collect();
                let arrived = Delivered { bytes, scales: &scales };
                let is_right = arrived == delivered(token)
                    && source_token[first + row] as usize == token.index;
                self.outcome.check(is_right, || format!("row {row} of expert {expert}"));
                outputs.extend(rows.scaled(arrived, gain(expert)));
                tokens.insert(token);
            }
            self.results.write_rows(first..first + count, &outputs)?;
            self.outcome.dispatch.bytes += count * step.shape.dispatched_bytes();
            self.outcome.combine.bytes += count * 2 * step.shape.hidden;
        }
        self.outcome.tokens += tokens.len();
        Ok(())
    }
}
