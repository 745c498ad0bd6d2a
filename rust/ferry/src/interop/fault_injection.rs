//! Faults for Ferry's own tests.

use ferry_core::{Error, Result};

use crate::group::Group;
use crate::in_flight::OwnedInFlight;

/// Returns a function that makes this rank seem to die, since a rank that is a thread cannot be
/// killed. It acts at once, and any thread may call it.
pub fn killer(group: &Group) -> impl FnOnce() + Send + use<> {
    let (state, rank) = (group.state.clone(), group.rank());
    move || {
        state.threads.control.vanish();
        state.threads.link.iter().for_each(|link| link.connection.abandon());
        state.health.condemn(Error::Masked { rank });
    }
}

/// Queues the receive half of `call` twice. So do two replays of a graph that has only that half, if
/// the caller captured it without Ferry's knowledge.
pub fn receive_twice<T>(mut call: OwnedInFlight<T>) -> Result<T> {
    call.receive_early()?;
    call.receive()
}
