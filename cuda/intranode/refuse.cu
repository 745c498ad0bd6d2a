// Runs in place of a call whose arguments this rank refused.
//
// It raises this rank's entry of `WindowHeader::refusals` in every window of the node, and waits
// for nobody. A peer that makes the call sees the count while it waits for this rank's first
// signal, or else finds it in this rank's next call signature, and stops with `FAULT_PEER_REFUSED`.
#include "cuda/common/warp.cuh"

namespace ferry {

extern "C" __global__ void __launch_bounds__(PEER_WARPS* kWarpSize)
    ferry_refuse(const __grid_constant__ RefuseArgs args) {
  const Peers& peers = args.peers;
  const WindowHeader& self = *at<WindowHeader>(peers.windows[peers.rank]);
  const uint32_t refusals = self.refusals[peers.rank] + 1;
  // One thread overwrites the count that all have just read.
  __syncthreads();
  if (threadIdx.x < peers.ranks && !self.failed && !self.membership.masked[threadIdx.x]) {
    WindowHeader& peer = *at<WindowHeader>(peers.windows[threadIdx.x]);
    ptx::store_release(&peer.refusals[peers.rank], refusals);
  }
}

}  // namespace ferry
