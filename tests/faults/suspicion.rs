//! Faults after which a healthy rank could be taken for the faulty one.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use ferry::{Device, Error, Group, Link, Rendezvous};
use ferry_test_support::{Executor, Job, failure, free_address, options};
use googletest::prelude::gtest;

use crate::harm::{ALLOWANCE, Harm, TIMEOUT};
use crate::masking::keep_working;
use crate::work::{Work, blamed};

#[gtest]
fn a_node_that_stops_is_masked_alone_and_after_one_timeout() -> Result<()> {
    Job::each(
        &[0, 1, 3],
        3,
        |_| Job::of_nodes(Executor::CPU, &[2; 4], 1),
        |&node, job| {
            job.check(|device, rendezvous| {
                let (rank, work) = (rendezvous.rank(), Work::new(8));
                Job::gather(rank, 8)?;
                let options = work.options().link(Link::Tcp).masking(true).timeout(TIMEOUT);
                let group = &mut Group::join(&device, rendezvous, &options)?;
                work.check(group, 0)?;
                group.barrier().and_then(|()| group.synchronize())?;
                if rank / 2 == node {
                    thread::sleep(Duration::from_millis(200));
                    Harm::Stop.strike();
                    let error = work.carry_on(group, u64::MAX, |_| {}).unwrap_err();
                    ensure!(error.downcast_ref() == Some(&Error::Masked { rank }), "{error:#}");
                    return Ok(());
                }
                let start = Instant::now();
                let error = group
                    .barrier()
                    .and_then(|()| group.synchronize())
                    .err()
                    .context("it passed")?;
                ensure!(blamed(&error).is_some_and(|it| it.0 / 2 == node), "{error}");
                group.recover(0)?;
                ensure!(
                    group.masked() == [2 * node, 2 * node + 1],
                    "{:?} are masked",
                    group.masked()
                );
                ensure!(start.elapsed() < TIMEOUT + ALLOWANCE, "it took {:?}", start.elapsed());
                keep_working(&work, group)
            })
        },
    )
}

/// Kills this process `delay` after it has begun to listen for its peers for the `nth` time.
fn die_while_connecting(nth: usize, delay: Duration) {
    static SEEN: AtomicUsize = AtomicUsize::new(0);
    struct Trigger(usize, Duration);
    impl io::Write for Trigger {
        fn write(&mut self, line: &[u8]) -> io::Result<usize> {
            let is_listening = String::from_utf8_lossy(line).contains("listening");
            if is_listening && SEEN.fetch_add(1, Ordering::Relaxed) == self.0 {
                Harm::Kill.strike_after(self.1);
            }
            Ok(line.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let log = tracing_subscriber::fmt().with_env_filter("ferry_bootstrap=debug");
    log.with_writer(move || Trigger(nth, delay)).init();
}

#[gtest]
fn only_the_rank_that_dies_while_links_connect_is_named() -> Result<()> {
    let cases: Vec<usize> = (0..48).collect();
    Job::each(
        &cases,
        3,
        |_| Job::of_nodes(Executor::CPU, &[2; 3], 1),
        |&case, job| {
            let (victim, is_in_recovery) = (case / 2 % 6, case % 2 == 1);
            let arm = |nth| die_while_connecting(nth, Duration::from_micros(60 * case as u64));
            let processes = job.run(|device, rendezvous| {
                let (rank, work) = (rendezvous.rank(), Work::new(6));
                (rank == victim && !is_in_recovery).then(|| arm(case / 24));
                let options = work.options().link(Link::Tcp).masking(is_in_recovery);
                let outcome = Group::join(&device, rendezvous, &options).and_then(|mut group| {
                    if is_in_recovery {
                        (rank == victim).then(|| arm(0));
                        group.recover(0)?;
                    }
                    while group.masked().is_empty() {
                        match group.barrier().and_then(|()| group.synchronize()) {
                            Err(error)
                                if is_in_recovery
                                    && blamed(&error).is_some_and(|it| it.0 == victim) =>
                            {
                                group.recover(0)?;
                            }
                            other => other?,
                        }
                    }
                    Ok(group)
                });
                match outcome {
                    Ok(mut group) => {
                        ensure!(group.masked() == [victim], "{:?} are masked", group.masked());
                        work.check(&mut group, 0)
                    }
                    Err(error) => {
                        ensure!(
                            !is_in_recovery && blamed(&error).is_some_and(|it| it.0 == victim),
                            "{error}"
                        );
                        Ok(())
                    }
                }
            })?;
            let mut rest = processes.iter().enumerate().filter(|(rank, _)| *rank != victim);
            rest.try_for_each(|(_, process)| process.check())
        },
    )
}

#[gtest]
fn a_rank_that_finds_nobody_at_the_rendezvous_is_told_only_that() -> Result<()> {
    let rendezvous = Rendezvous::hosts(&free_address("127.0.0.1")?, "secret", 1, 3);
    let joined =
        Group::join(&Device::cpu(), rendezvous, &options().timeout(Duration::from_millis(200)));
    let error = joined.err().context("it joined")?.to_string();
    let doubt = "has not begun, or has given up already, and then its own error has the cause";
    ensure!(error.contains("Connection refused") && error.ends_with(doubt), "{error}");
    Ok(())
}

#[gtest]
fn the_variable_asks_for_a_majority_unless_the_option_says_otherwise() -> Result<()> {
    let job =
        Job::new(Executor::CPU, 2, 1).variable("FERRY_NEEDS_MAJORITY", |rank| rank.to_string());
    job.check(|device, rendezvous| {
        let (rank, options) = (rendezvous.rank(), Work::new(2).options().masking(true));
        let error = Group::join(&device, rendezvous, &options).err().context("it joined")?;
        let ours = ["it off", "it on"][rank];
        ensure!(matches!(&error, Error::Mismatch { what, ours: told, .. } if what == "needs_majority" && told == ours), "{error}");
        let again = Rendezvous::processes(&format!("{} again", Job::place()?), "secret", rank, 2);
        Ok(Group::join(&device, again, &options.needs_majority(false)).map(drop)?)
    })
}

/// The two ranks that leave say so, which tells their loss from a split.
#[gtest]
fn a_group_that_needs_a_majority_outlasts_ranks_that_close() -> Result<()> {
    let work = Work::new(3);
    let options = work.options().masking(true).needs_majority(true);
    let play = |group: &mut Group| {
        if group.rank() == 2 {
            failure(group, Group::barrier)?;
            group.recover(0)?;
            ensure!(group.masked() == [0, 1]);
            work.check(group, 0)?;
        }
        Ok(())
    };
    Executor::CPU.across(3, Link::Tcp).run(3, &options, play)?;
    let refused =
        Group::join(&Device::cpu(), Rendezvous::threads(1).remove(0), &options.masking(false));
    let error = refused.err().context("it joined")?.to_string();
    ensure!(error == "needs_majority: it needs masking, which is off", "{error}");
    Ok(())
}
