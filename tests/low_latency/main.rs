//! Low-latency mode, on both executors.

mod faults;
mod ordering;
mod shapes;
mod soak;
