//! Decides when a simulation runs, among the host threads of its ranks.
//!
//! A simulation has no thread of its own: a host that waits for its GPU runs the kernels of all.
//! Normally any such host does, so the schedule depends on when the other hosts queue their work. In
//! *lockstep*, kernels run only while every host is waiting for its GPU or has finished, and stop as
//! soon as one host can go on. The schedule then depends on the seed alone.

use std::thread;
use std::time::{Duration, Instant};

use ferry_core::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::library::{Engine, Outcome};
use crate::backend::Work;

/// Outside lockstep, kernels that are stuck look at the clock and their status block this often.
const WAKE_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Host {
    /// It has not entered lockstep.
    Free,
    Running,
    Waiting,
    Finished,
}

struct State {
    engine: Engine,
    /// By rank.
    hosts: Vec<Host>,
    launched: Vec<u64>,
    /// Outside lockstep: the real time up to which the simulation's clock has been moved on.
    stuck_since: Option<Instant>,
}

pub struct Hosts {
    state: Mutex<State>,
    resumed: Condvar,
}

impl Hosts {
    pub fn new(engine: Engine, ranks: usize) -> Self {
        let (hosts, launched) = (vec![Host::Free; ranks], vec![0; ranks]);
        let state = State { engine, hosts, launched, stuck_since: None };
        Self { state: Mutex::new(state), resumed: Condvar::new() }
    }

    pub fn with_engine<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        work(&mut self.state.lock().engine)
    }

    /// # Safety
    ///
    /// The memory that `work` names must be valid until it has run.
    pub unsafe fn launch(&self, rank: usize, work: &Work) -> Result<()> {
        let mut state = self.state.lock();
        // Puts may still be under way to memory that has been freed since.
        if state.hosts[rank] == Host::Finished {
            return Err(Error::invalid("a simulated GPU", "it cannot be used after lockstep"));
        }
        // SAFETY: the caller's promise.
        unsafe { state.engine.launch(rank, work)? };
        state.launched[rank] += 1;
        Ok(())
    }

    /// How many launches the rank has queued so far.
    pub fn launched(&self, rank: usize) -> u64 {
        self.state.lock().launched[rank]
    }

    /// Whether the rank's first `count` launches have ended. Outside lockstep, it helps them on.
    pub fn poll(&self, rank: usize, count: u64) -> bool {
        let mut state = self.state.lock();
        if state.hosts[rank] == Host::Free && !state.has_ended(rank, count) {
            state.run_freely();
        }
        state.has_ended(rank, count)
    }

    /// Waits until the rank's launches have ended, or the simulation has failed.
    pub fn synchronize(&self, rank: usize) -> Result<()> {
        let mut state = self.state.lock();
        let count = state.launched[rank];
        while !state.has_ended(rank, count) {
            if state.hosts[rank] != Host::Free {
                self.wait_as(Host::Waiting, rank, &mut state);
            } else if state.run_freely() == Outcome::Stuck {
                MutexGuard::unlocked(&mut state, || thread::sleep(Duration::from_millis(1)));
            } else {
                MutexGuard::bump(&mut state);
            }
        }
        let failed = |cause| Error::Device { call: "the simulation".to_owned(), cause };
        state.engine.failure().map(failed).map_or(Ok(()), Err)
    }

    /// Waits until all ranks have entered.
    pub fn enter_lockstep(&self, rank: usize) {
        // A failure stays, and the rank's next wait returns it.
        let _ = self.synchronize(rank);
        let mut state = self.state.lock();
        assert!(state.hosts[rank] == Host::Free, "a rank enters lockstep once");
        if state.hosts.iter().filter(|&&host| host == Host::Free).count() == 1 {
            state.engine.begin_lockstep();
        }
        self.wait_as(Host::Waiting, rank, &mut state);
    }

    /// Waits until all ranks have finished.
    pub fn finish_lockstep(&self, rank: usize) {
        let _ = self.synchronize(rank);
        self.wait_as(Host::Finished, rank, &mut self.state.lock());
    }

    /// Blocks a host in lockstep until it may go on. The last host to block runs the kernels.
    fn wait_as(&self, host: Host, rank: usize, state: &mut MutexGuard<State>) {
        state.hosts[rank] = host;
        if state.hosts.iter().all(|host| matches!(host, Host::Waiting | Host::Finished)) {
            state.run_until_a_host_resumes();
            self.resumed.notify_all();
        }
        let is_blocked =
            |state: &mut State| state.hosts[rank] != Host::Running && !state.have_all_finished();
        self.resumed.wait_while(state, is_blocked);
    }
}

impl State {
    /// After a failure no launch touches memory again, so all count as ended.
    fn has_ended(&self, rank: usize, count: u64) -> bool {
        self.launched[rank] - self.engine.queued(rank) >= count || self.engine.failure().is_some()
    }

    fn have_all_finished(&self) -> bool {
        self.hosts.iter().all(|&host| host == Host::Finished)
    }

    fn run_until_a_host_resumes(&mut self) {
        loop {
            for rank in 0..self.hosts.len() {
                if self.hosts[rank] == Host::Waiting && self.has_ended(rank, self.launched[rank]) {
                    self.hosts[rank] = Host::Running;
                }
            }
            if self.hosts.contains(&Host::Running) || self.have_all_finished() {
                return;
            }
            self.engine.run();
        }
    }

    /// While kernels are stuck, their clock follows the real one, so that their timeouts hold.
    fn run_freely(&mut self) -> Outcome {
        let outcome = self.engine.run();
        if outcome != Outcome::Stuck {
            self.stuck_since = None;
            return outcome;
        }
        let stuck_for = self.stuck_since.get_or_insert_with(Instant::now).elapsed();
        if stuck_for >= WAKE_INTERVAL {
            self.engine.pass_time(stuck_for);
            self.stuck_since = None;
        }
        outcome
    }
}
