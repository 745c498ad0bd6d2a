//! The CPU executor's memory. Pages that peers map are memfds, and a reserved address faults, as it
//! does on a GPU.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use ferry_core::abi::Address;
use ferry_core::{Error, Result};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{self, Errno};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::backend::{Location, Pages, Region, VirtualMemory};
use crate::fabric::{Domain, FabricDouble, Shareable};
use crate::ulimit;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

fn failed(call: &str) -> impl Fn(Errno) -> Error {
    move |cause| Error::Device {
        call: call.to_owned(),
        cause: format!("{cause}{}", ulimit::hint(cause)),
    }
}

fn exhausted(bytes: usize) -> Error {
    let memory = rustix::system::sysinfo();
    Error::OutOfMemory { needed: bytes as u64, free: memory.freeram * u64::from(memory.mem_unit) }
}

/// Pages are committed only when they are first touched, so the only request that can be refused is
/// one for more than all memory and swap.
fn check_room(bytes: usize) -> Result<()> {
    let memory = rustix::system::sysinfo();
    let total = (memory.totalram + memory.totalswap) * u64::from(memory.mem_unit);
    if bytes as u64 > total { Err(exhausted(bytes)) } else { Ok(()) }
}

fn map_anonymous(bytes: usize, access: ProtFlags) -> Result<Address> {
    // SAFETY: the kernel picks an unused range.
    match unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) } {
        Ok(start) => Ok(start as Address),
        Err(Errno::NOMEM) => {
            let is_data = access.contains(ProtFlags::WRITE);
            Err(ulimit::refused_mapping(bytes, is_data).unwrap_or_else(|| exhausted(bytes)))
        }
        Err(cause) => Err(failed("mmap")(cause)),
    }
}

/// The size of pages affects no result, so a refusal is ignored.
fn advise(start: Address, bytes: usize, advice: Advice) {
    // SAFETY: the advice changes no contents.
    let _ = unsafe { mm::madvise(start as *mut _, bytes, advice) };
}

/// Memory for this process alone.
pub struct Private {
    address: Address,
    bytes: usize,
}

impl Private {
    pub fn new(bytes: usize) -> Result<Self> {
        Self::advised(bytes, Advice::LinuxHugepage)
    }

    /// For wire memory. A small call touches a little of each connection's part, so huge pages would
    /// make a rank's memory grow by megabytes with each node.
    pub fn sparse(bytes: usize) -> Result<Self> {
        Self::advised(bytes, Advice::LinuxNoHugepage)
    }

    fn advised(bytes: usize, advice: Advice) -> Result<Self> {
        check_room(bytes)?;
        let address = map_anonymous(bytes, READ_WRITE)?;
        advise(address, bytes, advice);
        Ok(Self { address, bytes })
    }
}

impl Region for Private {
    fn addresses(&self) -> Range<Address> {
        self.address..self.address + self.bytes as u64
    }

    /// The pages come back by themselves when they are touched.
    unsafe fn release(&self) {
        // SAFETY: the caller's promise.
        let _ = unsafe { mm::madvise(self.address as *mut _, self.bytes, Advice::LinuxDontNeed) };
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        // SAFETY: whatever points into the mapping keeps it alive.
        let _ = unsafe { mm::munmap(self.address as *mut _, self.bytes) };
    }
}

/// A memfd, which starts as zeros.
struct File {
    fd: OwnedFd,
    bytes: usize,
    /// What exports it, if it was allocated for the fabric.
    fabric: Option<Arc<dyn FabricDouble>>,
}

impl Pages for File {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn export(&self) -> Result<Shareable> {
        match &self.fabric {
            Some(fabric) => fabric.export(self.fd.as_fd()).map(Shareable::Fabric),
            None => duplicate(self.fd.as_fd()).map(Shareable::Descriptor),
        }
    }

    unsafe fn map(&self, start: Address) -> Result<()> {
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the caller's promise.
        unsafe { mm::mmap(start as *mut _, self.bytes, READ_WRITE, flags, &self.fd, 0) }
            .map_err(failed("mmap"))?;
        advise(start, self.bytes, Advice::LinuxHugepage);
        Ok(())
    }
}

fn duplicate(fd: BorrowedFd<'_>) -> Result<OwnedFd> {
    io::fcntl_dupfd_cloexec(fd, 0).map_err(failed("dup"))
}

#[derive(Clone, Default)]
pub struct HostMemory(pub Option<Arc<dyn FabricDouble>>);

impl HostMemory {
    fn fabric(&self) -> Result<&Arc<dyn FabricDouble>> {
        self.0.as_ref().ok_or_else(|| Error::invalid("fabric memory", "it needs a GPU"))
    }
}

impl VirtualMemory for HostMemory {
    /// The file is sealed against shrinking, so that no peer can make this rank's accesses fault.
    fn allocate(&self, bytes: usize, location: Location) -> Result<Box<dyn Pages>> {
        if location == Location::Far {
            let problem = "only a real GPU can keep a window's data in host memory";
            return Err(Error::invalid("far data", problem));
        }
        check_room(bytes)?;
        ulimit::check_shared_file(bytes)?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let fd = fs::memfd_create("ferry-window", flags).map_err(failed("memfd_create"))?;
        fs::ftruncate(&fd, bytes as u64).map_err(failed("ftruncate"))?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::SEAL).map_err(failed("fcntl"))?;
        let fabric = (location == Location::Fabric).then(|| self.fabric().cloned()).transpose()?;
        Ok(Box::new(File { fd, bytes, fabric }))
    }

    fn import(&self, from: Shareable<BorrowedFd<'_>>, bytes: usize) -> Result<Box<dyn Pages>> {
        let fd = match from {
            Shareable::Descriptor(fd) => duplicate(fd)?,
            Shareable::Fabric(handle) => self.fabric()?.import(&handle)?,
        };
        let size = fs::fstat(&fd).map_err(failed("fstat"))?.st_size;
        if size != bytes as i64 {
            let cause = format!("it has {size} bytes instead of {bytes}");
            return Err(Error::Device { call: "mapping a peer's window".to_owned(), cause });
        }
        Ok(Box::new(File { fd, bytes, fabric: None }))
    }

    fn domain(&self) -> Result<Option<Domain>> {
        self.0.as_ref().map_or(Ok(None), |fabric| fabric.domain())
    }

    fn reserve(&self, bytes: usize) -> Result<Address> {
        map_anonymous(bytes, ProtFlags::empty())
    }

    fn grant(&self, _: Range<Address>) -> Result<()> {
        Ok(())
    }

    unsafe fn unmap(&self, Range { start, end }: Range<Address>) {
        let (bytes, flags) = ((end - start) as usize, MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: the caller's promise. If it fails, the old pages stay until others replace them.
        let _ = unsafe { mm::mmap_anonymous(start as *mut _, bytes, ProtFlags::empty(), flags) };
    }

    unsafe fn free(&self, Range { start, end }: Range<Address>) {
        // SAFETY: the caller's promise.
        let _ = unsafe { mm::munmap(start as *mut _, (end - start) as usize) };
    }
}
