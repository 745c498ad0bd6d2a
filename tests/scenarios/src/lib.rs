//! Scenarios that run on any executor and link, and compare every output with the reference.
//!
//! A [`layer`] is the calls of normal mode, a [`step`] those of low-latency mode, and a [`tour`] a
//! fixed selection of both for checking a link. A [`round_trip`] is only a dispatch and a
//! combine.

mod casts;
pub mod layer;
pub mod round_trip;
pub mod step;
pub mod tour;
