//! Faults for Ferry's own tests, in which ranks are threads and so cannot be killed.

use ferry_core::Error;

use crate::group::Group;

/// Returns a function that makes this rank seem to die. It acts at once, and any thread may call
/// it.
pub fn killer(group: &Group) -> impl FnOnce() + Send + use<> {
    let (state, rank) = (group.state.clone(), group.rank());
    move || {
        state.threads.control.vanish();
        state.threads.link.iter().for_each(|link| link.connection.abandon());
        state.health.condemn(Error::Masked { rank });
    }
}
