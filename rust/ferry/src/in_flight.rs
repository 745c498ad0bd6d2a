//! Low-latency calls that have been sent and not yet received.

use std::collections::BTreeSet;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use ferry_core::{Error, Result};
use ferry_executor::{CaptureGuard, Tensor};
use ferry_low_latency::SentCall;
use parking_lot::Mutex;

use crate::rank_state::RankState;

/// Numbers a rank's low-latency calls, and limits how far they run ahead of the oldest that is not
/// received. A call that ran further ahead would reuse that one's low-latency slot.
#[derive(Default)]
pub(crate) struct Sequence(Mutex<Calls>);

#[derive(Default)]
struct Calls {
    /// How many calls have begun, which is also the number of the last.
    begun: u64,
    unreceived: BTreeSet<u64>,
}

impl Sequence {
    /// Runs `begin` as the next call, unless the call `limit` before it is not received yet.
    pub fn begin<T>(&self, limit: u32, begin: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut calls = self.0.lock();
        let next = calls.begun + 1;
        if calls.unreceived.first().is_some_and(|oldest| oldest + u64::from(limit) <= next) {
            return Err(Error::TooManyInFlight { limit: limit as usize });
        }
        let result = begin()?;
        calls.begun = next;
        Ok(result)
    }

    /// Forgets the calls in flight, which a recovery makes void.
    pub fn clear(&self) {
        self.0.lock().unreceived.clear();
    }

    /// How many calls have been sent and not received.
    pub fn in_flight(&self) -> usize {
        self.0.lock().unreceived.len()
    }

    /// Records that the last call is in flight, and returns its number.
    fn mark_sent(&self) -> u64 {
        let Calls { begun, unreceived } = &mut *self.0.lock();
        unreceived.insert(*begun);
        *begun
    }

    fn mark_received(&self, number: u64) {
        self.0.lock().unreceived.remove(&number);
    }
}

/// A low-latency call whose send half is queued. No kernel stays on the GPU for it until
/// [`InFlight::receive`], so other work can use every SM while the tokens travel.
///
/// It borrows the tensors that the receive half uses. Dropping it queues the receive half too,
/// because the peers count on that half being run.
#[must_use = "dropping it receives at once"]
pub struct InFlight<'a, T> {
    call: OwnedInFlight<T>,
    outputs: PhantomData<&'a Tensor>,
}

impl<T> InFlight<'_, T> {
    pub(crate) fn new(call: OwnedInFlight<T>) -> Self {
        Self { call, outputs: PhantomData }
    }

    /// Queues the receive half, which waits for the peers' send halves and writes the outputs. A
    /// graph must capture both halves or neither.
    ///
    /// Across nodes, the receive half also forwards the tokens that have arrived for the other
    /// ranks of this node. It therefore waits for those ranks to queue the receive half of this
    /// call or of a later one.
    pub fn receive(mut self) -> Result<T> {
        self.call.receive_and_check()
    }
}

/// The borrow lasts until the call is received or dropped, so an output cannot be read too early:
///
/// ```compile_fail,E0502
/// # use ferry::{Group, LowLatencyDispatch, Result, Tensor};
/// # fn step(group: &mut Group, x: &Tensor, ids: &Tensor, mut output: Tensor) -> Result<()> {
/// let _call = group.send_dispatch(LowLatencyDispatch::new(x, ids, 8, &mut output))?;
/// output.read::<f32>()?;
/// # Ok(())
/// # }
/// ```
impl<T> Drop for InFlight<'_, T> {
    // The field's own destructor receives the call. Without this one the borrow would end earlier.
    fn drop(&mut self) {}
}

impl<T> fmt::Debug for InFlight<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlight").field("number", &self.call.number).finish_non_exhaustive()
    }
}

/// An [`InFlight`] that borrows nothing, for callers whose objects have no Rust lifetimes.
///
/// It keeps the memory of Ferry's own tensors allocated. Memory from
/// [`Device::wrap`](crate::Device::wrap) stays the caller's to keep, as that function requires.
/// Nothing stops the caller from reading an output too early, before the receive half has written
/// it.
#[must_use = "dropping it receives at once"]
pub struct OwnedInFlight<T> {
    /// `None` once received.
    call: Option<SentCall<T>>,
    number: u64,
    state: Arc<RankState>,
    sequence: Arc<Sequence>,
}

impl<T> OwnedInFlight<T> {
    /// `call` must be the last that `sequence` has begun.
    pub(crate) fn new(call: SentCall<T>, state: Arc<RankState>, sequence: Arc<Sequence>) -> Self {
        Self { call: Some(call), number: sequence.mark_sent(), state, sequence }
    }

    /// As [`InFlight::receive`].
    pub fn receive(mut self) -> Result<T> {
        self.receive_and_check()
    }

    /// Queues the receive half, and leaves the call to be received again.
    pub(crate) fn receive_early(&mut self) -> Result<()> {
        let _guard = CaptureGuard::take(self.state.window.device());
        self.call.as_mut().map_or(Ok(()), |call| call.queue_receive(&self.state.context(1)))
    }

    fn receive_and_check(&mut self) -> Result<T> {
        let call = self.call.take().expect("a call is received once");
        let result = self.queue_receive(call)?;
        self.state.check().map(|()| result)
    }

    fn queue_receive(&self, call: SentCall<T>) -> Result<T> {
        let _guard = CaptureGuard::take(self.state.window.device());
        self.sequence.mark_received(self.number);
        // The grid was chosen when the call was sent, so the SM budget given here is not used.
        call.receive(&self.state.context(1))
    }
}

impl<T> Drop for OwnedInFlight<T> {
    fn drop(&mut self) {
        if let Some(call) = self.call.take() {
            // A fault stays on record, and the group's next call returns it.
            let _ = self.queue_receive(call);
        }
    }
}
