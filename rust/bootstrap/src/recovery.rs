//! The control channel's part of a recovery. The survivors vote on whom to mask, and then get a new
//! [`Bootstrap`], whose messages travel over the control channel.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use ferry_core::{Blame, Cause, Error, Result, interrupt};
use ferry_membership::{Phase, Proposal, Reminder, Request};

use crate::bootstrap::Bootstrap;
use crate::control::{Channel, Control, Note, State};
use crate::deadline::Deadline;
use crate::error::name_ranks;
use crate::messenger::{Departure, Message, Messenger};

/// A recovery whose vote has ended: the agreed membership, and the means to set the group up again.
pub struct Recovery<'a> {
    channel: &'a Channel,
    round: u64,
    /// A bootstrap among the ranks that are not masked.
    pub bootstrap: Bootstrap,
    #[allow(missing_docs)]
    pub masked: BTreeSet<usize>,
    /// The masked ranks that have not died, and so may still be at work.
    pub alive: BTreeSet<usize>,
    /// The lowest [`Request::step`] of the ranks that are not masked.
    pub step: u64,
}

impl Control {
    /// Votes with the other ranks on who goes on. The watcher is told of no departure from this
    /// call until [`Recovery::finish`].
    pub fn begin_recovery(&self, request: Request) -> Result<Recovery<'_>> {
        let channel = &*self.channel;
        let (own, step) = channel.vote(request)?;
        let relay = Relay { channel: self.channel.clone(), own: own.clone() };
        let state = channel.state();
        let is_alive = |rank: &usize| {
            state.peers.get(rank).is_some_and(|peer| peer.left != Some(Departure::Died))
        };
        Ok(Recovery {
            channel,
            round: own.round,
            bootstrap: channel.new_bootstrap(&state, own.round, relay, &own.masked),
            alive: own.masked.iter().copied().filter(is_alive).collect(),
            masked: own.masked,
            step,
        })
    }

    /// Whether a peer that is not masked is waiting in a recovery.
    pub fn is_recovery_due(&self) -> bool {
        let state = self.channel.state();
        let is_waiting = |peer: &usize| {
            let report = state.membership.report_of(*peer);
            report.phase != Phase::Out && Some(report.proposal.round) > state.round
        };
        state.peers.keys().filter(|peer| !state.masked.contains(peer)).any(is_waiting)
    }

    /// Whether the control channel has heard nothing from some member for a second or more.
    pub fn is_any_member_silent(&self) -> bool {
        self.channel.state().membership.is_any_member_silent()
    }

    /// Tells the peers that this rank cannot take part again, so that they mask it at once.
    pub fn retire(&self, error: &Error) {
        let state = &mut *self.channel.state();
        let peers: Vec<usize> = state.peers.keys().copied().collect();
        let departure = Departure::Failed(Blame::of(self.channel.rank, error));
        self.channel.messenger.send_departure(&peers, &departure);
        state.membership.withdraw();
    }
}

impl Recovery<'_> {
    /// Ends the recovery's bootstrap, and puts the agreed membership into effect. It returns an
    /// error instead if the bootstrap has failed on any rank.
    pub fn finish(&mut self) -> Result<()> {
        self.bootstrap.finish("finish the recovery")?;
        let state = &mut *self.channel.state();
        state.membership.commit();
        (state.round, state.masked) = (Some(self.round), self.masked.clone());
        (state.reported, state.has_announced, state.is_alarmed) = Default::default();
        state.meetings.begin_round(self.round);
        for peer in state.peers.keys().copied().collect::<Vec<_>>() {
            self.channel.review(state, peer);
        }
        Ok(())
    }
}

impl Channel {
    /// Runs the vote. Returns the agreed proposal, and the lowest step that any rank has given.
    fn vote(&self, request: Request) -> Result<(Proposal, u64)> {
        let (rank, timeout) = (self.rank, self.first_bootstrap.timeout());
        let (deadline, mut reminder) = (Deadline::after(timeout), Reminder::new(timeout));
        let mut state = self.state();
        state.round = None;
        state.membership.join_vote(request);
        loop {
            if let Some(cause) = &state.breakdown {
                return Err(Error::Setup { rank, cause: cause.clone() });
            }
            self.drive(&mut state);
            let membership = &state.membership;
            match membership.own().phase {
                Phase::Agreed => {
                    return Ok((membership.own().proposal.clone(), membership.lowest_step()));
                }
                Phase::Out => {
                    if membership.is_outnumbered() {
                        let lost = Vec::from_iter(membership.own().proposal.masked.iter().copied());
                        tracing::warn!(
                            "rank {rank} stops, as its group needs a majority and lacks {}",
                            name_ranks(&lost)
                        );
                    }
                    return Err(Error::Masked { rank });
                }
                Phase::Running | Phase::Voting => {}
            }
            let awaited = membership.awaited();
            if !awaited.is_empty() {
                deadline.remind(&mut reminder, rank, &awaited, "join the recovery");
            }
            self.changed.wait_for(&mut state, interrupt::INTERVAL);
            drop(state);
            if interrupt::is_requested(deadline.elapsed()) {
                return Err(Error::Aborted { rank, operation: "recovery", call: 0 });
            }
            state = self.state();
        }
    }
}

/// The messenger of a recovery's bootstrap. The control channel's thread receives the messages, and
/// this takes them from the peers' inboxes.
struct Relay {
    channel: Arc<Channel>,
    own: Proposal,
}

impl Relay {
    /// The peer's next message for this bootstrap.
    fn take(&self, state: &mut State, rank: usize) -> Option<Message> {
        let is_latest = state.membership.report_of(rank).proposal == self.own;
        let peer = state.peers.get_mut(&rank)?;
        let unread = peer.unread.as_mut().filter(|unread| unread.0 == self.own);
        let next = unread.and_then(|unread| unread.1.pop_front());
        next.or_else(|| peer.inbox.pop_front_if(|_| is_latest))
    }

    /// Why the peer will send nothing more for this bootstrap: it has left, is cut off, or has made
    /// a new proposal.
    fn end_of(&self, state: &State, rank: usize) -> Option<Departure> {
        let moved_on = Departure::Failed(Blame { rank, cause: Cause::Recovering });
        let is_with = state.membership.is_with(rank, &self.own);
        state.peers[&rank].left.clone().or((!is_with).then_some(moved_on))
    }
}

impl Messenger for Relay {
    fn send(&self, peer: usize, message: &Message) -> io::Result<()> {
        self.channel.messenger.send(peer, message)
    }

    fn sending_to(&self) -> Vec<usize> {
        Vec::new()
    }

    fn receive(&self, peers: &[usize], timeout: Duration) -> io::Result<Vec<(usize, Message)>> {
        let mut messages = Vec::new();
        let has_none = |state: &mut State| {
            messages.extend(peers.iter().filter_map(|&rank| {
                let next = self.take(state, rank);
                Some((rank, next.or_else(|| self.end_of(state, rank).map(Message::Left))?))
            }));
            messages.is_empty()
        };
        self.channel.changed.wait_while_for(&mut self.channel.state(), has_none, timeout);
        Ok(messages)
    }

    fn departure(&self) -> io::Result<Option<(usize, Departure)>> {
        let state = self.channel.state();
        let mut present = state.peers.iter().filter(|(rank, _)| !self.own.masked.contains(rank));
        Ok(present.find_map(|(&rank, peer)| match peer.inbox.back() {
            Some(Message::Left(departure)) => Some((rank, departure.clone())),
            _ => Some((rank, self.end_of(&state, rank)?)),
        }))
    }

    fn interrupt(&self) {}

    fn send_departure(&self, peers: &[usize], departure: &Departure) {
        self.channel.tell(peers.iter().copied(), &Note::Abandoned(departure.clone()));
    }
}
