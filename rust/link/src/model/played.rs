//! Peers that are played, so that one rank can be timed alone.
//!
//! The whole group first makes a call for real. That leaves the peers' messages in the rank's wire
//! memory, and in the windows of its node. The rank then repeats the call alone, and only the signals
//! have to be played. A peer does what this rank does and at the same time: whenever this rank puts to
//! a peer, that peer makes the same kind of put to this rank, with the size that it really had.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ferry_core::{Topology, WireLayout, abi};
use parking_lot::Mutex;

use crate::driver::Put;

/// What a rank's link does with its peers' puts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Peers {
    /// It exchanges puts with them.
    #[default]
    Real,
    /// It also notes what they put.
    Rehearsing,
    /// It exchanges nothing, and plays what it has noted.
    Played,
}

/// Lets a rank's thread tell its proxy what the peers are.
#[derive(Clone, Default)]
pub struct PeersSwitch(Arc<Mutex<Peers>>);

impl PeersSwitch {
    /// No put may be under way.
    pub fn set(&self, peers: Peers) {
        *self.0.lock() = peers;
    }

    pub(super) fn get(&self) -> Peers {
        *self.0.lock()
    }
}

/// A peer's put to this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Incoming {
    pub peer: usize,
    pub signal: u32,
    pub bytes: u64,
}

/// What the real calls have shown of the peers.
#[derive(Clone)]
pub(super) struct Script {
    sizes: abi::Internode,
    ranks: u32,
    /// The peer of each connection.
    peers: Vec<usize>,
    /// By signal: the peer that raises it, its puts so far, and their bytes.
    heard: BTreeMap<u32, (usize, u64, u64)>,
    /// The signals that answer a put of this rank's.
    answers: BTreeSet<u32>,
}

impl Script {
    pub(super) fn new(rank: usize, topology: &Topology, layout: &WireLayout) -> Self {
        Self {
            sizes: layout.sizes,
            ranks: topology.ranks() as u32,
            peers: topology.forwarders(rank).chain(topology.sources(rank)).collect(),
            heard: BTreeMap::new(),
            answers: BTreeSet::new(),
        }
    }

    pub(super) fn record_own(&mut self, put: &Put) {
        self.answers.extend(self.answer_to(put));
    }

    pub(super) fn record_arrival(&mut self, peer: usize, put: &Put) {
        let (_, count, bytes) = self.heard.entry(put.signal).or_insert((peer, 0, 0));
        (*count, *bytes) = (*count + 1, *bytes + put.bytes);
    }

    /// What the peers put when this rank posts `put`.
    ///
    /// In a low-latency combine, a peer may have rows for this rank although this rank has none for it.
    /// It then returns them as the combine begins.
    pub(super) fn play(&self, put: &Put) -> impl Iterator<Item = Incoming> {
        let is_first = put.signal < self.sizes.return_signals && self.connection_of(put) == 0;
        let slot = (put.signal % abi::CONNECTION_SIGNALS).checked_sub(abi::SIGNAL_MESSAGE);
        let first =
            slot.filter(|_| is_first).map(|slot| self.sizes.return_signals + slot * self.ranks);
        let returns =
            first.into_iter().flat_map(|first| self.heard.range(first..first + self.ranks));
        let unprompted = returns.filter(|(signal, _)| !self.answers.contains(signal));
        let answer = self.answer_to(put).and_then(|signal| self.heard.get_key_value(&signal));
        (answer.into_iter().chain(unprompted)).map(|(&signal, &(peer, count, bytes))| Incoming {
            peer,
            signal,
            bytes: bytes / count,
        })
    }

    fn connection_of(&self, put: &Put) -> usize {
        (put.from / self.sizes.connection_bytes) as usize
    }

    /// The signal that the peer raises here with the same kind of put. A put to a forwarder is
    /// answered by that rank as a source, and the other way round.
    fn answer_to(&self, put: &Put) -> Option<u32> {
        if let Some(index) = put.signal.checked_sub(self.sizes.return_signals) {
            return Some(put.signal - index % self.ranks + put.peer as u32);
        }
        let is_other =
            |&index: &usize| self.peers[index] == put.peer && index != self.connection_of(put);
        let other = (0..self.peers.len()).find(is_other)? as u32;
        Some(other * abi::CONNECTION_SIGNALS + put.signal % abi::CONNECTION_SIGNALS)
    }
}
