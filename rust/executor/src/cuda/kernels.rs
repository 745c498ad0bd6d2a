//! The embedded kernels.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::{mem, ptr};

use bytemuck::bytes_of;
use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};
use ferry_core::{Error, Kernel, Result, abi};

use super::driver::{Entered, cuda, output};
use crate::backend::{Capabilities, Grid, Work};

/// The driver reads a fatbin's header in place.
#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);

#[derive(Clone, Copy)]
pub struct Function {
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
    /// Each without and with masking.
    low_latency_dispatch: [Function; 2],
    low_latency_combine: [Function; 2],
    over_proxy: InternodeKernels,
    over_nvshmem: OnceLock<Linked>,
}

/// Those of a group of several nodes, which there are once for each way to post a put.
struct InternodeKernels {
    entry: Function,
    refuse: Function,
    plan: Function,
    dispatch: Function,
    combine: Function,
    low_latency_dispatch: Function,
    low_latency_combine: Function,
}

/// The one module that is linked with NVSHMEM.
pub struct Linked {
    pub module: sys::CUmodule,
    pub trial: Function,
    pub flush: Function,
    internode: InternodeKernels,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Linked {}
// SAFETY: as above.
unsafe impl Sync for Linked {}

impl Kernels {
    /// Loads all of them now. Loading one later would wait for a peer's running kernel, which may
    /// be waiting for this one.
    pub fn load(_: &Entered, shared_bytes: usize) -> Result<Self> {
        macro_rules! load {
            ($entry:literal, $fatbin:literal) => {{
                static IMAGE: &Aligned<[u8]> = &Aligned(*include_bytes!(env!($fatbin)));
                Function::find(load_module(&IMAGE.0)?, $entry, shared_bytes)?
            }};
        }
        Ok(Self {
            copy: load!(c"ferry_copy", "FERRY_COPY"),
            layout: load!(c"ferry_layout", "FERRY_LAYOUT"),
            barrier: load!(c"ferry_barrier", "FERRY_BARRIER"),
            refuse: load!(c"ferry_refuse", "FERRY_REFUSE"),
            plan: load!(c"ferry_plan", "FERRY_PLAN").overlapping()?,
            expand: load!(c"ferry_expand", "FERRY_EXPAND"),
            dispatch: load!(c"ferry_dispatch", "FERRY_DISPATCH").overlapping()?,
            combine: load!(c"ferry_combine", "FERRY_COMBINE").overlapping()?,
            combine_weights: load!(c"ferry_combine_weights", "FERRY_COMBINE_WEIGHTS"),
            low_latency_dispatch: [
                load!(c"ferry_low_latency_dispatch", "FERRY_LOW_LATENCY_DISPATCH").overlapping()?,
                load!(c"ferry_low_latency_dispatch", "FERRY_MASKING_DISPATCH").overlapping()?,
            ],
            low_latency_combine: [
                load!(c"ferry_low_latency_combine", "FERRY_LOW_LATENCY_COMBINE").overlapping()?,
                load!(c"ferry_low_latency_combine", "FERRY_MASKING_COMBINE").overlapping()?,
            ],
            over_proxy: InternodeKernels {
                entry: load!(c"ferry_internode_entry", "FERRY_INTERNODE_ENTRY"),
                refuse: load!(c"ferry_internode_refuse", "FERRY_INTERNODE_REFUSE"),
                plan: load!(c"ferry_internode_plan", "FERRY_INTERNODE_PLAN"),
                dispatch: load!(c"ferry_internode_dispatch", "FERRY_INTERNODE_DISPATCH"),
                combine: load!(c"ferry_internode_combine", "FERRY_INTERNODE_COMBINE"),
                low_latency_dispatch: load!(
                    c"ferry_internode_low_latency_dispatch",
                    "FERRY_INTERNODE_LOW_LATENCY_DISPATCH"
                )
                .overlapping()?,
                low_latency_combine: load!(
                    c"ferry_internode_low_latency_combine",
                    "FERRY_INTERNODE_LOW_LATENCY_COMBINE"
                )
                .overlapping()?,
            },
            over_nvshmem: OnceLock::new(),
        })
    }

    /// Loads the module for NVSHMEM, unless that is done. Its ranks are processes, so no peer's kernel
    /// is in this context.
    pub fn link(&self, _: &Entered, image: &'static [u8], gpu: &Capabilities) -> Result<&Linked> {
        if let Some(linked) = self.over_nvshmem.get() {
            return Ok(linked);
        }
        let module = load_module(image).map_err(|error| Error::Device {
            call: format!(
                "loading the kernels for NVSHMEM, which have no PTX, on the {}",
                gpu.name
            ),
            cause: error.to_string(),
        })?;
        let find = |entry| Function::find(module, entry, gpu.shared_bytes);
        // Without PTX, the code that runs is that of the GPU's own generation.
        let overlapping =
            |entry| Ok::<_, Error>(Function { overlaps: gpu.generation >= 9, ..find(entry)? });
        let linked = Linked {
            module,
            trial: find(c"ferry_nvshmem_trial")?,
            flush: find(c"ferry_nvshmem_flush")?,
            internode: InternodeKernels {
                entry: find(c"ferry_internode_entry")?,
                refuse: find(c"ferry_internode_refuse")?,
                plan: find(c"ferry_internode_plan")?,
                dispatch: find(c"ferry_internode_dispatch")?,
                combine: find(c"ferry_internode_combine")?,
                low_latency_dispatch: overlapping(c"ferry_internode_low_latency_dispatch")?,
                low_latency_combine: overlapping(c"ferry_internode_low_latency_combine")?,
            },
        };
        Ok(self.over_nvshmem.get_or_init(|| linked))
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
            Kernel::LowLatencyDispatch(args) => {
                (self.low_latency_dispatch[args.call.peers.is_masking as usize], bytes_of(args))
            }
            Kernel::LowLatencyCombine(args) => {
                (self.low_latency_combine[args.call.peers.is_masking as usize], bytes_of(args))
            }
            Kernel::InternodeEntry(args) => (self.of(&args.internode).entry, bytes_of(args)),
            Kernel::InternodeRefuse(args) => (self.of(&args.internode).refuse, bytes_of(args)),
            Kernel::InternodePlan(args) => (self.of(&args.internode).plan, bytes_of(args)),
            Kernel::InternodeDispatch(args) => (self.of(&args.internode).dispatch, bytes_of(args)),
            Kernel::InternodeCombine(args) => (self.of(&args.internode).combine, bytes_of(args)),
            Kernel::InternodeLowLatencyDispatch(args) => {
                (self.of(&args.internode).low_latency_dispatch, bytes_of(args))
            }
            Kernel::InternodeLowLatencyCombine(args) => {
                (self.of(&args.internode).low_latency_combine, bytes_of(args))
            }
        }
    }

    fn of(&self, internode: &abi::Internode) -> &InternodeKernels {
        match internode.pes {
            0 => &self.over_proxy,
            _ => &self.over_nvshmem.get().expect("the link's set-up has loaded them").internode,
        }
    }
}

/// It is never unloaded.
fn load_module(image: &'static [u8]) -> Result<sys::CUmodule> {
    // SAFETY: the image is a whole fatbin, and the call writes through the pointer that it is given.
    unsafe { output(|module| cuda!(cuModuleLoadData(module, image.as_ptr().cast()))) }
}

impl Function {
    fn find(module: sys::CUmodule, entry: &CStr, shared_bytes: usize) -> Result<Self> {
        // SAFETY: the module is loaded, and each call writes through the pointer that it is given.
        unsafe {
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
    pub unsafe fn launch(self, stream: sys::CUstream, args: &[u8], grid: Grid) -> Result<()> {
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
