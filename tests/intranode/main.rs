//! Normal mode, on both executors. Cases that also hold across nodes run there too.

mod eager;
mod faults;
mod large;
mod lifetimes;
mod memory;
mod shapes;
