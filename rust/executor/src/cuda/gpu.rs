//! Access to a GPU's context for the libraries that a link opens, such as NVSHMEM.

use std::ptr;

use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
use ferry_core::Result;
use ferry_core::abi::Address;

use super::context::Context;
use super::driver::{cuda, output};

/// A GPU's context, which is never released. Any thread may use it.
#[derive(Clone, Copy)]
pub struct Gpu(pub(super) &'static Context);

impl Gpu {
    /// Runs `work` with the context current.
    pub fn within<T>(self, work: impl FnOnce() -> T) -> Result<T> {
        self.0.enter().map(|_entered| work())
    }

    /// Whether the driver knows `address` to be another GPU's.
    pub fn lacks(self, address: Address) -> bool {
        // SAFETY: the call writes an int through its pointer.
        let query = |_entered| unsafe {
            output(|ordinal: *mut i32| {
                cuda!(cuPointerGetAttribute(
                    ordinal.cast(),
                    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                    address
                ))
            })
        };
        self.0.enter().and_then(query).is_ok_and(|ordinal| ordinal != self.0.device)
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}
