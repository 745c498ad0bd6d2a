// Tells the node and the forwarders that this rank will not make a call.
#include "cuda/internode/fabric.cuh"

namespace ferry {

extern "C" __global__ void __launch_bounds__(kWarpSize)
    ferry_cluster_refuse(const __grid_constant__ ClusterRefuseArgs args) {
  const Terms none = {};
  const Fabric fabric(args.peers, none, args.cluster);
  Fabric::epoch() = 0;
  if (__any_sync(kAllLanes, fabric.call.has_failed())) return;
  const uint32_t refusals = fabric.call.self()->refusals[fabric.member()] + 1;
  all_of({0, fabric.members()}, [&](uint32_t member) {
    if (fabric.call.is_member_masked(member)) return true;
    ptx::store_release(&fabric.call.window(member)->refusals[fabric.member()], refusals);
    return true;
  });
  // In order, so that a forwarder cannot take it for the answer to an earlier call.
  fabric.put_each(fabric.forwarders(), [&](uint32_t end) {
    return fabric.across(end, 0, 0, SIGNAL_REFUSAL, TAG_IN_ORDER);
  });
}

}  // namespace ferry
