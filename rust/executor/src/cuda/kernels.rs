//! The embedded kernels.

use std::ffi::CStr;
use std::ptr;

use bytemuck::bytes_of;
use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};
use ferry_core::{Kernel, Result};

use super::driver::{Entered, cuda, output};
use crate::backend::Grid;

/// The driver reads a fatbin's header in place.
#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);

macro_rules! kernels {
    ($($variant:ident: $field:ident, $entry:literal, $fatbin:literal;)*) => {
        pub struct Kernels {
            $($field: sys::CUfunction,)*
        }

        impl Kernels {
            /// Loads all of them now. Loading one later would wait for a peer's running kernel,
            /// which may be waiting for this one.
            pub fn load(_: &Entered, shared_bytes: usize) -> Result<Self> {
                Ok(Self {
                    $($field: {
                        static IMAGE: &Aligned<[u8]> = &Aligned(*include_bytes!(env!($fatbin)));
                        load(&IMAGE.0, $entry, shared_bytes)?
                    },)*
                })
            }

            fn select<'a>(&self, kernel: &'a Kernel) -> (sys::CUfunction, &'a [u8]) {
                match kernel {
                    $(Kernel::$variant(args) => (self.$field, bytes_of(args)),)*
                }
            }
        }
    };
}

kernels! {
    Layout: layout, c"ferry_layout", "FERRY_LAYOUT";
    Barrier: barrier, c"ferry_barrier", "FERRY_BARRIER";
    Refuse: refuse, c"ferry_refuse", "FERRY_REFUSE";
    Plan: plan, c"ferry_plan", "FERRY_PLAN";
    Expand: expand, c"ferry_expand", "FERRY_EXPAND";
    Dispatch: dispatch, c"ferry_dispatch", "FERRY_DISPATCH";
    Combine: combine, c"ferry_combine", "FERRY_COMBINE";
    CombineWeights: combine_weights, c"ferry_combine_weights", "FERRY_COMBINE_WEIGHTS";
    LowLatencyDispatch: low_latency_dispatch, c"ferry_low_latency_dispatch",
        "FERRY_LOW_LATENCY_DISPATCH";
    LowLatencyCombine: low_latency_combine, c"ferry_low_latency_combine",
        "FERRY_LOW_LATENCY_COMBINE";
}

fn load(image: &'static [u8], entry: &CStr, shared_bytes: usize) -> Result<sys::CUfunction> {
    // SAFETY: the image is a whole fatbin, and each call writes through the pointer it is given.
    unsafe {
        let module = output(|module| cuda!(cuModuleLoadData(module, image.as_ptr().cast())))?;
        let function =
            output(|function| cuda!(cuModuleGetFunction(function, module, entry.as_ptr())))?;
        cuda!(cuFuncLoad(function))?;
        let fixed = Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
        let fixed = output(|bytes| cuda!(cuFuncGetAttribute(bytes, fixed, function)))?;
        let dynamic = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        cuda!(cuFuncSetAttribute(function, dynamic, shared_bytes as i32 - fixed))?;
        Ok(function)
    }
}

impl Kernels {
    /// # Safety
    ///
    /// The memory that `kernel` names must be valid until it has run.
    pub unsafe fn launch(
        &self,
        _: &Entered,
        stream: sys::CUstream,
        kernel: &Kernel,
        grid: Grid,
    ) -> Result<()> {
        let (function, args) = self.select(kernel);
        let mut parameters = [args.as_ptr().cast_mut().cast()];
        let (blocks, threads) = (grid.blocks, grid.warps * 32);
        // SAFETY: each kernel takes the one struct that its variant holds, which the driver copies.
        unsafe {
            cuda!(cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                grid.shared_bytes,
                stream,
                parameters.as_mut_ptr(),
                ptr::null_mut(),
            ))
        }
    }
}
