//! Waking a thread that sleeps in `poll`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// An eventfd on which a thread can sleep together with its sockets. Clones share it.
#[derive(Clone)]
pub struct Doorbell(Arc<OwnedFd>);

impl Doorbell {
    /// A doorbell that has not rung.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    /// Ends the current [`Doorbell::wait`], or else the next.
    pub fn ring(&self) {
        // This fails only if the counter is full, and then it is readable anyway.
        let _ = rustix::io::write(self, &1_u64.to_ne_bytes());
    }

    /// Sleeps until it has rung since the last wait, or one of `others` is ready. It may return
    /// early.
    pub fn wait<'a>(&'a self, others: impl IntoIterator<Item = PollFd<'a>>, timeout: Duration) {
        let mut fds: Vec<_> =
            [PollFd::new(self, PollFlags::IN)].into_iter().chain(others).collect();
        let _ = poll(&mut fds, Timespec::try_from(timeout).ok().as_ref());
        if !fds[0].revents().is_empty() {
            let _ = rustix::io::read(self, &mut [0; 8]);
        }
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
