// Tells the node and the forwarders that this rank will not make a call.
#include "cuda/internode/network.cuh"

namespace ferry {

extern "C" __global__ void __launch_bounds__(kWarpSize)
    ferry_internode_refuse(const __grid_constant__ InternodeRefuseArgs args) {
  const CallSignature none = {};
  const Network network(args.peers, none, args.internode);
  Network::epoch() = 0;
  if (__any_sync(kAllLanes, network.call.has_failed())) return;
  const uint32_t refusals = network.call.self()->refusals[network.local_rank()] + 1;
  all_of({0, network.local_ranks()}, [&](uint32_t local_rank) {
    if (network.call.is_local_rank_masked(local_rank)) return true;
    ptx::store_release(&network.call.window(local_rank)->refusals[network.local_rank()], refusals);
    return true;
  });
  // In order, so that a forwarder cannot take it for the answer to an earlier call.
  network.put_each(network.forwarders(), [&](uint32_t connection) {
    return network.put_over(connection, 0, 0, SIGNAL_REFUSAL, TAG_IN_ORDER);
  });
}

}  // namespace ferry
