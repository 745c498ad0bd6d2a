//! Running a group's ranks on simulated GPUs, which execute the kernels' own source.

use std::env;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use ferry::interop::{Simulation, SimulationOptions};

use crate::data::rng;

/// Enough for more blocks than a warp has lanes, and few enough to keep the largest grids cheap.
const SMS: usize = 40;

/// How the host threads of simulated ranks relate to their kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hosts {
    /// Kernels run only while every host waits for its device, so a seed replays a run exactly.
    InLockstep,
    /// Hosts and the real proxy run as they come, and timeouts follow the real clock. It is for
    /// cases in which ranks wait for each other on the host, or leave. A seed may not replay those.
    Free,
}

/// The options with which a case runs under `seed`.
pub fn simulation_options(seed: u64, ranks: usize) -> SimulationOptions {
    // With a small cache, even a small case takes several rounds, and wraps its rings.
    let cache_bytes = [50 << 20, 1 << 20, 128 << 10][(seed % 3) as usize];
    SimulationOptions { seed, ranks, sms: SMS, cache_bytes, counts_latencies: false }
}

/// Starts a simulation with the library that `FERRY_TEST_SIMULATOR` names.
pub fn simulation(options: SimulationOptions) -> Result<Simulation> {
    let library = env::var_os("FERRY_TEST_SIMULATOR").context("FERRY_TEST_SIMULATOR is not set")?;
    // SAFETY: Bazel sets the variable to the library that it has built from this tree.
    Ok(unsafe { Simulation::new(Path::new(&library), options) }?)
}

/// Runs the test `name` once for each of its seeds, and says which one has failed.
///
/// By default there are `count` seeds, which follow from the name. `FERRY_TEST_SEEDS` changes that
/// count, and `FERRY_TEST_SEED` gives the first seed, which is then the only one by default.
pub fn for_each_seed(name: &str, count: u64, test: impl Fn(u64) -> Result<()>) -> Result<()> {
    let number = |variable: &str| {
        let text = env::var(variable).ok();
        text.map(|text| text.parse::<u64>()).transpose().context(variable.to_owned())
    };
    let given = number("FERRY_TEST_SEED")?;
    let first = given.unwrap_or_else(|| rng(name).u64(..1_000_000));
    let count = number("FERRY_TEST_SEEDS")?.unwrap_or(if given.is_some() { 1 } else { count });
    (0..count.max(1)).map(|index| first.wrapping_add(index)).try_for_each(|seed| {
        // The harness shows this if the test fails, be it by a panic or by a failed expectation.
        println!("running with FERRY_TEST_SEED={seed}");
        // The harness shows only an error's outermost context, so the causes go into that.
        test(seed).map_err(|error| anyhow!("FERRY_TEST_SEED={seed}: {error:#}"))
    })
}
