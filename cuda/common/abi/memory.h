// Filling and copying tensors on a GPU.
#ifndef CUDA_COMMON_ABI_MEMORY_H_
#define CUDA_COMMON_ABI_MEMORY_H_

#include "cuda/common/abi/signature.h"

enum CopyGeometry {
  COPY_WARPS = 8,
  /// The bytes that a block moves in one iteration of its loop.
  COPY_BLOCK_BYTES = COPY_WARPS * 32 * 16,
};

/// The arguments of `cuda/memory/copy.cu`, which does the work of `memcpy` or `memset`.
typedef struct CopyArgs {
  Address to;
  /// If absent, every byte becomes `fill`.
  Address from;
  uint64_t bytes;
  uint64_t fill;
} CopyArgs;

#endif  // CUDA_COMMON_ABI_MEMORY_H_
