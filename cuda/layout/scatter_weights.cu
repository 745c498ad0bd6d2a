// Turns a weight for each top-k slot into a probability for each expert. It talks to no peer.
//
// A warp takes a token at a time. It zeroes the token's row, and then each lane writes the weight
// of one slot over that.
#include "cuda/common/warp.cuh"

namespace ferry {

extern "C" __global__ void __launch_bounds__(1024, 1)
    ferry_scatter_weights(const __grid_constant__ ScatterWeightsArgs args) {
#pragma unroll 1
  for (uint32_t token = blockIdx.x * warp_count() + warp_index(); token < args.tokens;
       token += gridDim.x * warp_count()) {
    const uint64_t index = uint64_t{token} * args.topk + lane_index();
    uint32_t expert = NO_EXPERT;
    float weight = 0;
    if (lane_index() < args.topk) {
      expert = __ldg(at<uint16_t>(args.ids) + index);
      weight = __ldg(at<float>(args.weights) + index);
    }
    float* probs = at<float>(args.probs) + uint64_t{token} * args.experts;
    for (uint32_t i = lane_index(); i < args.experts; i += kWarpSize) probs[i] = 0;
    // This orders one lane's zero before another lane's weight at the same address.
    __syncwarp();
    if (expert < args.experts) probs[expert] = weight;
  }
}

}  // namespace ferry
