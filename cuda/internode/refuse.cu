// Tells the node and the forwarders that this rank will not make a call.
#include "cuda/internode/fabric.cuh"

namespace ferry {

extern "C" __global__ void __launch_bounds__(kWarpSize)
    ferry_internode_refuse(const __grid_constant__ InternodeRefuseArgs args) {
  const CallSignature none = {};
  const Fabric fabric(args.peers, none, args.internode);
  Fabric::epoch() = 0;
  if (__any_sync(kAllLanes, fabric.call.has_failed())) return;
  const uint32_t refusals = fabric.call.self()->refusals[fabric.local_rank()] + 1;
  all_of({0, fabric.local_ranks()}, [&](uint32_t local_rank) {
    if (fabric.call.is_local_rank_masked(local_rank)) return true;
    ptx::store_release(&fabric.call.window(local_rank)->refusals[fabric.local_rank()], refusals);
    return true;
  });
  // In order, so that a forwarder cannot take it for the answer to an earlier call.
  fabric.put_each(fabric.forwarders(), [&](uint32_t end) {
    return fabric.across(end, 0, 0, SIGNAL_REFUSAL, TAG_IN_ORDER);
  });
}

}  // namespace ferry
