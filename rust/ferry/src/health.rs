//! What a rank knows of its own failure and of its peers' leaving.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ferry_bootstrap::{Departure, Watcher};
use ferry_core::{Error, Result, describe_fault};
use ferry_executor::StatusBlock;

pub struct Health {
    rank: usize,
    timeout: Duration,
    status: Arc<StatusBlock>,
    departures: Vec<OnceLock<Departure>>,
}

impl Health {
    pub fn new(rank: usize, ranks: usize, timeout: Duration, status: Arc<StatusBlock>) -> Self {
        Self { rank, timeout, status, departures: vec![OnceLock::new(); ranks] }
    }

    /// The fault that has ended the group for this rank, if one has.
    pub fn check(&self) -> Result<()> {
        let Some(fault) = self.status.fault() else { return Ok(()) };
        Err(describe_fault(&fault, self.rank, self.timeout, |peer| {
            match self.departures[peer].get() {
                // A kernel can see that in the peer's window before the control channel says why.
                None => "has failed".to_owned(),
                Some(Departure::Closed) => "has closed its group".to_owned(),
                Some(Departure::Died) => "has died".to_owned(),
                Some(Departure::Failed(cause)) => format!("has failed: {cause}"),
            }
        }))
    }

    /// An id out of range that has not been reported yet.
    pub fn check_routing(&self) -> Result<()> {
        let Some(report) = self.status.take_unrouted() else { return Ok(()) };
        Err(Error::ExpertOutOfRange {
            rank: self.rank,
            token: report.token as usize,
            slot: report.slot as usize,
            value: report.value,
            experts: report.experts as usize,
        })
    }
}

impl Watcher for Health {
    fn peer_left(&self, rank: usize, departure: Departure) {
        tracing::debug!(rank = self.rank, peer = rank, ?departure, "a peer left");
        self.departures[rank].get_or_init(|| departure);
        self.status.mark_gone(rank);
    }

    fn failure(&self) -> Option<String> {
        self.check().err().map(|error| error.to_string())
    }
}
