//! Finding out whether a device can map the memory of another, which may not be visible to it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ferry_core::Result;

use crate::backend::Region;
use crate::device::Device;

/// A little memory for peers to try.
pub struct Probe {
    device: Device,
    region: Box<dyn Region>,
    fd: OwnedFd,
}

impl Probe {
    /// Allocates it.
    pub fn new(device: &Device) -> Result<Self> {
        let (region, fd) = device.queue().backend.allocate(1, true)?;
        Ok(Self { device: device.clone(), region, fd: fd.expect("it is shared") })
    }

    /// For the peers.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Maps a peer's probe for a moment. All GPUs that Ferry runs on have one page size.
    pub fn reach(&self, theirs: BorrowedFd<'_>) -> Result<()> {
        self.device.queue().backend.import(theirs, self.region.bytes()).map(drop)
    }
}
