//! The twin of `cuda/intranode/plan.cu` and `tables.cuh`, with the same rounds and steps.

use ferry_core::EvenSplit;
use ferry_core::abi::{self, Address, Descriptor};

use crate::call::{Call, Outcome};
use crate::channel::{Channel, round_of, sent_to};
use crate::eager::stage_tokens;
use crate::expand::{take_row, weigh_rows};
use crate::memory::Memory;
use crate::plan::{Planner, record_totals};
use crate::routes::{Message, Router};
use crate::routing::held_rows;

pub fn run(memory: Memory, args: &abi::PlanArgs) -> Outcome {
    let plan = &args.plan;
    let follows = args.signature.values[abi::FIELD_OPERATION as usize] == abi::OP_DISPATCH_WEIGHTS;
    let header = if follows { plan.header } else { 0 };
    let mut channel = Channel::begin(Call::new(memory, &args.peers, args.signature, header)?);
    let counts_only = channel.is(abi::OP_COUNT);
    let round_tokens = (args.round_tiles * abi::TILE_TOKENS) as usize;

    // Write the rows of a small batch, the counts and the first round of routes, and publish them.
    if plan.tokens < args.rows.token_limit {
        stage_tokens(&channel, &args.rows, plan.tokens);
    }
    let router = Router::new(&channel, args);
    if !follows {
        router.send_counts(&channel);
    }
    if !counts_only {
        router.send_routes(&channel, round_of(plan.tokens, 0, round_tokens));
    }
    let describe = |peer| sent_to(&router.tiles(), peer, Descriptor::default());
    if let Some(rank) = router.stale_rank(&channel) {
        channel.publish(describe);
        return Err(channel.fail(abi::FAULT_STALE, rank, 0, 0));
    }
    channel.exchange(describe)?;

    if !follows {
        add_counts(&channel, args)?;
    }
    if counts_only {
        return Ok(());
    }
    let mut tables = TableWriter::new(&channel, args);
    for round in 0..channel.most_tokens() as usize / round_tokens + 1 {
        if round > 0 {
            channel.take_step(2 * round - 1)?;
            router.send_routes(&channel, round_of(plan.tokens, round, round_tokens));
            channel.take_step(2 * round)?;
        }
        channel.present_ranks().for_each(|source| tables.hold_round(source));
    }
    copy_tables(memory, args);
    Ok(())
}

fn local_experts(args: &abi::PlanArgs) -> usize {
    let split = EvenSplit::new(args.plan.experts as usize, args.peers.ranks as usize);
    split.range(args.peers.rank as usize).len()
}

/// The tokens that `source` sends to each local expert. It is empty if that rank is masked.
fn counts_from<'a>(channel: &Channel, args: &abi::PlanArgs, source: usize) -> &'a [u32] {
    let experts = if channel.masked().has(source) { 0 } else { local_experts(args) };
    Message::new(channel, args, source, channel.rank()).counts(experts)
}

fn add_to(totals: &mut [u32], counts: &[u32]) {
    totals.iter_mut().zip(counts).for_each(|(total, count)| *total = total.wrapping_add(*count));
}

fn add_counts(channel: &Channel, args: &abi::PlanArgs) -> Outcome {
    let source_rows: Vec<u32> = channel.theirs.iter().map(|theirs| theirs.sent_rows).collect();
    let mut totals = vec![0; local_experts(args)];
    (0..channel.ranks()).for_each(|source| add_to(&mut totals, counts_from(channel, args, source)));
    let (totals, most_tokens) = (totals.into_iter(), channel.most_tokens());
    record_totals(channel, &args.plan, &args.expert_copies, &source_rows, totals, most_tokens)
}

/// Fills `PlanArgs::token_copies` from the finished tables.
fn copy_tables(memory: Memory, args: &abi::PlanArgs) {
    let (plan, copies) = (&args.plan, &args.token_copies);
    let copy = |to: Address, from: Address, rows: u32, row_bytes: u32| {
        let bytes = if to == 0 { 0 } else { rows as usize * row_bytes as usize };
        memory.write::<u8>(to, bytes).copy_from_slice(memory.read(from, bytes));
    };
    copy(copies.source_end, plan.source_end, args.peers.ranks, 4);
    copy(copies.source_token, plan.source_token, plan.capacity, 4);
    copy(copies.held_ids, args.held_ids, plan.capacity, plan.topk * args.id_bytes);
    copy(copies.topk_idx, args.topk_idx, plan.tokens, plan.topk * args.id_bytes);
}

/// Turns the routes that arrive into the plan's tables.
struct TableWriter<'a> {
    channel: &'a Channel<'a>,
    args: &'a abi::PlanArgs,
    planner: Planner<'a>,
    /// By source rank: the held token that its next route describes.
    next_held: Vec<usize>,
    /// By source rank and local expert: the next row. It is empty unless the call gives out rows.
    next_row: Vec<Vec<u32>>,
}

impl<'a> TableWriter<'a> {
    /// Marks every entry that no token may get as empty. The plan's totals must be recorded.
    fn new(channel: &'a Channel<'a>, args: &'a abi::PlanArgs) -> Self {
        let (memory, plan) = (channel.memory, &args.plan);
        let planner = Planner::new(memory, args);
        planner.prepare();
        if args.row_weights != 0 {
            memory.write(args.row_weights, plan.output_rows as usize).fill(0.0_f32);
        }
        let mut next_row = Vec::new();
        if plan.slot_row != 0 && !channel.is(abi::OP_DISPATCH_WEIGHTS) {
            let experts = local_experts(args);
            let end: u32 = memory.entry(plan.expert_begin, experts);
            memory.write(plan.row_token, end as usize).fill(-1_i32);
            let mut first = memory.read(plan.expert_begin, experts).to_vec();
            for source in 0..channel.ranks() {
                next_row.push(first.clone());
                add_to(&mut first, counts_from(channel, args, source));
            }
        }
        let next_held = held_rows(memory, plan, channel.ranks()).map(|rows| rows.start).collect();
        Self { channel, args, planner, next_held, next_row }
    }

    /// Records the tokens of the present round that come from `source`.
    fn hold_round(&mut self, source: usize) {
        let (channel, args, plan) = (self.channel, self.args, &self.args.plan);
        let (memory, topk) = (channel.memory, plan.topk as usize);
        for (token, ids, weights) in Message::new(channel, args, source, channel.rank()).routes() {
            let held = self.next_held[source];
            self.next_held[source] += 1;
            self.planner.hold(held, token, ids, weights);
            let slot_row = plan.slot_row + (4 * held * topk) as u64;
            if let Some(next) = self.next_row.get_mut(source) {
                for (slot, entry) in memory.write(slot_row, topk).iter_mut().enumerate() {
                    let expert = self.planner.local_expert(ids[slot]);
                    let repeats = expert.is_some() && ids[..slot].contains(&ids[slot]);
                    *entry = take_row(plan, next, expert, repeats);
                    if *entry >= 0 {
                        memory.place(plan.row_token + 4 * *entry as u64).set(held as i32);
                    }
                }
            }
            if args.row_weights != 0 {
                let row_weights = memory.write(args.row_weights, plan.output_rows as usize);
                weigh_rows(row_weights, memory.read(slot_row, topk), weights);
            }
        }
    }
}
