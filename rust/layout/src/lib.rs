//! Where tokens go in normal mode, and the checks on that mode's calls.
//!
//! A [`Layout`] counts one rank's tokens without talking to a peer. A [`Plan`] is what the ranks
//! learn by exchanging their layouts. The functions for dispatch and combine check a call's tensors
//! against a plan, and turn them into a kernel's arguments. A [`Transport`] then sizes the kernel
//! and queues it: `rust/intranode` has the transport for one node, and `rust/internode` the one for
//! several.
//!
//! A function that fails has not begun the call that the peers are waiting for, so its caller must
//! follow it with [`Transport::refuse`].
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod combine;
mod copies;
pub mod dense;
mod dispatch;
mod expand;
pub mod interop;
mod layout;
mod plan;
mod plan_options;
mod planning;
mod transport;
mod weights;

pub use combine::{CombineOptions, combine, invariant};
pub use dispatch::{DispatchOptions, Padding, check_dispatch};
pub use layout::{CallerTables, Layout, NodeMap, layout};
pub use plan::Plan;
pub use plan_options::PlanOptions;
pub use planning::{PlanRequest, PlanSize, Routing};
pub use transport::Transport;
pub use weights::{combine_weights, dispatch_weights};
