//! The link over RDMA verbs: RC queue pairs on InfiniBand or RoCE.
//!
//! The ranks set it up in steps, after each of which all know whether it has failed on any. So they
//! can still turn to another link together.

mod adapter;
mod blame;
mod choice;
mod driver;
mod explain;
mod library;
mod options;
pub(crate) mod survey;
mod sysfs;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferry_bootstrap::Bootstrap;
use ferry_core::Error;
use ferry_executor::{DeviceKind, WireMemory, interop};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::adapter::{Adapter, Registered, Route};
pub(crate) use self::blame::Strikes;
use self::choice::{Addresses, best_ports, flow_label, spread};
use self::driver::{Connection, Queue, Verbs, request_id};
use self::library::library;
use self::options::Options;
use self::sysfs::{Port, Sysfs};
use crate::affinity;
use crate::connect::{Opened, Request};

/// `IBV_QPF_GRH_REQUIRED`, which a virtual function on InfiniBand may have.
const GRH_REQUIRED: u8 = 1;
/// The longest that a rank goes on asking for addresses that do not answer, all of them together.
const LONGEST_ASKING: Duration = Duration::from_secs(30);

pub(crate) enum Refusal {
    /// The same on all ranks, whose meeting goes on.
    Unusable {
        rank: usize,
        cause: String,
    },
    Fatal(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// What a rank's peers need to reach it.
#[derive(Serialize, Deserialize)]
struct Card {
    addresses: Addresses,
    lid: u16,
    needs_gid: bool,
    mtu: u32,
    wire: u64,
    key: u32,
    queue_pairs: usize,
}

/// Every rank's value, unless one has none.
fn all<T: Serialize + DeserializeOwned>(
    bootstrap: &mut Bootstrap,
    own: Result<T, String>,
) -> Result<Vec<T>, Refusal> {
    let outcomes = bootstrap.all_gather(&own)?.into_iter().enumerate();
    outcomes
        .map(|(rank, outcome)| outcome.map_err(|cause| Refusal::Unusable { rank, cause }))
        .collect()
}

pub(crate) fn open(
    bootstrap: &mut Bootstrap,
    request: &Request,
    strikes: &Strikes,
) -> Result<Opened, Refusal> {
    let (rank, sysfs) = (bootstrap.rank(), Sysfs("/sys".into()));
    let options = Options::read(bootstrap.settings())?;
    let port = choose_port(bootstrap, &sysfs, &options, request)?;
    let cores = affinity::cores_near(&sysfs.adapter(&port.adapter));

    let patience = options.patience(request.timeout);
    let mut gpu_direct = is_near(&sysfs, &options, &port, request);
    let verbs = loop {
        let mut verbs = set_up(bootstrap, &sysfs, &options, &port, request, gpu_direct, strikes)?;
        let on_gpus = bootstrap.all_gather(&!verbs.wire.memory.is_on_host())?.contains(&true);
        match strikes.judge(bootstrap, verbs.try_out(request.doorbell, patience)) {
            Err(Refusal::Unusable { cause, .. }) if on_gpus && request.wire.is_none() => {
                if rank == 0 {
                    tracing::warn!("trying again without GPUDirect RDMA: {cause}");
                }
                gpu_direct = false;
            }
            outcome => break outcome.map(|()| verbs)?,
        }
    };
    strikes.clear();

    let (wire, first) = (verbs.wire.memory.clone(), verbs.connections.values().next());
    let own = first.map(|connection| connection.ends[0].to_string());
    tracing::info!(
        rank,
        own,
        gpu_direct = !wire.is_on_host(),
        connections = verbs.connections.len(),
        "the link is verbs"
    );
    Ok(Opened { driver: Box::new(verbs), wire, cores })
}

/// Whether the rank has a GPU that its adapter is to read and write.
fn is_near(sysfs: &Sysfs, options: &Options, port: &Port, request: &Request) -> bool {
    let gpu = interop::capabilities(request.device).pci_address.as_deref();
    let is_near = choice::is_near(sysfs, options, gpu, port);
    let is_gpu = request.device.kind() == DeviceKind::Cuda;
    if is_gpu && !is_near && options.gpu_direct_within > 0 {
        tracing::warn!(
            "staging RDMA through host memory, as {port} is far from the GPU on PCIe; \
             FERRY_NET_GDR_LEVEL=SYS uses GPUDirect RDMA all the same"
        );
    }
    is_gpu && is_near
}

/// Connects all queue pairs.
fn set_up(
    bootstrap: &mut Bootstrap,
    sysfs: &Sysfs,
    options: &Options,
    port: &Port,
    request: &Request,
    gpu_direct: bool,
    strikes: &Strikes,
) -> Result<Verbs, Refusal> {
    let (rank, mut verbs) = (bootstrap.rank(), None);
    let prepared = prepare(sysfs.clone(), options, port, request, gpu_direct)
        .map_err(|cause| format!("{port}: {cause}"));
    let cards = all(bootstrap, prepared.map(|(prepared, card)| (verbs = Some(prepared), card).1))?;
    let mut verbs = verbs.expect("it has not failed");

    let theirs = bootstrap.exchange(&verbs.numbers())?;
    let ask_until = ask_until(request);
    let failures = theirs.iter().filter_map(|(peer, numbers)| {
        let cards = [&cards[rank], &cards[*peer]];
        Some((*peer, connect(&mut verbs, options, cards, [rank, *peer], numbers, ask_until).err()?))
    });
    // Each may take seconds.
    strikes.judge(bootstrap, failures.take(blame::MOST_FAILURES).collect()).map(|()| verbs)
}

/// The peers must still be waiting when the rank gives up.
fn ask_until(request: &Request) -> Instant {
    Instant::now() + (request.timeout / 4).min(LONGEST_ASKING)
}

fn choose_port(
    bootstrap: &mut Bootstrap,
    sysfs: &Sysfs,
    options: &Options,
    request: &Request,
) -> Result<Port, Refusal> {
    let (neighbours, local_rank) = choice::neighbours(bootstrap);
    let gpu = interop::capabilities(request.device).pci_address.as_deref();
    let best = best_ports(sysfs, options, gpu, local_rank).and_then(|best| library().map(|_| best));
    let best = all(bootstrap, best)?;
    Ok(spread(neighbours.iter().map(|&other| &best[other]))[local_rank].clone())
}

/// All that needs no peer.
fn prepare(
    sysfs: Sysfs,
    options: &Options,
    port: &Port,
    request: &Request,
    gpu_direct: bool,
) -> Result<(Verbs, Card), String> {
    let addresses = Addresses::of(&sysfs, options, port.clone())?;
    let adapter =
        Adapter::open(library()?, &port.adapter, request.peers.len().max(1) * options.queue_pairs)?;
    let attributes = adapter.query_port(port.number)?;
    let wire = register(&adapter, options, request, gpu_direct)?;
    let peers = request.peers.iter().flat_map(|&peer| vec![peer; options.queue_pairs]);
    let queue = |(index, peer)| {
        Ok(Queue::new(
            adapter.create_queue_pair(port.number, options, request_id(index, true))?,
            peer,
        ))
    };
    let queues = peers.enumerate().map(queue).collect::<Result<_, String>>()?;
    let card = Card {
        addresses,
        lid: attributes.lid,
        needs_gid: !port.is_infiniband || attributes.flags & GRH_REQUIRED != 0,
        mtu: attributes.active_mtu,
        wire: wire.memory.address(),
        key: wire.remote_key(),
        queue_pairs: options.queue_pairs,
    };
    let largest_write = u64::from(attributes.max_msg_sz).clamp(1 << 20, 1 << 30);
    let (connections, failures) = (BTreeMap::new(), Vec::new());
    Ok((
        Verbs {
            queues,
            wire,
            adapter,
            connections,
            largest_write,
            sysfs,
            is_armed: false,
            failures,
        },
        card,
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
    [ours, theirs]: [&Card; 2],
    [rank, peer]: [usize; 2],
    numbers: &[u32],
    ask_until: Instant,
) -> Result<(), String> {
    let ends = Addresses::pair((rank, &ours.addresses), (peer, &theirs.addresses))?;
    let subnet = |index: usize| ends[index].gid.address.to_bits() >> 64;
    let first = verbs.queues.partition_point(|queue| queue.peer < peer);
    let pairs = first..first + ours.queue_pairs.min(theirs.queue_pairs);
    for (index, &number) in pairs.clone().zip(numbers) {
        let route = Route {
            ends: &ends,
            number,
            lid: theirs.lid,
            is_global: ours.needs_gid || theirs.needs_gid || subnet(0) != subnet(1),
            mtu: ours.mtu.min(theirs.mtu),
            flow_label: flow_label(rank, peer, index - first),
            ask_until,
        };
        verbs.queues[index].pair.connect(&route, options).map_err(|cause| {
            format!(
                "{} cannot reach {}: {cause}; a port may be down, or the addresses have no route",
                ends[0], ends[1]
            )
        })?;
    }
    let connection = Connection {
        ends,
        remote_address: theirs.wire,
        remote_key: theirs.key,
        pairs: pairs.collect(),
    };
    verbs.connections.insert(peer, connection);
    Ok(())
}
