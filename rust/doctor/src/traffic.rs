//! One rank's test traffic, which goes straight through a link's driver. Every transfer has a
//! deadline, and its own outcome for each peer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ferry_link::probe::{Failures, TRIAL_WIRE_BYTES, TrialLink};
use ferry_link::{Event, Put};

/// Puts are sent from the first half of wire memory, and arrive in the second.
const LARGEST_PUT: u64 = TRIAL_WIRE_BYTES as u64 / 2;
/// Larger than a jumbo frame, so that a switch with too small an MTU makes even the trial fail.
const SMALLEST_PUT: u64 = 16 << 10;
const PUTS_IN_FLIGHT: u64 = 8;
/// How long each end of a pair starts puts.
const SENDING_TIME: Duration = Duration::from_millis(50);

const TRIAL: u32 = 0;
const DATA: u32 = 1;
const RECEIPT: u32 = 2;
const DONE: u32 = 3;

/// The bytes that are sent. They are the same on all ranks, so that the late puts of a stalled peer
/// cannot spoil the check of another peer's.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; LARGEST_PUT as usize];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes
});

/// Puts start small and double, so that a slow path ends about as soon as a fast one.
fn size_of_put(index: u64) -> u64 {
    (SMALLEST_PUT << (index / PUTS_IN_FLIGHT).min(16)).min(LARGEST_PUT)
}

/// A put whose number has its peer in the upper half, so that the numbers of two peers never
/// collide.
fn put(peer: usize, index: u64, signal: u32, bytes: u64) -> Put {
    let number = (peer as u64) << 32 | index;
    Put { number, peer, to: LARGEST_PUT, bytes, signal, ..Put::default() }
}

fn hung_up(peer: usize) -> String {
    format!("rank {peer} closed its connection")
}

/// Sends a small put on every path to each of `peers`, and returns those that fail. All go at once,
/// so that however many peers are silent, the rank waits for one timeout only.
pub fn try_out(link: &mut TrialLink, peers: &[usize]) -> Failures {
    let mut unsent = BTreeSet::new();
    for &peer in peers {
        for index in 0..link.paths as u64 {
            let put = put(peer, index, TRIAL, SMALLEST_PUT);
            unsent.insert(put.number);
            link.driver.post(put);
        }
    }
    let expected = if link.awaits_arrivals { link.paths } else { 0 };
    let mut awaited: BTreeMap<usize, usize> = peers.iter().map(|&peer| (peer, expected)).collect();
    let (start, mut failures) = (Instant::now(), Failures::new());
    while !awaited.is_empty() && start.elapsed() < link.timeout {
        for event in next_events(link) {
            let (peer, cause) = match event {
                Event::Sent(number) => {
                    unsent.remove(&number);
                    continue;
                }
                Event::Arrived { peer, .. } => {
                    awaited.entry(peer).and_modify(|count| *count = count.saturating_sub(1));
                    continue;
                }
                Event::Busy => continue,
                Event::Ended { peer, .. } => (peer, hung_up(peer)),
                Event::Broken { peer, cause } => (peer, cause),
            };
            if awaited.remove(&peer).is_some() {
                failures.insert(peer, Some(cause));
            }
        }
        let numbers = |peer| put(peer, 0, 0, 0).number..put(peer + 1, 0, 0, 0).number;
        awaited.retain(|&peer, count| *count > 0 || unsent.range(numbers(peer)).next().is_some());
    }
    let silent =
        awaited.into_keys().map(|peer| (peer, Some((link.explain_silence)(peer, link.timeout))));
    failures.into_iter().chain(silent).collect()
}

/// Fills the sending half of wire memory, and clears the other. Both ends of a pair must have done
/// so before either calls [`time`].
pub fn reset(link: &mut TrialLink) -> Result<(), String> {
    let contents = [&PATTERN[..], &vec![0; LARGEST_PUT as usize]].concat();
    link.write(&contents).map_err(|error| error.to_string())
}

/// Times a transfer with `peer`. The two ends send in turn, first the one that `leads`. Returns
/// this end's GB/s, after checking the bytes that it has received.
pub fn time(
    link: &mut TrialLink,
    peer: usize,
    leads: bool,
    timeout: Duration,
) -> Result<f64, String> {
    let (mut numbers, mut unsent) = (link.paths as u64.., BTreeSet::new());
    let (mut posted, mut receipts, mut arrived) = (0, 0, 0);
    let start = Instant::now();
    let (mut turn, mut gbps, mut peer_is_done) = (leads.then_some(start), None, false);
    let mut due = Vec::new();
    loop {
        if let Some(elapsed) = turn.filter(|_| gbps.is_none()).map(|turn| turn.elapsed()) {
            while posted < receipts + PUTS_IN_FLIGHT && (posted == 0 || elapsed < SENDING_TIME) {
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
            link.driver.post(put);
        }
        if let Some(gbps) = gbps.filter(|_| peer_is_done && unsent.is_empty()) {
            return check(link, peer, size_of_put(arrived.max(1) - 1)).map(|()| gbps);
        }
        if start.elapsed() > timeout {
            return Err((link.explain_silence)(peer, timeout));
        }
        for event in next_events(link) {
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

/// Polls the driver. If nothing has happened, it sleeps for a moment and returns no events.
fn next_events(link: &mut TrialLink) -> Vec<Event> {
    let mut events = Vec::new();
    link.driver.poll(&mut events);
    if events.is_empty() {
        link.driver.wait(&link.doorbell, Duration::from_millis(10));
    }
    events
}

/// Checks the bytes that have arrived, because PCIe can drop an adapter's writes to a GPU while the
/// adapter reports success.
fn check(link: &TrialLink, peer: usize, bytes: u64) -> Result<(), String> {
    let received = link.read(LARGEST_PUT, bytes).map_err(|error| error.to_string())?;
    let wrong = received.iter().zip(&*PATTERN).filter(|(one, other)| one != other).count();
    let hint = match link.wire.is_on_host() {
        true => "",
        false => "; PCIe ACS or the IOMMU may block GPUDirect, and FERRY_NET_GDR_LEVEL=0 avoids it",
    };
    match wrong {
        0 => Ok(()),
        _ => Err(format!("{wrong} of {bytes} bytes from rank {peer} arrived wrong{hint}")),
    }
}
