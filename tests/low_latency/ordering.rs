//! Calls in flight, graphs, and the two modes in turn.

use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use ferry::interop::{GroupExt, returns_of};
use ferry::{
    CombineOptions, DType, DeviceKind, DispatchOptions, Error, Group, PlanOptions, Rendezvous,
};
use ferry_test_support::{
    Executor, Slab, capture, on_both_executors, on_every_topology, options, rng,
};

use ferry_scenarios::step::{BASE, Form, Scenario, Step, WAYS};

/// Steps whose inputs are on the device.
fn prepared(group: &Group, slab: &mut Slab, count: usize) -> Result<Vec<Step>> {
    let steps =
        (0..count).map(|_| Step::new(BASE, WAYS[1], group, slab)).collect::<Result<Vec<_>>>()?;
    for (seed, step) in steps.iter().enumerate() {
        step.describe(slab, seed);
    }
    slab.upload()?;
    Ok(steps)
}

/// The most calls that the group allows are in flight, dispatches and a combine, and are received
/// in reverse order.
fn calls_in_flight_up_to_the_limit(executor: Executor) -> Result<()> {
    for limit in [2, 3, 8] {
        executor.run(
            BASE.ranks,
            &options().sms(4).low_latency(BASE.room().calls_in_flight(limit)),
            |group| {
                let mut slab = Slab::new(false);
                let mut steps = prepared(group, &mut slab, limit + 1)?;
                let (first, others) = steps.split_first_mut().expect("there are steps");
                let (last, middle) = others.split_last_mut().expect("there are steps");
                let first_plan = group.low_latency_dispatch(first.dispatch.request())?;

                let combine = group.send_combine(first.combine.request(&first_plan))?;
                let sent = middle
                    .iter_mut()
                    .map(|step| group.send_dispatch(step.dispatch.request()))
                    .collect::<ferry::Result<Vec<_>>>()?;
                let one_more = group.send_dispatch(last.dispatch.request()).err();
                ensure!(one_more == Some(Error::TooManyInFlight { limit }), "{one_more:?}");
                let mut plans = sent
                    .into_iter()
                    .rev()
                    .map(|call| call.receive())
                    .collect::<ferry::Result<Vec<_>>>()?;
                // The limit counts from the oldest unreceived call, even if later ones are received.
                let one_more = group.low_latency_dispatch(last.dispatch.request()).err();
                ensure!(one_more == Some(Error::TooManyInFlight { limit }), "{one_more:?}");
                drop(combine);

                first.record(&first_plan)?;
                for step in middle {
                    let plan = plans.pop().expect("each step has one");
                    group.low_latency_combine(step.combine.request(&plan))?;
                    step.record(&plan)?;
                }
                last.queue(group)?;
                group.synchronize()?;
                slab.verify()
            },
        )?;
    }
    Ok(())
}

/// A send half leaves no kernel waiting either: rank 0's device is idle before any peer has begun.
fn a_send_half_waits_for_no_peer(executor: Executor) -> Result<()> {
    let sent = Barrier::new(BASE.ranks);
    executor
        .run(BASE.ranks, &BASE.options(), |group| {
            let mut slab = Slab::new(false);
            let step = &mut prepared(group, &mut slab, 1)?[0];
            let before_the_others = |group: &Group| -> Result<()> {
                if group.rank() == 0 {
                    group.synchronize()?;
                    sent.wait();
                }
                Ok(())
            };
            let after_rank_0 = |group: &Group| (group.rank() != 0).then(|| sent.wait());
            after_rank_0(group);
            let call = group.send_dispatch(step.dispatch.request())?;
            before_the_others(group)?;
            let plan = call.receive()?;
            after_rank_0(group);
            let call = group.send_combine(step.combine.request(&plan))?;
            before_the_others(group)?;
            call.receive()?;
            step.record(&plan)?;
            group.synchronize()?;
            slab.verify()
        })
        .map(drop)
}

/// Every rank sends one value to the next rank, and gets it back.
fn normal_mode_round_trip(group: &mut Group, value: f32) -> Result<()> {
    let (device, ranks) = (group.device().clone(), group.ranks());
    let layout =
        group.layout(&device.upload(&[((group.rank() + 1) % ranks) as i32], 1, 1)?, ranks)?;
    let plan = group.plan(&layout, &PlanOptions::default())?;
    let (mut held, mut result) =
        (device.empty(1, 1, DType::F32)?, device.upload(&[f32::NAN], 1, 1)?);
    group.dispatch(
        &plan,
        &device.upload(&[value], 1, 1)?,
        &mut held,
        DispatchOptions::default(),
    )?;
    group.combine(&plan, &held, &mut result, CombineOptions::default())?;
    ensure!(result.read::<f32>()? == [value], "normal mode gave a wrong value");
    Ok(())
}

fn graphs_and_modes_mix_in_any_order(executor: Executor) -> Result<()> {
    let small = Scenario { tokens: &[1, 0], max_tokens: 2, form: Form::AsIs, ..BASE };
    let contents: [(usize, &[Scenario]); 3] =
        [(4, &[BASE]), (1, &[small, BASE, small]), (7, &[small])];
    executor
        .run(BASE.ranks, &BASE.options(), |group| {
            let mut graphs = Vec::new();
            for (index, (sms, scenarios)) in contents.into_iter().enumerate() {
                let mut slab = Slab::new(false);
                let mut steps = scenarios
                    .iter()
                    .map(|&s| Step::new(s, WAYS[index], group, &mut slab))
                    .collect::<Result<Vec<_>>>()?;
                let mut spare_slab = Slab::new(false);
                let mut spare = prepared(group, &mut spare_slab, 1)?.remove(0);
                group.set_sms(sms)?;
                let (graph, ()) = capture(group, |group| {
                    steps.iter_mut().try_for_each(|step| step.queue(group))?;
                    // This makes the number of calls odd, so that a replay does not depend on parity.
                    group.low_latency_dispatch(spare.dispatch.request()).map(drop)
                })?;
                graphs.push((graph, steps, slab, spare_slab));
            }
            let mut order = rng("order");
            for turn in 0..24 {
                let choice = order.usize(..5);
                let Some((graph, steps, slab, _)) = graphs.get_mut(choice) else {
                    if choice == 3 {
                        normal_mode_round_trip(group, (10 * turn + group.rank()) as f32)
                    } else {
                        BASE.check_rank(group)
                    }?;
                    continue;
                };
                slab.poison();
                for (index, step) in steps.iter().enumerate() {
                    step.describe(slab, 10 * turn + index);
                }
                slab.upload()?;
                graph.replay()?;
                group.synchronize()?;
                slab.verify()?;
            }
            Ok(())
        })
        .map(drop)
}

/// Even ranks start another collective on a second stream and then decode; odd ranks join it only
/// after they have decoded. Its waiting kernels hold their SMs meanwhile.
fn another_collective_may_hold_sms(executor: Executor) -> Result<()> {
    let all_rendezvous =
        Mutex::new(Rendezvous::threads(BASE.ranks).into_iter().map(Some).collect::<Vec<_>>());
    executor
        .run(BASE.ranks, &BASE.options().sms(16), |group| {
            let rank = group.rank();
            let rendezvous =
                all_rendezvous.lock().expect("no rank panics")[rank].take().expect("each has one");
            let mut other = Group::join(&executor.device(rank)?, rendezvous, &options().sms(32))?;
            let mut collective = move || normal_mode_round_trip(&mut other, rank as f32);
            if rank % 2 == 1 {
                return BASE.check_rank(group).and_then(|()| collective());
            }
            thread::scope(|scope| {
                let waiting = scope.spawn(collective);
                thread::sleep(Duration::from_millis(100));
                BASE.check_rank(group).and(waiting.join().expect("it does not panic"))
            })
        })
        .map(drop)
}

/// Rank 1 sends only after rank 0 has been waiting for a while. Rank 2 sends before rank 0 begins
/// to wait.
fn waiting_time_is_charged_to_the_late_peer(executor: Executor) -> Result<()> {
    const START: i64 = 1 << 40;
    let (scenario, early) = (Scenario { ranks: 3, ..BASE }, Barrier::new(3));
    let waits = executor.run(3, &scenario.options(), |group| {
        let mut slab = Slab::new(false);
        let mut step = Step::prepared(scenario, WAYS[1], group, &mut slab)?;
        let mut wait_ns = group.device().upload(&[START; 3], 3, 1)?;
        if group.rank() == 1 {
            early.wait();
            thread::sleep(Duration::from_millis(500));
        }
        let call = group.send_dispatch(step.dispatch.request().wait_ns(&mut wait_ns))?;
        if group.rank() != 1 {
            group.synchronize()?;
            early.wait();
        }
        call.receive()?;
        Ok(wait_ns.read::<i64>()?)
    })?;
    let [own, late, early] = [0, 1, 2].map(|peer| waits[0][peer] - START);
    ensure!(own >= 0 && early >= 0 && late > 2 * own.max(early) && late > 1_000_000, "{waits:?}");
    Ok(())
}

/// Without a budget the grid is not normal mode's, and must not depend on who splits a call.
fn only_some_ranks_split_a_dispatch_with_the_default_sms(executor: Executor) -> Result<()> {
    executor
        .run(BASE.ranks, &options().link_gbps(1.0).low_latency(BASE.room()), |group| {
            let is_cpu = group.device().kind() == DeviceKind::Cpu;
            ensure!(is_cpu || group.low_latency_sms() > group.sms(), "it has the normal budget");
            let mut slab = Slab::new(false);
            let step = &mut prepared(group, &mut slab, 1)?[0];
            let plan = match group.rank() % 2 {
                0 => group.send_dispatch(step.dispatch.request())?.receive()?,
                _ => group.low_latency_dispatch(step.dispatch.request())?,
            };
            group.low_latency_combine(step.combine.request(&plan))?;
            step.record(&plan)?;
            group.synchronize()?;
            slab.verify()?;
            BASE.check_rank(group)?;
            group.set_sms(1)?;
            ensure!(group.low_latency_sms() == 1);
            BASE.check_rank(group)
        })
        .map(drop)
}

/// A rank that served one peer after another would use one link at a time.
fn combine_serves_its_peers_in_turn(executor: Executor) -> Result<()> {
    let scenario = Scenario { ranks: 6, tokens: &[2, 16, 0, 9, 9, 1], ..BASE };
    let play = |group: &mut Group| {
        let (rank, routing, mut slab) = (group.rank(), scenario.routing(0), Slab::new(false));
        let mut step = Step::prepared(scenario, WAYS[3], group, &mut slab)?;
        let plan = group.low_latency_dispatch(step.dispatch.request())?;
        let rows = |source| -> usize {
            routing.tokens(source).map(|token| routing.experts_on(token, rank).len()).sum()
        };
        let peers = || (0..scenario.ranks).filter(|&peer| peer != rank);
        let turns = 0..scenario.max_tokens * scenario.topk;
        let mut expected: Vec<usize> =
            turns.flat_map(|turn| peers().filter(move |&peer| turn < rows(peer))).collect();
        expected.extend(vec![rank; rows(rank)]);
        let returns = returns_of(&plan).read::<i32>()?;
        let sources: Vec<usize> =
            returns.chunks(2).take(expected.len()).map(|entry| entry[1] as usize >> 24).collect();
        ensure!(sources == expected, "{sources:?} is not {expected:?}");
        Ok(())
    };
    executor.run(scenario.ranks, &scenario.options(), play).map(drop)
}

on_both_executors!(combine_serves_its_peers_in_turn);

on_every_topology!(
    only_some_ranks_split_a_dispatch_with_the_default_sms,
    calls_in_flight_up_to_the_limit,
    a_send_half_waits_for_no_peer,
    graphs_and_modes_mix_in_any_order,
    another_collective_may_hold_sms,
    waiting_time_is_charged_to_the_late_peer,
);
