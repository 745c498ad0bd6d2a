//! One rank's state machine: its phase, its clock, and what it knows of each peer.

mod admission;
mod agreement;
mod set_up;

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub use self::admission::History;
use crate::hosts::Hosts;
use crate::path::{Path, Periods};
use crate::report::{Paths, Phase, Proposal, Ranks, Report};
use crate::stall_probe::SILENCE;
use crate::stalls::Stalls;
use crate::view::View;

/// The most that the rank's own clock advances from one poll to the next. A longer gap means that
/// the process was stopped, which must not count against its peers.
const LONGEST_STEP: Duration = Duration::from_millis(200);

/// What a [`Membership`] needs to know of its group.
#[derive(Clone, Debug)]
pub struct Config {
    #[allow(missing_docs)]
    pub rank: usize,
    /// A number for the host of each rank.
    pub hosts: Vec<usize>,
    /// The ranks to which this one has a connection. A vote needs one to every rank.
    pub peers: Vec<usize>,
    /// The group's timeout.
    pub timeout: Duration,
    /// Whether only the larger side of a split may go on.
    pub needs_majority: bool,
}

/// What a rank asks for when it enters a recovery.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The step that the caller has reached. Every rank learns the lowest that any has given.
    pub step: u64,
    /// The ranks to mask although they may be healthy.
    pub mask: Ranks,
    /// The ranks to take back, which all ranks must ask for. With it, a rank that the others have
    /// masked waits for them to do so, instead of failing at once.
    pub unmask: Option<Ranks>,
    /// A rank for which this one has already waited in a call, so that it does not wait again.
    pub overdue: Option<usize>,
}

/// A message between two ranks. Each connection must keep their order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    /// Asks for an [`Message::Answer`].
    Ping {
        /// Whether the sender is held up. The receiver then pings its own peers too, so that every
        /// rank has evidence of its own when it comes to a vote.
        is_held_up: bool,
    },
    #[allow(missing_docs)]
    Answer,
    #[allow(missing_docs)]
    Report(Arc<Report>),
}

#[derive(Debug, Default)]
struct Peer {
    path: Path,
    report: Arc<Report>,
    wants_answer: bool,
    /// When it last said that it is held up.
    last_held_up: Option<Duration>,
    /// Whether it has said that it leaves. A peer whose connection has just ended may be running on
    /// the other side of a split.
    has_resigned: bool,
}

impl Peer {
    fn periods(&self, usual: Periods) -> Periods {
        if self.report.is_new { usual.for_newcomer() } else { usual }
    }
}

/// A vote that this rank has joined.
#[derive(Debug)]
struct Vote {
    since: Duration,
    is_unmasking: bool,
    overdue: Option<usize>,
}

/// What changes with time alone. The proposal is revised only when this or a report has changed.
#[derive(Debug, Default, PartialEq)]
struct Timers {
    /// The peers that owe an answer now, and have for long enough to be stalled.
    still_stalled: Ranks,
    has_vote_timed_out: bool,
}

/// One rank's part in deciding who is in its group.
///
/// A recovery takes it from [`Phase::Running`] through [`Membership::join_vote`] to
/// [`Phase::Agreed`] or [`Phase::Out`]. The ranks that have agreed set up again, which must end
/// with a barrier, and then [`Membership::commit`]. If that set-up fails, they vote again.
#[derive(Debug)]
pub struct Membership {
    rank: usize,
    hosts: Hosts,
    timeout: Duration,
    periods: Periods,
    needs_majority: bool,
    peers: BTreeMap<usize, Peer>,
    own: Report,
    /// The report that the peers have been sent.
    told: Arc<Report>,
    vote: Option<Vote>,
    /// The first round that this rank has not agreed on.
    next_round: u64,
    /// The masks of the last membership that this rank has committed, and of each that it has
    /// agreed on since. Other ranks may have committed any of those, so a majority must be one of
    /// each.
    ///
    /// Newcomers that fail must not outnumber the members. So an agreed mask counts them as masked,
    /// and a rank that commits keeps that mask too, until it knows that all have committed.
    masks: Vec<Ranks>,
    is_outnumbered: bool,
    polled: Instant,
    clock: Duration,
    /// Until when the rank counts as held up in a call, and until when some peer does.
    held_up_until: Duration,
    peer_held_up_until: Duration,
    timers: Timers,
    has_news: bool,
}

impl Membership {
    /// A member of a group that has just formed.
    pub fn new(config: Config, now: Instant) -> Self {
        Self {
            rank: config.rank,
            hosts: Hosts(config.hosts),
            timeout: config.timeout,
            periods: Periods::of(config.timeout),
            needs_majority: config.needs_majority,
            peers: config.peers.into_iter().map(|peer| (peer, Peer::default())).collect(),
            own: Report::default(),
            told: Arc::default(),
            vote: None,
            next_round: 1,
            masks: vec![Ranks::new()],
            is_outnumbered: false,
            polled: now,
            clock: Duration::ZERO,
            held_up_until: Duration::ZERO,
            peer_held_up_until: Duration::ZERO,
            timers: Timers::default(),
            has_news: false,
        }
    }

    /// Takes a message from `peer`.
    pub fn handle_message(&mut self, peer: usize, message: Message) {
        let is_masked = self.own.masked.contains(&peer);
        let is_overdue = self.own.overdue.contains(&peer);
        let until = self.end_of_held_up();
        let peer = self.peers.get_mut(&peer).expect("messages come from peers");
        match message {
            Message::Ping { is_held_up } => {
                peer.wants_answer = true;
                if is_held_up && !is_masked {
                    (peer.last_held_up, self.peer_held_up_until) = (Some(self.clock), until);
                    self.has_news |= is_overdue;
                }
            }
            Message::Answer => peer.path.handle_answer(),
            Message::Report(report) => (peer.report, self.has_news) = (report, true),
        }
    }

    /// Records that the connection to `peer` has ended. `has_resigned` says that the peer has ended
    /// it with a message. Otherwise either the peer has died or the network has failed.
    pub fn handle_departure(&mut self, peer: usize, has_resigned: bool) {
        let peer = self.peers.get_mut(&peer).expect("only peers depart");
        (peer.path.has_ended, peer.has_resigned, self.has_news) = (true, has_resigned, true);
    }

    /// Records that a call of this rank is held up. It must be repeated for as long as that lasts.
    pub fn handle_wait(&mut self) {
        self.held_up_until = self.end_of_held_up();
    }

    /// Begins a recovery, or another attempt at one.
    pub fn join_vote(&mut self, Request { step, mask, unmask, overdue }: Request) {
        let stays_masked = |rank: &usize| unmask.as_ref().is_none_or(|back| !back.contains(rank));
        self.own.masked.retain(stays_masked);
        self.own.requested.retain(stays_masked);
        self.own.is_returning = self.own.phase == Phase::Out;
        if self.own.is_returning && !self.own.masked.contains(&self.rank) {
            // A rank that was out has missed later changes of the mask, so it adopts the members'.
            (self.own.masked, self.own.requested) = Default::default();
        }
        self.own.masked.extend(&mask);
        self.own.requested.extend(mask);
        (self.own.phase, self.own.step) = (Phase::Voting, step);
        self.own.proposal.round = self.next_round;
        let (is_unmasking, overdue) = (unmask.is_some(), overdue.filter(stays_masked));
        self.vote = Some(Vote { since: self.clock, is_unmasking, overdue });
        (self.is_outnumbered, self.has_news) = (false, true);
    }

    /// Puts the agreed membership into effect, once all its members have set up.
    pub fn commit(&mut self) {
        if self.own.phase == Phase::Agreed {
            (self.own.phase, self.own.is_new) = (Phase::Running, false);
            self.masks =
                [self.own.proposal.masked.clone()].into_iter().chain(self.masks.pop()).collect();
            self.masks.dedup();
            self.has_news = true;
        }
    }

    /// Leaves the group.
    pub fn withdraw(&mut self) {
        (self.own.phase, self.vote) = (Phase::Out, None);
        self.own.masked.insert(self.rank);
    }

    /// Acts on what has happened, and calls `send` with each message and its destination. It must
    /// be called after the other methods, and at least ten times a second.
    pub fn poll(&mut self, now: Instant, mut send: impl FnMut(usize, &Message)) {
        let last = mem::replace(&mut self.polled, now);
        self.clock += now.saturating_duration_since(last).min(LONGEST_STEP);
        if self.own.phase != Phase::Out {
            self.observe();
            if mem::take(&mut self.has_news) {
                self.revise();
            }
        }
        let is_held_up = self.own.phase != Phase::Running || self.clock < self.held_up_until;
        let is_pinging =
            self.own.phase != Phase::Out && (is_held_up || self.clock < self.peer_held_up_until);
        // While nobody is held up, a cut path alone is not reported. Otherwise every rank would
        // write to all its peers each time that one of them closes.
        let is_wanted = is_pinging
            || self.own.phase != self.told.phase
            || self.own.paths.stalled != self.told.paths.stalled;
        // The report goes first, so that a peer that gets an answer has all news from before it.
        if is_wanted && self.own != *self.told {
            self.told = Arc::new(self.own.clone());
            let report = Message::Report(self.told.clone());
            let present = self.peers.iter().filter(|(_, peer)| !peer.path.has_ended);
            present.for_each(|(&rank, _)| send(rank, &report));
        }
        for (&rank, peer) in &mut self.peers {
            if mem::take(&mut peer.wants_answer) {
                send(rank, &Message::Answer);
            }
            if is_pinging
                && !self.own.masked.contains(&rank)
                && peer.path.take_ping(self.clock, &peer.periods(self.periods))
            {
                send(rank, &Message::Ping { is_held_up });
            }
        }
    }

    /// This rank's own state.
    pub fn own(&self) -> &Report {
        &self.own
    }

    /// The latest report of `peer`.
    pub fn report_of(&self, peer: usize) -> &Report {
        &self.peers[&peer].report
    }

    /// Whether `peer` has left, or has owed an answer for a whole timeout. It is false for a peer
    /// that this rank has masked.
    pub fn is_cut(&self, peer: usize) -> bool {
        self.own.paths.cut.contains(&peer)
    }

    /// Whether `peer` may still take part in setting up the membership of `proposal`.
    pub fn is_with(&self, peer: usize, proposal: &Proposal) -> bool {
        let report = self.report_of(peer);
        report.phase != Phase::Out && report.proposal == *proposal && !self.is_cut(peer)
    }

    /// The lowest [`Request::step`] of the ranks that have agreed.
    pub fn lowest_step(&self) -> u64 {
        self.others().map(|(_, peer)| peer.report.step).fold(self.own.step, u64::min)
    }

    /// The peers for which the vote is waiting.
    pub fn awaited(&self) -> Vec<usize> {
        self.others().filter(|&(rank, _)| !self.agrees(rank)).map(|(rank, _)| rank).collect()
    }

    /// Whether this rank is out because its side of a split is not the larger.
    pub fn is_outnumbered(&self) -> bool {
        self.is_outnumbered
    }

    /// Whether some member has owed an answer for a second or more. A failure to reach that member
    /// in another way then says nothing about this rank.
    pub fn is_any_member_silent(&self) -> bool {
        self.others().any(|(_, peer)| peer.path.silence(self.clock) >= SILENCE)
    }

    /// The evidence against which to check an accusation.
    pub fn stalls(&self) -> Stalls {
        let seen = self.seen_stalls();
        if seen.is_empty() && self.peers.values().all(|peer| peer.report.paths.stalled.is_empty()) {
            return Stalls::default();
        }
        Stalls::of(&self.view(), seen)
    }

    /// The members that this rank has lately seen stall.
    fn seen_stalls(&self) -> Ranks {
        let was_seen = |(rank, peer): &(&usize, &Peer)| {
            peer.path.remembers_stall(self.clock, &self.periods) && !self.own.masked.contains(rank)
        };
        self.peers.iter().filter(was_seen).map(|(&rank, _)| rank).collect()
    }

    /// When a rank that is held up now stops counting as such, unless it says so again.
    fn end_of_held_up(&self) -> Duration {
        self.clock + 2 * self.periods.ping
    }

    /// The other members in this rank's proposal.
    fn others(&self) -> impl Iterator<Item = (usize, &Peer)> {
        let peers = self.peers.iter().map(|(&rank, peer)| (rank, peer));
        peers.filter(|(rank, _)| !self.own.proposal.masked.contains(rank))
    }

    /// Brings the state of the paths up to the clock.
    fn observe(&mut self) {
        let now = self.clock;
        let (mut paths, mut timers) = (Paths::default(), Timers::default());
        for (&rank, peer) in &mut self.peers {
            let periods = &peer.periods(self.periods);
            let Peer { path, report, .. } = peer;
            let (is_cut, has_stalled) = (path.is_cut(now, periods), path.has_stalled(now, periods));
            let is_troubled = is_cut || has_stalled || report.paths.stalled.contains(&self.rank);
            if is_troubled && !self.own.masked.contains(&rank) {
                paths.troubled.insert(rank);
                paths.cut.extend(is_cut.then_some(rank));
                paths.stalled.extend(has_stalled.then_some(rank));
                timers.still_stalled.extend((path.silence(now) >= periods.stall).then_some(rank));
            }
        }
        timers.has_vote_timed_out =
            self.vote.as_ref().is_some_and(|vote| now - vote.since >= self.timeout);
        self.has_news |= paths != self.own.paths || timers != self.timers;
        (self.own.paths, self.timers) = (paths, timers);
    }

    fn view(&self) -> View<'_> {
        let peers = self.peers.iter().map(|(&rank, peer)| (rank, &*peer.report));
        let members = peers.filter(|(rank, _)| !self.own.masked.contains(rank));
        let reports = members.chain([(self.rank, &self.own)]).collect();
        View { rank: self.rank, hosts: &self.hosts, reports }
    }
}
