//! How many link latencies a call has in series, which no test on one GPU can show. A signal, a
//! store and a load that reach another rank count as one each.

use anyhow::Result;
use ferry::interop::{GroupExt, SimulationOptions};
use ferry::{CombineOptions, DType, DispatchOptions, Group, Link, Plan, PlanOptions, Tensor};
use ferry_test_support::{Executor, Hosts, for_each_seed, options, simulation, simulation_options};
use googletest::prelude::{expect_eq, gtest};

const RANKS: usize = 4;

/// The latencies from when all ranks begin `work` until the last has ended it.
fn latencies(seed: u64, nodes: usize, work: fn(&mut Group) -> Result<()>) -> Result<u64> {
    let counting = SimulationOptions { counts_latencies: true, ..simulation_options(seed, RANKS) };
    let simulation = simulation(counting)?;
    let executor = Executor::simulator(seed, Hosts::InLockstep).across(nodes, Link::Simulated(0));
    executor.run_on(Some(&simulation), RANKS, &options().sms(2), |group| {
        work(group)?;
        Ok(group.synchronize()?)
    })?;
    Ok(simulation.now())
}

/// On one node, a barrier exchanges descriptors, and then ends with one more signal.
#[gtest]
fn a_barrier_takes_two_latencies() -> Result<()> {
    for_each_seed("barrier", 2, |seed| {
        expect_eq!(latencies(seed, 1, |group| Ok(group.barrier()?))?, 2);
        expect_eq!(latencies(seed, 1, |group| Ok((0..3).try_for_each(|_| group.barrier())?))?, 6);
        Ok(())
    })
}

/// With one rank on each node, the put of its call header is all that a rank waits for.
#[gtest]
fn a_put_takes_one_latency() -> Result<()> {
    for_each_seed("put", 2, |seed| {
        expect_eq!(latencies(seed, RANKS, |group| Ok(group.barrier()?))?, 1);
        Ok(())
    })
}

/// A dispatch of one token to every rank, from the router's ids, with a row per expert.
fn fresh_dispatch(group: &mut Group) -> Result<(Plan, Tensor)> {
    let device = group.device().clone();
    let ids = device.upload(&[0, 1, 2, 3], 1, RANKS)?;
    let input = device.upload(&[1.0_f32; 64], 1, 64)?;
    let mut output = device.empty(RANKS, 64, DType::F32)?;
    let (per_expert, plain) = (PlanOptions::default().per_expert(1), DispatchOptions::default());
    let plan = group.plan_and_dispatch(&ids, RANKS, &per_expert, &input, &mut output, plain)?;
    Ok((plan, output))
}

fn step(group: &mut Group) -> Result<()> {
    let (plan, rows) = fresh_dispatch(group)?;
    let mut output = group.device().empty(1, 64, DType::F32)?;
    Ok(group.combine(&plan, &rows, &mut output, CombineOptions::default())?)
}

/// One signal publishes the counts and the staged rows, and then a load fetches the rows.
#[gtest]
fn a_fresh_dispatch_takes_two_latencies() -> Result<()> {
    for_each_seed("dispatch", 3, |seed| {
        expect_eq!(latencies(seed, 1, |group| fresh_dispatch(group).map(drop))?, 2);
        Ok(())
    })
}

#[gtest]
fn its_combine_takes_one_more() -> Result<()> {
    for_each_seed("step", 3, |seed| {
        expect_eq!(latencies(seed, 1, step)?, 3);
        Ok(())
    })
}

/// One of these is the load of the rows. The rounds of a large batch overlap, so this is what it
/// pays beyond the time of its rows.
#[gtest]
fn a_dispatch_that_is_not_eager_takes_six() -> Result<()> {
    for_each_seed("large dispatch", 3, |seed| {
        let large = |group: &mut Group| {
            group.set_eager(false);
            fresh_dispatch(group).map(drop)
        };
        expect_eq!(latencies(seed, 1, large)?, 6);
        Ok(())
    })
}
