//! Giving a group's memory back for a while.
//!
//! To suspend, the ranks wait for each other's calls, agree that nothing lies in the memory, close the
//! link, and unmap their windows. To resume, they allocate anew, map each other's windows at the old
//! addresses, and connect the link again. The signals then start from zero, as after a recovery. The
//! membership stays, and so do layouts, plans and graphs.

use ferry_core::{Error, Result, Topology};
use ferry_executor::{CaptureGuard, WireMemory};

use crate::group::Group;
use crate::meeting::first_of;
use crate::nodes;
use crate::rank_state::RankState;

impl Group {
    /// Gives the group's memory back to the device, until [`Group::resume`]. All ranks call it
    /// together, and it waits for their calls. On a suspended group it does nothing.
    ///
    /// Meanwhile every call is refused. A graph's replay moves nothing, and the next
    /// [`Group::synchronize`], [`Group::check`] or [`Group::resume`] returns an error for it. An arena
    /// that groups share is freed when the last of them is suspended.
    ///
    /// # Errors
    ///
    /// All ranks refuse it, and the group goes on, if any of them has a tensor that this group has
    /// lent, a graph that uses one, or a low-latency call in flight. They also refuse it on the
    /// `nvshmem` link. A peer that has left or does not call it fails it like any other call.
    pub fn suspend(&mut self) -> Result<()> {
        self.suspend_with(0)
    }

    /// Allocates the memory of a suspended group again, at the same addresses, so that its graphs,
    /// layouts and plans stay valid. All ranks call it together. On a group that is not suspended it
    /// does nothing.
    ///
    /// # Errors
    ///
    /// If a rank has too little memory, all get an error and stay suspended, so they can try again.
    /// A peer that has left or does not call it fails it like any other call, and with masking the
    /// group then [recovers](Group::recover). An error for a replay comes after the group has resumed.
    pub fn resume(&mut self) -> Result<()> {
        let (state, _guard) = (&*self.state, CaptureGuard::take(self.device()));
        if !self.is_suspended() {
            self.recover_if_due()?;
            return state.check();
        }
        state.await_device()?;
        if !state.health.has_failed() {
            state.health.forget();
            state.window.status().clear();
        }
        // The memory comes first, since a recovery needs it if the meeting fails.
        let topology = state.current_topology();
        let restored = state.restore(&topology);
        let objection = state.meet("resume", |bootstrap| {
            bootstrap.barrier("call resume")?;
            let objection = first_of(bootstrap, restored.as_ref().err().map(Error::to_string))?;
            if objection.is_none() {
                let is_on_fabric = &state.charter.is_on_fabric;
                nodes::map_windows(bootstrap, &state.window, &topology, is_on_fabric)?;
                state.reconnect(bootstrap, &topology)?;
            }
            Ok(objection)
        })?;
        let Some((rank, cause)) = objection else { return state.check_replays() };
        restored?;
        state.release()?;
        Err(Error::Device { call: format!("resuming rank {rank}"), cause })
    }

    /// Whether the group has given its memory back.
    pub fn is_suspended(&self) -> bool {
        self.state.window.is_suspended()
    }

    /// [`Group::suspend`], for a caller that has itself lent `lent` tensors from the arena.
    pub(crate) fn suspend_with(&self, lent: usize) -> Result<()> {
        let (state, _guard) = (&*self.state, CaptureGuard::take(self.device()));
        if self.is_suspended() {
            return Ok(());
        }
        if let Some(link) = self.link().filter(|_| state.wire().is_none()) {
            let problem = format!(
                "the {link} link cannot give its memory back; verbs, libfabric and tcp can"
            );
            return self.call(|_| Err(refusal(problem)));
        }
        self.pause("suspend")?;
        let own = match lent + state.window.lent_tensors() {
            0 => self.calls_in_flight(),
            lent => Some(format!(
                "still has lent (zero-copy) tensors ({lent}); drop them, or replace them by copies"
            )),
        };
        let objection = state.meet("suspend", |bootstrap| {
            bootstrap.barrier("call suspend")?;
            let objection = first_of(bootstrap, own)?;
            if objection.is_none() {
                state.health.ignore_link();
                bootstrap.barrier("agree to suspend")?;
                // A window is free only once the whole node has unmapped it. The meeting's last
                // barrier waits for that.
                state.release()?;
            }
            Ok(objection)
        });
        if objection.is_err() && self.is_suspended() {
            // A recovery needs the memory. If it is gone already, `resume` can try again.
            let _ = state.restore(&state.current_topology()).and(state.window.stop_kernels());
        }
        objection?.map_or(Ok(()), |(rank, cause)| Err(refusal(format!("rank {rank} {cause}"))))
    }
}

fn refusal(problem: impl Into<String>) -> Error {
    Error::invalid("suspend", problem)
}

impl RankState {
    /// Refuses a call while the group is suspended.
    pub fn check_awake(&self) -> Result<()> {
        if self.window.is_suspended() {
            return Err(Error::invalid("the group", "it is suspended; resume it first"));
        }
        Ok(())
    }

    /// Returns an error if a graph has been replayed on the suspended group since the last check.
    pub fn check_replays(&self) -> Result<()> {
        if self.window.status().take_ran_suspended() {
            let problem =
                "it was replayed while its group was suspended, so its outputs are invalid";
            return Err(Error::invalid("a graph", problem));
        }
        Ok(())
    }

    /// The link's wire memory, if that is Ferry's own.
    pub fn wire(&self) -> Option<&WireMemory> {
        self.threads.link.as_ref()?.connection.wire()
    }

    fn current_topology(&self) -> Topology {
        match self.topology.is_masking() {
            true => self.topology.masking(self.masked.lock().clone()),
            false => self.topology.clone(),
        }
    }

    fn release(&self) -> Result<()> {
        if let Some(link) = &self.threads.link {
            link.connection.abandon();
            self.health.watch(link);
        }
        self.wire().into_iter().for_each(WireMemory::release);
        self.window.suspend()
    }

    /// Undoes [`RankState::release`] on this rank alone. After an error the rank stays suspended.
    fn restore(&self, topology: &Topology) -> Result<()> {
        self.wire().map_or(Ok(()), WireMemory::restore)?;
        let restored = self.window.restore(topology);
        restored.inspect_err(|_| self.wire().into_iter().for_each(WireMemory::release))
    }
}
