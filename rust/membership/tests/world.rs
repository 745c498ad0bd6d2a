//! Plays a schedule on virtual time.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use ferry_membership::Ranks;

use crate::faults::{Fault, Kind, Schedule, TIMEOUT};
use crate::network::{Network, TICK};
use crate::rank::{Doing, Packet, Rank};

/// How long after the last change and a timeout every recovery must have ended.
pub const ALLOWANCE: u64 = 2000;
/// How long the ranks then run on, to show that they work.
const EPILOGUE: u64 = 600;

pub struct World<'a> {
    schedule: &'a Schedule,
    random: Rng,
    network: Network<'a, Packet>,
    ranks: Vec<Rank>,
    start: Instant,
    messages: usize,
}

/// How a schedule has ended.
pub struct Outcome {
    /// For each rank that goes on, the members of its group.
    members: Vec<Option<Ranks>>,
    /// For each rank, those that its errors have named.
    pub named: Vec<Ranks>,
    /// Every membership that some rank has put into effect.
    pub committed: Vec<Ranks>,
    /// How many messages the memberships have sent.
    pub messages: usize,
}

impl Outcome {
    /// The groups that go on. It is an error if the ranks of one have different masks.
    pub fn groups(&self) -> Result<Vec<Ranks>> {
        let mut groups: Vec<Ranks> = self.members.iter().flatten().cloned().collect();
        groups.sort();
        groups.dedup();
        let is_whole =
            |group: &Ranks| group.iter().all(|&rank| self.members[rank].as_ref() == Some(group));
        ensure!(groups.iter().all(is_whole), "the masks differ: {:?}", self.members);
        Ok(groups)
    }
}

impl<'a> World<'a> {
    pub fn new(schedule: &'a Schedule) -> Self {
        let (mut random, start) = (Rng::with_seed(!schedule.seed), Instant::now());
        let healthy = schedule.healthy_majority();
        let is_faulty = |rank| !healthy.is_empty() && !healthy.contains(&rank);
        let ranks =
            (0..schedule.hosts.len()).map(|rank| Rank::new(rank, schedule, is_faulty(rank), start));
        let network = Network::new(schedule, &mut random);
        Self { schedule, random, network, ranks: ranks.collect(), start, messages: 0 }
    }

    fn tick(&mut self, now: u64) {
        for (source, target, packet) in self.network.arrivals(now) {
            self.ranks[target].inbox.push_back((source, packet));
        }
        for rank in self.schedule.deaths(now) {
            for peer in (0..self.ranks.len()).filter(|&peer| peer != rank) {
                self.network.send(now, rank, peer, Packet::End);
            }
        }
        let instant = self.start + Duration::from_millis(now);
        for index in 0..self.ranks.len() {
            let (is_halted, is_busy) = self.schedule.condition(index, now);
            if is_halted {
                continue;
            }
            let rank = &mut self.ranks[index];
            // The thread and the caller may each act on any part of what has arrived.
            loop {
                rank.serve(self.random.usize(1..=2 * rank.inbox.len() + 1), instant);
                rank.work(now, is_busy, &mut self.random);
                if rank.inbox.is_empty() {
                    break;
                }
            }
            for (target, packet) in rank.outbox.drain(..) {
                self.messages += usize::from(matches!(packet, Packet::Membership(_)));
                self.network.send(now, index, target, packet);
            }
        }
    }

    /// It is an error if a rank that is neither halted nor out is not at work in time.
    pub fn play(mut self) -> Result<Outcome> {
        // A call names one late rank, and another has a whole timeout to join the recovery. If
        // that one had joined before it became busy, it holds up the next call too.
        let is_late = |fault: &&Fault| matches!(fault.kind, Kind::Busy(_));
        let timeouts = (3 * self.schedule.faults.iter().filter(is_late).count() as u64).max(1);
        let deadline = self.schedule.last_change() + timeouts * TIMEOUT + ALLOWANCE;
        let end = deadline + EPILOGUE;
        (0..=end / TICK).for_each(|tick| self.tick(tick * TICK));
        let mut members = Vec::new();
        for (index, rank) in self.ranks.iter().enumerate() {
            let goes_on =
                self.schedule.condition(index, end) == (false, false) && rank.doing != Doing::Out;
            let is_at_work = rank.recovered <= deadline && rank.called > deadline;
            ensure!(
                !goes_on || is_at_work,
                "rank {index} is {:?} in {:?}, and recovered at {}",
                rank.doing,
                rank.agreed,
                rank.recovered
            );
            members.push(goes_on.then(|| rank.members().collect()));
        }
        let mut committed: Vec<Ranks> =
            self.ranks.iter().flat_map(|rank| rank.committed.clone()).collect();
        committed.sort();
        committed.dedup();
        let named = self.ranks.into_iter().map(|rank| rank.named).collect();
        Ok(Outcome { members, named, committed, messages: self.messages })
    }
}
