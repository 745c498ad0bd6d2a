//! The writes that end the set-up, so that a path that does not work shows before the first call.
//!
//! A write can complete although its bytes never reach the memory, as when PCIe drops them on their
//! way to a GPU. So each rank also writes a stamp to every peer, and the peers read the stamps back.
//! Wire memory then begins with a place for each rank's stamp, and the rank's own follows those.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ferry_bootstrap::Bootstrap;

use super::PortDriver;
use super::blame::Strikes;
use crate::driver::{Event, Put, Request};
use crate::provider::{Refusal, warn_once};
use crate::wire;

/// The signal of the trial's puts, which a driver does not report.
pub const TRIAL: u32 = u32::MAX;

/// How long a rank polls before it asks whether the others are done.
const ROUND: Duration = Duration::from_millis(20);
/// Two packets of the largest MTU.
const FULL_PACKETS: u64 = 8192;
const STAMP_BYTES: usize = 4;

/// It is never all zeros or all ones, which is what a failed read over PCIe gives.
fn stamp(rank: usize) -> [u8; STAMP_BYTES] {
    (0x5a5a_0000 + rank as u32).to_le_bytes()
}

/// Connects a port, and tries every path. All ranks call it together. If the trial fails with wire
/// memory on some GPU, it connects again with `gpu_direct` off.
pub fn connect_and_try<P: PortDriver>(
    bootstrap: &mut Bootstrap,
    request: &Request,
    (strikes, timeout): (&Strikes, Duration),
    mut gpu_direct: bool,
    mut connect: impl FnMut(&mut Bootstrap, bool) -> Result<P, Refusal>,
) -> Result<P, Refusal> {
    loop {
        let mut port = connect(bootstrap, gpu_direct)?;
        // Wire memory that is in use cannot move, because kernels know its address. A newcomer's can.
        let can_move = !port.wire().is_on_host() && request.wire.is_none();
        let can_any_move = bootstrap.all_gather(&can_move)?.contains(&true);
        match run(bootstrap, &mut port, request, strikes, timeout) {
            Err(Refusal::Unusable { cause, .. }) if can_any_move => {
                let cost = "so every row takes a detour through host memory";
                warn_once(
                    bootstrap,
                    &format!("trying again without GPUDirect RDMA, {cost}: {cause}"),
                );
                gpu_direct = false;
            }
            outcome => return outcome.map(|()| port),
        }
    }
}

/// Refuses the link if any path fails.
fn run(
    bootstrap: &mut Bootstrap,
    port: &mut impl PortDriver,
    request: &Request,
    strikes: &Strikes,
    timeout: Duration,
) -> Result<(), Refusal> {
    let (rank, memory) = (bootstrap.rank(), port.wire().clone());
    let places = STAMP_BYTES * bootstrap.places().len();
    wire::store(request.device, &memory, &[&vec![0; places][..], &stamp(rank)].concat())?;
    // No stamp may arrive before its place has been cleared.
    bootstrap.all_gather(&())?;
    let (from, to, rest) = (places as u64, (STAMP_BYTES * rank) as u64, places + STAMP_BYTES);
    let bytes = FULL_PACKETS.min((memory.bytes() - rest) as u64);
    let mut puts = Vec::new();
    for &peer in request.peers {
        let signal = Put { peer, signal: TRIAL, ..Put::default() };
        puts.extend(vec![
            Put { from: rest as u64, to: rest as u64, bytes, ..signal };
            port.paths(peer)
        ]);
        puts.extend([Put { from, to, bytes: STAMP_BYTES as u64, ..signal }, signal]);
    }
    let failures = send(bootstrap, port, request, puts, timeout)?;
    strikes.judge(bootstrap, request.rail, failures)?;

    let arrived = wire::load(request.device, &memory, 0, places)?;
    let failure = |peer| (peer, port.explain_lost_bytes(peer));
    strikes.judge(
        bootstrap,
        request.rail,
        without_stamps(&arrived, request.peers).map(failure).collect(),
    )
}

/// Returns each peer that the puts do not reach, with the cause. A port may need polling to receive, so
/// every rank polls until all are done.
fn send(
    bootstrap: &mut Bootstrap,
    port: &mut impl PortDriver,
    request: &Request,
    puts: Vec<Put>,
    timeout: Duration,
) -> Result<Vec<(usize, String)>, Refusal> {
    let (start, mut events) = (Instant::now(), Vec::new());
    let (mut pending, mut failures) = (BTreeMap::new(), BTreeMap::new());
    for (number, put) in (0..).zip(puts) {
        pending.insert(number, put.peer);
        port.post(Put { number, ..put });
    }
    loop {
        let round = Instant::now();
        while round.elapsed() < ROUND {
            port.poll(&mut events);
            if events.is_empty() {
                port.wait(request.doorbell, ROUND / 4);
            }
            for event in events.drain(..) {
                match event {
                    Event::Sent(number) => _ = pending.remove(&number),
                    Event::Broken { peer, cause } => _ = failures.entry(peer).or_insert(cause),
                    Event::Arrived { .. } | Event::Ended { .. } | Event::Busy => {}
                }
            }
        }
        let late: BTreeSet<usize> =
            pending.values().copied().filter(|peer| !failures.contains_key(peer)).collect();
        if !bootstrap.all_gather(&(late.is_empty() || start.elapsed() > timeout))?.contains(&false)
        {
            let silence = |peer| (peer, port.explain_silence(peer, timeout));
            return Ok(failures.into_iter().chain(late.into_iter().map(silence)).collect());
        }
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
