//! The end of a bounded wait.

use std::mem;
use std::time::{Duration, Instant};

const STALL: Duration = Duration::from_secs(1);

/// A start and a length rather than an instant, so that no timeout can overflow the clock.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    timeout: Duration,
    /// On top of the timeout, for a peer that knows better to speak first.
    grace: Duration,
    /// When `is_over` was last asked.
    looked: Duration,
}

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout, grace: Duration::ZERO, looked: Duration::ZERO }
    }

    pub(crate) fn extended(self, grace: Duration) -> Self {
        Self { grace, looked: self.elapsed(), ..self }
    }

    pub(crate) fn timeout(self) -> Duration {
        self.timeout
    }

    pub(crate) fn elapsed(self) -> Duration {
        self.start.elapsed()
    }

    pub(crate) fn remaining(self) -> Duration {
        self.timeout.saturating_add(self.grace).saturating_sub(self.elapsed())
    }

    pub(crate) fn has_passed(self) -> bool {
        self.remaining().is_zero()
    }

    /// The same for a loop that asks several times a second. If it has not, its process was stopped,
    /// and gets the time to read what has come meanwhile.
    pub(crate) fn is_over(&mut self) -> bool {
        let now = self.elapsed();
        if now - mem::replace(&mut self.looked, now) > STALL {
            self.grace = self.grace.max((now + STALL).saturating_sub(self.timeout));
        }
        now >= self.timeout.saturating_add(self.grace)
    }
}
