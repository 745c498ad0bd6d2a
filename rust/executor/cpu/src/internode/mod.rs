//! The twins of the kernels in `cuda/internode`, which explains the protocols.

mod combine;
mod entry;
mod fabric;
mod low_latency;
mod outward;
mod relay;
mod rounds;

pub use combine::combine;
pub use entry::{enter, refuse};
pub use low_latency::{combine as low_latency_combine, dispatch as low_latency_dispatch};
pub use outward::{dispatch, plan};
