//! A rank as its membership sees it: a caller that makes calls and recovers from their errors, and
//! the control channel's thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ferry_core::{Blame, Cause};
use ferry_membership::{Config, Membership, Message, Phase, Proposal, Ranks, Request, Stalls};

use crate::faults::{Schedule, TIMEOUT};
use crate::network::Carried;

/// After this long, a call reports that it is held up.
const HELD_UP: u64 = 250;
/// How long a call goes on waiting once some peer has failed.
const AFTER_FAILURE: u64 = 400;

#[derive(Clone, Debug)]
pub enum Packet {
    Membership(Message),
    /// The sender's part of a call. It has a connection of its own in each round, as the link does.
    Data {
        round: u64,
        step: u64,
    },
    /// The sender has failed in a call.
    Stopped {
        round: u64,
        blame: Blame,
    },
    /// The sender has reached the barrier at the end of a recovery.
    Ready(Arc<Proposal>),
    /// The connection has ended.
    End,
}

impl Carried for Packet {
    const END: Self = Self::End;

    fn link(&self) -> Option<u64> {
        if let Self::Data { round, .. } = self { Some(*round) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doing {
    Computing {
        until: u64,
    },
    Calling {
        since: u64,
    },
    /// It has an error, and has not yet begun to recover.
    Failing {
        until: u64,
        overdue: Option<usize>,
    },
    Voting,
    SettingUp,
    Out,
}

#[derive(Clone, Default)]
struct Peer {
    /// The round and the step of its last call.
    progress: (u64, u64),
    stopped: Option<(u64, Blame)>,
    ready: Option<Arc<Proposal>>,
    has_ended: bool,
    /// Whether its last ping said that it is held up.
    is_held_up: bool,
}

pub struct Rank {
    rank: usize,
    /// A rank on a faulty host accuses peers at random.
    is_faulty: bool,
    membership: Membership,
    peers: Vec<Peer>,
    pub inbox: VecDeque<(usize, Packet)>,
    pub outbox: Vec<(usize, Packet)>,
    pub doing: Doing,
    /// The membership that it runs in, or is setting up.
    pub agreed: Arc<Proposal>,
    step: u64,
    /// When it first saw some peer fail in this round.
    alarmed: Option<u64>,
    /// When it last ended a recovery, and when it last ended a call.
    pub recovered: u64,
    pub called: u64,
    /// The ranks that its errors have named.
    pub named: Ranks,
    pub committed: Vec<Ranks>,
}

impl Rank {
    pub fn new(rank: usize, schedule: &Schedule, is_faulty: bool, start: Instant) -> Self {
        let (hosts, needs_majority) = (schedule.hosts.clone(), schedule.needs_majority);
        let peers = (0..hosts.len()).filter(|&peer| peer != rank).collect();
        let config =
            Config { rank, hosts, peers, timeout: Duration::from_millis(TIMEOUT), needs_majority };
        Self {
            rank,
            is_faulty,
            membership: Membership::new(config, start),
            peers: vec![Peer::default(); schedule.hosts.len()],
            inbox: VecDeque::new(),
            outbox: Vec::new(),
            doing: Doing::Computing { until: 0 },
            agreed: Arc::default(),
            step: 0,
            alarmed: None,
            recovered: 0,
            called: 0,
            named: Ranks::new(),
            committed: Vec::new(),
        }
    }

    pub fn members(&self) -> impl Iterator<Item = usize> {
        (0..self.peers.len()).filter(|rank| !self.agreed.masked.contains(rank))
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        self.members().filter(|&rank| rank != self.rank)
    }

    fn tell_others(&mut self, packet: Packet) {
        let packets: Vec<_> = self.others().map(|peer| (peer, packet.clone())).collect();
        self.outbox.extend(packets);
    }

    /// The control channel's thread reads up to `count` packets, and polls.
    pub fn serve(&mut self, count: usize, now: Instant) {
        for (source, packet) in self.inbox.drain(..count.min(self.inbox.len())) {
            let peer = &mut self.peers[source];
            match packet {
                _ if peer.has_ended => {}
                Packet::Membership(message) => {
                    if let Message::Ping { is_held_up } = message {
                        peer.is_held_up = is_held_up;
                    }
                    self.membership.handle_message(source, message);
                }
                Packet::Data { round, step } => peer.progress = peer.progress.max((round, step)),
                Packet::Stopped { round, blame } => peer.stopped = Some((round, blame)),
                Packet::Ready(proposal) => peer.ready = Some(proposal),
                Packet::End => {
                    peer.has_ended = true;
                    self.membership.handle_departure(source, false);
                }
            }
        }
        let send =
            |peer, message: &_| self.outbox.push((peer, Packet::Membership(Clone::clone(message))));
        self.membership.poll(now, send);
    }

    /// The caller takes its next step. A busy one begins no call and no recovery.
    pub fn work(&mut self, now: u64, is_busy: bool, random: &mut Rng) {
        let phase = self.membership.own().phase;
        match self.doing {
            Doing::Out => {}
            _ if phase == Phase::Out => self.doing = Doing::Out,
            Doing::Computing { until } if now >= until && !is_busy => {
                self.step += 1;
                self.tell_others(Packet::Data { round: self.agreed.round, step: self.step });
                self.doing = Doing::Calling { since: now };
            }
            Doing::Calling { since } => self.call(now, since, random),
            Doing::Failing { until, overdue } if now >= until && !is_busy => self.vote(overdue),
            Doing::Failing { .. } => self.membership.handle_wait(),
            Doing::Voting if phase == Phase::Agreed => {
                self.agreed = Arc::new(self.membership.own().proposal.clone());
                self.tell_others(Packet::Ready(self.agreed.clone()));
                self.doing = Doing::SettingUp;
            }
            Doing::SettingUp => self.set_up(now),
            Doing::Computing { .. } | Doing::Voting => {}
        }
    }

    fn vote(&mut self, overdue: Option<usize>) {
        self.membership.join_vote(Request { overdue, ..Request::default() });
        self.doing = Doing::Voting;
    }

    fn set_up(&mut self, now: u64) {
        let is_ready =
            |peer: &usize| self.peers[*peer].ready.as_ref().is_some_and(|it| *it == self.agreed);
        let missing: Vec<usize> = self.others().filter(|peer| !is_ready(peer)).collect();
        if missing.is_empty() {
            self.membership.commit();
            self.committed.push(self.members().collect());
            (self.doing, self.step) = (Doing::Computing { until: now }, 0);
            (self.recovered, self.alarmed) = (now, None);
        } else if self.others().any(|peer| !self.membership.is_with(peer, &self.agreed)) {
            self.vote(None);
        }
    }

    /// Why `peer` makes no more calls in this round.
    fn departure(&self, peer: usize) -> Option<Blame> {
        let (known, round) = (&self.peers[peer], self.agreed.round);
        let stopped = known.stopped.as_ref().filter(|it| it.0 == round).map(|it| it.1.clone());
        let report = self.membership.report_of(peer);
        let cause = match report.phase {
            Phase::Out => Some(Cause::Masked),
            _ if report.proposal.round > round => Some(Cause::Recovering),
            _ => known.has_ended.then_some(Cause::Died),
        };
        stopped.or(cause.map(|cause| Blame { rank: peer, cause }))
    }

    /// A call needs every member's data. Unlike a real rank, this one suspects whichever is
    /// missing.
    fn call(&mut self, now: u64, since: u64, random: &mut Rng) {
        let (round, waited) = (self.agreed.round, now - since);
        let is_missing = |peer: &usize| self.peers[*peer].progress < (round, self.step);
        let missing: Vec<usize> = self.others().filter(is_missing).collect();
        let Some(&suspect) = missing.first() else {
            self.called = now;
            return self.doing = Doing::Computing { until: now + random.u64(50..200) };
        };
        if waited >= HELD_UP {
            self.membership.handle_wait();
        }
        let failure = self.others().find_map(|peer| self.departure(peer));
        self.alarmed = self.alarmed.or(failure.as_ref().map(|_| now));
        let is_futile = self.alarmed.is_some_and(|at| now - at.max(since) >= AFTER_FAILURE);
        let (waiter, timeout) = (self.rank, Duration::from_millis(TIMEOUT));
        let absent = |rank| Blame {
            rank,
            cause: Cause::Absent { waiter, call: None, timeout, cause: String::new() },
        };
        let needed = missing.iter().find_map(|&peer| self.departure(peer));
        let timed_out = || {
            // If the suspect is waiting too and nobody has stalled, only data is lost.
            let is_lost =
                self.peers[suspect].is_held_up && self.membership.stalls() == Stalls::default();
            let blame =
                || if is_lost { Blame::failed(self.rank, "its link") } else { absent(suspect) };
            (waited >= TIMEOUT).then(blame)
        };
        let Some(blame) = needed.or(failure.filter(|_| is_futile)).or_else(timed_out) else {
            return;
        };

        let stalls = self.membership.stalls();
        let is_seen = blame.cause == Cause::Died && self.peers[blame.rank].has_ended;
        let mut blame = if is_seen { blame } else { stalls.correct(blame) };
        if self.is_faulty && blame.is_loss() && self.membership.is_any_member_silent() {
            blame = absent(random.usize(..self.peers.len()));
        }
        self.named.extend(blame.is_loss().then_some(blame.rank));
        let has_waited = waited >= TIMEOUT / 2 && missing.contains(&blame.rank);
        let overdue = Some(blame.rank)
            .filter(|&rank| blame.is_loss() && (has_waited || stalls.has_seen(rank)));
        self.tell_others(Packet::Stopped { round, blame });
        self.doing = Doing::Failing { until: now + random.u64(..200), overdue };
    }
}
