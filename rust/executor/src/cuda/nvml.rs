//! Asks NVML, which comes with the driver, for a GPU's NVLink domain. CUDA has no call for that.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr;

use ferry_core::{Error, Result};
use libloading::{Library, Symbol};

use crate::fabric::Domain;

const LIBRARY: &str = "libnvidia-ml.so.1";
const SUCCESS: u32 = 0;
const ERROR_NOT_SUPPORTED: u32 = 3;
const STATE_NOT_SUPPORTED: u8 = 0;
const STATE_COMPLETED: u8 = 3;

/// `nvmlGpuFabricInfo_v2_t`.
#[repr(C)]
#[derive(Default)]
struct FabricInfo {
    version: u32,
    cluster_uuid: [u8; 16],
    status: u32,
    clique: u32,
    state: u8,
    health_mask: u32,
}

const FABRIC_INFO_VERSION: u32 = 2 << 24 | size_of::<FabricInfo>() as u32;

fn failed(cause: impl ToString) -> Error {
    Error::Device { call: "asking NVML for the NVLink domain".to_owned(), cause: cause.to_string() }
}

impl FabricInfo {
    /// The GPUs of a single board with NVSwitches register too, but their cluster's UUID is zero.
    fn domain(&self) -> Result<Option<Domain>> {
        let domain =
            Domain { cluster_uuid: u128::from_be_bytes(self.cluster_uuid), clique: self.clique };
        match (self.state, self.status) {
            (STATE_NOT_SUPPORTED, _) => Ok(None),
            (STATE_COMPLETED, SUCCESS) => Ok((domain.cluster_uuid != 0).then_some(domain)),
            (state, status) => Err(failed(format!(
                "the GPU has not registered with the fabric manager (state {state}, status {status})"
            ))),
        }
    }
}

/// The domain of the GPU at `pci_address`, if it is in one.
pub fn domain(pci_address: &str) -> Result<Option<Domain>> {
    let address = CString::new(pci_address).map_err(failed)?;
    // SAFETY: the signatures are those of nvml.h, and the calls write through their pointers.
    unsafe {
        // The library stays loaded, since the host program may use it too and it has threads.
        let library = &*Box::leak(Box::new(Library::new(LIBRARY).map_err(failed)?));
        let describe: Symbol<unsafe extern "C" fn(u32) -> *const c_char> =
            library.get(b"nvmlErrorString").map_err(failed)?;
        let check = |status| match status {
            SUCCESS => Ok(()),
            _ => Err(failed(CStr::from_ptr(describe(status)).to_string_lossy())),
        };
        let [start, stop] = [&b"nvmlInit_v2"[..], b"nvmlShutdown"]
            .map(|name| library.get::<unsafe extern "C" fn() -> u32>(name).map_err(failed));
        let find: Symbol<unsafe extern "C" fn(*const c_char, *mut *mut c_void) -> u32> =
            library.get(b"nvmlDeviceGetHandleByPciBusId_v2").map_err(failed)?;
        let query: Symbol<unsafe extern "C" fn(*mut c_void, *mut FabricInfo) -> u32> =
            library.get(b"nvmlDeviceGetGpuFabricInfoV").map_err(failed)?;

        // NVML counts its users, so this does not end it for the host program.
        let (stop, mut gpu) = (stop?, ptr::null_mut());
        check(start?())?;
        let mut info = FabricInfo { version: FABRIC_INFO_VERSION, ..FabricInfo::default() };
        let status = match find(address.as_ptr(), &mut gpu) {
            SUCCESS => query(gpu, &mut info),
            status => status,
        };
        stop();
        if status == ERROR_NOT_SUPPORTED { Ok(None) } else { check(status).and(info.domain()) }
    }
}

#[cfg(test)]
mod tests {
    use googletest::prelude::*;

    use super::*;

    #[gtest]
    fn only_a_registered_gpu_with_a_cluster_is_in_a_domain() {
        expect_eq!(FABRIC_INFO_VERSION, 0x0200_0024);
        let domain = |byte, state, status| {
            let info = FabricInfo {
                cluster_uuid: [byte; 16],
                clique: 7,
                state,
                status,
                ..Default::default()
            };
            info.domain().map(|it| it.map(|it| it.to_string())).map_err(|error| error.to_string())
        };
        expect_eq!(domain(0xab, 3, 0), Ok(Some("ab".repeat(16) + ".7")));
        expect_eq!(domain(0, 3, 0), Ok(None));
        expect_eq!(domain(0xab, 0, 0), Ok(None));
        expect_that!(domain(0xab, 2, 0), err(contains_substring("not registered")));
        expect_that!(domain(0xab, 3, 999), err(contains_substring("status 999")));
    }
}
