//! Normal mode, on both executors. What holds across nodes too is also run across them.

mod faults;
mod large;
mod lifetimes;
mod shapes;
