// Has each construct through which nvcc puts a path, or a hash of one, into its output.

#include <cassert>

#include "tools/cuda/tests/scale.cuh"

namespace {

__device__ int num_calls;

}  // namespace

static __device__ __noinline__ float scaled(float value) {
  atomicAdd(&num_calls, 1);
  return kScale * value;
}

extern "C" __global__ void scale(float* values) {
  assert(values != nullptr);
  values[threadIdx.x] = scaled(values[threadIdx.x]);
}
