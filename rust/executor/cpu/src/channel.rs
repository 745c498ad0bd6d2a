//! The twin of `cuda/intranode/channel.cuh`: how a normal-mode call begins, and its steps. It uses
//! only the mailboxes of channel 0, and keeps the descriptors instead of passing them to a
//! callback.

use std::ops::Deref;

use ferry_core::abi::{self, Address, Descriptor, Mailbox};

use crate::call::{Call, Outcome};
use crate::memory::{Memory, Place, field};
use crate::routing::Tiles;
use crate::wait::Awaited;

/// A call that all ranks have entered with the same signature.
pub struct Channel<'a> {
    call: Call<'a>,
    /// By peer: what this rank told it, and what it told this rank.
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
    /// Sends each peer the descriptor that `describe` gives, waits for theirs, and checks the
    /// signatures.
    pub fn enter(mut call: Call<'a>, describe: impl Fn(usize) -> Descriptor) -> Outcome<Self> {
        let epochs = field!(call.own(), WindowHeader.epochs).at(0);
        call.epoch = epochs.get() + 1;
        epochs.set(call.epoch);
        let ours = (0..call.ranks())
            .map(|peer| Descriptor { signature: call.signature, ..describe(peer) });
        let mut channel = Self { ours: ours.collect(), theirs: Vec::new(), call };
        for peer in channel.present_ranks() {
            let out = channel.outbox(peer);
            field!(out, Mailbox.descriptor).set(channel.ours[peer]);
            field!(out, Mailbox.filled).set(0);
            field!(out, Mailbox.freed).set(0);
            channel.signal(peer, field!(out, Mailbox.epoch), channel.epoch);
        }
        channel.await_entries(|peer| field!(channel.inbox(peer), Mailbox.epoch))?;
        for peer in 0..channel.ranks() {
            let theirs = field!(channel.inbox(peer), Mailbox.descriptor).get();
            if !channel.masked().has(peer) {
                channel.agree(peer, &theirs.signature)?;
            } else if channel.ours[peer].sent_rows != 0 {
                return Err(channel.fail(abi::FAULT_STALE, peer, 0, 0));
            }
            channel.theirs.push(theirs);
        }
        Ok(channel)
    }

    /// Enters a call that follows `plan`. `rest` has the fields that are the same for all peers.
    pub fn follow(call: Call<'a>, plan: &abi::PlanView, rest: Descriptor) -> Outcome<Self> {
        let tiles = Tiles::new(call.memory, plan.tiles, plan.tokens, call.ranks());
        let source_end: &[u32] = call.memory.read(plan.source_end, call.ranks());
        Self::enter(call, |peer| Descriptor {
            held_begin: peer.checked_sub(1).map_or(0, |before| source_end[before]),
            ..sent_to(&tiles, peer, rest)
        })
    }

    pub fn inbox(&self, peer: usize) -> Place<Mailbox> {
        field!(self.own(), WindowHeader.mailboxes).at(0).at(peer)
    }

    pub fn outbox(&self, peer: usize) -> Place<Mailbox> {
        field!(self.window(peer), WindowHeader.mailboxes).at(0).at(self.rank())
    }

    /// Rounds of `round_tokens` that the rank with the most tokens needs.
    pub fn rounds(&self, round_tokens: usize) -> usize {
        let most = self.theirs.iter().map(|theirs| theirs.tokens).max().unwrap_or(0);
        (most as usize).div_ceil(round_tokens)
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
    let call = Call::new(memory, &args.peers, args.signature, 0)?;
    Channel::enter(call, |_| Descriptor::default())?.take_step(1)
}
