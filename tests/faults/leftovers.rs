//! How processes and groups end, and what they leave behind.

use std::collections::BTreeSet;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{BorrowedFd, RawFd};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, mem, process, thread};

use anyhow::{Context, Result, ensure};
use ferry::{DType, Device, Error, Group, Link};
use ferry_test_support::{Executor, Job, on_both_executors};

use crate::harm::{ALLOWANCE, Harm, stamp, time_of};
use crate::work::Work;

fn entries(folder: impl Into<PathBuf>) -> Result<BTreeSet<PathBuf>> {
    fs::read_dir(folder.into())?.map(|entry| Ok(entry?.path())).collect()
}

fn descriptors() -> Result<Vec<RawFd>> {
    let number = |path: PathBuf| path.file_name()?.to_str()?.parse().ok();
    let open = entries("/proc/self/fd")?.into_iter().filter(|path| path.read_link().is_ok());
    Ok(open.filter_map(number).collect())
}

/// The inode and the address of each socket on which this process listens.
fn listening_sockets() -> Result<BTreeSet<(u64, String)>> {
    let mut sockets = BTreeSet::new();
    for fd in descriptors()? {
        // SAFETY: nothing in the test's process closes a descriptor meanwhile.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        if rustix::net::sockopt::socket_acceptconn(fd) == Ok(true) {
            let address = rustix::net::getsockname(fd)?;
            sockets.insert((rustix::fs::fstat(fd)?.st_ino, format!("{address:?}")));
        }
    }
    Ok(sockets)
}

pub fn shut_down_tcp_sockets() {
    for fd in descriptors().unwrap() {
        // SAFETY: nothing in the test's process closes a descriptor meanwhile.
        let socket =
            TcpStream::from(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().unwrap());
        if socket.peer_addr().is_ok() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

/// Each rank exits as soon as its own last call has ended, or a while later.
fn ranks_exit_in_any_order_with_or_without_closing(executor: Executor) -> Result<()> {
    let cases: Vec<u64> = (0..if executor.is_gpu() { 2 } else { 12 }).collect();
    let job = |case: &u64| Job::of_nodes(executor, [&[4][..], &[2, 2]][*case as usize % 2], 1);
    Job::each(&cases, 2, job, |&case, job| {
        let processes = job.run(|device, rendezvous| {
            let (work, turn) = (Work::new(4), rendezvous.rank() as u64 + case / 2);
            let mut group = Group::join(&device, rendezvous, &work.options().link(Link::Tcp))?;
            work.check(&mut group, case)?;
            thread::sleep(Duration::from_millis(turn % 4 * 30));
            stamp("done");
            if turn.is_multiple_of(3) {
                drop(group)
            } else {
                mem::forget(group)
            }
            stamp("left");
            Ok(())
        })?;
        for process in &processes {
            process.check()?;
            ensure!(
                time_of("left", process)? < time_of("done", process)? + ALLOWANCE / 2,
                "{process:?}"
            );
        }
        Ok(())
    })
}

/// Only named things can outlive a job: files, shared memory with a name, and a listening socket's
/// address. So a running rank must have none, and a killed job must leave none.
fn nothing_stays_behind_a_killed_job(executor: Executor) -> Result<()> {
    let files =
        || Ok::<_, anyhow::Error>([entries("/dev/shm")?, entries(env::temp_dir())?, entries(".")?]);
    let before = files()?;
    let processes = Job::of_nodes(executor, &[2, 1], 1).run(|device, rendezvous| {
        // Creating `device` has started the CUDA driver, which listens on a socket of its own.
        let allowed = if executor.is_gpu() { listening_sockets()? } else { BTreeSet::new() };
        let work = Work::new(3);
        let group = &mut Group::join(&device, rendezvous, &work.options().link(Link::Tcp))?;
        work.check(group, 0)?;
        let listening = listening_sockets()?;
        ensure!(listening.is_subset(&allowed), "{listening:?} listen, but only {allowed:?} may");
        let maps = fs::read_to_string("/proc/self/maps")?;
        ensure!(!maps.contains("/dev/shm/") && !maps.contains("/SYSV"), "{maps}");
        Job::gather(group.rank(), 3)?;
        Harm::Kill.strike();
        Ok(())
    })?;
    processes.iter().try_for_each(|process| time_of("harmed", process).map(drop))?;
    ensure!(files()? == before, "{:?} were {before:?}", files()?);
    Ok(())
}

/// Whether a thread is not yet exiting. `/proc` may still list one that has been joined, with
/// `PF_EXITING` (4) among its flags.
fn is_running(task: &Path) -> bool {
    let stat = fs::read_to_string(task.join("stat")).unwrap_or_default();
    let flags = stat.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(6));
    flags.is_some_and(|flags| flags.parse::<u64>().unwrap() & 4 == 0)
}

/// This process's descriptors, threads, mapped windows and resident MiB, and the negative of the
/// GPU's free MiB.
fn usage(device: &Device, is_gpu: bool) -> Result<[i64; 5]> {
    // A thread runs on for a moment after its scope has ended.
    thread::sleep(Duration::from_millis(100));
    let pages: i64 =
        fs::read_to_string("/proc/self/statm")?.split(' ').nth(1).context("statm")?.parse()?;
    let free = match device.empty(1 << 40, 1, DType::U8) {
        Err(Error::OutOfMemory { free, .. }) if is_gpu => free as i64 >> 20,
        _ => 0,
    };
    let windows = fs::read_to_string("/proc/self/maps")?.matches("ferry-window").count();
    Ok([
        descriptors()?.len() as i64,
        entries("/proc/self/task")?.iter().filter(|task| is_running(task)).count() as i64,
        windows as i64,
        pages >> 8,
        -free,
    ])
}

/// Every fourth group loses a rank and recovers. Each rank has an arena of 32 MiB, so even one
/// leaked window shows.
fn two_hundred_groups_leak_nothing(executor: Executor) -> Result<()> {
    let job = Job::new(executor, 1, 1).variable("MALLOC_ARENA_MAX", |_| "2".to_owned());
    job.check(|device, _| {
        let work = Work::new(3);
        let live = |turn: u64| {
            let executor =
                if turn.is_multiple_of(3) { executor } else { executor.across(2, Link::Tcp) };
            let is_lossy = turn % 4 == 1;
            let play = |group: &mut Group| {
                if is_lossy && group.rank() == 2 {
                    return Ok(());
                }
                ensure!(work.carry_on(group, 1, |_| {})?.len() == usize::from(is_lossy));
                Ok(())
            };
            executor.run(3, &work.options().masking(is_lossy), play).map(drop)
        };
        (0..12).try_for_each(live)?;
        let before = usage(&device, executor.is_gpu())?;
        (0..200).try_for_each(live)?;
        let after = usage(&device, executor.is_gpu())?;
        ensure!(before[1] > 0, "it counts no thread");
        let is_level =
            after[..3] == before[..3] && after[3] < before[3] + 16 && after[4] < before[4] + 16;
        ensure!(is_level, "process {} went from {before:?} to {after:?}", process::id());
        Ok(())
    })
}

on_both_executors!(
    ranks_exit_in_any_order_with_or_without_closing,
    nothing_stays_behind_a_killed_job,
    two_hundred_groups_leak_nothing,
);
