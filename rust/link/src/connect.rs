//! Choosing a group's link, and starting each rank's proxy on it.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use ferry_bootstrap::Bootstrap;
use ferry_core::{Directory, Error, Result, Topology, WireLayout, abi};
use ferry_executor::{Device, Window, WireMemory};

use crate::doorbell::Doorbell;
use crate::driver::Driver;
use crate::machine::Config;
use crate::port::Port;
use crate::proxy::{Observer, Parts, Proxy};
use crate::verbs::Strikes;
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
    /// Kernels post their own puts through NVSHMEM: with no proxy at all where it has IBGDA. Each rank
    /// must be a process with a GPU, and masking must be off. NVSHMEM's own waits have no deadline.
    Nvshmem,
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
            Self::Nvshmem => "nvshmem",
            Self::Simulated(_) => "simulated",
        })
    }
}

impl FromStr for Link {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = [Self::Auto, Self::Verbs, Self::Tcp, Self::Nvshmem]
            .into_iter()
            .find(|link| link.to_string() == name);
        found.ok_or_else(|| {
            Error::invalid("the link", format!("{name:?} is not auto, verbs, tcp or nvshmem"))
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
    /// In a recovery, the wire memory that kernels know.
    pub wire: Option<&'a WireMemory>,
}

impl Request<'_> {
    /// For a link that can use no other.
    pub fn wire_on_host(&self) -> Result<WireMemory> {
        self.wire.cloned().map_or_else(|| WireMemory::on_host(self.device, self.wire_bytes), Ok)
    }
}

pub(crate) struct Opened {
    pub driver: Box<dyn Driver>,
    pub wire: WireMemory,
    /// Those near its adapter.
    pub cores: Option<String>,
}

/// What stays of a rank's link when a recovery makes its connections anew.
pub struct Connected {
    /// Never [`Link::Auto`].
    pub link: Link,
    layout: WireLayout,
    port: Port,
    wire: WireMemory,
    doorbell: Doorbell,
    strikes: Strikes,
}

fn failed(rank: usize) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::Link { rank, cause: error.to_string() }
}

/// A rank's forwarders and sources, and for low-latency calls all ranks of the other nodes.
pub(crate) fn peers_of(rank: usize, topology: &Topology, layout: &WireLayout) -> Vec<usize> {
    let is_remote = |&peer: &usize| {
        topology.node_of(peer) != topology.node_of(rank) && !topology.is_masked(peer)
    };
    match layout.sizes.message_bytes {
        0 => topology.rail(rank),
        _ => (0..topology.ranks()).filter(is_remote).collect(),
    }
}

/// Connects each rank to its peers. All ranks call it together, with the same `choice`. The proxy
/// must run for as long as the rank's kernels may.
pub fn connect(
    bootstrap: &mut Bootstrap,
    window: &mut Window,
    (topology, layout): (&Topology, &WireLayout),
    choice: Link,
    observer: Arc<dyn Observer>,
) -> Result<(Connected, Proxy)> {
    let (rank, doorbell) = (bootstrap.rank(), Doorbell::new().map_err(failed(bootstrap.rank()))?);
    let (link, opened) = open_for(bootstrap, window, (topology, layout), choice, &doorbell, None)?;
    let (port, wire) =
        (Port::new(window.device(), layout.signals, bootstrap.settings())?, opened.wire.clone());
    let sizes = abi::Internode {
        proxy_queue: port.address(),
        signals: port.signals(),
        wire: wire.address(),
        doorbell: doorbell.as_fd().as_raw_fd(),
        ..layout.sizes
    };
    let shared = (port.clone(), wire.clone(), doorbell.clone());
    window.connect(&Directory::new(topology, rank), layout, sizes, shared)?;
    let connected =
        Connected { link, layout: *layout, port, wire, doorbell, strikes: Strikes::default() };
    let proxy = connected.start(window, topology, opened, observer)?;
    Ok((connected, proxy))
}

impl Connected {
    /// The same for a new membership, once the last proxy is dropped and the window restarted.
    pub fn reconnect(
        &self,
        bootstrap: &mut Bootstrap,
        window: &Window,
        topology: &Topology,
        observer: Arc<dyn Observer>,
    ) -> Result<Proxy> {
        self.port.clear().map_err(|cause| Error::Link { rank: bootstrap.rank(), cause })?;
        window.set_directory(&Directory::new(topology, bootstrap.rank()), &self.layout)?;
        let shape = (topology, &self.layout);
        let opened = open_for(bootstrap, window, shape, self.link, &self.doorbell, Some(self))?.1;
        self.start(window, topology, opened, observer)
    }

    fn start(
        &self,
        window: &Window,
        topology: &Topology,
        Opened { driver, wire, cores }: Opened,
        observer: Arc<dyn Observer>,
    ) -> Result<Proxy> {
        let (rank, waker) = (window.peers().rank as usize, window.waker());
        let config = Config {
            peers: peers_of(rank, topology, &self.layout),
            wire_bytes: self.layout.bytes as u64,
            signals: self.layout.signals,
            is_woken: waker.is_some(),
            reports_ends: driver.reports_ends(),
        };
        let (port, doorbell) = (self.port.clone(), self.doorbell.clone());
        let parts = Parts { rank, config, driver, port, wire, doorbell, waker, observer };
        Proxy::start(parts, cores).map_err(failed(rank))
    }
}

fn open_for(
    bootstrap: &mut Bootstrap,
    window: &Window,
    (topology, layout): (&Topology, &WireLayout),
    choice: Link,
    doorbell: &Doorbell,
    before: Option<&Connected>,
) -> Result<(Link, Opened)> {
    let request = Request {
        device: window.device(),
        peers: &peers_of(bootstrap.rank(), topology, layout),
        rail: &topology.rail(bootstrap.rank()),
        wire_bytes: layout.bytes,
        doorbell,
        timeout: Duration::from_nanos(window.peers().timeout_ns),
        wire: before.map(|before| &before.wire),
    };
    open(bootstrap, &request, choice, before.map_or(&Strikes::default(), |before| &before.strikes))
}

fn open(
    bootstrap: &mut Bootstrap,
    request: &Request,
    choice: Link,
    strikes: &Strikes,
) -> Result<(Link, Opened)> {
    assert!(choice != Link::Nvshmem, "that link has no proxy");
    if let Link::Simulated(seed) = choice {
        return Ok((choice, simulated::open(bootstrap, request, seed)?));
    }
    if choice != Link::Tcp {
        match verbs::open(bootstrap, request, strikes) {
            Ok(opened) => return Ok((Link::Verbs, opened)),
            Err(verbs::Refusal::Fatal(error)) => return Err(error),
            Err(verbs::Refusal::Unusable { rank, cause }) if choice == Link::Verbs => {
                return Err(Error::Link { rank, cause });
            }
            Err(verbs::Refusal::Unusable { rank, cause }) if bootstrap.rank() == 0 => {
                tracing::warn!(
                    "using TCP between nodes, as verbs do not work on rank {rank}: {cause}; \
                     FERRY_LINK=tcp chooses that without this warning"
                );
            }
            Err(verbs::Refusal::Unusable { .. }) => {}
        }
    }
    Ok((Link::Tcp, tcp::open(bootstrap, request)?))
}
