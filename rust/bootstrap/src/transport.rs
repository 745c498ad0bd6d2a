//! What a meeting and the control channel need from whatever carries their messages.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The largest encoded value that ranks exchange.
pub(crate) const MAX_VALUE_BYTES: usize = 16 << 20;

/// Causes are cut to this length, so that a farewell fits in a socket's buffer without a wait.
pub(crate) const MAX_CAUSE_BYTES: usize = 4096;

#[derive(Clone, Debug)]
pub(crate) enum Message {
    Value(Arc<[u8]>),
    Descriptor(Arc<OwnedFd>),
    /// The sender has received our descriptor.
    Receipt,
    /// The last message from a peer. Whatever follows it means nothing.
    Left(Farewell),
}

impl Message {
    pub(crate) fn describe(&self) -> &'static str {
        match self {
            Self::Value(_) => "a value",
            Self::Descriptor(_) => "a descriptor",
            Self::Receipt => "a receipt",
            Self::Left(_) => "a farewell",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Farewell {
    Closed,
    /// Supplied by the transport for a peer that vanished.
    Died,
    /// `culprit` is the sender, unless the sender only waited for the rank at fault.
    Failed {
        culprit: usize,
        cause: String,
    },
}

impl Farewell {
    pub(crate) fn failed(culprit: usize, cause: &str) -> Self {
        let cause = cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)].to_owned();
        Self::Failed { culprit, cause }
    }
}

/// Ordered, reliable messages between one rank and each of its peers.
///
/// Messages are taken only from the peers that the caller asks for, one at a time. So a departure
/// is never seen before what the peer sent ahead of it, and is not lost while nobody asks.
pub(crate) trait Transport: Send + Sync {
    /// Queues a message without waiting. Sending to a peer that has left does nothing.
    fn send(&self, peer: usize, message: &Message) -> io::Result<()>;

    /// The peers whose messages need further calls of `receive` to get under way.
    fn sending_to(&self) -> Vec<usize>;

    /// Waits for the next message of any of `peers`, which are in order, and returns at most one
    /// from each. May return nothing before the timeout.
    fn receive(&self, peers: &[usize], timeout: Duration) -> io::Result<Vec<(usize, Message)>>;

    /// A peer that has left, if any has, whatever it sent before. Only for a set-up, which that ends.
    fn departure(&self) -> io::Result<Option<(usize, Farewell)>>;

    /// Makes the current call of `receive`, and all later ones, return without waiting.
    fn interrupt(&self);

    /// Sends a farewell without waiting. A peer whom it does not reach sees a death.
    fn say(&self, peers: &[usize], farewell: &Farewell);
}

pub(crate) fn peers_of(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (0..ranks).filter(move |&peer| peer != rank)
}

/// Ignores poison: a rank that panics must still be able to tell its peers.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
