// A barrier of all ranks of one node: a call that exchanges its descriptors, takes the closing
// step, and moves no data. See `channel.cuh`.
#include "cuda/intranode/channel.cuh"

namespace ferry {

extern "C" __global__ void __launch_bounds__(PEER_WARPS* kWarpSize)
    ferry_barrier(const __grid_constant__ BarrierArgs args) {
  const Channel channel(args.peers, args.signature);
  if (channel.begin(nullptr) && channel.exchange([](auto&&...) {}, [](auto&&...) {})) {
    channel.take_step(1);
  }
}

}  // namespace ferry
