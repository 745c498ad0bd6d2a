// Fills or copies bytes, in place of the driver's `memset` and `memcpy`.
//
// The driver loads its own kernels for those on first use, and loading waits for the whole GPU.
// That deadlocks if a peer's kernel on the same GPU is waiting for this rank.
#include "cuda/common/mover.cuh"

namespace ferry {

extern "C" __global__ void __launch_bounds__(COPY_WARPS* kWarpSize)
    ferry_copy(const __grid_constant__ CopyArgs args) {
  with_widest_word(args.to | args.from | args.bytes, [&]<class Word>(Word filled) {
    memset(&filled, args.fill, sizeof(Word));
    const uint64_t threads = uint64_t{gridDim.x} * blockDim.x;
#pragma unroll 1
    for (uint64_t index = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
         index < args.bytes / sizeof(Word); index += threads) {
      at<Word>(args.to)[index] = args.from ? at<Word>(args.from)[index] : filled;
    }
  });
}

}  // namespace ferry
