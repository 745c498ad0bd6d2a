//! Waiting for the puts that kernels have left with NVSHMEM, which would be lost if the process
//! ended.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use ferry_bootstrap::Bootstrap;
use ferry_core::{Result, Topology, interrupt};
use ferry_executor::{StatusBlock, Window, WireMemory};

use super::admission::masking_refusal;
use super::job::Runtime;
use crate::provider::Connection;
use crate::proxy::ProxyHandle;

/// How long a closed group's last puts may take to arrive.
const GRACE: Duration = Duration::from_secs(2);
/// A wait that is no longer than this does not sleep.
const SPIN: Duration = Duration::from_micros(200);

/// A rank's end of the NVSHMEM link. Dropping it waits up to two seconds for its puts.
pub struct Flusher {
    runtime: Runtime,
    status: Arc<StatusBlock>,
    timeout: Duration,
}

impl Flusher {
    pub(super) fn new(runtime: Runtime, status: Arc<StatusBlock>, timeout: Duration) -> Self {
        Self { runtime, status, timeout }
    }

    fn flush_within(
        &self,
        timeout: Duration,
        is_interrupted: fn(Duration) -> bool,
    ) -> Result<(), String> {
        // After a fault a peer may be dead, and the flushing kernel would then never end.
        if self.status.fault().is_some() {
            return Ok(());
        }
        let start = Instant::now();
        self.runtime.begin_flush()?;
        while !self.runtime.kernels.is_idle().map_err(|error| error.to_string())? {
            match start.elapsed() {
                waited if waited > timeout => {
                    return Err(format!("its puts over NVSHMEM did not arrive within {timeout:?}"));
                }
                waited if is_interrupted(waited) => return Err("it was interrupted".to_owned()),
                waited if waited < SPIN => thread::yield_now(),
                waited => thread::sleep((waited / 8).min(Duration::from_millis(10))),
            }
        }
        Ok(())
    }
}

impl Connection for Flusher {
    fn proxy(&self) -> Option<ProxyHandle> {
        None
    }

    fn flush(&self) -> Result<(), String> {
        self.flush_within(self.timeout, interrupt::is_requested)
    }

    /// It lies in NVSHMEM's heap, which NVSHMEM keeps mapped and registered.
    fn wire(&self) -> Option<&WireMemory> {
        None
    }

    /// NVSHMEM's connections last as long as the process.
    fn abandon(&self) {}

    fn reconnect(&self, _: &mut Bootstrap, _: &Window, _: &Topology) -> Result<()> {
        Err(masking_refusal())
    }
}

impl Drop for Flusher {
    fn drop(&mut self) {
        // If an earlier flush is still running, it has failed and the caller has been told.
        if self.runtime.kernels.is_idle() == Ok(true)
            && let Err(cause) = self.flush_within(GRACE, |_| false)
        {
            tracing::warn!("closing a group, although {cause}");
        }
    }
}
