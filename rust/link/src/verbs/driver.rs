//! Puts as RDMA writes whose immediate is the signal. A peer's puts go round its queue pairs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibverbs_sys::ibv_wc;
use rustix::event::{PollFd, PollFlags};

use super::adapter::{Adapter, DEPTH, QueuePair, Registered, Write};
use super::choice::Endpoint;
use super::explain;
use super::sysfs::Sysfs;
use crate::doorbell::Doorbell;
use crate::driver::{Driver, Event, Put};

/// The immediate of the writes that test the paths during set-up. It raises no signal.
const TRIAL: u32 = u32::MAX;
/// Two packets of the largest MTU.
const TRIAL_BYTES: u64 = 8192;

/// A work request's id is the index of its queue pair, and whether it is a receive.
pub fn request_id(pair: usize, is_receive: bool) -> u64 {
    2 * pair as u64 + u64::from(is_receive)
}

/// The queue pairs to one peer, and the address and key of that peer's wire memory.
pub struct PeerQueues {
    pub ends: [Endpoint; 2],
    pub remote_address: u64,
    pub remote_key: u32,
    /// Its queue pairs, as indices into [`Verbs::queues`]. They rotate with each put.
    pub pairs: VecDeque<usize>,
}

pub struct Queue {
    pub pair: QueuePair,
    pub peer: usize,
    /// The writes that have not completed. The last write of each put has the put's number. The
    /// first `posted` have been given to the adapter.
    writes: VecDeque<(Write, Option<u64>)>,
    posted: usize,
}

impl Queue {
    pub fn new(pair: QueuePair, peer: usize) -> Self {
        Self { pair, peer, writes: VecDeque::new(), posted: 0 }
    }
}

/// The verbs link's driver. `queues` is dropped before `wire`, so that no write outlives the
/// memory.
pub struct Verbs {
    pub queues: Vec<Queue>,
    pub wire: Registered,
    pub adapter: Arc<Adapter>,
    pub connections: BTreeMap<usize, PeerQueues>,
    pub largest_write: u64,
    pub sysfs: Sysfs,
    pub is_armed: bool,
    /// What has gone wrong since the last poll.
    pub failures: Vec<Event>,
}

impl Verbs {
    /// For each peer, the numbers of its queue pairs.
    pub fn numbers(&self) -> Vec<(usize, Vec<u32>)> {
        let numbers = |queues: &[Queue]| queues.iter().map(|queue| queue.pair.number()).collect();
        let by_peer = self.queues.chunk_by(|one, next| one.peer == next.peer);
        by_peer.map(|queues| (queues[0].peer, numbers(queues))).collect()
    }

    /// Sends a few full packets on every queue pair, so that a path that does not work shows now.
    /// Returns each peer that it does not reach, with the cause.
    pub fn try_out(&mut self, doorbell: &Doorbell, timeout: Duration) -> Vec<(usize, String)> {
        let bytes = TRIAL_BYTES.min(self.wire.memory.bytes() as u64);
        for peer in self.queues.iter().map(|queue| queue.peer).collect::<Vec<_>>() {
            self.post(Put { peer, bytes, signal: TRIAL, ..Put::default() });
        }
        let (start, mut events, mut failures) = (Instant::now(), Vec::new(), BTreeMap::new());
        loop {
            self.poll(&mut events);
            for event in events.drain(..) {
                if let Event::Broken { peer, cause } = event {
                    failures.entry(peer).or_insert(cause);
                }
            }
            let late = self.queues.iter().filter(|queue| !queue.writes.is_empty());
            let late: BTreeSet<usize> =
                late.map(|queue| queue.peer).filter(|peer| !failures.contains_key(peer)).collect();
            if late.is_empty() || start.elapsed() > timeout {
                let silence = |peer| {
                    let ends = &self.connections[&peer].ends;
                    (peer, explain::silence(ends, timeout, &self.sysfs.state(&ends[0].port)))
                };
                return failures.into_iter().chain(late.into_iter().map(silence)).collect();
            }
            self.wait(doorbell, Duration::from_millis(10));
        }
    }

    fn feed(&mut self, index: usize) {
        let queue = &mut self.queues[index];
        while queue.posted < queue.writes.len().min(DEPTH) {
            let posted = queue.pair.post_write(
                request_id(index, false),
                &self.wire,
                &queue.writes[queue.posted].0,
            );
            if let Err(cause) = posted {
                return self.failures.push(Event::Broken { peer: queue.peer, cause });
            }
            queue.posted += 1;
        }
    }

    fn complete(&mut self, completion: &ibv_wc, events: &mut Vec<Event>) {
        // Of a failed request, only the id and the status mean anything.
        let (index, is_receive) = ((completion.wr_id() / 2) as usize, completion.wr_id() % 2 == 1);
        let queue = &mut self.queues[index];
        let peer = queue.peer;
        if let Some((status, vendor)) = completion.error() {
            let ends = &self.connections[&peer].ends;
            let cause = explain::failure(ends, status, vendor, &self.sysfs.state(&ends[0].port));
            events.push(Event::Broken { peer, cause });
        } else if is_receive {
            let signal = completion.imm_data().map(u32::from_be).filter(|&signal| signal != TRIAL);
            events.extend(signal.map(|signal| Event::Arrived { peer, signal }));
            events.extend(
                queue
                    .pair
                    .post_receive(completion.wr_id())
                    .err()
                    .map(|cause| Event::Broken { peer, cause }),
            );
        } else {
            queue.posted -= 1;
            events.extend(queue.writes.pop_front().and_then(|(_, put)| put).map(Event::Sent));
            self.feed(index);
        }
    }
}

impl Driver for Verbs {
    fn post(&mut self, put: Put) {
        let connection = self.connections.get_mut(&put.peer).expect("puts are for peers");
        connection.pairs.rotate_left(1);
        let index = connection.pairs[0];
        for offset in (0..put.bytes.max(1)).step_by(self.largest_write as usize) {
            let is_last = offset + self.largest_write >= put.bytes;
            let write = Write {
                from: put.from + offset,
                bytes: (put.bytes - offset).min(self.largest_write) as u32,
                remote_address: connection.remote_address + put.to + offset,
                remote_key: connection.remote_key,
                immediate: is_last.then_some(put.signal),
            };
            self.queues[index].writes.push_back((write, is_last.then_some(put.number)));
        }
        self.feed(index);
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        let mut room = [ibv_wc::default(); 32];
        loop {
            let completions = self.adapter.poll(&mut room);
            completions.iter().for_each(|completion| self.complete(completion, events));
            // The proxy takes an empty poll to mean that nothing has arrived. A trial's completions
            // make no event, so after those the completion queue is polled again.
            if completions.is_empty() || !events.is_empty() {
                return events.append(&mut self.failures);
            }
        }
    }

    fn wait(&mut self, doorbell: &Doorbell, timeout: Duration) {
        if self.is_armed {
            doorbell.wait([PollFd::new(&self.adapter.events(), PollFlags::IN)], timeout);
            self.is_armed = !self.adapter.take_event();
        } else {
            // A completion that came before this raises no event, so another poll must follow.
            self.adapter.arm();
            self.is_armed = true;
        }
    }
}
