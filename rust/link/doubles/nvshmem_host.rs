//! Stands in for the host library of an NVSHMEM that Ferry has no kernels for. It has no other
//! call, so a test also shows that none is made.

use std::ffi::c_int;

#[unsafe(no_mangle)]
pub extern "C" fn nvshmemx_vendor_get_version_info(
    major: &mut c_int,
    minor: &mut c_int,
    patch: &mut c_int,
) {
    (*major, *minor, *patch) = (3, 4, 999);
}
