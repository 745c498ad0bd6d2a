//! The first set-up of a group over TCP, as `ferry_bootstrap` takes it once all ranks have reached
//! the root: collective steps through the root, and between two of them the connecting of the link.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use ferry_core::{Blame, Cause};
use ferry_membership::{Config, Membership, Message, Ranks};

use crate::faults::{NEVER, Schedule, TIMEOUT};
use crate::network::{Carried, Network, TICK};
use crate::world::ALLOWANCE;

const ROOT: usize = 0;
const STEPS: u32 = 4;
/// The link connects after this step, and the next one is the barrier that ends the connecting.
const ADDRESSES: u32 = 1;
/// The most that a rank works between two steps.
const WORK: u64 = 150;
/// These two are `GRACE` and `WATCH_INTERVAL` of `rust/bootstrap/src/step.rs`.
const GRACE: u64 = 1000;
const WATCH_INTERVAL: u64 = 200;

/// The parts of the protocol that a test may take out, to show that the schedules notice.
#[derive(Clone, Copy)]
pub struct Protocol {
    /// Whether a rank that gives up says why on the link's sockets before it closes them.
    pub says_farewell: bool,
    pub checks_blame: bool,
    /// Whether a farewell has the accusation as it was made, and not as its sender has corrected it.
    pub passes_accusation_on: bool,
}

pub const WHOLE: Protocol =
    Protocol { says_farewell: true, checks_blame: true, passes_accusation_on: true };

#[derive(Clone)]
enum Packet {
    Membership(Message),
    /// A rank's value for a step, or the root's answer.
    Value,
    /// The root is still waiting for other ranks.
    Ack,
    /// The handshake on the link.
    Hello,
    /// A connection has ended, with a farewell or without.
    Left {
        blame: Option<Blame>,
        is_link: bool,
    },
}

impl Carried for Packet {
    const END: Self = Self::Left { blame: None, is_link: false };

    fn link(&self) -> Option<u64> {
        matches!(self, Self::Hello | Self::Left { is_link: true, .. }).then_some(0)
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Doing {
    Working { until: u64 },
    Gathering { since: u64, deadline: u64 },
    Connecting { deadline: u64 },
    Formed,
    Failed(Blame),
}

struct Rank {
    rank: usize,
    ranks: usize,
    /// A rank on a faulty host accuses peers at random while it is cut off.
    is_faulty: bool,
    protocol: Protocol,
    membership: Membership,
    doing: Doing,
    step: u32,
    /// By peer: how many values have come, and whether its handshake has.
    values: Vec<u32>,
    hellos: Ranks,
    /// Whether the root has sent this step's `Ack`, or whether another rank has one that it has not read.
    has_ack: bool,
    /// The first departure on the connections to the root, and on the link's.
    left: [Option<Blame>; 2],
    inbox: Vec<(usize, Packet)>,
    outbox: Vec<(usize, Packet)>,
}

impl Rank {
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.ranks).filter(move |&peer| peer != rank)
    }

    fn star(&self) -> Vec<usize> {
        if self.rank == ROOT { self.others().collect() } else { vec![ROOT] }
    }

    fn tell(&mut self, peers: impl IntoIterator<Item = usize>, packet: Packet) {
        self.outbox.extend(peers.into_iter().map(|peer| (peer, packet.clone())));
    }

    /// Closes the rank's sockets. Those of the link are open only until it has connected.
    fn hang_up(&mut self, blame: Option<Blame>) {
        if self.step == ADDRESSES + 1 {
            let blame = blame.clone().filter(|_| self.protocol.says_farewell);
            self.tell(self.others(), Packet::Left { blame, is_link: true });
        }
        self.tell(self.star(), Packet::Left { blame, is_link: false });
    }

    /// What the thread of `Star` does.
    fn serve(&mut self, now: Instant) {
        for (peer, packet) in self.inbox.drain(..) {
            match packet {
                Packet::Membership(message) => self.membership.handle_message(peer, message),
                Packet::Value => self.values[peer] += 1,
                Packet::Ack => self.has_ack = true,
                Packet::Hello => _ = self.hellos.insert(peer),
                Packet::Left { blame, is_link } => {
                    if !is_link {
                        self.membership.handle_departure(peer, blame.is_some());
                    }
                    let blame = blame.unwrap_or(Blame { rank: peer, cause: Cause::Died });
                    self.left[usize::from(is_link)].get_or_insert(blame);
                }
            }
        }
        self.membership.handle_wait();
        let outbox = &mut self.outbox;
        self.membership.poll(now, |peer, it| outbox.push((peer, Packet::Membership(it.clone()))));
    }

    fn gather(&mut self, now: u64) {
        if self.rank == ROOT {
            self.has_ack = false;
        } else {
            self.tell([ROOT], Packet::Value);
        }
        self.doing = Doing::Gathering { since: now, deadline: now + TIMEOUT + GRACE };
    }

    fn work(&mut self, now: u64, is_busy: bool, random: &mut Rng) {
        let (missing, deadline, left) = match self.doing {
            Doing::Working { until } if now >= until && !is_busy => return self.gather(now),
            Doing::Gathering { since, mut deadline } => {
                let missing = self.star().into_iter().find(|&peer| self.values[peer] <= self.step);
                if self.rank == ROOT && missing.is_some() && now - since >= WATCH_INTERVAL {
                    if !std::mem::replace(&mut self.has_ack, true) {
                        self.tell(self.others(), Packet::Ack);
                    }
                } else if self.rank != ROOT && std::mem::take(&mut self.has_ack) {
                    deadline = now + TIMEOUT + GRACE * 3 / 2;
                    self.doing = Doing::Gathering { since, deadline };
                }
                if self.rank != ROOT && self.membership.is_cut(ROOT) {
                    deadline = since + TIMEOUT + GRACE;
                }
                (missing, deadline, self.left[0].clone())
            }
            Doing::Connecting { deadline } => {
                let missing = self.others().find(|peer| !self.hellos.contains(peer));
                (missing, deadline, self.left[1].clone().or(self.left[0].clone()))
            }
            _ => return,
        };
        let Some(missing) = missing else { return self.advance(now, random) };
        let is_cut_off = self.is_faulty && self.membership.is_any_member_silent();
        let rank = if is_cut_off { random.usize(..self.ranks) } else { missing };
        let (waiter, timeout) = (self.rank, Duration::from_millis(TIMEOUT));
        let cause = Cause::Absent { waiter, call: None, timeout, cause: String::new() };
        let Some(blame) = left.or((now >= deadline).then_some(Blame { rank, cause })) else {
            return;
        };
        let checked = match self.protocol.checks_blame {
            true => self.membership.check_set_up_blame(blame.clone()),
            false => blame.clone(),
        };
        self.hang_up(Some(if self.protocol.passes_accusation_on {
            blame
        } else {
            checked.clone()
        }));
        self.doing = Doing::Failed(checked);
    }

    fn advance(&mut self, now: u64, random: &mut Rng) {
        if let Doing::Connecting { .. } = self.doing {
            return self.gather(now);
        }
        if self.rank == ROOT {
            self.tell(self.others(), Packet::Value);
        }
        self.step += 1;
        self.doing = match self.step {
            STEPS => Doing::Formed,
            step if step == ADDRESSES + 1 => {
                self.tell(self.others(), Packet::Hello);
                Doing::Connecting { deadline: now + TIMEOUT }
            }
            _ => Doing::Working { until: now + random.u64(..WORK) },
        };
    }

    fn has_ended(&self) -> bool {
        matches!(self.doing, Doing::Formed | Doing::Failed(_))
    }
}

/// Plays the faults of `schedule`, and checks every guarantee that applies to a set-up. Returns
/// whether the set-up has failed on some rank.
pub fn check(schedule: &Schedule, protocol: Protocol) -> Result<bool> {
    // The set-up's connections outlast its timeout: they have no `TCP_USER_TIMEOUT`, and TCP sends
    // no keepalive while a ping is unacknowledged.
    let schedule = &Schedule { give_up: 100 * TIMEOUT, ..schedule.clone() };
    let (random, start) = (&mut Rng::with_seed(!schedule.seed), Instant::now());
    let (hosts, healthy) = (&schedule.hosts, schedule.healthy_majority());
    let mut network = Network::new(schedule, random);
    // The first fault may strike at any step.
    let begin = random.u64(..400);
    let new_rank = |rank| {
        let peers = if rank == ROOT { (1..hosts.len()).collect() } else { vec![ROOT] };
        let timeout = Duration::from_millis(TIMEOUT);
        let config = Config { rank, hosts: hosts.clone(), peers, timeout, needs_majority: false };
        Rank {
            rank,
            ranks: hosts.len(),
            is_faulty: !healthy.is_empty() && !healthy.contains(&rank),
            protocol,
            membership: Membership::new(config, start),
            doing: Doing::Working { until: begin.saturating_sub(200) },
            step: u32::from(begin % 2 == 0),
            values: vec![u32::from(begin % 2 == 0); hosts.len()],
            hellos: Ranks::new(),
            has_ack: false,
            left: [None, None],
            inbox: Vec::new(),
            outbox: Vec::new(),
        }
    };
    let mut ranks: Vec<Rank> = (0..hosts.len()).map(new_rank).collect();

    // A fault that passes can hold up one step, and one that lasts then fail the next.
    let is_mixed = schedule.faults.len() > 1 && schedule.faults.iter().any(|it| it.end == NEVER);
    let steps = u64::from(STEPS) * (WORK + 3 * TICK);
    let end = schedule.last_change() + (1 + u64::from(is_mixed)) * TIMEOUT + ALLOWANCE + steps;
    for now in (0..=end).step_by(TICK as usize) {
        for (source, target, packet) in network.arrivals(now) {
            ranks[target].inbox.push((source, packet));
        }
        for rank in schedule.deaths(now) {
            if !ranks[rank].has_ended() {
                ranks[rank].hang_up(None);
                ranks[rank].doing = Doing::Failed(Blame { rank, cause: Cause::Died });
            }
        }
        for rank in &mut ranks {
            let (is_halted, is_busy) = schedule.condition(rank.rank, now);
            if !is_halted && !rank.has_ended() {
                rank.serve(start + Duration::from_millis(now));
                rank.work(now, is_busy, random);
            }
            for (target, packet) in rank.outbox.drain(..) {
                network.send(now, rank.rank, target, packet);
            }
        }
        if ranks.iter().all(Rank::has_ended) {
            break;
        }
    }

    for Rank { rank, doing, .. } in &ranks {
        match doing {
            Doing::Formed => {}
            Doing::Failed(blame) => {
                let is_wrong = healthy.contains(rank) && healthy.contains(&blame.rank);
                ensure!(
                    !is_wrong,
                    "in the set-up, rank {rank} has named a healthy rank: {blame:?}"
                );
            }
            _ => ensure!(
                schedule.condition(*rank, end) != (false, false),
                "in the set-up, rank {rank} is still {doing:?}"
            ),
        }
    }
    Ok(ranks.iter().any(|rank| rank.doing != Doing::Formed))
}
