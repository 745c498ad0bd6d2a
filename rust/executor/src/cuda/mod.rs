//! The CUDA executor: a stream, a second one for overlap, and graphs.
//!
//! Ranks that are threads of one process share a context, and one rank's kernel may be spinning
//! until another rank launches its own. A call that waits for the whole context would then
//! deadlock. So there is no `cuMemFree` here, no use of the default stream, and no kernel that
//! loads lazily.

pub mod backend;
pub mod context;
pub mod driver;
mod far;
pub mod gpu;
mod kernels;
mod memory;
mod nvml;
pub mod nvshmem;
mod pinned;
mod rdma;
mod stream;
