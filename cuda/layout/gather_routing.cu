// Turns a dense routing into the top-k ids and weights that planning takes. It talks to no peer.
//
// A warp takes a token at a time, and each lane fills one top-k slot. A token's experts come out in
// ascending order, because combine adds in slot order and DeepEP's `HybridEPBuffer` in that of the
// experts. If a map gives a token more experts than it has slots, the kernel records a fault, and
// the plan that follows does not run.
#include "cuda/common/wait.cuh"

namespace ferry {
namespace {

/// What one lane has found for a token.
struct Choice {
  int32_t id;
  /// The top-k slot that gets the id and its weight.
  uint32_t slot;
  /// A mask of the later slots of `given_ids` that name the same expert.
  uint32_t repeats;
};

FERRY_DEVICE bool is_expert(const GatherRoutingArgs& args, int32_t id) {
  return static_cast<uint32_t>(id) < args.experts;
}

/// Lane `k` gets the token's `k`th expert in the map, or -1.
FERRY_DEVICE Choice choose_from_map(const GatherRoutingArgs& args, uint32_t token) {
  constexpr uint32_t kInFlight = 8;
  const uint8_t* flags = at<uint8_t>(args.map) + uint64_t{token} * args.experts;
  Choice choice = {-1, lane_index(), 0};
  uint32_t found = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < args.experts; first += kInFlight * kWarpSize) {
    uint8_t loaded[kInFlight];
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
      const uint32_t expert = first + i * kWarpSize + lane_index();
      loaded[i] = expert < args.experts ? __ldg(flags + expert) : 0;
    }
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
#pragma unroll 1
      for (uint32_t chosen = __ballot_sync(kAllLanes, loaded[i] != 0); chosen;
           chosen &= chosen - 1) {
        if (found++ == lane_index()) choice.id = first + i * kWarpSize + lowest_bit(chosen);
      }
    }
  }
  if (found > args.topk && lane_index() == 0) [[unlikely]] {
    const uint64_t no_epoch = 0;
    const Call call = {args.peers, args.signature, no_epoch};
    call.fail(FAULT_TOO_MANY_EXPERTS, args.peers.rank, token, found, args.topk);
  }
  return choice;
}

FERRY_DEVICE int32_t given_id(const GatherRoutingArgs& args, uint64_t index) {
  if (args.id_bytes == 2) return at<int16_t>(args.given_ids)[index];
  if (args.id_bytes == 4) return at<int32_t>(args.given_ids)[index];
  const int64_t id = at<int64_t>(args.given_ids)[index];
  return id < INT32_MIN ? INT32_MIN : id > INT32_MAX ? INT32_MAX : static_cast<int32_t>(id);
}

/// Lane `k` gets the id in slot `k` of `given_ids`, and the slot that sorting moves it to.
FERRY_DEVICE Choice choose_from_ids(const GatherRoutingArgs& args, uint32_t token) {
  const uint32_t lane = lane_index();
  const int32_t id = lane < args.topk ? given_id(args, uint64_t{token} * args.topk + lane) : -1;
  const uint32_t same = __match_any_sync(kAllLanes, static_cast<uint32_t>(id));
  const bool is_kept = is_expert(args, id) && lowest_bit(same) == lane;
  const uint32_t kept = __ballot_sync(kAllLanes, is_kept);
  uint32_t smaller = 0;
#pragma unroll 1
  for (uint32_t others = kept; others; others &= others - 1) {
    smaller += __shfl_sync(kAllLanes, id, lowest_bit(others)) < id;
  }
  if (!is_kept) return {is_expert(args, id) ? -1 : id, lane, 0};
  return {id, args.ids ? __fns(kept, 0, smaller + 1) : lane, same & (same - 1)};
}

FERRY_DEVICE float weight_of(const GatherRoutingArgs& args, uint32_t token, const Choice& choice) {
  if (!is_expert(args, choice.id)) return 0;
  if (args.probs) return __ldg(at<float>(args.probs) + uint64_t{token} * args.experts + choice.id);
  const float* weights = at<float>(args.given_weights) + uint64_t{token} * args.topk;
  float sum = __ldg(weights + lane_index());
#pragma unroll 1
  for (uint32_t repeats = choice.repeats; repeats; repeats &= repeats - 1) {
    sum = __fadd_rn(sum, __ldg(weights + lowest_bit(repeats)));
  }
  return sum;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(1024, 1)
    ferry_gather_routing(const __grid_constant__ GatherRoutingArgs args) {
#pragma unroll 1
  for (uint32_t token = blockIdx.x * warp_count() + warp_index(); token < args.tokens;
       token += gridDim.x * warp_count()) {
    const Choice choice = args.map ? choose_from_map(args, token) : choose_from_ids(args, token);
    if (lane_index() < args.topk) {
      const uint64_t index = uint64_t{token} * args.topk + choice.slot;
      if (args.ids) at<int32_t>(args.ids)[index] = choice.id;
      if (args.weights) at<float>(args.weights)[index] = weight_of(args, token, choice);
    }
  }
}

}  // namespace ferry
