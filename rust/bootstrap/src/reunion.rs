//! The control channel's part of a recovery. The survivors vote on whom to mask (`ballot.rs`),
//! and then get a new [`Bootstrap`], whose messages travel over the control channel.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use ferry_core::{Blame, Cause, Error, Result, interrupt};

use crate::ballot::{Ballot, Proposal, Standing, Voter};
use crate::bootstrap::Bootstrap;
use crate::control::{Channel, Control, Note, Peer, State};
use crate::deadline::Deadline;
use crate::messenger::{Departure, Message, Messenger};
use crate::reminder::Reminder;

/// What a rank asks for when it enters a recovery.
#[derive(Clone, Debug, Default)]
pub struct Wish {
    /// The ranks that it wants masked. Ranks that have left are masked even if they are not here.
    pub masked: BTreeSet<usize>,
    /// The step that the caller has reached. Every rank learns the lowest that any has given.
    pub step: u64,
    /// Whether the rank asks to be readmitted: if the others have masked it, it waits for them to
    /// take it back instead of failing at once.
    pub insists: bool,
}

/// A recovery whose vote has ended: the agreed membership, and the means to set the group up again.
pub struct Reunion<'a> {
    channel: &'a Channel,
    round: u64,
    /// A bootstrap among the ranks that are not masked.
    pub bootstrap: Bootstrap,
    #[allow(missing_docs)]
    pub masked: BTreeSet<usize>,
    /// The masked ranks that have not died, and so may still be at work.
    pub alive: BTreeSet<usize>,
    /// The lowest [`Wish::step`] of the ranks that are not masked.
    pub step: u64,
}

impl Control {
    /// Votes with the other ranks, and masks those that do not join the vote within the timeout.
    /// The watcher is told nothing from this call until [`Reunion::finish`].
    pub fn reunite(&self, wish: Wish) -> Result<Reunion<'_>> {
        let channel = &*self.channel;
        let (own, step) = channel.vote(wish)?;
        let present = (0..channel.topology.ranks()).filter(|rank| !own.masked.contains(rank));
        let messenger = Arc::new(Relay { channel: self.channel.clone(), own: own.clone() });
        let state = channel.state();
        let is_alive = |rank: &usize| {
            state.peers.get(rank).is_some_and(|peer| peer.left != Some(Departure::Died))
        };
        Ok(Reunion {
            channel,
            round: own.round,
            bootstrap: channel.first_bootstrap.successor(
                own.round,
                Some(messenger),
                present.collect(),
            ),
            alive: own.masked.iter().copied().filter(is_alive).collect(),
            masked: own.masked,
            step,
        })
    }

    /// Whether a peer that is not masked is waiting in a recovery.
    pub fn is_recovery_due(&self) -> bool {
        let state = self.channel.state();
        let is_waiting = |(rank, peer): (&usize, &Peer)| {
            !state.masked.contains(rank)
                && peer.proposal.as_ref().is_some_and(|next| Some(next.round) > state.round)
        };
        state.peers.iter().any(is_waiting)
    }

    /// Tells the peers that this rank cannot take part again, so that they mask it at once.
    pub fn retire(&self, error: &Error) {
        let peers: Vec<usize> = self.channel.state().peers.keys().copied().collect();
        self.channel
            .messenger
            .send_departure(&peers, &Departure::Failed(Blame::of(self.channel.rank, error)));
    }
}

impl Reunion<'_> {
    /// Ends the recovery's bootstrap, and puts the agreed membership into effect. It returns an
    /// error instead if the bootstrap has failed on any rank.
    pub fn finish(&mut self) -> Result<()> {
        self.bootstrap.finish()?;
        let state = &mut *self.channel.state();
        (state.round, state.masked) = (Some(self.round), self.masked.clone());
        (state.reported, state.has_announced, state.is_alarmed) = Default::default();
        for peer in state.peers.keys().copied().collect::<Vec<_>>() {
            self.channel.review(state, peer);
        }
        Ok(())
    }
}

impl Channel {
    /// Runs the vote. Returns the agreed proposal, and the lowest step that any rank has given.
    fn vote(&self, Wish { masked, step, insists }: Wish) -> Result<(Proposal, u64)> {
        let (rank, timeout) = (self.rank, self.first_bootstrap.timeout());
        let (mut deadline, mut reminder) = (Deadline::after(timeout), Reminder::new(timeout));
        let mut state = self.state();
        state.round = None;
        let own = Proposal { round: state.last_round + 1, masked, step };
        let (mut ballot, mut told) = (Ballot { rank, own, insists }, None);
        loop {
            if let Some(cause) = &state.breakdown {
                return Err(Error::Setup { rank, cause: cause.clone() });
            }
            let (standing, is_over) = (ballot.revise(&voters(&state)), deadline.is_over());
            if standing == Standing::Masked {
                // Some ranks may have masked the peer that masked this rank, and so ignore that
                // peer's proposal. This rank proposes to mask itself, so they do not wait for it.
                let own = Proposal { masked: [rank].into(), ..ballot.own };
                self.tell_all(&Note::Proposal(Some(own)));
                return Err(Error::Masked { rank });
            }
            let is_unwanted = |peer: &Peer| {
                let is_new = |theirs: &&Proposal| theirs.round > state.last_round;
                peer.proposal
                    .as_ref()
                    .filter(is_new)
                    .is_some_and(|theirs| theirs.masked.contains(&rank))
            };
            // A rank that asks to be readmitted gives up if it has masked all its peers or the time
            // is over. If it went on alone, it would form a second group.
            let is_alone = ballot.own.masked.len() == state.peers.len() || is_over;
            if ballot.own.masked.contains(&rank)
                || insists && is_alone && state.peers.values().any(is_unwanted)
            {
                self.tell_all(&Note::Proposal(None));
                return Err(Error::Masked { rank });
            }
            if told.as_ref() != Some(&ballot.own) {
                self.tell_all(&Note::Proposal(Some(told.insert(ballot.own.clone()).clone())));
            }
            let mut absent = match standing {
                Standing::Open(absent) => absent,
                Standing::Agreed(step) => {
                    state.last_round = ballot.own.round;
                    return Ok((ballot.own, step));
                }
                Standing::Masked => unreachable!("it has returned"),
            };
            reminder.warn(rank, &absent, deadline, "join the recovery");
            if is_over {
                // A peer that has joined this round may differ only because it has not yet timed
                // out on those that have not joined. So those are masked first.
                let has_come = |peer: &usize| {
                    state.peers[peer]
                        .proposal
                        .as_ref()
                        .is_some_and(|theirs| theirs.round == ballot.own.round)
                };
                if !absent.iter().all(has_come) {
                    absent.retain(|peer| !has_come(peer));
                }
                ballot.own.masked.extend(absent);
                deadline = Deadline::after(timeout);
                continue;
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

fn voters(state: &State) -> Vec<Voter<'_>> {
    let peers = state.peers.iter();
    peers
        .map(|(&rank, peer)| Voter {
            rank,
            has_left: peer.left.is_some(),
            proposal: peer.proposal.as_ref(),
        })
        .collect()
}

/// The messenger of a recovery's bootstrap. The control channel's thread receives the messages, and
/// this takes them from the peers' inboxes.
struct Relay {
    channel: Arc<Channel>,
    own: Proposal,
}

impl Relay {
    /// Whether the peer's latest proposal matches this rank's, so that its inbox has messages for
    /// this bootstrap.
    fn is_with(&self, peer: &Peer) -> bool {
        peer.proposal.as_ref().is_some_and(|theirs| theirs.matches(&self.own))
    }

    /// Why the peer will send nothing more for this bootstrap: it has left, or made a new proposal.
    fn end_of(&self, rank: usize, peer: &Peer) -> Option<Departure> {
        let moved_on = Blame { rank, cause: Cause::Recovering };
        peer.left.clone().or_else(|| (!self.is_with(peer)).then_some(Departure::Failed(moved_on)))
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
                let peer = state.peers.get_mut(&rank)?;
                let unread = peer.unread.as_mut().filter(|unread| unread.0.matches(&self.own));
                let next = unread.and_then(|unread| unread.1.pop_front());
                let next = next.or_else(|| self.is_with(peer).then(|| peer.inbox.pop_front())?);
                Some((rank, next.or_else(|| self.end_of(rank, peer).map(Message::Left))?))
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
            _ => Some((rank, self.end_of(rank, peer)?)),
        }))
    }

    fn interrupt(&self) {}

    fn send_departure(&self, peers: &[usize], departure: &Departure) {
        self.channel.tell(peers.iter().copied(), &Note::Abandoned(departure.clone()));
    }
}
