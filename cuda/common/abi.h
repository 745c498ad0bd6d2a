// What the host, the kernels and the ranks of a group agree on: limits, the layout of a window, and
// each kernel's arguments. Rust reads this file through bindgen, and the CPU executor runs the same
// arguments as the GPU does.
//
// It is plain C, and no struct has hidden padding. An address of 0 means "absent". Tensors are
// row-major and dense unless strides are given.
#ifndef CUDA_COMMON_ABI_H_
#define CUDA_COMMON_ABI_H_

#include "cuda/common/abi/internode.h"
#include "cuda/common/abi/low_latency.h"
#include "cuda/common/abi/memory.h"
#include "cuda/common/abi/nodes.h"
#include "cuda/common/abi/normal.h"
#include "cuda/common/abi/nvshmem.h"
#include "cuda/common/abi/plan.h"
#include "cuda/common/abi/signature.h"
#include "cuda/common/abi/status.h"
#include "cuda/common/abi/window.h"

#endif  // CUDA_COMMON_ABI_H_
