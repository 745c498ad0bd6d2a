//! How many one-way link latencies a call has in series, which no test on one GPU can show.

use anyhow::Result;
use ferry::interop::SimulationOptions;
use ferry::{DType, DispatchOptions, Group, Link, PlanOptions};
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

/// Layout, a plan with exact sizes, and a dispatch of one token to every rank's lent output.
fn fresh_dispatch(group: &mut Group) -> Result<()> {
    let device = group.device().clone();
    let layout = group.layout(&device.upload(&[0, 1, 2, 3], 1, RANKS)?, RANKS)?;
    let plan = group.plan(&layout, &PlanOptions::default())?;
    let input = device.upload(&[1_u8; 64], 1, 64)?;
    let mut output = group.lend(plan.rows(), 64, DType::U8)?;
    Ok(group.dispatch(&plan, &input, &mut output, DispatchOptions::default())?)
}

#[gtest]
fn a_fresh_dispatch_takes_ten_latencies() -> Result<()> {
    for_each_seed("dispatch", 3, |seed| {
        expect_eq!(latencies(seed, 1, fresh_dispatch)?, 10);
        Ok(())
    })
}
