//! The kernels that an executor runs.

use crate::abi;

/// A kernel and its arguments.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "cuda/common/abi.h describes each kernel with its arguments")]
#[allow(clippy::large_enum_variant, reason = "a launch should not allocate")]
pub enum Kernel {
    Layout(abi::LayoutArgs),
    Barrier(abi::BarrierArgs),
    Refuse(abi::RefuseArgs),
    Plan(abi::PlanArgs),
    Expand(abi::ExpandArgs),
    Dispatch(abi::DispatchArgs),
    Combine(abi::CombineArgs),
    CombineWeights(abi::CombineWeightsArgs),
    LowLatencyDispatch(abi::LowLatencyDispatchArgs),
    LowLatencyCombine(abi::LowLatencyCombineArgs),
}
