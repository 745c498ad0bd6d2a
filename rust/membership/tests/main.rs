//! The guarantees of `docs/architecture.md`, checked on virtual time under seeded faults.
//!
//! `FERRY_TEST_SCHEDULES` sets how many small schedules run, and `FERRY_TEST_SEED` replays one.

mod by_hand;
mod faults;
mod network;
mod newcomers;
mod rank;
mod set_up;
mod world;

use std::{env, thread};

use anyhow::{Context, Result, ensure};
use ferry_membership::Ranks;
use googletest::prelude::{all, contains_substring, err, expect_eq, expect_that, gt, gtest, lt};

use crate::faults::{Fault, Kind, Schedule, TIMEOUT};
use crate::set_up::{Protocol, WHOLE};
use crate::world::{Outcome, World};

fn variable(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().expect("a number"))
}

/// Plays a schedule, and checks every guarantee that applies to it.
fn check(schedule: &Schedule) -> Result<Outcome> {
    let outcome = World::new(schedule).play()?;
    let groups = outcome.groups()?;
    let healthy = schedule.healthy_majority();
    for &rank in &healthy {
        let named = &outcome.named[rank];
        ensure!(named.is_disjoint(&healthy), "rank {rank} has named {named:?}");
        let group = groups.iter().find(|group| group.contains(&rank));
        ensure!(group.is_some_and(|it| it.is_superset(&healthy)), "the groups are {groups:?}");
    }
    if schedule.needs_majority {
        let is_nested = |one: &Ranks, other: &Ranks| one.is_subset(other) || other.is_subset(one);
        let all = &outcome.committed;
        ensure!(all.iter().all(|one| all.iter().all(|other| is_nested(one, other))), "{all:?}");
    }
    if let Some(ends) = schedule.single_path() {
        let lost = |group: &Ranks| -> Ranks {
            let ranks = schedule.hosts.iter().enumerate();
            ranks.filter(|(rank, _)| !group.contains(rank)).map(|(_, &host)| host).collect()
        };
        let is_right = |group| ends.iter().any(|&end| lost(group).is_subset(&[end].into()));
        ensure!(groups.iter().any(is_right), "the groups are {groups:?}");
    }
    Ok(outcome)
}

/// Checks a running group, and returns whether a rank was masked.
fn check_running(schedule: &Schedule) -> Result<bool> {
    Ok(check(schedule)?.committed.iter().any(|group| group.len() < schedule.hosts.len()))
}

/// Returns for how many of the schedules `check` has returned true.
fn check_seeds(
    count: u64,
    ranks: (usize, usize),
    check: impl Fn(&Schedule) -> Result<bool> + Sync,
) -> Result<usize> {
    let seeds = variable("FERRY_TEST_SEED").map_or(0..count, |seed| seed..seed + 1);
    let threads = thread::available_parallelism()?.get();
    let play = |seed| {
        let schedule = Schedule::new(seed, ranks);
        check(&schedule).map(usize::from).with_context(|| format!("{schedule:?}"))
    };
    let share = |first| seeds.clone().skip(first).step_by(threads).map(play).collect::<Vec<_>>();
    let outcomes: Vec<Result<usize>> = thread::scope(|scope| {
        let all: Vec<_> = (0..threads).map(|first| scope.spawn(move || share(first))).collect();
        all.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let errors: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    let first: Vec<_> = errors.iter().take(10).map(|error| format!("{error:#}")).collect();
    ensure!(errors.is_empty(), "{} failed:\n{}", errors.len(), first.join("\n"));
    outcomes.into_iter().sum()
}

#[gtest]
fn small_groups_keep_the_guarantees() -> Result<()> {
    let count = variable("FERRY_TEST_SCHEDULES").unwrap_or(10_000);
    expect_that!(check_seeds(count, (2, 16), check_running)?, gt(count as usize / 2));
    Ok(())
}

/// In these, a healthy rank would lose to a faulty one whose report is from before its fault, or be
/// named because of a stall that is long past.
#[gtest]
fn old_reports_do_no_harm() -> Result<()> {
    [52_122, 102_574, 133_594, 171_378, 186_556]
        .into_iter()
        .try_for_each(|seed| check(&Schedule::new(seed, (2, 16))).map(drop))
}

/// In these, the reported stalls do not show which of two hosts is at fault, or an even split heals
/// after its sides have given up on each other.
#[gtest]
fn ties_harm_no_healthy_rank() -> Result<()> {
    [252_686, 503_842, 637_880, 776_460, 806_086, 872_621, 880_054, 899_338]
        .into_iter()
        .try_for_each(|seed| check(&Schedule::new(seed, (2, 16))).map(drop))
}

#[gtest]
fn large_groups_keep_the_guarantees() -> Result<()> {
    let masked =
        check_seeds(60, (17, 64), check_running)? + check_seeds(4, (256, 256), check_running)?;
    expect_that!(masked, gt(32));
    Ok(())
}

#[gtest]
fn a_set_up_ends_in_time_and_names_no_healthy_rank() -> Result<()> {
    let count = variable("FERRY_TEST_SCHEDULES").unwrap_or(10_000);
    let check = |schedule: &Schedule| set_up::check(schedule, WHOLE);
    let failed = check_seeds(count, (2, 16), check)? + check_seeds(20, (17, 256), check)?;
    expect_that!(failed, all![gt(count as usize / 4), lt(count as usize)]);
    Ok(())
}

/// In the first, the root's acknowledgement arrives long after the root has given up. In the
/// second, a short outage of the root makes it report healthy ranks as stalled, beside a host that
/// is cut off.
#[gtest]
fn a_set_up_is_not_misled_by_a_root_that_was_cut_off() -> Result<()> {
    [473_919, 536_980]
        .into_iter()
        .try_for_each(|seed| set_up::check(&Schedule::new(seed, (2, 16)), WHOLE).map(drop))
}

#[gtest]
fn the_schedules_notice_each_part_of_the_set_up_that_is_missing() {
    for (protocol, cause) in [
        (Protocol { says_farewell: false, ..WHOLE }, "cause: Died"),
        (Protocol { checks_blame: false, ..WHOLE }, "cause: Absent"),
        (Protocol { passes_accusation_on: false, ..WHOLE }, "cause: Unreachable"),
    ] {
        let outcome = check_seeds(3000, (2, 16), |schedule| set_up::check(schedule, protocol));
        expect_that!(
            outcome.map_err(|error| error.to_string()),
            err(all![contains_substring("has named a healthy rank"), contains_substring(cause)])
        );
    }
}

/// The groups that go on after one fault, which lasts for `length` milliseconds.
fn groups_after(
    hosts: &[usize],
    kind: Kind,
    length: u64,
    needs_majority: bool,
) -> Result<Vec<Ranks>> {
    let faults = vec![Fault { kind, start: 500, end: length.saturating_add(500) }];
    let schedule =
        Schedule { seed: length, hosts: hosts.to_vec(), needs_majority, faults, give_up: 30_000 };
    check(&schedule).with_context(|| format!("{schedule:?}"))?.groups()
}

#[gtest]
fn a_flap_of_any_length_costs_at_most_its_own_host_and_a_short_one_costs_nothing() -> Result<()> {
    for length in (50..3 * TIMEOUT).step_by(50) {
        for (sends, receives) in [(false, false), (true, false), (false, true)] {
            let kind = Kind::Outage { host: 0, sends, receives };
            let groups = groups_after(&[0, 0, 1, 1, 2, 2], kind, length, true)?;
            expect_eq!(groups.len(), 1);
            if length < TIMEOUT / 3 {
                expect_eq!(groups[0].len(), 6);
            }
        }
    }
    Ok(())
}

#[gtest]
fn both_sides_of_a_split_go_on_unless_a_majority_is_needed() -> Result<()> {
    let split = |needs_majority| {
        groups_after(&[0, 0, 0, 1, 2], Kind::Split([0].into()), u64::MAX, needs_majority)
    };
    expect_eq!(split(false)?, [Ranks::from([0, 1, 2]), Ranks::from([3, 4])]);
    expect_eq!(split(true)?, [Ranks::from([3, 4])]);
    Ok(())
}

#[gtest]
fn the_last_rank_of_a_single_host_needs_no_majority() -> Result<()> {
    let groups = groups_after(&[0; 4], Kind::Death([0, 1, 2].into()), u64::MAX, true)?;
    expect_eq!(groups, [Ranks::from([3])]);
    Ok(())
}

#[gtest]
fn a_healthy_group_sends_nothing() -> Result<()> {
    let mut schedule = Schedule::new(0, (8, 8));
    schedule.faults.clear();
    expect_eq!(check(&schedule)?.messages, 0);
    Ok(())
}
