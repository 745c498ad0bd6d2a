//! Filling a plan's tables, on one node and across nodes: the twin of `cuda/common/plan.cuh`.

use std::ops::Range;

use ferry_core::EvenSplit;
use ferry_core::abi::{self, Address};

use crate::call::{Call, Outcome};
use crate::memory::{Memory, field};
use crate::routing::{Ids, Tiles};

/// Records the tokens held from each source and by each local expert: in the status block for
/// `OP_COUNT`, and otherwise in the plan and in `copies`.
pub fn record_totals(
    call: &Call,
    plan: &abi::PlanView,
    copies: &abi::ExpertCopies,
    source_rows: &[u32],
    expert_rows: impl Iterator<Item = u32>,
    most_tokens: u32,
) -> Outcome {
    let (memory, counts): (_, Vec<u32>) = (call.memory, expert_rows.collect());
    let rows: u64 = source_rows.iter().copied().map(u64::from).sum();
    let expert_rows = counts.iter().map(|&rows| padded(rows, plan.alignment)).sum();
    if call.is(abi::OP_COUNT) {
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
    if plan.slot_row != 0 && plan.dropped == 0 && expert_rows > plan.output_rows.into() {
        return overflow(plan.output_rows, expert_rows);
    }
    let mut end = 0;
    for (place, rows) in
        memory.write(plan.source_end, source_rows.len()).iter_mut().zip(source_rows)
    {
        end += rows;
        *place = end;
    }
    record_experts(memory, plan, copies, &counts);
    memory.place(plan.header).set(abi::PlanHeader { most_tokens, ..call.new_plan(end) });
    Ok(())
}

fn padded(rows: u32, alignment: u32) -> u64 {
    u64::from(rows).next_multiple_of(alignment.into())
}

/// Writes the tables by local expert, without the rows that the plan drops.
fn record_experts(
    memory: Memory,
    plan: &abi::PlanView,
    copies: &abi::ExpertCopies,
    counts: &[u32],
) {
    let limit = if plan.dropped == 0 { u64::MAX } else { plan.output_rows.into() };
    let entry = |table: Address, index: usize| memory.place::<u32>(table + 4 * index as u64);
    let set = |table, index, value| {
        if table != 0 {
            entry(table, index).set(value);
        }
    };
    let (mut begin, mut aligned_end, mut dropped) = (0, 0, 0);
    for (local, &count) in counts.iter().enumerate() {
        let kept = (limit - begin).min(count.into()) as u32;
        set(plan.rows_per_expert, local, kept);
        set(plan.expert_begin, local, begin as u32);
        set(copies.rows_per_expert, local, kept);
        if copies.expert_end != 0 {
            aligned_end += padded(count, copies.alignment);
            let end = if plan.slot_row == 0 { aligned_end } else { begin + u64::from(kept) };
            set(copies.expert_end, local, end as u32);
        }
        if copies.expert_load != 0 {
            let load = entry(copies.expert_load, local);
            load.set(load.get().wrapping_add(kept));
        }
        dropped += count - kept;
        begin = limit.min(begin + padded(count, plan.alignment));
    }
    set(plan.expert_begin, counts.len(), begin as u32);
    set(plan.dropped, 0, dropped);
}

/// Fills a plan's tables by held token.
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

    /// Once the totals are known: copies the layout's tiles, and marks the rows past the last as empty.
    pub fn prepare(&self) {
        let (memory, plan) = (self.memory, &self.args.plan);
        if !self.weights_only && self.args.tiles != 0 {
            let tiles =
                Tiles::new(memory, self.args.tiles, plan.tokens, self.args.peers.ranks as usize);
            memory.write(plan.tiles, tiles.all.len()).copy_from_slice(tiles.all);
        }
        for row in memory.place::<abi::PlanHeader>(plan.header).get().rows..plan.capacity {
            self.hold(row as usize, -1, &[abi::NO_EXPERT as u16; 32], &[0.0; 32]);
        }
    }

    /// The index of expert `id` among this rank's, if it is one of them.
    pub fn local_expert(&self, id: u16) -> Option<usize> {
        self.experts.contains(&id.into()).then(|| usize::from(id) - self.experts.start)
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
            let index = row * self.topk + slot;
            if !self.weights_only {
                held_ids.set(index, self.local_expert(ids[slot]).map_or(-1, |local| local as i32));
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
