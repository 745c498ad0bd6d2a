//! Bounded waits, as in `cuda/common/wait.cuh`. A wait for a masked rank succeeds.

use std::num::NonZero;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};
use std::{hint, thread};

use ferry_core::{abi, interrupt};
use rustix::thread::futex::{self, Flags, Timespec};

use crate::call::{Call, Outcome};
use crate::memory::{Place, field};

/// How long a rank that has a core to itself spins before it sleeps.
const SPIN: Duration = Duration::from_micros(100);
/// How often a sleeping rank looks at the status block, whose writers do not wake it, and reports
/// one of the peers that it waits for. It grows with the wait.
const NAP_NANOSECONDS: [i64; 2] = [10_000_000, 100_000_000];
/// In `WindowHeader::sleeping`: any peer is to wake the rank. Otherwise it holds a peer plus one.
const ANY_PEER: u32 = u32::MAX;

static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));

/// A signal that a peer has to raise.
#[derive(Clone, Copy)]
pub struct Awaited {
    pub rank: usize,
    pub signal: Place<u64>,
    pub value: u64,
}

impl Awaited {
    pub fn has_come(&self) -> bool {
        self.signal.atomic().load(Acquire) >= self.value
    }
}

impl Call<'_> {
    pub fn await_signal(&self, rank: usize, signal: Place<u64>, value: u64) -> Outcome {
        self.await_all([Awaited { rank, signal, value }].into_iter(), |_| false)
    }

    /// Waits for each peer's first signal of this call, which never comes if it refused the call.
    pub fn await_entries(&self, signal: impl Fn(usize) -> Place<u64>) -> Outcome {
        let entry = |rank| Awaited { rank, signal: signal(rank), value: self.epoch };
        self.await_all(self.turns().map(&entry), |peer| self.has_refused_more(peer))
    }

    /// Watches all at once, so that a slow peer does not hide a dead one. `has_refused(rank)` says
    /// that one will never come.
    pub fn await_all(
        &self,
        signals: impl Iterator<Item = Awaited> + Clone,
        has_refused: impl Fn(usize) -> bool,
    ) -> Outcome {
        let masked = self.masked();
        let late = || signals.clone().filter(|one| !masked.has(one.rank) && !one.has_come());
        self.wait(
            || late().next().is_none(),
            || late().map(|one| one.rank).collect(),
            has_refused,
            true,
        )
    }

    /// Waits until one of `peers`, all of which the call still needs, has made `ready` true.
    pub fn await_any(
        &self,
        peers: &[usize],
        ready: impl Fn() -> bool,
        has_refused: impl Fn(usize) -> bool,
    ) -> Outcome {
        self.wait(ready, || peers.to_vec(), has_refused, peers.len() == 1)
    }

    /// If `needs_first`, it cannot end before the first of `late` has signalled.
    fn wait(
        &self,
        ready: impl Fn() -> bool,
        late: impl Fn() -> Vec<usize>,
        has_refused: impl Fn(usize) -> bool,
        needs_first: bool,
    ) -> Outcome {
        if ready() {
            return Ok(());
        }
        let start = Instant::now();
        // One machine may play all nodes, and across nodes a rank has a proxy.
        let threads =
            if self.local_ranks() == self.ranks() { self.ranks() } else { 2 * self.ranks() };
        while threads <= *CORES && start.elapsed() < SPIN {
            if ready() {
                return Ok(());
            }
            hint::spin_loop();
        }
        let sleeping = field!(self.own(), WindowHeader.sleeping).atomic();
        for turn in 0.. {
            let peers = late();
            let Some(&first) = peers.first() else { break };
            // A peer may signal and then leave, so the verdict counts only after another poll.
            let verdict = self.verdict(&peers, &has_refused, start);
            let waker = if needs_first { first as u32 + 1 } else { ANY_PEER };
            sleeping.store(waker, Relaxed);
            fence(SeqCst);
            if ready() {
                break;
            }
            if late() != peers {
                continue;
            }
            if let Some((kind, peer)) = verdict {
                return Err(self.fail(kind, peer, 0, 0));
            }
            let waited = start.elapsed().as_nanos() as i64;
            if waited > abi::WAIT_REPORT_NS.into() {
                self.report_wait(peers[turn % peers.len()]);
            }
            let [shortest, longest] = NAP_NANOSECONDS;
            let nap = Timespec { tv_sec: 0, tv_nsec: (waited / 2).clamp(shortest, longest) };
            // Every way for it to return calls for another look.
            let _ = futex::wait(sleeping, Flags::empty(), waker, Some(&nap));
        }
        sleeping.store(0, Relaxed);
        Ok(())
    }

    fn verdict(
        &self,
        peers: &[usize],
        has_refused: impl Fn(usize) -> bool,
        start: Instant,
    ) -> Option<(u32, usize)> {
        let is_set = |word: Place<u32>| word.atomic().load(Acquire) != 0;
        let gone = peers.iter().find(|&&peer| is_set(field!(self.status(), Status.gone).at(peer)));
        let refuser = peers.iter().find(|&&peer| has_refused(peer));
        let first = peers[0];
        if is_set(field!(self.status(), Status.abort)) || interrupt::is_requested(start.elapsed()) {
            Some((abi::FAULT_ABORTED, first))
        } else if let Some(&peer) = refuser {
            Some((abi::FAULT_PEER_REFUSED, peer))
        } else if let Some(&peer) = gone {
            Some((abi::FAULT_PEER_GONE, peer))
        } else {
            let late = start.elapsed() > Duration::from_nanos(self.peers.timeout_ns);
            late.then_some((abi::FAULT_TIMEOUT, first))
        }
    }

    fn report_wait(&self, peer: usize) {
        let (own, operation) = (self.own(), self.signature.values[abi::FIELD_OPERATION as usize]);
        let is_normal = !ferry_core::is_low_latency(operation);
        let calls = match (self.local_ranks() == self.ranks(), is_normal) {
            (true, true) => field!(own, WindowHeader.low_latency_epochs).at(0),
            (true, false) => field!(own, WindowHeader.epochs).at(0),
            (false, true) => field!(own, WindowHeader.internode.sent).at(self.local_rank()),
            (false, false) => field!(own, WindowHeader.internode.entered).at(self.local_rank()),
        };
        let low = (calls.get() as u32) << abi::WAIT_OTHER_CALLS_SHIFT
            | operation << abi::WAIT_OPERATION_SHIFT
            | peer as u32;
        let report = self.epoch << abi::WAIT_CALL_SHIFT | u64::from(low);
        field!(self.status(), Status.waiting).atomic().store(report, Relaxed);
    }
}

/// Follows every store to a signal in `window` on behalf of `peer`.
pub fn wake(window: Place<abi::WindowHeader>, peer: usize) {
    let sleeping = field!(window, WindowHeader.sleeping).atomic();
    // With the fence in `wait`: the sleeper sees the signal, or this thread sees that it sleeps.
    fence(SeqCst);
    if [ANY_PEER, peer as u32 + 1].contains(&sleeping.load(Relaxed)) {
        sleeping.store(0, Relaxed);
        // If this fails, the rank wakes by itself after a nap.
        let _ = futex::wake(sleeping, Flags::empty(), 1);
    }
}
