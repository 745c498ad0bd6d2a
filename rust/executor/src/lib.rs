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
mod restart;
mod status;
mod tensor;
mod window;
mod wire;

pub use backend::{Capabilities, Grid};
pub use capture_guard::CaptureGuard;
pub use cuda::{Gpu, NvshmemKernels};
pub use device::{Device, DeviceKind};
pub use graph::{Graph, Pending};
pub use launch::{Budget, LaunchContext, Operand, Provenance};
pub use probe::Probe;
pub use status::StatusBlock;
pub use tensor::Tensor;
pub use window::{Identity, Window};
pub use wire::{Waker, WireMemory};

/// No code panics while it holds one of this crate's locks with its data half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
