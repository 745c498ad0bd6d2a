//! The executors, which run kernels and own memory: a GPU through the CUDA driver, or the calling
//! thread on the CPU.
//!
//! [`Device`], [`Tensor`], [`Graph`] and [`Pending`] are part of Ferry's public API. The rest is
//! for Ferry's other crates, which are trusted to give a kernel only valid addresses and sizes.
//!
//! From the bottom up: `backend` has the trait that `cpu` and `cuda` implement. `queue` adds a heap
//! to a backend, and keeps memory alive for captured and overlapped work. A [`Device`] is a queue
//! behind a lock. Tensors, graphs and a rank's [`Window`] are made on a device, and
//! [`LaunchContext`] launches kernels on a window.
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
pub mod simulator;
mod status;
mod tensor;
mod ulimit;
mod window;
mod wire;

pub use backend::{Capabilities, DeviceKind, Grid, LaunchOptions};
pub use capture_guard::CaptureGuard;
pub use cuda::gpu::Gpu;
pub use cuda::nvshmem::NvshmemKernels;
pub use device::Device;
pub use graph::{Graph, Pending};
pub use launch::{Budget, LaunchContext, Operand, Provenance};
pub use probe::Probe;
pub use status::StatusBlock;
pub use tensor::Tensor;
pub use window::{Identity, Window, WindowOptions};
pub use wire::{Waker, WireMemory};
