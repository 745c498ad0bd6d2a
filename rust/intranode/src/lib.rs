//! Normal mode. Each function checks its arguments and gives them to a [`Transport`], which sizes its
//! kernel and queues it. [`OneNode`] is the carrier inside a node, whose protocols are in
//! `cuda/intranode`.
//!
//! A function that fails has not begun the call that the peers are waiting for, so its caller
//! follows it with [`Transport::refuse`].
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod combine;
mod dispatch;
mod geometry;
mod plan;
mod roles;
mod transport;

pub use combine::{CombineOptions, combine, combine_weights};
pub use dispatch::{DispatchOptions, Padding, dispatch};
pub use plan::{Plan, PlanOptions, dispatch_weights, plan};
pub use transport::{OneNode, Transport};
