//! A link between the threads of one process, which does the worst that a real one may: it delays
//! and reorders puts, and moves their bytes at any time before their signals.

use std::collections::BTreeMap;
use std::process;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use ferry_bootstrap::Bootstrap;
use ferry_core::{Error, Result};
use parking_lot::Mutex;

use crate::doorbell::Doorbell;
use crate::driver::{Driver, Event, Put, Request};
use crate::provider::{Connection, Provider, Refusal, Setup};
use crate::proxied::{self, Connector, Opened};
use crate::wire::HostWire;

/// The mailboxes of a group, by rank.
type Fabric = Vec<OnceLock<Mailbox>>;

/// The fabrics of this process, by the name of the bootstrap that made each.
static FABRICS: Mutex<BTreeMap<String, Weak<Fabric>>> = Mutex::new(BTreeMap::new());

struct Mailbox {
    /// `None` once its rank has closed the link.
    wire: Mutex<Option<HostWire>>,
    arrivals: Mutex<Vec<Event>>,
    doorbell: Doorbell,
}

struct Simulated {
    rank: usize,
    wire: HostWire,
    fabric: Arc<Fabric>,
    random: fastrand::Rng,
    /// The puts under way, by due time and number. The flag says whether the bytes have been
    /// copied.
    delayed: BTreeMap<(Instant, u64), (Put, bool)>,
}

#[derive(Clone, Copy)]
pub struct SimulatedProvider {
    /// Decides each put's delay, and when its bytes move.
    pub seed: u64,
}

impl Provider for SimulatedProvider {
    fn open(
        &self,
        bootstrap: &mut Bootstrap,
        setup: &mut Setup,
    ) -> Result<Box<dyn Connection>, Refusal> {
        proxied::open(bootstrap, setup, *self)
    }
}

impl Connector for SimulatedProvider {
    fn connect(&self, bootstrap: &mut Bootstrap, request: &Request) -> Result<Opened, Refusal> {
        Ok(join_fabric(bootstrap, request, self.seed)?)
    }
}

fn join_fabric(bootstrap: &mut Bootstrap, request: &Request, seed: u64) -> Result<Opened> {
    let (rank, wire) = (bootstrap.rank(), request.wire_on_host()?);
    let fabric = {
        let mut fabrics = FABRICS.lock();
        fabrics.retain(|_, fabric| fabric.strong_count() > 0);
        let fabric = fabrics.get(bootstrap.name()).and_then(Weak::upgrade);
        let fabric = fabric.unwrap_or_else(|| {
            Arc::new(bootstrap.places().iter().map(|_| OnceLock::new()).collect())
        });
        fabrics.insert(bootstrap.name().to_owned(), Arc::downgrade(&fabric));
        fabric
    };
    let mailbox = |wire| Mailbox {
        wire: Mutex::new(wire),
        arrivals: Mutex::default(),
        doorbell: request.doorbell.clone(),
    };
    fabric[rank].get_or_init(|| mailbox(Some(HostWire::new(wire.clone()))));
    if bootstrap.all_gather(&process::id())?.iter().any(|&id| id != process::id()) {
        return Err(Error::Link {
            rank,
            cause: "a simulated link joins only the threads of one process".to_owned(),
        });
    }
    // If the first rank died before the others came, they made a new fabric without its mailbox.
    for &peer in bootstrap.present() {
        fabric[peer].get_or_init(|| mailbox(None));
    }
    let random = fastrand::Rng::with_seed(seed << 16 | rank as u64);
    Ok(Opened {
        driver: Box::new(Simulated {
            rank,
            wire: HostWire::new(wire.clone()),
            fabric,
            random,
            delayed: BTreeMap::new(),
        }),
        wire,
        cores: None,
    })
}

impl Simulated {
    fn mailbox(&self, rank: usize) -> &Mailbox {
        self.fabric[rank].get().expect("all have come")
    }

    fn copy(&self, put: &Put) {
        let bytes = self.wire.read(put.from..put.from + put.bytes);
        if let Some(wire) = &*self.mailbox(put.peer).wire.lock() {
            wire.write(put.to..put.to + put.bytes, |to| to.copy_from_slice(bytes));
        }
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        *self.mailbox(self.rank).wire.lock() = None;
    }
}

impl Driver for Simulated {
    fn post(&mut self, put: Put) {
        let longest = [0, 0, 50, 50, 300, 300, 300, 3000][self.random.usize(..8)];
        let due = Instant::now() + Duration::from_micros(self.random.u64(..=longest));
        let is_early = self.random.bool();
        if is_early {
            self.copy(&put);
        }
        self.delayed.insert((due, put.number), (put, is_early));
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        let later = self.delayed.split_off(&(Instant::now(), u64::MAX));
        for (put, has_moved) in std::mem::replace(&mut self.delayed, later).into_values() {
            if !has_moved {
                self.copy(&put);
            }
            let mailbox = self.mailbox(put.peer);
            let mut arrivals = mailbox.arrivals.lock();
            arrivals.push(Event::Arrived { peer: self.rank, signal: put.signal });
            let is_first = arrivals.len() == 1;
            drop(arrivals);
            if is_first {
                mailbox.doorbell.ring();
            }
            events.push(Event::Sent(put.number));
        }
        events.append(&mut self.mailbox(self.rank).arrivals.lock());
    }

    fn wait(&mut self, doorbell: &Doorbell, timeout: Duration) {
        let due = self
            .delayed
            .keys()
            .next()
            .map(|(due, _)| due.saturating_duration_since(Instant::now()));
        doorbell.wait([], due.unwrap_or(timeout).min(timeout));
    }
}
