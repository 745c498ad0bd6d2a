//! The end of a bounded wait.

use std::mem;
use std::time::{Duration, Instant};

use ferry_membership::Reminder;

use crate::error::name_ranks;

/// A longer gap between two calls of `is_over` means that the process was stopped.
const STALL: Duration = Duration::from_secs(1);

/// The end of a wait. It is kept as a start and a length, so that no timeout can overflow the
/// clock.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    timeout: Duration,
    /// Extra time after the timeout, so that a peer that knows better who is missing can report
    /// first.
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

    /// Logs a warning if one is due. `what` continues the sentence "waited for ranks 1, 2 to".
    pub(crate) fn remind(
        self,
        reminder: &mut Reminder,
        rank: usize,
        missing: &[usize],
        what: &str,
    ) {
        if reminder.is_due(self.elapsed()) && !self.has_passed() {
            tracing::warn!(
                "rank {rank} has waited {:.1?} of {:?} for {} to {what}",
                self.elapsed(),
                self.timeout,
                name_ranks(missing)
            );
        }
    }

    /// Like `has_passed`, for a loop that asks several times a second. After a longer gap the
    /// process must have been stopped, so it gets extra time to read what has arrived meanwhile.
    pub(crate) fn is_over(&mut self) -> bool {
        let now = self.elapsed();
        if now - mem::replace(&mut self.looked, now) > STALL {
            self.grace = self.grace.max((now + STALL).saturating_sub(self.timeout));
        }
        now >= self.timeout.saturating_add(self.grace)
    }
}
