//! Addresses that stay the same while the memory behind them changes.

use std::ops::Range;
use std::sync::Arc;

use ferry_core::Result;
use ferry_core::abi::Address;
use parking_lot::Mutex;

use crate::backend::{Pages, Region, VirtualMemory};

/// A range of a device's addresses, and what is mapped in it. Dropping it frees both, so it must
/// outlive the work that uses it.
pub struct Reservation {
    memory: Arc<dyn VirtualMemory>,
    addresses: Range<Address>,
    mapped: Mutex<Vec<Range<Address>>>,
}

impl Reservation {
    /// Reserves addresses, and maps nothing.
    pub fn new(memory: Arc<dyn VirtualMemory>, bytes: usize) -> Result<Self> {
        let start = memory.reserve(bytes)?;
        Ok(Self { memory, addresses: start..start + bytes as u64, mapped: Mutex::default() })
    }

    /// Maps `pages` at new addresses.
    pub fn holding(memory: Arc<dyn VirtualMemory>, pages: &dyn Pages) -> Result<Self> {
        let reservation = Self::new(memory, pages.bytes())?;
        // SAFETY: nothing knows the addresses yet.
        unsafe { reservation.map(0, pages)? };
        Ok(reservation)
    }

    /// Maps `pages` from `offset` on, in place of any mappings that they overlap.
    ///
    /// # Safety
    ///
    /// Nothing may be using those mappings.
    pub unsafe fn map(&self, offset: usize, pages: &dyn Pages) -> Result<()> {
        assert!(offset + pages.bytes() <= self.bytes());
        let start = self.address() + offset as u64;
        let (new, mut mapped) = (start..start + pages.bytes() as u64, self.mapped.lock());
        // SAFETY: the caller's promise, and the new range is in the reservation.
        unsafe {
            for old in mapped.extract_if(.., |old| old.start < new.end && new.start < old.end) {
                self.memory.unmap(old);
            }
            pages.map(start)?;
        }
        mapped.push(new);
        Ok(())
    }

    /// Unmaps everything.
    ///
    /// # Safety
    ///
    /// Nothing may be using the addresses.
    pub unsafe fn clear(&self) {
        // SAFETY: the caller's promise.
        self.mapped.lock().drain(..).for_each(|old| unsafe { self.memory.unmap(old) });
    }

    /// Lets another device of this process use what is mapped now.
    pub fn share_with(&self, other: &dyn VirtualMemory) -> Result<()> {
        self.mapped.lock().iter().try_for_each(|part| other.grant(part.clone()))
    }
}

impl Region for Reservation {
    fn addresses(&self) -> Range<Address> {
        self.addresses.clone()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: a region is dropped only once the work that uses it has ended.
        unsafe {
            self.clear();
            self.memory.free(self.addresses());
        }
    }
}
