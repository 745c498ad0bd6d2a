//! What Ferry needs to know of a torch tensor, whether DLPack or the tensor's methods have told it.

use ferry::DType;

/// The most dimensions whose sizes and strides are recorded.
pub const MAX_DIMENSIONS: usize = 4;

pub struct Description {
    /// The GPU's ordinal, or -1 for the CPU, as `Tensor.get_device` gives it.
    pub gpu: i64,
    pub address: usize,
    pub dimensions: usize,
    pub sizes: [usize; MAX_DIMENSIONS],
    /// In elements.
    pub strides: [usize; MAX_DIMENSIONS],
    pub dtype: DType,
}
