//! A group's calls in low-latency mode, for decoding.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use ferry_core::{Error, Result};
use ferry_executor::{CaptureGuard, LaunchContext};
use ferry_low_latency::{
    Call, LowLatencyCombine, LowLatencyDispatch, LowLatencyPlan, Slots, combine, dispatch,
};
use parking_lot::{Mutex, MutexGuard};

use crate::Group;
use crate::rank_state::RankState;

/// The calls begun so far, and the numbers of those that are not received yet.
#[derive(Default)]
pub struct Sequence(Mutex<(u64, BTreeSet<u64>)>);

impl Sequence {
    fn lock(&self) -> MutexGuard<'_, (u64, BTreeSet<u64>)> {
        self.0.lock()
    }

    /// After a recovery no call is in flight.
    pub fn clear(&self) {
        self.lock().1.clear();
    }
}

/// A low-latency call whose send half is queued. No kernel stays on the GPU for it meanwhile.
///
/// Dropping it queues the receive half too, since the peers count on that.
#[must_use = "dropping it receives at once"]
pub struct InFlight<'a, T> {
    /// `None` once received.
    call: Option<Call<'a, T>>,
    number: u64,
    state: Arc<RankState>,
    sequence: Arc<Sequence>,
}

impl<T> InFlight<'_, T> {
    /// Queues the receive half, which waits for the peers' send halves and writes the outputs. A
    /// graph must capture both halves or neither.
    ///
    /// Across nodes it also passes on what has come for the rank's node, and so waits for the other
    /// ranks of that node to queue the receive half of this call or a later one.
    pub fn receive(mut self) -> Result<T> {
        let call = self.call.take().expect("a call is received once");
        let result = self.finish(call)?;
        self.state.check().map(|()| result)
    }

    fn finish(&self, call: Call<T>) -> Result<T> {
        let _guard = CaptureGuard::take(self.state.window.device());
        self.sequence.lock().1.remove(&self.number);
        // The call was sized when it was sent.
        call.receive(&self.state.context(1))
    }
}

impl<T> Drop for InFlight<'_, T> {
    fn drop(&mut self) {
        if let Some(call) = self.call.take() {
            // A fault stays on record for the group's next call.
            let _ = self.finish(call);
        }
    }
}

impl<T> fmt::Debug for InFlight<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlight").field("number", &self.number).finish_non_exhaustive()
    }
}

impl Group {
    /// Sends each token to each of its experts, without a wait on the host. Ids are read as in
    /// [`Group::layout`].
    pub fn low_latency_dispatch(&mut self, request: LowLatencyDispatch) -> Result<LowLatencyPlan> {
        self.begin_call(|context, slots| dispatch(context, slots, request)?.run(context))
    }

    /// Brings the experts' rows back and sums them with their weights.
    pub fn low_latency_combine(&mut self, request: LowLatencyCombine) -> Result<()> {
        self.begin_call(|context, slots| combine(context, slots, request, false)?.run(context))
    }

    /// The send half of [`Group::low_latency_dispatch`], which waits for no peer.
    pub fn send_dispatch<'o>(
        &mut self,
        request: LowLatencyDispatch<'_, 'o>,
    ) -> Result<InFlight<'o, LowLatencyPlan>> {
        self.send(|context, slots| dispatch(context, slots, request))
    }

    /// The send half of [`Group::low_latency_combine`], which waits for no peer. Either all ranks
    /// split a combine or none.
    pub fn send_combine<'o>(
        &mut self,
        request: LowLatencyCombine<'_, 'o>,
    ) -> Result<InFlight<'o, ()>> {
        self.send(|context, slots| combine(context, slots, request, true))
    }

    fn send<'o, T>(
        &self,
        check: impl FnOnce(&LaunchContext, &Slots) -> Result<Call<'o, T>>,
    ) -> Result<InFlight<'o, T>> {
        let call = self.begin_call(|context, slots| {
            let mut call = check(context, slots)?;
            call.send(context).map(|()| call)
        })?;
        let (begun, unreceived) = &mut *self.sequence.lock();
        unreceived.insert(*begun);
        Ok(InFlight {
            call: Some(call),
            number: *begun,
            state: self.state.clone(),
            sequence: self.sequence.clone(),
        })
    }

    fn begin_call<T>(&self, begin: impl FnOnce(&LaunchContext, &Slots) -> Result<T>) -> Result<T> {
        self.call(|context| {
            let Some(slots) = &self.state.slots else {
                return Err(Error::invalid(
                    "the group",
                    "it was set up without `GroupOptions::low_latency`",
                ));
            };
            let (begun, unreceived) = &mut *self.sequence.lock();
            let limit = u64::from(slots.calls_in_flight);
            if unreceived.first().is_some_and(|oldest| oldest + limit <= *begun + 1) {
                return Err(Error::TooManyInFlight { limit: limit as usize });
            }
            let result = begin(context, slots)?;
            *begun += 1;
            Ok(result)
        })
    }
}
