//! The twins of `cuda/internode/entry.cu` and `refuse.cu`.
//!
//! The entry leaves only the number of rounds in the `Schedule`, since a single thread needs no
//! task counters. If no kernel follows, it waits for its puts to complete.

use ferry_core::EvenSplit;
use ferry_core::abi::{self, Address, CallHeader};

use super::network::{Network, Table};
use crate::call::{Call, Outcome};
use crate::memory::{Memory, field};
use crate::plan::record_totals;
use crate::routing::Tiles;

pub const ENTERED: Table = |state| field!(state, InternodeState.entered);

/// Tells the node and the forwarders that this rank has refused a call.
pub fn refuse(memory: Memory, args: &abi::InternodeRefuseArgs) -> Outcome {
    let network = Network::new(
        Call::new(memory, &args.peers, abi::CallSignature::default(), 0)?,
        &args.internode,
    );
    network.refuse();
    network.forwarders().try_for_each(|connection| {
        network.send(connection, 0, 0, abi::SIGNAL_REFUSAL, abi::TAG_IN_ORDER)
    })
}

/// Exchanges entry messages with all ranks, checks their calls, and adds up their counts.
pub fn enter(memory: Memory, args: &abi::InternodeEntryArgs) -> Outcome {
    let (plan, operation) = (&args.plan, args.signature.values[abi::FIELD_OPERATION as usize]);
    let has_counts = [abi::OP_COUNT, abi::OP_PLAN].contains(&operation);
    let call =
        Call::new(memory, &args.peers, args.signature, if has_counts { 0 } else { plan.header })?;
    let mut network = Network::new(call, &args.internode);
    network.call.epoch = ENTERED(network.state()).at(network.local_rank()).get() + 1;
    let split = EvenSplit::new(plan.experts as usize, network.ranks());
    let entry = Entry { args, network: &network, split, has_counts };
    entry.send_call_header()?;
    entry.forward_headers()?;

    let messages: Vec<Address> = (network.rank_infos.iter())
        .map(|source| entry.source_slot_in(source.forwarder as usize, source.source_slot as usize))
        .collect();
    let (masked, mut most_tokens) = (network.masked(), 0);
    for (source, &message) in messages.iter().enumerate() {
        if masked.has(source) {
            entry.check_nothing_goes_to(source)?;
            continue;
        }
        let theirs: CallHeader = memory.place(message).get();
        network.agree(source, &theirs.signature)?;
        most_tokens = theirs.tokens.max(most_tokens);
    }
    if has_counts {
        let count = |index: usize| {
            messages.iter().enumerate().map(move |(source, &message)| match masked.has(source) {
                true => 0,
                false => memory.entry::<u32>(message + u64::from(abi::CALL_HEADER_BYTES), index),
            })
        };
        let first = entry.first_expert_count(network.local_rank());
        let experts =
            (0..split.range(network.rank()).len()).map(|local| count(first + local).sum());
        let source_rows: Vec<u32> = count(network.local_rank()).collect();
        record_totals(&network, plan, &args.expert_copies, &source_rows, experts, 0)?;
    }
    if args.round_tokens == 0 {
        return network.await_all_completed();
    }
    field!(network.state(), InternodeState.schedule.rounds)
        .set(most_tokens.div_ceil(args.round_tokens));
    field!(network.state(), InternodeState.schedule.most_tokens).set(most_tokens);
    Ok(())
}

struct Entry<'a> {
    args: &'a abi::InternodeEntryArgs,
    network: &'a Network<'a>,
    split: EvenSplit,
    has_counts: bool,
}

impl Entry<'_> {
    fn parity(&self) -> u32 {
        (self.network.epoch % 2) as u32
    }

    fn wire_offset(&self) -> u64 {
        u64::from(self.parity()) * self.args.internode.entry_bytes
    }

    /// Where an entry message of this call lies in the window of `local_rank`.
    fn source_slot_in(&self, local_rank: usize, source_slot: usize) -> Address {
        let internode = &self.args.internode;
        let index = u64::from(self.parity() * internode.source_slots) + source_slot as u64;
        self.args.peers.windows[local_rank]
            + internode.entries_offset
            + index * internode.entry_bytes
    }

    /// Where the counts for the experts of `local_rank` begin among the counts of a message.
    fn first_expert_count(&self, local_rank: usize) -> usize {
        self.args.internode.max_node_size as usize + local_rank * self.split.largest()
    }

    fn bytes_for(&self, local_ranks: usize) -> u64 {
        let words = if self.has_counts { self.first_expert_count(local_ranks) } else { 0 };
        u64::from(abi::CALL_HEADER_BYTES) + 4 * words as u64
    }

    /// Fails the call if its layout or plan sends tokens to the masked `rank`.
    fn check_nothing_goes_to(&self, rank: usize) -> Outcome {
        let (network, plan) = (self.network, &self.args.plan);
        let address = if self.has_counts { self.args.tiles } else { plan.tiles };
        let tiles = || Tiles::new(network.memory, address, plan.tokens, network.ranks());
        if address != 0 && tiles().before(plan.tokens as usize, rank) != 0 {
            return Err(network.fail(abi::FAULT_STALE, rank, 0, 0));
        }
        Ok(())
    }

    fn send_call_header(&self) -> Outcome {
        let (network, tokens) = (self.network, self.args.plan.tokens);
        for node in network.nodes {
            let connection = Network::connection_to(node);
            let to = connection
                .map_or(self.source_slot_in(network.local_rank(), 0), |connection| {
                    network.wire(connection, self.wire_offset())
                });
            let bytes = self.bytes_for(node.size as usize);
            network.memory.place(to).set(CallHeader {
                signature: network.signature,
                tokens,
                terms: 0,
                bytes,
            });
            if self.has_counts {
                self.write_counts(to + u64::from(abi::CALL_HEADER_BYTES), node);
            }
            if let Some(connection) = connection {
                network.send(
                    connection,
                    self.wire_offset(),
                    bytes,
                    abi::SIGNAL_ENTRY + self.parity(),
                    0,
                )?;
            }
        }
        Ok(())
    }

    fn write_counts(&self, to: Address, node: &abi::NodeInfo) {
        let (memory, plan) = (self.network.memory, &self.args.plan);
        let tiles = Tiles::new(memory, self.args.tiles, plan.tokens, self.network.ranks());
        let per_expert: &[u32] = memory.read(self.args.tokens_per_expert, plan.experts as usize);
        let counts: &mut [u32] = memory.write(to, self.first_expert_count(node.size as usize));
        for (local_rank, rank) in self.network.ranks_of(node).enumerate() {
            counts[local_rank] = tiles.before(tiles.tokens, rank) as u32;
            let theirs = &per_expert[self.split.range(rank)];
            counts[self.first_expert_count(local_rank)..][..theirs.len()].copy_from_slice(theirs);
        }
    }

    /// Copies the sources' messages into the window, and waits for the node to do the same.
    fn forward_headers(&self) -> Outcome {
        let network = self.network;
        let signal = abi::SIGNAL_ENTRY + self.parity();
        let call_headers = network.puts(network.sources(), signal, network.epoch.div_ceil(2));
        network.await_all(call_headers, |rank| network.has_refused(rank))?;
        for (source_slot, connection) in (1..).zip(network.sources()) {
            let from = network.wire(connection, self.wire_offset());
            network.copy(
                self.source_slot_in(network.local_rank(), source_slot),
                from,
                self.bytes_for(network.local_ranks()),
            );
        }
        network.signal_node(ENTERED, network.epoch);
        network.await_all(network.node_signals(ENTERED, network.epoch), |rank| {
            network.has_refused(rank)
        })
    }
}
