//! Pinned host memory for a window's data, whose header stays on the GPU. Tests use it to imitate a
//! peer across NVLink on one GPU: data then takes longer than the signal that follows it, unless a
//! fence holds the signal back.

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUmemLocationType as Location};
use ferry_core::{Error, Result};

use super::context::Context;
use super::driver::{attribute, cuda, output};
use super::memory::{Handle, Purpose, properties};

fn refused(cause: String) -> Error {
    Error::Device { call: "putting a window's data in host memory".to_owned(), cause }
}

/// Pins memory on the GPU's NUMA node, or else anywhere, since a container may forbid choosing a node.
pub fn allocate(context: &'static Context, bytes: usize) -> Result<Handle> {
    let _entered = context.enter()?;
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
        Ok::<_, Error>(Handle { context, raw, bytes, purpose: Purpose::Own, host: Some(location) })
    };
    create(Location::CU_MEM_LOCATION_TYPE_HOST_NUMA, node.max(0)).or_else(|first| {
        create(Location::CU_MEM_LOCATION_TYPE_HOST, 0).map_err(|second| {
            refused(format!("{bytes} bytes on NUMA node {node}: {first}; on any node: {second}"))
        })
    })
}
