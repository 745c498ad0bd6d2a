//! How the NVSHMEM link starts: beside other groups, beside a host program that uses NVSHMEM too,
//! and where it cannot.

use std::ffi::{c_int, c_uint, c_void};
use std::os::unix::process::parent_id;
use std::time::Duration;
use std::{env, fs, process, thread};

use anyhow::{Context, Result, ensure};
use ferry::{Device, Group, GroupOptions, Link};
use ferry_scenarios::tour::Tour;
use ferry_test_support::{Executor, Job, options};
use googletest::prelude::{contains_substring, each, expect_eq, expect_that, gtest};

use crate::nvshmem::{
    ADVICE, LIBRARY, Rank, check, host_library, job, long_timeout, on_nvshmem, with_nvshmem,
};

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
