//! Groups that share an arena, report their memory, and give it back for a while.

use anyhow::{Context, Result, ensure};
use ferry::interop::{self, GroupExt, Probe};
use ferry::{DType, Error, Group, GroupOptions, Rendezvous};
use ferry_scenarios::layer::{self, Layer};
use ferry_scenarios::round_trip::RoundTrip;
use ferry_scenarios::step::{self, Step};
use ferry_test_support::{
    Executor, Memory, Slab, capture, failure, on_both_executors, on_every_topology, options,
};

const RANKS: usize = 4;
const MIB: usize = 1 << 20;
const LAYER: layer::Scenario = layer::Scenario {
    ranks: RANKS,
    tokens: &[20, 0, 9, 33],
    hidden: 64,
    experts: 9,
    per_expert: Some(2),
    weighted: true,
    captured: true,
    memories: &[Memory::Caller],
    sms: 2,
    staging_bytes: 256 << 10,
    ..layer::BASE
};
const STEP: step::Scenario = step::Scenario {
    ranks: RANKS,
    tokens: &[4, 1, 0, 3],
    max_tokens: 4,
    hidden: 128,
    experts: 9,
    ..step::BASE
};
const REPLAYED: &str =
    "a graph: it was replayed while its group was suspended, so its outputs are invalid";

fn both_modes() -> GroupOptions {
    LAYER.options().arena_bytes(8 * MIB).low_latency(STEP.room())
}

/// An address of a suspended window faults on every executor, so a kernel that touched one would end
/// the test.
fn graphs_replay_harmlessly_while_suspended_and_rightly_afterwards(on: Executor) -> Result<()> {
    let play = |group: &mut Group| {
        let (mut layers, mut steps) = (Vec::new(), Vec::new());
        for way in LAYER.ways() {
            let mut slab = Slab::new(false);
            let mut layer = Layer::new(LAYER, way, group, &mut slab, 0)?;
            layers.push((capture(group, |group| layer.queue(group))?.0, layer, slab));
        }
        for split in [false, true] {
            let (way, mut slab) = (step::Way { split, memory: Memory::Caller }, Slab::new(false));
            let mut step = Step::new(STEP, way, group, &mut slab)?;
            steps.push((capture(group, |group| step.queue(group))?.0, step, slab));
        }
        let mut mask = group.device().upload(&vec![-1; group.ranks()], group.ranks(), 1)?;
        let query = capture(group, |group| group.query_mask(&mut mask))?.0;
        for round in 0..2 {
            for (graph, layer, slab) in &mut layers {
                layer.check(group, slab, round, |_, _| graph.replay())?;
            }
            for (graph, step, slab) in &mut steps {
                step.check_replay(group, slab, graph, round)?;
            }
            group.suspend()?;
            for graph in layers.iter().map(|it| &it.0).chain(steps.iter().map(|it| &it.0)) {
                ensure!(failure(group, |_| graph.replay())? == REPLAYED);
            }
            ensure!(failure(group, |_| query.replay())? == REPLAYED);
            // A replay that nobody has asked about is reported by `resume`, on that rank alone.
            let replays = group.rank() == round;
            replays.then(|| steps[0].0.replay()).transpose()?;
            let outcome = group.resume().map_err(|error| error.to_string());
            ensure!(outcome == if replays { Err(REPLAYED.to_owned()) } else { Ok(()) });
        }
        Ok(())
    };
    on.run(RANKS, &both_modes(), play).map(drop)
}

fn plans_and_statistics_outlast_a_suspension(executor: Executor) -> Result<()> {
    let play = |group: &mut Group| {
        let mut trip = RoundTrip::new(group, 0, 50, 128)?;
        let plan = trip.plan(group)?;
        for _ in 0..3 {
            trip.queue(group, &plan)?;
            let traffic = group.traffic()?;
            // The second of each does nothing.
            group.suspend().and_then(|()| group.suspend())?;
            trip.verify(group.rank())?;
            ensure!(group.is_suspended() && group.traffic()? == traffic);
            // One rank alone may make a call that is refused, and tells no peer.
            if group.rank() == 1 {
                let error = failure(group, |group| trip.queue(group, &plan))?;
                ensure!(error == "the group: it is suspended; resume it first", "{error}");
            }
            group.resume().and_then(|()| group.resume())?;
            ensure!(!group.is_suspended() && group.traffic()? == traffic);
        }
        RoundTrip::check(group, 1)
    };
    executor.run(RANKS, &both_modes(), play).map(drop)
}

fn what_lies_in_the_memory_refuses_a_suspension_on_all_ranks(executor: Executor) -> Result<()> {
    let play = |group: &mut Group| {
        let lent = (group.rank() == 2).then(|| group.lend(9, 9, DType::U8)).transpose()?;
        let error = failure(group, Group::suspend)?;
        ensure!(error.starts_with("suspend: rank 2 still has lent (zero-copy) tensors (1)"));
        drop(lent);
        RoundTrip::check(group, 0)?;

        let (way, mut slab) = (step::Way { split: true, memory: Memory::Caller }, Slab::new(false));
        let mut step = Step::prepared(STEP, way, group, &mut slab)?;
        let call = group.send_dispatch(step.dispatch.request())?;
        let error = failure(group, Group::suspend)?;
        ensure!(
            error.starts_with("suspend: rank 0 has low-latency calls in flight (1)"),
            "{error}"
        );
        call.receive()?;

        let error = capture(group, Group::suspend).err().context("it was captured")?;
        ensure!(matches!(error, Error::InvalidArgument { .. }) && !group.is_suspended(), "{error}");
        Ok(())
    };
    executor.run(RANKS, &both_modes(), play).map(drop)
}

fn the_report_follows_the_options_and_a_suspension(executor: Executor) -> Result<()> {
    let options = both_modes().staging_bytes(4 * MIB);
    let sizes: &[usize] = if executor.nodes.is_some() { &[2, 1, 1] } else { &[RANKS] };
    let promised = options.cluster_bytes(sizes)?;
    let play = |group: &mut Group| {
        let held = group.memory();
        let window = held.on_device() - held.wire - held.heap;
        ensure!(window == promised.window.next_multiple_of(2 * MIB), "{held:?}");
        ensure!(held.wire + held.pinned == promised.wire, "{held:?}");
        let eager = if promised.wire == 0 { 2 * MIB } else { 0 };
        ensure!([held.staging, held.eager, held.arena] == [4 * MIB, eager, 8 * MIB], "{held:?}");
        // The heap is the one page that the harness has poisoned.
        ensure!(held.low_latency > 0 && held.heap == 2 * MIB, "{held:?}");
        group.suspend()?;
        let rest = group.memory();
        ensure!(rest.on_device() <= 6 * MIB && rest.pinned == held.pinned, "{rest:?}");
        group.resume()?;
        ensure!(group.memory().on_device() - group.memory().heap == window + held.wire);
        Ok(())
    };
    executor.run(RANKS, &options, play).map(drop)
}

/// The second group has the ranks in reverse, so each arena is at another rank's place there.
fn the_groups_of_a_device_share_the_default_arena(executor: Executor) -> Result<()> {
    let others = std::sync::Mutex::new(Rendezvous::threads(2));
    let shared = GroupOptions::default().timeout(std::time::Duration::from_secs(60));
    let play = |first: &mut Group| {
        let (device, rank) = (first.device().clone(), first.rank());
        let rendezvous = {
            let mut others = others.lock().unwrap();
            let index = others.iter().position(|it| it.rank() != rank).context("it is taken")?;
            others.remove(index)
        };
        let second = &mut Group::join(&device, rendezvous, &shared)?;
        let own =
            Group::join(&device, Rendezvous::threads(1).remove(0), &options().arena_bytes(MIB))?;
        let mut lent = second.lend(MIB, 1, DType::U8)?;
        lent.fill(7)?;
        ensure!(first.is_lent(&lent) && !own.is_lent(&lent));
        RoundTrip::check(first, 0).and_then(|()| RoundTrip::check(second, 1))?;

        // Only a group's own loans keep it from being suspended.
        first.suspend()?;
        RoundTrip::check(second, 2)?;
        first.resume()?;
        ensure!(first.is_lent(&lent) && lent.read::<u8>()? == vec![7; MIB]);
        RoundTrip::check(first, 3)?;

        // A late peer of a group that has failed may write to the arena, so nobody lends from it.
        let mut trip = RoundTrip::new(second, 4, 8, 64 + 64 * rank)?;
        failure(second, |group| trip.plan(group).and_then(|plan| trip.queue(group, &plan)))?;
        ensure!(!first.is_lent(&first.lend(1, 1, DType::U8)?));
        RoundTrip::check(first, 5)?;
        first.suspend().and_then(|()| first.resume())?;
        ensure!(first.is_lent(&first.lend(1, 1, DType::U8)?) && !first.is_lent(&lent));
        Ok(())
    };
    executor.run(2, &shared, play).map(drop)
}

/// NVML must answer. A fabric handle must work, or outside an NVLink domain be refused.
fn the_driver_answers_for_fabric_memory(executor: Executor) -> Result<()> {
    let device = executor.device(0)?;
    let domain = interop::domain(&device)?;
    let reach = || {
        let (own, other) = (Probe::new(&device, 0, true)?, Probe::new(&device, 1, true)?);
        own.reach(1, other.export()?.borrow())?;
        other.reached_by()
    };
    let outcome = reach();
    println!("the domain is {domain:?}, and a probe gives {outcome:?}");
    match outcome {
        Ok(peers) => ensure!(peers == [0]),
        Err(error) if !executor.is_gpu() => {
            ensure!(error.to_string() == "fabric memory: it needs a GPU")
        }
        Err(error) => ensure!(domain.is_none() && matches!(error, Error::Device { .. }), "{error}"),
    }
    Ok(())
}

on_every_topology!(
    graphs_replay_harmlessly_while_suspended_and_rightly_afterwards,
    plans_and_statistics_outlast_a_suspension,
    what_lies_in_the_memory_refuses_a_suspension_on_all_ranks,
    the_report_follows_the_options_and_a_suspension,
);
on_both_executors!(
    the_groups_of_a_device_share_the_default_arena,
    the_driver_answers_for_fabric_memory
);
