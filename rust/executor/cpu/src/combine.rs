//! The twins of `cuda/intranode/combine.cu` and `combine_weights.cu`.
//!
//! One thread both fills the rings of the owners and empties its own. It does whichever it can, and
//! waits only when it can do neither.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

use ferry_core::abi::{self, Descriptor};

use crate::call::{Call, Outcome};
use crate::channel::{Channel, round_of, staging};
use crate::memory::{Memory, Place, Rows, field};
use crate::routing::{Tiles, held_rows, in_slot_order, rows_of, slot_value, take_round};
use crate::rows::Stores;
use crate::sum::{canonical, sum};

/// The dealings with one peer. Counts are in pieces.
struct Link {
    /// The peer's rows for this rank, if they can be read in place.
    rows: Option<Rows>,
    expected: usize,
    arrived: usize,
    consumed: usize,
    owed: usize,
    sent: usize,
    freed: usize,
}

struct Combiner<'a> {
    args: &'a abi::CombineArgs,
    channel: &'a Channel<'a>,
    tiles: Tiles<'a>,
    links: Vec<Link>,
    chunks: usize,
    terms: Vec<(f32, &'a [u8])>,
}

pub fn rows(memory: Memory, args: &abi::CombineArgs) -> Outcome {
    let call = Call::new(memory, &args.peers, args.signature, args.plan.header)?;
    let descriptor = Descriptor { rows_offset: args.input_offset, ..Descriptor::default() };
    let channel = Channel::follow(call, &args.plan, descriptor)?;
    let chunks = args.chunks_per_row.value as usize;
    let mut combiner = Combiner {
        args,
        channel: &channel,
        tiles: Tiles::new(memory, args.plan.tiles, args.plan.tokens, channel.ranks()),
        links: (0..channel.ranks()).map(|peer| link(&channel, args, peer, chunks)).collect(),
        chunks,
        terms: Vec::new(),
    };
    let mut units = 0..args.plan.tokens as usize * chunks;
    loop {
        for peer in channel.turns() {
            (combiner.links[peer].arrived, combiner.links[peer].freed) = counts(&channel, peer);
            combiner.push(peer);
        }
        let unfinished = units.len();
        combiner.reduce(&mut units);
        let links = &combiner.links;
        let waits = |&peer: &usize| {
            links[peer].arrived < links[peer].expected || links[peer].sent < links[peer].owed
        };
        let awaited: Vec<usize> = channel.turns().filter(waits).collect();
        if awaited.is_empty() && units.is_empty() {
            channel.check_waiting(channel.turns().map(|peer| (peer, peer)))?;
            return channel.take_step(1);
        }
        if units.len() == unfinished {
            let has_news =
                |&peer: &usize| counts(&channel, peer) != (links[peer].arrived, links[peer].freed);
            channel.await_any(&awaited, || awaited.iter().any(has_news), |_| false)?;
        }
    }
}

fn link(channel: &Channel, args: &abi::CombineArgs, peer: usize, chunks: usize) -> Link {
    let (ours, theirs) = (&channel.ours[peer], &channel.theirs[peer]);
    let own_rows = peer == channel.rank() && args.partial_reducers == 0;
    let reads = own_rows || theirs.rows_offset != 0;
    let rows_in = ours.sent_rows as usize;
    let rows_out = if own_rows || ours.rows_offset != 0 { 0 } else { theirs.sent_rows as usize };
    let input = if own_rows { args.input } else { args.peers.windows[peer] + theirs.rows_offset };
    let input = Rows::new(channel.memory, input, args.row_bytes);
    let read = if reads { rows_in * input.row_bytes } else { 0 };
    channel.count_traffic(peer, rows_out * input.row_bytes, read);
    Link {
        rows: reads
            .then(|| Rows { address: input.address_of(theirs.held_begin as usize), ..input }),
        expected: if reads { 0 } else { rows_in * chunks },
        owed: rows_out * chunks,
        arrived: 0,
        consumed: 0,
        sent: 0,
        freed: 0,
    }
}

/// The weights and rows of a held token's share.
pub fn partial_sum_terms<'a>(
    memory: Memory,
    args: &abi::CombineArgs,
    held: usize,
) -> impl Iterator<Item = (f32, &'a [u8])> + use<'a> {
    let (input, weights) = (Rows::new(memory, args.input, args.row_bytes), args.weights);
    let weight = move |row| if weights == 0 { 1.0 } else { memory.entry(weights, row) };
    rows_of(memory, &args.plan, held).map(move |row| (weight(row), input.row(row)))
}

/// The pieces that `peer` has filled and freed.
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

    fn slot(&self, owner: usize, expert_rank: usize, chunk: usize) -> abi::Address {
        let depth = self.args.ring_depth.value as usize;
        let index = expert_rank * depth + chunk % depth;
        staging(&self.args.peers, owner) + index as u64 * u64::from(self.args.chunk_bytes)
    }

    /// Fills the free slots of the ring of `owner`.
    fn push(&mut self, owner: usize) {
        let (args, channel, link) = (self.args, self.channel, &self.links[owner]);
        let (memory, input) = (channel.memory, self.matrix(args.input));
        let chunks = link.sent..link.owed.min(link.freed + args.ring_depth.value as usize);
        if chunks.is_empty() {
            return;
        }
        for chunk in chunks.clone() {
            let held = channel.ours[owner].held_begin as usize + chunk / self.chunks;
            let bytes = self.bytes_of(chunk);
            let slot = memory.write(self.slot(owner, channel.rank(), chunk), bytes.len());
            if args.partial_reducers == 0 {
                Stores::Cached.copy(slot, &input.row(held)[bytes]);
                continue;
            }
            self.terms.clear();
            let terms = partial_sum_terms(memory, args, held);
            self.terms.extend(terms.map(|(weight, row)| (weight, &row[bytes.clone()])));
            sum(args.element_type, &self.terms, slot, Stores::Cached);
        }
        self.links[owner].sent = chunks.end;
        field!(channel.outbox(owner), Mailbox.filled).atomic().store(chunks.end as u32, Release);
        channel.wake(owner);
    }

    /// Sums the pieces of tokens whose shares have all arrived.
    fn reduce(&mut self, units: &mut Range<usize>) {
        let (args, channel) = (self.args, self.channel);
        let stores = Stores::for_bytes(self.tiles.tokens * args.row_bytes as usize);
        let before: Vec<usize> = self.links.iter().map(|link| link.consumed).collect();
        // Without rings nobody needs this rank's attention. With them, it goes back to pushing
        // after half a ring, so that both ends of a ring work at once.
        let pushes = self.links.iter().any(|link| link.sent < link.owed);
        let most = if pushes { (args.ring_depth.value as usize).div_ceil(2) } else { usize::MAX };
        let ranks: Vec<usize> = (0..channel.ranks()).collect();
        for unit in units.clone().take(most) {
            let (token, bytes) = (unit / self.chunks, self.bytes_of(unit));
            let by_slot = (args.sent_ids != 0)
                .then(|| in_slot_order(channel.memory, args, token, |rank| rank));
            let expert_ranks = || {
                (by_slot.as_ref().unwrap_or(&ranks).iter().copied()).filter_map(|expert_rank| {
                    Some((expert_rank, self.tiles.position(token, expert_rank)?))
                })
            };
            let is_missing = |link: &Link| link.rows.is_none() && link.consumed == link.arrived;
            if expert_ranks().any(|(expert_rank, _)| is_missing(&self.links[expert_rank])) {
                break;
            }
            let mut terms = std::mem::take(&mut self.terms);
            terms.clear();
            for bias in args.bias.into_iter().filter(|&bias| bias != 0) {
                terms.push((1.0, &self.matrix(bias).row(token)[bytes.clone()]));
            }
            for (expert_rank, position) in expert_ranks() {
                let slot = self.slot(channel.rank(), expert_rank, self.links[expert_rank].consumed);
                let link = &mut self.links[expert_rank];
                link.consumed += usize::from(link.rows.is_none());
                terms.push((
                    1.0,
                    match link.rows {
                        Some(rows) => &rows.row(position)[bytes.clone()],
                        None => channel.memory.read(slot, bytes.len()),
                    },
                ));
            }
            sum(
                args.element_type,
                &terms,
                &mut self.matrix(args.output).row_mut(token)[bytes],
                stores,
            );
            self.terms = terms;
            units.start += 1;
        }
        stores.finish();
        for (expert_rank, link) in self.links.iter().enumerate() {
            if link.consumed != before[expert_rank] {
                let freed = field!(channel.outbox(expert_rank), Mailbox.freed);
                freed.atomic().store(link.consumed as u32, Release);
                channel.wake(expert_rank);
            }
        }
    }
}

pub fn weights(memory: Memory, args: &abi::CombineWeightsArgs) -> Outcome {
    let plan = &args.plan;
    let (topk, length) = (plan.topk as usize, args.round_tokens as usize);
    let call = Call::new(memory, &args.peers, args.signature, plan.header)?;
    let channel = Channel::follow(call, plan, Descriptor::default())?;
    let tiles = Tiles::new(memory, plan.tiles, plan.tokens, channel.ranks());
    let inbox = |owner, expert_rank: usize, offset: usize| {
        staging(&args.peers, owner) + (4 * (expert_rank * length + offset) * topk) as u64
    };
    let value = |index| slot_value(memory, plan, args.input, index);

    let mut held: Vec<_> = held_rows(memory, plan, channel.ranks()).collect();
    for round in 0..channel.rounds(length).max(1) {
        if round > 0 {
            channel.take_step(2 * round)?;
        }
        for owner in channel.turns() {
            for (row, offset) in take_round(memory, plan, &mut held[owner], round, length) {
                let values = memory.write(inbox(owner, channel.rank(), offset), topk);
                values.iter_mut().zip(row * topk..).for_each(|(to, index)| *to = value(index));
            }
        }
        channel.take_step(2 * round + 1)?;
        for (offset, token) in round_of(plan.tokens, round, length).enumerate() {
            let sums: &mut [f32] = memory.write(args.output + (4 * token * topk) as u64, topk);
            sums.fill(0.0);
            for expert_rank in (0..channel.ranks())
                .filter(|&expert_rank| tiles.position(token, expert_rank).is_some())
            {
                let values: &[f32] = memory.read(inbox(channel.rank(), expert_rank, offset), topk);
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum = canonical(*sum + value));
            }
        }
    }
    Ok(())
}
