//! The CPU executor. Work runs at once on the calling thread, and windows are memfds.

use std::any::Any;
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use ferry_core::abi::Address;
use ferry_core::{Error, Result};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::backend::{Backend, Capabilities, DeviceKind, ForAdapter, Mark, Region, Replay, Work};
use crate::ulimit;

#[derive(Default)]
pub struct Cpu {
    recording: Option<Vec<Work>>,
}

pub fn capabilities() -> Capabilities {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let system = rustix::system::sysinfo();
    Capabilities {
        kind: DeviceKind::Cpu,
        name: "CPU".to_owned(),
        uuid: 0,
        pci_address: None,
        unreachable: Vec::new(),
        sms: cores,
        // An H100's. On the CPU it decides only the size of the chunks into which rows are cut.
        shared_bytes: 227 << 10,
        cache_bytes: cores * (2 << 20),
        memory_bytes: system.totalram as usize * system.mem_unit as usize,
        memory_gbps: 0.0,
        generation: 0,
    }
}

fn failed(call: &str) -> impl Fn(Errno) -> Error {
    move |cause| Error::Device {
        call: call.to_owned(),
        cause: format!("{cause}{}", ulimit::hint(cause)),
    }
}

struct Mapping {
    address: Address,
    bytes: usize,
}

impl Mapping {
    fn new(fd: Option<BorrowedFd<'_>>, bytes: usize) -> rustix::io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused range, and the advice changes none of its contents.
        unsafe {
            let start = match fd {
                Some(fd) => mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, fd, 0)?,
                None => mm::mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE)?,
            };
            // Huge pages only add speed, so a refusal is ignored.
            let _ = mm::madvise(start, bytes, Advice::LinuxHugepage);
            Ok(Self { address: start as Address, bytes })
        }
    }
}

impl Region for Mapping {
    fn addresses(&self) -> Range<Address> {
        self.address..self.address + self.bytes as u64
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: whatever points into the mapping keeps it alive.
        let _ = unsafe { mm::munmap(self.address as *mut _, self.bytes) };
    }
}

/// A memfd for a window. It is sealed against shrinking, so that no peer can make this rank's
/// accesses fault.
fn shared_file(bytes: usize) -> Result<OwnedFd> {
    ulimit::check_shared_file(bytes)?;
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let fd = fs::memfd_create("ferry-window", flags).map_err(failed("memfd_create"))?;
    fs::ftruncate(&fd, bytes as u64).map_err(failed("ftruncate"))?;
    fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::SEAL).map_err(failed("fcntl"))?;
    Ok(fd)
}

/// Maps `fd` in place of `region`. Without `fd`, it maps a new file of zeros, and returns that
/// file.
///
/// # Safety
///
/// `region` must be this executor's, and nothing may be using it.
pub unsafe fn replace(region: &dyn Region, fd: Option<BorrowedFd<'_>>) -> Result<Option<OwnedFd>> {
    let (start, bytes) = (region.address() as *mut _, region.bytes());
    let new = fd.is_none().then(|| shared_file(bytes)).transpose()?;
    let fd = fd.or(new.as_ref().map(AsFd::as_fd)).expect("there is one or the other");
    check_size(fd, bytes)?;
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
    // SAFETY: the caller's promise.
    unsafe { mm::mmap(start, bytes, access, flags, fd, 0) }.map_err(failed("mmap"))?;
    Ok(new)
}

fn check_size(window: BorrowedFd<'_>, bytes: usize) -> Result<()> {
    let size = fs::fstat(window).map_err(failed("fstat"))?.st_size;
    if size != bytes as i64 {
        let cause = format!("it has {size} bytes instead of {bytes}");
        return Err(Error::Device { call: "mapping a peer's window".to_owned(), cause });
    }
    Ok(())
}

/// # Safety
///
/// The memory that `work` names must be valid.
unsafe fn perform(work: &Work) {
    // SAFETY: the caller vouches for the memory, and the device's lock keeps out other work.
    unsafe { ferry_cpu_kernels::run(&work.kernel) }
}

impl Replay for Vec<Work> {
    unsafe fn replay(&self) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        self.iter().for_each(|work| unsafe { perform(work) });
        Ok(())
    }
}

impl Mark for Instant {
    fn is_reached(&self) -> bool {
        true
    }

    fn time_until(&self, later: &dyn Mark) -> Result<Duration> {
        let later: &Self =
            (later as &dyn Any).downcast_ref().expect("marks of one device are alike");
        Ok(*later - *self)
    }
}

impl Backend for Cpu {
    fn allocate(&self, bytes: usize, shared: bool) -> Result<(Box<dyn Region>, Option<OwnedFd>)> {
        // Pages are committed only when they are first touched, so the only request that can be
        // refused here is one for more than all memory and swap.
        let memory = rustix::system::sysinfo();
        let in_bytes = |units: u64| units * u64::from(memory.mem_unit);
        let exhausted =
            || Error::OutOfMemory { needed: bytes as u64, free: in_bytes(memory.freeram) };
        if bytes as u64 > in_bytes(memory.totalram + memory.totalswap) {
            return Err(exhausted());
        }
        let fd = shared.then(|| shared_file(bytes)).transpose()?;
        match Mapping::new(fd.as_ref().map(AsFd::as_fd), bytes) {
            Ok(mapping) => Ok((Box::new(mapping), fd)),
            Err(Errno::NOMEM) => {
                Err(ulimit::refused_mapping(bytes, !shared).unwrap_or_else(exhausted))
            }
            Err(cause) => Err(failed("mmap")(cause)),
        }
    }

    fn import(&self, fd: BorrowedFd<'_>, bytes: usize) -> Result<Box<dyn Region>> {
        check_size(fd, bytes)?;
        Ok(Box::new(Mapping::new(Some(fd), bytes).map_err(failed("mmap"))?))
    }

    fn adopt(&self, _: &dyn Region) -> Result<()> {
        Ok(())
    }

    fn host_memory(&self, bytes: usize) -> Result<Box<dyn Region>> {
        Ok(self.allocate(bytes, false)?.0)
    }

    fn memory_for_adapter(&self, _: usize) -> Result<Arc<dyn ForAdapter>> {
        Err(Error::Device {
            call: "GPUDirect RDMA".to_owned(),
            cause: "there is no GPU".to_owned(),
        })
    }

    fn wakes_proxy(&self) -> bool {
        true
    }

    unsafe fn submit(&mut self, work: &Work) -> Result<()> {
        match &mut self.recording {
            Some(recording) => recording.push(*work),
            // SAFETY: the caller vouches for the memory.
            None => unsafe { perform(work) },
        }
        Ok(())
    }

    unsafe fn transfer(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe { perform(&Work::copy(to, from, bytes)) };
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn is_idle(&self) -> bool {
        true
    }

    fn mark(&self) -> Result<Box<dyn Mark>> {
        Ok(Box::new(Instant::now()))
    }

    fn is_capturing(&self) -> bool {
        self.recording.is_some()
    }

    fn begin_capture(&mut self) -> Result<()> {
        self.recording = Some(Vec::new());
        Ok(())
    }

    fn end_capture(&mut self) -> Result<Box<dyn Replay>> {
        Ok(Box::new(self.recording.take().unwrap_or_default()))
    }
}
