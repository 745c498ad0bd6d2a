//! What a rank knows of its own failure and of its peers' leaving.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use ferry_bootstrap::{Departure, Watcher};
use ferry_core::{Error, Result, abi, describe_fault, interrupt};
use ferry_executor::StatusBlock;
use ferry_link::{Handle, Observer};

/// How long the announcement of a failure waits for the last puts to leave.
const LAST_PUTS: Duration = Duration::from_millis(200);
/// How long an error waits for the control channel to say why a peer has left.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub struct Health {
    rank: usize,
    timeout: Duration,
    status: Arc<StatusBlock>,
    departures: Mutex<BTreeMap<usize, Departure>>,
    proxy: OnceLock<Handle>,
    /// The link's failure, if no kernel had failed before.
    failure: OnceLock<Error>,
    failed_at: OnceLock<Instant>,
}

impl Health {
    pub fn new(rank: usize, timeout: Duration, status: Arc<StatusBlock>) -> Self {
        let (departures, proxy, failure, failed_at) = Default::default();
        Self { rank, timeout, status, departures, proxy, failure, failed_at }
    }

    /// Before the control channel starts.
    pub fn watch(&self, proxy: Handle) {
        self.proxy.get_or_init(|| proxy);
    }

    /// The fault that has ended the group for this rank, if one has.
    pub fn check(&self) -> Result<()> {
        while self.awaits_last_words() {
            thread::sleep(Duration::from_millis(1));
        }
        self.check_now()
    }

    /// A kernel can see a peer's failure in its window, and a proxy on its link, before the control
    /// channel says why.
    fn awaits_last_words(&self) -> bool {
        self.status.fault().is_some_and(|fault| {
            fault.kind == abi::FAULT_PEER_GONE
                && !self.departures().contains_key(&(fault.peer as usize))
                && self.since_failure() < LAST_WORDS
        })
    }

    fn since_failure(&self) -> Duration {
        self.failed_at.get_or_init(Instant::now).elapsed()
    }

    fn check_now(&self) -> Result<()> {
        if let Some(error) = self.failure.get() {
            return Err(error.clone());
        }
        self.status.fault().map_or(Ok(()), |fault| Err(self.describe(&fault)))
    }

    /// Waits until the puts of the calls that have ended have left, so that the program may exit.
    pub fn await_puts(&self) -> Result<()> {
        let start = Instant::now();
        while self.proxy.get().is_some_and(|proxy| !proxy.is_idle()) {
            self.check()?;
            match start.elapsed() {
                waited if waited > self.timeout => {
                    self.link_failed(format!("its puts did not leave within {:?}", self.timeout))
                }
                waited if interrupt::is_requested(waited) => {
                    self.link_failed("it was interrupted".to_owned())
                }
                waited => thread::sleep((waited / 8).min(Duration::from_millis(10))),
            }
        }
        Ok(())
    }

    fn describe(&self, fault: &abi::Fault) -> Error {
        describe_fault(fault, self.rank, self.timeout, |peer| match self.departures().get(&peer) {
            None => "has failed".to_owned(),
            Some(Departure::Closed) => "has closed its group".to_owned(),
            Some(Departure::Died) => "has died".to_owned(),
            Some(Departure::Failed(cause)) => format!("has failed: {cause}"),
        })
    }

    fn departures(&self) -> MutexGuard<'_, BTreeMap<usize, Departure>> {
        self.departures.lock().unwrap_or_else(PoisonError::into_inner)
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
        self.departures().entry(rank).or_insert(departure.clone());
        if !self.proxy.get().is_some_and(|proxy| proxy.peer_left(rank, departure)) {
            self.status.mark_gone(rank);
        }
    }

    fn failure(&self) -> Option<String> {
        let error = self.check_now().err().filter(|_| !self.awaits_last_words())?;
        // From its last puts the peers may learn more than the cause says, such as their own value.
        let is_sending = self.proxy.get().is_some_and(|proxy| !proxy.is_idle());
        let is_due = self.since_failure() > LAST_PUTS;
        (!is_sending || is_due).then(|| error.to_string())
    }
}

impl Observer for Health {
    fn peer_gone(&self, peer: usize) {
        self.status.mark_gone(peer);
    }

    fn link_failed(&self, cause: String) {
        if self.status.fault().is_none() {
            self.failure.get_or_init(|| Error::Link { rank: self.rank, cause });
        }
        self.status.abort();
    }
}
