//! What a meeting and the control channel need from whatever carries their messages.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use ferry_core::{Blame, Cause};
use serde::{Deserialize, Serialize};

/// The largest encoded value that ranks exchange.
pub(crate) const MAX_VALUE_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub(crate) enum Message {
    Value(Arc<[u8]>),
    Descriptor(Arc<OwnedFd>),
    /// The sender has received our descriptor.
    Receipt,
    /// The control channel's own.
    Note(Arc<[u8]>),
    /// The last message from a peer. Whatever follows it means nothing.
    Left(Departure),
}

impl Message {
    pub(crate) fn describe(&self) -> &'static str {
        match self {
            Self::Value(_) => "a value",
            Self::Descriptor(_) => "a descriptor",
            Self::Receipt => "a receipt",
            Self::Note(_) => "a note",
            Self::Left(_) => "a farewell",
        }
    }
}

/// How a peer has left.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Departure {
    /// It said goodbye.
    Closed,
    /// Its connection ended without a word.
    Died,
    /// It has given up, perhaps for another's fault.
    Failed(Blame),
}

impl Departure {
    pub(crate) fn failed(rank: usize, cause: &str) -> Self {
        Self::Failed(Blame::failed(rank, cause))
    }

    /// Who is at fault if a call needed `peer`.
    pub fn blame(self, peer: usize) -> Blame {
        match self {
            Self::Closed => Blame { rank: peer, cause: Cause::Closed },
            Self::Died => Blame { rank: peer, cause: Cause::Died },
            Self::Failed(blame) => blame,
        }
    }
}

/// Ordered, reliable messages between one rank and each of its peers.
///
/// Messages are taken only from the peers that the caller asks for, one at a time. So a departure
/// is never seen before what the peer sent ahead of it, and is not lost while nobody asks.
pub(crate) trait Messenger: Send + Sync {
    /// Queues a message without waiting. Sending to a peer that has left does nothing.
    fn send(&self, peer: usize, message: &Message) -> io::Result<()>;

    /// The peers whose messages need further calls of `receive` to get under way.
    fn sending_to(&self) -> Vec<usize>;

    /// Waits for the next message of any of `peers`, which are in order, and returns at most one
    /// from each. May return nothing before the timeout.
    fn receive(&self, peers: &[usize], timeout: Duration) -> io::Result<Vec<(usize, Message)>>;

    /// A peer that has left, if any has, whatever it sent before. Only for a set-up, which that ends.
    fn departure(&self) -> io::Result<Option<(usize, Departure)>>;

    /// Makes the current call of `receive`, and all later ones, return without waiting.
    fn interrupt(&self);

    /// Sends a farewell without waiting. A peer whom it does not reach sees a death.
    fn say(&self, peers: &[usize], farewell: &Departure);
}

pub(crate) fn peers_of(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (0..ranks).filter(move |&peer| peer != rank)
}
