//! A meeting: collective steps that the ranks of a running group take on their hosts, as when they
//! suspend or resume it.
//!
//! Its messages travel over the control channel. A rank has no connection to most ranks of other
//! nodes, so its forwarder there passes them on. Unlike a recovery, a meeting keeps the membership.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::bootstrap::Bootstrap;
use crate::control::{Channel, Control, Note, State};
use crate::messenger::{Departure, Message, Messenger};

/// A [`Message`] inside a note.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Parcel {
    Value(String),
    Ack,
    /// The sender's next descriptor belongs to the meeting. Only ranks of one node exchange those.
    DescriptorFollows,
}

/// What the control channel's thread has received for meetings.
#[derive(Default)]
pub(crate) struct Meetings {
    /// How many meetings this rank has begun in the current round.
    begun: u64,
    /// The unread messages, by round and sender. A peer may be a round ahead of this rank.
    inboxes: BTreeMap<(u64, usize), VecDeque<Message>>,
    /// The peers that have announced a descriptor, each with its round.
    announced: BTreeMap<usize, u64>,
    /// The ranks of the whole group that have left the current round.
    departures: BTreeMap<usize, Departure>,
}

impl Meetings {
    pub(crate) fn begin_round(&mut self, round: u64) {
        (self.begun, self.departures) = Default::default();
        self.inboxes.retain(|key, _| key.0 >= round);
    }

    /// Keeps a descriptor that an old process has announced from being awaited of a new one.
    pub(crate) fn forget(&mut self, rank: usize) {
        self.announced.remove(&rank);
    }

    pub(crate) fn note_departure(&mut self, rank: usize, departure: Departure) {
        self.departures.insert(rank, departure);
    }

    pub(crate) fn deliver(&mut self, round: u64, from: usize, parcel: Parcel) {
        match parcel {
            Parcel::Value(json) => self.push(round, from, Message::Value(json.into_bytes().into())),
            Parcel::Ack => self.push(round, from, Message::Ack),
            Parcel::DescriptorFollows => _ = self.announced.insert(from, round),
        }
    }

    pub(crate) fn awaits_descriptor(&self, peer: usize) -> bool {
        self.announced.contains_key(&peer)
    }

    pub(crate) fn deliver_descriptor(&mut self, peer: usize, fd: Arc<OwnedFd>) {
        if let Some(round) = self.announced.remove(&peer) {
            self.push(round, peer, Message::Descriptor(fd));
        }
    }

    fn push(&mut self, round: u64, from: usize, message: Message) {
        self.inboxes.entry((round, from)).or_default().push_back(message);
    }
}

impl Control {
    /// Begins a meeting of the ranks that are not masked, all of which must call this.
    ///
    /// The meeting ends with [`Bootstrap::finish`]. If a step fails instead, the watcher must
    /// report a failure, because only its announcement tells the peers.
    pub fn meet(&self) -> Bootstrap {
        let (channel, mut state) = (&self.channel, self.channel.state());
        let round =
            state.round.expect("a rank that is recovering or masked has failed, and meets nobody");
        state.meetings.begun += 1;
        let label = format_args!("{round}.{}", state.meetings.begun);
        let courier = Courier { channel: channel.clone(), round };
        channel.new_bootstrap(&state, label, courier, &state.masked)
    }
}

/// The messenger of a meeting's bootstrap.
struct Courier {
    channel: Arc<Channel>,
    round: u64,
}

impl Courier {
    /// Why nothing more will come from `peer`: it has left, or the rank that passes its messages on
    /// has. Either departure arrives after those messages.
    fn end_of(&self, state: &State, peer: usize) -> Option<Departure> {
        let (topology, departures) = (&self.channel.topology, &state.meetings.departures);
        departures.get(&peer).cloned().or_else(|| {
            let forwarder = topology.forwarder(peer, topology.node_of(self.channel.rank));
            let departure = departures.get(&forwarder).filter(|_| !state.peers.contains_key(&peer));
            Some(Departure::Failed(departure?.clone().blame(forwarder)))
        })
    }
}

impl Messenger for Courier {
    fn send(&self, peer: usize, message: &Message) -> io::Result<()> {
        let parcel = match message {
            Message::Value(json) => Parcel::Value(String::from_utf8_lossy(json).into_owned()),
            Message::Ack => Parcel::Ack,
            Message::Descriptor(_) => Parcel::DescriptorFollows,
            Message::Note(_) | Message::Left(_) => unreachable!("no step sends one"),
        };
        let (round, from) = (self.round, self.channel.rank);
        self.channel.route(peer, &Note::Parcel { round, from, to: peer, parcel });
        match message {
            Message::Descriptor(_) => self.channel.messenger.send(peer, message),
            _ => Ok(()),
        }
    }

    fn sending_to(&self) -> Vec<usize> {
        Vec::new()
    }

    fn receive(&self, peers: &[usize], timeout: Duration) -> io::Result<Vec<(usize, Message)>> {
        let mut messages = Vec::new();
        let has_none = |state: &mut State| {
            messages.extend(peers.iter().filter_map(|&peer| {
                let inbox = state.meetings.inboxes.get_mut(&(self.round, peer));
                let next = inbox.and_then(VecDeque::pop_front);
                Some((peer, next.or_else(|| self.end_of(state, peer).map(Message::Left))?))
            }));
            messages.is_empty()
        };
        self.channel.changed.wait_while_for(&mut self.channel.state(), has_none, timeout);
        Ok(messages)
    }

    fn departure(&self) -> io::Result<Option<(usize, Departure)>> {
        let state = self.channel.state();
        Ok(state.meetings.departures.first_key_value().map(|(rank, how)| (*rank, how.clone())))
    }

    fn interrupt(&self) {}

    /// The control channel announces the failure instead.
    fn send_departure(&self, _: &[usize], _: &Departure) {}
}
