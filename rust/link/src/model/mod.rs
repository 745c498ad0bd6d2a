//! A link of a given rate and latency between the threads of one process, for timing the kernels where
//! there is no network. Wire memory is on the GPU, as with GPUDirect RDMA, and the proxy is the real
//! one.
//!
//! Each rank has one full-duplex port on a switch that never blocks. A put arrives one latency after it
//! has passed the ports at both ends, and its sender hears of that one latency later.

mod played;
mod port;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferry_bootstrap::Bootstrap;
use ferry_executor::{Gpu, WireMemory};

use self::played::{Incoming, Script};
pub use self::played::{Peers, PeersSwitch};
pub use self::port::LinkModel;
use self::port::Port;
use crate::doorbell::Doorbell;
use crate::driver::{Driver, Event, Put, Request};
use crate::in_process::Endpoint;
use crate::provider::{Connection, Provider, Refusal, Setup};
use crate::proxied::{self, Connector, Opened};

pub struct ModelProvider(pub LinkModel);

impl Provider for ModelProvider {
    fn open(
        &self,
        bootstrap: &mut Bootstrap,
        setup: &mut Setup,
    ) -> Result<Box<dyn Connection>, Refusal> {
        let script = Script::new(bootstrap.rank(), setup.topology, setup.layout);
        let connector = ModelConnector { model: self.0, script, peers: PeersSwitch::default() };
        proxied::open(bootstrap, setup, connector)
    }
}

struct ModelConnector {
    model: LinkModel,
    script: Script,
    peers: PeersSwitch,
}

impl Connector for ModelConnector {
    fn connect(&self, bootstrap: &mut Bootstrap, request: &Request) -> Result<Opened, Refusal> {
        let wire = match Gpu::of(request.device) {
            Some(_) if request.wire.is_none() => {
                WireMemory::on_gpu(request.device, request.wire_bytes)?
            }
            _ => request.wire_on_host()?,
        };
        let driver = Box::new(Modelled {
            model: self.model,
            endpoint: Endpoint::join(bootstrap, request, wire.clone())?,
            script: self.script.clone(),
            peers: self.peers.clone(),
            outgoing: Port::default(),
            incoming: Port::default(),
            agenda: BTreeMap::new(),
            entries: 0,
        });
        Ok(Opened { driver, wire, cores: None })
    }

    fn peers_switch(&self) -> Option<&PeersSwitch> {
        Some(&self.peers)
    }
}

/// What the driver has to do at some time.
enum Due {
    /// The first byte of a put reaches the peer's port.
    Deliver(Put),
    Report(Event),
}

struct Modelled {
    model: LinkModel,
    endpoint: Endpoint,
    script: Script,
    peers: PeersSwitch,
    outgoing: Port,
    incoming: Port,
    /// By time, and then in the order of entry.
    agenda: BTreeMap<(Instant, u64), Due>,
    entries: u64,
}

impl Modelled {
    fn schedule(&mut self, at: Instant, due: Due) {
        self.entries += 1;
        self.agenda.insert((at, self.entries), due);
    }

    fn receive(&mut self, first_byte: Instant, Incoming { peer, signal, bytes }: Incoming) {
        let at = self.incoming.pass(self.model, first_byte, bytes);
        self.schedule(at, Due::Report(Event::Arrived { peer, signal }));
    }
}

impl Driver for Modelled {
    fn post(&mut self, put: Put) {
        let (now, latency) = (Instant::now(), self.model.latency());
        let end = self.outgoing.pass(self.model, now, put.bytes);
        if self.peers.get() == Peers::Played {
            let played: Vec<Incoming> = self.script.play(&put).collect();
            played.into_iter().for_each(|incoming| self.receive(now + latency, incoming));
        } else if let Err(error) = self.endpoint.copy(&put) {
            let broken = Event::Broken { peer: put.peer, cause: error.to_string() };
            return self.schedule(now, Due::Report(broken));
        } else {
            if self.peers.get() == Peers::Rehearsing {
                self.script.record_own(&put);
            }
            self.schedule(end - self.model.time_for(put.bytes) + latency, Due::Deliver(put));
        }
        self.schedule(end + 2 * latency, Due::Report(Event::Sent(put.number)));
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        let now = Instant::now();
        for (peer, put) in self.endpoint.take_arrivals() {
            if self.peers.get() == Peers::Rehearsing {
                self.script.record_arrival(peer, &put);
            }
            self.receive(now, Incoming { peer, signal: put.signal, bytes: put.bytes });
        }
        while let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= now) {
            match next.remove() {
                Due::Deliver(put) => self.endpoint.deliver(put),
                Due::Report(event) => events.push(event),
            }
        }
        // The sender may have been told that these puts have arrived, and may leave. A poll that
        // finds nothing would let the proxy take it for gone.
        let is_queued = |due: &Due| matches!(due, Due::Report(Event::Arrived { .. }));
        if events.is_empty()
            && self.peers.get() != Peers::Played
            && self.agenda.values().any(is_queued)
        {
            events.push(Event::Busy);
        }
    }

    fn wait(&mut self, doorbell: &Doorbell, timeout: Duration) {
        let next = self.agenda.keys().next();
        let due = next.map(|(due, _)| due.saturating_duration_since(Instant::now()));
        doorbell.wait([], due.unwrap_or(timeout).min(timeout));
    }
}
