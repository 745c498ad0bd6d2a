//! The steps that set up the verbs link, which a group and `ferry doctor` both take:
//!
//! 1. [`Selection`]: each rank chooses its port.
//! 2. [`Prepared`]: it opens the adapter, registers its wire memory and creates its queue pairs.
//! 3. [`Connecting`]: it connects the queue pairs, one peer at a time.
//!
//! A step returns an error only if the bootstrap fails. Any other failure is part of its result, so
//! that a group can give up at the first one, and the doctor can go on and report them all.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferry_bootstrap::Bootstrap;
use ferry_core::Result;
use ferry_executor::{Device, WireMemory, interop};
use serde::{Deserialize, Serialize};

use super::adapter::{Adapter, Ece, Registered, Route};
use super::addresses::{Addresses, flow_label};
use super::choice::{Shortlist, choose_layer, is_near, shortlists};
use super::driver::{PeerQueues, Queue, Verbs, WriteSizes, request_id};
use super::library::library;
use super::options::Options;
use crate::driver::Request;
use crate::rdma::ports::{fair_share, neighbours, spread};
use crate::rdma::sysfs::{Port, Sysfs};

/// `IBV_QPF_GRH_REQUIRED`, which a virtual function on InfiniBand may have.
const GRH_REQUIRED: u8 = 1;
/// The longest that a rank retries addresses that do not answer, counted over all of its peers.
const LONGEST_ASKING: Duration = Duration::from_secs(30);

/// A rank's choice of ports.
#[derive(Clone)]
pub struct Selection {
    pub sysfs: Sysfs,
    /// The PCI address of the rank's GPU.
    pub gpu: Option<String>,
    /// The rank's settings, or why its variables are refused.
    pub options: Result<Options, String>,
    /// The rank's best ports of each link layer, or why it has none.
    pub shortlists: Result<Vec<Shortlist>, String>,
    /// See [`choose_layer`]. Until [`Selection::share_out`], it goes by this rank alone.
    layer: (bool, &'static str),
    /// The indices of the rank's ports in [`Selection::best`]. Until [`Selection::share_out`] it has
    /// only the first.
    taken: Vec<usize>,
}

/// What a rank's peers need to connect to it.
#[derive(Serialize, Deserialize)]
pub struct PeerInfo {
    pub addresses: Addresses,
    lid: u16,
    needs_gid: bool,
    mtu: u32,
    wire: u64,
    key: u32,
    /// What its queue pairs offer in enhanced connection establishment, if the adapter has that.
    ece: Option<Ece>,
    /// The queue pairs for each peer that carry bytes.
    pub queue_pairs: usize,
}

/// A rank's queue pairs before they are connected.
pub struct Prepared {
    /// The driver that holds them, or why this rank has none.
    pub verbs: Result<Verbs, String>,
    /// Each rank's description of itself, or why it has no queue pairs.
    pub ranks: Vec<Result<PeerInfo, String>>,
}

/// A rank's queue pairs while they are being connected.
pub struct Connecting<'a> {
    pub prepared: Prepared,
    selection: &'a Selection,
    rank: usize,
    /// For each peer that has queue pairs for this rank, their numbers.
    numbers: BTreeMap<usize, Vec<u32>>,
    ask_until: Instant,
}

impl Selection {
    /// The arguments are those of [`shortlists`].
    pub fn new(
        sysfs: Sysfs,
        options: Result<Options, String>,
        gpu: Option<&str>,
        local_rank: usize,
        opens: impl Fn(&str) -> bool,
    ) -> Self {
        let lists = |options| shortlists(&sysfs, options, gpu, local_rank, opens);
        let shortlists = options.as_ref().map_err(Clone::clone).and_then(lists);
        let layer = choose_layer(&[shortlists.as_deref().unwrap_or_default()]);
        Self { sysfs, gpu: gpu.map(str::to_owned), options, shortlists, layer, taken: vec![0] }
    }

    /// The choice on this host, among the adapters that libibverbs can open.
    pub fn of_host(options: Result<Options, String>, device: &Device, local_rank: usize) -> Self {
        let gpu = interop::capabilities(device).pci_address.as_deref();
        let opens = |name: &str| library().and_then(|code| Adapter::open(code, name, 0)).is_ok();
        Self::new(Sysfs::of_host(), options, gpu, local_rank, opens)
    }

    /// Agrees on a link layer, and spreads the ranks of each host over their best ports of it. All
    /// ranks call it together. Returns each rank's shortlists, or why it has none.
    pub fn share_out(
        &mut self,
        bootstrap: &mut Bootstrap,
    ) -> Result<Vec<Result<Vec<Shortlist>, String>>> {
        let (neighbours, local_rank) = neighbours(bootstrap);
        let all = bootstrap.all_gather(&self.shortlists)?;
        let present = bootstrap.present().iter().filter_map(|&rank| all[rank].as_deref().ok());
        self.layer = choose_layer(&present.collect::<Vec<_>>());
        let lists = neighbours.iter().map(|&rank| all[rank].as_ref().ok());
        let host: Vec<&[Port]> =
            lists.map(|it| it.map_or(&[][..], |it| &self.pick(it).ports)).collect();
        // A port talks to the one with the same index on each peer, so all ranks need as many.
        let own = host[local_rank];
        let counts = bootstrap.all_gather(&self.port_count(own, &host))?;
        let taken = spread(&host, counts.into_iter().min().unwrap_or(1)).swap_remove(local_rank);
        self.taken =
            taken.iter().filter_map(|&port| own.iter().position(|it| it == port)).collect();
        Ok(all)
    }

    /// How many of its `best` ports the rank would take. Without a variable it takes more than one only
    /// if they are near its GPU, and the other ranks of its `host` do not need them.
    fn port_count(&self, best: &[Port], host: &[&[Port]]) -> usize {
        let (Ok(options), Some(first)) = (&self.options, best.first()) else { return 1 };
        let is_near =
            self.gpu.is_some() && is_near(&self.sysfs, options, self.gpu.as_deref(), first);
        let usual = if is_near { fair_share(best, host) } else { 1 };
        options.ports.unwrap_or(usual).min(best.len())
    }

    /// The rank's ports, of which [`Selection::chosen`] is the first.
    pub fn ports(&self) -> Vec<&Port> {
        let best = self.shortlists.iter().map(|lists| &self.pick(lists).ports);
        best.flat_map(|best| self.taken.iter().map(|&index| &best[index])).collect()
    }

    /// The same selection with only one of its ports.
    pub fn of_port(&self, index: usize) -> Self {
        Self { taken: vec![self.taken[index]], ..self.clone() }
    }

    /// The ports that are equally best for the rank, with the rules that chose them.
    pub fn best(&self) -> Result<Shortlist, String> {
        let lists = self.shortlists.as_ref()?;
        let mut best = self.pick(lists).clone();
        best.reasons.extend((lists.len() > 1).then(|| self.layer.1.to_owned()));
        Ok(best)
    }

    /// The rank's settings and its port, or why it has no port.
    pub fn chosen(&self) -> Result<(&Options, &Port), String> {
        Ok((self.options.as_ref()?, &self.pick(self.shortlists.as_ref()?).ports[self.taken[0]]))
    }

    /// A rank that lacks the group's link layer keeps its own, and connecting then names both ends.
    fn pick<'a>(&self, lists: &'a [Shortlist]) -> &'a Shortlist {
        lists.iter().find(|list| list.is_infiniband() == self.layer.0).unwrap_or(&lists[0])
    }

    /// Creates the rank's queue pairs. All ranks call it together. With `gpu_direct`, wire memory
    /// is on the GPU if the adapter can register it there.
    pub fn prepare(
        &self,
        bootstrap: &mut Bootstrap,
        request: &Request,
        gpu_direct: bool,
    ) -> Result<Prepared> {
        let (verbs, info) = match self.chosen() {
            Ok((options, port)) => {
                match prepare(self.sysfs.clone(), options, port, request, gpu_direct) {
                    Ok((verbs, info)) => (Ok(verbs), Ok(info)),
                    Err(cause) => (Err(cause.clone()), Err(format!("{port}: {cause}"))),
                }
            }
            Err(cause) => (Err(cause.clone()), Err(cause)),
        };
        Ok(Prepared { verbs, ranks: bootstrap.all_gather(&info)? })
    }

    /// Tells each peer the numbers of the queue pairs for it. All ranks call it together.
    pub fn begin_connecting(
        &self,
        bootstrap: &mut Bootstrap,
        request: &Request,
        prepared: Prepared,
    ) -> Result<Connecting<'_>> {
        let own = prepared.verbs.as_ref().map(Verbs::numbers).unwrap_or_default();
        let numbers = bootstrap.exchange(&own)?.into_iter().collect();
        // The peers must still be waiting in the bootstrap when this rank gives up on an address.
        let ask_until = Instant::now() + (request.timeout / 4).min(LONGEST_ASKING);
        Ok(Connecting { prepared, selection: self, rank: bootstrap.rank(), numbers, ask_until })
    }
}

impl Connecting<'_> {
    /// Connects the queue pairs for `peer`, which can take seconds if its address does not answer.
    /// The error is `None` if the peer has no queue pairs, because then the peer has the cause.
    pub fn connect(&mut self, peer: usize) -> Result<(), Option<String>> {
        let (rank, Prepared { verbs, ranks }) = (self.rank, &mut self.prepared);
        match (verbs, &self.selection.options, &ranks[rank], &ranks[peer], self.numbers.get(&peer))
        {
            (Ok(verbs), Ok(options), Ok(ours), Ok(theirs), Some(numbers)) => {
                connect(verbs, options, [ours, theirs], [rank, peer], numbers, self.ask_until)
                    .map_err(Some)
            }
            (Err(cause), ..) => Err(Some(format!("verbs do not work on rank {rank}: {cause}"))),
            _ => Err(None),
        }
    }
}

/// All that needs no peer.
fn prepare(
    sysfs: Sysfs,
    options: &Options,
    port: &Port,
    request: &Request,
    gpu_direct: bool,
) -> Result<(Verbs, PeerInfo), String> {
    let addresses = Addresses::of(&sysfs, options, port.clone())?;
    // Each peer's first queue pair is for signals without bytes.
    let for_each_peer = 1 + options.queue_pairs;
    let adapter =
        Adapter::open(library()?, &port.adapter, request.peers.len().max(1) * for_each_peer)?;
    let attributes = adapter.query_port(port.number)?;
    let wire = register(&adapter, options, request, gpu_direct)?;
    let peers = request.peers.iter().flat_map(|&peer| vec![peer; for_each_peer]);
    let queue = |(index, peer)| {
        Ok(Queue::new(
            adapter.create_queue_pair(port.number, options, request_id(index, true))?,
            peer,
        ))
    };
    let queues: Vec<Queue> = peers.enumerate().map(queue).collect::<Result<_, String>>()?;
    let info = PeerInfo {
        addresses,
        lid: attributes.lid,
        needs_gid: !port.is_infiniband || attributes.flags & GRH_REQUIRED != 0,
        mtu: attributes.active_mtu,
        wire: wire.memory.address(),
        key: wire.remote_key(),
        ece: queues.first().filter(|_| options.negotiates).and_then(|queue| queue.pair.ece()),
        queue_pairs: options.queue_pairs,
    };
    let largest = u64::from(attributes.max_msg_sz).clamp(1 << 20, 1 << 30);
    let separate_signal_above = options.separate_signal_above(port);
    let (connections, failures) = (BTreeMap::new(), Vec::new());
    Ok((
        Verbs {
            queues,
            wire,
            adapter,
            connections,
            sizes: WriteSizes { largest, separate_signal_above },
            sysfs,
            reports: Vec::new(),
            is_armed: false,
            failures,
        },
        info,
    ))
}

/// Wire memory on the GPU if the adapter can reach it there, and else on the host.
fn register(
    adapter: &std::sync::Arc<Adapter>,
    options: &Options,
    request: &Request,
    gpu_direct: bool,
) -> Result<Registered, String> {
    let (device, bytes) = (request.device, request.wire_bytes);
    let register = |memory: ferry_core::Result<WireMemory>| {
        adapter.register(memory.map_err(|error| error.to_string())?, options.relaxed)
    };
    if let Some(known) = request.wire {
        return register(Ok(known.clone()));
    }
    if gpu_direct {
        match register(WireMemory::on_gpu(device, bytes)) {
            Ok(registered) => return Ok(registered),
            Err(cause) => {
                tracing::warn!("staging RDMA through host memory, which is slower: {cause}")
            }
        }
    }
    register(WireMemory::on_host(device, bytes))
        .map_err(|cause| format!("for {bytes} bytes, {cause}"))
}

/// Connects the queue pairs for `peer` to its `numbers`, as many as the more modest end has.
fn connect(
    verbs: &mut Verbs,
    options: &Options,
    [ours, theirs]: [&PeerInfo; 2],
    [rank, peer]: [usize; 2],
    numbers: &[u32],
    ask_until: Instant,
) -> Result<(), String> {
    let ends = Addresses::pair((rank, &ours.addresses), (peer, &theirs.addresses))?;
    let subnet = |index: usize| ends[index].gid.address.to_bits() >> 64;
    let first = verbs.queues.partition_point(|queue| queue.peer < peer);
    let pairs = first..first + 1 + ours.queue_pairs.min(theirs.queue_pairs);
    for (index, &number) in pairs.clone().zip(numbers) {
        let route = Route {
            ends: &ends,
            number,
            lid: theirs.lid,
            is_global: ours.needs_gid || theirs.needs_gid || subnet(0) != subnet(1),
            mtu: ours.mtu.min(theirs.mtu),
            flow_label: flow_label(rank, peer, index - first),
            ece: theirs.ece.filter(|it| ours.ece.is_some_and(|own| own.vendor == it.vendor)),
            ask_until,
        };
        verbs.queues[index].pair.connect(&route, options).map_err(|cause| {
            format!(
                "{} cannot reach {}: {cause}; a port may be down, or the addresses have no route",
                ends[0], ends[1]
            )
        })?;
    }
    let connection = PeerQueues {
        ends,
        remote_address: theirs.wire,
        remote_key: theirs.key,
        for_signals: first,
        for_bytes: pairs.skip(1).collect(),
    };
    verbs.connections.insert(peer, connection);
    Ok(())
}
