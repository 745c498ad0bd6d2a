//! What a proxy needs from whatever carries its puts.

use std::time::Duration;

use crate::doorbell::Doorbell;

/// Bytes of this rank's wire memory for a peer's. Both ranges are in bounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Put {
    /// Its place among the rank's commands.
    pub number: u64,
    pub peer: usize,
    pub from: u64,
    pub to: u64,
    pub bytes: u64,
    pub signal: u32,
    /// Whether it must arrive after all that have been reported as sent. Such a put has no bytes.
    pub is_in_order: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// This put's bytes may be reused. It may be reported more than once.
    Sent(u64),
    /// All bytes of a peer's put are in place.
    Arrived { peer: usize, signal: u32 },
    /// The peer has closed a connection, after all that it sent on it.
    Ended { peer: usize, is_last: bool },
    /// Puts to or from the peer are lost.
    Broken { peer: usize, cause: String },
}

pub trait Driver: Send {
    /// Takes any number of puts, without a wait. They get under way in the next `poll` at the latest.
    fn post(&mut self, put: Put);

    /// Does what can be done at once.
    fn poll(&mut self, events: &mut Vec<Event>);

    /// Sleeps until `poll` may have something to do, or the doorbell rings. It may return early.
    fn wait(&mut self, doorbell: &Doorbell, timeout: Duration);

    /// Whether a peer's leaving shows as [`Event::Ended`]. If not, what a peer has seen as sent has
    /// arrived, and the next `poll` finds it.
    fn reports_ends(&self) -> bool {
        false
    }
}
