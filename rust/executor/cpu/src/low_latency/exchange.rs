//! The twin of `cuda/low_latency/exchange.cuh`, which has the protocol. In this file a slot is
//! always a low-latency slot. With one block a rank has one flag in each mailbox, and a receiver
//! reads the call header only after that flag.

use std::ops::Deref;
use std::sync::atomic::Ordering::Acquire;
use std::time::Instant;

use ferry_core::abi::{self, Address, LowLatencyMailbox};

use crate::call::{Call, Outcome};
use crate::memory::{Memory, Place, field};

/// What a receive half keeps of a peer's call header.
pub struct Sender {
    pub tokens: usize,
    /// Where the peer's lent (zero-copy) rows are in its window, or 0.
    pub rows_offset: u64,
}

/// A low-latency call on one node.
pub struct Exchange<'a> {
    call: Call<'a>,
    args: &'a abi::LowLatencyCall,
    slot: usize,
}

impl<'a> Deref for Exchange<'a> {
    type Target = Call<'a>;

    fn deref(&self) -> &Call<'a> {
        &self.call
    }
}

/// Gives `call` its epoch, and records that its halves have run. It fails if a send exceeds the
/// calls in flight, or if a receive is repeated.
///
/// `sent` is the number of calls sent so far.
pub fn begin_call(call: &mut Call, args: &abi::LowLatencyCall, sent: u64) -> Outcome {
    let received = field!(call.own(), WindowHeader.low_latency_received).at(0);
    let sends = args.halves & abi::HALF_SEND != 0;
    let receipt = call.memory.place::<abi::SendReceipt>(args.receipt);
    call.epoch = if sends { sent + 1 } else { receipt.get().epoch };
    let (epoch, slots) = (call.epoch, u64::from(args.slots));
    let in_flight = slots / 2;
    let last_received = |epoch: u64| received.at((epoch % slots) as usize);

    let out_of_order = if sends {
        last_received(epoch + in_flight).get() + in_flight < epoch
    } else {
        last_received(epoch).get() >= epoch
    };
    if out_of_order {
        return Err(call.fail(abi::FAULT_OUT_OF_TURN, call.rank(), in_flight, 0));
    }
    let refusals = &mut call.signature.values[abi::FIELD_REFUSALS as usize];
    if sends {
        receipt.set(abi::SendReceipt { epoch, refusals: *refusals, reserved: 0 });
    } else {
        *refusals = receipt.get().refusals;
    }
    if args.halves & abi::HALF_RECEIVE != 0 {
        last_received(epoch).set(epoch);
    }
    Ok(())
}

impl<'a> Exchange<'a> {
    pub fn begin(
        memory: Memory,
        args: &'a abi::LowLatencyCall,
        plan_header: Address,
    ) -> Outcome<Self> {
        let mut call = Call::new(memory, &args.peers, args.signature, plan_header)?;
        let epochs = field!(call.own(), WindowHeader.low_latency_epochs).at(0);
        begin_call(&mut call, args, epochs.get())?;
        epochs.set(epochs.get().max(call.epoch));
        Ok(Self { slot: (call.epoch % u64::from(args.slots)) as usize, call, args })
    }

    pub fn runs(&self, half: u32) -> bool {
        self.args.halves & half != 0
    }

    /// This call's slot in the window of `rank`.
    pub fn slot(&self, rank: usize) -> Address {
        self.peers.windows[rank] + self.args.slots_offset + self.slot as u64 * self.args.slot_bytes
    }

    fn mailbox(&self, receiver: usize, sender: usize) -> Place<LowLatencyMailbox> {
        field!(self.window(receiver), WindowHeader.low_latency).at(self.slot).at(sender)
    }

    /// Sends every rank the call header, and publishes what the send half wrote.
    pub fn finish_send(&self, rows_offset: u64) {
        let rest = [self.args.tokens, rows_offset as u32, (rows_offset >> 32) as u32];
        for peer in self.present_ranks() {
            let out = self.mailbox(peer, self.rank());
            for (index, word) in self.signature.values.into_iter().chain(rest).enumerate() {
                field!(out, LowLatencyMailbox.call_header)
                    .at(index)
                    .set(self.epoch << 32 | u64::from(word));
            }
            self.signal(peer, field!(out, LowLatencyMailbox.sent).at(0), self.epoch);
        }
    }

    /// Waits for every rank's send half, and checks its signature.
    pub fn await_senders(&self) -> Outcome<Vec<Sender>> {
        let sent = |peer| field!(self.mailbox(self.rank(), peer), LowLatencyMailbox.sent).at(0);
        if self.args.wait_ns != 0 {
            self.time_arrivals(sent)?;
        }
        self.await_entries(sent)?;
        let sender = |peer| {
            if self.masked().has(peer) {
                return Ok(Sender { tokens: 0, rows_offset: 0 });
            }
            let mailbox = self.mailbox(self.rank(), peer);
            let words =
                field!(mailbox, LowLatencyMailbox.call_header).get().map(|word| word as u32);
            let [values @ .., tokens, low, high] = words;
            self.agree(peer, &abi::CallSignature { values, reserved: 0 })?;
            Ok(Sender {
                tokens: tokens as usize,
                rows_offset: u64::from(high) << 32 | u64::from(low),
            })
        };
        (0..self.ranks()).map(sender).collect()
    }

    /// Adds the wait for each peer to `wait_ns`. It watches all at once, so that a late peer's
    /// delay is not charged to those after it.
    fn time_arrivals(&self, sent: impl Fn(usize) -> Place<u64>) -> Outcome {
        let wait_ns: &mut [u64] = self.memory.write(self.args.wait_ns, self.ranks());
        let start = Instant::now();
        let has_come = |&peer: &usize| sent(peer).atomic().load(Acquire) >= self.epoch;
        let mut late: Vec<usize> = self.present_ranks().collect();
        while !late.is_empty() {
            self.await_any(
                &late,
                || late.iter().any(has_come),
                |peer| self.has_refused_more(peer),
            )?;
            let waited = start.elapsed().as_nanos() as u64;
            for peer in late.extract_if(.., |peer| has_come(peer)) {
                wait_ns[peer] = wait_ns[peer].wrapping_add(waited);
            }
        }
        Ok(())
    }
}
