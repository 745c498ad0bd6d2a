//! A rank's record of failures. Its kernels, its link and the control channel all report here, and
//! the rank's calls ask here whether it has failed and why. `root_cause.rs` finds the root cause.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ferry_bootstrap::{Departure, Watcher};
use ferry_core::{Blame, Cause, Error, Result, abi, interrupt, operation_name};
use ferry_executor::StatusBlock;
use ferry_link::{Observer, OpenLink, ProxyHandle};
use ferry_membership::{ProbeMessage, Stalls, Wait};
use parking_lot::{Mutex, MutexGuard};

use crate::root_cause::{Evidence, RootCause};

/// The announcement of a failure waits this long for the rank's last puts to leave. A fault that
/// the host has found also waits this long for a kernel's own, which names the call.
const LAST_PUTS: Duration = Duration::from_millis(200);

/// What has been reported since the group formed or last recovered.
struct Record {
    evidence: Evidence,
    proxy: Option<ProxyHandle>,
    /// A fault that the host has found. A kernel's fault takes precedence.
    fault: Option<abi::Fault>,
    failed_at: Option<Instant>,
    root_cause: Option<RootCause>,
    /// Whether the ranks are closing the link on purpose.
    ignores_link: bool,
}

pub struct Health {
    rank: usize,
    timeout: Duration,
    hosts: Mutex<Vec<String>>,
    status: Arc<StatusBlock>,
    /// Whether `record` has a fault or a root cause.
    is_recorded: AtomicBool,
    record: Mutex<Record>,
}

impl Record {
    fn new(rank: usize, timeout: Duration) -> Self {
        let (proxy, fault, failed_at, root_cause, ignores_link) = Default::default();
        Self {
            evidence: Evidence::new(rank, timeout),
            proxy,
            fault,
            failed_at,
            root_cause,
            ignores_link,
        }
    }

    fn is_sending(&self) -> bool {
        self.proxy.as_ref().is_some_and(|proxy| !proxy.is_idle())
    }
}

impl Health {
    pub fn new(
        rank: usize,
        timeout: Duration,
        hosts: Vec<String>,
        status: Arc<StatusBlock>,
    ) -> Self {
        let record = Mutex::new(Record::new(rank, timeout));
        Self { rank, timeout, hosts: Mutex::new(hosts), status, is_recorded: false.into(), record }
    }

    /// Notes the link's current proxy. It must be called before the control channel starts or
    /// resumes.
    pub fn watch(&self, link: &OpenLink) {
        let proxy = link.connection.proxy();
        self.record().proxy = proxy;
    }

    /// Notes the names of the ranks' hosts, after a newcomer has changed them.
    pub fn set_hosts(&self, hosts: Vec<String>) {
        *self.hosts.lock() = hosts;
    }

    /// Takes no failure of the link for one of the group, until [`Health::forget`].
    pub fn ignore_link(&self) {
        self.record().ignores_link = true;
    }

    /// Clears the record, as the group recovers or resumes. No proxy may be running. A departure that
    /// is forgotten here fails the collective steps that follow.
    pub fn forget(&self) {
        *self.record() = Record::new(self.rank, self.timeout);
        self.is_recorded.store(false, Ordering::Release);
    }

    /// Makes every call fail with `error`, in place of any earlier one.
    pub fn condemn(&self, error: Error) {
        self.condemn_with(RootCause::own(self.rank, error));
    }

    /// [`Health::condemn`], for a failure that may be another rank's.
    pub fn condemn_with(&self, root_cause: RootCause) {
        self.status.blame(root_cause.blame.rank);
        self.record().root_cause = Some(root_cause);
        self.is_recorded.store(true, Ordering::Release);
        self.status.abort();
    }

    pub fn has_failed(&self) -> bool {
        self.is_recorded.load(Ordering::Acquire) || self.status.fault().is_some()
    }

    /// Whether a peer has announced a failure.
    pub fn has_peer_failed(&self) -> bool {
        let first = self.record().evidence.first_blame.clone();
        first.is_some_and(|(blame, _)| blame.cause != Cause::Recovering)
    }

    /// If the rank has failed, waits up to two seconds to learn why.
    pub fn await_root_cause(&self) -> Option<RootCause> {
        while self.has_failed() {
            if let Some(root_cause) = self.ripe_root_cause(false) {
                return Some(root_cause);
            }
            thread::sleep(Duration::from_millis(1));
        }
        None
    }

    /// Waits until the puts of the calls that have ended have left, so that the program may exit.
    pub fn await_puts(&self) {
        let start = Instant::now();
        while !self.has_failed() && self.record().is_sending() {
            let (waited, peer) = (start.elapsed(), self.rank);
            if waited > self.timeout {
                self.find_fault(&mut self.record(), abi::FAULT_TIMEOUT);
            } else if interrupt::is_requested(waited) {
                self.find_fault(&mut self.record(), abi::FAULT_ABORTED);
            } else if waited.as_nanos() > abi::WAIT_REPORT_NS.into() {
                let wait = Wait { peer, operation: 0, call: 0, other_calls: None };
                self.note_wait(&mut self.record(), wait, Instant::now());
            }
            thread::sleep((waited / 8).min(Duration::from_millis(10)));
        }
    }

    /// Returns an error for an expert id out of range, if a kernel has found one since the last
    /// check.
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

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock()
    }

    fn find_fault(&self, record: &mut Record, kind: u32) {
        record.fault.get_or_insert(abi::Fault { kind, peer: self.rank as u32, ..abi::zeroed() });
        self.is_recorded.store(true, Ordering::Release);
        self.status.abort();
    }

    /// Records whom the rank is waiting for. A wait for itself means that its puts have not left,
    /// and is recorded as a wait for the peer of the oldest put.
    fn note_wait(&self, record: &mut Record, wait: Wait, now: Instant) {
        let behind = record
            .proxy
            .as_ref()
            .filter(|_| wait.peer == self.rank)
            .and_then(ProxyHandle::bottleneck);
        record
            .evidence
            .stall_probe
            .handle_wait(Wait { peer: behind.unwrap_or(wait.peer), ..wait }, now);
    }

    /// The root cause, once it is time to announce it. The rank's last puts go first, because the
    /// peers may learn more from those than from the announcement, such as their own value in a
    /// mismatch.
    fn ripe_root_cause(&self, is_urgent: bool) -> Option<RootCause> {
        let record = &mut *self.record();
        let waited = record.failed_at.get_or_insert_with(Instant::now).elapsed();
        let waited = if is_urgent { Duration::MAX } else { waited };
        if record.root_cause.is_none() {
            let fault = self.status.fault().or(record.fault.filter(|_| waited > LAST_PUTS))?;
            record.root_cause = record.evidence.judge(&fault, waited, &self.hosts.lock());
            record.root_cause.iter().for_each(|cause| self.status.blame(cause.blame.rank));
        }
        record.root_cause.clone().filter(|_| !record.is_sending() || waited > LAST_PUTS)
    }
}

impl Watcher for Health {
    fn peer_left(&self, rank: usize, departure: Departure) {
        tracing::debug!(rank = self.rank, peer = rank, ?departure, "a peer left");
        let record = &mut *self.record();
        record.evidence.departures.insert(rank, departure.clone());
        if departure == Departure::Died {
            record.evidence.first_death.get_or_insert((rank, Instant::now()));
        }
        if !record.proxy.as_ref().is_some_and(|proxy| proxy.peer_left(rank, departure)) {
            self.status.mark_gone(rank);
        }
    }

    fn failure(&self, is_last: bool) -> Option<Blame> {
        self.has_failed()
            .then(|| self.ripe_root_cause(is_last))
            .flatten()
            .map(|root_cause| root_cause.blame)
    }

    fn alarm(&self, blame: Blame) {
        self.record().evidence.first_blame.get_or_insert((blame, Instant::now()));
    }

    fn hear(&self, peer: usize, message: ProbeMessage) {
        self.record().evidence.stall_probe.handle_message(peer, message);
    }

    fn probe_messages(&self) -> Vec<(usize, ProbeMessage)> {
        let (record, now) = (&mut *self.record(), Instant::now());
        let fault = self.status.fault().or(record.fault);
        // A rank that has failed in a call is still held up there, as far as its peers are
        // concerned.
        let given_up = fault.map(|fault| Wait {
            peer: match record.evidence.broken_link {
                Some((Some(peer), _)) => peer,
                _ if [abi::FAULT_TIMEOUT, abi::FAULT_PEER_GONE].contains(&fault.kind) => {
                    fault.peer as usize
                }
                _ => self.rank,
            },
            operation: fault.operation,
            call: fault.call as u32,
            other_calls: None,
        });
        if let Some(wait) = given_up.or(self.status.take_wait().map(Wait::decode)) {
            self.note_wait(record, wait, now);
        }
        if record.evidence.is_futile() {
            self.status.abort();
        }
        if let Some((wait, waited, suspect)) =
            record.evidence.stall_probe.poll_warning(now).filter(|_| fault.is_none())
        {
            tracing::warn!(
                "rank {} has waited {waited:.1?} of {:?} for rank {} on {} in {} (call {}): {}",
                self.rank,
                self.timeout,
                suspect.rank,
                self.hosts.lock().get(suspect.rank).map_or("", String::as_str),
                operation_name(wait.operation),
                wait.call,
                suspect.absence.describe()
            );
        }
        record.evidence.stall_probe.poll_messages(now)
    }

    /// The others may soon reuse memory that a call here is still reading.
    fn masked(&self) {
        self.find_fault(&mut self.record(), abi::FAULT_MASKED);
    }

    fn is_held_up(&self) -> bool {
        self.record().evidence.stall_probe.is_held_up()
    }

    fn note_stalls(&self, stalls: Stalls) {
        self.record().evidence.stalls = stalls;
    }
}

impl Observer for Health {
    fn peer_gone(&self, peer: usize) {
        self.status.mark_gone(peer);
    }

    fn link_failed(&self, peer: Option<usize>, cause: String) {
        let record = &mut *self.record();
        if record.ignores_link {
            return;
        }
        if !self.has_failed() {
            record.evidence.broken_link = Some((peer, cause));
        }
        self.find_fault(record, abi::FAULT_ABORTED);
    }
}
