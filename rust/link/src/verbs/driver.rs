//! Puts as RDMA writes whose immediate is the signal. A peer's puts go round its queue pairs, but
//! those without bytes, such as credits, have one of their own so that they wait for no large put.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use ferry_executor::WireMemory;
use ibverbs_sys::ibv_wc;

use super::adapter::{Adapter, DEPTH, QueuePair, Registered, Write};
use super::addresses::Endpoint;
use super::explain::{self, Scope};
use crate::doorbell::Doorbell;
use crate::driver::{Driver, Event, Put};
use crate::rdma::sysfs::Sysfs;
use crate::rdma::trial::TRIAL;
use crate::rdma::{self, PortDriver};

/// A work request's id is the index of its queue pair, and whether it is a receive.
pub fn request_id(pair: usize, is_receive: bool) -> u64 {
    2 * pair as u64 + u64::from(is_receive)
}

/// The queue pairs to one peer, and the address and key of that peer's wire memory.
pub struct PeerQueues {
    pub ends: [Endpoint; 2],
    pub remote_address: u64,
    pub remote_key: u32,
    /// The queue pair for puts without bytes, as an index into [`Verbs::queues`].
    pub for_signals: usize,
    /// Those for the other puts. They rotate with each put.
    pub for_bytes: VecDeque<usize>,
}

/// How a put is divided into writes.
#[derive(Clone, Copy)]
pub struct WriteSizes {
    /// The adapter's largest message.
    pub largest: u64,
    /// Switches route a write adaptively only if it has no immediate. So a put of more bytes than
    /// this is followed by an empty write for its signal, as in NCCL.
    pub separate_signal_above: u64,
}

impl WriteSizes {
    /// The writes of `put`, to wire memory at `address`. Only the last has an immediate.
    pub fn divide(self, put: Put, address: u64, remote_key: u32) -> impl Iterator<Item = Write> {
        let with_bytes = put.bytes.div_ceil(self.largest);
        let count = (with_bytes + u64::from(put.bytes > self.separate_signal_above)).max(1);
        (0..count).map(move |index| {
            let (offset, bytes) = match index < with_bytes {
                true => {
                    (index * self.largest, (put.bytes - index * self.largest).min(self.largest))
                }
                false => (0, 0),
            };
            Write {
                from: put.from + offset,
                bytes: bytes as u32,
                remote_address: address + put.to + offset,
                remote_key,
                immediate: (index + 1 == count).then_some(put.signal),
            }
        })
    }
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
    pub sizes: WriteSizes,
    pub sysfs: Sysfs,
    /// Each kind of asynchronous event that the adapter has had, in words.
    pub reports: Vec<&'static str>,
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

    /// Logs the adapter's asynchronous events, and keeps them for the messages of later failures.
    fn read_reports(&mut self) {
        while let Some((event, number)) = self.adapter.take_report() {
            let own = self.connections.values().next().map(|connection| &connection.ends[0].port);
            let (Some((scope, words)), Some(port)) = (explain::report(event), own) else {
                continue;
            };
            if (scope == Scope::Port && number != port.number) || self.reports.contains(&words) {
                continue;
            }
            tracing::warn!("{port} reports that {words}");
            self.reports.push(words);
            if scope == Scope::Adapter {
                self.fail_all("it can take no more work");
            }
        }
    }

    /// Adds what the adapter has reported to the cause of a failure.
    fn with_reports(&self, cause: String) -> String {
        match self.reports.is_empty() {
            true => cause,
            false => {
                format!("{cause}. The adapter has reported that {}", self.reports.join(", and "))
            }
        }
    }

    fn fail_all(&mut self, cause: &str) {
        for (&peer, PeerQueues { ends: [ours, _], .. }) in &self.connections {
            let cause = self.with_reports(format!("the adapter of {ours} has failed: {cause}"));
            self.failures.push(Event::Broken { peer, cause });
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
            self.read_reports();
            let ends = &self.connections[&peer].ends;
            let cause = explain::failure(ends, status, vendor, &self.sysfs.state(&ends[0].port));
            events.push(Event::Broken { peer, cause: self.with_reports(cause) });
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
        let index = match put.bytes {
            0 => connection.for_signals,
            _ => {
                connection.for_bytes.rotate_left(1);
                connection.for_bytes[0]
            }
        };
        let writes = self.sizes.divide(put, connection.remote_address, connection.remote_key);
        let numbered = writes.map(|write| (write, write.immediate.map(|_| put.number)));
        let queued = &mut self.queues[index].writes;
        let before = queued.len();
        queued.extend(numbered);
        if put.signal != TRIAL {
            // Each work request is posted by itself, and so rings the doorbell once.
            tracing::trace!(put.peer, put.bytes, work_requests = queued.len() - before);
        }
        self.feed(index);
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        let mut room = [ibv_wc::default(); 32];
        loop {
            let completions = self.adapter.poll(&mut room).unwrap_or_else(|cause| {
                self.read_reports();
                self.fail_all(&cause);
                &[]
            });
            completions.iter().for_each(|completion| self.complete(completion, events));
            // The proxy takes an empty poll to mean that nothing has arrived. A trial's completions
            // make no event, so after those the completion queue is polled again.
            if completions.is_empty() || !events.is_empty() {
                return events.append(&mut self.failures);
            }
        }
    }

    fn wait(&mut self, doorbell: &Doorbell, timeout: Duration) {
        rdma::wait(slice::from_mut(self), doorbell, timeout);
    }
}

impl PortDriver for Verbs {
    fn wire(&self) -> &WireMemory {
        &self.wire.memory
    }

    fn paths(&self, peer: usize) -> usize {
        self.connections[&peer].for_bytes.len()
    }

    fn explain_silence(&self, peer: usize, waited: Duration) -> String {
        let ends = &self.connections[&peer].ends;
        explain::silence(ends, waited, &self.sysfs.state(&ends[0].port))
    }

    fn explain_lost_bytes(&self, peer: usize) -> String {
        explain::lost_bytes(&self.connections[&peer].ends)
    }

    fn begin_sleep(&mut self) -> Duration {
        if self.is_armed {
            return Duration::MAX;
        }
        // A completion that came before this raises no event, so another poll must follow.
        self.adapter.arm();
        self.is_armed = true;
        Duration::ZERO
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.adapter.events(), self.adapter.reports()]
    }

    fn end_sleep(&mut self) {
        self.read_reports();
        self.is_armed = !self.adapter.take_event();
    }
}
