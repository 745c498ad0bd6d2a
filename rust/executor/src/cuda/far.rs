//! A window whose header is on the GPU and whose data is in pinned host memory, in one range of
//! addresses. Tests use it to imitate a peer across NVLink on one GPU: data then takes longer than
//! the signal that follows it, unless a fence holds the signal back.

use std::ops::Range;
use std::os::fd::OwnedFd;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUmemLocationType as Location};
use ferry_core::abi::Address;
use ferry_core::{Error, Result};

use super::context::Context;
use super::driver::{attribute, cuda, output};
use super::memory::{Handle, Purpose, allow, grant, properties};
use crate::backend::{PAGE_BYTES, Region};

pub struct FarMapping {
    context: &'static Context,
    header: Range<Address>,
    data: Range<Address>,
}

impl FarMapping {
    /// `header_bytes` must be a multiple of [`PAGE_BYTES`]. The descriptor is the header's alone.
    pub fn allocate(
        context: &'static Context,
        header_bytes: usize,
        data_bytes: usize,
    ) -> Result<(Self, OwnedFd)> {
        let _entered = context.enter()?;
        let data_bytes = data_bytes.next_multiple_of(PAGE_BYTES);
        let (header, page_multiple) = Handle::allocate(context, header_bytes, Purpose::Peers)?;
        if page_multiple != header_bytes {
            return Err(refused(format!("the GPU's pages do not divide {header_bytes} bytes")));
        }
        let (data, host) = on_host(context, data_bytes)?;
        // SAFETY: the range is new, and the driver refuses a size that is not the handle's.
        let mapping = unsafe {
            let bytes = header_bytes + data_bytes;
            let start = output(|start| cuda!(cuMemAddressReserve(start, bytes, PAGE_BYTES, 0, 0)))?;
            let seam = start + header_bytes as u64;
            let mapping = Self { context, header: start..seam, data: seam..start + bytes as u64 };
            cuda!(cuMemMap(start, header_bytes, 0, header.0, 0))?;
            cuda!(cuMemMap(seam, data_bytes, 0, data.0, 0))?;
            mapping
        };
        grant(context, &mapping)?;
        // The driver may use the CPU for a copy between this memory and the host's.
        allow(host, mapping.data.clone())?;
        Ok((mapping, header.export()?))
    }
}

fn refused(cause: String) -> Error {
    Error::Device { call: "putting a window's data in host memory".to_owned(), cause }
}

/// Pins memory on the GPU's NUMA node, or else anywhere, since a container may forbid choosing a node.
fn on_host(context: &Context, bytes: usize) -> Result<(Handle, sys::CUmemLocation)> {
    let total = crate::cpu::capabilities().memory_bytes;
    if bytes > total {
        return Err(Error::OutOfMemory { needed: bytes as u64, free: total as u64 });
    }
    // The node is -1 on a host without NUMA.
    let node = attribute(context.device, Attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID)? as i32;
    let create = |type_, id| {
        let location = sys::CUmemLocation { type_, id };
        let properties = properties(location, Purpose::Own);
        // SAFETY: the call writes through the pointer that it is given.
        let raw = unsafe { output(|raw| cuda!(cuMemCreate(raw, bytes, &properties, 0)))? };
        Ok::<_, Error>((Handle(raw), location))
    };
    create(Location::CU_MEM_LOCATION_TYPE_HOST_NUMA, node.max(0)).or_else(|first| {
        create(Location::CU_MEM_LOCATION_TYPE_HOST, 0).map_err(|second| {
            refused(format!("{bytes} bytes on NUMA node {node}: {first}; on any node: {second}"))
        })
    })
}

impl Region for FarMapping {
    fn addresses(&self) -> Range<Address> {
        self.header.start..self.data.end
    }

    fn parts(&self) -> Vec<Range<Address>> {
        vec![self.header.clone(), self.data.clone()]
    }
}

impl Drop for FarMapping {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        // SAFETY: a region is dropped only once the work that uses it has ended.
        unsafe {
            for part in self.parts() {
                let _ = cuda!(cuMemUnmap(part.start, (part.end - part.start) as usize));
            }
            let _ = cuda!(cuMemAddressFree(self.address(), self.bytes()));
        }
    }
}
