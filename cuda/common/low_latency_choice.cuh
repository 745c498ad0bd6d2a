// How a low-latency combine finds the row for each top-k slot that its caller gives. The caller's
// ids need not be those of the dispatch, so rows are found by expert and not by position.
#ifndef CUDA_COMMON_LOW_LATENCY_CHOICE_CUH_
#define CUDA_COMMON_LOW_LATENCY_CHOICE_CUH_

#include "cuda/common/routing.cuh"
#include "cuda/common/wait.cuh"

namespace ferry {

/// In lane `k`, term `k` of the sum for one of this rank's tokens.
struct Choice {
  /// An entry of `LowLatencyPlanView::slot_source`, or `NO_ROUTE` if the term is left out.
  uint32_t route = NO_ROUTE;
  float weight = 0;
  /// Whether it is left out because the dispatch has no row for its id. See `check_ids`.
  bool is_unmatched = false;
};

/// What the plan and the caller say of one token, with top-k slot `k` of each in lane `k`. Making
/// one only starts the loads, so that they can overlap with other work until `resolve`.
class PendingChoice {
 public:
  PendingChoice() = default;

  FERRY_DEVICE PendingChoice(const LowLatencyCombineArgs& args, uint32_t token) {
    const uint32_t lane = lane_index(), topk = args.call.topk;
    if (lane < topk) route_ = __ldcg(at<uint32_t>(args.plan.slot_source) + (token * topk + lane));
    if (lane >= args.terms) return;
    weight_ = __ldcg(at<float>(args.weights) + (token * args.terms + lane));
    if (args.topk_idx) id_ = IdTable{args.topk_idx, args.id_bytes}[token * args.terms + lane];
  }

  /// The warp matches the caller's ids with the dispatch's.
  FERRY_DEVICE Choice resolve(const LowLatencyCombineArgs& args) const {
    const bool is_named = id_ >= 0;
    const uint32_t wanted = id_ < args.call.experts ? id_ : ROUTE_OUT_OF_RANGE >> 16;
    uint32_t route = is_named || !args.topk_idx ? route_ : NO_ROUTE;
    // Usually each id is where it was in the dispatch.
    if (__any_sync(kAllLanes, is_named && route >> 16 != wanted)) {
      route = NO_ROUTE;
#pragma unroll 1
      for (uint32_t slot = 0; slot < args.call.topk; ++slot) {
        const uint32_t other = __shfl_sync(kAllLanes, route_, slot);
        if (is_named && other >> 16 == wanted) route = other;
      }
    }
    return {route == ROUTE_OUT_OF_RANGE ? NO_ROUTE : route, weight_, is_named && route == NO_ROUTE};
  }

  FERRY_DEVICE int64_t id() const { return id_; }

 private:
  uint32_t route_ = NO_ROUTE;
  float weight_ = 0;
  int64_t id_ = -1;
};

/// A warp records a fault if an id in the tokens of `runs` is unmatched, unless its expert is on a
/// masked rank. It is called after the sums, to keep this code out of their loop.
FERRY_DEVICE void check_ids(const LowLatencyCombineArgs& args, const Call& call, Range runs) {
  const uint32_t experts = args.call.experts, last = (runs.end - 1) / args.call.runs_per_row;
  const ExpertSplit split(experts, call.peers.ranks);
#pragma unroll 1
  for (uint32_t token = runs.begin / args.call.runs_per_row; token <= last; ++token) {
    const PendingChoice pending(args, token);
    if (pending.resolve(args).is_unmatched &&
        !(pending.id() < experts && call.is_masked(split.rank_of(pending.id())))) {
      call.fail(FAULT_NOT_DISPATCHED, call.peers.rank, token, pending.id(), lane_index());
    }
    __syncwarp();
  }
}

}  // namespace ferry

#endif  // CUDA_COMMON_LOW_LATENCY_CHOICE_CUH_
