//! The twin of `cuda/internode/rounds.cuh`: the rounds of a normal-mode call.
//!
//! One thread runs the stages in the order of the kernel's task list, each as a whole. So there are
//! no tasks to claim, and bitmaps are local values instead of tables in the window.

use std::ops::{Deref, Range};

use ferry_core::abi::{self, Address, Tile};

use super::entry::ENTERED;
use super::network::{Network, Table};
use crate::call::{Call, Outcome};
use crate::memory::{Memory, field};
use crate::routing::Tiles;

pub const FILLED: Table = |state| field!(state, InternodeState.filled);
pub const FREED: Table = |state| field!(state, InternodeState.freed);
pub const WIRE_SLOTS: usize = abi::WIRE_SLOTS as usize;

/// The positions of the set bits, in order.
pub fn set_bits(bits: u32) -> impl Iterator<Item = usize> {
    let rest = std::iter::successors(Some(bits), |bits| Some(bits & bits.wrapping_sub(1)));
    rest.take_while(|&bits| bits != 0).map(|bits| bits.trailing_zeros() as usize)
}

/// A set of a round's tokens, with one `Tile` for each word of 32.
pub struct Bitmap<T>(pub T);

impl Bitmap<Vec<Tile>> {
    pub fn new(words: impl Iterator<Item = u32>) -> Self {
        let tile = |before: &mut u32, bits: u32| {
            *before += bits.count_ones();
            Some(Tile { bits, before: *before - bits.count_ones() })
        };
        Self(words.scan(0, tile).collect())
    }
}

impl<T: AsRef<[Tile]>> Bitmap<T> {
    /// If the token at `offset` in the round is in the set, how many of the set come before it.
    pub fn position(&self, offset: usize) -> Option<usize> {
        let (Tile { bits, before }, bit) = (self.0.as_ref()[offset / 32], 1 << (offset % 32));
        (bits & bit != 0).then(|| (before + (bits & (bit - 1)).count_ones()) as usize)
    }

    pub fn len(&self) -> usize {
        self.0.as_ref().last().map_or(0, |last| (last.before + last.bits.count_ones()) as usize)
    }

    /// The offsets in the round of the set's tokens, in order.
    pub fn offsets(&self) -> impl Iterator<Item = usize> {
        let of_word =
            |(word, tile): (usize, &Tile)| set_bits(tile.bits).map(move |bit| 32 * word + bit);
        self.0.as_ref().iter().enumerate().flat_map(of_word)
    }
}

/// The addresses and waits that dispatch and combine share.
pub struct Rounds<'a> {
    network: Network<'a>,
    pub sizes: &'a abi::Rounds,
    /// The number of rounds, from the entry kernel.
    pub count: usize,
    tiles: Tiles<'a>,
}

impl<'a> Deref for Rounds<'a> {
    type Target = Network<'a>;

    fn deref(&self) -> &Network<'a> {
        &self.network
    }
}

impl<'a> Rounds<'a> {
    /// Takes over from the entry kernel, and fails if that has failed. `tiles` say which of this
    /// rank's `tokens` tokens go to each rank.
    pub fn begin(
        memory: Memory,
        (peers, signature): (&'a abi::Peers, abi::CallSignature),
        (internode, sizes): (&'a abi::Internode, &'a abi::Rounds),
        (tiles, tokens): (Address, u32),
    ) -> Outcome<Self> {
        let mut network = Network::new(Call::new(memory, peers, signature, 0)?, internode);
        network.call.epoch = ENTERED(network.state()).at(network.local_rank()).get();
        let count = field!(network.state(), InternodeState.schedule.rounds).get() as usize;
        Ok(Self {
            tiles: Tiles::new(memory, tiles, tokens, network.ranks()),
            network,
            sizes,
            count,
        })
    }

    /// Calls `stage(index, round)` for each of the three stages of each round. The second stage
    /// trails the first by `lag` rounds.
    pub fn run(&self, lag: u32, mut stage: impl FnMut(usize, usize) -> Outcome) -> Outcome {
        for step in 0..self.count + abi::LAST_LAG as usize {
            for (index, lag) in [0, lag, abi::LAST_LAG].into_iter().enumerate() {
                if let Some(round) =
                    step.checked_sub(lag as usize).filter(|&round| round < self.count)
                {
                    stage(index, round)?;
                }
            }
        }
        self.await_all_completed()
    }

    /// The tokens of each rank in one round.
    pub fn round_tokens(&self) -> usize {
        self.sizes.tokens as usize
    }

    pub fn words(&self) -> usize {
        self.sizes.words as usize
    }

    pub fn record(&self, first: Address, index: usize) -> Address {
        first + index as u64 * u64::from(self.sizes.record_bytes)
    }

    pub fn wire_slot(&self, connection: usize, round: usize) -> Address {
        self.wire(connection, self.wire_slot_offset(round))
    }

    /// Puts the first `bytes` of the round's wire slot.
    pub fn put_wire_slot(&self, connection: usize, round: usize, bytes: u64) -> Outcome {
        self.send(connection, self.wire_slot_offset(round), bytes, Self::signal_of(round), 0)
    }

    /// Waits for one more put for the round's wire slot on each of `connections`: a message or an
    /// acknowledgement.
    pub fn await_wire_slots(&self, connections: Range<usize>, round: usize) -> Outcome {
        let awaited =
            field!(self.state(), InternodeState.awaited).at(usize::from(connections.start != 0));
        let count = awaited.at(round % WIRE_SLOTS).add(1);
        self.await_all(self.puts(connections, Self::signal_of(round), count), |_| false)
    }

    /// Waits until the peers have acknowledged the previous messages in the round's wire slots.
    pub fn await_free_wire_slots(&self, connections: Range<usize>, round: usize) -> Outcome {
        if round < WIRE_SLOTS { Ok(()) } else { self.await_wire_slots(connections, round) }
    }

    /// Acknowledges the round's messages, if this call will reuse their wire slots.
    pub fn free_wire_slots(&self, connections: Range<usize>, round: usize) -> Outcome {
        connections
            .filter(|_| round + WIRE_SLOTS < self.count)
            .try_for_each(|connection| self.put_wire_slot(connection, round, 0))
    }

    /// Tells the node that this rank has filled or freed the first `count` rounds.
    pub fn announce(&self, table: Table, count: usize) {
        self.signal_node(table, self.epoch << 24 | count as u64);
    }

    /// Waits until every rank of the node has announced `count` rounds.
    pub fn await_local_ranks(&self, table: Table, count: usize) -> Outcome {
        if count == 0 {
            return Ok(());
        }
        self.await_all(self.node_signals(table, self.epoch << 24 | count as u64), |_| false)
    }

    /// Which of this rank's tokens in one word of a round go to `rank`, with the word's first token
    /// as bit 0.
    pub fn sent_to(&self, round: usize, word: usize, rank: usize) -> Tile {
        let first = round * self.round_tokens() + 32 * word;
        if first >= self.tiles.tokens {
            return Tile::default();
        }
        let bits = self.tiles.all[first / 32 * self.ranks() + rank].bits >> (first % 32);
        let before = self.tiles.before(first, rank) as u32;
        Tile { bits: bits & u32::MAX >> (32 - self.round_tokens().min(32)), before }
    }

    /// For each node: which of this rank's tokens in a round go to any of its ranks.
    pub fn sent_to_nodes(&self, round: usize) -> Vec<Bitmap<Vec<Tile>>> {
        let bits = |node, word| {
            self.ranks_of(node).fold(0, |bits, rank| bits | self.sent_to(round, word, rank).bits)
        };
        self.nodes
            .iter()
            .map(|node| Bitmap::new((0..self.words()).map(|word| bits(node, word))))
            .collect()
    }

    fn wire_slot_offset(&self, round: usize) -> u64 {
        2 * self.internode.entry_bytes
            + (round % WIRE_SLOTS) as u64 * self.internode.wire_slot_bytes
    }

    fn signal_of(round: usize) -> u32 {
        abi::SIGNAL_ROUND + (round % WIRE_SLOTS) as u32
    }
}
