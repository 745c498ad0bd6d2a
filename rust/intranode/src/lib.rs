//! Normal mode. Each function checks its arguments and gives them to a [`Carrier`], which sizes its
//! kernel and queues it. [`OneNode`] is the carrier inside a node, whose protocols are in
//! `cuda/intranode`.
//!
//! A function that fails has not begun the call that the peers are waiting for, so its caller
//! follows it with [`Carrier::refuse`].
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod carrier;
mod combine;
mod dispatch;
mod geometry;
mod plan;
mod roles;

pub use carrier::{Carrier, OneNode};
pub use combine::{CombineOptions, combine, combine_weights};
pub use dispatch::{DispatchOptions, Padding, dispatch};
pub use plan::{Plan, PlanOptions, dispatch_weights, plan};
