//! What runs kernels and owns memory: a GPU through the CUDA driver, or the calling thread.
//!
//! [`Device`], [`Tensor`], [`Graph`] and [`Pending`] are part of Ferry's public API. The rest is for
//! the crates of the modes, which are trusted to describe memory truthfully to a kernel.
#![warn(missing_docs)]

mod backend;
mod capture_guard;
mod closing;
mod cpu;
mod cuda;
mod device;
mod graph;
pub mod interop;
mod launch;
mod pool;
mod probe;
mod queue;
mod restart;
mod status;
mod tensor;
mod window;
mod wire;

pub use backend::{Capabilities, DeviceKind, Grid};
pub use capture_guard::CaptureGuard;
pub use cuda::gpu::Gpu;
pub use cuda::nvshmem::NvshmemKernels;
pub use device::Device;
pub use graph::{Graph, Pending};
pub use launch::{Budget, LaunchContext, Operand, Provenance};
pub use probe::Probe;
pub use status::StatusBlock;
pub use tensor::Tensor;
pub use window::{Identity, Window};
pub use wire::{Waker, WireMemory};
