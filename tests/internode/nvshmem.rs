//! The NVSHMEM link, with the host library from `NVSHMEM_HOME` or the loader's path. Each rank is a
//! process. On one host NVSHMEM maps its peers' memory, so no NIC takes part.

use std::ffi::{c_int, c_uint, c_void};
use std::os::unix::process::parent_id;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

use anyhow::{Context, Result, ensure};
use ferry::{Device, Group, GroupOptions, Link, Rendezvous};
use ferry_scenarios::tour::Tour;
use ferry_scenarios::{layer, step};
use ferry_test_support::{Executor, Job, Pattern, Slab, failure, options};
use googletest::prelude::{contains_substring, each, expect_eq, expect_that, gtest};

use crate::{faults, topologies};

const LIBRARY: &str = "libnvshmem_host.so.3";
const ADVICE: &str = "; FERRY_LINK=verbs needs no NVSHMEM";

fn host_library() -> Result<libloading::Library, libloading::Error> {
    let folder = env::var_os("NVSHMEM_HOME").map(|home| Path::new(&home).join("lib"));
    // SAFETY: the library's initialisers are its own.
    unsafe { libloading::Library::new(folder.unwrap_or_default().join(LIBRARY)) }
}

/// Runs `body`, or fails at once if there is no host library.
fn with_nvshmem(body: fn() -> Result<()>) -> Result<()> {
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

fn job(sizes: &[usize]) -> Job {
    Job::of_nodes(Executor::CUDA, sizes, 1)
        .variable("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", |_| "lo".to_owned())
}

/// One rank's process, which may join several groups in turn.
struct Rank {
    device: Device,
    rank: usize,
    ranks: usize,
}

impl Rank {
    fn new(device: Device, rendezvous: Rendezvous) -> Self {
        Self { device, rank: rendezvous.rank(), ranks: rendezvous.ranks() }
    }

    fn join_over(&self, link: Link, options: &GroupOptions) -> ferry::Result<Group> {
        let name = format!("nvshmem-{}-{}", parent_id(), self.ranks);
        let rendezvous = Rendezvous::processes(&name, "secret", self.rank, self.ranks);
        Group::join(&self.device, rendezvous, &options.clone().link(link))
    }

    fn join(&self, options: &GroupOptions) -> ferry::Result<Group> {
        self.join_over(Link::Nvshmem, options)
    }

    fn tour(&self, link: Link) -> Result<()> {
        let tour = Tour::new(self.ranks);
        let mut group = self.join_over(link, &tour.options())?;
        ensure!(link == Link::Auto || group.link() == Some(link));
        tour.check_rank(&mut group)
    }

    /// Joining must fail with `cause`, long before the timeout of a minute.
    fn is_refused(&self, options: &GroupOptions, cause: &str) -> Result<()> {
        let start = Instant::now();
        let error = self.join(options).err().context("it joined")?.to_string();
        ensure!(error.contains(cause) && error.ends_with(ADVICE), "{error}");
        ensure!(start.elapsed() < Duration::from_secs(30), "it took {:?}", start.elapsed());
        Ok(())
    }
}

fn check(job: Job, work: impl Fn(Rank) -> Result<()> + Sync) -> Result<()> {
    job.check(|device, rendezvous| work(Rank::new(device, rendezvous)))
}

/// Options whose timeout is a minute, whatever `FERRY_TIMEOUT` says.
fn long_timeout() -> GroupOptions {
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

/// A job whose symmetric heap has a fixed size. By default NVSHMEM's heap grows as needed.
fn with_a_heap_of(size: &str) -> Job {
    job(&[1, 1])
        .variable("NVSHMEM_DISABLE_CUDA_VMM", |_| "1".to_owned())
        .variable("NVSHMEM_SYMMETRIC_SIZE", |_| size.to_owned())
}

/// The heap is too small for all of the groups at once.
fn groups_share_nvshmem_and_reuse_its_heap() -> Result<()> {
    check(with_a_heap_of("1G"), |this| {
        let (tour, environment) = (Tour::new(2), env::vars_os().collect::<Vec<_>>());
        let mut first = this.join(&tour.options())?;
        for _ in 0..12 {
            let mut second = this.join(&options().staging_bytes(256 << 20))?;
            first.barrier().and_then(|()| second.barrier())?;
            second.synchronize()?;
        }
        this.tour(Link::Nvshmem)?;
        ensure!(env::vars_os().eq(environment), "the environment has changed");
        tour.check_rank(&mut first)
    })
}

/// Starts NVSHMEM as a host program would, with the PEs in reverse, and allocates `bytes` in it.
fn start_nvshmem(this: &Rank, bytes: usize) -> Result<libloading::Library> {
    const WITH_UNIQUE_ID: c_uint = 1 << 3;
    let (library, pe) = (host_library()?, this.ranks - 1 - this.rank);
    let file = env::temp_dir().join(format!("ferry-nvshmem-{}", parent_id()));
    let barrier = || this.join_over(Link::Tcp, &options()).map(drop);
    // Version 1 of `nvshmemx_uniqueid_t` and `nvshmemx_init_attr_t`, with their version fields set.
    let (mut id, mut attributes) = ([0_u64; 16], [0_u64; 18]);
    (id[0], attributes[0], attributes[2], attributes[3]) = (65664, 65680, 65664, 65560);
    // SAFETY: the types are those of the headers of the CUDA driver and of NVSHMEM.
    unsafe {
        type Call<A, B = ()> = unsafe extern "C" fn(A, *mut B) -> c_int;
        let (cuda, mut context) = (libloading::Library::new("libcuda.so.1")?, std::ptr::null_mut());
        let ordinal = (this.rank % Device::cuda_count()?) as c_int;
        cuda.get::<unsafe extern "C" fn(*mut *mut c_void, c_int) -> c_int>(
            "cuDevicePrimaryCtxRetain",
        )?(&mut context, ordinal);
        cuda.get::<unsafe extern "C" fn(*mut c_void) -> c_int>("cuCtxSetCurrent")?(context);
        if pe == 0 {
            library.get::<unsafe extern "C" fn(*mut u64) -> c_int>("nvshmemx_get_uniqueid")?(
                id.as_mut_ptr(),
            );
            fs::write(&file, bytemuck::bytes_of(&id))?;
        }
        barrier()?;
        id = bytemuck::pod_read_unaligned(&fs::read(&file)?);
        barrier()?;
        let _ = fs::remove_file(file);
        let set = library
            .get::<unsafe extern "C" fn(c_int, c_int, *const u64, *mut u64) -> c_int>(
                "nvshmemx_set_attr_uniqueid_args",
            )?;
        set(pe as c_int, this.ranks as c_int, id.as_ptr(), attributes.as_mut_ptr());
        ensure!(
            library.get::<Call<c_uint, u64>>("nvshmemx_hostlib_init_attr")?(
                WITH_UNIQUE_ID,
                attributes.as_mut_ptr()
            ) == 0
        );
        ensure!(
            !library.get::<unsafe extern "C" fn(usize) -> *mut c_void>("nvshmem_malloc")?(bytes)
                .is_null()
        );
    }
    Ok(library)
}

fn the_host_programs_nvshmem_is_shared_and_outlasts_its_finalising() -> Result<()> {
    check(job(&[2, 1]), |this| {
        let (library, tour) = (start_nvshmem(&this, 1 << 20)?, Tour::new(3));
        let mut group = this.join(&tour.options())?;
        // SAFETY: this process has initialised it once.
        unsafe { library.get::<unsafe extern "C" fn()>("nvshmemx_hostlib_finalize")?() };
        tour.check_rank(&mut group)
    })
}

/// The host program has allocated different sizes on the two PEs, so the heap is no longer
/// symmetric and every put lands in the wrong place.
fn a_trial_that_fails_is_reported_on_every_rank() -> Result<()> {
    check(job(&[1, 1]), |this| {
        let _library = start_nvshmem(&this, (1 + this.rank) << 20)?;
        let short_timeout = options().timeout(Duration::from_secs(6));
        this.is_refused(&short_timeout, "a trial transfer over NVSHMEM from rank ")?;
        this.is_refused(
            &short_timeout,
            "NVSHMEM cannot start again in a process in which it has failed",
        )
    })
}

/// NVSHMEM is set up to fail as it does for a user who lacks the driver settings and the devices
/// that IBGDA needs.
fn where_ibgda_is_not_allowed_the_proxy_still_works() -> Result<()> {
    let variables = [
        ("NVSHMEM_IB_ENABLE_IBGDA", "1"),
        ("NVSHMEM_HCA_PREFIX", "none"),
        ("NVSHMEM_REMOTE_TRANSPORT", "none"),
        ("NVSHMEM_DISABLE_P2P", "1"),
    ];
    let set = |job: Job, (name, value): (&str, &str)| job.variable(name, |_| value.to_owned());
    check(variables.into_iter().fold(job(&[1, 1]), set), |this| {
        this.is_refused(&long_timeout(), "`ferry doctor` says what IBGDA lacks")?;
        this.tour(Link::Auto)
    })
}

/// Rank 1's NVSHMEM sleeps before it meets its peers.
fn with_a_late_rank() -> Job {
    job(&[1, 1]).variable("NVSHMEM_DEBUG_ATTACH_DELAY", |rank| (600 * rank).to_string())
}

fn a_start_that_hangs_has_a_deadline() -> Result<()> {
    check(with_a_late_rank(), |this| {
        this.is_refused(
            &options().timeout(Duration::from_secs(4)),
            "NVSHMEM did not start within 4s",
        )
    })
}

fn a_death_during_the_start_is_named() -> Result<()> {
    let processes = with_a_late_rank().run(|device, rendezvous| {
        let this = Rank::new(device, rendezvous);
        this.join_over(Link::Tcp, &options())?;
        if this.rank == 1 {
            thread::spawn(|| {
                thread::sleep(Duration::from_secs(3));
                process::abort()
            });
        }
        let error = this.join(&long_timeout()).err().context("it joined")?.to_string();
        ensure!(error.contains("needs rank 1") && error.ends_with("has died"), "{error}");
        Ok(())
    })?;
    processes[0].check()
}

fn a_heap_that_is_too_small_is_reported_on_every_rank() -> Result<()> {
    check(with_a_heap_of("1M"), |this| {
        this.is_refused(&long_timeout().staging_bytes(1 << 30), "NVSHMEM could not allocate 1073")
    })
}

/// Rank 0's NVSHMEM exits when it cannot map the host's heap, which is larger than any address space.
fn every_rank_is_told_before_nvshmem_ends_a_process() -> Result<()> {
    let job = with_a_heap_of("1000T").variable("NVSHMEM_HEAP_KIND", |_| "SYSMEM".to_owned());
    let processes = job.run(|device, rendezvous| {
        let this = Rank::new(device, rendezvous);
        this.is_refused(&long_timeout(), "rank 0 failed: NVSHMEM is ending its process")?;
        eprintln!("was told");
        if this.rank == 0 {
            thread::sleep(Duration::from_secs(20));
        }
        Ok(())
    })?;
    let _ = fs::remove_file("/dev/shm/sysmem_symm_heap");
    expect_that!(processes[0].errors, contains_substring("was told"));
    expect_eq!(processes[0].status.code(), Some(255));
    processes[1].check()
}

on_nvshmem! {
    two_processes => || over_tcp_and_nvshmem(&[1, 1]),
    four_processes => || over_tcp_and_nvshmem(&[2, 2]),
    eight_processes => || over_tcp_and_nvshmem(&[4, 4]),
    large_batches_and_a_hot_rank,
    combines_may_follow_each_other,
    refusals_keep_their_place_among_the_puts,
    a_process_that_has_died_is_named_and_closing_does_not_wait_for_it,
    groups_share_nvshmem_and_reuse_its_heap,
    the_host_programs_nvshmem_is_shared_and_outlasts_its_finalising,
    a_trial_that_fails_is_reported_on_every_rank,
    where_ibgda_is_not_allowed_the_proxy_still_works,
    a_start_that_hangs_has_a_deadline,
    a_death_during_the_start_is_named,
    a_heap_that_is_too_small_is_reported_on_every_rank,
    every_rank_is_told_before_nvshmem_ends_a_process,
}

/// Each rank's error, where the ranks are threads in two nodes.
fn errors_of_threads(options: GroupOptions) -> Result<Vec<String>> {
    let options = options.link(Link::Nvshmem);
    Executor::CPU.across(2, Link::Nvshmem).run_threads(2, |device, rendezvous| {
        Ok(Group::join(&device, rendezvous, &options).err().context("it joined")?.to_string())
    })
}

#[gtest]
fn ranks_that_are_threads_are_refused() -> Result<()> {
    let cause = "NVSHMEM needs a process for each rank, and it shares one with rank 0";
    expect_eq!(
        errors_of_threads(options())?,
        vec![format!("the link of rank 1 failed: {cause}{ADVICE}"); 2]
    );
    Ok(())
}

#[gtest]
fn masking_is_refused() -> Result<()> {
    expect_that!(
        errors_of_threads(options().masking(true))?,
        each(contains_substring("masking: it does not work over NVSHMEM"))
    );
    Ok(())
}

/// This happens when a newer torch has loaded its own NVSHMEM. The other links must still work.
#[gtest]
fn another_version_is_refused_with_those_that_would_do() -> Result<()> {
    check(Job::of_nodes(Executor::CPU, &[1, 1], 1), |this| {
        // SAFETY: the double has no initialisers.
        let _double = unsafe { libloading::Library::new(env::var("FERRY_TEST_OTHER_NVSHMEM")?)? };
        let cause = format!(
            "it runs on the CPU, and NVSHMEM needs a GPU; the {LIBRARY} that this process has loaded is \
             NVSHMEM 3.4.999, and this Ferry has kernels only for 3.4.5, 3.5.19, 3.7.2, 3.8.0"
        );
        this.is_refused(&long_timeout(), &cause)?;
        this.tour(Link::Tcp)
    })
}
