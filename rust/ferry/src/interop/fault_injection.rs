//! Faults for Ferry's own tests, in which ranks are threads and so cannot be killed.

use ferry_core::Error;
use ferry_link::Proxy;

use crate::group::Group;

/// Returns a function that makes this rank seem to die. It acts at once, and any thread may call
/// it.
pub fn killer(group: &Group) -> impl FnOnce() + Send + use<> {
    let (state, rank) = (group.state.clone(), group.rank());
    move || {
        state.threads.control.vanish();
        state.threads.proxy.lock().take().into_iter().for_each(Proxy::abandon);
        state.health.condemn(Error::Masked { rank });
    }
}
