//! What the simulator itself promises: a seed replays, and a wait that cannot end fails.

use anyhow::{Context, Result};
use ferry::Link;
use ferry_scenarios::{layer, step};
use ferry_test_support::{Executor, Hosts, Memory, options, simulation, simulation_options};
use googletest::prelude::{contains_substring, expect_eq, expect_ne, expect_that, gtest};

/// A hash of the schedule of both modes on two nodes, in which hosts wait for their GPUs often.
fn fingerprint(seed: u64) -> Result<u64> {
    let memories = &[Memory::Mixed];
    let layer = layer::Scenario { tokens: &[9, 20], sms: 2, memories, ..layer::BASE };
    let executor = Executor::simulator(seed, Hosts::InLockstep).across(2, Link::Simulated(seed));
    let simulation = simulation(simulation_options(seed, layer.ranks))?;
    let options = layer.options().low_latency(step::BASE.room());
    executor.run_on(Some(&simulation), layer.ranks, &options, |group| {
        layer.check_rank(group)?;
        step::BASE.check_rank(group)
    })?;
    Ok(simulation.fingerprint())
}

#[gtest]
fn a_seed_decides_the_whole_schedule() -> Result<()> {
    let first = fingerprint(1)?;
    expect_eq!(fingerprint(1)?, first);
    // Seeds that are three apart have the same GPUs.
    expect_ne!(fingerprint(4)?, first);
    expect_eq!(fingerprint(1)?, first);
    Ok(())
}

#[gtest]
fn a_wait_that_cannot_end_is_a_deadlock() -> Result<()> {
    let outcome = Executor::simulator(1, Hosts::InLockstep).run(2, &options(), |group| {
        if group.rank() == 1 {
            group.barrier()?;
        }
        Ok(group.synchronize()?)
    });
    let error = outcome.err().context("it ended")?.to_string();
    expect_that!(error, contains_substring("deadlock\n  rank 1, barrier, block 0, thread 0 polls"));
    Ok(())
}
