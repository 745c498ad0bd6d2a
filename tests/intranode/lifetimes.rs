//! Plans, tensors, graphs and groups that are kept, dropped and interleaved, and the traffic
//! counters.

use anyhow::{Result, ensure};
use ferry::interop::GroupExt;
use ferry::{DType, Group};
use ferry_scenarios::layer::{BASE, Order, Scenario};
use ferry_scenarios::round_trip::RoundTrip;
use ferry_test_support::{
    Executor, Memory, capture, on_both_executors, on_every_topology, options,
};

const RANKS: usize = 3;

fn kept_plans_serve_in_any_order(executor: Executor) -> Result<()> {
    executor
        .run(RANKS, &options(), |group| {
            let mut trips = (0..4)
                .map(|seed| RoundTrip::new(group, seed, 40 + 30 * seed, 256))
                .collect::<Result<Vec<_>>>()?;
            let plans =
                trips.iter().map(|trip| trip.plan(group)).collect::<ferry::Result<Vec<_>>>()?;
            for (sms, order, is_eager) in
                [(2, [3, 0, 2, 1], false), (9, [1, 3, 2, 0], true), (5, [2, 1, 0, 3], false)]
            {
                group.set_eager(is_eager);
                group.set_sms(sms)?;
                order.into_iter().try_for_each(|index| trips[index].queue(group, &plans[index]))?;
                group.synchronize()?;
                trips.iter_mut().try_for_each(|trip| trip.verify(group.rank()))?;
            }
            Ok(())
        })
        .map(drop)
}

/// A long queue with no wait on the host, in which ranks drift apart and reuse all their memory.
fn calls_back_to_back(executor: Executor) -> Result<()> {
    executor
        .run_threads(RANKS, |device, rendezvous| {
            let arena = if rendezvous.rank() == 1 { 0 } else { 16 << 20 };
            let group = &mut Group::join(
                &device,
                rendezvous,
                &options().staging_bytes(256 << 10).sms(4).arena_bytes(arena),
            )?;
            let mut trips = (0..60)
                .map(|seed| RoundTrip::new(group, seed, [3, 150, 40][seed % 3], 2048))
                .collect::<Result<Vec<_>>>()?;
            for trip in &mut trips {
                let plan = trip.plan(group)?;
                trip.queue(group, &plan)?;
            }
            group.synchronize()?;
            trips.iter_mut().try_for_each(|trip| trip.verify(group.rank()))
        })
        .map(drop)
}

fn a_graph_keeps_what_it_uses(executor: Executor) -> Result<()> {
    executor
        .run(RANKS, &options(), |group| {
            let (device, mut trip) = (group.device().clone(), RoundTrip::new(group, 0, 50, 128)?);
            let (graph, ()) =
                capture(group, |group| trip.plan(group).and_then(|plan| trip.queue(group, &plan)))?;
            // If the graph's plan and rows had been freed, these tensors would reuse their memory.
            let mut others = vec![group.lend(1 << 16, 1, DType::U8)?];
            others.extend(
                (0..64)
                    .map(|_| device.empty(256, 1, DType::U8))
                    .collect::<ferry::Result<Vec<_>>>()?,
            );
            others.iter_mut().try_for_each(|other| other.fill(7))?;
            for seed in 1..3 {
                graph.replay()?;
                RoundTrip::check(group, seed)?;
                trip.verify(group.rank())?;
            }
            others.iter().try_for_each(|other| {
                ensure!(other.read::<u8>()?.iter().all(|&byte| byte == 7));
                Ok(())
            })
        })
        .map(drop)
}

fn overlapped_calls_keep_their_order(executor: Executor) -> Result<()> {
    executor
        .run(RANKS, &options(), |group| {
            let device = group.device().clone();
            let (mut first, mut second) =
                (RoundTrip::new(group, 0, 300, 1024)?, RoundTrip::new(group, 1, 9, 64)?);
            let mut layer = |group: &mut Group| {
                let plan = device.overlap(|| first.plan(group))?.wait()?;
                let pending = device.overlap(|| first.queue(group, &plan))?;
                drop(plan);
                // Ferry's own next call waits for the overlapped ones.
                second.plan(group).and_then(|plan| second.queue(group, &plan))?;
                pending.wait()
            };
            layer(group)?;
            let (graph, ()) = capture(group, &mut layer)?;
            for _ in 0..2 {
                group.synchronize()?;
                first.verify(group.rank())?;
                second.verify(group.rank())?;
                graph.replay()?;
            }
            Ok(group.synchronize()?)
        })
        .map(drop)
}

fn a_full_arena_lends_ordinary_memory(executor: Executor) -> Result<()> {
    executor
        .run(RANKS, &options().arena_bytes(1 << 20), |group| {
            let whole = group.lend(1 << 20, 1, DType::U8)?;
            ensure!(group.is_lent(&whole) && !group.is_lent(&group.lend(1, 1, DType::U8)?));
            RoundTrip::check(group, 0)?;
            drop(whole);
            ensure!(group.is_lent(&group.lend(1 << 20, 1, DType::U8)?));
            Ok(())
        })
        .map(drop)
}

fn a_group_may_be_dropped_before_its_calls_and_tensors(executor: Executor) -> Result<()> {
    executor
        .run_threads(RANKS, |device, rendezvous| {
            let (rank, mut group) =
                (rendezvous.rank(), Group::join(&device, rendezvous, &options())?);
            let mut lent = group.lend(100, 1, DType::U8)?;
            let mut trip = RoundTrip::new(&group, 0, 100, 512)?;
            std::thread::sleep(std::time::Duration::from_millis(50 * rank as u64));
            trip.plan(&mut group).and_then(|plan| trip.queue(&mut group, &plan))?;
            drop(group);
            trip.verify(rank)?;
            device.synchronize()?;
            lent.fill(3)?;
            ensure!(lent.read::<u8>()? == [3; 100]);
            Ok(())
        })
        .map(drop)
}

fn a_call_is_not_caught_in_the_capture_of_another_thread(executor: Executor) -> Result<()> {
    executor
        .run(1, &options(), |group| {
            let (device, mut trip) = (group.device().clone(), RoundTrip::new(group, 0, 20, 64)?);
            let (begun, pause) =
                (std::sync::Barrier::new(2), std::time::Duration::from_millis(100));
            let hold = || {
                begun.wait();
                std::thread::sleep(pause);
                Ok(())
            };
            std::thread::scope(|scope| {
                scope.spawn(|| device.capture(hold).map(drop));
                begun.wait();
                trip.plan(group).and_then(|plan| trip.queue(group, &plan))
            })?;
            trip.verify(0)
        })
        .map(drop)
}

fn a_device_serves_several_groups(executor: Executor) -> Result<()> {
    let all_rendezvous = std::sync::Mutex::new(ferry::Rendezvous::threads(RANKS));
    executor
        .run(RANKS, &options(), |first| {
            let rendezvous = all_rendezvous.lock().expect("no rank panics").remove(0);
            let mut second = Group::join(first.device(), rendezvous, &options())?;
            (0..3).try_for_each(|seed| {
                RoundTrip::check(first, seed).and_then(|()| RoundTrip::check(&mut second, seed))
            })
        })
        .map(drop)
}

/// Ranks here share a GPU as threads. A driver call that waited for the whole GPU would deadlock
/// with the peer's kernel, which is waiting for this rank.
fn a_rank_may_allocate_and_copy_while_its_peer_waits(executor: Executor) -> Result<()> {
    executor
        .run(2, &options(), |group| {
            let device = group.device().clone();
            if group.rank() == 1 {
                std::thread::sleep(std::time::Duration::from_millis(100));
                let mut large = device.empty(100 << 20, 1, DType::U8)?;
                let mut small = device.upload(&[1_u8; 1000], 1000, 1)?;
                let other = device.upload(&[2_u8; 1000], 1000, 1)?;
                large.write(&vec![1_u8; 100 << 20])?;
                device.time(|| small.fill(0).and_then(|()| small.copy_from(&other)))?;
                device.overlap(|| large.fill(3))?.wait()?;
                ensure!(
                    large.read_rows::<u8>(0..4 << 20)?[0] == 3 && small.read::<u8>()? == [2; 1000]
                );
                let rendezvous = ferry::Rendezvous::threads(1).remove(0);
                RoundTrip::check(
                    &mut Group::join(&executor.device(1)?, rendezvous, &options())?,
                    0,
                )?;
            }
            group.barrier()?;
            Ok(group.synchronize()?)
        })
        .map(drop)
}

/// A token crosses between two ranks once in each direction, however many experts it has there. Only
/// with one rounding does each of its rows return.
fn the_bytes_between_each_pair_of_ranks(executor: Executor) -> Result<()> {
    let by_rank = Scenario {
        tokens: &[20, 33, 1, 9],
        topk: 8,
        dispatched: DType::F8E4M3,
        scale_columns: 4,
        memories: &[Memory::Mixed],
        ..BASE
    };
    let by_expert = Scenario { per_expert: Some(1), ..by_rank };
    let scenarios = [by_rank, by_expert, Scenario { order: Order::RoundOnce, ..by_expert }];
    for (scenario, way) in scenarios.iter().flat_map(|it| it.ways().map(move |way| (it, way))) {
        let traffic = executor.run(4, &scenario.options(), |group| {
            scenario.check_way(group, way, 0)?;
            Ok(group.traffic()?)
        })?;
        let routing = scenario.routing(0);
        // An eager dispatch writes to no peer's output.
        let lends = |rank, call| {
            scenario.per_expert.is_none()
                && Memory::Mixed.lends(rank, call)
                && !(way.is_eager && call == 0)
        };
        for (rank, peer) in (0..4).flat_map(|rank| (0..4).map(move |peer| (rank, peer))) {
            let tokens =
                |from, to| if from == to { 0 } else { routing.tokens_sent(from, to) as u64 };
            let (sent, received) = (tokens(rank, peer), tokens(peer, rank));
            let rows: usize =
                routing.tokens(peer).map(|token| routing.experts_on(token, rank).len()).sum();
            let is_single = scenario.order == Order::RoundOnce && rank != peer;
            let returned = if is_single { rows as u64 } else { received };
            let only_if = |condition, bytes| if condition { bytes } else { 0 };
            let written = only_if(lends(peer, 0), sent * (512 + 16))
                + only_if(!lends(rank, 1), returned * 1024);
            let read = only_if(!lends(rank, 0), received * (512 + 16))
                + only_if(lends(peer, 1), sent * 1024);
            let actual = (traffic[rank].written[peer], traffic[rank].read[peer]);
            googletest::expect_eq!(
                actual,
                (written, read),
                "rank {rank} with rank {peer}, {way:?}"
            );
        }
    }
    Ok(())
}

on_every_topology!(
    kept_plans_serve_in_any_order,
    calls_back_to_back,
    a_graph_keeps_what_it_uses,
    overlapped_calls_keep_their_order,
    a_full_arena_lends_ordinary_memory,
    a_group_may_be_dropped_before_its_calls_and_tensors,
    a_call_is_not_caught_in_the_capture_of_another_thread,
    a_device_serves_several_groups,
    a_rank_may_allocate_and_copy_while_its_peer_waits,
);

on_both_executors!(the_bytes_between_each_pair_of_ranks);
