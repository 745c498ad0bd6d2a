//! The messages of the set-up and the control channel, and the trait for what carries them.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use ferry_core::{Blame, Cause};
use serde::{Deserialize, Serialize};

use crate::sockets::mesh::Mesh;

/// The largest encoded value that ranks exchange.
pub(crate) const MAX_VALUE_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub(crate) enum Message {
    /// The JSON of a value in a collective step.
    Value(Arc<[u8]>),
    Descriptor(Arc<OwnedFd>),
    /// Acknowledges a descriptor. From the root of a collective step, it says instead that the root
    /// is alive and still waiting for other ranks.
    Ack,
    /// An encoded `Note` of the control channel.
    Note(Arc<[u8]>),
    /// The last message from a peer. Anything that follows it is ignored.
    Left(Departure),
}

impl Message {
    pub(crate) fn describe(&self) -> &'static str {
        match self {
            Self::Value(_) => "a value",
            Self::Descriptor(_) => "a descriptor",
            Self::Ack => "an acknowledgement",
            Self::Note(_) => "a note",
            Self::Left(_) => "a departure",
        }
    }
}

/// How a peer has left.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Departure {
    /// The peer closed its group.
    Closed,
    /// The peer's connection ended without a departure message.
    Died,
    /// The peer gave up. The rank at fault may be another one.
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

    /// The peers for which messages are still queued here. Only further calls of `receive` send
    /// those.
    fn sending_to(&self) -> Vec<usize>;

    /// Waits for the next message from any of `peers`, which must be sorted, and returns at most
    /// one from each. It may return nothing before the timeout.
    fn receive(&self, peers: &[usize], timeout: Duration) -> io::Result<Vec<(usize, Message)>>;

    /// Finds a peer that has left, skipping whatever that peer sent before. Only the set-up may
    /// call this, because there any departure is fatal and the skipped messages no longer matter.
    fn departure(&self) -> io::Result<Option<(usize, Departure)>>;

    /// Makes the current call of `receive`, and all later ones, return without waiting.
    fn interrupt(&self);

    /// Tells `peers`, without waiting, that this rank is leaving. A peer that the message does not
    /// reach sees [`Departure::Died`].
    fn send_departure(&self, peers: &[usize], departure: &Departure);

    /// Checks an accusation in the set-up against what is known of the paths to the peers.
    fn check_blame(&self, blame: Blame) -> Blame {
        blame
    }

    /// Whether `peer` is known to have answered no ping of the set-up for a whole timeout.
    fn is_cut(&self, _peer: usize) -> bool {
        false
    }

    /// After the set-up's last step, gives its messages a moment to arrive.
    fn linger(&self) {}

    /// The sockets that carry the messages, unless something else does.
    fn as_mesh(&self) -> Option<&Mesh> {
        None
    }
}

pub(crate) fn peers_of(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (0..ranks).filter(move |&peer| peer != rank)
}
