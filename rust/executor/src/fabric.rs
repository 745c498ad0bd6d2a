//! NVLink between hosts (multi-node NVLink, or MNNVL), as in an NVL72 rack.
//!
//! A file descriptor cannot leave its host. Memory that is allocated for the fabric has a *fabric
//! handle* instead, which is plain bytes. NVIDIA's IMEX service lets any GPU of the same *domain*
//! import it.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ferry_core::Result;

/// The bytes of CUDA's `CUmemFabricHandle`.
pub type FabricHandle = [u8; 64];

/// The GPUs that reach each other over NVLink, as NVML names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Domain {
    pub cluster_uuid: u128,
    pub clique: u32,
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}.{}", self.cluster_uuid, self.clique)
    }
}

/// What a peer needs in order to map memory.
#[derive(Clone, Copy, Debug)]
pub enum Shareable<Fd = OwnedFd> {
    /// For the processes of the same host.
    Descriptor(Fd),
    /// For those of the same domain.
    Fabric(FabricHandle),
}

impl Shareable {
    /// The same, without owning a descriptor.
    pub fn borrow(&self) -> Shareable<BorrowedFd<'_>> {
        match self {
            Self::Descriptor(fd) => Shareable::Descriptor(fd.as_fd()),
            Self::Fabric(handle) => Shareable::Fabric(*handle),
        }
    }
}

/// Stands in for NVML and for the driver's fabric handles, so that tests can put CPU ranks of
/// different hosts into one node. The CPU executor's memory is a memfd.
pub trait FabricDouble: Send + Sync {
    /// The device's domain.
    fn domain(&self) -> Result<Option<Domain>>;

    /// A handle for the memory of `fd`, which stays open for as long as the handle is needed.
    fn export(&self, fd: BorrowedFd<'_>) -> Result<FabricHandle>;

    /// Opens the memory of a peer's handle.
    fn import(&self, handle: &FabricHandle) -> Result<OwnedFd>;
}
