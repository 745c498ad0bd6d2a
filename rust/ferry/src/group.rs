//! The group: its life, its memory and its errors.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use ferry_bootstrap::Rendezvous;
use ferry_core::{DType, EvenSplit, Result};
use ferry_executor::{CaptureGuard, Device, LaunchContext, Tensor};
use ferry_link::Link;

use crate::in_flight::Sequence;
use crate::options::{GroupOptions, check_sms};
use crate::rank_state::RankState;
use crate::setup;

/// One rank's membership of a group.
///
/// All ranks make the same calls in the same order. On a GPU a call returns once it is queued, so
/// its outputs are known to be good only after [`Group::synchronize`].
///
/// # Errors
///
/// A call with bad arguments is refused before anything runs. If every rank refuses it the group
/// goes on; otherwise the others get [`Error::PeerRefused`](crate::Error::PeerRefused). That, like
/// every fault in a running call, ends the group: this and all later calls return the same error,
/// and the peers' calls fail with its cause. The device stays usable, and can join a new group.
/// Drop the failed call's lent outputs, which a late peer may still be writing. With
/// [`GroupOptions::masking`] the group [recovers](Group::recover) instead.
///
/// Dropping a group waits for no call: those still queued get two seconds to finish. Across nodes it
/// waits up to two seconds for puts that have not left.
pub struct Group {
    pub(crate) state: Arc<RankState>,
    pub(crate) sequence: Arc<Sequence>,
    sms: u32,
}

/// The bytes of rows and scales that a rank's normal-mode calls have moved to and from each peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// By peer: what this rank stored in the peer's memory, or put on the wire to it.
    pub written: Vec<u64>,
    /// By peer: what this rank loaded from it.
    pub read: Vec<u64>,
    /// The rows that its dispatches, in either mode, have sent to other nodes.
    pub wire_rows: u64,
}

impl Group {
    /// Waits for the other ranks, from 1 to 1024 in all, finds out which share a node, and sets up
    /// the group.
    pub fn join(device: &Device, rendezvous: Rendezvous, options: &GroupOptions) -> Result<Self> {
        let state = setup::join(device, rendezvous, options)?;
        let mut group =
            Self { sms: state.default_sms, state: Arc::new(state), sequence: Arc::default() };
        options.sms.map_or(Ok(()), |sms| group.set_sms(sms))?;
        Ok(group)
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.state.window.peers().rank as usize
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.state.window.peers().ranks as usize
    }

    /// The node of each rank. The ranks of a node, at most 64, are on one host and can map each
    /// other's memory. Nodes are numbered as they first appear.
    pub fn nodes(&self) -> Vec<usize> {
        (0..self.ranks()).map(|rank| self.state.topology.node_of(rank)).collect()
    }

    /// What carries tokens between the nodes, if there are several.
    pub fn link(&self) -> Option<Link> {
        let nvshmem = self.state.threads.flusher.as_ref().map(|_| Link::Nvshmem);
        self.state.connected.as_ref().map(|connected| connected.link).or(nvshmem)
    }

    /// Where this rank's calls run. Their tensors must belong to it.
    pub fn device(&self) -> &Device {
        self.state.window.device()
    }

    /// This rank's experts, of `experts` in all. They go to the ranks evenly and in order, the
    /// first ranks taking the remainder.
    pub fn local_experts(&self, experts: usize) -> Range<usize> {
        EvenSplit::new(experts, self.ranks()).range(self.rank())
    }

    /// The SM budget in force. On the CPU it is 1.
    pub fn sms(&self) -> usize {
        self.sms as usize
    }

    /// Changes [`GroupOptions::sms`] for later calls. All ranks must do so between the same calls.
    pub fn set_sms(&mut self, sms: usize) -> Result<()> {
        self.sms = check_sms(sms)?.min(self.state.budget.sms);
        Ok(())
    }

    /// A tensor that the peers can reach, which spares a copy as the output of a dispatch or the
    /// input of a combine. In every other way it is like one from [`Device::empty`], and if the
    /// arena is full it is one. Results are the same either way.
    pub fn lend(&self, rows: usize, columns: usize, dtype: DType) -> Result<Tensor> {
        match self.state.try_lend(rows, columns, dtype)? {
            Some(tensor) => Ok(tensor),
            None => self.device().empty(rows, columns, dtype),
        }
    }

    /// Whether `tensor` lies in this group's arena.
    pub fn is_lent(&self, tensor: &Tensor) -> bool {
        self.state.window.offset_of(tensor).is_some()
    }

    /// Queues a call that ends on no rank before it has begun on all.
    pub fn barrier(&mut self) -> Result<()> {
        self.call(|context| self.state.transport.barrier(context))
    }

    /// Waits for the device and the link, and returns the fault of any call so far, replayed ones included.
    ///
    /// Failing that, it returns the first expert id that was out of range since it last did. That
    /// slot was not routed, and the group goes on.
    pub fn synchronize(&self) -> Result<()> {
        self.state.await_device()?;
        self.state.await_puts();
        self.check()
    }

    /// The same without waiting, for the calls that have ended so far.
    pub fn check(&self) -> Result<()> {
        self.state.check()?;
        self.state.health.check_routing()
    }

    /// Waits for the device, and returns this rank's traffic since it joined.
    pub fn traffic(&self) -> Result<Traffic> {
        let (traffic, ranks) = (self.state.window.traffic()?, self.ranks());
        Ok(Traffic {
            written: traffic.written[..ranks].to_vec(),
            read: traffic.read[..ranks].to_vec(),
            wire_rows: traffic.wire_rows,
        })
    }

    /// Makes a call, or tells the peers that this rank will not.
    pub(crate) fn call<T>(&self, work: impl FnOnce(&LaunchContext) -> Result<T>) -> Result<T> {
        let _guard = CaptureGuard::take(self.device());
        let context = self.state.context(self.sms);
        self.recover_if_due()?;
        self.state.check()?;
        let result = work(&context).inspect_err(|error| {
            tracing::debug!(rank = self.rank(), %error, "refused a call");
            self.state.refuse();
        })?;
        self.state.check().map(|()| result)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Group");
        fields.field("rank", &self.rank()).field("ranks", &self.ranks()).finish_non_exhaustive()
    }
}
