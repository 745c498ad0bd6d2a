//! Low-latency mode. Each function checks its arguments and gives a [`Call`], whose halves are then
//! queued together or apart; the protocol is in `cuda/low_latency`, and across
//! nodes in `cuda/internode`.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod across;
mod call;
mod combine;
mod dispatch;
mod slots;

pub use call::{Call, SentCall};
pub use combine::{LowLatencyCombine, combine};
pub use dispatch::{Cast, LowLatencyDispatch, LowLatencyPlan, dispatch, with_plan_tables};
pub use slots::{LowLatencyOptions, Slots};
