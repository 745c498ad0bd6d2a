//! One rank's process is killed, stopped or delayed at some point, and every other rank must name
//! it in time.

use std::cell::OnceCell;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ferry::{DType, Device, Error, Group, Link, Rendezvous};
use ferry_scenarios::step::{Step, WAYS};
use ferry_test_support::{Executor, Job, Slab, host, on_both_executors};

use crate::harm::{ALLOWANCE, Harm, TIMEOUT, print_warnings, stamp, time_of};
use crate::work::{Gate, Work, blamed};

/// When the fault strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Point {
    /// This many microseconds into `Group::join`.
    InSetUp(u64),
    BeforeDispatch,
    BetweenHalves,
    BeforeCombine,
    /// In a loop of one kind of `Work::check` (the first number), after the second number of
    /// microseconds.
    InSteps(u64, u64),
    /// While the rank closes a group that the others still use.
    InClose,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    nodes: &'static [usize],
    victim: usize,
    harm: Harm,
    point: Point,
}

impl Case {
    /// Makes calls until the first error. The caller keeps the group and the thread that inflicts
    /// the fault, so that it can time the error before they end.
    fn play(
        &self,
        device: &Device,
        rendezvous: Rendezvous,
        (joined, striker): (&mut Option<Group>, &OnceCell<JoinHandle<()>>),
    ) -> Result<()> {
        let (rank, work) = (rendezvous.rank(), Work::new(rendezvous.ranks()));
        let at = |point| (rank == self.victim && self.point == point).then(|| self.harm.strike());
        let after = |micros| {
            let strike = || self.harm.strike_after(Duration::from_micros(micros));
            (rank == self.victim).then(|| _ = striker.get_or_init(strike))
        };
        Job::gather(rank, rendezvous.ranks())?;
        if let Point::InSetUp(micros) = self.point {
            if self.harm == Harm::Delay {
                at(self.point)
            } else {
                after(micros)
            };
        }
        let options = work.options().timeout(TIMEOUT).link(Link::Tcp);
        let group = joined.insert(Group::join(device, rendezvous, &options)?);
        work.check(group, 0)?;

        let mut slab = Slab::new(false);
        let mut step = Step::prepared(work.step, WAYS[1], group, &mut slab)?;
        at(Point::BeforeDispatch);
        let sent = group.send_dispatch(step.dispatch.request())?;
        at(Point::BetweenHalves);
        let plan = sent.receive()?;
        group.synchronize()?;
        at(Point::BeforeCombine);
        group.low_latency_combine(step.combine.request(&plan))?;
        group.synchronize()?;
        if rank == self.victim && self.point == Point::InClose {
            after(0);
            return Ok(());
        }
        let Point::InSteps(kind, micros) = self.point else {
            return (0..).try_for_each(|step| work.check(group, step));
        };
        after(micros);
        (0..).try_for_each(|step| work.check(group, 3 * step + kind))
    }

    fn check_error(&self, error: &Error) -> Result<()> {
        let (peer, named_host, operation, call) = blamed(error).context("it blames nobody")?;
        ensure!(peer == self.victim, "it blames rank {peer}");
        // Nobody knows the host of a rank that has never come.
        let is_unknown = operation == "set-up" && named_host == "an unknown host";
        ensure!(named_host == host() || is_unknown, "it names the host {named_host}");
        let expected = match self.point {
            Point::BeforeDispatch => Some(("low-latency dispatch", 1)),
            Point::BeforeCombine => Some(("low-latency combine", 2)),
            _ => None,
        };
        // Across nodes, a rank may still be in the previous call, waiting for the victim's last puts.
        let is_earlier = self.harm != Harm::Delay && self.nodes.len() > 1;
        ensure!(
            is_earlier || expected.is_none_or(|it| it == (operation, call)),
            "it is not in {expected:?}"
        );
        let cause = match self.harm {
            _ if operation == "set-up" || self.point == Point::InClose => "",
            Harm::Kill => "which has died",
            Harm::Stop => "it does not answer, so it is stopped or cut off",
            Harm::Delay => "it is alive, but has not got that far",
        };
        ensure!(error.to_string().ends_with(cause), "it does not end with {cause:?}");
        Ok(())
    }

    fn check(&self, job: Job) -> Result<()> {
        let processes = job.run(|device, rendezvous| {
            let rank = rendezvous.rank();
            let (mut group, striker) = (None, OnceCell::new());
            let outcome = self.play(&device, rendezvous, (&mut group, &striker));
            stamp("failed");
            drop(group);
            if rank == self.victim {
                // It may have closed its group before it is struck.
                striker.into_inner().into_iter().for_each(|striker| striker.join().unwrap());
                return Ok(());
            }
            let error: Error = outcome.err().context("nothing failed")?.downcast()?;
            eprintln!("{error}");
            self.check_error(&error)?;
            let fresh = &mut Group::join(
                &device,
                Rendezvous::threads(1).remove(0),
                &Work::new(1).options(),
            )?;
            Work::new(1).check(fresh, 0)
        })?;
        let harmed = time_of("harmed", &processes[self.victim])?;
        for (rank, process) in processes.iter().enumerate().filter(|(rank, _)| *rank != self.victim)
        {
            process.check()?;
            // A rank that is killed before it has connected to any other looks like a slow one.
            let is_silent = self.harm != Harm::Kill || process.errors.contains("did not join");
            let limit = if is_silent { TIMEOUT + ALLOWANCE } else { ALLOWANCE };
            let took = time_of("failed", process)?.saturating_sub(harmed);
            if took > limit {
                bail!("rank {rank} took {took:?}: {}", process.errors);
            }
        }
        Ok(())
    }
}

fn every_survivor_names_the_rank_at_fault(executor: Executor) -> Result<()> {
    let timed = [
        Point::InSetUp(2500),
        Point::InSteps(0, 9000),
        Point::InSteps(1, 4000),
        Point::InSteps(2, 6000),
        Point::InClose,
    ];
    let exact =
        [Point::InSetUp(0), Point::BeforeDispatch, Point::BetweenHalves, Point::BeforeCombine];
    let mut cases = Vec::new();
    for nodes in [&[3][..], &[2, 2], &[1, 3]] {
        for harm in [Harm::Kill, Harm::Stop, Harm::Delay] {
            let timed = timed.iter().filter(|_| harm != Harm::Delay);
            for &point in exact.iter().chain(timed) {
                let victim = cases.len() % nodes.iter().sum::<usize>();
                cases.push(Case { nodes, victim, harm, point });
            }
        }
    }
    if executor.is_gpu() {
        // Processes share a GPU by time slices, and a waiting kernel spins through its whole slice.
        // That makes each case slow, so only a sample runs.
        cases = [3, 6, 11, 25, 28, 35].map(|index| cases[index]).to_vec();
    }
    let job = |case: &Case| Job::of_nodes(executor, case.nodes, 1);
    Job::each(&cases, if executor.is_gpu() { 1 } else { 12 }, job, Case::check)
}

/// Rank 0 waits for rank 3 through rank 1, and rank 2 directly.
fn a_slow_rank_is_named_in_a_warning_and_waited_for(executor: Executor) -> Result<()> {
    let (work, timeout) = (Work::new(4), 2 * TIMEOUT);
    let processes = Job::of_nodes(executor, &[2, 2], 1).run(|device, rendezvous| {
        print_warnings();
        Job::gather(rendezvous.rank(), 4)?;
        let group = &mut Group::join(
            &device,
            rendezvous,
            &work.options().timeout(timeout).link(Link::Tcp),
        )?;
        (group.rank() == 3).then(|| thread::sleep(timeout * 3 / 4));
        group.barrier()?;
        work.check(group, 0)
    })?;
    let warning =
        format!("of 6s for rank 3 on {} in barrier (call 1): it is alive, but has not", host());
    for (rank, process) in processes.iter().enumerate() {
        process.check()?;
        ensure!(
            process.errors.contains(&warning) == (rank != 3),
            "rank {rank}: {}",
            process.errors
        );
    }
    Ok(())
}

/// The slow rank is rank 0, so a rank that examined its peers one by one would wait a minute for
/// it.
fn a_slow_rank_does_not_hide_a_dead_one(executor: Executor) -> Result<()> {
    // Each case has the nodes' sizes, and whether the rank dies while waiting in the call or before it.
    let cases = [(&[4][..], true), (&[2, 2], false), (&[4], false), (&[2, 2], true)];
    let job = |case: &(&[usize], bool)| Job::of_nodes(executor, case.0, 1);
    let (count, at_once) = if executor.is_gpu() { (2, 1) } else { (4, 4) };
    Job::each(&cases[..count], at_once, job, |&(_, is_waiting), job| {
        let processes = job.run(|device, rendezvous| {
            let group =
                &mut Group::join(&device, rendezvous, &Work::new(4).options().link(Link::Tcp))?;
            group.barrier().and_then(|()| group.synchronize())?;
            thread::sleep(Duration::from_millis(200));
            match group.rank() {
                0 => {
                    thread::sleep(TIMEOUT);
                    return Ok(());
                }
                3 if is_waiting => drop(Harm::Kill.strike_after(Duration::from_millis(200))),
                3 => Harm::Kill.strike(),
                _ => {}
            }
            let error =
                group.barrier().and_then(|()| group.synchronize()).err().context("it passed")?;
            stamp("failed");
            ensure!(blamed(&error) == Some((3, &host(), "barrier", 2)), "{error}");
            Ok(())
        })?;
        processes[..3].iter().try_for_each(|process| process.check())?;
        let last = time_of("failed", &processes[1])?.max(time_of("failed", &processes[2])?);
        ensure!(
            last < time_of("harmed", &processes[3])? + ALLOWANCE,
            "they waited for the slow one"
        );
        Ok(())
    })
}

/// A replay returns no error of its own, so only the group's status can report that it failed.
fn a_failed_replay_shows_in_the_status_and_the_next_call(executor: Executor) -> Result<()> {
    let processes = Job::new(executor, 2, 1).run(|device, rendezvous| {
        let group = &mut Group::join(&device, rendezvous, &Work::new(2).options())?;
        let (graph, ()) = device.capture(|| group.barrier())?;
        graph.replay().and_then(|()| group.synchronize())?;
        (group.rank() == 1).then(|| Harm::Kill.strike());
        graph.replay().and_then(|()| device.synchronize())?;
        let error = group.check().err().context("the status is good")?;
        ensure!(blamed(&error) == Some((1, &host(), "barrier", 2)), "{error}");
        ensure!(group.layout(&device.empty(0, 1, DType::I32)?, 2).err() == Some(error));
        Ok(())
    })?;
    processes[0].check()
}

/// The ranks are threads, so every TCP socket of the process belongs to the link.
fn a_link_that_breaks_in_the_first_call_is_named(executor: Executor) -> Result<()> {
    Job::new(executor, 1, 1).check(|_, _| {
        let (work, joined) = (Work::new(2), Gate::new(2));
        let errors = executor.across(2, Link::Tcp).run(2, &work.options(), |group| {
            joined.pass()?.then(crate::leftovers::shut_down_tcp_sockets);
            joined.pass()?;
            let error =
                group.barrier().and_then(|()| group.synchronize()).err().context("it passed")?;
            joined.pass()?;
            Ok(error.to_string())
        })?;
        let named =
            |peer| format!("in barrier (call 1), it lost touch with rank {peer} on {}", host());
        ensure!(
            errors.iter().all(|error| error.contains(&named(0)) || error.contains(&named(1))),
            "{errors:?}"
        );
        Ok(())
    })
}

on_both_executors!(
    every_survivor_names_the_rank_at_fault,
    a_slow_rank_is_named_in_a_warning_and_waited_for,
    a_slow_rank_does_not_hide_a_dead_one,
    a_failed_replay_shows_in_the_status_and_the_next_call,
    a_link_that_breaks_in_the_first_call_is_named,
);
