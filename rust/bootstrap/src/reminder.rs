//! Warnings about waits that take long.

use std::time::Duration;

use crate::deadline::Deadline;
use crate::error::name_ranks;

/// The first warning comes after this long, or after half of the timeout if that is less. Another
/// comes whenever the wait has doubled.
const SLOW: Duration = Duration::from_secs(10);

/// Says when a wait is due for a warning.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reminder(Duration);

impl Reminder {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self(SLOW.min(timeout / 2))
    }

    pub(crate) fn is_due(&mut self, waited: Duration) -> bool {
        let is_due = waited >= self.0;
        if is_due {
            self.0 = waited.saturating_mul(2);
        }
        is_due
    }

    /// Logs a warning if one is due. `what` continues the sentence "waited for ranks 1, 2 to".
    pub(crate) fn warn(&mut self, rank: usize, missing: &[usize], deadline: Deadline, what: &str) {
        if self.is_due(deadline.elapsed()) && !deadline.has_passed() {
            tracing::warn!(
                "rank {rank} has waited {:.1?} of {:?} for {} to {what}",
                deadline.elapsed(),
                deadline.timeout(),
                name_ranks(missing)
            );
        }
    }
}
