//! Puts as libfabric's RDMA writes, whose immediate has the sender's rank and the signal. EFA carries
//! only four bytes there, and does not say who has written.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::slice;
use std::time::{Duration, Instant};

use ferry_core::abi;
use ferry_executor::WireMemory;
use serde::{Deserialize, Serialize};

use super::endpoint::{Completion, Endpoint, Target, Write};
use super::sys;
use crate::doorbell::Doorbell;
use crate::driver::{Driver, Event, Put};
use crate::rdma::trial::TRIAL;
use crate::rdma::{self, PortDriver, TAGGED_SIGNAL_BITS};

/// The low bits of an immediate, for the signal. The trial's signal has them all set, and no other does.
const SIGNAL_BITS: u32 = TAGGED_SIGNAL_BITS + 1;
const SIGNAL_MASK: u32 = (1 << SIGNAL_BITS) - 1;
const _: () = assert!(abi::MAX_RANKS <= 1 << (u32::BITS - SIGNAL_BITS));

/// The writes that may be under way, in all and to one peer. A silent peer must not take them all.
const MOST_WRITES: usize = 512;
const MOST_WRITES_TO_ONE: usize = 32;

/// The shortest and the longest sleep. No event says that a write has arrived, so a port is polled.
const NAPS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(1)];

/// The endpoint's regions. Not every provider takes a write without bytes, so a put that has none
/// copies a byte from one rank's spare region to the other's.
pub const WIRE: usize = 0;
pub const SPARE: usize = 1;

/// What a rank's peers need to write to it.
#[derive(Clone, Serialize, Deserialize)]
pub struct PeerInfo {
    /// The provider and the domain.
    pub provider: String,
    pub domain: String,
    pub name: Vec<u8>,
    pub regions: [Target; 2],
}

struct Peer {
    info: PeerInfo,
    address: u64,
    /// The puts that the provider has not taken yet.
    waiting: VecDeque<Put>,
    writes: usize,
}

/// The libfabric link's driver for one port. `endpoint` is dropped before `contexts`, which the
/// provider may write to until then.
pub struct Fabric {
    endpoint: Endpoint,
    /// One for each write that can be under way. The vector never grows.
    contexts: Vec<sys::fi_context2>,
    /// By context, the peer and the number of its put.
    writes: Vec<Option<(usize, u64)>>,
    free: Vec<usize>,
    rank: usize,
    peers: BTreeMap<usize, Peer>,
    /// The peers that have puts waiting.
    backlog: BTreeSet<usize>,
    last_event: Instant,
}

// SAFETY: the contexts are the provider's scratch memory, and move with the endpoint.
unsafe impl Send for Fabric {}

impl Fabric {
    /// `endpoint` must have the regions [`WIRE`] and [`SPARE`].
    pub fn new(endpoint: Endpoint, rank: usize) -> Self {
        Self {
            endpoint,
            contexts: vec![Default::default(); MOST_WRITES],
            writes: vec![None; MOST_WRITES],
            free: (0..MOST_WRITES).collect(),
            rank,
            peers: BTreeMap::new(),
            backlog: BTreeSet::new(),
            last_event: Instant::now(),
        }
    }

    pub fn info(&self) -> Result<PeerInfo, String> {
        let Endpoint { offer, regions, .. } = &self.endpoint;
        let (provider, domain) = (offer.provider.clone(), offer.domain.clone());
        let regions = [WIRE, SPARE].map(|region| regions[region].target);
        Ok(PeerInfo { provider, domain, name: self.endpoint.name()?, regions })
    }

    pub fn connect(&mut self, peer: usize, info: &PeerInfo) -> Result<(), String> {
        let ends = || self.ends(peer, info);
        if info.provider != self.endpoint.offer.provider {
            return Err(format!("{} have different providers; set FI_PROVIDER", ends()));
        }
        let ends = ends();
        let address =
            self.endpoint.insert(&info.name).map_err(|cause| format!("between {ends}, {cause}"))?;
        self.peers.insert(
            peer,
            Peer { info: info.clone(), address, waiting: VecDeque::new(), writes: 0 },
        );
        Ok(())
    }

    fn ends(&self, peer: usize, theirs: &PeerInfo) -> String {
        let (rank, ours) = (self.rank, &self.endpoint.offer);
        format!(
            "rank {rank} ({}, {}) and rank {peer} ({}, {})",
            ours.provider, ours.domain, theirs.provider, theirs.domain
        )
    }

    fn describe(&self, peer: usize, what: &str) -> String {
        format!(
            "a write through libfabric between {} {what}",
            self.ends(peer, &self.peers[&peer].info)
        )
    }

    fn broken(&self, peer: usize, cause: &str) -> Event {
        Event::Broken { peer, cause: self.describe(peer, &format!("failed: {cause}")) }
    }

    /// Gives the provider as many of the peer's puts as it takes. Returns whether some are left.
    fn feed(&mut self, rank: usize) -> Result<bool, String> {
        let peer = self.peers.get_mut(&rank).expect("puts are for peers");
        while let (Some(put), Some(&slot)) = (peer.waiting.front(), self.free.last())
            && peer.writes < MOST_WRITES_TO_ONE
        {
            let (region, from, to) =
                if put.bytes == 0 { (SPARE, 0, 1) } else { (WIRE, put.from, put.to) };
            let write = Write {
                source: &self.endpoint.regions[region],
                from,
                bytes: put.bytes.max(1) as usize,
                peer: peer.address,
                target: peer.info.regions[region],
                to,
                immediate: (self.rank as u32) << SIGNAL_BITS | put.signal & SIGNAL_MASK,
            };
            // SAFETY: the context is free until its completion, and outlives the endpoint.
            if !unsafe { self.endpoint.write(&write, self.contexts.as_mut_ptr().add(slot))? } {
                break;
            }
            (self.writes[slot], peer.writes) = (Some((rank, put.number)), peer.writes + 1);
            self.free.pop();
            peer.waiting.pop_front();
        }
        Ok(!peer.waiting.is_empty())
    }

    /// Frees a write's context, and returns the peer and the number of its put.
    fn finish(&mut self, context: *mut sys::fi_context2) -> Option<(usize, u64)> {
        let offset = (context as usize).checked_sub(self.contexts.as_ptr() as usize)?;
        let slot = offset / size_of::<sys::fi_context2>();
        let (peer, number) = self.writes.get_mut(slot)?.take()?;
        self.free.push(slot);
        self.peers.entry(peer).and_modify(|peer| peer.writes -= 1);
        Some((peer, number))
    }

    fn complete(&mut self, completion: Completion, events: &mut Vec<Event>) {
        match completion {
            Completion::Sent(context) => {
                events.extend(self.finish(context).map(|it| Event::Sent(it.1)))
            }
            Completion::Arrived(immediate) => {
                let (peer, signal) = ((immediate >> SIGNAL_BITS) as usize, immediate & SIGNAL_MASK);
                if signal != TRIAL & SIGNAL_MASK && self.peers.contains_key(&peer) {
                    events.push(Event::Arrived { peer, signal });
                }
            }
            Completion::Failed(context, cause) => match self.finish(context) {
                Some((peer, _)) => events.push(self.broken(peer, &cause)),
                // A provider may report a peer that has closed, without saying which. If any put was
                // lost with it, that put's sender fails.
                None => tracing::debug!(rank = self.rank, cause, "libfabric reports an error"),
            },
        }
    }
}

impl Driver for Fabric {
    fn post(&mut self, put: Put) {
        self.peers.get_mut(&put.peer).expect("puts are for peers").waiting.push_back(put);
        self.backlog.insert(put.peer);
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        for peer in std::mem::take(&mut self.backlog) {
            match self.feed(peer) {
                Ok(is_waiting) => self.backlog.extend(is_waiting.then_some(peer)),
                Err(cause) => events.push(self.broken(peer, &cause)),
            }
        }
        // The proxy takes an empty poll to mean that nothing has arrived, and a trial's writes make no
        // event. An error that recurs must not keep this from returning.
        while events.is_empty() {
            let completions = self.endpoint.poll();
            let is_last = completions.iter().all(|it| matches!(it, Completion::Failed(..)));
            completions.into_iter().for_each(|completion| self.complete(completion, events));
            if is_last {
                break;
            }
        }
        if !events.is_empty() {
            self.last_event = Instant::now();
        }
    }

    fn wait(&mut self, doorbell: &Doorbell, timeout: Duration) {
        rdma::wait(slice::from_mut(self), doorbell, timeout);
    }
}

impl PortDriver for Fabric {
    fn wire(&self) -> &WireMemory {
        &self.endpoint.regions[WIRE].memory
    }

    fn paths(&self, _: usize) -> usize {
        1
    }

    fn explain_silence(&self, peer: usize, waited: Duration) -> String {
        self.describe(peer, &format!("did not complete in {waited:.1?}; {SILENCE}"))
    }

    fn explain_lost_bytes(&self, peer: usize) -> String {
        self.describe(peer, "completed, but its bytes did not arrive")
    }

    fn begin_sleep(&mut self) -> Duration {
        (self.last_event.elapsed() / 8).clamp(NAPS[0], NAPS[1])
    }
}

/// The usual cause of writes that never complete.
pub const SILENCE: &str = "on EFA, the security group must admit all traffic from and to itself, and the hosts must share a zone";
