//! Carrying on without a rank.
//!
//! The survivors agree on which ranks are masked, fence those off, clear their own signals, and
//! reconnect the link. They keep their ranks, their experts and every address, so captured graphs
//! stay valid.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{mem, thread};

use ferry_bootstrap::{Bootstrap, Recovery};
use ferry_core::{Cause, Error, Result, Topology};
use ferry_executor::{CaptureGuard, Window};
use ferry_membership::{Ranks, Request};

use crate::group::Group;
use crate::nodes;
use crate::rank_state::RankState;

/// How long the kernels of a masked rank may take to end.
const FENCE_GRACE: Duration = Duration::from_millis(100);

/// How a recovery has ended.
pub(crate) struct Recovered {
    /// The lowest step that any rank has given.
    pub step: u64,
    /// Whether every rank has asked to unmask some.
    pub are_all_unmasking: bool,
}

impl Group {
    /// The ranks that the group goes on without, in order. See [`Group::recover`].
    pub fn masked(&self) -> Vec<usize> {
        self.state.masked.lock().iter().copied().collect()
    }

    /// With [`GroupOptions::masking`](crate::GroupOptions::masking), makes the group usable again
    /// after an error. The next call after an error recovers by itself, but a graph's replay
    /// cannot.
    ///
    /// It waits for the other ranks to do the same. A rank is masked if it has left, has been cut off
    /// for the timeout, or has kept the others waiting that long, in the failed call or here. A
    /// masked rank sends nothing, a top-k slot that names one of its experts counts as unused, and
    /// its own calls get [`Error::Masked`].
    ///
    /// Ranks may have failed in different calls. So each passes the number of the `step` of its own
    /// work that has failed, and all get back the lowest, from which they can repeat the work.
    ///
    /// Layouts and plans must be made anew. A graph that makes its own layouts and plans stays
    /// valid. If a call has failed and no method has returned its error yet, this returns that
    /// error instead.
    pub fn recover(&mut self, step: u64) -> Result<u64> {
        self.regroup(Request { step, ..Request::default() }, &Ranks::new()).map(|it| it.step)
    }

    /// Recovers before a call, if the caller has been given an error and no graph is being
    /// captured.
    pub(crate) fn recover_if_due(&self) -> Result<()> {
        let is_due =
            self.state.topology.is_masking() && self.state.is_reported.load(Ordering::Relaxed);
        if is_due && !self.state.context(1).is_capturing() {
            self.regroup(Request { step: u64::MAX, ..Request::default() }, &Ranks::new())?;
        }
        Ok(())
    }

    pub(crate) fn check_masking(&self) -> Result<()> {
        if !self.state.topology.is_masking() {
            let problem = "it was set up without `GroupOptions::masking`";
            return Err(Error::invalid("the group", problem));
        }
        Ok(())
    }

    /// Runs a recovery. `newcomers` are the new processes among the ranks that it is to unmask.
    pub(crate) fn regroup(&self, request: Request, newcomers: &Ranks) -> Result<Recovered> {
        let (state, _guard) = (&*self.state, CaptureGuard::take(self.device()));
        self.check_masking()?;
        state.check_awake()?;
        state.await_device()?;
        state.health.await_puts();
        if !state.is_reported.load(Ordering::Relaxed) {
            state.check()?;
        }
        let root_cause = state.health.await_root_cause();
        if state.has_retired.load(Ordering::Relaxed) {
            return state
                .check()
                .map(|()| Recovered { step: request.step, are_all_unmasking: false });
        }
        let overdue = root_cause
            .filter(|root_cause| root_cause.has_waited)
            .map(|root_cause| root_cause.blame.rank);
        self.sequence.clear();
        let outcome = state.recover(Request { overdue, ..request }, newcomers.clone());
        if let Err(error) = &outcome {
            state.masked.lock().insert(self.rank());
            if !matches!(error, Error::Masked { .. }) {
                state.has_retired.store(true, Ordering::Relaxed);
                state.threads.control.retire(error);
            }
            state.health.condemn(error.clone());
            // The caller may still replay a graph, so the rank fences off its own kernels. That
            // fails only if the CUDA context is lost.
            let _ = state.window.fence(state.topology.local_rank_of(self.rank()));
        }
        state.is_reported.store(outcome.is_err(), Ordering::Relaxed);
        outcome
    }
}

impl RankState {
    /// Agrees on the masked ranks and restarts the group. If the restart fails because of another
    /// rank, it begins again.
    fn recover(&self, mut request: Request, mut newcomers: Ranks) -> Result<Recovered> {
        let (rank, control) = (self.window.peers().rank as usize, &self.threads.control);
        let mut accused = BTreeSet::new();
        loop {
            let (step, is_unmasking) = (request.step, request.unmask.is_some());
            let mut recovery = control.begin_recovery(request)?;
            newcomers.retain(|rank| !recovery.masked.contains(rank));
            let restarted = self.restart(&mut recovery, is_unmasking);
            let error = match restarted.and_then(|all| recovery.finish().map(|()| all)) {
                Ok(are_all_unmasking) => {
                    tracing::warn!(rank, masked = ?recovery.masked, "the group has recovered");
                    *self.masked.lock() = recovery.masked;
                    return Ok(Recovered { step: recovery.step, are_all_unmasking });
                }
                Err(error) => error,
            };
            let root = recovery.bootstrap.present()[0];
            let blame = recovery.bootstrap.fail_with(&error);
            // No member is lost for a set-up that the newcomers may have spoiled. They may have
            // mapped this rank's window, so the next attempt must fence them off.
            if !newcomers.is_empty() && !matches!(error, Error::Aborted { .. }) {
                tracing::warn!(rank, ?newcomers, "going on without the new processes: {error}");
                self.masked.lock().retain(|rank| !newcomers.contains(rank));
                request = Request { step, mask: mem::take(&mut newcomers), ..Request::default() };
                continue;
            }
            let lost = match error {
                // All ranks get the same error, which names the one that the link blames.
                Error::Link { rank, .. } if recovery.masked.contains(&rank) => Some(root),
                Error::Link { rank, .. } => Some(rank),
                Error::Aborted { .. } => return Err(error),
                // Some rank has changed its proposal, which is nobody's fault.
                _ if blame.cause == Cause::Recovering => None,
                // The next vote waits until the silent member answers or is cut off.
                _ if control.is_any_member_silent() => None,
                _ if blame.rank == rank && !blame.is_loss() => return Err(error),
                // The accuser may be the one at fault, so the next vote decides. A rank that
                // survives it and is accused again is masked, or the attempts might never end.
                _ if blame.is_loss() => (!accused.insert(blame.rank)).then_some(blame.rank),
                _ => None,
            };
            if lost == Some(rank) && !blame.is_loss() {
                return Err(error);
            }
            if let Some(lost) = lost {
                tracing::warn!(rank, "masking rank {lost} too: {error}");
            }
            request = Request { step, mask: lost.into_iter().collect(), ..Request::default() };
        }
    }

    /// Fences off the newly masked ranks of this node, clears the window's signals, and reconnects.
    /// Returns whether all ranks are unmasking.
    fn restart(&self, recovery: &mut Recovery, is_unmasking: bool) -> Result<bool> {
        let Recovery { bootstrap, masked, alive, .. } = recovery;
        let (window, rank) = (&self.window, bootstrap.rank());
        let topology = self.topology.masking(masked.clone());
        let mut lost = topology.ranks_in(topology.node_of(rank)).to_vec();
        lost.retain(|peer| masked.contains(peer) && !self.masked.lock().contains(peer));
        // A rank that has itself been fenced off must not fence off the ranks that masked it.
        if !window.is_replaced() && !lost.is_empty() && !window.is_fenced()? {
            let mut alive = lost.iter().filter(|peer| alive.contains(peer));
            alive.try_for_each(|&peer| window.fence(topology.local_rank_of(peer)))?;
            thread::sleep(FENCE_GRACE);
        }
        self.threads.link.iter().for_each(|link| link.connection.abandon());

        window.restart(&topology)?;
        self.health.forget();
        // A rank may have missed new memory, if it was masked during a resume or an admission, or if
        // one of those has failed.
        let has_new_memory = window.is_replaced()
            || window.has_been_suspended()
            || self.has_seen_admission.load(Ordering::Relaxed);
        let fabric = &self.charter.is_on_fabric;
        let all =
            map_new_memory(bootstrap, window, &topology, fabric, has_new_memory, is_unmasking)?;
        self.reconnect(bootstrap, &topology).map(|()| all)
    }

    /// Connects the link again, if there is one, once all signals are cleared.
    pub fn reconnect(&self, bootstrap: &mut Bootstrap, topology: &Topology) -> Result<()> {
        if let Some(link) = &self.threads.link {
            link.connection.reconnect(bootstrap, &self.window, topology)?;
            self.health.watch(link);
        }
        Ok(())
    }
}

/// The first steps of a recovery's set-up, which newcomers take too. The ranks map each other's
/// windows again if any of them `has_new_memory`. Returns whether all of them are unmasking.
pub fn map_new_memory(
    bootstrap: &mut Bootstrap,
    window: &Window,
    topology: &Topology,
    is_on_fabric: &[bool],
    has_new_memory: bool,
    is_unmasking: bool,
) -> Result<bool> {
    let all = bootstrap.all_gather(&(has_new_memory, is_unmasking))?;
    if all.iter().any(|rank| rank.0) {
        nodes::map_windows(bootstrap, window, topology, is_on_fabric)?;
    }
    Ok(all.iter().all(|rank| rank.1))
}
