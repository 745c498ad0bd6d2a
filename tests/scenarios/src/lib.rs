//! A layer of each mode, with every output compared with the reference, on any executor and link.

pub mod cluster;
pub mod layer;
pub mod step;
