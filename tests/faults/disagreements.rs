//! Ranks that make different calls, or the same calls in different orders. The timeout is a minute,
//! so a rank that waited for it would report the wrong error.

use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, ensure};
use ferry::{DType, Device, Error, Group, LowLatencyDispatch, Rendezvous};
use ferry_test_support::{Executor, on_both_executors, on_every_topology};

use crate::work::{Gate, Work};

/// A low-latency dispatch of no tokens. The array has the hidden size, the number of experts and
/// the maximum number of tokens.
pub fn dispatch(
    group: &mut Group,
    dtype: DType,
    [hidden, experts, most]: [usize; 3],
) -> ferry::Result<()> {
    let device = group.device().clone();
    let (input, ids) = (device.empty(0, hidden, dtype)?, device.empty(0, 1, DType::I32)?);
    let rows = group.local_experts(experts).len() * group.ranks() * most;
    let mut output = device.empty(rows, hidden, dtype)?;
    let request = LowLatencyDispatch::new(&input, &ids, experts, &mut output).max_tokens(most);
    group.low_latency_dispatch(request).map(drop)
}

/// Of five ranks, only the last makes a different call.
fn all_ranks_are_told_both_values(executor: Executor) -> Result<()> {
    type Call = fn(&mut Group, usize) -> ferry::Result<()>;
    let cases: [(&str, [&str; 2], Call); 5] = [
        ("the operation", ["barrier", "low-latency dispatch"], |group, odd| match odd {
            0 => group.barrier(),
            _ => dispatch(group, DType::U8, [8, 5, 2]),
        }),
        ("the hidden size", ["8", "9"], |group, odd| dispatch(group, DType::U8, [8 + odd, 5, 2])),
        ("the number of experts", ["5", "6"], |group, odd| {
            dispatch(group, DType::U8, [8, 5 + odd, 2])
        }),
        ("the maximum tokens", ["2", "3"], |group, odd| {
            dispatch(group, DType::U8, [8, 5, 2 + odd])
        }),
        ("the dtype", ["f16", "bf16"], |group, odd| {
            dispatch(group, [DType::F16, DType::BF16][odd], [8, 5, 2])
        }),
    ];
    for (expected, values, call) in cases {
        let work = Work::new(5);
        executor.run(5, &work.options(), |group| {
            (0..2).try_for_each(|step| work.check(group, step))?;
            let error = call(group, group.rank() / 4).and_then(|()| group.synchronize());
            let is_told = matches!(&error, Err(Error::Mismatch { what, rank, ours, peer, theirs, .. })
                if what == expected && ours == values[rank / 4] && theirs == values[peer / 4] && ours != theirs);
            ensure!(is_told, "{expected}: {error:?}");
            Ok(())
        })?;
    }
    Ok(())
}

/// A second group stands in for an NCCL collective, whose kernel occupies SMs while it waits.
fn another_collective_may_come_first_on_some_ranks(executor: Executor) -> Result<()> {
    let (work, start) = (Work::new(4), Gate::new(8));
    let others = Mutex::new(Rendezvous::threads(4).into_iter().map(Some).collect::<Vec<_>>());
    let options = work.options().sms(14);
    let late = || thread::sleep(std::time::Duration::from_millis(100));
    let play = |device: &Device, rendezvous: Rendezvous, kind: u64| {
        let is_second = rendezvous.rank() as u64 % 2 == kind;
        let group = &mut Group::join(device, rendezvous, &options)?;
        start.pass()?;
        is_second.then(late);
        work.check(group, kind)
    };
    let rank = |device, rendezvous: Rendezvous| {
        let other = others.lock().unwrap()[rendezvous.rank()].take().context("it is taken once")?;
        thread::scope(|scope| {
            let side = scope.spawn(|| play(&executor.device(other.rank())?, other, 0));
            play(&device, rendezvous, 1).and(side.join().unwrap())
        })
    };
    executor.run_threads(4, rank).map(drop)
}

on_every_topology!(all_ranks_are_told_both_values);
on_both_executors!(another_collective_may_come_first_on_some_ranks);
