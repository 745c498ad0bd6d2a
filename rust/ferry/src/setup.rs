//! Forming a group. The ranks open a bootstrap, check that their settings agree, map the windows of
//! their node, and open the link to the other nodes.

use std::collections::BTreeSet;
use std::env;
use std::sync::Arc;
use std::time::Duration;

use ferry_bootstrap::{Bootstrap, Rendezvous};
use ferry_core::{Error, Result, Topology, abi};
use ferry_executor::{Device, DeviceKind, Identity, Window, WindowOptions};
use ferry_layout::NodeMap;
use ferry_link::Setup;
use parking_lot::Mutex;

use crate::budget::{self, Hardware};
use crate::charter::{Charter, Choices, agree, sizes};
use crate::health::Health;
use crate::nodes::{self, Discovery};
use crate::options::{DEFAULT_TIMEOUT, GroupOptions};
use crate::rank_state::{RankState, ServiceThreads};
use crate::slow_paths::{self, Found};

pub fn join(device: &Device, rendezvous: Rendezvous, options: &GroupOptions) -> Result<RankState> {
    // Even a rank with bad options opens the bootstrap, so that its peers learn the cause.
    let timeout = options.resolved_timeout();
    let mut bootstrap = Bootstrap::open(rendezvous, timeout.clone().unwrap_or(DEFAULT_TIMEOUT))?;
    match timeout.and_then(|timeout| form(&mut bootstrap, device, options, timeout)) {
        Ok(finish) => finish(bootstrap),
        Err(error) => {
            bootstrap.fail_with(&error);
            Err(error)
        }
    }
}

/// Takes every step of the set-up but the last, which it returns. That one turns the bootstrap into
/// the control channel, so it needs to own it.
fn form(
    bootstrap: &mut Bootstrap,
    device: &Device,
    options: &GroupOptions,
    timeout: Duration,
) -> Result<impl FnOnce(Bootstrap) -> Result<RankState> + use<>> {
    let (rank, choices) = (bootstrap.rank(), Choices::of(options, device, bootstrap.settings())?);
    let absent = bootstrap.absent().keys().copied().collect::<BTreeSet<_>>();
    if !absent.is_empty() && !options.masking {
        return Err(Error::invalid("the absent ranks", "they need masking, which is off"));
    }
    agree(bootstrap, &choices.settings)?;
    let Discovery { topology: whole, hardware, is_on_fabric, warning } =
        nodes::discover(bootstrap, device, choices.mnnvl)?;
    let whole = options.applied_to(whole);
    let topology = if options.masking { whole.masking(absent.clone()) } else { whole.clone() };
    // The ranks must have the same staging, so they go by the one that expects the most.
    let expected = bootstrap.all_gather(&options.expected_bytes)?;
    let expected_bytes = expected.into_iter().try_fold(0, |most, own| Some(own?.max(most)));
    let layouts = options.layouts_on(device, &whole, expected_bytes)?;
    agree(bootstrap, &sizes(&layouts))?;

    let layout = layouts.window.clone();
    let memory = WindowOptions { is_on_fabric: is_on_fabric[rank], ..choices.window };
    let mut window = Window::create(device, layout, &topology, rank, timeout, memory)?;
    if !absent.is_empty() {
        window.write_state(&topology, &abi::zeroed())?;
    }
    let nodes = NodeMap::new(device, &whole)?;
    let identities = attach_node(bootstrap, &mut window, &topology, &hardware)?;
    warn_of_slow_paths(bootstrap, &topology, &hardware, &identities, warning);
    nodes::map_windows(bootstrap, &window, &topology, &is_on_fabric)?;
    let health = Arc::new(Health::new(rank, timeout, bootstrap.hosts(), window.status().clone()));
    let connect = |layout| {
        let setup =
            Setup { window: &mut window, topology: &topology, layout, observer: health.clone() };
        ferry_link::connect(bootstrap, setup, choices.link)
    };
    let link = layouts.wire.as_ref().map(connect).transpose()?;
    link.iter().for_each(|link| health.watch(link));

    let hardware = if options.has_played_peers { &hardware[rank..=rank] } else { &hardware[..] };
    let (budget, default_sms) = budget::agree(hardware, whole.nodes(), options.link_gbps);
    let charter = Charter {
        settings: choices.settings.into_iter().chain(sizes(&layouts)).collect(),
        nodes: (0..whole.ranks()).map(|rank| whole.node_of(rank)).collect(),
        is_on_fabric,
        expected_bytes,
        window_bytes: identities.iter().map(|identity| identity.bytes).collect(),
        budget,
        default_sms,
        link: link.as_ref().map(|link| link.kind.to_string()),
    };
    Ok(move |bootstrap: Bootstrap| {
        let control = bootstrap.into_control(&whole, choices.needs_majority, health.clone())?;
        let threads = ServiceThreads { link, control };
        Ok(RankState::new(threads, window, health, (whole, nodes), &layouts, charter, absent))
    })
}

/// Gives the windows of the rank's node their addresses, and returns every rank's identity. That of
/// an absent rank is a copy of the first present rank's, whose size its window must have.
fn attach_node(
    bootstrap: &mut Bootstrap,
    window: &mut Window,
    topology: &Topology,
    hardware: &[Hardware],
) -> Result<Vec<Identity>> {
    let (rank, Identity { process, queue, serial, bytes }) = (bootstrap.rank(), window.identity());
    let identities: Vec<Identity> =
        (bootstrap.all_gather(&[process, queue, serial, bytes])?.into_iter())
            .map(|[process, queue, serial, bytes]| Identity { process, queue, serial, bytes })
            .collect();
    let beside = |peer: &usize| {
        identities[*peer].process == process && hardware[*peer].is_on(&hardware[rank])
    };
    let present = bootstrap.present().iter().copied();
    let neighbours: Vec<_> =
        present.filter(beside).map(|peer| (peer, identities[peer].queue)).collect();
    check_queues(window.device(), rank, queue, &neighbours)
        .map_err(|cause| Error::Setup { rank, cause })?;

    for &peer in topology.ranks_in(topology.node_of(rank)).iter().filter(|&&peer| peer != rank) {
        let (local_rank, identity) = (topology.local_rank_of(peer), identities[peer]);
        let attached = match topology.is_masked(peer) {
            true => window.reserve(local_rank, identity.bytes as usize),
            false => window.attach(local_rank, identity),
        };
        attached.map_err(|error| nodes::cannot_map(rank, peer, &error))?;
    }
    Ok(identities)
}

fn warn_of_slow_paths(
    bootstrap: &Bootstrap,
    topology: &Topology,
    hardware: &[Hardware],
    identities: &[Identity],
    of_domains: Option<String>,
) {
    if bootstrap.rank() != bootstrap.present()[0] {
        return;
    }
    let found = |&rank: &usize| {
        let (place, hardware) = (&bootstrap.places()[rank], &hardware[rank]);
        Found {
            rank,
            place,
            hardware,
            node: topology.node_of(rank),
            process: identities[rank].process,
        }
    };
    let ranks: Vec<Found> = bootstrap.present().iter().map(found).collect();
    // A program may make a group for each layer, and one warning is enough.
    static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let others = slow_paths::warnings(&ranks, nodes::is_peer_access_off(bootstrap.settings()));
    for warning in of_domains.into_iter().chain(others) {
        if WARNED.lock().insert(warning.clone()) {
            tracing::warn!("{warning}");
        }
    }
}

/// Refuses ranks that would share a stream or a hardware queue. A kernel that waits for a peer
/// would deadlock if that peer's kernel were queued behind it. `neighbours` has each rank of this
/// process on the same hardware, with its queue.
fn check_queues(
    device: &Device,
    rank: usize,
    queue: u64,
    neighbours: &[(usize, u64)],
) -> Result<(), String> {
    const VARIABLE: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
    if let Some((peer, _)) = neighbours.iter().find(|other| other.0 != rank && other.1 == queue) {
        return Err(format!(
            "it has the same `Device` or stream as rank {peer}, so neither could wait for the other"
        ));
    }
    let queues =
        env::var(VARIABLE).ok().and_then(|text| text.parse().ok()).unwrap_or(8).clamp(1, 32);
    if device.kind() == DeviceKind::Cuda && neighbours.len() > queues {
        return Err(format!(
            "{} ranks share a GPU as threads, but there are {queues} hardware queues; set {VARIABLE}, \
             which goes up to 32, or make them processes",
            neighbours.len()
        ));
    }
    Ok(())
}
