// Takes the place of a call whose arguments this rank refused, so that its peers fail at once
// instead of timing out. It runs as one warp, and waits for no peer.
//
// The ranks that wait directly for this one are those of its node and its forwarders. The former
// learn of it through `WindowHeader::refusals`, and the latter through an empty put for
// `SIGNAL_REFUSAL`. Both count this rank's refusals, which a waiting peer compares with its own.
#include "cuda/internode/network.cuh"

namespace ferry {

extern "C" __global__ void __launch_bounds__(kWarpSize)
    ferry_internode_refuse(const __grid_constant__ InternodeRefuseArgs args) {
  const CallSignature none = {};
  const Network network(args.peers, none, args.internode);
  Network::epoch() = 0;
  if (__any_sync(kAllLanes, network.call.has_failed())) return;

  // Tell the ranks of this node.
  const uint32_t refusals = network.call.self()->refusals[network.local_rank()] + 1;
  all_of({0, network.local_ranks()}, [&](uint32_t local_rank) {
    if (network.call.is_local_rank_masked(local_rank)) return true;
    ptx::store_release(&network.call.window(local_rank)->refusals[network.local_rank()], refusals);
    return true;
  });

  // Tell the forwarders. The put must not overtake those of an earlier call, or a forwarder that
  // still waits for that call would take it to be the refused one.
  network.put_each(network.forwarders(), [&](uint32_t connection) {
    return network.put_over(connection, 0, 0, SIGNAL_REFUSAL, TAG_IN_ORDER);
  });
}

}  // namespace ferry
