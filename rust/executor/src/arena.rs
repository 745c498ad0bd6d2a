//! The arena: the memory from which a rank lends tensors that its peers access in place.
//!
//! It is mapped at the end of the rank's window, where peers find it, and once more at addresses of
//! its own, where the lent tensors lie. So several groups can share one arena, and a lent tensor
//! keeps only the arena allocated.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use ferry_core::Result;
use ferry_core::abi::Address;
use parking_lot::Mutex;

use crate::backend::{Location, PAGE_BYTES, Pages, Region};
use crate::device::{Device, Home};
use crate::pool::{Block, Pool};
use crate::reservation::Reservation;
use crate::status::StatusBlock;
use crate::window::WindowOptions;

/// The arenas that a framework lends from, which all devices of a [`Home`] may share. Any other
/// belongs to one device, in whose order its blocks are reused.
static OF_FRAMEWORKS: Mutex<Vec<(Home, Weak<Arena>)>> = Mutex::new(Vec::new());

/// Memory that one or more groups lend as tensors.
pub struct Arena {
    pub(crate) pages: Box<dyn Pages>,
    pool: Arc<Pool>,
    addresses: Range<Address>,
    location: Location,
    /// Whether a new group may use it.
    is_shared: AtomicBool,
    /// The status of each group that uses it, and of each that has failed while it did.
    users: Mutex<Vec<Arc<StatusBlock>>>,
    has_warned: AtomicBool,
}

/// A block of an [`Arena`], for a framework that makes its own tensors. It keeps the arena allocated.
pub struct ArenaBlock(Block);

impl ArenaBlock {
    /// The block's first byte.
    pub fn address(&self) -> Address {
        self.0.address()
    }
}

impl Arena {
    /// An arena of `bytes` for the group that has `status`: one that it may share, or else a new one.
    pub(crate) fn join(
        device: &Device,
        bytes: usize,
        options: &WindowOptions,
        status: &Arc<StatusBlock>,
    ) -> Result<Arc<Self>> {
        let suits = |arena: &Arc<Self>| {
            options.shares_arena
                && arena.is_shared.load(Ordering::Relaxed)
                && (arena.bytes(), arena.location) == (bytes, options.data_location())
                && arena.is_safe()
        };
        let or_new = |known: Option<Arc<Self>>, keep: &mut dyn FnMut(&Arc<Self>)| {
            known.map_or_else(|| Self::new(device, bytes, options).inspect(keep), Ok)
        };
        let arena = if options.is_lent_by_framework {
            let mut all = OF_FRAMEWORKS.lock();
            all.retain(|(_, arena)| arena.strong_count() > 0);
            let here = all.iter().filter(|(home, _)| *home == device.home());
            let known = here.filter_map(|(_, arena)| arena.upgrade()).find(suits);
            or_new(known, &mut |arena| all.push((device.home(), Arc::downgrade(arena))))?
        } else {
            let known = device.queue().arenas.iter().find(|arena| suits(arena)).cloned();
            or_new(known, &mut |arena| device.queue().arenas.push(arena.clone()))?
        };
        arena.users.lock().push(status.clone());
        Ok(arena)
    }

    fn new(device: &Device, bytes: usize, options: &WindowOptions) -> Result<Arc<Self>> {
        let (memory, location) = (device.virtual_memory(), options.data_location());
        let pages = memory.allocate(bytes.next_multiple_of(PAGE_BYTES), location)?;
        let mapped = Arc::new(Reservation::holding(memory, &*pages)?);
        Ok(Arc::new(Self {
            pages,
            addresses: mapped.address()..mapped.address() + bytes as u64,
            pool: Pool::new(mapped, 0..bytes),
            location,
            is_shared: options.shares_arena.into(),
            users: Mutex::default(),
            has_warned: false.into(),
        }))
    }

    /// Forgets the group that has `status`, which has no call under way and no lent tensor.
    pub(crate) fn leave(&self, status: &Arc<StatusBlock>) {
        self.users.lock().retain(|user| !Arc::ptr_eq(user, status));
    }

    /// Where the lent tensors lie.
    pub fn addresses(&self) -> Range<Address> {
        self.addresses.clone()
    }

    /// The bytes that it can lend.
    pub fn bytes(&self) -> usize {
        (self.addresses.end - self.addresses.start) as usize
    }

    /// Whether a free block may be lent. It may not while a group that uses the arena has a fault,
    /// because a late peer could still write to the outputs of the call that has failed.
    pub fn is_safe(&self) -> bool {
        let mut users = self.users.lock();
        users.retain(|user| Arc::strong_count(user) > 1 || user.fault().is_some());
        let failed = users.iter().filter(|user| user.fault().is_some()).count();
        if 0 < failed && failed < users.len() && !self.has_warned.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "a group has failed, so those that share its arena copy their rows through staging \
                 until it recovers; a group with `arena_bytes` has an arena of its own"
            );
        }
        failed == 0
    }

    /// Keeps later groups from sharing the arena.
    pub fn withdraw(&self) {
        self.is_shared.store(false, Ordering::Relaxed);
    }

    /// Allocates a block, or returns `None` if there is no room. The caller must order the work on
    /// it after that of its last owner, and heed [`Arena::is_safe`].
    pub fn take(self: &Arc<Self>, bytes: usize) -> Option<ArenaBlock> {
        self.take_for(self.clone(), bytes).map(ArenaBlock)
    }

    /// Allocates a block that keeps `lender` alive, which must in turn keep the arena.
    pub(crate) fn take_for(&self, lender: Arc<dyn Send + Sync>, bytes: usize) -> Option<Block> {
        let mut block = self.pool.take(bytes)?;
        block.lender = Some(lender);
        Some(block)
    }
}
