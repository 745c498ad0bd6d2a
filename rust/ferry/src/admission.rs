//! Changing a running group's members on purpose: admitting new processes, and letting ranks leave.
//!
//! Either is a meeting, in which the members agree on the ranks, and then a recovery that unmasks or
//! masks those. `newcomer.rs` has a new process's side.

use std::sync::atomic::Ordering;

use ferry_core::{Error, Result, check_limit};
use ferry_executor::CaptureGuard;
use ferry_membership::{Ranks, Request};

use crate::charter::agree;
use crate::group::Group;
use crate::meeting::first_of;

impl Group {
    /// An invitation with which a new process can take the place of `rank`, once that is masked. Any
    /// one rank makes it, and the process passes it to
    /// [`Rendezvous::invited`](crate::Rendezvous::invited).
    ///
    /// The text has the group's secret, so guard it like that. It is valid for as long as this
    /// rank's group lives, and this rank listens at a TCP port for that time.
    ///
    /// The new process needs the group's options. It must run on the host or in the NVLink domain of
    /// its node's living ranks, or anywhere if there are none.
    pub fn invite(&self, rank: usize) -> Result<String> {
        self.check_masking()?;
        self.check_ranks("the rank to invite", &[rank])?;
        if self.masked().contains(&self.rank()) {
            return Err(Error::Masked { rank: self.rank() });
        }
        if rank == self.rank() {
            return Err(Error::invalid("the rank to invite", "it is this rank itself"));
        }
        self.state.threads.control.invite(rank, &self.state.charter)
    }

    /// Admits the invited processes that are ready, and returns their ranks. All ranks call it
    /// together, with the `step` of their work that comes next, which the newcomers get as their
    /// [`Group::first_step`].
    ///
    /// It waits for the calls of all ranks, but never for a process to start. If none is ready,
    /// nothing changes, so it can be called every few steps. Otherwise layouts and plans must be made
    /// anew as after [`Group::recover`], and graphs stay valid. A newcomer that dies or falls silent
    /// meanwhile is left out after about a second.
    pub fn admit(&mut self, step: u64) -> Result<Vec<usize>> {
        let device = self.device().clone();
        let _guard = CaptureGuard::take(&device);
        self.check_masking()?;
        self.pause("admit")?;
        self.admit_among(&(0..self.ranks()).collect(), step)
    }

    /// The step that the members passed to [`Group::admit`] when they admitted this process. It is 0
    /// on the ranks that formed the group.
    pub fn first_step(&self) -> u64 {
        self.first_step
    }

    /// Lets `ranks` leave in good order. All ranks call it together, those included.
    ///
    /// It waits for the calls of all ranks, and then masks `ranks` as [`Group::recover`] would, but no
    /// call fails. They can then drop their groups.
    pub fn remove(&mut self, ranks: &[usize]) -> Result<()> {
        let _guard = CaptureGuard::take(self.device());
        self.check_masking()?;
        let mask = match self.check_ranks("the rank to remove", ranks) {
            Ok(mask) => mask,
            Err(error) => return self.call(|_| Err(error)),
        };
        self.pause("remove")?;
        let objection = self.state.meet("remove", |bootstrap| {
            agree(bootstrap, &[("the ranks to remove".to_owned(), format!("{mask:?}"))])?;
            first_of(bootstrap, self.calls_in_flight())
        })?;
        if let Some((rank, cause)) = objection {
            return Err(Error::invalid("remove", format!("rank {rank} {cause}")));
        }
        let is_leaving = mask.contains(&self.rank());
        match self.regroup(Request { step: u64::MAX, mask, ..Request::default() }, &Ranks::new()) {
            Err(Error::Masked { rank }) if is_leaving => {
                self.state.masked.lock().insert(rank);
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    }

    /// [`Group::admit`] for the ranks that all members have in `wanted`. No rank may be in a call.
    pub(crate) fn admit_among(&mut self, wanted: &Ranks, step: u64) -> Result<Vec<usize>> {
        let (state, control) = (&*self.state, &self.state.threads.control);
        let objection = |rank| {
            let topology = &state.topology;
            let is_near = topology.node_of(rank) == topology.node_of(self.rank());
            let is_thread =
                is_near && state.window.shares_mapping_with(topology.local_rank_of(rank));
            let cause = is_thread.then(|| "had it as a thread of its own process".to_owned());
            cause.or(self.calls_in_flight()).map(|cause| format!("rank {} {cause}", self.rank()))
        };
        let arrivals = state.meet("admit", |bootstrap| {
            bootstrap.barrier("call admit")?;
            control.connect_to_applicants(bootstrap, wanted, &state.charter.is_on_fabric, objection)
        })?;
        let Some(arrivals) = arrivals else { return Ok(Vec::new()) };
        let newcomers = arrivals.ranks();
        state.health.set_hosts(arrivals.hosts());
        state.has_seen_admission.store(true, Ordering::Relaxed);
        control.take_over(arrivals);
        let request = Request { step, unmask: Some(newcomers.clone()), ..Request::default() };
        self.regroup(request, &newcomers)?;
        let admitted: Vec<usize> = newcomers.difference(&state.masked.lock()).copied().collect();
        self.forget_waits_for(&admitted).map(|()| admitted)
    }

    pub(crate) fn check_ranks(&self, name: &'static str, ranks: &[usize]) -> Result<Ranks> {
        let check = |&rank| check_limit(name, rank, 0, self.ranks() as u32 - 1).map(|_| rank);
        ranks.iter().map(check).collect()
    }

    /// This rank's objection to a recovery, which would lose its low-latency calls in flight.
    pub(crate) fn calls_in_flight(&self) -> Option<String> {
        let calls = self.sequence.in_flight();
        (calls > 0).then(|| format!("has low-latency calls in flight ({calls}); receive them"))
    }
}
