//! The end of a bounded wait.

use std::time::{Duration, Instant};

/// A start and a length rather than an instant, so that no timeout can overflow the clock.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    timeout: Duration,
}

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    pub(crate) fn extended(self, by: Duration) -> Self {
        Self { timeout: self.timeout.saturating_add(by), ..self }
    }

    pub(crate) fn timeout(self) -> Duration {
        self.timeout
    }

    pub(crate) fn elapsed(self) -> Duration {
        self.start.elapsed()
    }

    pub(crate) fn remaining(self) -> Duration {
        self.timeout.saturating_sub(self.elapsed())
    }

    pub(crate) fn has_passed(self) -> bool {
        self.remaining().is_zero()
    }
}
