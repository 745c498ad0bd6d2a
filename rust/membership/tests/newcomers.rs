//! Admissions in which the newcomers fail at random moments, on virtual time.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use fastrand::Rng;
use ferry_membership::{Config, Membership, Message, Phase, Ranks, Request};
use googletest::prelude::gtest;

const TICK: Duration = Duration::from_millis(20);
/// The members must have agreed within two seconds, although their timeout is ten minutes.
const TICKS: u32 = 100;

#[derive(Clone, Copy, Debug)]
enum Fault {
    None,
    Dies,
    Stops,
    /// Its path to this rank carries nothing.
    Loses(usize),
}

fn play(seed: u64) -> Result<()> {
    let (random, mut now) = (&mut Rng::with_seed(seed), Instant::now());
    let ranks = random.usize(2..=12);
    let (hosts, needs_majority) =
        (Vec::from_iter((0..ranks).map(|_| random.usize(..4))), random.bool());
    let count = random.usize(1..ranks);
    let newcomers: Ranks = random.choose_multiple(0..ranks, count).into_iter().collect();
    let members: Vec<usize> = (0..ranks).filter(|rank| !newcomers.contains(rank)).collect();
    let config = |rank| {
        let peers = (0..ranks).filter(|&peer| peer != rank).collect();
        Config {
            rank,
            hosts: hosts.clone(),
            peers,
            timeout: Duration::from_secs(600),
            needs_majority,
        }
    };
    let mut all: Vec<_> =
        (0..ranks).map(|rank| Membership::without(config(rank), newcomers.clone(), now)).collect();
    let mut faults = BTreeMap::new();
    for &rank in &newcomers {
        all[rank] = Membership::newcomer(config(rank), all[members[0]].history(), &newcomers, now);
        let fault = [Fault::None, Fault::Dies, Fault::Stops, Fault::Loses(random.usize(..ranks))];
        faults.insert(rank, (fault[random.usize(..4)], random.u32(..3)));
    }
    members.iter().for_each(|&rank| all[rank].handle_newcomers(&newcomers, hosts.clone()));
    let request = Request { unmask: Some(newcomers.clone()), ..Request::default() };
    all.iter_mut().for_each(|rank| rank.join_vote(request.clone()));

    let is_sound = faults.values().all(|fault| matches!(fault.0, Fault::None));
    // `None` is the end of a connection.
    let mut wires = BTreeMap::<(usize, usize), VecDeque<Option<Message>>>::new();
    for tick in 0..TICKS {
        now += TICK;
        let fault =
            |rank| faults.get(&rank).filter(|it| it.1 <= tick).map_or(Fault::None, |it| it.0);
        for (rank, membership) in all.iter_mut().enumerate() {
            let mut send =
                |peer, message| wires.entry((rank, peer)).or_default().push_back(message);
            match fault(rank) {
                Fault::Dies if faults[&rank].1 == tick => {
                    (0..ranks).filter(|&peer| peer != rank).for_each(|peer| send(peer, None))
                }
                Fault::Dies | Fault::Stops => {}
                _ => membership.poll(now, |peer, message| send(peer, Some(message.clone()))),
            }
        }
        for (&(from, to), wire) in &mut wires {
            let loses = |one, other| matches!(fault(one), Fault::Loses(peer) if peer == other);
            if !loses(from, to) && !loses(to, from) && random.u8(..4) > 0 {
                wire.drain(..).for_each(|message| match message {
                    Some(message) => all[to].handle_message(from, message),
                    None => all[to].handle_departure(from, false),
                });
            }
        }
        // A set-up fails if a rank that it needs has gone. A newcomer then exits, and a member
        // drops the newcomers.
        for (rank, membership) in all.iter_mut().enumerate() {
            let own = membership.own();
            let mut needed =
                (0..ranks).filter(|peer| *peer != rank && !own.proposal.masked.contains(peer));
            let has_failed = own.phase == Phase::Agreed
                && needed.any(|peer| !membership.is_with(peer, &own.proposal));
            match faults.get_mut(&rank) {
                None if has_failed => {
                    membership.join_vote(Request { mask: newcomers.clone(), ..Request::default() })
                }
                Some(fault @ (Fault::None | Fault::Loses(_), _)) if has_failed => {
                    *fault = (Fault::Dies, tick + 1)
                }
                _ => {}
            }
        }
    }

    let first = all[members[0]].own();
    for &rank in &members {
        let own = all[rank].own();
        ensure!(
            (own.phase, &own.proposal) == (Phase::Agreed, &first.proposal),
            "{rank}: {own:?}, {faults:?}"
        );
    }
    let masked = &first.proposal.masked;
    ensure!(masked.is_subset(&newcomers), "{masked:?} are masked");
    ensure!(!is_sound || masked.is_empty(), "{masked:?} are masked without a fault");
    Ok(())
}

#[gtest]
fn the_members_agree_within_two_seconds_and_lose_none_of_their_own() -> Result<()> {
    (0..2000).try_for_each(|seed| play(seed).map_err(|error| anyhow!("seed {seed}: {error}")))
}
