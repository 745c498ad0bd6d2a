//! The CPU twins of the kernels in `cuda/internode`, where the protocols are explained.
//!
//! A twin uses the same memory layouts, messages and signals as its kernel, but one thread does the
//! work of the whole grid. Each module says how else it differs.

mod cells;
mod combine;
mod dispatch;
mod entry;
mod low_latency;
mod network;
mod rail_combine;
mod relay;
mod rounds;

pub use combine::combine;
pub use dispatch::{dispatch, plan};
pub use entry::{enter, refuse};
pub use low_latency::{combine as low_latency_combine, dispatch as low_latency_dispatch};
pub use rail_combine::run as rail_combine;
