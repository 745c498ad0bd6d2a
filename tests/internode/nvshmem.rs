//! The NVSHMEM link, with the host library from `NVSHMEM_HOME` or the loader's path. Each rank is a
//! process. On one host NVSHMEM maps its peers' memory, so no NIC takes part. The tests of
//! how NVSHMEM starts are in `nvshmem_start.rs`.

use std::os::unix::process::parent_id;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, process};

use anyhow::{Context, Result, ensure};
use ferry::{Device, Group, GroupOptions, Link, Rendezvous};
use ferry_scenarios::tour::Tour;
use ferry_scenarios::{layer, step};
use ferry_test_support::{Executor, Job, Pattern, Slab, failure, options};
use googletest::prelude::{expect_eq, gtest};

use crate::{faults, topologies};

pub const LIBRARY: &str = "libnvshmem_host.so.3";
pub const ADVICE: &str = "; FERRY_LINK=verbs needs no NVSHMEM";

pub fn host_library() -> Result<libloading::Library, libloading::Error> {
    let folder = env::var_os("NVSHMEM_HOME").map(|home| Path::new(&home).join("lib"));
    // SAFETY: the library's initialisers are its own.
    unsafe { libloading::Library::new(folder.unwrap_or_default().join(LIBRARY)) }
}

/// Runs `body`, or fails at once if there is no host library.
pub fn with_nvshmem(body: fn() -> Result<()>) -> Result<()> {
    // Only the parent loads it here, because Ferry must find it by itself in each rank.
    if Job::is_parent() {
        let missing =
            || format!("this case needs {LIBRARY}, in NVSHMEM_HOME or on the loader's path");
        std::mem::forget(host_library().with_context(missing)?);
    }
    body()
}

/// Makes each a test `name::nvshmem_cuda`, the name by which the `nvshmem_*_gpu` targets find it.
macro_rules! on_nvshmem {
    ($($name:ident $(=> $body:expr)?),* $(,)?) => {$(on_nvshmem!(@ $name [$($body)?]);)*};
    (@ $name:ident []) => { on_nvshmem!(@ $name [super::$name]); };
    (@ $name:ident [$body:expr]) => {
        mod $name {
            use super::*;

            #[gtest]
            #[ignore = "needs a GPU and NVSHMEM"]
            fn nvshmem_cuda() -> Result<()> {
                Executor::CUDA.with_gpu(|_| with_nvshmem($body))
            }
        }
    };
}
pub(crate) use on_nvshmem;

pub fn job(sizes: &[usize]) -> Job {
    Job::of_nodes(Executor::CUDA, sizes, 1)
        .variable("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", |_| "lo".to_owned())
}

/// One rank's process, which may join several groups in turn.
pub struct Rank {
    device: Device,
    pub rank: usize,
    pub ranks: usize,
}

impl Rank {
    pub fn new(device: Device, rendezvous: Rendezvous) -> Self {
        Self { device, rank: rendezvous.rank(), ranks: rendezvous.ranks() }
    }

    pub fn join_over(&self, link: Link, options: &GroupOptions) -> ferry::Result<Group> {
        let name = format!("nvshmem-{}-{}", parent_id(), self.ranks);
        let rendezvous = Rendezvous::processes(&name, "secret", self.rank, self.ranks);
        Group::join(&self.device, rendezvous, &options.clone().link(link))
    }

    pub fn join(&self, options: &GroupOptions) -> ferry::Result<Group> {
        self.join_over(Link::Nvshmem, options)
    }

    pub fn tour(&self, link: Link) -> Result<()> {
        let tour = Tour::new(self.ranks);
        let mut group = self.join_over(link, &tour.options())?;
        ensure!(link == Link::Auto || group.link() == Some(link));
        tour.check_rank(&mut group)
    }

    /// Joining must fail with `cause`, long before the timeout of a minute.
    pub fn is_refused(&self, options: &GroupOptions, cause: &str) -> Result<()> {
        let start = Instant::now();
        let error = self.join(options).err().context("it joined")?.to_string();
        ensure!(error.contains(cause) && error.ends_with(ADVICE), "{error}");
        ensure!(start.elapsed() < Duration::from_secs(30), "it took {:?}", start.elapsed());
        Ok(())
    }
}

pub fn check(job: Job, work: impl Fn(Rank) -> Result<()> + Sync) -> Result<()> {
    job.check(|device, rendezvous| work(Rank::new(device, rendezvous)))
}

/// Options whose timeout is a minute, whatever `FERRY_TIMEOUT` says.
pub fn long_timeout() -> GroupOptions {
    options().timeout(Duration::from_secs(60))
}

/// TCP and NVSHMEM must both give the reference's bytes for the same inputs, and so each other's.
fn over_tcp_and_nvshmem(sizes: &[usize]) -> Result<()> {
    check(job(sizes), |this| {
        let ranks = this.ranks;
        for link in [Link::Tcp, Link::Nvshmem] {
            this.tour(link).with_context(|| format!("the tour over {link}"))?;
            let (layer, step) = topologies::headline_rows(ranks);
            let mut group = this.join_over(link, &step.options())?;
            layer.check_rank(&mut group).and_then(|()| step.check_rank(&mut group))?;
        }
        Ok(())
    })
}

fn large_batches_and_a_hot_rank() -> Result<()> {
    check(job(&[2; 4]), |this| {
        let layer = topologies::LARGE_BATCHES;
        let mut group = this.join(&layer.options())?;
        layer.check_rank(&mut group)?;
        layer::Scenario { pattern: Pattern::OneRank, ..layer }.check_rank(&mut group)?;
        let step = step::Scenario { ranks: 8, experts: 64, ..topologies::HOT_RANK };
        step.check_rank(&mut this.join(&step.options())?)
    })
}

/// Back-to-back combines reuse an outgoing buffer before the peers' signals show that its last rows
/// have arrived.
fn combines_may_follow_each_other() -> Result<()> {
    check(job(&[1, 1]), |this| {
        let scenario = step::Scenario { ranks: 2, ..step::BASE };
        let (mut group, mut slab) = (this.join(&scenario.options())?, Slab::new(false));
        let mut steps = Vec::new();
        for seed in 0..6 {
            steps.push(step::Step::new(scenario, step::WAYS[0], &group, &mut slab)?);
            steps[seed].describe(&mut slab, seed);
        }
        slab.upload()?;
        let dispatch = |step: &mut step::Step| group.low_latency_dispatch(step.dispatch.request());
        let plans = steps.iter_mut().map(dispatch).collect::<ferry::Result<Vec<_>>>()?;
        for (step, plan) in steps.iter_mut().zip(&plans) {
            group.low_latency_combine(step.combine.request(plan))?;
            step.record(plan)?;
        }
        group.synchronize()?;
        slab.verify()
    })
}

fn refusals_keep_their_place_among_the_puts() -> Result<()> {
    check(job(&[2, 2]), |this| {
        let mut group = this.join(&step::BASE.options())?;
        let error = failure(&mut group, Group::suspend)?;
        ensure!(error.contains("the nvshmem link cannot give its memory back"), "{error}");
        faults::refuse_between_calls(&mut group)?;
        if this.rank == 3 {
            faults::refuse(&mut group)?;
            // Rank 3 stays in the group, so that the others report its refusal and not its exit.
            group.synchronize()?;
        } else {
            let error = failure(&mut group, Group::barrier)?;
            ensure!(error.contains("rank 3 refused its arguments to barrier"), "{error}");
        }
        Ok(this.join_over(Link::Tcp, &options()).map(drop)?)
    })
}

fn a_process_that_has_died_is_named_and_closing_does_not_wait_for_it() -> Result<()> {
    let processes = job(&[1, 1, 1]).run(|device, rendezvous| {
        let this = Rank::new(device, rendezvous);
        let mut group = this.join(&long_timeout())?;
        group.barrier().and_then(|()| group.synchronize())?;
        if this.rank == 2 {
            process::exit(9);
        }
        let error = failure(&mut group, Group::barrier)?;
        ensure!(error.contains("needs rank 2") && error.ends_with("which has died"), "{error}");
        let start = Instant::now();
        drop(group);
        ensure!(start.elapsed() < Duration::from_secs(5), "closing took {:?}", start.elapsed());

        let survivor = Rank { ranks: 2, ..this };
        survivor
            .is_refused(&long_timeout(), "its process is in a job of 3, and the group has 2")?;
        survivor.tour(Link::Tcp)
    })?;
    expect_eq!(processes[2].status.code(), Some(9));
    processes[..2].iter().try_for_each(|process| process.check())
}

on_nvshmem! {
    two_processes => || over_tcp_and_nvshmem(&[1, 1]),
    four_processes => || over_tcp_and_nvshmem(&[2, 2]),
    eight_processes => || over_tcp_and_nvshmem(&[4, 4]),
    large_batches_and_a_hot_rank,
    combines_may_follow_each_other,
    refusals_keep_their_place_among_the_puts,
    a_process_that_has_died_is_named_and_closing_does_not_wait_for_it,
}
