//! For Ferry's own tests, in which ranks are threads and cannot be killed.

use ferry_core::Error;
use ferry_link::Proxy;

use crate::Group;

#[doc(hidden)]
impl Group {
    /// Returns what makes this rank seem to die, at once and from any thread.
    pub fn killer(&self) -> impl FnOnce() + Send + use<> {
        let (state, rank) = (self.state.clone(), self.rank());
        move || {
            state.threads.control.vanish();
            state.threads.proxy.lock().take().into_iter().for_each(Proxy::abandon);
            state.health.condemn(Error::Masked { rank });
        }
    }
}
