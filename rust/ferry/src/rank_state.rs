//! What one rank of a group owns: its window, its threads, and what it knows of failures.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferry_bootstrap::Control;
use ferry_core::{DType, Result, Topology, abi};
use ferry_executor::{Budget, LaunchContext, Tensor, Window, interop};
use ferry_internode::AcrossNodes;
use ferry_intranode::OneNode;
use ferry_layout::{NodeMap, Transport};
use ferry_link::{Observer, OpenLink};
use ferry_low_latency::Slots;
use parking_lot::Mutex;

use crate::charter::Charter;
use crate::health::Health;
use crate::options::Layouts;

/// What serves a rank beside its kernels. The fields are dropped in this order, so that the rank's
/// last puts leave before the control channel tells the peers that it has closed.
pub struct ServiceThreads {
    /// The link to the other nodes, with its proxy thread if it has one. `None` on one node.
    pub link: Option<OpenLink>,
    pub control: Control,
}

/// Everything that a rank needs to make calls. Its [`Group`](crate::Group) shares it with the
/// low-latency calls in flight, which may outlive the group.
pub struct RankState {
    /// The window shares them, so that they keep running until its queued calls have ended.
    pub threads: Arc<ServiceThreads>,
    pub window: Window,
    pub health: Arc<Health>,
    /// The topology at set-up, with no rank masked.
    pub topology: Topology,
    pub nodes: NodeMap,
    pub transport: Box<dyn Transport + Send + Sync>,
    /// `None` if the group was set up without low-latency mode.
    pub slots: Option<Slots>,
    /// The size of wire memory, which is 0 on one node.
    pub wire_bytes: usize,
    pub charter: Charter,
    pub masked: Mutex<BTreeSet<usize>>,
    /// Whether the caller has been given the error of the present failure.
    pub is_reported: AtomicBool,
    /// Whether a recovery has failed here for good.
    pub has_retired: AtomicBool,
    /// Whether the rank has taken part in an admission, on either side.
    pub has_seen_admission: AtomicBool,
}

impl RankState {
    /// Puts together a rank that has set up with its peers.
    pub fn new(
        threads: ServiceThreads,
        mut window: Window,
        health: Arc<Health>,
        (topology, nodes): (Topology, NodeMap),
        layouts: &Layouts,
        charter: Charter,
        masked: BTreeSet<usize>,
    ) -> Self {
        let (rank, threads) = (window.peers().rank as usize, Arc::new(threads));
        tracing::info!(
            rank,
            ranks = topology.ranks(),
            node = topology.node_of(rank),
            nodes = topology.nodes(),
            device = window.device().name(),
            image = window.capabilities().image.map(|image| image.to_string()),
            window_bytes = window.identity().bytes,
            default_sms = charter.default_sms,
            "joined"
        );
        window.hold_until_closed(threads.clone());
        let transport: Box<dyn Transport + Send + Sync> = match window.internode() {
            Some(internode) => Box::new(AcrossNodes(*internode)),
            None => Box::new(OneNode),
        };
        Self {
            threads,
            window,
            health,
            topology,
            nodes,
            transport,
            slots: layouts.slots,
            wire_bytes: layouts.wire.map_or(0, |wire| wire.bytes),
            charter,
            masked: Mutex::new(masked),
            is_reported: false.into(),
            has_retired: false.into(),
            has_seen_admission: false.into(),
        }
    }

    pub fn context(&self, sms: u32) -> LaunchContext<'_> {
        LaunchContext { window: &self.window, budget: Budget { sms, ..self.charter.budget } }
    }

    pub fn queue_barrier(&self, context: &LaunchContext) -> Result<()> {
        self.transport.barrier(context, abi::CallSignature::new(abi::OP_BARRIER, 0, &[]))
    }

    /// A tensor in the arena, or `None` if the arena is full or the rank has failed.
    pub fn try_lend(&self, rows: usize, columns: usize, dtype: DType) -> Result<Option<Tensor>> {
        // A late peer may still be writing to the outputs of a call that has failed.
        let lent = self.window.lend(rows, columns, dtype)?;
        Ok(lent.filter(|_| !self.health.has_failed()))
    }

    /// Waits for the queued calls. If the host program is interrupted meanwhile, they are aborted.
    pub fn await_device(&self) -> Result<()> {
        let device = self.window.device();
        if interop::is_interrupted_before_idle(device) {
            self.window.status().abort();
        }
        device.synchronize()
    }

    /// Waits until the puts of the calls that have ended have left, unless the rank has failed.
    pub fn await_puts(&self) {
        self.health.await_puts();
        let link = self.threads.link.as_ref().filter(|_| !self.health.has_failed());
        if let Some(Err(cause)) = link.map(|link| link.connection.flush()) {
            self.health.link_failed(None, cause);
        }
    }

    /// Tells the peers that this rank will not make its next call. A rank that has failed says
    /// nothing here, because the peers must hear of the failure instead, and a suspended one
    /// has no peer that waits.
    pub fn refuse(&self) {
        if !self.health.has_failed() && !self.window.is_suspended() {
            // If even this cannot be queued, they learn of it when the group is dropped.
            let _ = self.transport.refuse(&self.context(1));
        }
    }

    /// Returns the failure that has stopped this rank, if there is one. That counts as reporting
    /// it, so the error must be passed on to the user.
    pub fn check(&self) -> Result<()> {
        let Some(root_cause) = self.health.await_root_cause() else { return Ok(()) };
        self.threads.control.announce();
        self.is_reported.store(true, Ordering::Relaxed);
        Err(root_cause.error)
    }
}
