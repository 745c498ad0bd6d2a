//! Placing experts, and spare copies of the busy ones, so that ranks get an even load.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod file;
mod map;
mod packing;
mod placement;

pub use map::ExpertMap;
