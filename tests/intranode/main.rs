//! Normal mode inside a node, on both executors.

mod faults;
mod large;
mod lifetimes;
mod scenario;
mod shapes;
