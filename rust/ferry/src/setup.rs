//! Forming a group. The ranks open a bootstrap, check that their settings agree, map the windows of
//! their node, and open the link to the other nodes.

use std::env;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use ferry_bootstrap::{Bootstrap, Rendezvous};
use ferry_core::{Error, Result, Topology, abi};
use ferry_executor::interop::capabilities;
use ferry_executor::{Device, DeviceKind, Identity, Window};
use ferry_internode::AcrossNodes;
use ferry_intranode::OneNode;
use ferry_layout::{NodeMap, Transport};
use ferry_link::Setup;

use crate::budget::{self, Hardware};
use crate::health::Health;
use crate::interop::emulation;
use crate::nodes;
use crate::options::{DEFAULT_TIMEOUT, GroupOptions, Layouts};
use crate::rank_state::{RankState, ServiceThreads};
use crate::switches::window_options;

/// Rises with every change to `cuda/common/abi.h` or to what the ranks tell each other.
const PROTOCOL: u32 = 9;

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
    let (rank, choice) = (bootstrap.rank(), options.resolved_link()?);
    options.check_budget()?;
    let needs_majority = options.resolved_needs_majority()?;
    let on_or_off = |is_on: bool| (if is_on { "it on" } else { "it off" }).to_owned();
    let window_options = window_options(bootstrap.settings(), capabilities(device))?;
    let or_default = |value: Option<String>| value.unwrap_or_else(|| "the default".to_owned());
    agree(
        bootstrap,
        &[
            ("Ferry's protocol", format!("{PROTOCOL}.{}", size_of::<abi::WindowHeader>())),
            ("the device", device.kind().to_string()),
            ("the SM budget", or_default(options.sms.map(|sms| sms.to_string()))),
            ("the link's GB/s", or_default(options.link_gbps.map(|gbps| gbps.to_string()))),
            ("the link", choice.to_string()),
            ("masking", on_or_off(options.masking)),
            ("needs_majority", on_or_off(needs_majority)),
            (emulation::FAR_DATA, u8::from(window_options.has_far_data).to_string()),
        ],
    )?;
    let (topology, hardware) = nodes::discover(bootstrap, device)?;
    let topology = options.applied_to(topology);
    let without_arena = options.clone().arena_bytes(0);
    let options =
        if options.masking && device.kind() == DeviceKind::Cpu { &without_arena } else { options };
    let Layouts { window: layout, wire, slots } = options.layouts(&topology)?;
    agree(
        bootstrap,
        &[
            ("the bytes of staging", layout.staging.len().to_string()),
            ("the calls in flight", slots.map_or(0, |slots| slots.calls_in_flight).to_string()),
            ("the maximum tokens", slots.map_or(0, |slots| slots.max_tokens).to_string()),
            ("the bytes of low-latency staging", layout.low_latency.len().to_string()),
            (
                "the bytes of wire memory and of a connection's part",
                or_default(
                    wire.map(|wire| format!("{} and {}", wire.bytes, wire.sizes.connection_bytes)),
                ),
            ),
        ],
    )?;

    let mut window = Window::create(device, layout, &topology, rank, timeout, window_options)?;
    let nodes = NodeMap::new(device, &topology)?;
    map_node(bootstrap, &mut window, &topology, &hardware)?;
    let health = Arc::new(Health::new(rank, timeout, bootstrap.hosts(), window.status().clone()));
    let connect = |layout| {
        let setup =
            Setup { window: &mut window, topology: &topology, layout, observer: health.clone() };
        ferry_link::connect(bootstrap, setup, choice)
    };
    let link = wire.as_ref().map(connect).transpose()?;
    link.iter().for_each(|link| health.watch(link));
    let transport: Box<dyn Transport + Send + Sync> = match window.internode() {
        Some(internode) => Box::new(AcrossNodes(*internode)),
        None => Box::new(OneNode),
    };

    let (budget, default_sms) = budget::agree(&hardware, topology.nodes(), options.link_gbps);
    tracing::info!(
        rank,
        ranks = topology.ranks(),
        node = topology.node_of(rank),
        nodes = topology.nodes(),
        device = device.name(),
        window_bytes = window.identity().bytes,
        default_sms,
        "joined"
    );
    Ok(move |bootstrap: Bootstrap| {
        let control = bootstrap.into_control(&topology, needs_majority, health.clone())?;
        let threads = Arc::new(ServiceThreads { link, control });
        window.hold_until_closed(threads.clone());
        let (masked, is_reported, has_retired) = Default::default();
        Ok(RankState {
            threads,
            window,
            health,
            topology,
            nodes,
            transport,
            slots,
            budget,
            default_sms,
            masked,
            is_reported,
            has_retired,
        })
    })
}

/// Maps the windows of the rank's node.
fn map_node(
    bootstrap: &mut Bootstrap,
    window: &mut Window,
    topology: &Topology,
    hardware: &[Hardware],
) -> Result<()> {
    let (rank, Identity { process, queue, serial, bytes }) = (bootstrap.rank(), window.identity());
    let identities: Vec<Identity> =
        (bootstrap.all_gather(&[process, queue, serial, bytes])?.into_iter())
            .map(|[process, queue, serial, bytes]| Identity { process, queue, serial, bytes })
            .collect();
    let beside = |peer: &usize| {
        identities[*peer].process == process && hardware[*peer].is_on(&hardware[rank])
    };
    let neighbours: Vec<_> =
        (0..topology.ranks()).filter(beside).map(|peer| (peer, identities[peer].queue)).collect();
    check_queues(window.device(), rank, queue, &neighbours)
        .map_err(|cause| Error::Setup { rank, cause })?;

    let fd = window.take_fd().expect("a new window has one");
    bootstrap.exchange_fds(topology.ranks_in(topology.node_of(rank)), fd.as_fd(), |peer, fd| {
        window.attach(topology.local_rank_of(peer), identities[peer], fd).map_err(|error| {
            Error::Setup {
                rank,
                cause: format!(
                    "it cannot map the memory of rank {peer}, as the ranks of a node must: {error}"
                ),
            }
        })
    })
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

/// Fails on every rank, with the first setting that differs, unless all have the same.
fn agree(bootstrap: &mut Bootstrap, settings: &[(&'static str, String)]) -> Result<()> {
    let values: Vec<String> = settings.iter().map(|(_, value)| value.clone()).collect();
    let (rank, all) = (bootstrap.rank(), bootstrap.all_gather(&values)?);
    for (index, (what, ours)) in settings.iter().enumerate() {
        if let Some(peer) = all.iter().position(|theirs| theirs.get(index) != Some(ours)) {
            let (ours, theirs) = (ours.clone(), all[peer].get(index).cloned().unwrap_or_default());
            return Err(Error::Mismatch {
                operation: "set-up",
                call: 0,
                what: (*what).to_owned(),
                rank,
                ours,
                peer,
                theirs,
            });
        }
    }
    Ok(())
}
