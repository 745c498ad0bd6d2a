//! The embedded kernels.

use std::ffi::CStr;
use std::{mem, ptr};

use bytemuck::bytes_of;
use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};
use ferry_core::{Kernel, Result, abi};

use super::driver::{Entered, cuda, output};
use crate::backend::{Grid, Work};

/// The driver reads a fatbin's header in place.
#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);

#[derive(Clone, Copy)]
struct Function {
    raw: sys::CUfunction,
    /// Whether it may begin while the kernel before it ends, because it waits for that itself.
    overlaps: bool,
}

pub struct Kernels {
    copy: Function,
    layout: Function,
    barrier: Function,
    refuse: Function,
    plan: Function,
    expand: Function,
    dispatch: Function,
    combine: Function,
    combine_weights: Function,
    low_latency_dispatch: Function,
    low_latency_combine: Function,
    cluster_entry: Function,
    cluster_refuse: Function,
    cluster_plan: Function,
    cluster_dispatch: Function,
    cluster_combine: Function,
    cluster_low_latency_dispatch: Function,
    cluster_low_latency_combine: Function,
}

impl Kernels {
    /// Loads all of them now. Loading one later would wait for a peer's running kernel, which may
    /// be waiting for this one.
    pub fn load(_: &Entered, shared_bytes: usize) -> Result<Self> {
        macro_rules! load {
            ($entry:literal, $fatbin:literal) => {{
                static IMAGE: &Aligned<[u8]> = &Aligned(*include_bytes!(env!($fatbin)));
                Function::load(&IMAGE.0, $entry, shared_bytes)?
            }};
        }
        Ok(Self {
            copy: load!(c"ferry_copy", "FERRY_COPY"),
            layout: load!(c"ferry_layout", "FERRY_LAYOUT"),
            barrier: load!(c"ferry_barrier", "FERRY_BARRIER"),
            refuse: load!(c"ferry_refuse", "FERRY_REFUSE"),
            plan: load!(c"ferry_plan", "FERRY_PLAN"),
            expand: load!(c"ferry_expand", "FERRY_EXPAND"),
            dispatch: load!(c"ferry_dispatch", "FERRY_DISPATCH"),
            combine: load!(c"ferry_combine", "FERRY_COMBINE"),
            combine_weights: load!(c"ferry_combine_weights", "FERRY_COMBINE_WEIGHTS"),
            low_latency_dispatch: load!(
                c"ferry_low_latency_dispatch",
                "FERRY_LOW_LATENCY_DISPATCH"
            )
            .overlapping()?,
            low_latency_combine: load!(c"ferry_low_latency_combine", "FERRY_LOW_LATENCY_COMBINE")
                .overlapping()?,
            cluster_entry: load!(c"ferry_cluster_entry", "FERRY_CLUSTER_ENTRY"),
            cluster_refuse: load!(c"ferry_cluster_refuse", "FERRY_CLUSTER_REFUSE"),
            cluster_plan: load!(c"ferry_cluster_plan", "FERRY_CLUSTER_PLAN"),
            cluster_dispatch: load!(c"ferry_cluster_dispatch", "FERRY_CLUSTER_DISPATCH"),
            cluster_combine: load!(c"ferry_cluster_combine", "FERRY_CLUSTER_COMBINE"),
            cluster_low_latency_dispatch: load!(
                c"ferry_cluster_low_latency_dispatch",
                "FERRY_CLUSTER_LOW_LATENCY_DISPATCH"
            )
            .overlapping()?,
            cluster_low_latency_combine: load!(
                c"ferry_cluster_low_latency_combine",
                "FERRY_CLUSTER_LOW_LATENCY_COMBINE"
            )
            .overlapping()?,
        })
    }

    /// # Safety
    ///
    /// The memory that `work` names must be valid until it has run.
    pub unsafe fn submit(&self, _: &Entered, stream: sys::CUstream, work: &Work) -> Result<()> {
        let copy = match *work {
            Work::Copy { to, from, bytes } => {
                abi::CopyArgs { to, from, bytes: bytes as u64, fill: 0 }
            }
            Work::Fill { to, byte, bytes } => {
                abi::CopyArgs { to, from: 0, bytes: bytes as u64, fill: byte.into() }
            }
            Work::Launch(ref kernel, grid) => {
                let (function, args) = self.select(kernel);
                // SAFETY: the caller's promise.
                return unsafe { function.launch(stream, args, grid) };
            }
        };
        let blocks = copy.bytes.div_ceil(abi::COPY_BLOCK_BYTES.into()).clamp(1, 1 << 30) as u32;
        let grid = Grid { blocks, warps: abi::COPY_WARPS, shared_bytes: 0 };
        // SAFETY: the caller's promise.
        unsafe { self.copy.launch(stream, bytes_of(&copy), grid) }
    }

    fn select<'a>(&self, kernel: &'a Kernel) -> (Function, &'a [u8]) {
        match kernel {
            Kernel::Layout(args) => (self.layout, bytes_of(args)),
            Kernel::Barrier(args) => (self.barrier, bytes_of(args)),
            Kernel::Refuse(args) => (self.refuse, bytes_of(args)),
            Kernel::Plan(args) => (self.plan, bytes_of(args)),
            Kernel::Expand(args) => (self.expand, bytes_of(args)),
            Kernel::Dispatch(args) => (self.dispatch, bytes_of(args)),
            Kernel::Combine(args) => (self.combine, bytes_of(args)),
            Kernel::CombineWeights(args) => (self.combine_weights, bytes_of(args)),
            Kernel::LowLatencyDispatch(args) => (self.low_latency_dispatch, bytes_of(args)),
            Kernel::LowLatencyCombine(args) => (self.low_latency_combine, bytes_of(args)),
            Kernel::ClusterEntry(args) => (self.cluster_entry, bytes_of(args)),
            Kernel::ClusterRefuse(args) => (self.cluster_refuse, bytes_of(args)),
            Kernel::ClusterPlan(args) => (self.cluster_plan, bytes_of(args)),
            Kernel::ClusterDispatch(args) => (self.cluster_dispatch, bytes_of(args)),
            Kernel::ClusterCombine(args) => (self.cluster_combine, bytes_of(args)),
            Kernel::ClusterLowLatencyDispatch(args) => {
                (self.cluster_low_latency_dispatch, bytes_of(args))
            }
            Kernel::ClusterLowLatencyCombine(args) => {
                (self.cluster_low_latency_combine, bytes_of(args))
            }
        }
    }
}

impl Function {
    fn load(image: &'static [u8], entry: &CStr, shared_bytes: usize) -> Result<Self> {
        // SAFETY: the image is a whole fatbin, and each call writes through the pointer it is given.
        unsafe {
            let module = output(|module| cuda!(cuModuleLoadData(module, image.as_ptr().cast())))?;
            let raw = output(|raw| cuda!(cuModuleGetFunction(raw, module, entry.as_ptr())))?;
            cuda!(cuFuncLoad(raw))?;
            let function = Self { raw, overlaps: false };
            let fixed = function.attribute(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
            let dynamic = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            cuda!(cuFuncSetAttribute(raw, dynamic, shared_bytes as i32 - fixed))?;
            Ok(function)
        }
    }

    /// For a kernel that calls `await_previous_kernel`, which does nothing in code for compute_80.
    fn overlapping(self) -> Result<Self> {
        Ok(Self {
            overlaps: self.attribute(Attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION)? >= 90,
            ..self
        })
    }

    fn attribute(self, attribute: Attribute) -> Result<i32> {
        // SAFETY: the call writes through the pointer that it is given.
        unsafe { output(|value| cuda!(cuFuncGetAttribute(value, attribute, self.raw))) }
    }

    /// # Safety
    ///
    /// `args` must be the one struct that the kernel takes, and the memory it names valid.
    unsafe fn launch(self, stream: sys::CUstream, args: &[u8], grid: Grid) -> Result<()> {
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            // SAFETY: a union of plain data.
            value: unsafe { mem::zeroed() },
        };
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.warps * 32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes,
            hStream: stream,
            attrs: &mut overlap,
            numAttrs: self.overlaps.into(),
        };
        let mut parameters = [args.as_ptr().cast_mut().cast()];
        // SAFETY: the caller's promise. The driver copies the struct.
        unsafe {
            cuda!(cuLaunchKernelEx(&config, self.raw, parameters.as_mut_ptr(), ptr::null_mut()))
        }
    }
}
