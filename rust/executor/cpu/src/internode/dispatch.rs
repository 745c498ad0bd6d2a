//! The twins of `cuda/internode/dispatch_rounds.cuh`, `plan.cu` and `dispatch.cu`.
//!
//! The kernels load a token once and store it to all of its messages. Here the messages are written
//! one after another, and each is put as soon as it is complete. And where the kernels search the
//! plan for a round's rows, the twins keep a cursor for each source rank.

use std::ops::Range;

use ferry_core::abi::{self, Address, Tile, WindowHeader};

use super::network::Network;
use super::rounds::{Bitmap, FILLED, FREED, Rounds};
use crate::call::Outcome;
use crate::dispatch::zero_padding;
use crate::memory::{Memory, field};
use crate::plan::Planner;
use crate::routing::{held_rows, rows_of, take_round};
use crate::rows::{Input, RowShape, Stores};

const BUFFERS: usize = abi::INTERNODE_DISPATCH_BUFFERS as usize;

/// The message with one round of one rank's tokens for one node.
#[derive(Clone, Copy)]
struct Message<'a> {
    rounds: &'a Rounds<'a>,
    address: Address,
}

impl<'a> Message<'a> {
    /// Where a bitmap lies in the head. Bitmap 0 has the tokens with a record. In a plan's message,
    /// bitmap `1 + i` has those that go to local rank `i`.
    fn tiles(self, table: usize) -> Address {
        self.address + (table * self.rounds.words() * size_of::<Tile>()) as u64
    }

    fn bitmap(self, table: usize) -> Bitmap<&'a [Tile]> {
        Bitmap(self.rounds.memory.read(self.tiles(table), self.rounds.words()))
    }

    fn record(self, index: usize) -> Address {
        self.rounds.record(self.address + self.rounds.sizes.head_bytes, index)
    }

    /// The record of the token at `offset` in the round.
    fn record_of(self, offset: usize) -> Address {
        self.record(self.bitmap(0).position(offset).expect("a held token has come to its node"))
    }

    fn bytes(self) -> u64 {
        self.record(self.bitmap(0).len().min(self.rounds.round_tokens())) - self.address
    }
}

/// What a record holds: a token's routing in a plan, and its row in a dispatch.
trait Records {
    /// Writes whatever else the head of the message for `node` has.
    fn describe(&self, _message: Message, _node: &abi::NodeInfo, _round: usize) {}
    /// Writes the record of one of this rank's tokens.
    fn write(&self, token: usize, record: Address);
    /// Accounts for a message that is put.
    fn count(&self, _peer: usize, _records: usize) {}
    /// Reads this rank's tokens from a staged message.
    fn gather(&mut self, message: Message, source: usize, round: usize);
}

/// The round's message in a source slot of the staging of `local_rank`.
fn staged<'a>(
    rounds: &'a Rounds,
    local_rank: usize,
    source_slot: usize,
    round: usize,
) -> Message<'a> {
    let index = (round % BUFFERS * rounds.internode.source_slots as usize + source_slot) as u64;
    let staging = rounds.peers.windows[local_rank] + u64::from(rounds.peers.staging_offset);
    Message { rounds, address: staging + index * rounds.sizes.buffer_bytes }
}

/// Runs the three stages: send, forward and gather.
fn run(rounds: &Rounds, records: &mut impl Records) -> Outcome {
    rounds.run(abi::FORWARD_LAG, |stage, round| match stage {
        0 => send(rounds, records, round),
        1 => forward(rounds, round),
        _ => {
            rounds.await_local_ranks(FILLED, round + 1)?;
            for source in rounds.present_ranks() {
                let abi::RankInfo { forwarder, source_slot, .. } = rounds.rank_infos[source];
                records.gather(
                    staged(rounds, forwarder as usize, source_slot as usize, round),
                    source,
                    round,
                );
            }
            rounds.announce(FREED, round + 1);
            Ok(())
        }
    })
}

fn send(rounds: &Rounds, records: &impl Records, round: usize) -> Outcome {
    rounds.await_local_ranks(FREED, (round + 1).saturating_sub(BUFFERS))?;
    rounds.await_free_wire_slots(rounds.forwarders(), round)?;
    let bitmaps = rounds.sent_to_nodes(round);
    // This rank's own node comes last, so that it is written while the other messages travel.
    let nodes = rounds.nodes.iter().zip(&bitmaps).cycle().skip(rounds.internode.node as usize + 1);
    for (node, bitmap) in nodes.take(bitmaps.len()) {
        let connection = Network::connection_to(node);
        let message = match connection {
            Some(connection) => Message { rounds, address: rounds.wire_slot(connection, round) },
            None => staged(rounds, rounds.local_rank(), 0, round),
        };
        rounds.memory.write(message.tiles(0), rounds.words()).copy_from_slice(&bitmap.0);
        records.describe(message, node, round);
        for (index, offset) in bitmap.offsets().enumerate() {
            records.write(round * rounds.round_tokens() + offset, message.record(index));
        }
        if let Some(connection) = connection {
            records.count(rounds.peer_at(connection), bitmap.len());
            rounds.put_wire_slot(connection, round, message.bytes())?;
        }
    }
    Ok(())
}

fn forward(rounds: &Rounds, round: usize) -> Outcome {
    rounds.await_wire_slots(rounds.sources(), round)?;
    for (source_slot, connection) in (1..).zip(rounds.sources()) {
        let from = Message { rounds, address: rounds.wire_slot(connection, round) };
        rounds.copy(
            staged(rounds, rounds.local_rank(), source_slot, round).address,
            from.address,
            from.bytes(),
        );
    }
    rounds.announce(FILLED, round + 1);
    rounds.free_wire_slots(rounds.sources(), round)
}

/// The twin of `plan.cu`.
pub fn plan(memory: Memory, all: &abi::InternodePlanArgs) -> Outcome {
    let args = &all.base;
    let header = memory.place::<WindowHeader>(args.peers.windows[args.peers.local_rank as usize]);
    let most_tokens = field!(header, WindowHeader.internode.schedule.most_tokens).get();
    let tokens = all.rounds.tokens.min(most_tokens.next_power_of_two().max(32));
    let sizes = abi::Rounds { tokens, words: tokens.div_ceil(32), ..all.rounds };
    let rounds = Rounds::begin(
        memory,
        (&args.peers, args.signature),
        (&all.internode, &sizes),
        (args.tiles, args.plan.tokens),
    )?;
    let planner = Planner::new(memory, args);
    planner.prepare();
    let held = held_rows(memory, &args.plan, rounds.ranks()).collect();
    run(&rounds, &mut Routing { rounds: &rounds, args, planner, held })
}

/// The records of a plan: each token's weights and expert ids.
struct Routing<'a> {
    rounds: &'a Rounds<'a>,
    args: &'a abi::PlanArgs,
    planner: Planner<'a>,
    /// By source rank: the plan's rows that are still to be filled.
    held: Vec<Range<usize>>,
}

impl Records for Routing<'_> {
    fn describe(&self, message: Message, node: &abi::NodeInfo, round: usize) {
        let rounds = self.rounds;
        for (table, rank) in (1..).zip(rounds.ranks_of(node)) {
            let tiles = rounds.memory.write(message.tiles(table), rounds.words()).iter_mut();
            tiles.enumerate().for_each(|(word, tile)| *tile = rounds.sent_to(round, word, rank));
        }
    }

    fn write(&self, token: usize, record: Address) {
        let topk = u64::from(self.args.plan.topk);
        for (from, to, size) in
            [(self.args.weights, record, 4), (self.args.ids, record + 4 * topk, 2)]
        {
            if from != 0 {
                self.rounds.copy(to, from + token as u64 * topk * size, topk * size);
            }
        }
    }

    fn gather(&mut self, message: Message, source: usize, round: usize) {
        let (rounds, topk) = (self.rounds, self.args.plan.topk as usize);
        for (offset, row) in
            message.bitmap(1 + rounds.local_rank()).offsets().zip(&mut self.held[source])
        {
            let (record, token) =
                (message.record_of(offset), round * rounds.round_tokens() + offset);
            let ids = rounds.memory.read(record + 4 * topk as u64, topk);
            self.planner.hold(row, token as i32, ids, rounds.memory.read(record, topk));
        }
    }
}

/// The twin of `dispatch.cu`.
pub fn dispatch(memory: Memory, all: &abi::InternodeDispatchArgs) -> Outcome {
    let (args, plan) = (&all.base, &all.base.plan);
    let rounds = Rounds::begin(
        memory,
        (&args.peers, args.signature),
        (&all.internode, &all.rounds),
        (plan.tiles, plan.tokens),
    )?;
    let shape = RowShape::of(memory, args);
    zero_padding(shape, args);
    let held: Vec<_> = held_rows(memory, plan, rounds.ranks()).collect();
    let stores = Stores::for_bytes(held[held.len() - 1].end * args.row_bytes as usize);
    run(
        &rounds,
        &mut Tokens { rounds: &rounds, args, shape, input: Input::of(memory, args), stores, held },
    )
}

/// The records of a dispatch: a staged token for each record.
struct Tokens<'a> {
    rounds: &'a Rounds<'a>,
    args: &'a abi::DispatchArgs,
    shape: RowShape,
    input: Input,
    stores: Stores,
    /// By source rank: the rows that are still to come.
    held: Vec<Range<usize>>,
}

impl Records for Tokens<'_> {
    fn write(&self, token: usize, record: Address) {
        let from = self.input.token(token);
        self.shape.copy(self.shape.staged(record), from, Stores::Cached);
    }

    fn count(&self, peer: usize, records: usize) {
        self.rounds.count_traffic(peer, records * self.shape.token_bytes(), 0);
        field!(self.rounds.own(), WindowHeader.traffic.wire_rows).add(records);
    }

    fn gather(&mut self, message: Message, source: usize, round: usize) {
        let (rounds, args, shape) = (self.rounds, self.args, self.shape);
        let before = self.held[source].len();
        for (held, offset) in take_round(
            shape.memory,
            &args.plan,
            &mut self.held[source],
            round,
            rounds.round_tokens(),
        ) {
            for row in rows_of(shape.memory, &args.plan, held) {
                let to = shape.in_matrix(args.output, args.output_scales, row);
                shape.copy(to, shape.staged(message.record_of(offset)), self.stores);
            }
        }
        self.stores.finish();
        let forwarder = rounds.rank_of(rounds.rank_infos[source].forwarder as usize);
        rounds.count_traffic(
            forwarder,
            0,
            (before - self.held[source].len()) * self.shape.token_bytes(),
        );
    }
}
