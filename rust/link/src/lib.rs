//! What moves bytes between nodes.
//!
//! A rank's kernels post *puts* to a ring in host memory. Its proxy, a thread, gives them to a link,
//! and raises a signal for each put that arrives. Puts may arrive in any order. With NVSHMEM, kernels
//! post to that instead, and there is no proxy.
#![warn(missing_docs)]

mod affinity;
mod connect;
mod doorbell;
mod driver;
mod gdrcopy;
mod machine;
mod nvshmem;
mod port;
mod proxy;
mod signals;
mod simulated;
pub mod survey;
mod tcp;
mod verbs;
mod wire;

pub use connect::{Connected, Link, connect};
pub use nvshmem::{Flusher, connect_nvshmem};
pub use proxy::{Handle, Observer, Proxy};

/// No code panics while it holds one of this crate's locks with its data half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// The loader's own words.
fn loader_cause(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or(error.to_string(), ToString::to_string)
}
