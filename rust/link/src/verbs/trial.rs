//! The writes that end the set-up, so that a path that does not work shows before the first call.
//!
//! A write can complete although its bytes never reach the memory, as when PCIe drops them on their
//! way to a GPU. So each rank also writes a stamp to every peer, and the peers read the stamps back.
//! Wire memory then begins with a place for each rank's stamp, and the rank's own follows those.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ferry_bootstrap::Bootstrap;

use super::blame::Strikes;
use super::driver::{TRIAL, Verbs};
use super::explain;
use crate::doorbell::Doorbell;
use crate::driver::{Driver, Event, Put, Request};
use crate::provider::Refusal;
use crate::wire;

/// Two packets of the largest MTU.
const FULL_PACKETS: u64 = 8192;
const STAMP_BYTES: usize = 4;

/// It is never all zeros or all ones, which is what a failed read over PCIe gives.
fn stamp(rank: usize) -> [u8; STAMP_BYTES] {
    (0x5a5a_0000 + rank as u32).to_le_bytes()
}

/// Refuses the link if any path fails. All ranks call it together.
pub fn run(
    bootstrap: &mut Bootstrap,
    verbs: &mut Verbs,
    request: &Request,
    strikes: &Strikes,
    timeout: Duration,
) -> Result<(), Refusal> {
    let (rank, memory) = (bootstrap.rank(), verbs.wire.memory.clone());
    let places = STAMP_BYTES * bootstrap.places().len();
    wire::store(request.device, &memory, &[&vec![0; places][..], &stamp(rank)].concat())?;
    // No stamp may arrive before its place has been cleared.
    bootstrap.all_gather(&())?;

    let (from, to, rest) = (places as u64, (STAMP_BYTES * rank) as u64, places + STAMP_BYTES);
    let bytes = FULL_PACKETS.min((memory.bytes() - rest) as u64);
    let paths: Vec<_> =
        verbs.connections.iter().map(|(&to, it)| (to, it.for_bytes.len())).collect();
    for (peer, paths) in paths {
        let signal = Put { peer, signal: TRIAL, ..Put::default() };
        let packets = Put { from: rest as u64, to: rest as u64, bytes, ..signal };
        (0..paths).for_each(|_| verbs.post(packets));
        verbs.post(Put { from, to, bytes: STAMP_BYTES as u64, ..signal });
        verbs.post(signal);
    }
    strikes.judge(bootstrap, await_writes(verbs, request.doorbell, timeout))?;

    let arrived = wire::load(request.device, &memory, 0, places)?;
    let failure = |peer| (peer, explain::lost_bytes(&verbs.connections[&peer].ends));
    strikes.judge(bootstrap, without_stamps(&arrived, request.peers).map(failure).collect())
}

/// Returns each peer that the writes do not reach, with the cause.
fn await_writes(verbs: &mut Verbs, doorbell: &Doorbell, timeout: Duration) -> Vec<(usize, String)> {
    let (start, mut events, mut failures) = (Instant::now(), Vec::new(), BTreeMap::new());
    loop {
        verbs.poll(&mut events);
        for event in events.drain(..) {
            if let Event::Broken { peer, cause } = event {
                failures.entry(peer).or_insert(cause);
            }
        }
        let late: BTreeSet<usize> =
            verbs.awaited_peers().filter(|peer| !failures.contains_key(peer)).collect();
        if late.is_empty() || start.elapsed() > timeout {
            let silence = |peer| {
                let ends = &verbs.connections[&peer].ends;
                (peer, explain::silence(ends, timeout, &verbs.sysfs.state(&ends[0].port)))
            };
            return failures.into_iter().chain(late.into_iter().map(silence)).collect();
        }
        verbs.wait(doorbell, Duration::from_millis(10));
    }
}

/// The peers whose place in `arrived` does not have their stamp.
fn without_stamps(arrived: &[u8], peers: &[usize]) -> impl Iterator<Item = usize> {
    peers.iter().copied().filter(|&peer| arrived.as_chunks().0[peer] != stamp(peer))
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn a_stamp_that_was_dropped_or_garbled_or_misplaced_is_noticed() {
        let arrived = [stamp(0), [0; 4], [0xff; 4], stamp(4), stamp(4), [0; 4]].concat();
        expect_eq!(without_stamps(&arrived, &[0, 1, 2, 3, 4]).collect::<Vec<_>>(), [1, 2, 3]);
    }
}
