//! A deadline for calls into a driver, which may never return.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Runs `work` on a thread, and abandons that thread if it takes longer than `limit`.
pub fn within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let (sender, result) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(work()).is_ok())?;
    let result = result.recv_timeout(limit);
    ensure!(
        !matches!(result, Err(RecvTimeoutError::Timeout)),
        "the driver has not answered in {limit:?}"
    );
    result.context("a thread panicked")
}
