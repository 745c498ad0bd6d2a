//! The twins of `cuda/internode/low_latency_dispatch.cu`, with `message.cuh`, and of
//! `low_latency_combine.cu`.
//!
//! A dispatch message has its records in token order, where the kernel's are in any order. A
//! combine copies and puts the rows of one source rank at a time, and counts the puts that it is
//! due as it waits for them, not in the send half. Both end by waiting for their puts to complete.

use ferry_core::EvenSplit;
use ferry_core::abi::{self, Address, ReturnRange};

use super::relay::Relay;
use crate::call::Outcome;
use crate::low_latency::packed::{Packed, shape_of, stage};
use crate::low_latency::sum_tokens;
use crate::memory::{Memory, Rows, field};
use crate::returned::Returned;
use crate::routing::Ids;
use crate::rows::{RowPlace, Stores};

pub fn dispatch(memory: Memory, all: &abi::InternodeLowLatencyDispatchArgs) -> Outcome {
    let call = &all.base.call;
    let relay = &Relay::begin(memory, call, &all.internode, 0)?;
    let split = EvenSplit::new(call.experts as usize, relay.ranks());
    let dispatcher = Dispatcher { all, args: &all.base, relay, split, topk: call.topk as usize };
    if relay.runs(abi::HALF_SEND) {
        dispatcher.send()?;
        relay.finish_send();
    }
    if relay.runs(abi::HALF_RECEIVE) {
        dispatcher.receive(&relay.await_messages()?);
        relay.await_all_completed()?;
    }
    Ok(())
}

struct Dispatcher<'a> {
    all: &'a abi::InternodeLowLatencyDispatchArgs,
    args: &'a abi::LowLatencyDispatchArgs,
    relay: &'a Relay<'a>,
    split: EvenSplit,
    topk: usize,
}

impl Dispatcher<'_> {
    /// Where a message has the sender's `expert_begin` for the experts of `local_rank`.
    fn expert_begin(&self, message: Address, local_rank: usize) -> Address {
        message
            + u64::from(abi::CALL_HEADER_BYTES)
            + (4 * local_rank * (self.split.largest() + 1)) as u64
    }

    fn record_offset(&self, tokens: usize, record: usize) -> u64 {
        let routes = (4 * tokens * (self.topk + 1)).next_multiple_of(128);
        self.args.routes_offset + (routes + record * self.args.staged_bytes as usize) as u64
    }

    fn record(&self, message: Address, tokens: usize, record: usize) -> RowPlace {
        shape_of(self.relay.memory, self.args).staged(message + self.record_offset(tokens, record))
    }

    /// Fills the plan's `slot_source` and `expert_begin`, and returns the routes as a message has
    /// them.
    fn route(&self) -> Vec<u32> {
        let (args, call, memory) = (self.args, &self.args.call, self.relay.memory);
        let slot_source: &mut [u32] =
            memory.write(args.plan.slot_source, call.tokens as usize * self.topk);
        let counts: &mut [u32] =
            memory.write(self.all.plan.expert_begin, call.experts as usize + 1);
        counts.fill(0);
        let mut routes = vec![abi::NO_ROUTE; call.tokens as usize * (self.topk + 1)];
        let ids = Ids { memory, address: args.topk_idx, id_bytes: args.id_bytes };
        let masked = self.relay.masked();
        ids.for_each(call.tokens, call.topk, call.experts, |slot| {
            let slot = slot.unless(|expert| masked.has(self.split.part_of(expert)));
            slot.report_if_unrouted(memory, call.peers.status, call.experts);
            if let Some(expert) = slot.new_expert() {
                routes[slot.index + slot.token] = (expert as u32) << 16 | counts[expert];
                counts[expert] += 1;
            }
            slot_source[slot.index] = match slot.expert {
                None if slot.id != -1 => abi::ROUTE_OUT_OF_RANGE,
                _ => routes[slot.token * (self.topk + 1) + slot.first_slot],
            };
        });
        counts.iter_mut().fold(0, |before, count| before + std::mem::replace(count, before));
        routes
    }

    /// Writes and puts the message for each node.
    fn send(&self) -> Outcome {
        let (relay, memory, tokens) =
            (self.relay, self.relay.memory, self.args.call.tokens as usize);
        let routes = self.route();
        let expert_begin: &[u32] =
            memory.read(self.all.plan.expert_begin, self.args.call.experts as usize + 1);
        let mut tables: Vec<&mut [u32]> = Vec::new();
        for node in relay.nodes {
            let message = relay.outgoing(node);
            for (local_rank, rank) in relay.ranks_of(node).enumerate() {
                let experts = self.split.range(rank);
                let begins = &expert_begin[experts.start..=experts.end];
                memory
                    .write(self.expert_begin(message, local_rank), begins.len())
                    .copy_from_slice(begins);
            }
            let table = memory.write(message + self.args.routes_offset, routes.len());
            table.copy_from_slice(&routes);
            tables.push(table);
        }

        let mut records = vec![0; relay.nodes.len()];
        for (token, routes) in routes.chunks(self.topk + 1).enumerate() {
            let mut first = None;
            for route in routes.iter().filter(|&&route| route != abi::NO_ROUTE) {
                let node =
                    relay.rank_infos[self.split.part_of((route >> 16) as usize)].node as usize;
                let record = &mut tables[node][token * (self.topk + 1) + self.topk];
                if *record != abi::NO_ROUTE {
                    continue;
                }
                *record = records[node] as u32;
                let to = self.record(relay.outgoing(&relay.nodes[node]), tokens, records[node]);
                records[node] += 1;
                match first.replace(to) {
                    Some(from) => shape_of(memory, self.args).copy(to, from, Stores::Cached),
                    None => stage(memory, self.args, token, to),
                }
            }
        }
        let remote = records.iter().sum::<usize>() - records[relay.internode.node as usize];
        field!(relay.own(), WindowHeader.traffic.wire_rows).add(remote);
        let mut messages = relay.nodes.iter().zip(records);
        messages.try_for_each(|(node, records)| {
            relay.send_call_header(node, self.record_offset(tokens, records), 0)
        })
    }

    /// Copies this rank's tokens from the messages to the output, and records in the plan where a
    /// combine must return each row.
    fn receive(&self, messages: &[Address]) {
        let (relay, args, memory) = (self.relay, self.args, self.relay.memory);
        let experts = self.split.range(relay.rank());
        let (masked, none) = (relay.masked(), vec![0; experts.len() + 1]);
        let begins = |source: usize| -> &[u32] {
            if masked.has(source) {
                return &none;
            }
            memory.read(self.expert_begin(messages[source], relay.local_rank()), experts.len() + 1)
        };
        let packed = Packed::new(relay, args, |source, local| {
            begins(source)[local + 1] - begins(source)[local]
        });
        let returns: &mut [abi::Return] = memory.write(args.plan.returns, packed.rows);
        let return_ranges: &mut [ReturnRange] =
            memory.write(self.all.plan.return_ranges, relay.ranks());
        let mut begin = 0;
        for (order, range) in return_ranges.iter_mut().enumerate() {
            let source = memory.entry::<u32>(relay.internode.peer_order, order) as usize;
            let (message, begins) = (messages[source], begins(source));
            *range = ReturnRange {
                begin,
                rows: begins[experts.len()] - begins[0],
                first_at_source: begins[0],
            };
            if range.rows == 0 {
                continue;
            }
            let tokens = memory.place::<abi::CallHeader>(message).get().tokens as usize;
            let routes: &[u32] =
                memory.read(message + args.routes_offset, tokens * (self.topk + 1));
            for (token, routes) in routes.chunks(self.topk + 1).enumerate() {
                let is_here = |route: &&u32| experts.contains(&((**route >> 16) as usize));
                for route in routes[..self.topk].iter().filter(is_here) {
                    let route = route - ((experts.start as u32) << 16);
                    let from = self.record(message, tokens, routes[self.topk] as usize);
                    let index = begins[(route >> 16) as usize] - begins[0] + (route & 0xffff);
                    let row = packed.store(route, source, token, from);
                    returns[(begin + index) as usize] = abi::Return { row, origin: order as u32 };
                }
            }
            begin += range.rows;
        }
        packed.finish();
    }
}

pub fn combine(memory: Memory, all: &abi::InternodeLowLatencyCombineArgs) -> Outcome {
    let args = &all.base;
    let relay = &Relay::begin(memory, &args.call, &all.internode, args.plan.header)?;
    let combiner = Combiner {
        all,
        relay,
        split: EvenSplit::new(args.call.experts as usize, relay.ranks()),
        expert_begin: memory.read(all.plan.expert_begin, args.call.experts as usize + 1),
    };
    if relay.runs(abi::HALF_SEND) {
        relay
            .nodes
            .iter()
            .try_for_each(|node| relay.send_call_header(node, abi::CALL_HEADER_BYTES.into(), 0))?;
        relay.with_outgoing_buffer(|offset| combiner.push_rows(offset))?;
        relay.finish_send();
    }
    if relay.runs(abi::HALF_RECEIVE) {
        relay.await_messages()?;
        combiner.await_rows()?;
        sum_tokens(relay, args, |_, route| combiner.row_of(route))?;
        relay.await_all_completed()?;
    }
    Ok(())
}

struct Combiner<'a> {
    all: &'a abi::InternodeLowLatencyCombineArgs,
    relay: &'a Relay<'a>,
    split: EvenSplit,
    expert_begin: &'a [u32],
}

impl Combiner<'_> {
    fn is_remote(&self, rank: usize) -> bool {
        self.relay.rank_infos[rank].node != self.all.internode.node
    }

    fn bytes_of(&self, rows: u32) -> u64 {
        u64::from(rows) * u64::from(self.all.base.returned_bytes)
    }

    /// Where row `index` of those that return to a rank lies in that rank's wire memory.
    fn returned_offset(&self, index: u32) -> u64 {
        self.relay.returns_offset() + self.bytes_of(index)
    }

    /// Returns the rows: into the windows of this node, and to each other source rank in one put for
    /// each group of experts.
    fn push_rows(&self, outgoing: u64) -> Outcome {
        let (relay, args, internode) = (self.relay, &self.all.base, &self.all.internode);
        let (memory, returned) = (relay.memory, Returned::from(args));
        let input = Rows::new(memory, args.input, args.row_bytes);
        let return_ranges = memory.read::<ReturnRange>(self.all.plan.return_ranges, relay.ranks());
        let mut batch_begin = 0;
        for (range, &rank) in
            return_ranges.iter().zip(memory.read::<u32>(internode.peer_order, relay.ranks()))
        {
            let is_put = self.is_remote(rank as usize) && range.rows > 0;
            if is_put && range.begin - batch_begin >= self.all.batch_rows {
                relay.await_all_completed()?;
                batch_begin = range.begin;
            }
            let from = outgoing + self.bytes_of(range.begin - batch_begin);
            let entries: &[abi::Return] =
                memory.read(args.plan.returns + 8 * u64::from(range.begin), range.rows as usize);
            let mut rows = 0..0;
            for group in 1..=self.all.groups {
                let end = u64::from(group) * u64::from(self.all.group_rows.value);
                rows = rows.end..entries.partition_point(|entry| u64::from(entry.row) < end) as u32;
                for index in rows.clone() {
                    let to = if is_put {
                        internode.wire + from + self.bytes_of(index)
                    } else {
                        let local_rank = relay.rank_infos[rank as usize].local_rank as usize;
                        relay.returned_rows(local_rank)
                            + self.bytes_of(range.first_at_source + index)
                    };
                    let row = entries[index as usize].row;
                    relay.await_ready(&args.ready, row)?;
                    let to = memory.write(to, returned.bytes(input.row_bytes));
                    returned.copy(to, input.row(row as usize), Stores::Cached);
                }
                if is_put {
                    relay.put(abi::Command {
                        from: from + self.bytes_of(rows.start),
                        to: self.returned_offset(range.first_at_source + rows.start),
                        bytes: self.bytes_of(rows.len() as u32),
                        signal: relay.signal_of(relay.rank()),
                        tag: rank,
                    })?;
                }
            }
        }
        Ok(())
    }

    /// Waits for the puts of each remote rank to which this rank dispatched a token.
    fn await_rows(&self) -> Outcome {
        let has_rows = |&rank: &usize| {
            let experts = self.split.range(rank);
            self.is_remote(rank)
                && self.expert_begin[experts.end] > self.expert_begin[experts.start]
        };
        self.relay
            .present_ranks()
            .filter(has_rows)
            .try_for_each(|rank| self.relay.await_puts(rank, self.all.groups))
    }

    /// The row that came back for an entry of `slot_source`.
    fn row_of(&self, route: u32) -> Address {
        let expert = (route >> 16) as usize;
        let index = self.expert_begin[expert] + (route & 0xffff);
        if self.is_remote(self.split.part_of(expert)) {
            self.all.internode.wire + self.returned_offset(index)
        } else {
            self.relay.returned_rows(self.relay.local_rank()) + self.bytes_of(index)
        }
    }
}
