//! The twin of `cuda/intranode/routes.cuh`: the source rank's half of planning on one node.
//!
//! The messages have the kernel's places and sizes, but simpler contents. One thread reads a source
//! rank's tokens in order and numbers them as it goes, so a token's route is only its index, its
//! weights and its ids.

use std::ops::Range;

use ferry_core::EvenSplit;
use ferry_core::abi::{self, Address};

use crate::channel::Channel;
use crate::eager::eager_buffer;
use crate::memory::{Memory, Place};
use crate::routing::{Ids, Tiles, number_tiles};

const NO_EXPERT: u16 = abi::NO_EXPERT as u16;

/// What one source rank tells one expert rank, in the eager buffer of the latter.
#[derive(Clone, Copy)]
pub struct Message {
    memory: Memory,
    start: Address,
    routes: Address,
    topk: usize,
}

impl Message {
    pub fn new(channel: &Channel, args: &abi::PlanArgs, source: usize, expert_rank: usize) -> Self {
        let start = eager_buffer(&args.peers, expert_rank, channel.epoch)
            + u64::from(args.messages_offset)
            + source as u64 * u64::from(args.message_bytes);
        let (routes, topk) = (start + u64::from(args.counts_bytes), args.plan.topk as usize);
        Self { memory: channel.memory, start, routes, topk }
    }

    /// How many routes the present round has.
    fn length(self) -> Place<u32> {
        self.memory.place(self.start)
    }

    /// The source's tokens, of all rounds, for each of the expert rank's `experts`.
    pub fn counts<'a>(self, experts: usize) -> &'a [u32] {
        self.memory.read(self.start + 4, experts)
    }

    /// Where the token, the weights and the ids of route `index` lie.
    fn route(self, index: usize) -> [Address; 3] {
        let token = self.routes + (index * (4 + 6 * self.topk).next_multiple_of(4)) as u64;
        [token, token + 4, token + 4 + 4 * self.topk as u64]
    }

    /// The tokens of the present round, each with its ids and its weights.
    pub fn routes<'a>(self) -> impl Iterator<Item = (i32, &'a [u16], &'a [f32])> {
        let Self { memory, topk, .. } = self;
        (0..self.length().get() as usize).map(move |index| {
            let [token, weights, ids] = self.route(index);
            (memory.place(token).get(), memory.read(ids, topk), memory.read(weights, topk))
        })
    }
}

/// Where this rank's tokens go: the tables of its layout, or the same made from the router's ids.
pub struct Router<'a> {
    args: &'a abi::PlanArgs,
    tiles: Vec<abi::Tile>,
    ids: Vec<u16>,
    /// It is empty for `OP_DISPATCH_WEIGHTS`.
    per_expert: Vec<u32>,
    split: EvenSplit,
}

impl<'a> Router<'a> {
    /// Unless the call only counts, this also records what it finds in the router's ids.
    pub fn new(channel: &Channel, args: &'a abi::PlanArgs) -> Self {
        let (memory, plan, ranks) = (channel.memory, &args.plan, channel.ranks());
        let (slots, experts) = (plan.tokens as usize * plan.topk as usize, plan.experts as usize);
        let (tiles, split) = (Tiles::count(plan.tokens, ranks), EvenSplit::new(experts, ranks));
        if args.topk_idx == 0 {
            let counts = if args.tokens_per_expert == 0 { 0 } else { experts };
            if args.kept_ids != 0 {
                memory
                    .write::<u16>(args.kept_ids, slots)
                    .copy_from_slice(memory.read(args.ids, slots));
            }
            return Self {
                args,
                tiles: memory.read(args.tiles, tiles).to_vec(),
                ids: memory.read(args.ids, slots).to_vec(),
                per_expert: memory.read(args.tokens_per_expert, counts).to_vec(),
                split,
            };
        }
        let mut router = Self {
            args,
            tiles: vec![abi::Tile::default(); tiles],
            ids: vec![NO_EXPERT; slots],
            per_expert: vec![0; experts],
            split,
        };
        router.read_ids(channel);
        if !channel.is(abi::OP_COUNT) {
            memory.write(plan.tiles, tiles).copy_from_slice(&router.tiles);
            memory.write(args.ids, slots).copy_from_slice(&router.ids);
        }
        router
    }

    fn read_ids(&mut self, channel: &Channel) {
        let (args, memory, ranks) = (self.args, channel.memory, channel.ranks());
        let (plan, masked, tile_tokens) = (&args.plan, channel.masked(), abi::TILE_TOKENS as usize);
        let rank_of: Vec<usize> =
            (0..plan.experts as usize).map(|expert| self.split.part_of(expert)).collect();
        let table = Ids { memory, address: args.topk_idx, id_bytes: args.id_bytes };
        let reports = !channel.is(abi::OP_COUNT);
        table.for_each(plan.tokens, plan.topk, plan.experts, |slot| {
            let slot = slot.unless(|expert| masked.has(rank_of[expert]));
            self.ids[slot.index] = slot.expert.map_or(NO_EXPERT, |expert| expert as u16);
            if reports {
                slot.report_if_unrouted(memory, args.peers.status, plan.experts);
            }
            if let Some(expert) = slot.new_expert() {
                self.per_expert[expert] += 1;
                self.tiles[slot.token / tile_tokens * ranks + rank_of[expert]].bits |=
                    1 << (slot.token % tile_tokens);
            }
        });
        number_tiles(&mut self.tiles, &mut vec![0; ranks]);
    }

    pub fn tiles(&self) -> Tiles<'_> {
        Tiles::of(&self.tiles, self.args.plan.tokens, self.args.peers.ranks as usize)
    }

    /// A masked rank that the layout names, which it does only if it was made before the masking.
    pub fn stale_rank(&self, channel: &Channel) -> Option<usize> {
        let (masked, tiles) = (channel.masked(), self.tiles());
        (0..channel.ranks()).filter(|&rank| masked.has(rank)).find(|&rank| {
            let experts = self.split.range(rank);
            tiles.before(tiles.tokens, rank) != 0
                || self.ids.iter().any(|&id| experts.contains(&id.into()))
        })
    }

    pub fn send_counts(&self, channel: &Channel) {
        for peer in channel.present_ranks() {
            let counts = &self.per_expert[self.split.range(peer)];
            let message = Message::new(channel, self.args, channel.rank(), peer);
            channel.memory.write(message.start + 4, counts.len()).copy_from_slice(counts);
        }
    }

    /// Writes the routes of a round's `tokens` to the ranks that will hold them.
    pub fn send_routes(&self, channel: &Channel, tokens: Range<usize>) {
        let (args, memory, tiles) = (self.args, channel.memory, self.tiles());
        let topk = args.plan.topk as usize;
        for peer in channel.present_ranks() {
            let (message, mut length) = (Message::new(channel, args, channel.rank(), peer), 0);
            for token in tokens.clone().filter(|&token| tiles.position(token, peer).is_some()) {
                let [index, weights, ids] = message.route(length);
                memory.place(index).set(token as i32);
                memory.write(ids, topk).copy_from_slice(&self.ids[token * topk..][..topk]);
                if args.weights != 0 {
                    let own = memory.read::<f32>(args.weights + (4 * token * topk) as u64, topk);
                    memory.write(weights, topk).copy_from_slice(own);
                }
                length += 1;
            }
            message.length().set(length as u32);
        }
    }
}
