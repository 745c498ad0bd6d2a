//! Evening out the ranks' load, with spare copies of the busy experts.
//!
//! Every rank has the same number of *expert slots*, each with room for one copy of an expert. The calls
//! here turn the router's ids into ids of expert slots, which dispatch and combine then take for ids of
//! experts. The slots are filled in one of two ways:
//!
//! - An [`ExpertMap`] is made on the host from recorded load. A [`Placement`] has it on the device.
//! - [`balance`] plans copies inside each node, on the device and for one batch.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod balanced;
mod batch;
mod copies;
mod file;
mod map;
mod moves;
mod packing;
mod place;

pub use batch::balance;
pub use copies::{CopiedRows, Direction, move_copies};
pub use map::ExpertMap;
pub use moves::move_experts;
pub use place::{Placement, new_placement, place};
