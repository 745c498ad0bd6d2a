//! For Ferry's own tests, in which ranks are threads and cannot be killed.

use ferry_core::Error;
use ferry_link::Proxy;

use crate::Group;
use crate::member::lock;

#[doc(hidden)]
impl Group {
    /// Returns what makes this rank seem to die, at once and from any thread.
    pub fn killer(&self) -> impl FnOnce() + Send + use<> {
        let (member, rank) = (self.member.clone(), self.rank());
        move || {
            member.threads.control.vanish();
            lock(&member.threads.proxy).take().into_iter().for_each(Proxy::abandon);
            member.health.condemn(Error::Masked { rank });
        }
    }
}
