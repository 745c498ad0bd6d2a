//! Keeps other threads from beginning or ending a capture in the middle of a call.

use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use crate::{Device, lock};

/// Which thread has a device's turn.
#[derive(Default)]
pub(crate) struct Turnstile {
    expert_rank: Mutex<Option<ThreadId>>,
    freed: Condvar,
}

/// While a thread has it, whether the device captures or overlaps is that thread's choice alone.
/// The thread may take it again.
#[must_use]
pub struct CaptureGuard<'a> {
    /// `None` if the thread had it already.
    taken: Option<&'a Turnstile>,
}

impl<'a> CaptureGuard<'a> {
    /// Waits for any other thread's turn to end.
    pub fn take(device: &'a Device) -> Self {
        let (turnstile, own) = (device.turnstile(), thread::current().id());
        let is_taken = |expert_rank: &mut Option<ThreadId>| {
            expert_rank.is_some_and(|expert_rank| expert_rank != own)
        };
        let waited = turnstile.freed.wait_while(lock(&turnstile.expert_rank), is_taken);
        let before = waited.unwrap_or_else(PoisonError::into_inner).replace(own);
        Self { taken: before.is_none().then_some(turnstile) }
    }
}

impl Drop for CaptureGuard<'_> {
    fn drop(&mut self) {
        if let Some(turnstile) = self.taken {
            *lock(&turnstile.expert_rank) = None;
            turnstile.freed.notify_one();
        }
    }
}
