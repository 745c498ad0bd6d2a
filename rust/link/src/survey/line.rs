//! Transfers on a link's own driver, each with a deadline and an outcome for each peer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ferry_core::DType;
use ferry_executor::{Device, Tensor, WireMemory};

use crate::doorbell::Doorbell;
use crate::driver::{Driver, Event, Put};
use crate::wire::HostWire;

/// Wire memory has this much to send from, and then as much to receive into.
const LARGEST_PUT: u64 = 1 << 20;
pub const WIRE_BYTES: usize = 2 * LARGEST_PUT as usize;
/// More than a jumbo frame, so that a switch with a small MTU shows.
const SMALLEST_PUT: u64 = 16 << 10;
const PUTS_IN_FLIGHT: u64 = 8;
/// How long each end of a pair starts puts.
const SENDING_TIME: Duration = Duration::from_millis(50);

const TRIAL: u32 = 0;
const DATA: u32 = 1;
const RECEIPT: u32 = 2;
const DONE: u32 = 3;

/// The same for all ranks, so that the late puts of a stalled peer spoil no other's.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; LARGEST_PUT as usize];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes
});

/// Why a rank cannot use each of some peers. `None` means that the peer knows.
pub type Failures = BTreeMap<usize, Option<String>>;

/// A rank's connections.
pub struct Line {
    pub driver: Box<dyn Driver>,
    pub wire: WireMemory,
    pub device: Device,
    pub doorbell: Doorbell,
    /// So many puts in turn take every path to a peer.
    pub paths: usize,
    /// How long a trial may take.
    pub patience: Duration,
    /// Words for puts to a peer that have neither ended nor failed in so long.
    pub silence: Box<dyn Fn(usize, Duration) -> String>,
}

/// Puts start small and double, so that a slow path ends about as soon as a fast one.
fn size_of_put(index: u64) -> u64 {
    (SMALLEST_PUT << (index / PUTS_IN_FLIGHT).min(16)).min(LARGEST_PUT)
}

/// A number that tells the puts to one peer from all others.
fn put(peer: usize, index: u64, signal: u32, bytes: u64) -> Put {
    let number = (peer as u64) << 32 | index;
    Put { number, peer, to: LARGEST_PUT, bytes, signal, ..Put::default() }
}

fn hung_up(peer: usize) -> String {
    format!("rank {peer} closed its connection")
}

impl Line {
    /// Sends a little to all `peers` at once, so that however many are silent, it waits only once.
    pub fn try_out(&mut self, peers: &[usize]) -> Failures {
        let mut unsent = BTreeSet::new();
        for &peer in peers {
            for index in 0..self.paths as u64 {
                let put = put(peer, index, TRIAL, SMALLEST_PUT);
                unsent.insert(put.number);
                self.driver.post(put);
            }
        }
        // A socket reports a put as sent once the kernel has it, so only its arrival proves the path.
        let expected = if self.driver.reports_ends() { self.paths } else { 0 };
        let mut awaited: BTreeMap<usize, usize> =
            peers.iter().map(|&peer| (peer, expected)).collect();
        let (start, mut failures) = (Instant::now(), Failures::new());
        while !awaited.is_empty() && start.elapsed() < self.patience {
            for event in self.next_events() {
                let (peer, cause) = match event {
                    Event::Sent(number) => {
                        unsent.remove(&number);
                        continue;
                    }
                    Event::Arrived { peer, .. } => {
                        awaited.entry(peer).and_modify(|count| *count = count.saturating_sub(1));
                        continue;
                    }
                    Event::Ended { peer, .. } => (peer, hung_up(peer)),
                    Event::Broken { peer, cause } => (peer, cause),
                };
                if awaited.remove(&peer).is_some() {
                    failures.insert(peer, Some(cause));
                }
            }
            let numbers = |peer| put(peer, 0, 0, 0).number..put(peer + 1, 0, 0, 0).number;
            awaited
                .retain(|&peer, count| *count > 0 || unsent.range(numbers(peer)).next().is_some());
        }
        let silent =
            awaited.into_keys().map(|peer| (peer, Some((self.silence)(peer, self.patience))));
        failures.into_iter().chain(silent).collect()
    }

    /// Comes before each [`Line::time`], and before the peer's.
    pub fn reset(&mut self) -> Result<(), String> {
        let contents = [&PATTERN[..], &vec![0; LARGEST_PUT as usize]].concat();
        if self.wire.is_on_host() {
            let wire = HostWire::new(self.wire.clone());
            wire.write(0..WIRE_BYTES as u64, |to| to.copy_from_slice(&contents));
            return Ok(());
        }
        let written = self.on_gpu(0, WIRE_BYTES).and_then(|mut tensor| tensor.write(&contents));
        written.map_err(|error| error.to_string())
    }

    /// Both ends send in turn, first the one that `leads`. Returns this one's GB/s, once it has
    /// checked the other's bytes.
    pub fn time(&mut self, peer: usize, leads: bool, patience: Duration) -> Result<f64, String> {
        let (mut numbers, mut unsent) = (self.paths as u64.., BTreeSet::new());
        let (mut posted, mut receipts, mut arrived) = (0, 0, 0);
        let start = Instant::now();
        let (mut turn, mut gbps, mut peer_is_done) = (leads.then_some(start), None, false);
        let mut due = Vec::new();
        loop {
            if let Some(elapsed) = turn.filter(|_| gbps.is_none()).map(|turn| turn.elapsed()) {
                while posted < receipts + PUTS_IN_FLIGHT && (posted == 0 || elapsed < SENDING_TIME)
                {
                    due.push((DATA, size_of_put(posted)));
                    posted += 1;
                }
                if receipts == posted {
                    let bytes: u64 = (0..posted).map(size_of_put).sum();
                    gbps = Some(bytes as f64 / elapsed.as_secs_f64() / 1e9);
                    due.push((DONE, 0));
                }
            }
            for ((signal, bytes), index) in due.drain(..).zip(&mut numbers) {
                let put = put(peer, index, signal, bytes);
                unsent.insert(put.number);
                self.driver.post(put);
            }
            if let Some(gbps) = gbps.filter(|_| peer_is_done && unsent.is_empty()) {
                return self.check(peer, size_of_put(arrived.max(1) - 1)).map(|()| gbps);
            }
            if start.elapsed() > patience {
                return Err((self.silence)(peer, patience));
            }
            for event in self.next_events() {
                match event {
                    Event::Sent(number) => drop(unsent.remove(&number)),
                    Event::Arrived { peer: from, signal } if from == peer => match signal {
                        DATA => {
                            arrived += 1;
                            due.push((RECEIPT, 0));
                        }
                        RECEIPT => receipts += 1,
                        DONE => (peer_is_done, turn) = (true, turn.or(Some(Instant::now()))),
                        _ => {}
                    },
                    Event::Ended { peer: from, .. } if from == peer => return Err(hung_up(peer)),
                    Event::Broken { peer: to, cause } if to == peer => return Err(cause),
                    _ => {}
                }
            }
        }
    }

    /// It may sleep for a moment, and return none.
    fn next_events(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        self.driver.poll(&mut events);
        if events.is_empty() {
            self.driver.wait(&self.doorbell, Duration::from_millis(10));
        }
        events
    }

    /// PCIe can drop an adapter's writes to a GPU while the adapter reports success.
    fn check(&self, peer: usize, bytes: u64) -> Result<(), String> {
        let received = if self.wire.is_on_host() {
            HostWire::new(self.wire.clone()).read(LARGEST_PUT..LARGEST_PUT + bytes).to_vec()
        } else {
            (self.wire.make_visible())
                .and_then(|()| self.on_gpu(LARGEST_PUT, bytes as usize)?.read::<u8>())
                .map_err(|error| error.to_string())?
        };
        let wrong = received.iter().zip(&*PATTERN).filter(|(one, other)| one != other).count();
        let hint = match self.wire.is_on_host() {
            true => "",
            false => {
                "; PCIe ACS or the IOMMU may block GPUDirect, and FERRY_NET_GDR_LEVEL=0 avoids it"
            }
        };
        match wrong {
            0 => Ok(()),
            _ => Err(format!("{wrong} of {bytes} bytes from rank {peer} arrived wrong{hint}")),
        }
    }

    fn on_gpu(&self, offset: u64, bytes: usize) -> ferry_core::Result<Tensor> {
        assert!(offset as usize + bytes <= self.wire.bytes());
        let address = (self.wire.address() + offset) as *mut _;
        // SAFETY: the range is in wire memory, and each caller drops the tensor after one copy,
        // which has ended when it returns.
        unsafe { self.device.wrap(address, [1, bytes], [bytes, 1], DType::U8) }
    }
}
