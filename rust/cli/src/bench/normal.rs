//! Timing the calls of normal mode, in which a token reaches each rank once.

use anyhow::Result;
use ferry::{CombineOptions, DType, DispatchOptions, Group, PlanOptions, Tensor};

use super::measurement::{Measured, Measurement, Memory, Operation};
use super::socket::with_baseline;
use super::timing::{Batch, random_tensor, sample};
use crate::machine::{Hardware, Machine, Rank};
use crate::workload::Workload;

pub fn measure(machine: &Machine, workload: &Workload) -> Result<(Hardware, Vec<Measured>)> {
    let (shape, rows_per_rank) = (&workload.shape, workload.rows_per_rank());
    let row_bytes = shape.dispatched_bytes().max(2 * shape.hidden);
    machine.check_memory(
        0,
        2 * (rows_per_rank.iter().sum::<usize>() + shape.ranks * shape.tokens) * row_bytes,
    )?;
    let (options, arena) =
        workload.normal_options(rows_per_rank.iter().max().unwrap_or(&0) * row_bytes);
    let tenth = workload.slice(0..shape.tokens.div_ceil(10));
    let rows_of_tenth = tenth.rows_per_rank();

    machine.run(shape.ranks, options.arena_bytes(arena), |rank| {
        let (ids, _) = workload.upload(rank.group.device(), rank.group.rank())?;
        let layout = measure_layout(rank, &ids, shape.experts, shape.tokens * shape.topk)?;
        let mut measured =
            measure_calls(rank, workload, &rows_per_rank, &[Memory::Lent, Memory::Caller])?;
        measured.calls.insert(0, layout);
        if rank.group.link().is_some() {
            measured.tenth = measure_calls(rank, &tenth, &rows_of_tenth, &[Memory::Lent])?.calls;
        }
        with_baseline(rank, shape, measured)
    })
}

/// Times dispatch and combine, with the experts' rows in each kind of memory.
fn measure_calls(
    rank: &mut Rank,
    workload: &Workload,
    rows_per_rank: &[usize],
    memories: &[Memory],
) -> Result<Measured> {
    let (shape, hidden) = (&workload.shape, workload.shape.hidden);
    let (dtype, scale_columns) = shape.dispatched();
    let (dispatched, combined) = (shape.dispatched_bytes(), 2 * hidden);
    let all_rows = rows_per_rank.iter().sum::<usize>() + shape.ranks * shape.tokens;
    let (ids, weights) = workload.upload(rank.group.device(), rank.group.rank())?;
    let (tokens, rows) = (ids.rows(), rows_per_rank[rank.group.rank()]);
    let layout = rank.group.layout(&ids, shape.experts)?;
    let plan_options = PlanOptions::default().weights(&weights).max_rows(rows);
    let (mut timings, mut wire_rows) = (Vec::new(), 0);

    let input = random_tensor(&rank.group, Memory::Caller, tokens, hidden, dtype)?;
    let input_scales =
        random_tensor(&rank.group, Memory::Caller, tokens, scale_columns, DType::F32)?;
    for &memory in memories {
        let mut output = random_tensor(&rank.group, memory, rows, hidden, dtype)?;
        let mut scales = random_tensor(&rank.group, memory, rows, scale_columns, DType::F32)?;
        let mut dispatch = |group: &mut Group| {
            let (plan, plain) = (group.plan(&layout, &plan_options)?, DispatchOptions::default());
            let options =
                if scale_columns > 0 { plain.scales(&input_scales, &mut scales) } else { plain };
            group.dispatch(&plan, &input, &mut output, options)
        };
        let before = rank.group.traffic()?.wire_rows;
        dispatch(&mut rank.group)?;
        wire_rows = rank.group.traffic()?.wire_rows - before;
        timings.push((
            Operation::Dispatch,
            memory,
            dispatched,
            sample(rank, all_rows * dispatched, dispatch)?,
        ));
    }

    let plan = rank.group.plan(&layout, &plan_options)?;
    let mut output = random_tensor(&rank.group, Memory::Caller, tokens, hidden, DType::BF16)?;
    for &memory in memories {
        let input = random_tensor(&rank.group, memory, rows, hidden, DType::BF16)?;
        let samples = sample(rank, all_rows * combined, |group| {
            group.combine(&plan, &input, &mut output, CombineOptions::default())
        })?;
        timings.push((Operation::Combine, memory, combined, samples));
    }
    // A combine puts as many rows on the wire as its dispatch did.
    let measurement = |(op, memory, bytes, samples)| Measurement {
        op,
        memory,
        samples,
        token_bytes: tokens * bytes,
        row_bytes: rows * bytes,
        wire_bytes: wire_rows as usize * bytes,
    };
    Ok(Measured {
        calls: timings.into_iter().map(measurement).collect(),
        wire_rows,
        ..Measured::default()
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
    let (ranks, slots) = (rank.group.ranks(), ids.rows() * ids.columns());
    let mut samples = Vec::new();
    for turn in 0..ranks {
        if turn == rank.group.rank() {
            samples = batch.time(&rank.group)?;
        }
        rank.barrier()?;
    }
    let row_bytes = ids.rows() * ranks + 4 * (experts + ranks);
    Ok(Measurement {
        op: Operation::Layout,
        memory: Memory::Caller,
        samples,
        token_bytes: 8 * slots,
        row_bytes,
        wire_bytes: 0,
    })
}
