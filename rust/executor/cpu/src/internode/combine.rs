//! The twin of `cuda/internode/combine.cu` and `combine_rounds.cuh`, with the stages publish, reduce
//! and finish.
//!
//! The sums have the same terms in the same order, and so the same bits. Where the kernel searches
//! the plan for a round's rows, the twin keeps a cursor for each source rank. It also puts each
//! source's message as soon as that is summed, and not all at the end of the stage.

use std::ops::Range;

use ferry_core::abi::{self, Address, PartialSumList};

use super::cells::{served_slots, serving_ranks};
use super::network::Network;
use super::rounds::{Bitmap, FILLED, FREED, Rounds, WIRE_SLOTS, set_bits};
use crate::call::Outcome;
use crate::memory::{Memory, Place};
use crate::returned::Returned;
use crate::routing::{Ids, held_rows, in_slot_order, rows_of, slot_value, take_round};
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
    let mut combiner = Combiner { rounds, all, args, held, terms: Vec::new() };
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
    all: &'a abi::InternodeCombineArgs,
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

    fn is_by_slot(&self) -> bool {
        self.args.sum_order == abi::SUM_BY_SLOT
    }

    /// Whether a token has a cell for each top-k slot, rather than being one cell.
    fn has_single_rows(&self) -> bool {
        self.all.token_cells != 0
    }

    fn token_cells(&self) -> usize {
        self.all.token_cells.max(1) as usize
    }

    /// The tokens whose cells make up a round.
    fn round_tokens(&self) -> usize {
        self.rounds.round_tokens() / self.token_cells()
    }

    fn row(&self, rows: Address, index: usize) -> Address {
        rows + index as u64 * u64::from(self.all.row_stride)
    }

    fn buffer_offset(&self, buffer: usize) -> u64 {
        u64::from(self.args.peers.staging_offset) + buffer as u64 * self.rounds.sizes.buffer_bytes
    }

    /// Where local rank `expert_rank` has its `PartialSumList`s for `source`, one for each word.
    fn lists(&self, expert_rank: usize, round: usize, source: usize) -> Address {
        let buffer = self.args.peers.windows[expert_rank] + self.buffer_offset(round % BUFFERS);
        buffer + (source * self.rounds.words() * size_of::<PartialSumList>()) as u64
    }

    /// Where this rank keeps its own node's rows for its own cells.
    fn own_message(&self, round: usize) -> Address {
        let first = self.args.peers.windows[self.rounds.local_rank()] + self.buffer_offset(BUFFERS);
        self.rounds.record(first, round % WIRE_SLOTS * self.rounds.round_tokens())
    }

    /// Where a staged partial sum names the last top-k slot that it serves.
    fn topk_slot_of(&self, partial: Address) -> Place<u32> {
        self.rounds.memory.place(self.rounds.record(partial, 1) - 16)
    }

    /// Entry `index` of an optional table of weights.
    fn weight(&self, weights: Address, index: usize) -> f32 {
        if weights == 0 { 1.0 } else { self.rounds.memory.entry(weights, index) }
    }

    fn add(&mut self, weight: f32, row: Address) {
        self.terms.push((weight, self.rounds.memory.read(row, self.args.row_bytes as usize)));
    }

    fn copy(&self, to: Address, row: Address) {
        self.rounds.copy(to, row, self.args.row_bytes.into());
    }

    /// Record `index` of a message.
    fn returned(&self, message: Address, index: usize) -> Address {
        message + index as u64 * u64::from(self.all.returned_bytes)
    }

    fn returned_bytes(&self) -> usize {
        Returned::from(self.args).bytes(self.args.row_bytes as usize)
    }

    fn add_returned(&mut self, weight: f32, message: Address, index: usize) {
        let row = self.rounds.memory.read(self.returned(message, index), self.returned_bytes());
        self.terms.push((weight, row));
    }

    fn count_rows(&self, peer: usize, written: usize, read: usize) {
        if !self.is_of_weights() {
            let read = read * self.args.row_bytes as usize;
            self.rounds.count_traffic(peer, written * self.returned_bytes(), read);
        }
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
            let (length, cells) = (self.round_tokens(), self.token_cells());
            let tokens = take_round(memory, &args.plan, &mut self.held[source], round, length);
            let has_single_rows = self.has_single_rows();
            let served = tokens.flat_map(|(held, token)| {
                let slots = if has_single_rows { served_slots(memory, args, held) } else { 1 };
                set_bits(slots).map(move |slot| (held, token * cells + slot))
            });
            for (index, (held, cell)) in served.enumerate() {
                let (offset, stride) = match args.input_offset {
                    0 => (
                        rounds.record(staged, source * rounds.round_tokens() + index),
                        rounds.sizes.record_bytes,
                    ),
                    lent => (self.row(lent, held), self.all.row_stride),
                };
                let list = &mut lists[cell / 32];
                if list.bits == 0 {
                    *list = PartialSumList { offset, stride, bits: 0 };
                }
                list.bits |= 1 << (cell % 32);
                if args.input_offset == 0 {
                    self.stage(
                        args.peers.windows[rounds.local_rank()] + offset,
                        held,
                        cell % cells,
                    );
                }
            }
        }
        rounds.announce(FILLED, round + 1);
        Ok(())
    }

    /// Stores this rank's partial sum for one cell of a held token.
    fn stage(&mut self, to: Address, held: usize, cell: usize) {
        let (args, memory, topk) = (self.args, self.rounds.memory, self.args.plan.topk as usize);
        let ids = Ids { memory, address: args.held_ids, id_bytes: args.id_bytes };
        if self.is_of_weights() {
            let values = memory.write(to, topk).iter_mut().zip(held * topk..);
            return values
                .for_each(|(to, slot)| *to = slot_value(&args.plan, args.input, ids, slot));
        }
        if args.returns_singly() {
            return match usize::try_from(
                memory.entry::<i32>(args.plan.slot_row, held * topk + cell),
            ) {
                Ok(row) => self.copy(to, self.row(args.input, row)),
                Err(_) => memory.write(to, args.row_bytes as usize).fill(0_u8),
            };
        }
        if self.has_single_rows() && args.plan.slot_row == 0 && args.weights == 0 {
            return self.copy(to, self.row(args.input, held));
        }
        if self.is_by_slot() {
            let last = (0..topk).rfind(|slot| ids.get(held * topk + slot) >= 0);
            self.topk_slot_of(to).set(last.unwrap_or(0) as u32);
        }
        for row in rows_of(memory, &args.plan, held) {
            self.add(self.weight(args.weights, row), self.row(args.input, row));
        }
        sum(
            args.element_type,
            &self.terms,
            memory.write(to, args.row_bytes as usize),
            Stores::Cached,
        );
        self.terms.clear();
    }

    /// Merges the node's partial sums for each of this rank's sources, and then for itself.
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
            rounds.put_wire_slot(connection, round, self.returned(0, records))?;
        }
        self.reduce_for(rounds.rank(), round, self.own_message(round))?;
        rounds.announce(FREED, round + 1);
        Ok(())
    }

    /// Writes the node's rows for the cells of `source` to `message`, and returns their number.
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
        for (index, cell) in bitmap.offsets().enumerate() {
            for &(expert_rank, theirs) in &lists {
                let (PartialSumList { offset, stride, bits }, bit) =
                    (theirs[cell / 32], 1 << (cell % 32));
                if bits & bit != 0 {
                    let earlier = u64::from((bits & (bit - 1)).count_ones());
                    self.add(
                        1.0,
                        self.args.peers.windows[expert_rank] + offset + earlier * u64::from(stride),
                    );
                    self.count_rows(rounds.rank_of(expert_rank), 0, 1);
                }
            }
            let to = rounds.memory.write(self.returned(message, index), self.returned_bytes());
            if self.has_single_rows() {
                let (_, row) = self.terms.pop().expect("one rank serves the cell");
                Returned::from(self.args).copy(to, row, Stores::Cached);
                continue;
            }
            if self.is_by_slot() {
                let mut terms = std::mem::take(&mut self.terms);
                terms.sort_by_key(|(_, partial)| {
                    self.topk_slot_of(partial.as_ptr() as Address).get()
                });
                self.terms = terms;
            }
            Returned::from(self.args).sum(to, &self.terms);
            self.terms.clear();
        }
        rounds.check_waiting(
            rounds.present_local_ranks().map(|local_rank| (local_rank, rounds.rank_of(local_rank))),
        )?;
        Ok(bitmap.len())
    }

    /// Where the message of `node` for this rank is.
    fn message_of(&self, node: usize, round: usize) -> Address {
        Network::connection_to(&self.rounds.nodes[node])
            .map_or(self.own_message(round), |connection| self.rounds.wire_slot(connection, round))
    }

    /// Sums each token's biases and the rows of its cells into the output.
    fn finish(&mut self, round: usize) -> Outcome {
        let (rounds, args, memory) = (self.rounds, self.args, self.rounds.memory);
        rounds.await_wire_slots(rounds.forwarders(), round)?;
        let stores = Stores::for_bytes(args.plan.tokens as usize * args.row_bytes as usize);
        let bitmaps = (!self.has_single_rows()).then(|| rounds.sent_to_nodes(round));
        let nodes: Vec<usize> = (0..rounds.nodes.len()).collect();
        let node_of = |rank: usize| rounds.rank_infos[rank].node as usize;
        // By node: the single rows that have been taken from its message.
        let mut taken = vec![0; nodes.len()];
        let first = round * self.round_tokens();
        for token in first..(first + self.round_tokens()).min(args.plan.tokens as usize) {
            for bias in args.bias.into_iter().filter(|&bias| bias != 0) {
                self.add(1.0, self.row(bias, token));
            }
            let biases = self.terms.len();
            if let Some(bitmaps) = &bitmaps {
                let by_slot =
                    self.is_by_slot().then(|| in_slot_order(memory, args, token, node_of));
                for &node in by_slot.as_ref().unwrap_or(&nodes) {
                    let Some(index) = bitmaps[node].position(token - first) else { continue };
                    self.add_returned(1.0, self.message_of(node, round), index);
                }
            } else {
                for (slot, rank) in serving_ranks(memory, args, token) {
                    let (node, index) = (node_of(rank), token * args.plan.topk as usize + slot);
                    let weight = self.weight(args.slot_weights, index);
                    self.add_returned(weight, self.message_of(node, round), taken[node]);
                    taken[node] += 1;
                }
            }
            let output = memory.write(self.row(args.output, token), args.row_bytes as usize);
            Returned::from(args).add_up(&self.terms, biases, output, stores);
            self.terms.clear();
        }
        stores.finish();
        rounds.free_wire_slots(rounds.forwarders(), round)
    }
}
