//! The twin of `cuda/internode/relay.cuh`: the exchange of messages in a low-latency call.
//!
//! The kernel waits for all of its sources' messages before it copies any. The twin copies each as
//! it arrives, and checks the signatures itself. A plain "slot" here is a low-latency slot.

use std::ops::Deref;
use std::sync::atomic::Ordering::Acquire;
use std::time::Instant;

use ferry_core::abi::{self, Address, CallHeader};

use super::network::{Network, Table};
use crate::call::{Call, Outcome};
use crate::low_latency::begin_call;
use crate::memory::{Memory, Place, field};
use crate::wait::Awaited;

const SENT: Table = |state| field!(state, InternodeState.sent);
const FORWARDED: Table = |state| field!(state, InternodeState.forwarded);

pub struct Relay<'a> {
    network: Network<'a>,
    args: &'a abi::LowLatencyCall,
}

impl<'a> Deref for Relay<'a> {
    type Target = Network<'a>;

    fn deref(&self) -> &Network<'a> {
        &self.network
    }
}

impl<'a> Relay<'a> {
    /// Finds the call's epoch, and checks that the call may go on.
    pub fn begin(
        memory: Memory,
        args: &'a abi::LowLatencyCall,
        internode: &'a abi::Internode,
        plan_header: Address,
    ) -> Outcome<Self> {
        let mut network =
            Network::new(Call::new(memory, &args.peers, args.signature, plan_header)?, internode);
        let sent = SENT(network.state()).at(network.local_rank()).get();
        begin_call(&mut network.call, args, sent)?;
        Ok(Self { network, args })
    }

    pub fn runs(&self, half: u32) -> bool {
        self.args.halves & half != 0
    }

    pub fn slot(&self) -> usize {
        self.slot_of(self.epoch)
    }

    /// Where this rank writes its message for `node`.
    pub fn outgoing(&self, node: &abi::NodeInfo) -> Address {
        match Network::connection_to(node) {
            Some(connection) => self.wire(connection, self.wire_offset(self.slot())),
            None => self.source_slot_in(self.local_rank(), self.slot(), 0),
        }
    }

    /// The message in one of this rank's own source slots.
    pub fn message_in(&self, source_slot: usize) -> Address {
        self.source_slot_in(self.local_rank(), self.slot(), source_slot)
    }

    /// Where the rows that return in this call begin in a rank's wire memory.
    pub fn returns_offset(&self) -> u64 {
        self.internode.returns_offset + self.slot() as u64 * self.internode.returns_bytes
    }

    /// The signal that `sender` raises with the rows that it returns.
    pub fn signal_of(&self, sender: usize) -> u32 {
        self.internode.return_signals + (self.slot() * self.ranks() + sender) as u32
    }

    /// Waits until the next outgoing buffer is free, and lets `fill` put from its offset.
    pub fn with_outgoing_buffer(&self, fill: impl FnOnce(u64) -> Outcome) -> Outcome {
        let state = self.state();
        let buffer = field!(state, InternodeState.combines).add(1) % 2;
        let until = field!(state, InternodeState.outgoing_until).at(buffer as usize);
        self.await_completed(until.get())?;
        fill(self.internode.outgoing_offset + buffer * self.internode.outgoing_bytes)?;
        until.set(field!(state, InternodeState.commands).get());
        Ok(())
    }

    /// Waits for the `puts` with which `sender` returns rows.
    pub fn await_puts(&self, sender: usize, puts: u32) -> Outcome {
        let due = field!(self.state(), InternodeState.returns_due).at(self.slot()).at(sender);
        let start = Instant::now();
        self.await_signal(
            sender,
            self.signal_place(self.signal_of(sender)),
            due.add(puts as usize),
        )?;
        self.add_wait(sender, start.elapsed().as_nanos() as u64);
        Ok(())
    }

    /// Where the ranks of this node store the rows that a combine returns to `local_rank`.
    pub fn returned_rows(&self, local_rank: usize) -> Address {
        self.source_slot_in(local_rank, self.slot(), self.internode.source_slots as usize)
    }

    /// Writes the header of the message for `node`, and puts the message.
    pub fn send_call_header(&self, node: &abi::NodeInfo, bytes: u64, terms: u32) -> Outcome {
        let call_header =
            CallHeader { signature: self.signature, tokens: self.args.tokens, terms, bytes };
        self.memory.place(self.outgoing(node)).set(call_header);
        let Some(connection) = Network::connection_to(node) else { return Ok(()) };
        let signal = abi::SIGNAL_MESSAGE + self.slot() as u32;
        self.send(connection, self.wire_offset(self.slot()), bytes, signal, 0)
    }

    pub fn finish_send(&self) {
        self.signal_node(SENT, self.epoch);
    }

    /// Forwards all calls up to this one, waits for the node to do the same, and returns where each
    /// rank's message is. For a masked rank that is this rank's own message.
    pub fn await_messages(&self) -> Outcome<Vec<Address>> {
        let start = Instant::now();
        let forwarded = FORWARDED(self.state()).at(self.local_rank()).get();
        (forwarded + 1..=self.epoch).try_for_each(|epoch| self.forward(epoch, start))?;
        let all_forwarded = self.node_signals(FORWARDED, self.epoch);
        self.await_all(all_forwarded, |rank| self.has_refused_to_send(rank, self.epoch))?;
        let waited = start.elapsed().as_nanos() as u64;
        let message = |(source, info): (usize, &abi::RankInfo)| {
            let (forwarder, source_slot) = (info.forwarder as usize, info.source_slot as usize);
            let message = self.source_slot_in(forwarder, self.slot(), source_slot);
            self.agree(source, &self.memory.place::<CallHeader>(message).get().signature)?;
            if source_slot > 0 {
                self.add_wait(
                    source,
                    waited.min(self.source_wait(forwarder, self.slot(), source_slot).get()),
                );
            }
            Ok(message)
        };
        self.rank_infos.iter().enumerate().map(message).collect()
    }

    /// Adds to the time that the call has waited for `peer`, if the caller asked for those times.
    pub fn add_wait(&self, peer: usize, nanoseconds: u64) {
        if self.args.wait_ns != 0 {
            self.memory.place(self.args.wait_ns + 8 * peer as u64).add(nanoseconds as usize);
        }
    }

    fn slot_of(&self, epoch: u64) -> usize {
        (epoch % u64::from(self.args.slots)) as usize
    }

    fn wire_offset(&self, slot: usize) -> u64 {
        let internode = self.internode;
        let rounds = u64::from(abi::WIRE_SLOTS) * internode.wire_slot_bytes;
        2 * internode.entry_bytes + rounds + slot as u64 * internode.message_bytes
    }

    fn source_slot_in(&self, local_rank: usize, slot: usize, source_slot: usize) -> Address {
        let start = self.args.slots_offset + slot as u64 * self.args.slot_bytes;
        self.peers.windows[local_rank] + start + source_slot as u64 * self.internode.message_bytes
    }

    /// The nanoseconds that `local_rank` waited for the message in a source slot.
    fn source_wait(&self, local_rank: usize, slot: usize, source_slot: usize) -> Place<u64> {
        let first = self.source_slot_in(local_rank, slot, self.internode.source_slots as usize)
            + self.internode.returns_bytes;
        self.memory.place(first + 8 * source_slot as u64)
    }

    /// Whether `rank` refused call `epoch`. A rank of this node may refuse a later call between the
    /// halves of this one, so its refusal counts only if it has not sent this call.
    fn has_refused_to_send(&self, rank: usize, epoch: u64) -> bool {
        let abi::RankInfo { source_slot, local_rank, .. } = self.rank_infos[rank];
        self.has_refused(rank)
            && (source_slot != 0
                || SENT(self.state()).at(local_rank as usize).atomic().load(Acquire) < epoch)
    }

    /// Copies the sources' messages of call `epoch` into the window, and tells the node. It watches
    /// all sources at once, so that the wait for a late one is not counted against those after it.
    fn forward(&self, epoch: u64, start: Instant) -> Outcome {
        let slot = self.slot_of(epoch);
        let count = (epoch - 1) / u64::from(self.args.slots) + 1;
        let messages = self.puts(self.sources(), abi::SIGNAL_MESSAGE + slot as u32, count);
        let is_timed = self.args.wait_ns != 0 && epoch == self.epoch;
        let mut late: Vec<Awaited> =
            messages.chain(self.node_signals(SENT, epoch).filter(|_| is_timed)).collect();
        while !late.is_empty() {
            let ranks: Vec<usize> = late.iter().map(|one| one.rank).collect();
            let has_refused = |rank| self.has_refused_to_send(rank, epoch);
            self.await_any(&ranks, || late.iter().any(Awaited::has_come), has_refused)?;
            let waited = start.elapsed().as_nanos() as u64;
            for one in late.extract_if(.., |one| one.has_come()) {
                let source_slot = self.rank_infos[one.rank].source_slot as usize;
                if source_slot == 0 {
                    self.add_wait(one.rank, waited);
                    continue;
                }
                let from =
                    self.wire(self.sources().start + source_slot - 1, self.wire_offset(slot));
                let bytes = self.memory.place::<CallHeader>(from).get().bytes;
                self.copy(
                    self.source_slot_in(self.local_rank(), slot, source_slot),
                    from,
                    bytes.min(self.internode.message_bytes),
                );
                self.source_wait(self.local_rank(), slot, source_slot).set(waited);
            }
        }
        self.signal_node(FORWARDED, epoch);
        Ok(())
    }
}
