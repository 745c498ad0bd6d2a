//! The beginning and the steps of a normal-mode call, as in `cuda/intranode/channel.cuh`.

use std::ops::Deref;

use ferry_core::abi::{self, Address, Descriptor, Mailbox};

use crate::call::{Call, Outcome};
use crate::memory::{Memory, Place, field};
use crate::routing::Tiles;
use crate::wait::Awaited;

/// A call that all ranks have entered on the same terms.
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
    pub fn enter(mut call: Call<'a>, describe: impl Fn(usize) -> Descriptor) -> Outcome<Self> {
        let epochs = field!(call.own(), WindowHeader.epochs).at(0);
        call.epoch = epochs.get() + 1;
        epochs.set(call.epoch);
        let ours = (0..call.ranks())
            .map(|peer| Descriptor { signature: call.signature, ..describe(peer) });
        let mut channel = Self { ours: ours.collect(), theirs: Vec::new(), call };
        for peer in channel.turns() {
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
        for peer in self.turns() {
            self.signal(peer, field!(self.outbox(peer), Mailbox.step), self.step_value(step));
        }
    }

    pub fn await_step(&self, step: usize) -> Outcome {
        let value = self.step_value(step);
        let of = |rank| Awaited { rank, signal: field!(self.inbox(rank), Mailbox.step), value };
        self.await_all(self.turns().map(of), |_| false)
    }

    /// A barrier. Steps count from 1.
    pub fn take_step(&self, step: usize) -> Outcome {
        self.announce(step);
        self.await_step(step)
    }

    fn step_value(&self, step: usize) -> u64 {
        self.epoch << 24 | step as u64
    }
}

/// The start of the normal-mode staging of `owner`.
pub fn staging(peers: &abi::Peers, owner: usize) -> Address {
    peers.windows[owner] + u64::from(peers.staging_offset)
}

/// `rest`, with what this rank sends to `peer`.
pub fn sent_to(tiles: &Tiles, peer: usize, rest: Descriptor) -> Descriptor {
    let rows = tiles.before(tiles.tokens, peer) as u32;
    Descriptor { tokens: tiles.tokens as u32, sent_rows: rows, sent_end: rows, ..rest }
}

/// The tokens of round `round`, of a rank that has `tokens`.
pub fn round_of(tokens: u32, round: usize, length: usize) -> std::ops::Range<usize> {
    (tokens as usize).min(round * length)..(tokens as usize).min((round + 1) * length)
}

pub fn barrier(memory: Memory, args: &abi::BarrierArgs) -> Outcome {
    let call = Call::new(memory, &args.peers, args.signature, 0)?;
    Channel::enter(call, |_| Descriptor::default())?.take_step(1)
}
