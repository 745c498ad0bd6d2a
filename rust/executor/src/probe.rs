//! Tests whether a device can map the memory of another, for which the driver has no query if the
//! other GPU is not visible to this process.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ferry_core::Result;

use crate::backend::{Location, PAGE_BYTES, Pages};
use crate::device::Device;
use crate::reservation::Reservation;

/// A small allocation that peers try to map.
pub struct Probe {
    device: Device,
    _pages: Box<dyn Pages>,
    fd: OwnedFd,
}

impl Probe {
    /// Allocates a probe on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        let pages = device.virtual_memory().allocate(PAGE_BYTES, Location::Device)?;
        Ok(Self { device: device.clone(), fd: pages.export()?, _pages: pages })
    }

    /// The file descriptor that peers pass to [`Probe::reach`].
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Maps a peer's probe and unmaps it again.
    pub fn reach(&self, theirs: BorrowedFd<'_>) -> Result<()> {
        let memory = self.device.virtual_memory();
        let pages = memory.import(theirs, PAGE_BYTES)?;
        Reservation::holding(memory, &*pages).map(drop)
    }
}
