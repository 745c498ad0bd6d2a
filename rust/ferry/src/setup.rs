//! Forming a group: the ranks meet, check that they agree, and map each other's windows.

use std::env;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use ferry_bootstrap::{Meeting, Rendezvous};
use ferry_core::{Error, Result, Topology, abi};
use ferry_executor::{Budget, Device, DeviceKind, Identity, Window};
use ferry_layout::NodeMap;
use ferry_low_latency::Slots;
use serde::{Deserialize, Serialize};

use crate::GroupOptions;
use crate::budget::{self, Hardware};
use crate::health::Health;
use crate::options::DEFAULT_TIMEOUT;

/// Rises with every change to `cuda/common/abi.h` or to what the ranks tell each other.
const PROTOCOL: u32 = 1;

/// A rank's part of a group. Calls in flight share it.
pub struct Member {
    pub window: Window,
    pub health: Arc<Health>,
    pub nodes: NodeMap,
    pub slots: Option<Slots>,
    /// With the most SMs that a call can have.
    pub budget: Budget,
    pub default_sms: u32,
}

#[derive(Serialize, Deserialize)]
struct Introduction {
    hardware: Hardware,
    window: [u64; 4],
}

pub fn join(device: &Device, rendezvous: Rendezvous, options: &GroupOptions) -> Result<Member> {
    let (rank, topology) = (rendezvous.rank(), Topology::one_node(rendezvous.ranks())?);
    // Even a rank with bad options comes to the meeting, so that its peers learn the cause.
    let timeout = options.resolved_timeout();
    let mut meeting = Meeting::open(rendezvous, timeout.clone().unwrap_or(DEFAULT_TIMEOUT))?;
    let member =
        timeout.and_then(|timeout| form(&mut meeting, device, rank, &topology, options, timeout));
    match member {
        Ok(mut member) => {
            member.window.hold_until_closed(meeting.into_control(member.health.clone())?);
            Ok(member)
        }
        Err(error) => {
            meeting.fail(&error.to_string());
            Err(error)
        }
    }
}

fn form(
    meeting: &mut Meeting,
    device: &Device,
    rank: usize,
    topology: &Topology,
    options: &GroupOptions,
    timeout: Duration,
) -> Result<Member> {
    let ranks = topology.ranks();
    options.check_budget()?;
    let (layout, slots) = options.window(ranks)?;
    let or_default = |value: Option<String>| value.unwrap_or_else(|| "the default".to_owned());
    agree(
        meeting,
        rank,
        &[
            ("Ferry's protocol", format!("{PROTOCOL}.{}", size_of::<abi::WindowHeader>())),
            ("the device", device.kind().to_string()),
            ("the SM budget", or_default(options.sms.map(|sms| sms.to_string()))),
            ("the link's GB/s", or_default(options.link_gbps.map(|gbps| gbps.to_string()))),
            ("the bytes of staging", layout.staging.len().to_string()),
            ("the calls in flight", slots.map_or(0, |slots| slots.calls_in_flight).to_string()),
            ("the maximum tokens", slots.map_or(0, |slots| slots.max_tokens).to_string()),
            ("the bytes of low-latency staging", layout.low_latency.len().to_string()),
        ],
    )?;

    let mut window = Window::create(device, layout, rank, ranks, timeout)?;
    let nodes = NodeMap::new(device, topology)?;
    let Identity { process, queue, serial, bytes } = window.identity();
    let own = Introduction {
        hardware: Hardware::of(window.capabilities()),
        window: [process, queue, serial, bytes],
    };
    let (hardware, identities): (Vec<_>, Vec<_>) = (meeting.all_gather(&own)?.into_iter())
        .map(|Introduction { hardware, window: [process, queue, serial, bytes] }| {
            (hardware, Identity { process, queue, serial, bytes })
        })
        .unzip();
    let beside = |peer: &usize| {
        identities[*peer].process == process && hardware[*peer].is_on(&hardware[rank])
    };
    let neighbours: Vec<_> =
        (0..ranks).filter(beside).map(|peer| (peer, identities[peer].queue)).collect();
    check_queues(device, rank, queue, &neighbours).map_err(|cause| Error::Setup { rank, cause })?;

    let fd = window.take_fd().expect("a new window has one");
    meeting.exchange_fds(fd.as_fd(), |peer, fd| {
        window.attach(peer, identities[peer], fd).map_err(|error| Error::Setup {
            rank,
            cause: format!(
                "it cannot map the memory of rank {peer}, as the ranks of a node must: {error}"
            ),
        })
    })?;
    // Nobody goes on unless everybody could.
    meeting.all_gather(&())?;

    let (budget, default_sms) = budget::agree(&hardware, options.link_gbps);
    tracing::info!(
        rank,
        ranks,
        device = device.name(),
        window_bytes = bytes,
        default_sms,
        "joined"
    );
    let health = Arc::new(Health::new(rank, ranks, timeout, window.status().clone()));
    Ok(Member { window, health, nodes, slots, budget, default_sms })
}

/// A kernel that waits for a peer must not have that peer's behind it in a queue. `neighbours` has
/// each rank of this process on the same hardware, with its queue.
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
fn agree(meeting: &mut Meeting, rank: usize, settings: &[(&'static str, String)]) -> Result<()> {
    let values: Vec<String> = settings.iter().map(|(_, value)| value.clone()).collect();
    let all = meeting.all_gather(&values)?;
    for (index, (what, ours)) in settings.iter().enumerate() {
        if let Some(peer) = all.iter().position(|theirs| theirs.get(index) != Some(ours)) {
            let (ours, theirs) = (ours.clone(), all[peer].get(index).cloned().unwrap_or_default());
            return Err(Error::Mismatch {
                operation: "set-up",
                call: 0,
                what,
                rank,
                ours,
                peer,
                theirs,
            });
        }
    }
    Ok(())
}
