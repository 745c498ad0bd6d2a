//! The control channel of a running group: who has left, and why.
//!
//! Each rank watches, and so has a connection to, the ranks of its node and of its rail. When a
//! remote rank leaves, its forwarder on each node tells the rest of that node, so every rank hears
//! of every other exactly once. With masking on, any forwarder may be lost, so each rank watches
//! all others.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

use ferry_core::{Blame, Cause, Result, Topology};
use ferry_membership::{Config, Membership, Phase, ProbeMessage, Proposal, Stalls};
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::admission::{Arrivals, Door};
use crate::bootstrap::Bootstrap;
use crate::host::{Place, number_hosts};
use crate::meeting::{Meetings, Parcel};
use crate::messenger::{Departure, Message, Messenger, peers_of};

/// How often the thread polls the watcher. It must poll, because a kernel cannot wake a thread.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// What the control channel's thread reports to, and asks about the state of the rank's kernels. No
/// method may block, or use the [`Control`].
pub trait Watcher: Send + Sync {
    /// Called once for each peer that leaves, and again only after a recovery.
    fn peer_left(&self, rank: usize, departure: Departure);

    /// Whether this rank has failed, and who is at fault. It is polled about every 20 ms, and the
    /// first failure is announced to all peers. `is_last` says that it will not be polled again.
    fn failure(&self, is_last: bool) -> Option<Blame>;

    /// Called with the first failure that this rank hears of, which may be anywhere in the group.
    fn alarm(&self, blame: Blame);

    /// Takes a message from the [`StallProbe`](ferry_membership::StallProbe) of `peer`.
    fn hear(&self, peer: usize, message: ProbeMessage);

    /// The messages that this rank's stall probe wants sent, each with its destination. It is
    /// polled as often as `failure`.
    fn probe_messages(&self) -> Vec<(usize, ProbeMessage)>;

    /// Called when the others go on without this rank. A rank that is in a recovery learns that
    /// from its vote instead.
    fn masked(&self);

    /// Whether a call is held up, so that the paths to the peers should be pinged.
    fn is_held_up(&self) -> bool;

    /// Takes what those pings have found. It comes before any failure that it may bear on.
    fn note_stalls(&self, stalls: Stalls);
}

/// A message of the control channel. Rounds number the group's memberships: the first is 0, and
/// each recovery begins a later one.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// The sender makes no more calls in this round.
    Stopped { round: u64, blame: Blame },
    /// The first failure that the sender has heard of.
    Alarm(Blame),
    /// A remote rank whose forwarder the sender is has left.
    Hearsay { rank: usize, departure: Departure },
    /// A message between two stall probes, which a forwarder may have to pass on.
    ProbeMessage { round: u64, from: usize, to: usize, message: ProbeMessage },
    /// A message between two memberships. The messages of a recovery's bootstrap belong to the
    /// proposal in the last report before them.
    Membership(ferry_membership::Message),
    /// The sender has left the bootstrap of a recovery.
    Abandoned(Departure),
    /// A message of a meeting, which a forwarder may have to pass on.
    Parcel { round: u64, from: usize, to: usize, parcel: Parcel },
}

/// What is known of a watched peer.
#[derive(Default)]
pub(crate) struct Peer {
    /// How the peer has left, once its connection has ended.
    pub(crate) left: Option<Departure>,
    /// The round in which the peer last stopped making calls, and who was at fault.
    stopped: Option<(u64, Blame)>,
    /// The peer's messages for the bootstrap of its latest proposal.
    pub(crate) inbox: VecDeque<Message>,
    /// Its messages for an earlier proposal's bootstrap, which this rank may have yet to finish.
    pub(crate) unread: Option<(Proposal, VecDeque<Message>)>,
}

pub(crate) struct State {
    pub(crate) membership: Membership,
    /// The current round. It is `None` during a recovery, and once this rank is masked.
    pub(crate) round: Option<u64>,
    /// The ranks that are masked in that round.
    pub(crate) masked: BTreeSet<usize>,
    pub(crate) peers: BTreeMap<usize, Peer>,
    /// The ranks whose departure the watcher has been told of in this round.
    pub(crate) reported: BTreeSet<usize>,
    /// Whether the peers have been told of this rank's failure in this round.
    pub(crate) has_announced: bool,
    /// Whether the watcher's `alarm` has been called in this round.
    pub(crate) is_alarmed: bool,
    pub(crate) meetings: Meetings,
    /// Where each rank runs. A newcomer may change that.
    pub(crate) places: Vec<Place>,
    /// Connections to newcomers, until the channel's thread has taken them over.
    pub(crate) arrivals: Option<Arrivals>,
    /// Why the channel itself has failed.
    pub(crate) breakdown: Option<String>,
}

/// What a [`Control`] shares with its thread.
pub(crate) struct Channel {
    pub(crate) rank: usize,
    pub(crate) topology: Topology,
    /// The settings of the first set-up, from which each recovery makes its bootstrap.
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
/// Dropping it announces the watcher's failure if there is one, and tells the peers that this rank
/// has closed. That never waits for a peer, and the watcher is not called afterwards.
pub struct Control {
    pub(crate) channel: Arc<Channel>,
    /// Open once this rank has invited a newcomer.
    pub(crate) door: Mutex<Option<Door>>,
    thread: Option<JoinHandle<()>>,
}

/// The peers that `rank` watches, sorted.
fn watched_by(rank: usize, topology: &Topology) -> Vec<usize> {
    let rail = topology.rail(rank);
    let is_near = |peer: &usize| {
        topology.node_of(*peer) == topology.node_of(rank) || rail.binary_search(peer).is_ok()
    };
    peers_of(rank, topology.ranks()).filter(|peer| topology.is_masking() || is_near(peer)).collect()
}

impl Bootstrap {
    /// Ends the set-up, unless it has failed on any rank, and starts the control channel's thread.
    /// With `needs_majority`, only the larger side of a split recovers.
    pub fn into_control(
        self,
        topology: &Topology,
        needs_majority: bool,
        watcher: Arc<dyn Watcher>,
    ) -> Result<Control> {
        let config = self.membership_config(topology, needs_majority);
        let (watched, absent) = (config.peers.clone(), self.absent().keys().copied().collect());
        let membership = Membership::without(config, absent, Instant::now());
        self.hand_over(watched, |bootstrap, messenger| {
            let first_bootstrap = bootstrap.successor(0, None, Vec::new());
            Control::start(first_bootstrap, topology, membership, messenger, watcher)
        })
    }

    pub(crate) fn membership_config(&self, topology: &Topology, needs_majority: bool) -> Config {
        let (rank, hosts, timeout) = (self.rank(), number_hosts(self.places()), self.timeout());
        Config { rank, hosts, peers: watched_by(rank, topology), timeout, needs_majority }
    }
}

impl Control {
    pub(crate) fn start(
        first_bootstrap: Bootstrap,
        topology: &Topology,
        membership: Membership,
        messenger: Arc<dyn Messenger>,
        watcher: Arc<dyn Watcher>,
    ) -> io::Result<Self> {
        let rank = first_bootstrap.rank();
        let watched = watched_by(rank, topology);
        let is_missing = |peer| messenger.as_mesh().is_some_and(|mesh| !mesh.reaches(peer));
        let peer = |&rank: &usize| {
            (rank, Peer { left: is_missing(rank).then_some(Departure::Died), ..Peer::default() })
        };
        let (reported, has_announced, is_alarmed, meetings, arrivals, breakdown) =
            Default::default();
        let state = State {
            round: (membership.own().phase == Phase::Running).then_some(0),
            masked: membership.own().proposal.masked.clone(),
            membership,
            peers: watched.iter().map(peer).collect(),
            reported,
            has_announced,
            is_alarmed,
            meetings,
            places: first_bootstrap.places().to_vec(),
            arrivals,
            breakdown,
        };
        let channel = Arc::new(Channel {
            rank,
            topology: topology.clone(),
            first_bootstrap,
            watched,
            messenger,
            watcher,
            state: Mutex::new(state),
            changed: Condvar::new(),
            stopping: AtomicBool::new(false),
        });
        let served = channel.clone();
        let thread = thread::Builder::new()
            .name("ferry-control".to_owned())
            .spawn(move || served.serve())?;
        Ok(Self { channel, door: Mutex::default(), thread: Some(thread) })
    }

    /// Announces the watcher's failure now, so that the process may exit without seeming at fault.
    pub fn announce(&self) {
        self.channel.announce(true);
    }

    /// For fault injection among threads: the peers take this rank for dead, and it takes them so.
    pub fn vanish(&self) {
        self.channel.messenger.send_departure(&self.channel.watched, &Departure::Died);
        self.channel.lose(&self.channel.watched, &Departure::Died);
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
        self.channel.messenger.send_departure(&self.channel.watched, &Departure::Closed);
    }
}

impl Channel {
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Sends `note` to `peers`. Errors are ignored, because a peer that cannot be reached sees its
    /// own connection fail.
    pub(crate) fn tell(&self, peers: impl IntoIterator<Item = usize>, note: &Note) {
        let message = Message::Note(serde_json::to_vec(note).expect("a note is plain data").into());
        peers.into_iter().for_each(|peer| _ = self.messenger.send(peer, &message));
    }

    pub(crate) fn tell_all(&self, note: &Note) {
        self.tell(self.watched.iter().copied(), note);
    }

    /// If `peer` has left the current round, tells the watcher, and as the peer's forwarder also
    /// the rest of this node. It does so once in a round.
    pub(crate) fn review(&self, state: &mut State, peer: usize) {
        let Some(round) = state.round.filter(|_| !state.masked.contains(&peer)) else { return };
        let Peer { left, stopped, .. } = &state.peers[&peer];
        let stopped = stopped.clone().filter(|stopped| stopped.0 == round).map(|stopped| stopped.1);
        let has_moved_on = state.membership.report_of(peer).proposal.round > round;
        let recovering = has_moved_on.then(|| match state.membership.own().phase {
            Phase::Out => Blame { rank: self.rank, cause: Cause::Masked },
            _ => Blame { rank: peer, cause: Cause::Recovering },
        });
        let Some(departure) = stopped.or(recovering).map(Departure::Failed).or(left.clone()) else {
            return;
        };
        if !state.reported.insert(peer) {
            return;
        }
        let node = self.topology.node_of(self.rank);
        if !self.topology.is_masking() && self.topology.forwarder(peer, node) == self.rank {
            let node_ranks = self.topology.ranks_in(node).iter().copied();
            let hearsay = Note::Hearsay { rank: peer, departure: departure.clone() };
            self.tell(node_ranks.filter(|&rank| rank != self.rank), &hearsay);
        }
        if let Departure::Failed(blame) = &departure {
            self.raise_alarm(state, blame.clone());
        }
        self.report(state, peer, departure);
    }

    fn report(&self, state: &mut State, peer: usize, departure: Departure) {
        state.meetings.note_departure(peer, departure.clone());
        self.watcher.peer_left(peer, departure);
    }

    /// Tells the watcher of the first failure in the group. Every rank passes the alarm on once, so
    /// it spreads even if some forwarders are stopped or gone.
    fn raise_alarm(&self, state: &mut State, blame: Blame) {
        if !mem::replace(&mut state.is_alarmed, true) {
            if !self.topology.is_masking() {
                self.tell_all(&Note::Alarm(blame.clone()));
            }
            self.watcher.alarm(blame);
        }
    }

    fn serve(&self) {
        while !self.stopping.load(Ordering::Acquire) {
            self.take_over_arrivals();
            self.announce(false);
            if let Some(round) = self.state().round {
                for (to, message) in self.watcher.probe_messages() {
                    self.route(to, &Note::ProbeMessage { round, from: self.rank, to, message });
                }
            }
            let present = self.connected();
            let messages = self.messenger.receive(&present, POLL_INTERVAL);
            if let Err(error) = messages.and_then(|messages| self.handle_all(messages)) {
                return self.lose_touch(&present, &error);
            }
        }
    }

    /// The watched peers whose connections have not ended.
    fn connected(&self) -> Vec<usize> {
        let state = self.state();
        state.peers.iter().filter(|(_, peer)| peer.left.is_none()).map(|(&rank, _)| rank).collect()
    }

    /// A bootstrap among the ranks that are not in `masked`, with the settings of the first.
    pub(crate) fn new_bootstrap(
        &self,
        state: &State,
        label: impl fmt::Display,
        messenger: impl Messenger + 'static,
        masked: &BTreeSet<usize>,
    ) -> Bootstrap {
        let present = (0..self.topology.ranks()).filter(|rank| !masked.contains(rank)).collect();
        let mut bootstrap =
            self.first_bootstrap.successor(label, Some(Arc::new(messenger)), present);
        bootstrap.places.clone_from(&state.places);
        bootstrap
    }

    /// A rank that is not watched is reached through this rank's forwarder on its node.
    pub(crate) fn route(&self, to: usize, note: &Note) {
        let forwarder = || self.topology.forwarder(self.rank, self.topology.node_of(to));
        self.tell([self.watched.binary_search(&to).map_or_else(|_| forwarder(), |_| to)], note);
    }

    /// Lets the membership act on what it has been told, and on the time.
    pub(crate) fn drive(&self, state: &mut State) {
        let send = |peer, message: &ferry_membership::Message| {
            self.tell([peer], &Note::Membership(message.clone()))
        };
        let before = state.membership.own().phase;
        state.membership.poll(Instant::now(), send);
        if (before, state.membership.own().phase) == (Phase::Running, Phase::Out) {
            self.watcher.masked();
        }
    }

    fn handle_all(&self, messages: Vec<(usize, Message)>) -> io::Result<()> {
        let state = &mut *self.state();
        let senders: Vec<usize> = messages.iter().map(|(peer, _)| *peer).collect();
        for (peer, message) in messages {
            self.handle(state, peer, message)?;
        }
        if self.watcher.is_held_up() {
            state.membership.handle_wait();
        }
        self.drive(state);
        self.watcher.note_stalls(state.membership.stalls());
        senders.into_iter().for_each(|peer| self.review(state, peer));
        self.changed.notify_all();
        Ok(())
    }

    fn handle(&self, state: &mut State, peer: usize, message: Message) -> io::Result<()> {
        let known = state.peers.get_mut(&peer).expect("only watched peers are asked");
        let is_rank = |rank: usize| rank < self.topology.ranks();
        match message {
            Message::Left(departure) => {
                state.membership.handle_departure(peer, departure != Departure::Died);
                known.left = Some(departure);
            }
            Message::Note(bytes) => match serde_json::from_slice(&bytes)? {
                Note::Stopped { round, blame } => known.stopped = Some((round, blame)),
                Note::Membership(message) => {
                    let last = &state.membership.report_of(peer).proposal;
                    if let ferry_membership::Message::Report(next) = &message
                        && next.proposal != *last
                        && !known.inbox.is_empty()
                    {
                        known.unread = Some((last.clone(), mem::take(&mut known.inbox)));
                    }
                    state.membership.handle_message(peer, message);
                }
                Note::Abandoned(departure) => known.inbox.push_back(Message::Left(departure)),
                Note::Alarm(blame) => self.raise_alarm(state, blame),
                Note::Hearsay { rank, departure } => {
                    if is_rank(rank)
                        && !state.peers.contains_key(&rank)
                        && state.reported.insert(rank)
                    {
                        self.report(state, rank, departure);
                    }
                }
                Note::ProbeMessage { round, from, to, message } if to == self.rank => {
                    if state.round == Some(round) && is_rank(from) {
                        self.watcher.hear(from, message);
                    }
                }
                Note::Parcel { round, from, to, parcel } if to == self.rank => {
                    state.meetings.deliver(round, from, parcel)
                }
                note @ (Note::ProbeMessage { to, .. } | Note::Parcel { to, .. }) => {
                    self.tell([to], &note)
                }
            },
            Message::Descriptor(fd) if state.meetings.awaits_descriptor(peer) => {
                state.meetings.deliver_descriptor(peer, fd)
            }
            of_a_recovery => known.inbox.push_back(of_a_recovery),
        }
        Ok(())
    }

    /// Without the channel a death would go unnoticed, so the group ends on both sides.
    fn lose_touch(&self, present: &[usize], error: &io::Error) {
        let cause = format!("its control channel failed: {error}");
        let departure = Departure::failed(self.rank, &cause);
        self.state().breakdown = Some(cause);
        self.messenger.send_departure(present, &departure);
        self.lose(present, &departure);
    }

    /// Acts as if all of `peers` had left.
    fn lose(&self, peers: &[usize], departure: &Departure) {
        let messages = peers.iter().map(|&peer| (peer, Message::Left(departure.clone())));
        // Handling a departure cannot fail.
        let _ = self.handle_all(messages.collect());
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
