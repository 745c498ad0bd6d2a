//! A link between the threads of one process, which does the worst that a real one may: it delays
//! and reorders puts, and moves their bytes at any time before their signals.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ferry_bootstrap::Bootstrap;

use crate::doorbell::Doorbell;
use crate::driver::{Driver, Event, Put, Request};
use crate::in_process::Endpoint;
use crate::provider::{Connection, Provider, Refusal, Setup};
use crate::proxied::{self, Connector, Opened};

struct Simulated {
    endpoint: Endpoint,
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
        let wire = request.wire_on_host()?;
        let endpoint = Endpoint::join(bootstrap, request, wire.clone())?;
        let random = fastrand::Rng::with_seed(self.seed << 16 | bootstrap.rank() as u64);
        let driver = Box::new(Simulated { endpoint, random, delayed: BTreeMap::new() });
        Ok(Opened { driver, wire, cores: None })
    }
}

impl Simulated {
    fn copy(&self, put: &Put) {
        self.endpoint.copy(put).expect("a copy on the host cannot fail");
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
            self.endpoint.deliver(put);
            events.push(Event::Sent(put.number));
        }
        let arrivals = self.endpoint.take_arrivals().into_iter();
        events.extend(arrivals.map(|(peer, put)| Event::Arrived { peer, signal: put.signal }));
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
