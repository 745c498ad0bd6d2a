//! What goes wrong only across nodes. The timeout is a minute, so a rank that waited for it would
//! report the wrong error.

use std::process;
use std::sync::Barrier;

use anyhow::{Context, Result, ensure};
use ferry::interop::{GroupExt, fault_injection};
use ferry::{DType, Error, Group, Link, LowLatencyDispatch};
use ferry_scenarios::tour::Tour;
use ferry_scenarios::{layer, step};
use ferry_test_support::{Executor, Job, Slab, failure, on_both_executors, options};
use googletest::prelude::{contains_substring, each, expect_eq, expect_that, gtest};

/// Puts the even ranks on one node and the odd ranks on another.
fn two_nodes(executor: Executor) -> Executor {
    executor.spread(2, 7)
}

/// Makes a call with a bad argument, which must be refused.
pub fn refuse(group: &mut Group) -> Result<()> {
    let ids = group.device().empty(1, 1, DType::F32)?;
    ensure!(matches!(group.layout(&ids, 4), Err(Error::InvalidArgument { .. })));
    Ok(())
}

/// The notice of a refusal must not overtake the puts of the call before it, even when it is sent
/// between that call's halves.
pub fn refuse_between_calls(group: &mut Group) -> Result<()> {
    let mut slab = Slab::new(false);
    let mut step = step::Step::prepared(step::BASE, step::WAYS[1], group, &mut slab)?;
    for _ in 0..100 {
        group.barrier()?;
        refuse(group)?;
        let call = group.send_dispatch(step.dispatch.request())?;
        refuse(group)?;
        call.receive()?;
    }
    step::BASE.check_rank(group)
}

fn calls_that_all_refuse_leave_the_group_usable(executor: Executor) -> Result<()> {
    two_nodes(executor).run(4, &step::BASE.options(), refuse_between_calls).map(drop)
}

/// In normal mode rank 0 has no connection to rank 3, so it must learn of the refusal indirectly.
fn a_rank_that_refuses_alone_is_named_everywhere(executor: Executor) -> Result<()> {
    let done = Barrier::new(4);
    let errors = two_nodes(executor).run(4, &options(), |group| {
        let error = if group.rank() == 3 {
            refuse(group).map(|()| String::new())
        } else {
            failure(group, Group::barrier)
        };
        done.wait();
        error
    })?;
    expect_that!(
        errors[..3].to_vec(),
        each(contains_substring("rank 3 refused its arguments to barrier (call 1)"))
    );
    Ok(())
}

fn every_rank_is_told_of_one_that_disagrees(executor: Executor) -> Result<()> {
    let errors = two_nodes(executor).run(4, &step::BASE.options(), |group| {
        let (device, hidden) = (group.device().clone(), if group.rank() == 3 { 9 } else { 8 });
        let (input, ids) = (device.empty(0, hidden, DType::U8)?, device.empty(0, 1, DType::I32)?);
        let mut output = device.empty(64, hidden, DType::U8)?;
        failure(group, |group| {
            group.low_latency_dispatch(LowLatencyDispatch::new(&input, &ids, 4, &mut output))
        })
    })?;
    expect_that!(
        errors,
        each(contains_substring(
            "ranks disagree on the hidden size in low-latency dispatch (call 1)"
        ))
    );
    Ok(())
}

/// A rank's receive half also forwards rows to the other ranks of its node, so different orders
/// could deadlock.
fn the_ranks_of_a_node_may_receive_in_different_orders(executor: Executor) -> Result<()> {
    let work = |group: &mut Group| {
        let mut slab = Slab::new(false);
        let mut steps =
            [(); 2].map(|()| step::Step::new(step::BASE, step::WAYS[1], group, &mut slab).unwrap());
        steps.iter().enumerate().for_each(|(seed, step)| _ = step.describe(&mut slab, seed));
        slab.upload()?;
        let [first, second] =
            steps.each_mut().map(|step| group.send_dispatch(step.dispatch.request()));
        let plans = if group.rank() < 2 {
            [first?.receive()?, second?.receive()?]
        } else {
            let later = second?.receive()?;
            [first?.receive()?, later]
        };
        for (step, plan) in steps.iter_mut().zip(plans) {
            group.low_latency_combine(step.combine.request(&plan))?;
            step.record(&plan)?;
        }
        group.synchronize()?;
        slab.verify()
    };
    two_nodes(executor).run(4, &step::BASE.options(), work).map(drop)
}

/// With `is_overtaken` a later call is received first, and forwards the rows of both.
fn a_repeated_receive_is_an_error(executor: Executor) -> Result<()> {
    for (executor, is_overtaken) in
        [(executor, false), (two_nodes(executor), false), (two_nodes(executor), true)]
    {
        let done = Barrier::new(4);
        let outcomes = executor.run(4, &step::BASE.options(), |group| {
            let mut slab = Slab::new(false);
            let mut step = step::Step::prepared(step::BASE, step::WAYS[1], group, &mut slab)?;
            let call = group.send_dispatch_owned(step.dispatch.request())?;
            if is_overtaken {
                group.low_latency_dispatch(step.dispatch.request())?;
            }
            let outcome = match group.rank() {
                3 => fault_injection::receive_twice(call),
                _ => call.receive(),
            };
            let outcome = outcome.and_then(|_| group.synchronize());
            done.wait();
            Ok(outcome)
        })?;
        expect_eq!(outcomes[3], Err(Error::TooManyInFlight { limit: 2 }));
    }
    Ok(())
}

/// Dispatch is the call that is refused. Combine needs more still: 229,760 bytes.
fn too_little_staging_is_refused_with_what_it_takes(executor: Executor) -> Result<()> {
    let scenario = layer::Scenario { hidden: 7168, staging_bytes: 64 << 10, ..layer::BASE };
    let errors = two_nodes(executor).run(4, &scenario.options(), |group| {
        let error = scenario.check_rank(group).err().context("it fitted")?;
        group.barrier()?;
        Ok(error.root_cause().to_string())
    })?;
    expect_eq!(errors[0], "dispatch needs 144640 bytes of staging, but the group has 65536");
    let enough = scenario.options().staging_bytes(229_760);
    two_nodes(executor).run(4, &enough, |group| scenario.check_rank(group)).map(drop)
}

/// The dead rank is named whether a peer waits for it over the link, within its node, or through a
/// forwarding rank.
fn a_process_that_has_died_is_named(executor: Executor) -> Result<()> {
    let tour = Tour::new(4);
    let processes = Job::of_nodes(executor, &[2, 2], 1).run(|device, rendezvous| {
        let mut group = Group::join(&device, rendezvous, &tour.options().link(Link::Tcp))?;
        group.barrier().and_then(|()| group.synchronize())?;
        if group.rank() == 3 {
            process::exit(9);
        }
        let error = failure(&mut group, Group::barrier)?;
        ensure!(error.ends_with("barrier (call 2) needs rank 3, which has died"), "{error}");
        Ok(())
    })?;
    expect_eq!(processes[3].status.code(), Some(9));
    processes[..3].iter().try_for_each(|process| process.check())
}

on_both_executors!(
    calls_that_all_refuse_leave_the_group_usable,
    a_rank_that_refuses_alone_is_named_everywhere,
    every_rank_is_told_of_one_that_disagrees,
    the_ranks_of_a_node_may_receive_in_different_orders,
    a_repeated_receive_is_an_error,
    too_little_staging_is_refused_with_what_it_takes,
    a_process_that_has_died_is_named,
);

fn refused_at_set_up(name: &str, values: [&str; 2], cause: &str) -> Result<()> {
    Job::of_nodes(Executor::CPU, &[1, 1], 1).variable(name, |rank| values[rank].to_owned()).check(
        |device, rendezvous| {
            let error = Group::join(&device, rendezvous, &options())
                .err()
                .context("it joined")?
                .to_string();
            ensure!(error.contains(cause), "{error}");
            Ok(())
        },
    )
}

#[cfg(not(feature = "simulator"))]
#[gtest]
fn an_interface_that_one_rank_lacks_is_named_on_all() -> Result<()> {
    refused_at_set_up(
        "NCCL_SOCKET_IFNAME",
        ["lo", "=none"],
        "no interface fits NCCL_SOCKET_IFNAME==none; this host has ",
    )
}

#[cfg(not(feature = "simulator"))]
#[gtest]
fn ranks_that_choose_different_links_are_told() -> Result<()> {
    refused_at_set_up("FERRY_LINK", ["tcp", "auto"], "ranks disagree on the link in set-up")
}

#[cfg(not(feature = "simulator"))]
#[gtest]
fn a_bad_variable_does_not_turn_verbs_into_tcp() -> Result<()> {
    refused_at_set_up("NCCL_IB_SL", ["0", "16"], "NCCL_IB_SL: \"16\" is not a number from -1 to 15")
}
