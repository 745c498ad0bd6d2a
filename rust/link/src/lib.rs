//! What moves bytes between nodes.
//!
//! A rank's kernels post *puts* to a ring in host memory. Its proxy, a thread, gives them to a link,
//! and raises a signal for each put that arrives. Puts may arrive in any order.
#![warn(missing_docs)]

mod affinity;
mod connect;
mod doorbell;
mod link;
mod machine;
mod port;
mod proxy;
mod simulated;
mod tcp;
mod verbs;
mod wire;

pub use connect::{Connected, Link, connect};
pub use proxy::{Handle, Observer, Proxy};

/// No code panics while it holds one of this crate's locks with its data half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
