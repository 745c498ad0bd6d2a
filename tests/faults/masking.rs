//! Groups that carry on without a rank.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferry::interop::{GroupExt, fault_injection};
use ferry::{DType, Error, Group, Link, PlanOptions, Rendezvous};
use ferry_scenarios::layer::{self, Layer};
use ferry_scenarios::step::{Step, WAYS};
use ferry_scenarios::tour::Tour;
use ferry_test_support::{
    Executor, Job, Slab, capture, failure, host, on_both_executors, on_every_topology,
};

use crate::harm::{Harm, TIMEOUT, await_stop};
use crate::work::{Gate, Work, blamed};

/// The lost ranks include rank 0, a rank that forwards for several others, and one that is a whole
/// node.
fn the_survivors_of_a_killed_or_stopped_process_carry_on(executor: Executor) -> Result<()> {
    let cases: &[(&[usize], usize, Harm)] = &[
        (&[3], 0, Harm::Kill),
        (&[2, 2], 1, Harm::Kill),
        (&[3], 1, Harm::Stop),
        (&[2, 3], 0, Harm::Stop),
        (&[2, 1, 2], 2, Harm::Kill),
        (&[1, 1], 1, Harm::Stop),
    ];
    let cases = &cases[..if executor.is_gpu() { 3 } else { cases.len() }];
    let job = |case: &(&[usize], _, _)| Job::of_nodes(executor, case.0, 1);
    Job::each(cases, if executor.is_gpu() { 1 } else { 6 }, job, |&(_, victim, harm), job| {
        let processes = job.run(|device, rendezvous| {
            let (rank, ranks) = (rendezvous.rank(), rendezvous.ranks());
            let (work, tour) = (Work::new(ranks), Tour::new(ranks));
            let options = tour.options().staging_bytes(256 << 10).link(Link::Tcp);
            Job::gather(rank, ranks)?;
            let group =
                &mut Group::join(&device, rendezvous, &options.masking(true).timeout(TIMEOUT))?;
            if rank == victim {
                let mut harm = Some(harm);
                let arm = |step| {
                    if let Some(harm) = harm.take_if(|_| step == 1) {
                        harm.strike_after(Duration::from_millis(5));
                    }
                };
                let error = work.carry_on(group, u64::MAX, arm).unwrap_err();
                ensure!(error.downcast_ref() == Some(&Error::Masked { rank }), "{error:#}");
                return Ok(());
            }
            let mut step = 0;
            let error: Error = loop {
                match work.check(group, step) {
                    Ok(()) => step += 1,
                    Err(error) => break error.downcast()?,
                }
            };
            ensure!(blamed(&error).is_some_and(|it| (it.0, it.1) == (victim, &host())), "{error}");
            ensure!(group.masked().is_empty() && step - group.recover(step)? <= 1);
            ensure!(group.masked() == [victim]);
            tour.check_rank(group)?;
            if harm == Harm::Stop { keep_working(&work, group) } else { Ok(()) }
        })?;
        let killed = (harm == Harm::Kill).then_some(victim);
        let mut rest = processes.iter().enumerate().filter(|(rank, _)| Some(*rank) != killed);
        rest.try_for_each(|(_, process)| process.check())
    })
}

/// Ranks are lost one by one, down to the last.
fn graphs_outlive_every_loss(executor: Executor) -> Result<()> {
    let work = Work::new(6);
    let scenario =
        layer::Scenario { captured: true, per_expert: Some(2), weighted: true, ..work.layer };
    let order = [3, 0, 5, 1, 2];
    let play = |group: &mut Group| {
        let mut layers = Vec::new();
        for way in scenario.ways() {
            let mut slab = Slab::new(false);
            let mut layer = Layer::new(scenario, way, group, &mut slab, 0)?;
            layers.push((capture(group, |group| layer.queue(group))?.0, layer, slab));
        }
        let mut slab = Slab::new(false);
        let mut step = Step::new(work.step, WAYS[1], group, &mut slab)?;
        let (step_graph, ()) = capture(group, |group| step.queue(group))?;
        for losses in 0..=order.len() {
            step.masked = group.masked();
            ensure!(
                step.masked.len() == losses
                    && order[..losses].iter().all(|rank| step.masked.contains(rank))
            );
            for (graph, layer, slab) in &mut layers {
                layer.check(group, slab, losses, |_, _| graph.replay())?;
            }
            step.check_replay(group, &mut slab, &step_graph, losses)?;
            if order.get(losses).is_none_or(|&rank| rank == group.rank()) {
                break;
            }
            let graph = [&layers[0].0, &step_graph, &layers[1].0][losses % 3];
            let error =
                graph.replay().and_then(|()| group.synchronize()).err().context("it passed")?;
            ensure!(blamed(&error).is_some_and(|it| it.0 == order[losses]), "{error}");
            group.recover(0)?;
        }
        Ok(())
    };
    executor.run(6, &work.options().arena_bytes(64 << 20).masking(true), play).map(drop)
}

fn the_call_after_the_error_recovers_by_itself(executor: Executor) -> Result<()> {
    let work = Work::new(4);
    let play = |group: &mut Group| {
        let ids = group.device().upload(&[2_i32], 1, 1)?;
        let old = group.layout(&ids, 4)?;
        let (graph, _) =
            capture(group, |group| group.plan(&old, &PlanOptions::default().max_rows(4)))?;
        if group.rank() == 2 {
            return Ok(());
        }
        let error = failure(group, Group::barrier)?;
        ensure!(error == "barrier (call 1) needs rank 2, which has closed its group", "{error}");
        group.barrier()?;
        ensure!(group.masked() == [2]);
        let error = failure(group, |group| group.plan(&old, &PlanOptions::default()))?;
        ensure!(error == "the layout: it was made before the group recovered", "{error}");
        (0..3).try_for_each(|step| work.check(group, step))?;

        // No method has reported the replay's failure yet, so the first `recover` returns it.
        graph.replay()?;
        let error = group.recover(0).err().context("it was passed over")?.to_string();
        ensure!(
            error.ends_with("its layout or plan was made before the group recovered"),
            "{error}"
        );
        ensure!(group.recover(10 + group.rank() as u64)? == 10 && group.masked() == [2]);
        work.check(group, 0)
    };
    executor.run(4, &work.options().masking(true), play).map(drop)
}

/// The host refuses a call with such a plan, but it cannot check a graph's replay, so the kernel
/// must.
fn a_replay_along_a_plan_from_before_the_loss_fails(executor: Executor) -> Result<()> {
    let work = Work::new(4);
    let play = |group: &mut Group| {
        let mut slab = Slab::new(false);
        let mut step = Step::prepared(work.step, WAYS[3], group, &mut slab)?;
        let decoding = group.low_latency_dispatch(step.dispatch.request())?;
        // No row goes to the rank that will be lost.
        let layout = group.layout(&group.device().upload(&[0_i32], 1, 1)?, 4)?;
        let (plan, weights) =
            (group.plan(&layout, &PlanOptions::default())?, group.device().upload(&[1_f32], 1, 1)?);
        let graphs = [
            capture(group, |group| group.low_latency_combine(step.combine.request(&decoding)))?.0,
            capture(group, |group| group.dispatch_weights(&plan, &weights).map(drop))?.0,
        ];
        if group.rank() == 3 {
            return Ok(());
        }
        failure(group, Group::barrier)?;
        for graph in graphs {
            group.recover(0)?;
            let error = failure(group, |_| graph.replay())?;
            ensure!(
                error.ends_with("its layout or plan was made before the group recovered"),
                "{error}"
            );
        }
        Ok(())
    };
    executor.run(4, &work.options().masking(true), play).map(drop)
}

/// Rank 1 is the first to begin the recovery. It is then stopped, and wakes long after its own
/// deadline.
fn a_rank_that_is_stopped_in_a_recovery_forms_no_group_of_its_own(
    executor: Executor,
) -> Result<()> {
    let processes = Job::new(executor, 4, 1).run(|device, rendezvous| {
        let (work, rank) = (Work::new(4), rendezvous.rank());
        let processes = Job::gather(rank, 4)?;
        let group =
            &mut Group::join(&device, rendezvous, &work.options().masking(true).timeout(TIMEOUT))?;
        work.check(group, 0)?;
        (rank == 3).then(|| Harm::Kill.strike());
        failure(group, Group::barrier)?;
        if rank == 1 {
            Harm::Stop.strike_after(Duration::from_millis(100));
            ensure!(group.recover(0) == Err(Error::Masked { rank }));
            return Ok(());
        }
        await_stop(processes[1])?;
        group.recover(0)?;
        ensure!(group.masked() == [1, 3]);
        keep_working(&work, group)
    })?;
    processes[..3].iter().try_for_each(|process| process.check())
}

/// Keeps making calls for as long as a stopped rank takes to wake and to go on with its own call.
pub fn keep_working(work: &Work, group: &mut Group) -> Result<()> {
    (0..20).try_for_each(|step| {
        thread::sleep(Duration::from_millis(140));
        work.check(group, step)
    })
}

/// The late rank makes its call after the others have moved on, and must not disturb them.
fn a_late_rank_is_masked_and_may_be_taken_back(executor: Executor) -> Result<()> {
    let (work, gate) = (Work::new(4), Gate::new(4));
    let play = |group: &mut Group| {
        if group.rank() == 1 {
            gate.pass()?;
            let error = work.carry_on(group, 1, |_| {}).unwrap_err();
            ensure!(error.downcast_ref() == Some(&Error::Masked { rank: 1 }), "{error:#}");
            ensure!(group.masked() == [1] && group.barrier() == Err(Error::Masked { rank: 1 }));
        } else {
            let errors = work.carry_on(group, 3, |_| {})?;
            ensure!(matches!(errors[..], [Error::Timeout { peer: 1, .. }]), "{errors:?}");
            gate.pass()?;
            (0..30).try_for_each(|step| work.check(group, step))?;
        }
        gate.pass()?;
        group.set_masked(&[1], false)?;
        ensure!(group.masked().is_empty());
        (0..3).try_for_each(|step| work.check(group, step))
    };
    executor.run(4, &work.options().masking(true).timeout(TIMEOUT), play).map(drop)
}

fn the_survivors_and_a_replacement_form_a_new_group(executor: Executor) -> Result<()> {
    let (work, all_rendezvous) = (Work::new(3), Rendezvous::threads(3));
    let all_rendezvous = Mutex::new(all_rendezvous.into_iter().map(Some).collect::<Vec<_>>());
    let options = executor.with_link(work.options());
    let play = |mut device, rendezvous: Rendezvous| {
        let rank = rendezvous.rank();
        let mut old = Group::join(&device, rendezvous, &options)?;
        if rank == 1 {
            fault_injection::killer(&old)();
            device = executor.device(rank)?;
        } else {
            ensure!(failure(&mut old, Group::barrier)?.ends_with("needs rank 1, which has died"));
            let error = old.recover(0).err().context("it recovered")?.to_string();
            ensure!(error == "the group: it was set up without `GroupOptions::masking`");
        }
        let rendezvous = executor
            .place(all_rendezvous.lock().unwrap()[rank].take().context("it is taken once")?);
        let new = &mut Group::join(&device, rendezvous, &options)?;
        ensure!(old.layout(&device.empty(0, 1, DType::I32)?, 1).is_err());
        (0..3).try_for_each(|step| work.check(new, step))
    };
    executor.run_threads(3, play).map(drop)
}

on_both_executors!(
    the_survivors_of_a_killed_or_stopped_process_carry_on,
    a_rank_that_is_stopped_in_a_recovery_forms_no_group_of_its_own
);
on_every_topology!(
    graphs_outlive_every_loss,
    a_replay_along_a_plan_from_before_the_loss_fails,
    the_call_after_the_error_recovers_by_itself,
    a_late_rank_is_masked_and_may_be_taken_back,
    the_survivors_and_a_replacement_form_a_new_group,
);
