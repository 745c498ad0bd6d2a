//! One context for each GPU, with all kernels loaded.

use std::collections::BTreeMap;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use ferry_core::{Error, Result};
use parking_lot::Mutex;

use super::driver::{Entered, attribute, cuda, gpu_count, output};
use super::kernels::Kernels;
use crate::backend::{Capabilities, DeviceKind};

/// The driver of CUDA 13.0, with which the kernels are built.
const OLDEST_DRIVER: i32 = 13000;
const OLDEST_GENERATION: usize = 8;

fn unusable(cause: String) -> Error {
    Error::Device { call: "opening a GPU".to_owned(), cause }
}

/// A GPU's primary context, which is the one that the CUDA runtime and torch use.
pub struct Context {
    raw: sys::CUcontext,
    pub device: sys::CUdevice,
    pub capabilities: Capabilities,
    pub kernels: Kernels,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// The context of the GPU with this number, which is opened on first use. Contexts are never
    /// released, since unloading kernels would wait for the whole GPU.
    pub fn of(ordinal: usize) -> Result<&'static Self> {
        static CONTEXTS: Mutex<BTreeMap<usize, &'static Context>> = Mutex::new(BTreeMap::new());
        let mut contexts = CONTEXTS.lock();
        if let Some(context) = contexts.get(&ordinal) {
            return Ok(context);
        }
        let context = Box::leak(Box::new(Self::open(ordinal)?));
        contexts.insert(ordinal, context);
        Ok(context)
    }

    /// Makes this the thread's context for as long as the result lives.
    pub fn enter(&self) -> Result<Entered> {
        Entered::new(self.raw)
    }

    fn open(ordinal: usize) -> Result<Self> {
        let count = gpu_count()?;
        if ordinal >= count {
            return Err(unusable(match count {
                0 => "no NVIDIA GPU and driver were found".to_owned(),
                _ => format!("there is no GPU {ordinal} among the {count} that are visible"),
            }));
        }
        // SAFETY: each call writes through the pointer that it is given.
        let (version, device) = unsafe {
            let version = output(|version| cuda!(cuDriverGetVersion(version)))?;
            (version, output(|device| cuda!(cuDeviceGet(device, ordinal as i32)))?)
        };
        if version < OLDEST_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(unusable(format!(
                "the driver supports CUDA {major}.{minor}, and Ferry needs 13.0 (driver 580)"
            )));
        }
        let capabilities = describe(device)?;
        if capabilities.generation < OLDEST_GENERATION {
            return Err(unusable(format!(
                "the {} has compute capability {}.x, and Ferry needs {OLDEST_GENERATION}.0",
                capabilities.name, capabilities.generation
            )));
        }
        // SAFETY: as above.
        let raw = unsafe { output(|raw| cuda!(cuDevicePrimaryCtxRetain(raw, device)))? };
        let entered = Entered::new(raw)?;
        let kernels = Kernels::load(&entered, capabilities.shared_bytes)?;
        let capabilities =
            Capabilities { ordinal: Some(ordinal), image: Some(kernels.image()?), ..capabilities };
        Ok(Self { raw, device, capabilities, kernels })
    }
}

fn uuid_of(device: sys::CUdevice) -> Result<u128> {
    // SAFETY: the call writes through the pointer that it is given.
    Ok(bytemuck::cast(unsafe { output(|uuid| cuda!(cuDeviceGetUuid_v2(uuid, device)))? }.bytes))
}

fn unreachable_from(device: sys::CUdevice) -> Result<Vec<u128>> {
    let mut unreachable = Vec::new();
    for ordinal in 0..gpu_count()? as i32 {
        // SAFETY: each call writes through the pointer that it is given.
        unsafe {
            let other = output(|other| cuda!(cuDeviceGet(other, ordinal)))?;
            if other != device
                && output(|can| cuda!(cuDeviceCanAccessPeer(can, device, other)))? == 0
            {
                unreachable.push(uuid_of(other)?);
            }
        }
    }
    Ok(unreachable)
}

fn describe(device: sys::CUdevice) -> Result<Capabilities> {
    let attribute = |name| attribute(device, name);
    let mut name = [0_u8; 256];
    // SAFETY: the name's last byte stays 0.
    unsafe { cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))? };
    let pci_address = format!(
        "{:04x}:{:02x}:{:02x}.0",
        attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
        attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
        attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
    );
    let kilohertz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
    let bus_bits = attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?;
    Ok(Capabilities {
        kind: DeviceKind::Cuda,
        name: String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned(),
        uuid: uuid_of(device)?,
        pci_address: Some(pci_address),
        unreachable: unreachable_from(device)?,
        sms: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        cache_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
        // SAFETY: the call writes through the pointer that it is given.
        memory_bytes: unsafe { output(|bytes| cuda!(cuDeviceTotalMem_v2(bytes, device)))? },
        // The memory makes two transfers in each clock cycle.
        memory_gbps: (2 * kilohertz * bus_bits / 8) as f64 / 1e6,
        generation: attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        ordinal: None,
        image: None,
    })
}
