//! Choosing a group's link, and starting each rank's proxy on it.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use ferry_bootstrap::Meeting;
use ferry_core::{Directory, Error, Result, Topology, WireLayout, abi};
use ferry_executor::{Device, Window, WireMemory};

use crate::doorbell::Doorbell;
use crate::link::Driver;
use crate::machine::Config;
use crate::port::Port;
use crate::proxy::{Observer, Parts, Proxy};
use crate::{simulated, tcp, verbs};

/// What carries tokens between nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Link {
    /// [`Link::Verbs`] if that works on all ranks, and else [`Link::Tcp`] with one warning.
    #[default]
    Auto,
    /// RDMA over InfiniBand or RoCE.
    Verbs,
    /// TCP, over IPv4 or IPv6.
    Tcp,
    /// For Ferry's own tests: the threads of one process, with puts delayed and reordered by a seed.
    #[doc(hidden)]
    Simulated(u64),
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
            Self::Simulated(_) => "simulated",
        })
    }
}

impl FromStr for Link {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found =
            [Self::Auto, Self::Verbs, Self::Tcp].into_iter().find(|link| link.to_string() == name);
        found.ok_or_else(|| {
            Error::invalid("the link", format!("{name:?} is not auto, verbs or tcp"))
        })
    }
}

/// What a link is opened for.
pub(crate) struct Request<'a> {
    pub device: &'a Device,
    /// In order.
    pub peers: &'a [usize],
    /// Those of them that get large puts.
    pub rail: &'a [usize],
    pub wire_bytes: usize,
    pub doorbell: &'a Doorbell,
    pub timeout: Duration,
}

pub(crate) struct Opened {
    pub driver: Box<dyn Driver>,
    pub wire: WireMemory,
    /// Those near its adapter.
    pub cores: Option<String>,
}

/// A rank's running link.
pub struct Connected {
    /// Never [`Link::Auto`].
    pub link: Link,
    /// It must run for as long as the rank's kernels may.
    pub proxy: Proxy,
}

/// Connects each rank to its forwarders and sources, and for low-latency calls to all ranks of the
/// other nodes. All ranks call it together, with the same `choice`.
pub fn connect(
    meeting: &mut Meeting,
    window: &mut Window,
    (topology, layout): (&Topology, &WireLayout),
    choice: Link,
    observer: Arc<dyn Observer>,
) -> Result<Connected> {
    let rank = meeting.rank();
    let failed = |error: std::io::Error| Error::Link { rank, cause: error.to_string() };
    let rail = topology.rail(rank);
    let peers = match layout.sizes.message_bytes {
        0 => rail.clone(),
        _ => (0..topology.ranks())
            .filter(|&peer| topology.node_of(peer) != topology.node_of(rank))
            .collect(),
    };
    let (device, doorbell) = (window.device().clone(), Doorbell::new().map_err(failed)?);
    let timeout = Duration::from_nanos(window.peers().timeout_ns);
    let request = Request {
        device: &device,
        peers: &peers,
        rail: &rail,
        wire_bytes: layout.bytes,
        doorbell: &doorbell,
        timeout,
    };
    let (link, Opened { driver, wire, cores }) = open(meeting, &request, choice)?;

    let port = Port::new(&device, layout.signals)?;
    let sizes = abi::Cluster {
        port: port.address(),
        wire: wire.address(),
        doorbell: doorbell.as_fd().as_raw_fd(),
        ..layout.sizes
    };
    let shared = (port.clone(), wire.clone(), doorbell.clone());
    window.connect(&Directory::new(topology, rank), layout, sizes, shared)?;
    let waker = window.waker();
    let config = Config {
        peers,
        wire_bytes: layout.bytes as u64,
        signals: layout.signals,
        is_woken: waker.is_some(),
        reports_ends: driver.reports_ends(),
    };
    let parts = Parts { rank, config, driver, port, wire, doorbell, waker, observer };
    Ok(Connected { link, proxy: Proxy::start(parts, cores).map_err(failed)? })
}

fn open(meeting: &mut Meeting, request: &Request, choice: Link) -> Result<(Link, Opened)> {
    if let Link::Simulated(seed) = choice {
        return Ok((choice, simulated::open(meeting, request, seed)?));
    }
    if choice != Link::Tcp {
        match verbs::open(meeting, request) {
            Ok(opened) => return Ok((Link::Verbs, opened)),
            Err(verbs::Refusal::Fatal(error)) => return Err(error),
            Err(verbs::Refusal::Unusable { rank, cause }) if choice == Link::Verbs => {
                return Err(Error::Link { rank, cause });
            }
            Err(verbs::Refusal::Unusable { rank, cause }) if meeting.rank() == 0 => {
                tracing::warn!(
                    "using TCP between nodes, as verbs do not work on rank {rank}: {cause}; \
                     FERRY_LINK=tcp chooses that without this warning"
                );
            }
            Err(verbs::Refusal::Unusable { .. }) => {}
        }
    }
    Ok((Link::Tcp, tcp::open(meeting, request)?))
}
