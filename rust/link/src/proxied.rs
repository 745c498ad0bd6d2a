//! The set-up that all links with a proxy share. Such a link supplies only a [`Connector`].
//! The proxy thread itself is in `proxy.rs`.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use ferry_bootstrap::Bootstrap;
use ferry_core::{Directory, Error, Result, Topology, WireLayout, abi};
use ferry_executor::{Window, WireMemory};
use parking_lot::Mutex;

use crate::doorbell::Doorbell;
use crate::driver::{Driver, Request};
use crate::machine::Config;
use crate::model::PeersSwitch;
use crate::provider::{Connection, Refusal, Setup, peers_of};
use crate::proxy::{Observer, Parts, Proxy, ProxyHandle};
use crate::proxy_queue::ProxyQueue;

/// Makes a link's [`Driver`], when the group forms and again in each recovery. It lives as long as
/// the group, so it can keep what a link has to remember between those.
pub trait Connector: Send + Sync + 'static {
    /// Connects this rank to the request's peers. All ranks call it together.
    fn connect(&self, bootstrap: &mut Bootstrap, request: &Request) -> Result<Opened, Refusal>;

    /// See [`Connection::peers_switch`].
    fn peers_switch(&self) -> Option<&PeersSwitch> {
        None
    }
}

/// A connected driver, ready for a proxy.
pub struct Opened {
    pub driver: Box<dyn Driver>,
    pub wire: WireMemory,
    /// The cores near the NIC, as sysfs lists them. The proxy runs on those.
    pub cores: Option<String>,
}

/// A rank's end of a link with a proxy. A recovery replaces the proxy, and keeps the rest.
struct Proxied<C> {
    /// `None` once it has been abandoned. It comes first, so that its last puts leave first.
    proxy: Mutex<Option<Proxy>>,
    connector: C,
    layout: WireLayout,
    queue: ProxyQueue,
    wire: WireMemory,
    doorbell: Doorbell,
    observer: Arc<dyn Observer>,
}

/// The body of [`Provider::open`](crate::Provider::open) for a link with a proxy.
pub fn open(
    bootstrap: &mut Bootstrap,
    Setup { window, topology, layout, observer }: &mut Setup,
    connector: impl Connector,
) -> Result<Box<dyn Connection>, Refusal> {
    let rank = bootstrap.rank();
    let doorbell = Doorbell::new().map_err(failed(rank))?;
    let opened = connect(&connector, bootstrap, window, (topology, layout), &doorbell, None)?;
    let queue = ProxyQueue::new(window.device(), layout.signals, bootstrap.settings())?;
    let wire = opened.wire.clone();
    let sizes = abi::Internode {
        proxy_queue: queue.address(),
        signals: queue.signals(),
        wire: wire.address(),
        doorbell: doorbell.as_fd().as_raw_fd(),
        ..layout.sizes
    };
    let shared = (queue.clone(), wire.clone(), doorbell.clone());
    window.connect(&Directory::new(topology, rank), layout, sizes, shared)?;
    let (proxy, layout, observer) = (Mutex::new(None), **layout, observer.clone());
    let proxied = Proxied { proxy, connector, layout, queue, wire, doorbell, observer };
    proxied.start_proxy(window, topology, opened)?;
    Ok(Box::new(proxied))
}

fn connect(
    connector: &impl Connector,
    bootstrap: &mut Bootstrap,
    window: &Window,
    (topology, layout): (&Topology, &WireLayout),
    doorbell: &Doorbell,
    wire: Option<&WireMemory>,
) -> Result<Opened, Refusal> {
    let request = Request {
        device: window.device(),
        peers: &peers_of(bootstrap.rank(), topology, layout),
        rail: &topology.rail(bootstrap.rank()),
        wire_bytes: layout.bytes,
        doorbell,
        timeout: Duration::from_nanos(window.peers().timeout_ns),
        wire,
    };
    connector.connect(bootstrap, &request)
}

fn failed(rank: usize) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::Link { rank, cause: error.to_string() }
}

impl<C> Proxied<C> {
    fn start_proxy(
        &self,
        window: &Window,
        topology: &Topology,
        Opened { driver, wire, cores }: Opened,
    ) -> Result<()> {
        let (rank, waker) = (window.peers().rank as usize, window.waker());
        let config = Config {
            peers: peers_of(rank, topology, &self.layout),
            wire_bytes: self.layout.bytes as u64,
            signals: self.layout.signals,
            is_woken: waker.is_some(),
            reports_ends: driver.reports_ends(),
        };
        let (queue, doorbell) = (self.queue.clone(), self.doorbell.clone());
        let observer = self.observer.clone();
        let parts = Parts { rank, config, driver, queue, wire, doorbell, waker, observer };
        *self.proxy.lock() = Some(Proxy::start(parts, cores).map_err(failed(rank))?);
        Ok(())
    }
}

impl<C: Connector> Connection for Proxied<C> {
    fn proxy(&self) -> Option<ProxyHandle> {
        self.proxy.lock().as_ref().map(Proxy::handle)
    }

    /// Every put goes through the proxy.
    fn flush(&self) -> Result<(), String> {
        Ok(())
    }

    fn wire(&self) -> Option<&WireMemory> {
        Some(&self.wire)
    }

    fn peers_switch(&self) -> Option<&PeersSwitch> {
        self.connector.peers_switch()
    }

    fn abandon(&self) {
        // The lock is held until the thread has ended, so a second caller also waits for that.
        let mut proxy = self.proxy.lock();
        proxy.take().into_iter().for_each(Proxy::abandon);
    }

    fn reconnect(
        &self,
        bootstrap: &mut Bootstrap,
        window: &Window,
        topology: &Topology,
    ) -> Result<()> {
        self.queue.clear().map_err(|cause| Error::Link { rank: bootstrap.rank(), cause })?;
        window.set_directory(&Directory::new(topology, bootstrap.rank()), &self.layout)?;
        let (shape, wire) = ((topology, &self.layout), Some(&self.wire));
        let opened = connect(&self.connector, bootstrap, window, shape, &self.doorbell, wire);
        self.start_proxy(window, topology, opened.map_err(Refusal::into_error)?)
    }
}
