//! What a job takes of each kind of memory. Where that is not known, the figures err on the low
//! side, so that a job that fits is never refused.

use std::path::Path;

use anyhow::Result;
use ferry::interop::capabilities;
use ferry::interop::diagnostics::resolved_link;
use ferry::{GroupOptions, Link};
use ferry_bootstrap::Place;
use ferry_core::{Topology, abi};
use rustix::process::{Resource, getrlimit};

use super::{Claim, host_claims};
use crate::emulation::Emulation;
use crate::machine::Machine;

/// The most that one round of a normal-mode call sends over a connection.
const LARGEST_MESSAGE: f64 = (1 << 20) as f64;
/// The smallest unit in which the host commits memory.
const PAGE: f64 = 4096.0;

/// The bytes that a job holds at its peak.
pub struct Footprint {
    /// The group's options, which size the library's own memory. Their arena is not counted.
    pub options: GroupOptions,
    /// What each process keeps on the host, such as every rank's routing.
    pub per_process: f64,
    pub ranks: Vec<RankFootprint>,
    /// What the reporting process takes of each GPU, or of the host, once the group has ended.
    pub afterwards: f64,
}

pub struct RankFootprint {
    /// The tensors on the rank's device, and those in its arena.
    pub own: Tensors,
    pub lent: Tensors,
    /// The bytes of the rows that its tokens have, and that its experts receive, in one call.
    pub token_bytes: f64,
    pub row_bytes: f64,
    pub is_low_latency: bool,
}

/// A GPU gives memory when it is allocated, and the host only when it is written.
#[derive(Clone, Copy)]
pub struct Tensors {
    pub allocated: f64,
    pub written: f64,
}

impl Tensors {
    pub fn full(bytes: f64) -> Self {
        Self { allocated: bytes, written: bytes }
    }
}

impl Footprint {
    /// What this process claims. `place` is its own, if a launcher has started it.
    pub fn claims(
        &self,
        machine: &Machine,
        topology: &Topology,
        place: Option<&Place>,
    ) -> Result<Vec<Claim>> {
        let sizes: Vec<_> =
            (0..topology.nodes()).map(|node| topology.ranks_in(node).len()).collect();
        let options = machine.with_flags(self.options.clone()).arena_bytes(0);
        let library = options.cluster_bytes(&sizes)?;
        let (window, wire) = (library.window as f64, library.wire as f64);
        let (is_wire_on_host, has_far_data) =
            (uses_tcp(&options)?, Emulation::from_env().has_far_data());
        let afterwards = if machine.reports() { self.afterwards } else { 0.0 };
        let place_words = place.map_or(String::new(), |place| format!(" on {}", place.name));

        let (mut host, mut addresses, mut gpus) = (0.0, 0.0, Vec::<Claim>::new());
        for (index, rank) in machine.own_ranks(topology.ranks()).enumerate() {
            let RankFootprint { own, lent, .. } = self.ranks[rank];
            let window = window + lent.allocated;
            addresses += own.allocated + window + wire;
            if rank >= machine.ranks_on_devices(topology.ranks()) {
                // A played rank writes only the sums for its tokens.
                host += self.ranks[rank].token_bytes;
                continue;
            }
            if machine.gpus == 0 {
                host +=
                    own.written + lent.written + self.ranks[rank].written_by_link(topology, wire);
                continue;
            }
            let far = if has_far_data { window } else { 0.0 };
            host += far + if is_wire_on_host { wire } else { 0.0 };
            // A process's ranks take its GPUs in turn.
            if index < machine.gpus {
                let device = machine.device(rank)?;
                gpus.push(Claim {
                    key: capabilities(&device).uuid.to_string(),
                    holder: format!("the GPU of rank {rank}{place_words} ({})", device.name()),
                    available: capabilities(&device).memory_bytes as u64,
                    needed: 0.0,
                });
            }
            gpus[index % machine.gpus].needed += own.allocated + window - far;
        }
        gpus.iter_mut().for_each(|gpu| gpu.needed = gpu.needed.max(afterwards));
        if machine.gpus == 0 {
            (host, addresses) = (f64::max(host, afterwards), f64::max(addresses, afterwards));
        }

        let mut claims = host_claims(self.per_process + host, place.map(|place| &*place.name));
        // Hosts may have the same name.
        claims
            .iter_mut()
            .for_each(|claim| claim.key += &format!("{:?}", place.map(|place| place.host)));
        claims.extend(gpus);
        claims.extend(getrlimit(Resource::As).current.map(|available| {
            let first = machine.own_ranks(topology.ranks()).start;
            let process =
                place.map_or("this process".to_owned(), |_| format!("rank {first}{place_words}"));
            let holder = format!("{process}, whose address space `ulimit -v` limits,");
            Claim { key: holder.clone(), holder, available, needed: self.per_process + addresses }
        }));
        Ok(claims)
    }
}

impl RankFootprint {
    /// What a CPU rank writes of its `wire` bytes of wire memory. Each connection takes a page or more.
    fn written_by_link(&self, topology: &Topology, wire: f64) -> f64 {
        let nodes = topology.nodes() as f64;
        if nodes == 1.0 {
            return 0.0;
        }
        // The average rank has a forwarder on every other node, and as many sources.
        let connections = 2.0 * (nodes - 1.0);
        if self.is_low_latency {
            // The rows of a combine pass through wire memory on both of their ranks.
            return wire.min(connections * PAGE + 2.0 * self.row_bytes * (1.0 - 1.0 / nodes));
        }
        // Each round of a call has the next wire slot, and fills it as far as the routing says.
        let slots = f64::from(abi::WIRE_SLOTS);
        let slot = wire / (topology.nodes() + topology.source_slots() - 2) as f64 / slots;
        let rounds = (self.token_bytes / slot.min(LARGEST_MESSAGE)).ceil().clamp(1.0, slots);
        wire.min(connections * (PAGE + (rounds - 1.0) * slot.min(PAGE)))
    }
}

/// Whether the link is sure to be TCP, with which a GPU's wire memory is pinned host memory.
fn uses_tcp(options: &GroupOptions) -> Result<bool> {
    let link = resolved_link(options)?;
    Ok(link == Link::Tcp || (link == Link::Auto && !Path::new("/dev/infiniband").exists()))
}
