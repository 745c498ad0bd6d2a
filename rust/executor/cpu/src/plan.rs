//! The twin of `cuda/intranode/plan.cu`, with the same staging, rounds and steps, and of the
//! helpers in `cuda/common/plan.cuh`. One thread reads a source rank's tokens in order, so it
//! counts rows as it goes, where the kernel takes their positions from the tiles.

use std::ops::Range;

use ferry_core::EvenSplit;
use ferry_core::abi::{self, Address, Descriptor};

use crate::call::{Call, Outcome};
use crate::channel::{Channel, round_of, sent_to, staging};
use crate::memory::{Memory, field};
use crate::routing::{Ids, Tiles, held_rows};

pub fn run(memory: Memory, args: &abi::PlanArgs) -> Outcome {
    let (plan, ranks) = (&args.plan, args.peers.ranks as usize);
    let operation = args.signature.values[abi::FIELD_OPERATION as usize];
    let planner = Planner::new(memory, args);
    let weights_only = planner.weights_only;
    let call =
        Call::new(memory, &args.peers, args.signature, if weights_only { plan.header } else { 0 })?;

    if !weights_only {
        let counts = memory.read(args.tokens_per_expert, plan.experts as usize);
        field!(call.own(), WindowHeader.tokens_per_expert)
            .first_mut(counts.len())
            .copy_from_slice(counts);
    }
    if operation != abi::OP_COUNT {
        planner.stage(0);
    }
    let tiles = Tiles::new(memory, args.tiles, plan.tokens, ranks);
    let channel = Channel::enter(call, |peer| sent_to(&tiles, peer, Descriptor::default()))?;
    let source_rows: Vec<u32> = channel.theirs.iter().map(|theirs| theirs.sent_rows).collect();
    if !weights_only {
        record_totals(&channel, plan, &source_rows, planner.rows_per_expert(&channel))?;
    }
    if operation == abi::OP_COUNT {
        return channel.take_step(1);
    }
    planner.prepare();
    let mut next_row: Vec<usize> = held_rows(memory, plan, ranks).map(|rows| rows.start).collect();
    let mut step = 0;
    for round in 0..channel.rounds(args.round_tokens as usize) {
        if round > 0 {
            channel.take_step(step + 1)?;
            planner.stage(round);
            channel.take_step(step + 2)?;
            step += 2;
        }
        for source in channel.present_ranks() {
            let tokens = round_of(channel.theirs[source].tokens, round, args.round_tokens as usize);
            planner.pick(source, tokens, &mut next_row[source]);
        }
    }
    channel.take_step(step + 1)
}

/// Records the tokens held from each source and by each local expert: in the status block for
/// `OP_COUNT`, and in the plan for `OP_PLAN`.
pub fn record_totals(
    call: &Call,
    plan: &abi::PlanView,
    source_rows: &[u32],
    expert_rows: impl Iterator<Item = u32>,
) -> Outcome {
    let (memory, counts): (_, Vec<u32>) = (call.memory, expert_rows.collect());
    let padded = |rows: &u32| u64::from(*rows).next_multiple_of(plan.alignment.into());
    let rows: u64 = source_rows.iter().copied().map(u64::from).sum();
    let expert_rows = counts.iter().map(padded).sum();
    if call.signature.values[abi::FIELD_OPERATION as usize] == abi::OP_COUNT {
        field!(call.status(), Status.rank_rows).set(rows);
        field!(call.status(), Status.expert_rows).set(expert_rows);
        field!(call.status(), Status.rows_per_expert)
            .first_mut(counts.len())
            .copy_from_slice(&counts);
        return Ok(());
    }
    let overflow =
        |room: u32, rows| Err(call.fail(abi::FAULT_OVERFLOW, call.rank(), room.into(), rows));
    if rows > plan.capacity.into() {
        return overflow(plan.capacity, rows);
    }
    if plan.slot_row != 0 && expert_rows > plan.output_rows.into() {
        return overflow(plan.output_rows, expert_rows);
    }
    let mut end = 0;
    for (place, rows) in
        memory.write(plan.source_end, source_rows.len()).iter_mut().zip(source_rows)
    {
        end += rows;
        *place = end;
    }
    memory.write(plan.rows_per_expert, counts.len()).copy_from_slice(&counts);
    let begin: &mut [u32] = memory.write(plan.expert_begin, counts.len() + 1);
    begin[0] = 0;
    for (local, rows) in counts.iter().enumerate() {
        begin[local + 1] = begin[local].wrapping_add(padded(rows) as u32);
    }
    memory.place(plan.header).set(call.new_plan(end));
    Ok(())
}

/// Fills a plan's tables by held token. The internode twin uses it too.
pub struct Planner<'a> {
    memory: Memory,
    args: &'a abi::PlanArgs,
    experts: Range<usize>,
    /// Whether this is `OP_DISPATCH_WEIGHTS`: the plan is finished, and only weights travel.
    weights_only: bool,
    topk: usize,
}

impl<'a> Planner<'a> {
    pub fn new(memory: Memory, args: &'a abi::PlanArgs) -> Self {
        let split = EvenSplit::new(args.plan.experts as usize, args.peers.ranks as usize);
        Self {
            memory,
            args,
            experts: split.range(args.peers.rank as usize),
            weights_only: args.signature.values[abi::FIELD_OPERATION as usize]
                == abi::OP_DISPATCH_WEIGHTS,
            topk: args.plan.topk as usize,
        }
    }

    /// Once the totals are known: copies the tiles, and marks the rows past the last as empty.
    pub fn prepare(&self) {
        let (memory, plan) = (self.memory, &self.args.plan);
        if !self.weights_only {
            let tiles =
                Tiles::new(memory, self.args.tiles, plan.tokens, self.args.peers.ranks as usize);
            memory.write(plan.tiles, tiles.all.len()).copy_from_slice(tiles.all);
        }
        for row in memory.place::<abi::PlanHeader>(plan.header).get().rows..plan.capacity {
            self.hold(row as usize, -1, &[abi::NO_EXPERT as u16; 32], &[0.0; 32]);
        }
    }

    /// A round in the staging of `rank`: its tiles, its weights, then its ids.
    fn staged(&self, rank: usize) -> (Address, Address, Address) {
        let (args, tiles) = (self.args, staging(&self.args.peers, rank));
        let count = (args.round_tokens / abi::TILE_TOKENS + 2) * args.peers.ranks;
        let weights = tiles + u64::from(count) * size_of::<abi::Tile>() as u64;
        (tiles, weights, weights + 4 * u64::from(args.round_tokens) * self.topk as u64)
    }

    /// The tiles that describe `tokens`.
    fn tiles_of(&self, tokens: &Range<usize>) -> Range<usize> {
        let (size, ranks) = (abi::TILE_TOKENS as usize, self.args.peers.ranks as usize);
        tokens.start / size * ranks..(tokens.end / size + 1) * ranks
    }

    fn stage(&self, round: usize) {
        let args = self.args;
        let tokens = round_of(args.plan.tokens, round, args.round_tokens as usize);
        let (tiles, weights, ids) = self.staged(args.peers.rank as usize);
        let all =
            Tiles::new(self.memory, args.tiles, args.plan.tokens, args.peers.ranks as usize).all;
        let range = self.tiles_of(&tokens);
        self.memory.write(tiles, range.len()).copy_from_slice(&all[range]);
        for (from, to, size) in [(args.weights, weights, 4), (args.ids, ids, 2)] {
            if from != 0 {
                let (token_bytes, bytes) = (self.topk * size, tokens.len() * self.topk * size);
                let from =
                    self.memory.read::<u8>(from + (tokens.start * token_bytes) as u64, bytes);
                self.memory.write(to, bytes).copy_from_slice(from);
            }
        }
    }

    fn rows_per_expert(&self, channel: &Channel) -> impl Iterator<Item = u32> {
        let counts = |peer| field!(channel.window(peer), WindowHeader.tokens_per_expert);
        let counts: Vec<&[u32]> =
            channel.present_ranks().map(|peer| counts(peer).first(self.experts.end)).collect();
        self.experts.clone().map(move |expert| counts.iter().map(|counts| counts[expert]).sum())
    }

    /// Reads one round from the staging of `source`, and records the tokens that come to this rank.
    fn pick(&self, source: usize, tokens: Range<usize>, next_row: &mut usize) {
        let (memory, peers, topk) = (self.memory, &self.args.peers, self.topk);
        let (tiles, weights, ids) = self.staged(source);
        let range = self.tiles_of(&tokens);
        let tiles = memory.read::<abi::Tile>(tiles, range.len());
        let weights = memory.read::<f32>(weights, tokens.len() * topk).chunks(topk);
        let ids = memory.read::<u16>(ids, tokens.len() * topk).chunks(topk);
        for ((token, weights), ids) in tokens.zip(weights).zip(ids) {
            let first = self.tiles_of(&(token..token)).start - range.start;
            if tiles[first + peers.rank as usize].bits >> (token % abi::TILE_TOKENS as usize) & 1
                != 0
            {
                self.hold(*next_row, token as i32, ids, weights);
                *next_row += 1;
            }
        }
    }

    /// Records that held token `row` is `token` on its source rank, with these top-k ids and
    /// weights.
    pub fn hold(&self, row: usize, token: i32, ids: &[u16], weights: &[f32]) {
        let (memory, args) = (self.memory, self.args);
        let held_ids = Ids { memory, address: args.held_ids, id_bytes: args.id_bytes };
        if !self.weights_only {
            memory.place(args.plan.source_token + 4 * row as u64).set(token);
        }
        for slot in 0..self.topk {
            let (index, id) = (row * self.topk + slot, usize::from(ids[slot]));
            if !self.weights_only {
                let is_local = self.experts.contains(&id);
                held_ids.set(index, if is_local { (id - self.experts.start) as i32 } else { -1 });
            }
            if args.held_weights != 0 {
                let weight = if held_ids.get(index) < 0 && args.keeps_weights == 0 {
                    0.0
                } else {
                    weights[slot]
                };
                memory.place(args.held_weights + 4 * index as u64).set(weight);
            }
        }
    }
}
