//! The twins of `cuda/internode/entry.cu` and `refuse.cu`.

use ferry_core::EvenSplit;
use ferry_core::abi::{self, Address, CallHeader};

use super::fabric::{Fabric, Table};
use crate::call::{Call, Outcome};
use crate::memory::{Memory, field};
use crate::plan::record_totals;
use crate::routing::Tiles;

pub const ENTERED: Table = |state| field!(state, InternodeState.entered);

pub fn refuse(memory: Memory, args: &abi::InternodeRefuseArgs) -> Outcome {
    let fabric = Fabric::new(
        Call::new(memory, &args.peers, abi::CallSignature::default(), 0)?,
        &args.internode,
    );
    fabric.refuse();
    fabric
        .forwarders()
        .try_for_each(|end| fabric.send(end, 0, 0, abi::SIGNAL_REFUSAL, abi::TAG_IN_ORDER))
}

pub fn enter(memory: Memory, args: &abi::InternodeEntryArgs) -> Outcome {
    let (plan, operation) = (&args.plan, args.signature.values[abi::FIELD_OPERATION as usize]);
    let has_counts = [abi::OP_COUNT, abi::OP_PLAN].contains(&operation);
    let call =
        Call::new(memory, &args.peers, args.signature, if has_counts { 0 } else { plan.header })?;
    let mut fabric = Fabric::new(call, &args.internode);
    fabric.call.epoch = ENTERED(fabric.state()).at(fabric.local_rank()).get() + 1;
    let split = EvenSplit::new(plan.experts as usize, fabric.ranks());
    let entry = Entry { args, fabric: &fabric, split, has_counts };
    entry.send_call_header()?;
    entry.lay_out()?;

    let messages: Vec<Address> = (fabric.entries.iter())
        .map(|source| entry.lane(source.forwarder as usize, source.lane as usize))
        .collect();
    let (masked, mut most_tokens) = (fabric.masked(), 0);
    for (source, &message) in messages.iter().enumerate() {
        if masked.has(source) {
            entry.check_nothing_goes_to(source)?;
            continue;
        }
        let theirs: CallHeader = memory.place(message).get();
        fabric.agree(source, &theirs.signature)?;
        most_tokens = theirs.tokens.max(most_tokens);
    }
    if has_counts {
        let count = |index: usize| {
            messages.iter().enumerate().map(move |(source, &message)| match masked.has(source) {
                true => 0,
                false => memory.entry::<u32>(message + u64::from(abi::CALL_HEADER_BYTES), index),
            })
        };
        let first = entry.first_expert_count(fabric.local_rank());
        let experts = (0..split.range(fabric.rank()).len()).map(|local| count(first + local).sum());
        record_totals(&fabric, plan, &count(fabric.local_rank()).collect::<Vec<_>>(), experts)?;
    }
    if args.round_tokens == 0 {
        return fabric.await_all_completed();
    }
    field!(fabric.state(), InternodeState.schedule.rounds)
        .set(most_tokens.div_ceil(args.round_tokens));
    Ok(())
}

struct Entry<'a> {
    args: &'a abi::InternodeEntryArgs,
    fabric: &'a Fabric<'a>,
    split: EvenSplit,
    has_counts: bool,
}

impl Entry<'_> {
    fn parity(&self) -> u32 {
        (self.fabric.epoch % 2) as u32
    }

    fn wire_offset(&self) -> u64 {
        u64::from(self.parity()) * self.args.internode.entry_bytes
    }

    fn lane(&self, local_rank: usize, lane: usize) -> Address {
        let internode = &self.args.internode;
        let index = u64::from(self.parity() * internode.lanes) + lane as u64;
        self.args.peers.windows[local_rank]
            + internode.entries_offset
            + index * internode.entry_bytes
    }

    fn first_expert_count(&self, local_rank: usize) -> usize {
        self.args.internode.max_node_size as usize + local_rank * self.split.largest()
    }

    fn bytes_for(&self, local_ranks: usize) -> u64 {
        let words = if self.has_counts { self.first_expert_count(local_ranks) } else { 0 };
        u64::from(abi::CALL_HEADER_BYTES) + 4 * words as u64
    }

    fn check_nothing_goes_to(&self, rank: usize) -> Outcome {
        let (fabric, plan) = (self.fabric, &self.args.plan);
        let address = if self.has_counts { self.args.tiles } else { plan.tiles };
        let tiles = || Tiles::new(fabric.memory, address, plan.tokens, fabric.ranks());
        if address != 0 && tiles().before(plan.tokens as usize, rank) != 0 {
            return Err(fabric.fail(abi::FAULT_STALE, rank, 0, 0));
        }
        Ok(())
    }

    fn send_call_header(&self) -> Outcome {
        let (fabric, tokens) = (self.fabric, self.args.plan.tokens);
        for node in fabric.nodes {
            let end = Fabric::end_towards(node);
            let to = end.map_or(self.lane(fabric.local_rank(), 0), |end| {
                fabric.wire(end, self.wire_offset())
            });
            let bytes = self.bytes_for(node.size as usize);
            fabric.memory.place(to).set(CallHeader {
                signature: fabric.signature,
                tokens,
                reserved: 0,
                bytes,
            });
            if self.has_counts {
                self.write_counts(to + u64::from(abi::CALL_HEADER_BYTES), node);
            }
            if let Some(end) = end {
                fabric.send(
                    end,
                    self.wire_offset(),
                    bytes,
                    abi::SIGNAL_ENTRY + self.parity(),
                    0,
                )?;
            }
        }
        Ok(())
    }

    fn write_counts(&self, to: Address, node: &abi::NodeEntry) {
        let (memory, plan) = (self.fabric.memory, &self.args.plan);
        let tiles = Tiles::new(memory, self.args.tiles, plan.tokens, self.fabric.ranks());
        let per_expert: &[u32] = memory.read(self.args.tokens_per_expert, plan.experts as usize);
        let counts: &mut [u32] = memory.write(to, self.first_expert_count(node.size as usize));
        for (local_rank, rank) in self.fabric.ranks_of(node).enumerate() {
            counts[local_rank] = tiles.before(tiles.tokens, rank) as u32;
            let theirs = &per_expert[self.split.range(rank)];
            counts[self.first_expert_count(local_rank)..][..theirs.len()].copy_from_slice(theirs);
        }
    }

    fn lay_out(&self) -> Outcome {
        let fabric = self.fabric;
        let signal = abi::SIGNAL_ENTRY + self.parity();
        let call_headers = fabric.puts(fabric.sources(), signal, fabric.epoch.div_ceil(2));
        fabric.await_all(call_headers, |rank| fabric.has_refused(rank))?;
        for (lane, end) in (1..).zip(fabric.sources()) {
            let from = fabric.wire(end, self.wire_offset());
            fabric.copy(
                self.lane(fabric.local_rank(), lane),
                from,
                self.bytes_for(fabric.local_ranks()),
            );
        }
        fabric.tell_local_ranks(ENTERED, fabric.epoch);
        fabric.await_all(fabric.entries_of(ENTERED, fabric.epoch), |rank| fabric.has_refused(rank))
    }
}
