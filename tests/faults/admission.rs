//! New processes that take the places of masked ranks.

use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, ensure};
use ferry::interop::GroupExt;
use ferry::{Device, Group, GroupOptions, Link, Rendezvous};
use ferry_test_support::{Executor, Job, on_both_executors, options};
use googletest::prelude::{contains_substring, expect_that, gtest};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::harm::{ALLOWANCE, TIMEOUT};
use crate::replacement::{Loss, Story, collect, post};

/// How long members keep trying to admit a newcomer, so that one that has failed hangs no test.
const GIVE_UP_AFTER: Duration = Duration::from_secs(120);

const fn story(nodes: &'static [usize], lost: &'static [usize], loss: Loss) -> Story {
    Story { nodes, lost, loss, link: Link::Tcp }
}

fn refusal<T>(outcome: ferry::Result<T>) -> String {
    outcome.map_or_else(|error| error.to_string(), |_| "it has passed".to_owned())
}

fn job(executor: Executor, processes: usize) -> Job {
    Job::new(executor, processes, 1).bootstrap_at("127.0.0.1")
}

fn lost_ranks_are_replaced_and_graphs_stay_valid(executor: Executor) -> Result<()> {
    let stories = [
        story(&[0, 0, 0], &[0], Loss::Killed),
        story(&[0, 0, 1, 1], &[1, 2, 3], Loss::Absent),
        story(&[0, 0, 1], &[1], Loss::Removed),
        story(&[0, 0, 1, 1, 2], &[0, 1], Loss::Killed),
        story(&[0, 1, 0, 1], &[1, 2], Loss::Killed),
        story(&[0, 0, 1], &[0], Loss::Absent),
        story(&[0, 0], &[1], Loss::Absent),
        story(&[0, 1, 1, 2], &[0, 3], Loss::Removed),
    ];
    let (count, at_once) = if executor.is_gpu() { (3, 1) } else { (stories.len(), 4) };
    let job = |story: &Story| job(executor, story.processes());
    Job::each(&stories[..count], at_once, job, |story, job| {
        story.check(&job.run(|device, process| story.play(&device, process.rank()))?)
    })
}

/// The first newcomer gets a signal at some moment of its admission. A second one then takes its place.
#[gtest]
fn a_newcomer_that_fails_half_way_costs_the_members_a_short_pause() -> Result<()> {
    const STORY: Story = story(&[0, 0, 1, 1], &[0], Loss::Absent);
    let delays = [0, 2, 4, 7, 12, 21].map(Duration::from_millis);
    let cases = [Signal::KILL, Signal::STOP].map(|signal| delays.map(|delay| (signal, delay)));
    let member = |device: &Device, rank, signal, delay| {
        let group = &mut STORY.form(device, rank)?;
        let mut newcomer = None;
        if rank == 1 {
            post("first", &group.invite(0)?)?;
            newcomer = Pid::from_raw(collect("process")?.parse()?);
            thread::sleep(Duration::from_millis(500));
        }
        group.barrier()?;
        let striker = thread::spawn(move || {
            thread::sleep(delay);
            newcomer.map(|process| kill_process(process, signal))
        });
        let start = Instant::now();
        let admitted = group.admit(1)?;
        eprintln!("{signal:?} after {delay:?}: {admitted:?} in {:?}", start.elapsed());
        ensure!(start.elapsed() < TIMEOUT + ALLOWANCE, "it took {:?}", start.elapsed());
        striker.join().unwrap();
        newcomer.map(|process| kill_process(process, Signal::KILL));
        if !admitted.is_empty() {
            ensure!(group.barrier().is_err(), "the newcomer has answered");
            group.recover(0)?;
        }
        ensure!(group.masked() == [0], "{:?} are masked", group.masked());
        if rank == 3 {
            post("second", &group.invite(0)?)?;
        }
        STORY.serve(group, 0)
    };
    let job = |_: &_| job(Executor::CPU, 5);
    Job::each(cases.as_flattened(), 4, job, |&(signal, delay), job| {
        let processes = job.run(|device, process| match process.rank() {
            0 => {
                let rendezvous = STORY.invited(&collect("first")?)?;
                post("process", &std::process::id().to_string())?;
                let _group = Group::join(&device, rendezvous, &STORY.options())?;
                thread::sleep(Duration::from_secs(60));
                Ok(())
            }
            4 => {
                let rendezvous = STORY.invited(&collect("second")?)?;
                let group = &mut Group::join(&device, rendezvous, &STORY.options())?;
                STORY.serve(group, group.first_step())
            }
            rank => member(&device, rank, signal, delay),
        })?;
        eprint!("{}", processes[1].errors);
        processes[1..].iter().try_for_each(|process| process.check())
    })
}

/// Ranks 1 and 2 apply together, and rank 2 has stopped by then. Rank 3's old process has kept the
/// others waiting, and is still alive when a new one is unmasked in its place.
#[gtest]
fn one_stopped_newcomer_and_one_living_predecessor_hold_up_no_other() -> Result<()> {
    const STORY: Story = story(&[0, 0, 0, 0], &[1, 2], Loss::Absent);
    let join = |device: &Device, name| {
        let rendezvous = STORY.invited(&collect(name)?)?;
        post(&format!("{name} process"), &std::process::id().to_string())?;
        anyhow::Ok(Group::join(device, rendezvous, &STORY.options())?)
    };
    let process =
        |name| Pid::from_raw(collect(&format!("{name} process"))?.parse()?).context("it is 0");
    let first = |group: &mut Group| {
        for (rank, name) in [(1, "one"), (2, "two"), (3, "three")] {
            post(name, &group.invite(rank)?)?;
        }
        let (_, stopped, _) = (process("one")?, process("two")?, process("three")?);
        thread::sleep(Duration::from_secs(1));
        group.barrier().and_then(|()| group.remove(&[3]))?;
        kill_process(stopped, Signal::STOP)?;
        let start = Instant::now();
        while group.masked().contains(&1) && start.elapsed() < 4 * TIMEOUT {
            group.set_masked(&[1, 2], false)?;
        }
        kill_process(stopped, Signal::KILL)?;
        ensure!(group.masked() == [2, 3] && start.elapsed() < 4 * TIMEOUT);
        anyhow::Ok(())
    };
    let processes = job(Executor::CPU, 5).run(|device, process| {
        let mut group = match process.rank() {
            1 => join(&device, "one")?,
            2 => join(&device, "two")?,
            4 => join(&device, "three")?,
            rank => STORY.form(&device, rank)?,
        };
        match process.rank() {
            0 => first(&mut group)?,
            3 => {
                thread::sleep(Duration::from_secs(4));
                group.barrier().and_then(|()| group.remove(&[3]))?;
                ensure!(group.masked().contains(&3));
                return collect("done").map(drop);
            }
            _ => {}
        }
        let start = Instant::now();
        while group.masked() != [2] {
            ensure!(start.elapsed() < GIVE_UP_AFTER, "{:?} are still masked", group.masked());
            group.set_masked(&[3], false)?;
        }
        let found = group.straggler()?;
        ensure!(found.is_none_or(|it| it.delay < Duration::from_secs(1)), "{found:?}");
        (group.rank() == 0).then(|| post("done", "")).transpose().map(drop)
    })?;
    [0, 1, 3, 4].into_iter().try_for_each(|index| processes[index].check())
}

#[gtest]
fn a_newcomer_that_does_not_fit_is_told_why_and_the_group_goes_on() -> Result<()> {
    const STORY: Story = story(&[0, 0, 1], &[1], Loss::Absent);
    job(Executor::CPU, 3).check(|device, process| {
        if process.rank() != 1 {
            let group = &mut STORY.form(&device, process.rank())?;
            if group.rank() == 2 {
                post("invitation", &group.invite(1)?)?;
            }
            return STORY.serve(group, 0);
        }
        let (text, options) = (collect("invitation")?, STORY.options());
        let refused = |rendezvous, options: GroupOptions, cause: &str| {
            let error = Group::join(&device, rendezvous, &options).err().context("it joined")?;
            ensure!(error.to_string().contains(cause), "{error}");
            Ok(())
        };
        let invited = || STORY.invited(&text);
        refused(STORY.invited(&format!("{text}21"))?, options.clone(), "different secrets")?;
        refused(invited()?, options.clone().sms(3), "SM budget: it has 3, and the group has 4")?;
        refused(
            invited()?,
            options.clone().staging_bytes(1 << 20),
            "it has 1048576, and the group has 65536",
        )?;
        refused(invited()?.on_node("1"), options.clone(), "FERRY_NODE_ID with rank 0 of its node")?;
        let short = options.clone().timeout(Duration::from_millis(300));
        refused(STORY.invited(&text.replacen(",1,", ",0,", 1))?, short, "rank 0 must be masked")?;
        let group = &mut Group::join(&device, invited()?, &options)?;
        STORY.serve(group, group.first_step())
    })
}

/// Eight nodes of eight.
static NODES: [usize; 64] = {
    let (mut nodes, mut rank) = ([0; 64], 0);
    while rank < 64 {
        (nodes[rank], rank) = (rank / 8, rank + 1);
    }
    nodes
};

/// The ranks of a process are threads, so that two cores can hold them all.
#[gtest]
fn a_group_of_64_admits_a_whole_node() -> Result<()> {
    let story = story(&NODES, &[56, 57, 58, 59, 60, 61, 62, 63], Loss::Absent);
    let options = options().link(Link::Tcp).masking(true).staging_bytes(64 << 10);
    let processes = Job::of_nodes(Executor::CPU, &[8; 8], 8).run(|device, rendezvous| {
        let rank = rendezvous.rank();
        let rendezvous = match story.lost.contains(&rank) {
            true => story.invited(&collect(&format!("invitation {rank}"))?)?,
            false => story.lost.iter().fold(rendezvous, |it, &absent| it.without(absent, 56)),
        };
        let group = &mut Group::join(&device, rendezvous, &options)?;
        if let Some(absent) = story.lost.get(rank) {
            post(&format!("invitation {absent}"), &group.invite(*absent)?)?;
        }
        let joined = Instant::now();
        while !group.masked().is_empty() {
            ensure!(joined.elapsed() < GIVE_UP_AFTER, "{:?} are still masked", group.masked());
            thread::sleep(Duration::from_millis(500));
            let start = Instant::now();
            let admitted = group.admit(1)?;
            eprintln!("rank {rank} admitted {admitted:?} in {:?}", start.elapsed());
        }
        group.barrier()?;
        Ok(group.synchronize()?)
    })?;
    eprint!("{}", processes[0].errors);
    processes.iter().try_for_each(|process| process.check())
}

/// The newcomer stops as the link is about to connect, which is the last step of its admission.
#[gtest]
fn a_group_of_64_goes_on_without_a_newcomer_that_stops() -> Result<()> {
    let options = options().link(Link::Tcp).masking(true).staging_bytes(64 << 10);
    let job = Job::of_nodes(Executor::CPU, &[8, 8, 8, 8, 8, 8, 8, 7, 1], 8);
    let processes = job.run(|device, rendezvous| {
        let rank = rendezvous.rank();
        if rank == 63 {
            let stop = || kill_process(getpid(), Signal::STOP).map(|()| io::sink()).unwrap();
            let log = tracing_subscriber::fmt().with_env_filter("ferry_bootstrap::bootstrap=debug");
            log.with_writer(stop).init();
            let rendezvous = Rendezvous::invited(&collect("invitation")?)?.on_node("7");
            post("process", &std::process::id().to_string())?;
            return Ok(Group::join(&device, rendezvous, &options).map(drop)?);
        }
        let group = &mut Group::join(&device, rendezvous.without(63, 62), &options)?;
        let mut newcomer = None;
        if rank == 0 {
            post("invitation", &group.invite(63)?)?;
            newcomer = Pid::from_raw(collect("process")?.parse()?);
            thread::sleep(Duration::from_secs(1));
        }
        group.barrier().and_then(|()| group.synchronize())?;
        let start = Instant::now();
        let admitted = group.admit(1);
        eprintln!("rank {rank} paused for {:?}", start.elapsed());
        let stat = newcomer.map(|it| fs::read_to_string(format!("/proc/{it}/stat"))).transpose();
        newcomer.map(|process| kill_process(process, Signal::KILL));
        ensure!(stat?.is_none_or(|stat| stat.contains(") T ")), "the newcomer has not stopped");
        ensure!(admitted?.is_empty() && group.masked() == [63], "{:?} are masked", group.masked());
        Ok(group.barrier().and_then(|()| group.synchronize())?)
    })?;
    eprint!("{}", processes[0].errors);
    processes[..8].iter().try_for_each(|process| process.check())
}

#[gtest]
fn what_needs_masking_or_sockets_says_so() -> Result<()> {
    let join = |rendezvous, options| Group::join(&Device::cpu(), rendezvous, &options);
    let alone = || Rendezvous::threads(1).remove(0);
    let mut group = join(alone(), options())?;
    expect_that!(refusal(group.invite(0)), contains_substring("without `GroupOptions::masking`"));
    expect_that!(refusal(group.admit(0)), contains_substring("without `GroupOptions::masking`"));
    let name = format!("absent {}", std::process::id());
    let first = || Rendezvous::processes(&name, "secret", 0, 2).without(1, 0);
    expect_that!(refusal(join(first(), options())), contains_substring("they need masking"));
    let mut group = join(first(), options().masking(true))?;
    expect_that!(refusal(group.invite(0)), contains_substring("this rank itself"));
    expect_that!(refusal(group.invite(2)), contains_substring("is 2, but must be from 0 to 1"));
    expect_that!(refusal(group.remove(&[2])), contains_substring("is 2, but must be from 0 to 1"));
    Executor::CPU.run(2, &options().masking(true), |group| {
        let error = refusal(group.invite(1 - group.rank()));
        ensure!(error.contains("formed by `Rendezvous::threads`"), "{error}");
        let error = refusal(group.remove(&[group.rank()]));
        ensure!(error.contains("the ranks to remove"), "{error}");
        Ok(())
    })?;
    Ok(())
}

on_both_executors!(lost_ranks_are_replaced_and_graphs_stay_valid);
