//! The twin of `cuda/intranode/channel.cuh`: how a normal-mode call begins, and its steps. It uses
//! only the mailboxes of channel 0, and keeps the descriptors instead of passing them to a
//! callback.

use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;

use ferry_core::abi::{self, Address, Descriptor, Mailbox};

use crate::call::{Call, Outcome};
use crate::memory::{Memory, Place, field};
use crate::routing::Tiles;
use crate::wait::Awaited;

/// A normal-mode call on one node.
pub struct Channel<'a> {
    call: Call<'a>,
    /// By peer: what this rank told it, and what it told this rank. They are empty before the exchange.
    pub ours: Vec<Descriptor>,
    pub theirs: Vec<Descriptor>,
}

impl<'a> Deref for Channel<'a> {
    type Target = Call<'a>;

    fn deref(&self) -> &Call<'a> {
        &self.call
    }
}

impl<'a> Channel<'a> {
    /// Gives the call its epoch. The call takes place only once it publishes its descriptors.
    pub fn begin(mut call: Call<'a>) -> Self {
        call.epoch = field!(call.own(), WindowHeader.epochs).at(0).get() + 1;
        Self { call, ours: Vec::new(), theirs: Vec::new() }
    }

    /// Sends each peer the descriptor that `describe` gives. That also publishes what this rank has
    /// written to eager buffers.
    pub fn publish(&mut self, describe: impl Fn(usize) -> Descriptor) {
        field!(self.own(), WindowHeader.epochs).at(0).set(self.epoch);
        self.ours = (0..self.ranks())
            .map(|peer| Descriptor { signature: self.signature, ..describe(peer) })
            .collect();
        for peer in self.present_ranks() {
            let out = self.outbox(peer);
            self.descriptor(out).set(self.ours[peer]);
            field!(out, Mailbox.filled).atomic().store(0, Relaxed);
            field!(out, Mailbox.freed).atomic().store(0, Relaxed);
            self.signal(peer, field!(out, Mailbox.epoch), self.epoch);
        }
    }

    /// Publishes this rank's descriptors, waits for those of the peers, and checks the signatures.
    pub fn exchange(&mut self, describe: impl Fn(usize) -> Descriptor) -> Outcome {
        self.publish(describe);
        self.await_entries(|peer| field!(self.inbox(peer), Mailbox.epoch))?;
        self.theirs = vec![Descriptor::default(); self.ranks()];
        for peer in 0..self.ranks() {
            if !self.masked().has(peer) {
                self.theirs[peer] = self.descriptor(self.inbox(peer)).get();
                self.agree(peer, &self.theirs[peer].signature)?;
            } else if self.ours[peer].sent_rows != 0 {
                return Err(self.fail(abi::FAULT_STALE, peer, 0, 0));
            }
        }
        Ok(())
    }

    /// The exchange of a call that follows `plan`. `rest` has the fields that are the same for all
    /// peers.
    pub fn follow(&mut self, plan: &abi::PlanView, rest: Descriptor) -> Outcome {
        let tiles = Tiles::new(self.memory, plan.tiles, plan.tokens, self.ranks());
        let source_end: &[u32] = self.memory.read(plan.source_end, self.ranks());
        self.exchange(|peer| Descriptor {
            held_begin: peer.checked_sub(1).map_or(0, |before| source_end[before]),
            ..sent_to(&tiles, peer, rest)
        })
    }

    fn descriptor(&self, mailbox: Place<Mailbox>) -> Place<Descriptor> {
        field!(mailbox, Mailbox.descriptors).at(self.epoch as usize % 2)
    }

    pub fn inbox(&self, peer: usize) -> Place<Mailbox> {
        field!(self.own(), WindowHeader.mailboxes).at(0).at(peer)
    }

    pub fn outbox(&self, peer: usize) -> Place<Mailbox> {
        field!(self.window(peer), WindowHeader.mailboxes).at(0).at(self.rank())
    }

    /// The most tokens that any rank has.
    pub fn most_tokens(&self) -> u32 {
        self.theirs.iter().map(|theirs| theirs.tokens).max().unwrap_or(0)
    }

    /// Rounds of `round_tokens` that the rank with the most tokens needs.
    pub fn rounds(&self, round_tokens: usize) -> usize {
        (self.most_tokens() as usize).div_ceil(round_tokens)
    }

    pub fn announce(&self, step: usize) {
        for peer in self.present_ranks() {
            self.signal(peer, field!(self.outbox(peer), Mailbox.step), self.step_value(step));
        }
    }

    pub fn await_step(&self, step: usize) -> Outcome {
        let value = self.step_value(step);
        let of = |rank| Awaited { rank, signal: field!(self.inbox(rank), Mailbox.step), value };
        self.await_all(self.present_ranks().map(of), |_| false)
    }

    /// A barrier of all ranks. Steps count from 1 in each call.
    pub fn take_step(&self, step: usize) -> Outcome {
        self.announce(step);
        self.await_step(step)
    }

    fn step_value(&self, step: usize) -> u64 {
        self.epoch << 24 | step as u64
    }
}

/// The start of the normal-mode staging of `rank`.
pub fn staging(peers: &abi::Peers, rank: usize) -> Address {
    peers.windows[rank] + u64::from(peers.staging_offset)
}

/// The descriptor `rest`, completed with the tokens that this rank sends to `peer`.
pub fn sent_to(tiles: &Tiles, peer: usize, rest: Descriptor) -> Descriptor {
    let rows = tiles.before(tiles.tokens, peer) as u32;
    Descriptor { tokens: tiles.tokens as u32, sent_rows: rows, sent_end: rows, ..rest }
}

/// The tokens of round `round`, of a rank that has `tokens`.
pub fn round_of(tokens: u32, round: usize, length: usize) -> std::ops::Range<usize> {
    (tokens as usize).min(round * length)..(tokens as usize).min((round + 1) * length)
}

/// The twin of `cuda/intranode/barrier.cu`.
pub fn barrier(memory: Memory, args: &abi::BarrierArgs) -> Outcome {
    let mut channel = Channel::begin(Call::new(memory, &args.peers, args.signature, 0)?);
    channel.exchange(|_| Descriptor::default())?;
    channel.take_step(1)
}
