//! A window as one process maps it, and the placeholder that stands in when its memory is gone.
//!
//! A captured graph has the window's addresses, and may be replayed after the memory has been given
//! back. Every kernel reads `WindowHeader::failed` before it touches anything else of a window, so a
//! header in which that word is `SUSPENDED` is all that a replay needs in order to do no harm. One
//! such header serves all windows of a process on a GPU.

use std::collections::HashMap;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Weak};

use ferry_core::Result;
use ferry_core::abi::{self, Address, WindowHeader};
use parking_lot::Mutex;

use crate::backend::{DeviceKind, Location, PAGE_BYTES, Pages, Region};
use crate::device::{Device, Home};
use crate::reservation::Reservation;

/// The size of a placeholder.
pub const PLACEHOLDER_BYTES: usize = size_of::<WindowHeader>().next_multiple_of(PAGE_BYTES);

struct Placeholder(Box<dyn Pages>);

impl Placeholder {
    /// Making one waits for the device. So it is made with the first window, and not when it is
    /// needed.
    fn of(device: &Device) -> Result<Arc<Self>> {
        static ALL: LazyLock<Mutex<HashMap<Home, Weak<Placeholder>>>> =
            LazyLock::new(Mutex::default);
        if let Some(known) = ALL.lock().get(&device.home()).and_then(Weak::upgrade) {
            return Ok(known);
        }
        // The lock is not held meanwhile, since the device may be waiting for another thread's rank.
        let new = Arc::new(Self::new(device)?);
        let mut all = ALL.lock();
        let entry = all.entry(device.home()).or_default();
        Ok(entry.upgrade().unwrap_or_else(|| {
            *entry = Arc::downgrade(&new);
            new
        }))
    }

    fn new(device: &Device) -> Result<Self> {
        let pages = device.virtual_memory().allocate(PLACEHOLDER_BYTES, Location::Device)?;
        let mapped = Reservation::holding(device.virtual_memory(), &*pages)?;
        let write = |offset: usize, bytes: &[u8]| {
            let (to, from) = (mapped.address() + offset as u64, bytes.as_ptr() as Address);
            // SAFETY: the one range lies in the header, and the other is the slice's.
            unsafe { device.queue().backend.transfer(to, from, bytes.len()) }
        };
        // A new memfd is zeros already, and takes memory only where it is used.
        if device.kind() != DeviceKind::Cpu {
            write(0, &vec![0; size_of::<WindowHeader>()])?;
        }
        write(offset_of!(WindowHeader, failed), &abi::SUSPENDED.to_ne_bytes())?;
        Ok(Self(pages))
    }
}

/// What stays of a [`Mapping`] for as long as a graph may name it.
struct Addresses {
    reservation: Reservation,
    placeholder: Arc<Placeholder>,
}

/// The addresses of one window in this process. Dropping it gives up the memory behind them.
pub struct Mapping {
    addresses: Arc<Addresses>,
    home: Home,
    /// Whether the window's own header is mapped.
    has_header: Mutex<bool>,
}

impl Mapping {
    /// Reserves the addresses of a window, and maps nothing.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let placeholder = Placeholder::of(device)?;
        let reservation = Reservation::new(device.virtual_memory(), bytes)?;
        let addresses = Arc::new(Addresses { reservation, placeholder });
        Ok(Self { addresses, home: device.home(), has_header: Mutex::new(false) })
    }

    /// Maps a part of the window.
    ///
    /// # Safety
    ///
    /// Nothing may be using what is mapped there now.
    pub unsafe fn map(&self, offset: usize, pages: &dyn Pages) -> Result<()> {
        let mut has_header = self.has_header.lock();
        // SAFETY: the caller's promise.
        let mapped = unsafe { self.addresses.reservation.map(offset, pages) };
        if offset == 0 {
            *has_header = mapped.is_ok();
        }
        mapped
    }

    /// Unmaps the window, and maps the placeholder in place of its header.
    ///
    /// # Safety
    ///
    /// Nothing may be using the window.
    pub unsafe fn empty(&self) -> Result<()> {
        let Addresses { reservation, placeholder } = &*self.addresses;
        let mut has_header = self.has_header.lock();
        *has_header = false;
        // SAFETY: the caller's promise.
        unsafe {
            reservation.clear();
            reservation.map(0, &*placeholder.0)
        }
    }

    /// Calls `write` with the address of the window's header, unless that is not mapped.
    pub fn with_header(&self, write: impl FnOnce(Address) -> Result<()>) -> Result<()> {
        let has_header = self.has_header.lock();
        if *has_header { write(self.address()) } else { Ok(()) }
    }

    /// Lets another device of this process use what is mapped now.
    pub fn share_with(&self, other: &Device) -> Result<()> {
        // The owner may be using the mapping, and its own GPU has access already.
        if other.home() == self.home {
            return Ok(());
        }
        self.addresses.reservation.share_with(&*other.virtual_memory())
    }

    /// A value that keeps the addresses harmless for kernels, but does not keep the memory.
    pub fn keep_addresses(&self) -> Arc<dyn Send + Sync> {
        self.addresses.clone()
    }
}

impl Region for Mapping {
    fn addresses(&self) -> Range<Address> {
        self.addresses.reservation.addresses()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if Arc::strong_count(&self.addresses) > 1 {
            // SAFETY: a region is dropped only once the work that uses it has ended. This fails only
            // if the context is lost, and its graphs with it.
            let _ = unsafe { self.empty() };
        }
    }
}
