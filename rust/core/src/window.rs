//! The layout of a rank's window: the memory that the other ranks of its node map.

use std::ops::Range;

use crate::abi;
use crate::error::{Error, Result};
use crate::wire::WireLayout;

/// The least normal-mode staging that a group can have.
pub const MIN_STAGING_BYTES: usize = 64 << 10;

/// Every part of a window starts on a multiple of this.
const ALIGNMENT: usize = 4096;

/// The byte ranges of a window's parts. They follow its `abi::WindowHeader` and, if the group has
/// several nodes, the tables of its [`WireLayout`]. Only the arena's end may differ between ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WindowLayout {
    /// Normal-mode staging.
    pub staging: Range<usize>,
    /// Normal mode's two eager buffers, which only a group of one node has.
    pub eager: Range<usize>,
    /// The low-latency slots.
    pub low_latency: Range<usize>,
    /// The memory that is lent to the caller as tensors, which peers access without a copy.
    pub arena: Range<usize>,
}

impl WindowLayout {
    /// Lays out parts of the given sizes.
    pub fn new(
        wire: Option<&WireLayout>,
        node_ranks: usize,
        staging_bytes: usize,
        low_latency_bytes: usize,
        arena_bytes: usize,
    ) -> Result<Self> {
        // Far beyond any memory, and small enough that no sum of offsets overflows.
        const MAX_BYTES: usize = 1 << 48;
        let mut end = wire.map_or(size_of::<abi::WindowHeader>(), |wire| wire.tables_end);
        let mut place = |what, bytes: usize, min: usize| {
            if !(min..=MAX_BYTES).contains(&bytes) {
                let (value, min, max) = (bytes as u64, min as u64, MAX_BYTES as u64);
                return Err(Error::Limit { what, value, min, max });
            }
            let begin = end.next_multiple_of(ALIGNMENT);
            end = begin + bytes;
            Ok(begin..end)
        };
        let eager_bytes = if wire.is_some() { 0 } else { eager_bytes(staging_bytes, node_ranks) };
        Ok(Self {
            staging: place("the staging size in bytes", staging_bytes, MIN_STAGING_BYTES)?,
            eager: place("the size of the eager buffers", 2 * eager_bytes, 0)?,
            low_latency: place("the low-latency staging size in bytes", low_latency_bytes, 0)?,
            arena: place("the arena size in bytes", arena_bytes, 0)?,
        })
    }

    /// The size of the window.
    pub fn bytes(&self) -> usize {
        self.arena.end
    }
}

/// The size of one eager buffer. Half of it must hold the smallest routing messages of any shape:
/// the counts of 4096 experts, and from each rank a tile of tokens with top-32. Beyond 64 MiB it
/// would never be used.
fn eager_bytes(staging_bytes: usize, ranks: usize) -> usize {
    let least = 2 * ((20 << 10) + ranks * (13 << 10));
    (staging_bytes / 4).clamp(least, 64 << 20).next_multiple_of(ALIGNMENT)
}
