//! Processes that suspend and resume their group, and peers that fail them meanwhile.

use std::collections::BTreeSet;
use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ferry::interop::GroupExt;
use ferry::{DType, Device, Error, Group, Link};
use ferry_test_support::{Executor, Job, failure, on_both_executors};

use crate::harm::{ALLOWANCE, Harm, TIMEOUT};
use crate::work::{Work, blamed};

const MIB: usize = 1 << 20;

/// A figure that rises with the memory that this process's groups hold. On a GPU it is less the free
/// memory, and so also counts the other ranks there.
fn used_bytes(device: &Device, executor: Executor) -> Result<i64> {
    if executor.is_gpu() {
        let Err(Error::OutOfMemory { free, .. }) = device.empty(1 << 40, 1, DType::U8) else {
            anyhow::bail!("the GPU has a terabyte");
        };
        return Ok(-(free as i64));
    }
    let (maps, mut files) = (fs::read_to_string("/proc/self/maps")?, BTreeSet::new());
    for line in maps.lines().filter(|line| line.contains("ferry-window")) {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let (start, end) = fields[0].split_once('-').context("a range")?;
        files.insert((fields[4], i64::from_str_radix(end, 16)? - i64::from_str_radix(start, 16)?));
    }
    Ok(files.iter().map(|file| file.1).sum())
}

/// In the second case, rank 0 reaches ranks 3 and 4 only through rank 2.
fn processes_give_their_memory_back(executor: Executor) -> Result<()> {
    let cases: &[&[usize]] = if executor.is_gpu() { &[&[2], &[1, 2]] } else { &[&[3], &[2, 3]] };
    let job = |sizes: &&[usize]| Job::of_nodes(executor, sizes, 1);
    Job::each(cases, 1, job, |_, job| {
        job.check(|device, rendezvous| {
            let (rank, ranks) = (rendezvous.rank(), rendezvous.ranks());
            let measure = || {
                Job::gather(rank, ranks)?;
                used_bytes(&device, executor)
                    .and_then(|used| Job::gather(rank, ranks).and(Ok(used)))
            };
            let (work, before) = (Work::new(ranks), measure()?);
            let group = &mut Group::join(&device, rendezvous, &work.options().link(Link::Tcp))?;
            let sharers = if executor.is_gpu() { ranks } else { 1 };
            for step in 0..3 {
                work.check(group, step)?;
                ensure!(measure()? - before > (sharers * 32 * MIB) as i64);
                group.suspend()?;
                let left = measure()? - before;
                ensure!(left < (sharers * 16 * MIB) as i64, "{left} bytes are left");
                group.resume()?;
            }
            work.check(group, 3)?;
            // The rank closes at once, and must not fail a peer that is still in the call.
            Ok(group.suspend()?)
        })
    })
}

fn a_rank_in_another_call_is_told_at_once(executor: Executor) -> Result<()> {
    let work = Work::new(2);
    let play = |group: &mut Group| {
        let error = match group.rank() {
            0 => group.suspend().err().context("it has suspended")?,
            _ => work.check(group, 0).err().context("it has passed")?.downcast()?,
        };
        ensure!(matches!(error, Error::Mismatch { .. }) && !group.is_suspended(), "{error}");
        Ok(())
    };
    executor.run(2, &work.options(), play).map(drop)
}

/// Without masking the group ends, and with masking the survivors recover and suspend again.
fn a_rank_that_is_lost_while_suspended_is_named(executor: Executor) -> Result<()> {
    let cases: &[(&[usize], usize, Harm, bool)] = &[
        (&[3], 0, Harm::Kill, true),
        (&[2, 2], 2, Harm::Kill, false),
        (&[2, 2], 1, Harm::Kill, true),
        (&[2, 2], 3, Harm::Delay, false),
        (&[3], 1, Harm::Delay, true),
    ];
    let cases = &cases[..if executor.is_gpu() { 1 } else { cases.len() }];
    let job = |case: &(&[usize], _, _, _)| Job::of_nodes(executor, case.0, 1);
    Job::each(cases, 5, job, |&(_, victim, harm, is_masking), job| {
        let processes = job.run(|device, rendezvous| {
            let (rank, ranks) = (rendezvous.rank(), rendezvous.ranks());
            let work = Work::new(ranks);
            let options = work.options().staging_bytes(256 << 10).link(Link::Tcp).timeout(TIMEOUT);
            Job::gather(rank, ranks)?;
            let group = &mut Group::join(&device, rendezvous, &options.masking(is_masking))?;
            group.suspend()?;
            Job::gather(rank, ranks)?;
            if rank == victim {
                harm.strike();
                return failure(group, Group::resume).map(drop);
            }
            let start = Instant::now();
            let error = group.resume().err().context("it has resumed")?;
            ensure!(blamed(&error).is_some_and(|it| (it.0, it.2) == (victim, "resume")), "{error}");
            ensure!(
                start.elapsed()
                    < ALLOWANCE + if harm == Harm::Kill { ALLOWANCE } else { 2 * TIMEOUT }
            );
            if !is_masking {
                ensure!(group.barrier() == Err(error));
                return Ok(());
            }
            group.recover(0)?;
            ensure!(group.masked() == [victim]);
            work.check(group, 0)?;
            group.suspend().and_then(|()| group.resume())?;
            (0..3).try_for_each(|step| work.check(group, step))
        })?;
        let killed = (harm == Harm::Kill).then_some(victim);
        let mut rest = processes.iter().enumerate().filter(|(rank, _)| Some(*rank) != killed);
        rest.try_for_each(|(_, process)| process.check())
    })
}

/// The others have new memory by then, which the masked rank has never mapped.
fn a_rank_that_was_masked_during_a_suspension_can_come_back(executor: Executor) -> Result<()> {
    Job::of_nodes(executor, &[3], 1).check(|device, rendezvous| {
        let (rank, work) = (rendezvous.rank(), Work::new(3));
        let group = &mut Group::join(&device, rendezvous, &work.options().masking(true))?;
        let masked = group.set_masked(&[1], true);
        if rank == 1 {
            ensure!(masked == Err(Error::Masked { rank }));
        } else {
            masked.and_then(|()| group.suspend()).and_then(|()| group.resume())?;
            work.check(group, 0)?;
        }
        Job::gather(rank, 3)?;
        group.set_masked(&[1], false)?;
        ensure!(group.masked().is_empty());
        (0..3).try_for_each(|step| work.check(group, step))
    })
}

on_both_executors!(
    processes_give_their_memory_back,
    a_rank_in_another_call_is_told_at_once,
    a_rank_that_is_lost_while_suspended_is_named,
    a_rank_that_was_masked_during_a_suspension_can_come_back,
);
