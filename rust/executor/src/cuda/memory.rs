//! GPU memory, through the driver's virtual memory calls.
//!
//! Unlike `cuMemAlloc`'s, such memory outlives a killed process while a peer maps it, and freeing
//! it does not wait for every running kernel.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUmemAllocationHandleType as HandleType, CUresult};
use ferry_core::abi::Address;
use ferry_core::{Error, Result};
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use super::context::Context;
use super::driver::{Entered, attribute, check, cuda, output};
use super::{far, nvml};
use crate::backend::{Location, PAGE_BYTES, Pages, Region, VirtualMemory};
use crate::fabric::{Domain, Shareable};
use crate::reservation::Reservation;

const DESCRIPTOR: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const FABRIC: HandleType = HandleType::CU_MEM_HANDLE_TYPE_FABRIC;

/// Makes `context` current, and keeps Ferry's other threads out of the virtual memory calls. Ranks
/// that are threads map, export and unmap the same handles, and driver 580 has corrupted its heap
/// when they did so at the same time.
fn enter(context: &Context) -> Result<(Entered, ReentrantMutexGuard<'static, ()>)> {
    static CALLS: ReentrantMutex<()> = ReentrantMutex::new(());
    Ok((context.enter()?, CALLS.lock()))
}

/// Physical memory. A mapping keeps it alive by itself.
pub struct Handle {
    pub context: &'static Context,
    pub raw: sys::CUmemGenericAllocationHandle,
    pub bytes: usize,
    pub purpose: Purpose,
    /// Where on the host the memory is, if it is not on a GPU.
    pub host: Option<sys::CUmemLocation>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let Ok(_entered) = enter(self.context) else { return };
        // SAFETY: the handle is this value's own.
        let _ = unsafe { cuda!(cuMemRelease(self.raw)) };
    }
}

/// Who is to access an allocation: only this GPU, the host's other ranks too, those of its whole
/// NVLink domain, or an RDMA adapter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Own,
    Peers,
    Domain,
    Adapter,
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
            Purpose::Domain => FABRIC,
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
    /// Allocates whole pages on the GPU.
    fn allocate(context: &'static Context, bytes: usize, purpose: Purpose) -> Result<Self> {
        let _entered = enter(context)?;
        let properties = properties(location(context), purpose);
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: each call writes through the pointers that it is given.
        unsafe {
            let unit =
                output(|unit| cuda!(cuMemGetAllocationGranularity(unit, &properties, minimum)))?;
            let rounded = bytes.next_multiple_of(unit);
            let (mut free, mut total, mut raw) = (0, 0, 0);
            cuda!(cuMemGetInfo_v2(&mut free, &mut total))?;
            let exhausted = Error::OutOfMemory { needed: bytes as u64, free: free as u64 };
            if rounded > total {
                return Err(exhausted);
            }
            match sys::cuMemCreate(&mut raw, rounded, &properties, 0) {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(exhausted),
                status => check("cuMemCreate", status)?,
            }
            Ok(Self { context, raw, bytes: rounded, purpose, host: None })
        }
    }
}

impl Pages for Handle {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn export(&self) -> Result<Shareable> {
        let _entered = enter(self.context)?;
        // SAFETY: the call writes a fabric handle or a new descriptor through its pointer.
        unsafe {
            let export = |to, kind| cuda!(cuMemExportToShareableHandle(to, self.raw, kind, 0));
            Ok(match self.purpose {
                Purpose::Domain => {
                    let handle =
                        output(|to: *mut sys::CUmemFabricHandle| export(to.cast(), FABRIC));
                    Shareable::Fabric(handle?.data)
                }
                _ => {
                    let fd = output(|to: *mut RawFd| export(to.cast(), DESCRIPTOR));
                    Shareable::Descriptor(OwnedFd::from_raw_fd(fd?))
                }
            })
        }
    }

    unsafe fn map(&self, start: Address) -> Result<()> {
        let (_entered, mapped) = (enter(self.context)?, start..start + self.bytes as u64);
        // SAFETY: the caller's promise. The driver refuses a size that is not the handle's.
        unsafe { cuda!(cuMemMap(start, self.bytes, 0, self.raw, 0))? };
        // The driver may use the CPU for a copy between pinned memory and the host's.
        let mut users = [location(self.context)].into_iter().chain(self.host);
        users.try_for_each(|user| allow(user, mapped.clone())).inspect_err(|_| {
            // SAFETY: nothing has used the mapping.
            unsafe { GpuMemory(self.context).unmap(mapped.clone()) }
        })
    }
}

/// Lets a GPU or the host read and write a whole allocation. A context must be current.
fn allow(location: sys::CUmemLocation, part: Range<Address>) -> Result<()> {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = sys::CUmemAccessDesc { location, flags };
    // SAFETY: the driver refuses a range that is not mapped.
    unsafe { cuda!(cuMemSetAccess(part.start, (part.end - part.start) as usize, &access, 1)) }
}

pub struct GpuMemory(pub &'static Context);

impl VirtualMemory for GpuMemory {
    fn allocate(&self, bytes: usize, location: Location) -> Result<Box<dyn Pages>> {
        let handle = match location {
            Location::Device => Handle::allocate(self.0, bytes, Purpose::Peers)?,
            Location::Fabric => Handle::allocate(self.0, bytes, Purpose::Domain)?,
            Location::Far => far::allocate(self.0, bytes)?,
        };
        if handle.bytes != bytes {
            let cause = format!("the GPU's pages do not divide {bytes} bytes");
            return Err(Error::Device { call: "allocating a window".to_owned(), cause });
        }
        Ok(Box::new(handle))
    }

    fn import(&self, mut from: Shareable<BorrowedFd<'_>>, bytes: usize) -> Result<Box<dyn Pages>> {
        let _entered = enter(self.0)?;
        let (handle, kind) = match &mut from {
            Shareable::Descriptor(fd) => {
                (ptr::without_provenance_mut(fd.as_raw_fd() as usize), DESCRIPTOR)
            }
            Shareable::Fabric(handle) => (handle.as_mut_ptr().cast(), FABRIC),
        };
        // SAFETY: the driver checks the handle. It takes a file descriptor in place of a pointer.
        let raw =
            unsafe { output(|raw| cuda!(cuMemImportFromShareableHandle(raw, handle, kind)))? };
        Ok(Box::new(Handle { context: self.0, raw, bytes, purpose: Purpose::Own, host: None }))
    }

    fn domain(&self) -> Result<Option<Domain>> {
        let has_handles = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED;
        match &self.0.capabilities.pci_address {
            Some(address) if attribute(self.0.device, has_handles)? != 0 => nvml::domain(address),
            _ => Ok(None),
        }
    }

    fn reserve(&self, bytes: usize) -> Result<Address> {
        let _entered = enter(self.0)?;
        // SAFETY: the call writes through the pointer that it is given.
        unsafe { output(|start| cuda!(cuMemAddressReserve(start, bytes, PAGE_BYTES, 0, 0))) }
    }

    fn grant(&self, mapped: Range<Address>) -> Result<()> {
        let _entered = enter(self.0)?;
        allow(location(self.0), mapped)
    }

    unsafe fn unmap(&self, Range { start, end }: Range<Address>) {
        let Ok(_entered) = enter(self.0) else { return };
        // SAFETY: the caller's promise. The driver refuses a range that is not mapped.
        let _ = unsafe { cuda!(cuMemUnmap(start, (end - start) as usize)) };
    }

    unsafe fn free(&self, Range { start, end }: Range<Address>) {
        let Ok(_entered) = enter(self.0) else { return };
        // SAFETY: the caller's promise.
        let _ = unsafe { cuda!(cuMemAddressFree(start, (end - start) as usize)) };
    }
}

/// GPU memory that no other process maps.
pub struct Private {
    reservation: Reservation,
    context: &'static Context,
    purpose: Purpose,
}

impl Private {
    pub fn new(context: &'static Context, bytes: usize, purpose: Purpose) -> Result<Self> {
        let handle = Handle::allocate(context, bytes, purpose)?;
        let reservation = Reservation::holding(Arc::new(GpuMemory(context)), &handle)?;
        Ok(Self { reservation, context, purpose })
    }
}

impl Region for Private {
    fn addresses(&self) -> Range<Address> {
        self.reservation.addresses()
    }

    unsafe fn release(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.reservation.clear() }
    }

    fn restore(&self) -> Result<()> {
        let handle = Handle::allocate(self.context, self.bytes(), self.purpose)?;
        // SAFETY: nothing uses a region that has been released.
        unsafe { self.reservation.map(0, &handle) }
    }
}
