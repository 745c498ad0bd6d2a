//! Hands out parts of regions.
//!
//! A part that is given back may be handed out at once, since a device's work runs in order.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use ferry_core::abi::Address;

use crate::backend::Region;
use crate::lock;

/// Every part starts on a multiple of this.
pub const ALIGNMENT: u64 = 256;

/// A range of a region, and which parts of it are free.
pub struct Pool {
    /// The end of each free range, by its start. No two touch.
    free: Mutex<BTreeMap<Address, Address>>,
    _region: Arc<dyn Region>,
}

/// A part of a pool, which is given back when this is dropped.
pub struct Block {
    pool: Arc<Pool>,
    range: Range<Address>,
    /// Whether the allocator of the graph that uses it has given it, and so knows when to reuse it.
    pub is_borrowed: bool,
}

impl Pool {
    pub fn new(region: Arc<dyn Region>, offsets: Range<usize>) -> Arc<Self> {
        let address = |offset: usize| region.address() + offset as u64;
        let free = Mutex::new(BTreeMap::from([(address(offsets.start), address(offsets.end))]));
        Arc::new(Self { free, _region: region })
    }

    /// The first free part that is large enough. Even an empty one has an address of its own.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Option<Block> {
        let bytes = (bytes as u64).max(1).checked_next_multiple_of(ALIGNMENT)?;
        let mut free = lock(&self.free);
        let (&start, &end) = free.iter().find(|&(start, end)| end - start >= bytes)?;
        free.remove(&start);
        if start + bytes < end {
            free.insert(start + bytes, end);
        }
        Some(Block { pool: self.clone(), range: start..start + bytes, is_borrowed: false })
    }
}

impl Block {
    pub fn borrowed(mut self) -> Self {
        self.is_borrowed = true;
        self
    }

    pub fn address(&self) -> Address {
        self.range.start
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut free = lock(&self.pool.free);
        let end = free.remove(&self.range.end).unwrap_or(self.range.end);
        let before = free.range(..self.range.start).next_back();
        let start = before.filter(|(_, end)| **end == self.range.start).map(|(start, _)| *start);
        free.insert(start.unwrap_or(self.range.start), end);
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    struct Nowhere;

    impl Region for Nowhere {
        fn address(&self) -> Address {
            4096
        }

        fn bytes(&self) -> usize {
            1 << 20
        }
    }

    #[gtest]
    fn parts_never_overlap_and_merge_when_given_back() {
        let pool = Pool::new(Arc::new(Nowhere), 0..1 << 20);
        let mut random = fastrand::Rng::with_seed(1);
        let mut blocks: Vec<Block> = Vec::new();
        for _ in 0..2000 {
            match pool.take(random.usize(..50_000)) {
                Some(new) => {
                    let apart = |old: &Block| {
                        old.range.end <= new.range.start || new.range.end <= old.range.start
                    };
                    assert!(blocks.iter().all(apart) && new.range.end <= 4096 + (1 << 20));
                    blocks.push(new);
                }
                None => drop(blocks.swap_remove(random.usize(..blocks.len()))),
            }
        }
        random.shuffle(&mut blocks);
        drop(blocks);
        expect_eq!(pool.take(1 << 20).map(|block| block.address()), Some(4096));
    }
}
