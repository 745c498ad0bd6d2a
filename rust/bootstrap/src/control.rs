//! The control channel of a running group: who has left, and why.
//!
//! A rank watches the ranks of its node and of its rail. It passes word of a source's leaving on to
//! its node, so every rank hears of every other, once. With masking it watches all, since any
//! forwarder may be lost.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io, mem};

use ferry_core::{Blame, Cause, Result, Topology};
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::ballot::Proposal;
use crate::bootstrap::Bootstrap;
use crate::inquiry::Remark;
use crate::messenger::{Departure, Message, Messenger, peers_of};

/// How often the watcher is asked for news. A GPU cannot wake a thread.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The data path's side of the control channel. No method may bor use the [`Control`].
pub trait Watcher: Send + Sync {
    /// Called once for each peer that leaves, and again only after a recovery.
    fn peer_left(&self, rank: usize, departure: Departure);

    /// Polled about every 20 ms. The first is announced to all peers. If `is_last`, it will not be
    /// asked again.
    fn failure(&self, is_last: bool) -> Option<Blame>;

    /// Called with the first failure that this rank hears of, which may be anywhere in the group.
    fn alarm(&self, blame: Blame);

    /// Takes a peer's remark.
    fn hear(&self, peer: usize, remark: Remark);

    /// Polled as often, for remarks and whom they are for.
    fn remarks(&self) -> Vec<(usize, Remark)>;
}

/// A round is a membership. The first is 0.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// The sender makes no more calls in this round.
    Stopped {
        round: u64,
        blame: Blame,
    },
    /// The first failure that the sender has heard of.
    Alarm(Blame),
    /// One of the sender's sources has left.
    Hearsay {
        rank: usize,
        departure: Departure,
    },
    Remark {
        round: u64,
        from: usize,
        to: usize,
        remark: Remark,
    },
    /// What the sender wants for a recovery, if anything. Its meeting's messages follow.
    Proposal(Option<Proposal>),
    /// The sender has left that meeting.
    Abandoned(Departure),
}

/// What is known of a watched peer.
#[derive(Default)]
pub(crate) struct Peer {
    /// The end of its connection.
    pub(crate) left: Option<Departure>,
    stopped: Option<(u64, Blame)>,
    pub(crate) proposal: Option<Proposal>,
    pub(crate) inbox: VecDeque<Message>,
    /// Of an earlier meeting, which this rank may have yet to finish.
    pub(crate) unread: Option<(Proposal, VecDeque<Message>)>,
}

#[derive(Default)]
pub(crate) struct State {
    /// `None` during a recovery, and for a rank that is masked.
    pub(crate) round: Option<u64>,
    /// The last that this rank has proposed.
    pub(crate) last_round: u64,
    pub(crate) masked: BTreeSet<usize>,
    pub(crate) peers: BTreeMap<usize, Peer>,
    /// In this round: the ranks whose leaving the watcher knows of, and whether the peers know of
    /// its failure, and it of theirs.
    pub(crate) reported: BTreeSet<usize>,
    pub(crate) has_announced: bool,
    pub(crate) is_alarmed: bool,
    /// Why the channel itself has failed.
    pub(crate) breakdown: Option<String>,
}

pub(crate) struct Channel {
    pub(crate) rank: usize,
    pub(crate) topology: Topology,
    /// For a recovery to follow.
    pub(crate) first_bootstrap: Bootstrap,
    watched: Vec<usize>,
    pub(crate) messenger: Arc<dyn Messenger>,
    watcher: Arc<dyn Watcher>,
    state: Mutex<State>,
    pub(crate) changed: Condvar,
    stopping: AtomicBool,
}

/// One rank's end of the control channel, and the thread that serves it.
///
/// Dropping it announces the watcher's failure if there is one, and says goodbye. That never waits
/// for a peer, and the watcher is not called afterwards.
pub struct Control {
    pub(crate) channel: Arc<Channel>,
    thread: Option<JoinHandle<()>>,
}

/// In order.
fn watched_by(rank: usize, topology: &Topology) -> Vec<usize> {
    let rail = topology.rail(rank);
    let is_near = |peer: &usize| {
        topology.node_of(*peer) == topology.node_of(rank) || rail.binary_search(peer).is_ok()
    };
    peers_of(rank, topology.ranks()).filter(|peer| topology.is_masking() || is_near(peer)).collect()
}

impl Bootstrap {
    /// Ends the set-up, unless it has failed on any rank, and starts the control channel's thread.
    pub fn into_control(self, topology: &Topology, watcher: Arc<dyn Watcher>) -> Result<Control> {
        let watched = watched_by(self.rank(), topology);
        self.hand_over(topology, watched, |bootstrap, messenger| {
            Control::start(bootstrap.successor(0, None, Vec::new()), topology, messenger, watcher)
        })
    }
}

impl Control {
    fn start(
        first_bootstrap: Bootstrap,
        topology: &Topology,
        messenger: Arc<dyn Messenger>,
        watcher: Arc<dyn Watcher>,
    ) -> io::Result<Self> {
        let rank = first_bootstrap.rank();
        let watched = watched_by(rank, topology);
        let peers = watched.iter().map(|&peer| (peer, Peer::default())).collect();
        let channel = Arc::new(Channel {
            rank,
            topology: topology.clone(),
            first_bootstrap,
            watched,
            messenger,
            watcher,
            state: Mutex::new(State { round: Some(0), peers, ..State::default() }),
            changed: Condvar::new(),
            stopping: AtomicBool::new(false),
        });
        let served = channel.clone();
        let thread = thread::Builder::new()
            .name("ferry-control".to_owned())
            .spawn(move || served.serve())?;
        Ok(Self { channel, thread: Some(thread) })
    }

    /// Announces the watcher's failure now, so that the process may exit without seeming at fault.
    pub fn announce(&self) {
        self.channel.announce(true);
    }

    /// For fault injection among threads: the peers take this rank for dead, and it takes them so.
    pub fn vanish(&self) {
        self.channel.messenger.say(&self.channel.watched, &Departure::Died);
        for &peer in &self.channel.watched {
            let _ = self.channel.handle(peer, Message::Left(Departure::Died), &mut Vec::new());
        }
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Control").field("rank", &self.channel.rank).finish_non_exhaustive()
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.channel.stopping.store(true, Ordering::Release);
        self.channel.messenger.interrupt();
        if let Some(thread) = self.thread.take() {
            // A watcher's panic has been printed, and raising it again in a drop could abort.
            let _ = thread.join();
        }
        self.announce();
        self.channel.messenger.say(&self.channel.watched, &Departure::Closed);
    }
}

impl Channel {
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// A peer that it cannot reach finds that out by itself.
    pub(crate) fn tell(&self, peers: impl IntoIterator<Item = usize>, note: &Note) {
        let message = Message::Note(serde_json::to_vec(note).expect("a note is plain data").into());
        peers.into_iter().for_each(|peer| _ = self.messenger.send(peer, &message));
    }

    pub(crate) fn tell_all(&self, note: &Note) {
        self.tell(self.watched.iter().copied(), note);
    }

    /// Tells the watcher, if `peer` has left this round.
    pub(crate) fn review(&self, state: &mut State, peer: usize) {
        let Some(round) = state.round.filter(|_| !state.masked.contains(&peer)) else { return };
        let Peer { left, stopped, proposal, .. } = &state.peers[&peer];
        let stopped = stopped.clone().filter(|stopped| stopped.0 == round).map(|stopped| stopped.1);
        let recovering = proposal.as_ref().filter(|next| next.round > round).map(|next| match next
            .masked
            .contains(&self.rank)
        {
            true => Blame { rank: self.rank, cause: Cause::Masked },
            false => Blame { rank: peer, cause: Cause::Recovering },
        });
        let Some(departure) = stopped.or(recovering).map(Departure::Failed).or(left.clone()) else {
            return;
        };
        if !state.reported.insert(peer) {
            return;
        }
        let node = self.topology.node_of(self.rank);
        if !self.topology.is_masking() && self.topology.forwarder(peer, node) == self.rank {
            let members = self.topology.ranks_in(node).iter().copied();
            let hearsay = Note::Hearsay { rank: peer, departure: departure.clone() };
            self.tell(members.filter(|&member| member != self.rank), &hearsay);
        }
        if let Departure::Failed(blame) = &departure {
            self.raise_alarm(state, blame.clone());
        }
        self.watcher.peer_left(peer, departure);
    }

    /// Every rank passes it on once, so it gets round forwarders that are stopped or gone.
    fn raise_alarm(&self, state: &mut State, blame: Blame) {
        if !mem::replace(&mut state.is_alarmed, true) {
            if !self.topology.is_masking() {
                self.tell_all(&Note::Alarm(blame.clone()));
            }
            self.watcher.alarm(blame);
        }
    }

    fn serve(&self) {
        let mut present = self.watched.clone();
        while !self.stopping.load(Ordering::Acquire) {
            self.announce(false);
            if let Some(round) = self.state().round {
                for (to, remark) in self.watcher.remarks() {
                    self.route(to, &Note::Remark { round, from: self.rank, to, remark });
                }
            }
            let messages = self.messenger.receive(&present, POLL_INTERVAL);
            let handle = |(peer, message)| self.handle(peer, message, &mut present);
            if let Err(error) =
                messages.and_then(|messages| messages.into_iter().try_for_each(handle))
            {
                return self.lose_touch(&present, &error);
            }
        }
    }

    /// A rank that is not watched is reached through this rank's forwarder on its node.
    fn route(&self, to: usize, note: &Note) {
        let forwarder = || self.topology.forwarder(self.rank, self.topology.node_of(to));
        self.tell([self.watched.binary_search(&to).map_or_else(|_| forwarder(), |_| to)], note);
    }

    fn handle(&self, peer: usize, message: Message, present: &mut Vec<usize>) -> io::Result<()> {
        let state = &mut *self.state();
        let known = state.peers.get_mut(&peer).expect("only watched peers are asked");
        let is_rank = |rank: usize| rank < self.topology.ranks();
        match message {
            Message::Left(departure) => {
                present.retain(|&other| other != peer);
                known.left = Some(departure);
            }
            Message::Note(bytes) => match serde_json::from_slice(&bytes)? {
                Note::Stopped { round, blame } => known.stopped = Some((round, blame)),
                Note::Proposal(proposal) => {
                    let (last, inbox) =
                        (mem::replace(&mut known.proposal, proposal), mem::take(&mut known.inbox));
                    if !inbox.is_empty() {
                        known.unread = last.map(|last| (last, inbox));
                    }
                }
                Note::Abandoned(departure) => known.inbox.push_back(Message::Left(departure)),
                Note::Alarm(blame) => self.raise_alarm(state, blame),
                Note::Hearsay { rank, departure } => {
                    if is_rank(rank)
                        && !state.peers.contains_key(&rank)
                        && state.reported.insert(rank)
                    {
                        self.watcher.peer_left(rank, departure);
                    }
                }
                Note::Remark { round, from, to, remark } if to == self.rank => {
                    if state.round == Some(round) && is_rank(from) {
                        self.watcher.hear(from, remark);
                    }
                }
                note @ Note::Remark { to, .. } => self.tell([to], &note),
            },
            of_a_meeting => known.inbox.push_back(of_a_meeting),
        }
        self.review(state, peer);
        self.changed.notify_all();
        Ok(())
    }

    /// Without the channel a death would go unnoticed, so the group ends on both sides.
    fn lose_touch(&self, present: &[usize], error: &io::Error) {
        let cause = format!("its control channel failed: {error}");
        let departure = Departure::failed(self.rank, &cause);
        self.state().breakdown = Some(cause);
        self.messenger.say(present, &departure);
        for &peer in present {
            // This cannot fail.
            let _ = self.handle(peer, Message::Left(departure.clone()), &mut Vec::new());
        }
    }

    fn announce(&self, is_last: bool) {
        let mut state = self.state();
        if let Some(round) = state.round.filter(|_| !state.has_announced)
            && let Some(blame) = self.watcher.failure(is_last)
        {
            state.has_announced = true;
            self.tell_all(&Note::Stopped { round, blame });
        }
    }
}
