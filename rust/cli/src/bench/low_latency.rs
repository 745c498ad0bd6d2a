//! The calls of low-latency mode. With the caller's memory the halves are split; with a lent input
//! to combine they are not.

use anyhow::Result;
use ferry::{Cast, DType, Group, LowLatencyCombine, LowLatencyDispatch, LowLatencyPlan};

use super::timing::{random_tensor, sample};
use super::{Measurement, Memory, Operation};
use crate::machine::{Hardware, Machine, Rank};
use crate::workload::Workload;

pub fn measure(
    machine: &Machine,
    workload: &Workload,
) -> Result<(Hardware, Vec<Vec<Measurement>>)> {
    machine.check_memory(0, 2 * workload.shape.experts * workload.token_bytes())?;
    let (options, arena) = workload.low_latency_options(workload.shape.tokens.max(1))?;
    machine.run(workload.shape.ranks, options.arena_bytes(arena), |rank| {
        let mut measured = measure_rank(rank, workload, Memory::Lent)?;
        measured.extend(measure_rank(rank, workload, Memory::Caller)?);
        measured.sort_by_key(|measurement| measurement.op as u8);
        Ok(measured)
    })
}

fn measure_rank(rank: &mut Rank, workload: &Workload, memory: Memory) -> Result<Vec<Measurement>> {
    let group = &mut rank.group;
    let (shape, device) = (&workload.shape, group.device().clone());
    let (hidden, capacity) = (shape.hidden, shape.ranks * shape.tokens.max(1));
    let experts = group.local_experts(shape.experts).len();
    let (dtype, scale_columns) = shape.dispatched();
    let (ids, weights) = workload.upload(&device, group.rank())?;
    let input = random_tensor(group, Memory::Caller, ids.rows(), hidden, DType::BF16)?;
    let results = random_tensor(group, memory, experts * capacity, hidden, DType::BF16)?;
    let mut received = device.empty(experts * capacity, hidden, dtype)?;
    let mut scales = device.empty(experts * scale_columns, capacity, DType::F32)?;
    let mut output = device.empty(ids.rows(), hidden, DType::BF16)?;

    let mut dispatch = |group: &mut Group| {
        let request = LowLatencyDispatch::new(&input, &ids, shape.experts, &mut received);
        let request =
            if scale_columns > 0 { request.cast(Cast::Fp8, &mut scales) } else { request };
        match memory {
            Memory::Lent => group.low_latency_dispatch(request),
            Memory::Caller => group.send_dispatch(request)?.receive(),
        }
    };
    let mut combine = |group: &mut Group, plan: &LowLatencyPlan| {
        let request = LowLatencyCombine::new(plan, &results, &weights, &mut output);
        match memory {
            Memory::Lent => group.low_latency_combine(request),
            Memory::Caller => group.send_combine(request)?.receive(),
        }
    };
    let plan = dispatch(group)?;
    let rows = plan.rows_per_expert().read::<i32>()?.into_iter().sum::<i32>() as usize;
    let token_bytes = ids.rows() * 2 * hidden;
    let (dispatched, combined) =
        (rows * (hidden * dtype.size() + 4 * scale_columns), rows * 2 * hidden);
    let all_bytes = capacity * shape.topk * 2 * hidden;
    let measurement = |op, samples, token_bytes, row_bytes| Measurement {
        op,
        memory,
        samples,
        token_bytes,
        row_bytes,
    };
    Ok(vec![
        measurement(
            Operation::Dispatch,
            sample(rank, all_bytes, |group| dispatch(group).map(drop))?,
            token_bytes,
            dispatched,
        ),
        measurement(
            Operation::Combine,
            sample(rank, all_bytes, |group| combine(group, &plan))?,
            token_bytes,
            combined,
        ),
        measurement(
            Operation::Step,
            sample(rank, all_bytes, |group| {
                dispatch(group).and_then(|plan| combine(group, &plan))
            })?,
            2 * token_bytes,
            dispatched + combined,
        ),
    ])
}
