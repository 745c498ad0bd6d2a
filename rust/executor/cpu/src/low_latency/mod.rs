//! The twins of the kernels in `cuda/low_latency`. The internode twins reuse the public parts.

mod combine;
mod dispatch;
mod exchange;
pub mod packed;

pub use combine::{run as combine, sum_tokens, terms_of};
pub use dispatch::run as dispatch;
pub use exchange::begin_call;
