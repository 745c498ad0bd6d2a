//! The CUDA executor: a stream, a second one for overlap, and graphs.
//!
//! Ranks that are threads of one process share a context, and one's kernel may be waiting for a
//! launch of another's. So nothing here waits for the whole context: there is no `cuMemFree`, no
//! use of the default stream, and no kernel that loads lazily.

pub mod backend;
pub mod context;
pub mod driver;
pub mod gpu;
mod kernels;
mod memory;
pub mod nvshmem;
mod pinned;
mod rdma;
mod stream;
