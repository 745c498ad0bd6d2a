//! Allocates blocks from a region, for a device's heap and a window's arena.
//!
//! A block that is freed may be handed out again at once, since a device's work runs in order.

use std::ops::Range;
use std::sync::Arc;

use ferry_core::abi::Address;
use parking_lot::Mutex;
use range_alloc::RangeAllocator;

use crate::backend::Region;

/// Every block starts on a multiple of this.
pub const ALIGNMENT: u64 = 256;

/// A range of a region, and which parts of it are free.
pub struct Pool {
    ranges: Mutex<RangeAllocator<Address>>,
    region: Arc<dyn Region>,
}

/// An allocation from a pool, which is freed when this is dropped.
pub struct Block {
    pool: Arc<Pool>,
    range: Range<Address>,
    /// Whether the memory is from a framework's allocator, during that framework's capture. The
    /// framework knows when it can be reused, so the queue need not keep it.
    pub is_borrowed: bool,
    /// In an arena, whoever has lent the block, and counts its loans by the references to it.
    pub lender: Option<Arc<dyn Send + Sync>>,
}

/// Memory from a framework's allocator.
struct Borrowed {
    address: Address,
    bytes: usize,
    _owner: Box<dyn Send + Sync>,
}

impl Region for Borrowed {
    fn addresses(&self) -> Range<Address> {
        self.address..self.address + self.bytes as u64
    }
}

impl Pool {
    /// A pool of the bytes at `offsets` in `region`. It keeps the region mapped.
    pub fn new(region: Arc<dyn Region>, offsets: Range<usize>) -> Arc<Self> {
        let address = |offset: usize| region.address() + offset as u64;
        let ranges = RangeAllocator::new(address(offsets.start)..address(offsets.end));
        Arc::new(Self { ranges: Mutex::new(ranges), region })
    }

    /// The size of the whole region.
    pub fn region_bytes(&self) -> usize {
        self.region.bytes()
    }

    /// Takes a block from the smallest free range that is large enough. Even a block of 0 bytes has
    /// an address of its own.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Option<Block> {
        let bytes = (bytes as u64).max(1).checked_next_multiple_of(ALIGNMENT)?;
        let range = self.ranges.lock().allocate_range(bytes).ok()?;
        Some(Block { pool: self.clone(), range, is_borrowed: false, lender: None })
    }
}

impl Block {
    /// A block of a framework's memory, which stays allocated until `owner` is dropped. `bytes`
    /// must be a positive multiple of [`ALIGNMENT`].
    pub fn borrowed(address: Address, bytes: usize, owner: Box<dyn Send + Sync>) -> Self {
        let pool = Pool::new(Arc::new(Borrowed { address, bytes, _owner: owner }), 0..bytes);
        let mut block = pool.take(bytes).expect("the region was made for it");
        block.is_borrowed = true;
        block
    }

    pub fn address(&self) -> Address {
        self.range.start
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.pool.ranges.lock().free_range(self.range.clone());
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    struct Nowhere;

    impl Region for Nowhere {
        fn addresses(&self) -> Range<Address> {
            4096..4096 + (1 << 20)
        }
    }

    #[gtest]
    fn blocks_never_overlap_and_merge_when_given_back() {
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

    #[gtest]
    fn a_pool_refuses_what_it_has_no_room_for() {
        expect_true!(Pool::new(Arc::new(Nowhere), 512..512).take(0).is_none());
        // Sizes are rounded up, so the last 44 bytes are of no use.
        let pool = Pool::new(Arc::new(Nowhere), 0..300);
        expect_true!(pool.take(257).is_none() && pool.take(1 << 48).is_none());
        let only = pool.take(0);
        expect_true!(only.is_some() && pool.take(0).is_none());
    }
}
