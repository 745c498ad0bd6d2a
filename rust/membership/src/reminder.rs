//! When to warn about a wait that takes long.

use std::time::Duration;

const FIRST_WARNING: Duration = Duration::from_secs(10);

/// Says when a wait is due for a warning: after 10 s or half of the timeout, whichever is less, and
/// again whenever the wait has doubled.
#[derive(Clone, Copy, Debug)]
pub struct Reminder(Duration);

impl Reminder {
    /// A reminder for a wait that ends after `timeout`.
    pub fn new(timeout: Duration) -> Self {
        Self(FIRST_WARNING.min(timeout / 2))
    }

    /// Returns true once for each warning.
    pub fn is_due(&mut self, waited: Duration) -> bool {
        let is_due = waited >= self.0;
        if is_due {
            self.0 = waited.saturating_mul(2);
        }
        is_due
    }
}
