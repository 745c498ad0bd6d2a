//! The twin of `cuda/intranode/combine.cu`, with the rings of `rings.cuh`. In this file a slot is a
//! ring slot, unless it is called a top-k slot.
//!
//! The kernel has warps for each role. Here one thread both fills its rings on the source ranks and
//! empties the rings in its own window. It does whichever it can, and waits only when it can do
//! neither. Chunks thus finish in order, and plain counts replace the kernel's bits.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

use ferry_core::abi::{self, Descriptor};

use crate::call::{Call, Outcome};
use crate::channel::{Channel, round_of, staging};
use crate::eager::is_eager;
use crate::eager_combine;
use crate::memory::{Memory, Place, Rows, field};
use crate::returned::Returned;
use crate::routing::{Tiles, rows_of};
use crate::rows::Stores;
use crate::terms::{TermFinder, biases, return_single_row, returns_rows_as_they_are, single_rows};

/// The state of the two rings with one peer: one in each direction. Counts are in chunks.
struct PeerRings {
    /// The peer's rows for this rank, if they can be read in place.
    rows: Option<Rows>,
    /// The chunks that the peer will put into its ring here, those that it has, and those summed.
    expected: usize,
    arrived: usize,
    consumed: usize,
    /// What this rank has last told the peer in `Mailbox::freed`.
    granted: usize,
    /// The chunks to return to the peer in all, those put into the ring there, and the peer's
    /// `Mailbox::freed`.
    to_send: usize,
    sent: usize,
    freed: usize,
}

struct Combiner<'a> {
    args: &'a abi::CombineArgs,
    channel: &'a Channel<'a>,
    tiles: Tiles<'a>,
    peers: Vec<PeerRings>,
    chunks: usize,
    finder: TermFinder<'a>,
    /// The weights and rows of the current sum. It is kept only to reuse its allocation.
    terms: Vec<(f32, &'a [u8])>,
}

pub fn run(memory: Memory, args: &abi::CombineArgs) -> Outcome {
    let call = Call::new(memory, &args.peers, args.signature, args.plan.header)?;
    let mut channel = Channel::begin(call);
    if is_eager(memory, &args.plan, args.token_limit) {
        return eager_combine::run(channel, args);
    }
    let descriptor = Descriptor { rows_offset: args.input_offset, ..Descriptor::default() };
    channel.follow(&args.plan, descriptor)?;
    let chunks = args.chunks_per_row.value as usize;
    let mut combiner = Combiner {
        args,
        channel: &channel,
        tiles: Tiles::new(memory, args.plan.tiles, args.plan.tokens, channel.ranks()),
        peers: (0..channel.ranks()).map(|peer| peer_rings(&channel, args, peer, chunks)).collect(),
        chunks,
        finder: TermFinder::new(memory, args),
        terms: Vec::new(),
    };
    // A unit is one chunk of one of this rank's tokens.
    let mut units = 0..args.plan.tokens as usize * chunks;
    combiner.free_slots(&units);
    loop {
        for peer in channel.present_ranks() {
            (combiner.peers[peer].arrived, combiner.peers[peer].freed) = counts(&channel, peer);
            combiner.push(peer);
        }
        let unfinished = units.len();
        combiner.reduce(&mut units);
        combiner.free_slots(&units);
        let peers = &combiner.peers;
        let waits = |&peer: &usize| {
            peers[peer].arrived < peers[peer].expected || peers[peer].sent < peers[peer].to_send
        };
        let awaited: Vec<usize> = channel.present_ranks().filter(waits).collect();
        if awaited.is_empty() && units.is_empty() {
            channel.check_waiting(channel.present_ranks().map(|peer| (peer, peer)))?;
            return channel.take_step(1);
        }
        if units.len() == unfinished {
            let has_news =
                |&peer: &usize| counts(&channel, peer) != (peers[peer].arrived, peers[peer].freed);
            channel.await_any(&awaited, || awaited.iter().any(has_news), |_| false)?;
        }
    }
}

fn peer_rings(channel: &Channel, args: &abi::CombineArgs, peer: usize, chunks: usize) -> PeerRings {
    let (ours, theirs) = (&channel.ours[peer], &channel.theirs[peer]);
    let own_rows = peer == channel.rank() && returns_rows_as_they_are(args);
    let reads = own_rows || theirs.rows_offset != 0;
    let rows_in = ours.sent_rows as usize;
    let rows_out = if own_rows || ours.rows_offset != 0 { 0 } else { theirs.sent_rows as usize };
    let input = if own_rows { args.input } else { args.peers.windows[peer] + theirs.rows_offset };
    let input = Rows::new(channel.memory, input, args.row_bytes);
    let read = if reads { rows_in * input.row_bytes } else { 0 };
    if !args.returns_singly() {
        channel.count_traffic(peer, rows_out * Returned::from(args).bytes(input.row_bytes), read);
    }
    PeerRings {
        rows: reads
            .then(|| Rows { address: input.address_of(theirs.held_begin as usize), ..input }),
        expected: if reads { 0 } else { rows_in * chunks },
        to_send: rows_out * chunks,
        arrived: 0,
        consumed: 0,
        granted: 0,
        sent: 0,
        freed: 0,
    }
}

/// The weights and rows that make up the partial sum of a held token.
pub fn partial_sum_terms<'a>(
    memory: Memory,
    args: &abi::CombineArgs,
    held: usize,
) -> impl Iterator<Item = (f32, &'a [u8])> + use<'a> {
    let (input, weights) = (Rows::new(memory, args.input, args.row_bytes), args.weights);
    let weight = move |row| if weights == 0 { 1.0 } else { memory.entry(weights, row) };
    rows_of(memory, &args.plan, held).map(move |row| (weight(row), input.row(row)))
}

/// The chunks that `peer` has filled and freed.
fn counts(channel: &Channel, peer: usize) -> (usize, usize) {
    let load = |count: Place<u32>| count.atomic().load(Acquire) as usize;
    let inbox = channel.inbox(peer);
    (load(field!(inbox, Mailbox.filled)), load(field!(inbox, Mailbox.freed)))
}

impl<'a> Combiner<'a> {
    fn matrix(&self, address: abi::Address) -> Rows {
        Rows::new(self.channel.memory, address, self.args.row_bytes)
    }

    fn bytes_of(&self, chunk: usize) -> Range<usize> {
        round_of(self.args.row_bytes, chunk % self.chunks, self.args.chunk_bytes as usize)
    }

    fn slot(&self, source: usize, expert_rank: usize, chunk: usize) -> abi::Address {
        let depth = self.args.ring_depth.value as usize;
        let index = expert_rank * depth + chunk % depth;
        staging(&self.args.peers, source) + index as u64 * u64::from(self.args.chunk_bytes)
    }

    /// The same if rows return singly: the slot for a top-k slot of `unit` on `source`.
    fn single_slot(&self, source: usize, unit: usize, topk_slot: usize) -> abi::Address {
        let entry = unit % self.args.ring_depth.value as usize;
        let index = entry * self.args.plan.topk as usize + topk_slot;
        staging(&self.args.peers, source) + index as u64 * u64::from(self.args.chunk_bytes)
    }

    /// Fills the free slots of the ring of `source`.
    fn push(&mut self, source: usize) {
        let (args, channel, rings) = (self.args, self.channel, &self.peers[source]);
        let (memory, input) = (channel.memory, self.matrix(args.input));
        let ahead = if args.returns_singly() { 0 } else { args.ring_depth.value as usize };
        let chunks = rings.sent..rings.to_send.min(rings.freed + ahead);
        if chunks.is_empty() {
            return;
        }
        for chunk in chunks.clone() {
            let held = channel.ours[source].held_begin as usize + chunk / self.chunks;
            let bytes = self.bytes_of(chunk);
            let size = Returned::from(args).bytes(bytes.len());
            if args.returns_singly() {
                let token: u32 = memory.entry(args.plan.source_token, held);
                let unit = token as usize * self.chunks + chunk % self.chunks;
                for (topk_slot, row) in single_rows(memory, args, held) {
                    let slot = memory.write(self.single_slot(source, unit, topk_slot), size);
                    return_single_row(args, slot, row.map(|row| &row[bytes.clone()]));
                    channel.count_traffic(source, size, 0);
                }
                continue;
            }
            let slot = memory.write(self.slot(source, channel.rank(), chunk), size);
            if returns_rows_as_they_are(args) {
                Stores::Cached.copy(slot, &input.row(held)[bytes]);
                continue;
            }
            self.terms.clear();
            let terms = partial_sum_terms(memory, args, held);
            self.terms.extend(terms.map(|(weight, row)| (weight, &row[bytes.clone()])));
            Returned::from(args).sum(slot, &self.terms);
        }
        self.peers[source].sent = chunks.end;
        field!(channel.outbox(source), Mailbox.filled).atomic().store(chunks.end as u32, Release);
        channel.wake(source);
    }

    /// Sums units from the front of `units` for as long as their terms have all arrived.
    fn reduce(&mut self, units: &mut Range<usize>) {
        let (args, memory, rank) = (self.args, self.channel.memory, self.channel.rank());
        let stores = Stores::for_bytes(self.tiles.tokens * args.row_bytes as usize);
        // If this rank still has chunks to send, it goes back to that after half a ring, so that
        // both ends of a ring work at once. Otherwise it sums all that it can.
        let pushes = self.peers.iter().any(|rings| rings.sent < rings.to_send);
        let most = if pushes { (args.ring_depth.value as usize).div_ceil(2) } else { usize::MAX };
        let mut found = Vec::new();
        for unit in units.clone().take(most) {
            let (token, bytes) = (unit / self.chunks, self.bytes_of(unit));
            self.finder.find(token, &mut found);
            let is_missing =
                |rings: &PeerRings| rings.rows.is_none() && rings.consumed == rings.arrived;
            if found.iter().any(|term| is_missing(&self.peers[term.expert_rank])) {
                break;
            }
            self.terms.clear();
            self.terms.extend(biases(memory, args, token).map(|row| (1.0, &row[bytes.clone()])));
            let (returned, biases) = (Returned::from(args), self.terms.len());
            for term in &found {
                let chunk = term.position * self.chunks + unit % self.chunks;
                let slot = match args.returns_singly() {
                    true => self.single_slot(rank, unit, term.index),
                    false => self.slot(rank, term.expert_rank, chunk),
                };
                let rings = &mut self.peers[term.expert_rank];
                let row = match rings.rows {
                    Some(rows) => &rows.row(term.position)[bytes.clone()],
                    None => {
                        rings.consumed = chunk + 1;
                        memory.read(slot, returned.bytes(bytes.len()))
                    }
                };
                self.terms.push((term.weight, row));
            }
            let output = &mut self.matrix(args.output).row_mut(token)[bytes];
            returned.add_up(&self.terms, biases, output, stores);
            units.start += 1;
        }
        stores.finish();
    }

    /// Tells the expert ranks which slots are free, now that only `units` remain to be summed.
    fn free_slots(&mut self, units: &Range<usize>) {
        let end = units.end.min(units.start + self.args.ring_depth.value as usize);
        let (token, chunk) = (end / self.chunks, end % self.chunks);
        for (expert_rank, rings) in self.peers.iter_mut().enumerate() {
            let freed = if self.args.returns_singly() {
                let begun = self.tiles.position(token, expert_rank).map_or(0, |_| chunk);
                self.tiles.before(token, expert_rank) * self.chunks + begun
            } else {
                rings.consumed
            };
            if std::mem::replace(&mut rings.granted, freed) != freed {
                let signal = field!(self.channel.outbox(expert_rank), Mailbox.freed);
                signal.atomic().store(freed as u32, Release);
                self.channel.wake(expert_rank);
            }
        }
    }
}
