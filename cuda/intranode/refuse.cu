// Tells the peers that this rank will not make a call.
#include "cuda/common/warp.cuh"

namespace ferry {

extern "C" __global__ void __launch_bounds__(MAX_NODE_RANKS)
    ferry_refuse(const __grid_constant__ RefuseArgs args) {
  const Peers& peers = args.peers;
  const WindowHeader& self = *at<WindowHeader>(peers.windows[peers.rank]);
  const uint32_t refusals = self.refusals[peers.rank] + 1;
  __syncthreads();
  if (threadIdx.x < peers.ranks && !self.failed && !self.membership.masked[threadIdx.x]) {
    WindowHeader& peer = *at<WindowHeader>(peers.windows[threadIdx.x]);
    ptx::store_release(&peer.refusals[peers.rank], refusals);
  }
}

}  // namespace ferry
