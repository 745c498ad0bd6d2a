//! Bounded waits and faults, as in `cuda/common/wait.cuh`.

use std::num::NonZero;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};
use std::{hint, thread};

use ferry_core::abi::{self, Address, Fault, Peers, Terms};
use ferry_core::interrupt;
use rustix::thread::futex::{self, Flags, Timespec};

use crate::memory::{Memory, Place, field};

/// How long a rank that has a core to itself spins before it sleeps.
const SPIN: Duration = Duration::from_micros(100);
/// How often a sleeping rank looks at the status block, whose writers do not wake it.
/// It grows with the wait.
const NAP_NANOSECONDS: [i64; 2] = [10_000_000, 200_000_000];
/// In `WindowHeader::sleeping`: any peer is to wake the rank. Otherwise it holds a peer plus one.
const ANY_PEER: u32 = u32::MAX;

static CORES: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));

/// The rank has a fault on record.
pub struct Failed;

pub type Outcome<T = ()> = Result<T, Failed>;

/// The call that a kernel is part of.
pub struct Call<'a> {
    pub memory: Memory,
    pub peers: &'a Peers,
    pub terms: Terms,
    pub epoch: u64,
}

impl<'a> Call<'a> {
    /// Fails if the rank has failed before. `plan_header` may be 0.
    pub fn new(
        memory: Memory,
        peers: &'a Peers,
        terms: Terms,
        plan_header: Address,
    ) -> Outcome<Self> {
        let mut call = Self { memory, peers, terms, epoch: 0 };
        if call.has_failed(call.member()) {
            return Err(Failed);
        }
        call.terms.values[abi::TERM_REFUSALS as usize] = call.refusals(call.member());
        if plan_header != 0 {
            let header: abi::PlanHeader = memory.place(plan_header).get();
            call.terms.values[abi::TERM_PLAN as usize] = header.id;
        }
        Ok(call)
    }

    pub fn rank(&self) -> usize {
        self.peers.rank as usize
    }

    pub fn ranks(&self) -> usize {
        self.peers.ranks as usize
    }

    /// This rank's index in its node.
    pub fn member(&self) -> usize {
        self.peers.member as usize
    }

    pub fn members(&self) -> usize {
        self.peers.members as usize
    }

    /// All ranks, from the one after this one round to this one.
    pub fn turns(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, ranks) = (self.rank(), self.ranks());
        (1..=ranks).map(move |turn| (rank + turn) % ranks)
    }

    pub fn window(&self, member: usize) -> Place<abi::WindowHeader> {
        self.memory.place(self.peers.windows[member])
    }

    pub fn own(&self) -> Place<abi::WindowHeader> {
        self.window(self.member())
    }

    pub fn status(&self) -> Place<abi::Status> {
        self.memory.place(self.peers.status)
    }

    pub fn fail(&self, kind: u32, peer: usize, ours: u64, theirs: u64) -> Failed {
        self.record(Fault { kind, peer: peer as u32, ours, theirs, ..Fault::default() })
    }

    pub fn agree(&self, peer: usize, theirs: &Terms) -> Outcome {
        let mut pairs = (0..).zip(self.terms.values.into_iter().zip(theirs.values));
        match pairs.find(|(_, (ours, theirs))| ours != theirs) {
            None => Ok(()),
            Some((abi::TERM_REFUSALS, (ours, theirs))) => {
                let refuser = if theirs > ours { peer } else { self.rank() };
                Err(self.fail(abi::FAULT_PEER_REFUSED, refuser, 0, 0))
            }
            Some((term, (ours, theirs))) => Err(self.record(Fault {
                kind: abi::FAULT_MISMATCH,
                peer: peer as u32,
                term,
                ours: ours.into(),
                theirs: theirs.into(),
                ..Fault::default()
            })),
        }
    }

    /// Fails if one of `members` has given up the call, and so may have reused its lent tensors.
    /// Each comes with its rank.
    pub fn check_waiting(&self, mut members: impl Iterator<Item = (usize, usize)>) -> Outcome {
        fence(SeqCst);
        let gone = members.find(|&(member, _)| self.has_failed(member));
        gone.map_or(Ok(()), |(_, rank)| Err(self.fail(abi::FAULT_PEER_GONE, rank, 0, 0)))
    }

    /// Raises a signal in the window of `peer`, and publishes everything written before.
    pub fn signal(&self, peer: usize, signal: Place<u64>, value: u64) {
        signal.atomic().store(value, Release);
        self.wake(peer);
    }

    /// Follows every store to a signal of `member`.
    pub fn wake(&self, member: usize) {
        wake(self.window(member), self.rank());
    }

    pub fn count_traffic(&self, peer: usize, written: usize, read: usize) {
        if peer != self.rank() {
            field!(self.own(), WindowHeader.traffic.written).at(peer).add(written);
            field!(self.own(), WindowHeader.traffic.read).at(peer).add(read);
        }
    }

    pub fn await_signal(&self, peer: usize, signal: Place<u64>, value: u64) -> Outcome {
        self.await_any(&[peer], || signal.atomic().load(Acquire) >= value)
    }

    /// Waits for a peer's first signal of this call, which never comes if it refused the call.
    pub fn await_entry(&self, peer: usize, signal: Place<u64>) -> Outcome {
        self.await_any_entry(&[peer], |_| signal)
    }

    pub fn await_any_entry(
        &self,
        peers: &[usize],
        signal: impl Fn(usize) -> Place<u64>,
    ) -> Outcome {
        let ready = || peers.iter().any(|&peer| self.has_entered(signal(peer)));
        self.wait(peers, ready, |peer| self.has_refused_more(peer))
    }

    pub fn has_entered(&self, signal: Place<u64>) -> bool {
        signal.atomic().load(Acquire) >= self.epoch
    }

    /// Waits until one of `peers`, all of which the call still needs, has made `ready` true.
    pub fn await_any(&self, peers: &[usize], ready: impl Fn() -> bool) -> Outcome {
        self.wait(peers, ready, |_| false)
    }

    /// The same, unless `has_refused(peer)` says that one of them never will.
    pub fn wait(
        &self,
        peers: &[usize],
        ready: impl Fn() -> bool,
        has_refused: impl Fn(usize) -> bool,
    ) -> Outcome {
        if ready() {
            return Ok(());
        }
        let start = Instant::now();
        // One machine may play all nodes, and across nodes a rank has a proxy.
        let threads = if self.members() == self.ranks() { self.ranks() } else { 2 * self.ranks() };
        while threads <= *CORES && start.elapsed() < SPIN {
            if ready() {
                return Ok(());
            }
            hint::spin_loop();
        }
        let sleeping = field!(self.own(), WindowHeader.sleeping).atomic();
        let waker = if let [peer] = peers { *peer as u32 + 1 } else { ANY_PEER };
        loop {
            // A peer may signal and then leave, so the verdict counts only after another poll.
            let verdict = self.verdict(peers, &has_refused, start);
            sleeping.store(waker, Relaxed);
            fence(SeqCst);
            if ready() {
                sleeping.store(0, Relaxed);
                return Ok(());
            }
            if let Some((kind, peer)) = verdict {
                return Err(self.fail(kind, peer, 0, 0));
            }
            let [shortest, longest] = NAP_NANOSECONDS;
            let tv_nsec = (start.elapsed().as_nanos() as i64 / 2).clamp(shortest, longest);
            // Every way for it to return calls for another look.
            let _ = futex::wait(
                sleeping,
                Flags::empty(),
                waker,
                Some(&Timespec { tv_sec: 0, tv_nsec }),
            );
        }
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

    pub fn has_failed(&self, member: usize) -> bool {
        field!(self.window(member), WindowHeader.failed).atomic().load(SeqCst) != 0
    }

    pub fn has_refused_more(&self, member: usize) -> bool {
        self.refusals(member) > self.terms.values[abi::TERM_REFUSALS as usize]
    }

    /// Counts one more refusal of this rank's, in its whole node.
    pub fn refuse(&self) {
        let refusals = self.refusals(self.member()) + 1;
        for member in 0..self.members() {
            let count = field!(self.window(member), WindowHeader.refusals).at(self.member());
            count.atomic().store(refusals, Release);
            self.wake(member);
        }
    }

    fn refusals(&self, member: usize) -> u32 {
        field!(self.own(), WindowHeader.refusals).at(member).atomic().load(Acquire)
    }

    fn record(&self, fault: Fault) -> Failed {
        field!(self.own(), WindowHeader.failed).atomic().store(1, SeqCst);
        // The host polls `kind`, so the other fields are written one by one before it.
        let record = field!(self.status(), Status.fault);
        field!(record, Fault.peer).set(fault.peer);
        field!(record, Fault.operation).set(self.terms.values[abi::TERM_OPERATION as usize]);
        field!(record, Fault.term).set(fault.term);
        field!(record, Fault.call).set(self.epoch);
        field!(record, Fault.ours).set(fault.ours);
        field!(record, Fault.theirs).set(fault.theirs);
        field!(record, Fault.kind).atomic().store(fault.kind, Release);
        Failed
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
