//! Waiting for the puts that kernels have left with NVSHMEM, which would be lost if the process ended.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ferry_core::interrupt;
use ferry_executor::StatusBlock;

use super::job::Runtime;

/// How long a closed group's last puts may take to arrive.
const GRACE: Duration = Duration::from_secs(2);
/// A wait that is no longer than this does not sleep.
const SPIN: Duration = Duration::from_micros(200);

/// What a rank keeps of the NVSHMEM link. Dropping it waits up to two seconds for its puts.
pub struct Flusher {
    runtime: Runtime,
    status: Arc<StatusBlock>,
    timeout: Duration,
}

impl Flusher {
    pub(super) fn new(runtime: Runtime, status: Arc<StatusBlock>, timeout: Duration) -> Self {
        Self { runtime, status, timeout }
    }

    /// Waits until the puts of the calls that have ended have arrived, or returns why they have not.
    pub fn flush(&self) -> Result<(), String> {
        self.flush_within(self.timeout, interrupt::is_requested)
    }

    fn flush_within(
        &self,
        patience: Duration,
        is_interrupted: fn(Duration) -> bool,
    ) -> Result<(), String> {
        // After a fault a peer may be dead, and the kernel would then never end.
        if self.status.fault().is_some() {
            return Ok(());
        }
        let start = Instant::now();
        self.runtime.begin_flush()?;
        while !self.runtime.kernels.is_idle().map_err(|error| error.to_string())? {
            match start.elapsed() {
                waited if waited > patience => {
                    return Err(format!(
                        "its puts over NVSHMEM did not arrive within {patience:?}"
                    ));
                }
                waited if is_interrupted(waited) => return Err("it was interrupted".to_owned()),
                waited if waited < SPIN => thread::yield_now(),
                waited => thread::sleep((waited / 8).min(Duration::from_millis(10))),
            }
        }
        Ok(())
    }
}

impl Drop for Flusher {
    fn drop(&mut self) {
        // An earlier flush that is still there has failed, and the caller has been told.
        if self.runtime.kernels.is_idle() == Ok(true)
            && let Err(cause) = self.flush_within(GRACE, |_| false)
        {
            tracing::warn!("closing a group, although {cause}");
        }
    }
}
