//! The twins of the kernels in `cuda/internode`, which explains the protocols.

mod combine;
mod dispatch;
mod entry;
mod low_latency;
mod network;
mod relay;
mod rounds;

pub use combine::combine;
pub use dispatch::{dispatch, plan};
pub use entry::{enter, refuse};
pub use low_latency::{combine as low_latency_combine, dispatch as low_latency_dispatch};
