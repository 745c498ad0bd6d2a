//! Groups on separate hosts, which are network namespaces, while their network fails.

mod cluster;
mod domains;
#[allow(dead_code)]
#[path = "../faults/replacement.rs"]
mod replacement;
#[allow(dead_code)]
#[path = "../faults/work.rs"]
mod work;

use std::sync::Once;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use ferry::{Device, Error, Group, GroupOptions, Link, Rendezvous};
use ferry_scenarios::tour::Tour;
use ferry_test_support::Job;
use googletest::prelude::gtest;
use tracing_subscriber::util::SubscriberInitExt;

use crate::cluster::{Cluster, Family, job, on_switch};
use crate::replacement::{Loss, Story};
use crate::work::{Work, blamed};

const TIMEOUT: Duration = Duration::from_secs(3);
const SIZES: [usize; 3] = [2, 1, 2];
const HOST_OF: [usize; 5] = [0, 0, 1, 2, 2];

/// Waits until all processes have started, which a short timeout must not count.
fn await_all(device: &Device, rendezvous: &Rendezvous, family: Family) -> Result<()> {
    let (rank, ranks) = (rendezvous.rank(), rendezvous.ranks());
    let first = Rendezvous::hosts(&family.rendezvous(29499), "secret", rank, ranks);
    Group::join(device, first, &ferry_test_support::options().link(Link::Tcp))?;
    Ok(())
}

fn join(
    device: &Device,
    rendezvous: Rendezvous,
    family: Family,
    options: GroupOptions,
) -> Result<Group> {
    await_all(device, &rendezvous, family)?;
    Ok(Group::join(device, rendezvous, &options.link(Link::Tcp))?)
}

#[gtest]
fn every_call_works_over_either_family_with_loss_and_delay() -> Result<()> {
    Job::each(
        &[Family::V4, Family::V6],
        2,
        |_| job(&SIZES),
        |&family, job| {
            let (_cluster, job) = Cluster::start(job, &SIZES, family)?;
            job.check(|device, rendezvous| {
                let tour = Tour::new(5);
                let group = &mut join(&device, rendezvous, family, tour.options())?;
                ensure!(group.nodes() == HOST_OF, "its nodes are {:?}", group.nodes());
                // A slow port with a short queue delays packets, and drops those of a burst.
                if group.rank() == 0 {
                    on_switch("tc qdisc add dev port2 root tbf rate 40mbit burst 4k limit 12k")?;
                }
                tour.check_rank(group)?;
                group.barrier().and_then(|()| group.synchronize())?;
                let counters = on_switch("tc -s qdisc show dev port2")?;
                ensure!(
                    counters.contains("dropped") && !counters.contains("dropped 0,"),
                    "{counters}"
                );
                Ok(())
            })
        },
    )
}

#[derive(Clone, Copy, Debug)]
enum Trouble {
    /// The host's cable is out.
    Unplugged,
    /// The host receives nothing, but its own packets get through.
    Deaf,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    host: usize,
    trouble: Trouble,
    seconds: f64,
    is_masking: bool,
    needs_majority: bool,
}

impl Case {
    fn strike(self) -> Result<String> {
        let Self { host, seconds, .. } = self;
        let (begin, end) = match self.trouble {
            Trouble::Unplugged => ("ip link set dev $port down", "ip link set dev $port up"),
            Trouble::Deaf => {
                ("tc qdisc add dev $port root pfifo limit 0", "tc qdisc del dev $port root")
            }
        };
        on_switch(&format!("port=port{host}; {begin}; sleep {seconds}; {end}"))
    }

    /// Works until the first error, and then checks who is named and who goes on.
    fn play(self, group: &mut Group) -> Result<()> {
        let (work, rank) = (Work::new(5), group.rank());
        let is_struck = |rank: &usize| HOST_OF[*rank] == self.host;
        let (struck, others): (Vec<usize>, Vec<usize>) = (0..5).partition(is_struck);
        (0..3).try_for_each(|step| work.check(group, step))?;
        let (start, mut step) = (Instant::now(), 0);
        let striker = (rank == struck[0]).then(|| thread::spawn(move || self.strike()));
        let error: Error = loop {
            ensure!(start.elapsed() < 4 * TIMEOUT, "nothing has failed");
            match work.check(group, step) {
                Ok(()) => step += 1,
                Err(error) => break error.downcast()?,
            }
        };
        let names_struck = blamed(&error).is_some_and(|it| is_struck(&it.0));
        ensure!(is_struck(&rank) || names_struck, "{error}");
        let recovered = self.is_masking.then(|| group.recover(step));
        self.go_on(group, recovered, [&struck, &others])?;
        striker.into_iter().try_for_each(|striker| striker.join().unwrap().map(drop))
    }

    fn go_on(
        self,
        group: &mut Group,
        recovered: Option<ferry::Result<u64>>,
        [struck, others]: [&[usize]; 2],
    ) -> Result<()> {
        let (Some(recovered), rank) = (recovered, group.rank()) else { return Ok(()) };
        let is_struck = struck.contains(&rank);
        // A host that is back before the others have agreed may stay, and one that is back before it
        // has gone on by itself learns that it is masked.
        let is_brief = self.seconds < 2.0 * TIMEOUT.as_secs_f64();
        if is_struck && recovered == Err(Error::Masked { rank }) {
            ensure!(self.needs_majority || is_brief, "its side has stopped");
            return Ok(());
        }
        recovered.context("it has not recovered")?;
        let masked = group.masked();
        let is_right = match is_struck {
            true => {
                masked == others && !self.needs_majority
                    || is_brief && masked.iter().all(|it| struck.contains(it))
            }
            false => masked == struck || is_brief && masked.iter().all(|it| struck.contains(it)),
        };
        ensure!(is_right, "{masked:?} are masked");
        // These steps outlast the trouble, so the ranks hear what the other side said meanwhile.
        (0..30).try_for_each(|step| {
            thread::sleep(Duration::from_millis(150));
            Work::new(5).check(group, step)
        })
    }
}

#[gtest]
fn the_hosts_that_reach_each_other_name_the_bad_one_and_go_on() -> Result<()> {
    let mut cases = Vec::new();
    for trouble in [Trouble::Unplugged, Trouble::Deaf] {
        for (is_masking, needs_majority) in [(false, false), (true, false), (true, true)] {
            for seconds in [3.3, 4.0, 7.0] {
                let host = (cases.len() + cases.len() / 3) % 3;
                cases.push(Case { host, trouble, seconds, is_masking, needs_majority });
            }
        }
    }
    Job::each(
        &cases,
        6,
        |_| job(&SIZES),
        |&case, job| {
            let family = if case.host == 1 { Family::V6 } else { Family::V4 };
            let (_cluster, job) = Cluster::start(job, &SIZES, family)?;
            job.check(|device, rendezvous| {
                let options = Work::new(5).options().timeout(TIMEOUT).masking(case.is_masking);
                case.play(&mut join(
                    &device,
                    rendezvous,
                    family,
                    options.needs_majority(case.needs_majority),
                )?)
            })
        },
    )
}

/// A host goes deaf as the link is about to connect, and accuses a rank that it no longer hears.
#[gtest]
fn a_host_that_goes_deaf_during_the_set_up_is_named() -> Result<()> {
    Job::each(
        &[0, 1, 2],
        3,
        |_| job(&SIZES),
        |&host, job| {
            let (_cluster, job) = Cluster::start(job, &SIZES, Family::V4)?;
            job.check(|device, rendezvous| {
                let rank = rendezvous.rank();
                await_all(&device, &rendezvous, Family::V4)?;
                // The bootstrap's first line in the log says that it listens for the link.
                let strike = move || {
                    static STRUCK: Once = Once::new();
                    let script = format!("tc qdisc add dev port{host} root pfifo limit 0");
                    STRUCK.call_once(|| drop(on_switch(&script).unwrap()));
                    io::sink()
                };
                let log =
                    tracing_subscriber::fmt().with_env_filter("ferry_bootstrap::bootstrap=debug");
                let is_striker = HOST_OF.iter().position(|&it| it == host) == Some(rank);
                let _guard = is_striker.then(|| log.with_writer(strike).finish().set_default());

                let options = Work::new(5).options().timeout(TIMEOUT).link(Link::Tcp);
                let start = Instant::now();
                let error =
                    Group::join(&device, rendezvous, &options).err().context("it joined")?;
                let names_host = blamed(&error).is_some_and(|it| HOST_OF[it.0] == host);
                ensure!(HOST_OF[rank] == host || names_host, "{error}");
                ensure!(start.elapsed() < 2 * TIMEOUT, "it took {:?}", start.elapsed());
                Ok(())
            })
        },
    )
}

/// The last host has the newcomers. The first case loses rank 0's host, which had the rendezvous.
#[gtest]
fn a_whole_node_is_replaced_on_a_new_host() -> Result<()> {
    const SIZES: [usize; 4] = [2, 1, 2, 2];
    let cases = [(Family::V4, &[0, 1], Loss::Killed), (Family::V6, &[3, 4], Loss::Absent)];
    Job::each(
        &cases,
        2,
        |_| job(&SIZES),
        |&(family, lost, loss), job| {
            let (_cluster, job) = Cluster::start(job, &SIZES, family)?;
            let story = Story { nodes: &HOST_OF, lost, loss, link: Link::Tcp };
            story.check(&job.run(|device, process| story.play(&device, process.rank()))?)
        },
    )
}
