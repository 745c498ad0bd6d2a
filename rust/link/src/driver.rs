//! The data path of a link with a proxy: what the proxy calls to send puts and to learn of them.

use std::time::Duration;

use ferry_core::Result;
use ferry_executor::{Device, WireMemory};

use crate::doorbell::Doorbell;

/// A copy from this rank's wire memory to a peer's, followed by a signal there. Both ranges are in
/// bounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Put {
    /// The put's sequence number on this rank, which [`Event::Sent`] reports.
    pub number: u64,
    /// The rank that it goes to.
    pub peer: usize,
    /// The offset in this rank's wire memory.
    pub from: u64,
    /// The offset in the peer's wire memory.
    pub to: u64,
    /// The length, which may be 0.
    pub bytes: u64,
    /// The index of the peer's signal.
    pub signal: u32,
    /// Whether it must arrive after every put that has been reported as sent. Such a put has no
    /// bytes.
    pub is_in_order: bool,
}

/// What [`Driver::poll`] reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Event {
    /// The bytes of the put with this number may be reused. A put may be reported more than once.
    ///
    /// Unless [`Driver::reports_ends`] is true, the put must also have arrived, so that the peer's
    /// next `poll` finds it. Otherwise the peer could miss the last puts of a rank that leaves.
    Sent(u64),
    /// All bytes of a peer's put are in place, so its signal may be raised.
    Arrived { peer: usize, signal: u32 },
    /// The peer has closed a connection, and all that it sent on it has arrived. `is_last` says
    /// that it has no other connection to this rank.
    Ended { peer: usize, is_last: bool },
    /// Puts have reached this rank that a later poll will report, so no peer counts as gone yet.
    Busy,
    /// Puts to or from the peer are lost.
    Broken { peer: usize, cause: String },
}

/// A rank's connections to its peers over one link. One thread drives it.
pub trait Driver: Send {
    /// Queues a put, and never waits, however many are queued. The put starts in the next `poll` at
    /// the latest.
    fn post(&mut self, put: Put);

    /// Makes all the progress that needs no waiting, and appends what has happened to `events`.
    fn poll(&mut self, events: &mut Vec<Event>);

    /// Sleeps until `poll` may have something to do, or the doorbell rings. It may return early.
    fn wait(&mut self, doorbell: &Doorbell, timeout: Duration);

    /// Whether a peer's leaving shows as [`Event::Ended`]. If it does not, every put that a peer
    /// has seen as sent must have arrived already, so that the next `poll` finds it.
    fn reports_ends(&self) -> bool {
        false
    }
}

/// The connections that a [`Driver`] is to have.
pub struct Request<'a> {
    /// The rank's device.
    pub device: &'a Device,
    /// The ranks to connect to, in ascending order.
    pub peers: &'a [usize],
    /// The peers on this rank's rail: those that normal mode sends its large puts to, or gets them
    /// from.
    pub rail: &'a [usize],
    /// The size of the wire memory to allocate.
    pub wire_bytes: usize,
    /// Wakes the thread that will poll the driver.
    pub doorbell: &'a Doorbell,
    /// How long the peers wait in each step of the bootstrap.
    pub timeout: Duration,
    /// In a recovery, the wire memory to use again, because kernels know its address.
    pub wire: Option<&'a WireMemory>,
}

impl Request<'_> {
    /// The wire memory for a link that cannot reach the GPU's memory.
    pub(crate) fn wire_on_host(&self) -> Result<WireMemory> {
        self.wire.cloned().map_or_else(|| WireMemory::on_host(self.device, self.wire_bytes), Ok)
    }
}
