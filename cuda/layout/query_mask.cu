// Writes 1 for each masked rank and 0 for the others, as DeepEP's `low_latency_query_mask_buffer`
// does. It is one warp, and talks to no peer.
//
// Callers learn of a fault from a change of the mask, but no rank is masked before the group has
// recovered. So after a fault the rank at fault gets a 1 too.
#include "cuda/common/warp.cuh"

namespace ferry {
namespace {

/// The host finds the root cause of a fault within two seconds.
constexpr uint64_t kRootCauseNs = 3'000'000'000;

/// The rank that the host blames. If it names none in time, the one that the kernel waited for.
FERRY_DEVICE uint32_t rank_at_fault(const Status& status) {
  const uint64_t start = ptx::nanoseconds();
  while (ptx::nanoseconds() - start < kRootCauseNs) {
    if (const uint32_t blamed = ptx::load_acquire(&status.blamed)) return blamed - 1;
  }
  return ptx::load_relaxed(&status.fault.peer);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kWarpSize)
    ferry_query_mask(const __grid_constant__ QueryMaskArgs args) {
  const WindowHeader& window = *at<WindowHeader>(args.window);
  // A peer may fence this rank at any time, so one lane reads the word for all.
  const uint32_t failed = __shfl_sync(kAllLanes, ptx::load_relaxed(&window.failed), 0);
  if (failed == SUSPENDED) {
    ptx::store_relaxed(&at<Status>(args.status)->ran_suspended, 1u);
    return;
  }
  uint32_t lost = failed == FENCED ? args.rank : args.ranks;
  if (failed && failed != FENCED && lane_index() == 0) {
    lost = rank_at_fault(*at<Status>(args.status));
  }
  lost = __shfl_sync(kAllLanes, lost, 0);
  for (uint32_t rank = lane_index(); rank < args.ranks; rank += kWarpSize) {
    at<int32_t>(args.mask)[rank] = window.membership.masked[rank] || rank == lost;
  }
}

}  // namespace ferry
