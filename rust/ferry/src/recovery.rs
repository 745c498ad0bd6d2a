//! Carrying on without a rank.
//!
//! The survivors agree on which ranks are masked, fence those off, clear their own signals, and
//! reconnect the link. They keep their ranks, their experts and every address, so captured graphs
//! stay valid.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use ferry_bootstrap::Reunion;
use ferry_core::{Cause, Error, Result};
use ferry_executor::CaptureGuard;
use ferry_membership::Request;

use crate::group::Group;
use crate::rank_state::RankState;

/// How long the kernels of a masked rank may take to end.
const FENCE_GRACE: Duration = Duration::from_millis(100);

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
        self.regroup(Request { step, ..Request::default() })
    }

    /// Recovers before a call, if the caller has been given an error and no graph is being
    /// captured.
    pub(crate) fn recover_if_due(&self) -> Result<()> {
        let is_due =
            self.state.topology.is_masking() && self.state.is_reported.load(Ordering::Relaxed);
        if is_due && !self.state.context(1).is_capturing() {
            self.regroup(Request { step: u64::MAX, ..Request::default() })?;
        }
        Ok(())
    }

    /// Runs a recovery.
    pub(crate) fn regroup(&self, request: Request) -> Result<u64> {
        let (state, _guard) = (&*self.state, CaptureGuard::take(self.device()));
        if !state.topology.is_masking() {
            return Err(Error::invalid(
                "the group",
                "it was set up without `GroupOptions::masking`",
            ));
        }
        state.await_device()?;
        state.health.await_puts();
        if !state.is_reported.load(Ordering::Relaxed) {
            state.check()?;
        }
        let verdict = state.health.await_verdict();
        if state.has_retired.load(Ordering::Relaxed) {
            return state.check().map(|()| request.step);
        }
        let overdue =
            verdict.filter(|verdict| verdict.has_waited).map(|verdict| verdict.blame.rank);
        self.sequence.clear();
        let outcome = state.reunite(Request { overdue, ..request });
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
    fn reunite(&self, mut request: Request) -> Result<u64> {
        let (rank, control) = (self.window.peers().rank as usize, &self.threads.control);
        let mut accused = BTreeSet::new();
        loop {
            let step = request.step;
            let mut reunion = control.reunite(request)?;
            let Err(error) = self.restart(&mut reunion).and_then(|()| reunion.finish()) else {
                tracing::warn!(rank, masked = ?reunion.masked, "the group has recovered");
                *self.masked.lock() = reunion.masked;
                return Ok(reunion.step);
            };
            let root = reunion.bootstrap.present()[0];
            let blame = reunion.bootstrap.fail_with(&error);
            let lost = match error {
                // All ranks get the same error, which names the one that the link blames.
                Error::Link { rank, .. } if reunion.masked.contains(&rank) => Some(root),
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
    fn restart(&self, Reunion { bootstrap, masked, alive, .. }: &mut Reunion) -> Result<()> {
        let (window, rank) = (&self.window, bootstrap.rank());
        let topology = self.topology.masking(masked.clone());
        let (lost, present): (Vec<usize>, Vec<usize>) = topology
            .ranks_in(topology.node_of(rank))
            .iter()
            .partition(|peer| masked.contains(peer));
        let lost: Vec<usize> =
            lost.into_iter().filter(|peer| !self.masked.lock().contains(peer)).collect();
        // A rank that has itself been fenced off must not fence off the ranks that masked it.
        if !window.is_replaced() && !lost.is_empty() && !window.is_fenced()? {
            let mut alive = lost.iter().filter(|peer| alive.contains(peer));
            alive.try_for_each(|&peer| window.fence(topology.local_rank_of(peer)))?;
            thread::sleep(FENCE_GRACE);
        }
        self.threads.link.iter().for_each(|link| link.connection.abandon());

        let fd = window.restart(&topology)?;
        self.health.forget();
        if let Some(fd) = fd {
            let follow = |peer, fd: BorrowedFd<'_>| window.follow(topology.local_rank_of(peer), fd);
            bootstrap.exchange_fds(&present, fd.as_fd(), follow)?;
        }
        if let Some(link) = &self.threads.link {
            link.connection.reconnect(bootstrap, window, &topology)?;
            self.health.watch(link);
        }
        Ok(())
    }
}
