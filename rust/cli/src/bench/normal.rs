//! The calls of normal mode, with a row per rank.

use anyhow::Result;
use ferry::{CombineOptions, DType, DispatchOptions, PlanOptions, Tensor};

use super::timing::{Batch, random_tensor, sample};
use super::{Measurement, Memory, Operation};
use crate::machine::{Hardware, Machine, Rank};
use crate::workload::Workload;

pub fn measure(
    machine: &Machine,
    workload: &Workload,
) -> Result<(Hardware, Vec<Vec<Measurement>>)> {
    let (shape, held) = (&workload.shape, workload.rows_per_rank());
    let hidden = shape.hidden;
    let (dtype, scale_columns) = shape.dispatched();
    let (dispatched, combined) = (hidden * dtype.size() + 4 * scale_columns, 2 * hidden);
    let all_rows = held.iter().sum::<usize>() + shape.ranks * shape.tokens;
    machine.check_memory(0, 2 * all_rows * combined)?;
    let (options, arena) =
        workload.normal_options(held.iter().max().unwrap_or(&0) * dispatched.max(combined));

    machine.run(shape.ranks, options.arena_bytes(arena), |rank| {
        let (ids, weights) = workload.upload(rank.group.device(), rank.group.rank())?;
        let (tokens, rows) = (ids.rows(), held[rank.group.rank()]);
        let mut measured =
            vec![measure_layout(rank, &ids, shape.experts, shape.tokens * shape.topk)?];
        let mut record = |op, memory, bytes: usize, samples| {
            measured.push(Measurement {
                op,
                memory,
                samples,
                token_bytes: tokens * bytes,
                row_bytes: rows * bytes,
            });
        };
        let layout = rank.group.layout(&ids, shape.experts)?;
        let plan_options = PlanOptions::default().weights(&weights).max_rows(rows);

        let input = random_tensor(&rank.group, Memory::Caller, tokens, hidden, dtype)?;
        let input_scales =
            random_tensor(&rank.group, Memory::Caller, tokens, scale_columns, DType::F32)?;
        for memory in [Memory::Lent, Memory::Caller] {
            let mut output = random_tensor(&rank.group, memory, rows, hidden, dtype)?;
            let mut scales = random_tensor(&rank.group, memory, rows, scale_columns, DType::F32)?;
            let samples = sample(rank, all_rows * dispatched, |group| {
                let (plan, plain) =
                    (group.plan(&layout, &plan_options)?, DispatchOptions::default());
                let options = if scale_columns > 0 {
                    plain.scales(&input_scales, &mut scales)
                } else {
                    plain
                };
                group.dispatch(&plan, &input, &mut output, options)
            })?;
            record(Operation::Dispatch, memory, dispatched, samples);
        }

        let plan = rank.group.plan(&layout, &plan_options)?;
        let mut output = random_tensor(&rank.group, Memory::Caller, tokens, hidden, DType::BF16)?;
        for memory in [Memory::Lent, Memory::Caller] {
            let input = random_tensor(&rank.group, memory, rows, hidden, DType::BF16)?;
            let samples = sample(rank, all_rows * combined, |group| {
                group.combine(&plan, &input, &mut output, CombineOptions::default())
            })?;
            record(Operation::Combine, memory, combined, samples);
        }
        Ok(measured)
    })
}

/// Layout is local and takes no SM budget, so ranks that share a device take turns.
fn measure_layout(
    rank: &mut Rank,
    ids: &Tensor,
    experts: usize,
    most_slots: usize,
) -> Result<Measurement> {
    let batch =
        Batch::capture(rank, 1000 * most_slots, |group| group.layout(ids, experts).map(drop))?;
    let (group, slots) = (&rank.group, ids.rows() * ids.columns());
    let mut samples = Vec::new();
    for turn in 0..group.ranks() {
        if turn == group.rank() {
            samples = batch.time(group)?;
        }
        rank.host.barrier()?;
    }
    let row_bytes = ids.rows() * group.ranks() + 4 * (experts + group.ranks());
    Ok(Measurement {
        op: Operation::Layout,
        memory: Memory::Caller,
        samples,
        token_bytes: 8 * slots,
        row_bytes,
    })
}
