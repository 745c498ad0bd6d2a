//! Tests whether a device can map the memory of another, for which the driver has no query if the
//! other GPU is not visible to this process.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ferry_core::Result;

use crate::backend::Region;
use crate::device::Device;

/// A small allocation that peers try to map.
pub struct Probe {
    device: Device,
    region: Box<dyn Region>,
    fd: OwnedFd,
}

impl Probe {
    /// Allocates a probe on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        let (region, fd) = device.queue().backend.allocate(1, true)?;
        Ok(Self { device: device.clone(), region, fd: fd.expect("it is shared") })
    }

    /// The file descriptor that peers pass to [`Probe::reach`].
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Maps a peer's probe and unmaps it again. It has the size of this one, because all GPUs that
    /// Ferry runs on have the same page size.
    pub fn reach(&self, theirs: BorrowedFd<'_>) -> Result<()> {
        self.device.queue().backend.import(theirs, self.region.bytes()).map(drop)
    }
}
