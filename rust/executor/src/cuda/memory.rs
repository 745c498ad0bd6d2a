//! GPU memory, through the driver's virtual memory calls.
//!
//! Unlike `cuMemAlloc`'s, such memory outlives a killed process while a peer maps it, and freeing
//! it does not wait for every running kernel.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use cudarc::driver::sys::{self, CUmemAllocationHandleType as HandleType, CUresult};
use ferry_core::abi::Address;
use ferry_core::{Error, Result};

use super::context::Context;
use super::driver::{check, cuda, output};
use crate::backend::Region;

const DESCRIPTOR: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Physical memory. A mapping keeps it alive by itself.
pub struct Handle(pub sys::CUmemGenericAllocationHandle);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's own.
        let _ = unsafe { cuda!(cuMemRelease(self.0)) };
    }
}

/// Who is to access an allocation: only this GPU, the node's other ranks too, or an RDMA adapter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Own,
    Peers,
    Adapter,
}

pub struct Mapping {
    context: &'static Context,
    address: Address,
    bytes: usize,
}

fn location(context: &Context) -> sys::CUmemLocation {
    sys::CUmemLocation {
        type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: context.device,
    }
}

pub fn properties(location: sys::CUmemLocation, purpose: Purpose) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: match purpose {
            Purpose::Peers => DESCRIPTOR,
            _ => HandleType::CU_MEM_HANDLE_TYPE_NONE,
        },
        location,
        win32HandleMetaData: ptr::null_mut(),
        allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: (purpose == Purpose::Adapter).into(),
            usage: 0,
            reserved: [0; 4],
        },
    }
}

impl Handle {
    /// Allocates whole pages on the GPU, whose context must be current. Also returns their bytes.
    pub fn allocate(context: &Context, bytes: usize, purpose: Purpose) -> Result<(Self, usize)> {
        let properties = properties(location(context), purpose);
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: each call writes through the pointers that it is given.
        unsafe {
            let unit =
                output(|unit| cuda!(cuMemGetAllocationGranularity(unit, &properties, minimum)))?;
            let rounded = bytes.next_multiple_of(unit);
            let (mut free, mut total, mut handle) = (0, 0, 0);
            cuda!(cuMemGetInfo_v2(&mut free, &mut total))?;
            let exhausted = Error::OutOfMemory { needed: bytes as u64, free: free as u64 };
            if rounded > total {
                return Err(exhausted);
            }
            match sys::cuMemCreate(&mut handle, rounded, &properties, 0) {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(exhausted),
                status => check("cuMemCreate", status)?,
            }
            Ok((Self(handle), rounded))
        }
    }

    /// A descriptor for memory that was allocated for peers.
    pub fn export(&self) -> Result<OwnedFd> {
        // SAFETY: the call writes a new descriptor through the pointer that it is given.
        unsafe {
            output(|fd: *mut RawFd| {
                cuda!(cuMemExportToShareableHandle(fd.cast(), self.0, DESCRIPTOR, 0))
            })
            .map(|fd| OwnedFd::from_raw_fd(fd))
        }
    }
}

impl Mapping {
    pub fn allocate(
        context: &'static Context,
        bytes: usize,
        purpose: Purpose,
    ) -> Result<(Self, Option<OwnedFd>)> {
        let _entered = context.enter()?;
        let (handle, rounded) = Handle::allocate(context, bytes, purpose)?;
        let fd = (purpose == Purpose::Peers).then(|| handle.export()).transpose()?;
        Ok((Self::map(context, &handle, rounded)?, fd))
    }

    pub fn import(context: &'static Context, fd: BorrowedFd<'_>, bytes: usize) -> Result<Self> {
        let _entered = context.enter()?;
        let fd = ptr::without_provenance_mut(fd.as_raw_fd() as usize);
        // SAFETY: the driver checks the file descriptor, which it takes in place of a pointer.
        let handle = unsafe {
            output(|handle| cuda!(cuMemImportFromShareableHandle(handle, fd, DESCRIPTOR)))?
        };
        Self::map(context, &Handle(handle), bytes)
    }

    fn map(context: &'static Context, handle: &Handle, bytes: usize) -> Result<Self> {
        // SAFETY: the range is new, and the driver refuses a size that is not the handle's.
        let mapping = unsafe {
            let address = output(|address| cuda!(cuMemAddressReserve(address, bytes, 0, 0, 0)))?;
            let mapping = Self { context, address, bytes };
            cuda!(cuMemMap(address, bytes, 0, handle.0, 0))?;
            mapping
        };
        grant(context, &mapping)?;
        Ok(mapping)
    }
}

/// Lets the GPU of `context` read and write `region`.
pub fn grant(context: &Context, region: &dyn Region) -> Result<()> {
    let _entered = context.enter()?;
    region.parts().into_iter().try_for_each(|part| allow(location(context), part))
}

/// Lets a GPU or the host read and write a whole allocation. A context must be current.
pub fn allow(location: sys::CUmemLocation, part: Range<Address>) -> Result<()> {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = sys::CUmemAccessDesc { location, flags };
    // SAFETY: the driver refuses a range that is not mapped.
    unsafe { cuda!(cuMemSetAccess(part.start, (part.end - part.start) as usize, &access, 1)) }
}

impl Region for Mapping {
    fn addresses(&self) -> Range<Address> {
        self.address..self.address + self.bytes as u64
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        // SAFETY: a region is dropped only once the work that uses it has ended.
        unsafe {
            let _ = cuda!(cuMemUnmap(self.address, self.bytes));
            let _ = cuda!(cuMemAddressFree(self.address, self.bytes));
        }
    }
}
