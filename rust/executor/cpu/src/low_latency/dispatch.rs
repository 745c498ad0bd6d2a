//! The twin of `cuda/low_latency/dispatch.cu`.
//!
//! One thread sees all counts, so its tables are simpler: counts by source and then expert, and
//! routes of one word, `local expert << 16 | position among the source's rows for that expert`.

use ferry_core::EvenSplit;
use ferry_core::abi::{self, Address};

use super::{Exchange, Sender};
use crate::call::Outcome;
use crate::fp8::cast_row;
use crate::memory::{Memory, Rows};
use crate::routing::Ids;
use crate::rows::{RowPlace, RowShape, Stores};
use crate::sum::element_bytes;

pub fn run(memory: Memory, args: &abi::LowLatencyDispatchArgs) -> Outcome {
    let exchange = Exchange::begin(memory, &args.call, 0)?;
    let dispatcher = Dispatcher {
        args,
        exchange: &exchange,
        split: EvenSplit::new(args.call.experts as usize, exchange.ranks()),
        shape: RowShape { memory, bytes: args.row_bytes, scale_columns: args.scale_columns },
        topk: args.call.topk as usize,
    };
    if exchange.runs(abi::HALF_SEND) {
        dispatcher.route();
        dispatcher.stage();
        exchange.finish_send(0);
    }
    if exchange.runs(abi::HALF_RECEIVE) {
        dispatcher.receive(&exchange.await_senders()?);
    }
    Ok(())
}

struct Dispatcher<'a> {
    args: &'a abi::LowLatencyDispatchArgs,
    exchange: &'a Exchange<'a>,
    split: EvenSplit,
    shape: RowShape,
    topk: usize,
}

impl Dispatcher<'_> {
    fn counts(&self, owner: usize, source: usize) -> Address {
        self.exchange.slot(owner) + (4 * source * self.split.largest()) as u64
    }

    fn routes(&self, owner: usize, source: usize) -> Address {
        let slots = self.args.call.max_tokens as usize * self.topk;
        self.exchange.slot(owner) + self.args.routes_offset + (4 * source * slots) as u64
    }

    fn staged(&self, owner: usize, token: usize) -> RowPlace {
        let offset = self.args.staged_offset + token as u64 * u64::from(self.args.staged_bytes);
        self.shape.staged(self.exchange.slot(owner) + offset)
    }

    fn route(&self) {
        let (args, call, memory) = (self.args, &self.args.call, self.shape.memory);
        let (rank, slots) = (self.exchange.rank(), call.tokens as usize * self.topk);
        let tables = |peer| {
            let counts = memory.write(self.counts(peer, rank), self.split.largest());
            let routes = memory.write(self.routes(peer, rank), slots);
            counts.fill(0);
            routes.fill(abi::NO_ROUTE);
            (counts, routes)
        };
        let mut tables: Vec<(&mut [u32], &mut [u32])> =
            (0..self.exchange.ranks()).map(tables).collect();
        let slot_source: &mut [u32] = memory.write(args.plan.slot_source, slots);
        let ids = Ids { memory, address: args.topk_idx, id_bytes: args.id_bytes };
        ids.for_each(call.tokens, call.topk, call.experts, |slot| {
            slot.report_if_unrouted(memory, call.peers.status, call.experts);
            let holder = slot.expert.map(|expert| self.split.part_of(expert));
            slot_source[slot.index] =
                holder.map_or(abi::NO_ROUTE, |holder| (holder << 8 | slot.first_slot) as u32);
            if let Some((expert, holder)) = slot.new_expert().zip(holder) {
                let local = expert - self.split.range(holder).start;
                let (counts, routes) = &mut tables[holder];
                routes[slot.index] = (local as u32) << 16 | counts[local];
                counts[local] += 1;
            }
        });
    }

    fn stage(&self) {
        let (args, memory) = (self.args, self.shape.memory);
        for token in 0..args.call.tokens as usize {
            let to = self.staged(self.exchange.rank(), token);
            if args.cast == abi::CAST_NONE {
                let from = self.shape.in_matrix(args.input, args.input_scales, token);
                self.shape.copy(to, from, Stores::Cached);
            } else {
                let row_bytes = args.hidden * element_bytes(args.input_type) as u32;
                let row = Rows::new(memory, args.input, row_bytes).row(token);
                let scales = memory.write(to.scales, args.scale_columns as usize);
                cast_row(
                    args.input_type,
                    args.cast,
                    row,
                    memory.write(to.row, args.hidden as usize),
                    scales,
                );
            }
        }
    }

    fn receive(&self, senders: &[Sender]) {
        let (args, memory) = (self.args, self.shape.memory);
        let (rank, ranks) = (self.exchange.rank(), senders.len());
        let experts = self.split.range(rank).len();
        let capacity = ranks * args.call.max_tokens as usize;
        let source_range: &mut [u64] = memory.write(args.source_range, experts * ranks);
        let rows_per_expert: &mut [u32] = memory.write(args.rows_per_expert, experts);
        rows_per_expert.fill(0);
        for source in 0..ranks {
            for (expert, &count) in
                memory.read::<u32>(self.counts(rank, source), experts).iter().enumerate()
            {
                source_range[expert * ranks + source] =
                    u64::from(rows_per_expert[expert]) << 32 | u64::from(count);
                rows_per_expert[expert] += count;
            }
        }
        let mut total = 0;
        let first_return: Vec<u32> = rows_per_expert
            .iter()
            .map(|rows| {
                total += rows;
                total - rows
            })
            .collect();
        memory
            .place(args.plan.header)
            .set(abi::PlanHeader { id: self.exchange.epoch as u32, rows: total });
        if args.expert_load != 0 {
            for (load, &rows) in
                memory.write::<u32>(args.expert_load, experts).iter_mut().zip(&*rows_per_expert)
            {
                *load = load.wrapping_add(rows);
            }
        }

        let returns: &mut [abi::Return] = memory.write(args.plan.returns, total as usize);
        let source_token: &mut [u32] = memory.write(args.source_token, experts * capacity);
        let stores = Stores::for_bytes(total as usize * args.row_bytes as usize);
        for source in self.exchange.turns() {
            let routes: &[u32] =
                memory.read(self.routes(rank, source), senders[source].tokens * self.topk);
            for (index, &route) in
                routes.iter().enumerate().filter(|(_, route)| **route != abi::NO_ROUTE)
            {
                let (token, expert) = (index / self.topk, (route >> 16) as usize);
                let position = (source_range[expert * ranks + source] >> 32) as usize
                    + (route & 0xffff) as usize;
                let row = expert * capacity + position;
                source_token[row] = token as u32;
                returns[first_return[expert] as usize + position] =
                    abi::Return { row: row as u32, origin: (source << 26 | index) as u32 };
                let first_scale = expert * args.scale_columns as usize * capacity + position;
                let to = RowPlace {
                    row: args.output + row as u64 * u64::from(args.row_bytes),
                    scales: args.output_scales + 4 * first_scale as u64,
                    scale_stride: capacity as u32,
                };
                self.shape.copy(to, self.staged(source, token), stores);
            }
        }
        stores.finish();
    }
}
