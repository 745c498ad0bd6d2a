//! The twin of `cuda/internode/combine.cu`, with its stages publish, reduce and finish.
//!
//! The sums have the same terms in the same order, and so the same bits. Where the kernel searches
//! the plan for a round's rows, the twin keeps a cursor for each source rank. It also puts each
//! source's message as soon as that is summed, and not all at the end of the stage.

use std::ops::Range;

use ferry_core::abi::{self, Address, PartialSumList};

use super::network::Network;
use super::rounds::{Bitmap, FILLED, FREED, Rounds, WIRE_SLOTS};
use crate::call::Outcome;
use crate::combine::partial_sum_terms;
use crate::memory::{Memory, Place, Rows};
use crate::routing::{Ids, held_rows, in_slot_order, slot_value, take_round};
use crate::rows::Stores;
use crate::sum::sum;

const BUFFERS: usize = abi::INTERNODE_COMBINE_BUFFERS as usize;

pub fn combine(memory: Memory, all: &abi::InternodeCombineArgs) -> Outcome {
    let (args, plan) = (&all.base, &all.base.plan);
    let rounds = &Rounds::begin(
        memory,
        (&args.peers, args.signature),
        (&all.internode, &all.rounds),
        (plan.tiles, plan.tokens),
    )?;
    let held = held_rows(memory, plan, rounds.ranks()).collect();
    let mut combiner = Combiner { rounds, args, held, terms: Vec::new() };
    rounds.run(abi::REDUCE_LAG, |stage, round| match stage {
        0 => combiner.publish(round),
        1 => combiner.reduce(round),
        _ => combiner.finish(round),
    })?;
    // The caller may overwrite a lent input as soon as this returns, so wait until the node has
    // read it.
    rounds.await_local_ranks(FREED, if args.input_offset == 0 { 0 } else { rounds.count })
}

struct Combiner<'a> {
    rounds: &'a Rounds<'a>,
    args: &'a abi::CombineArgs,
    /// By source rank: the rows that are still to be returned.
    held: Vec<Range<usize>>,
    /// The weights and rows of the sum that is being collected.
    terms: Vec<(f32, &'a [u8])>,
}

impl<'a> Combiner<'a> {
    fn is_of_weights(&self) -> bool {
        self.args.signature.values[abi::FIELD_OPERATION as usize] == abi::OP_COMBINE_WEIGHTS
    }

    fn buffer_offset(&self, buffer: usize) -> u64 {
        u64::from(self.args.peers.staging_offset) + buffer as u64 * self.rounds.sizes.buffer_bytes
    }

    /// Where local rank `expert_rank` has its `PartialSumList`s for `source`, one for each word.
    fn lists(&self, expert_rank: usize, round: usize, source: usize) -> Address {
        let buffer = self.args.peers.windows[expert_rank] + self.buffer_offset(round % BUFFERS);
        buffer + (source * self.rounds.words() * size_of::<PartialSumList>()) as u64
    }

    /// Where this rank keeps its own node's sums for its own tokens.
    fn own_message(&self, round: usize) -> Address {
        let first = self.args.peers.windows[self.rounds.local_rank()] + self.buffer_offset(BUFFERS);
        self.rounds.record(first, round % WIRE_SLOTS * self.rounds.round_tokens())
    }

    /// Where a staged partial sum names the last top-k slot that it serves.
    fn topk_slot_of(&self, partial: Address) -> Place<u32> {
        self.rounds.memory.place(self.rounds.record(partial, 1) - 16)
    }

    fn add(&mut self, row: Address) {
        self.terms.push((1.0, self.rounds.memory.read(row, self.args.row_bytes as usize)));
    }

    fn store(&mut self, to: Address, stores: Stores) {
        let to = self.rounds.memory.write(to, self.args.row_bytes as usize);
        sum(self.args.element_type, &self.terms, to, stores);
        self.terms.clear();
    }

    fn count_rows(&self, peer: usize, written: usize, read: usize) {
        let bytes = if self.is_of_weights() { 0 } else { self.args.row_bytes as usize };
        self.rounds.count_traffic(peer, written * bytes, read * bytes);
    }

    /// Lists this rank's partial sums for each source rank, and stages them unless they are lent.
    fn publish(&mut self, round: usize) -> Outcome {
        let (rounds, args, memory) = (self.rounds, self.args, self.rounds.memory);
        rounds.await_local_ranks(FREED, (round + 1).saturating_sub(BUFFERS))?;
        let staged = self.buffer_offset(round % BUFFERS) + rounds.sizes.head_bytes;
        for source in rounds.present_ranks() {
            let lists: &mut [PartialSumList] =
                memory.write(self.lists(rounds.local_rank(), round, source), rounds.words());
            lists.fill(PartialSumList::default());
            let rows = take_round(
                memory,
                &args.plan,
                &mut self.held[source],
                round,
                rounds.round_tokens(),
            );
            for (index, (held, token)) in rows.enumerate() {
                let (offset, stride) = match args.input_offset {
                    0 => (
                        rounds.record(staged, source * rounds.round_tokens() + index),
                        rounds.sizes.record_bytes,
                    ),
                    lent => (lent + held as u64 * u64::from(args.row_bytes), args.row_bytes),
                };
                let list = &mut lists[token / 32];
                if list.bits == 0 {
                    *list = PartialSumList { offset, stride, bits: 0 };
                }
                list.bits |= 1 << (token % 32);
                if args.input_offset == 0 {
                    self.make_partial_sum(args.peers.windows[rounds.local_rank()] + offset, held);
                }
            }
        }
        rounds.announce(FILLED, round + 1);
        Ok(())
    }

    fn make_partial_sum(&mut self, to: Address, held: usize) {
        let (args, memory, topk) = (self.args, self.rounds.memory, self.args.plan.topk as usize);
        let ids = Ids { memory, address: args.held_ids, id_bytes: args.id_bytes };
        if self.is_of_weights() {
            let values = memory.write(to, topk).iter_mut().zip(held * topk..);
            return values
                .for_each(|(to, slot)| *to = slot_value(&args.plan, args.input, ids, slot));
        }
        if args.sent_ids != 0 {
            let last = (0..topk).rfind(|slot| ids.get(held * topk + slot) >= 0);
            self.topk_slot_of(to).set(last.unwrap_or(0) as u32);
        }
        self.terms.extend(partial_sum_terms(memory, args, held));
        self.store(to, Stores::Cached);
    }

    /// Sums the node's partial sums for each of this rank's sources, and then for itself.
    fn reduce(&mut self, round: usize) -> Outcome {
        let rounds = self.rounds;
        rounds.await_local_ranks(FILLED, round + 1)?;
        rounds.await_free_wire_slots(rounds.sources(), round)?;
        for connection in rounds.sources() {
            let records = self.reduce_for(
                rounds.peer_at(connection),
                round,
                rounds.wire_slot(connection, round),
            )?;
            self.count_rows(rounds.peer_at(connection), records, 0);
            rounds.put_wire_slot(connection, round, rounds.record(0, records))?;
        }
        self.reduce_for(rounds.rank(), round, self.own_message(round))?;
        rounds.announce(FREED, round + 1);
        Ok(())
    }

    /// Writes the node's sums for the tokens of `source` to `message`, and returns their number.
    fn reduce_for(&mut self, source: usize, round: usize, message: Address) -> Outcome<usize> {
        let rounds = self.rounds;
        let lists: Vec<(usize, &[PartialSumList])> = (rounds.present_local_ranks())
            .map(|expert_rank| {
                (
                    expert_rank,
                    rounds.memory.read(self.lists(expert_rank, round, source), rounds.words()),
                )
            })
            .collect();
        let any = |word: usize| lists.iter().fold(0, |bits, (_, theirs)| bits | theirs[word].bits);
        let bitmap = Bitmap::new((0..rounds.words()).map(any));
        for (index, token) in bitmap.offsets().enumerate() {
            for &(expert_rank, theirs) in &lists {
                let (PartialSumList { offset, stride, bits }, bit) =
                    (theirs[token / 32], 1 << (token % 32));
                if bits & bit != 0 {
                    let earlier = u64::from((bits & (bit - 1)).count_ones());
                    self.add(
                        self.args.peers.windows[expert_rank] + offset + earlier * u64::from(stride),
                    );
                    self.count_rows(rounds.rank_of(expert_rank), 0, 1);
                }
            }
            if self.args.sent_ids != 0 {
                let mut terms = std::mem::take(&mut self.terms);
                terms.sort_by_key(|(_, partial)| {
                    self.topk_slot_of(partial.as_ptr() as Address).get()
                });
                self.terms = terms;
            }
            self.store(rounds.record(message, index), Stores::Cached);
        }
        rounds.check_waiting(
            rounds.present_local_ranks().map(|local_rank| (local_rank, rounds.rank_of(local_rank))),
        )?;
        Ok(bitmap.len())
    }

    /// Sums each token's biases and its row from each node into the output.
    fn finish(&mut self, round: usize) -> Outcome {
        let (rounds, args) = (self.rounds, self.args);
        rounds.await_wire_slots(rounds.forwarders(), round)?;
        let bitmaps = rounds.sent_to_nodes(round);
        let rows = |address| Rows::new(rounds.memory, address, args.row_bytes);
        let stores = Stores::for_bytes(args.plan.tokens as usize * args.row_bytes as usize);
        let nodes: Vec<usize> = (0..bitmaps.len()).collect();
        for offset in rounds.own_offsets(round) {
            let token = round * rounds.round_tokens() + offset;
            for bias in args.bias.into_iter().filter(|&bias| bias != 0) {
                self.add(rows(bias).address_of(token));
            }
            let node_of = |rank: usize| rounds.rank_infos[rank].node as usize;
            let by_slot =
                (args.sent_ids != 0).then(|| in_slot_order(rounds.memory, args, token, node_of));
            for &node in by_slot.as_ref().unwrap_or(&nodes) {
                let (node, bitmap) = (&rounds.nodes[node], &bitmaps[node]);
                let Some(index) = bitmap.position(offset) else { continue };
                let message = Network::connection_to(node)
                    .map(|connection| rounds.wire_slot(connection, round));
                self.add(rounds.record(message.unwrap_or(self.own_message(round)), index));
            }
            self.store(rows(args.output).address_of(token), stores);
        }
        stores.finish();
        rounds.free_wire_slots(rounds.forwarders(), round)
    }
}
