//! The twin of `cuda/internode/rounds.cuh`. One thread takes the tasks in the list's order.

use std::ops::{Deref, Range};

use ferry_core::abi::{self, Address, Tile};

use super::entry::ENTERED;
use super::network::{Network, Table};
use crate::call::{Call, Outcome};
use crate::memory::{Memory, field};
use crate::routing::Tiles;

pub const FILLED: Table = |state| field!(state, InternodeState.filled);
pub const FREED: Table = |state| field!(state, InternodeState.freed);
pub const SLOTS: usize = abi::WIRE_SLOTS as usize;

/// Which of a round's tokens are meant, by word.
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
    /// How many come before the token at `offset` in the round, if that one is meant.
    pub fn position(&self, offset: usize) -> Option<usize> {
        let (Tile { bits, before }, bit) = (self.0.as_ref()[offset / 32], 1 << (offset % 32));
        (bits & bit != 0).then(|| (before + (bits & (bit - 1)).count_ones()) as usize)
    }

    pub fn len(&self) -> usize {
        self.0.as_ref().last().map_or(0, |last| (last.before + last.bits.count_ones()) as usize)
    }

    /// The offsets of the tokens, in order.
    pub fn offsets(&self) -> impl Iterator<Item = usize> {
        let of_word = |(word, tile): (usize, &Tile)| {
            let rest =
                std::iter::successors(Some(tile.bits), |bits| Some(bits & bits.wrapping_sub(1)));
            rest.take_while(|&bits| bits != 0)
                .map(move |bits| 32 * word + bits.trailing_zeros() as usize)
        };
        self.0.as_ref().iter().enumerate().flat_map(of_word)
    }
}

pub struct Rounds<'a> {
    network: Network<'a>,
    pub sizes: &'a abi::Rounds,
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
    /// Fails if the entry kernel has. `tiles` are for `tokens` tokens.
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

    /// Calls `stage(index, round)` for all of both. The middle stage follows the first by `lag`.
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

    pub fn length(&self) -> usize {
        self.sizes.tokens as usize
    }

    pub fn words(&self) -> usize {
        self.sizes.words as usize
    }

    /// This rank's tokens of a round, as offsets in it.
    pub fn own_offsets(&self, round: usize) -> Range<usize> {
        0..self.tiles.tokens.saturating_sub(round * self.length()).min(self.length())
    }

    pub fn record(&self, first: Address, index: usize) -> Address {
        first + index as u64 * u64::from(self.sizes.record_bytes)
    }

    pub fn wire_slot(&self, connection: usize, round: usize) -> Address {
        self.wire(connection, self.slot_offset(round))
    }

    /// Puts the start of a round's slot.
    pub fn put_wire_slot(&self, connection: usize, round: usize, bytes: u64) -> Outcome {
        self.send(connection, self.slot_offset(round), bytes, Self::signal_of(round), 0)
    }

    /// Waits for the next put for the round's slot on each of `ends`.
    pub fn await_wire_slots(&self, connections: Range<usize>, round: usize) -> Outcome {
        let awaited =
            field!(self.state(), InternodeState.awaited).at(usize::from(connections.start != 0));
        let count = awaited.at(round % SLOTS).add(1);
        self.await_all(self.puts(connections, Self::signal_of(round), count), |_| false)
    }

    pub fn await_free_wire_slots(&self, connections: Range<usize>, round: usize) -> Outcome {
        if round < SLOTS { Ok(()) } else { self.await_wire_slots(connections, round) }
    }

    pub fn free_wire_slots(&self, connections: Range<usize>, round: usize) -> Outcome {
        connections
            .filter(|_| round + SLOTS < self.count)
            .try_for_each(|connection| self.put_wire_slot(connection, round, 0))
    }

    pub fn announce(&self, table: Table, count: usize) {
        self.signal_node(table, self.epoch << 24 | count as u64);
    }

    pub fn await_count(&self, table: Table, count: usize) -> Outcome {
        if count == 0 {
            return Ok(());
        }
        self.await_all(self.node_signals(table, self.epoch << 24 | count as u64), |_| false)
    }

    /// Which of this rank's tokens in one word of a round go to `rank`, from bit 0.
    pub fn sent_to(&self, round: usize, word: usize, rank: usize) -> Tile {
        let first = round * self.length() + 32 * word;
        if first >= self.tiles.tokens {
            return Tile::default();
        }
        let bits = self.tiles.all[first / 32 * self.ranks() + rank].bits >> (first % 32);
        let before = self.tiles.before(first, rank) as u32;
        Tile { bits: bits & u32::MAX >> (32 - self.length().min(32)), before }
    }

    /// The same for any rank of each node.
    pub fn sent_to_nodes(&self, round: usize) -> Vec<Bitmap<Vec<Tile>>> {
        let bits = |node, word| {
            self.ranks_of(node).fold(0, |bits, rank| bits | self.sent_to(round, word, rank).bits)
        };
        self.nodes
            .iter()
            .map(|node| Bitmap::new((0..self.words()).map(|word| bits(node, word))))
            .collect()
    }

    fn slot_offset(&self, round: usize) -> u64 {
        2 * self.internode.entry_bytes + (round % SLOTS) as u64 * self.internode.wire_slot_bytes
    }

    fn signal_of(round: usize) -> u32 {
        abi::SIGNAL_ROUND + (round % SLOTS) as u32
    }
}
