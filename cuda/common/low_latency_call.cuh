// How a low-latency kernel finds its slot, whether its call may run, and how it fetches a token.
// The kernels for one node (cuda/low_latency/exchange.cuh) and for several
// (cuda/internode/relay.cuh) keep their counters in different places, but follow these same rules.
//
// With F calls in flight there are 2F low-latency slots, and call n may be sent only after call
// n - F has been received. The host checks that too, but cannot see what a CUDA graph replays.
#ifndef CUDA_COMMON_LOW_LATENCY_CALL_CUH_
#define CUDA_COMMON_LOW_LATENCY_CALL_CUH_

#include "cuda/common/mover.cuh"
#include "cuda/common/routing.cuh"

namespace ferry {

/// The block's `State` in shared memory, which one warp loads for all as the kernel begins.
template <class State>
FERRY_DEVICE State& block_state() {
  static_assert(sizeof(State) <= BLOCK_STATE_BYTES / 2);
  __shared__ State state;
  return state;
}

/// The low-latency slot of call `epoch`. A power of two of `slots` saves a 64-bit division.
FERRY_DEVICE uint32_t low_latency_slot(uint64_t epoch, uint32_t slots) {
  return __popc(slots) == 1 ? epoch & (slots - 1) : epoch % slots;
}

/// Whether a send of call `epoch` would exceed the calls in flight, or a receive would repeat an
/// earlier one. Lane `i` of a warp passes the last call `received` in slot `i`, and only the lane
/// with the slot in question can return true.
FERRY_DEVICE bool is_out_of_order(bool sends, uint64_t epoch, uint32_t slot, uint32_t slots,
                                  uint32_t in_flight, uint64_t received) {
  const uint32_t lane = lane_index();
  if (!sends) return lane == slot && received >= epoch;
  return lane == wrap(slot + in_flight, slots) && received + in_flight < epoch;
}

/// Whether the call may run: the rank has not `failed`, the plan is not stale, and the call is not
/// `out_of_order`. Either of the last two is recorded as a fault.
FERRY_DEVICE bool may_run(const Call& call, uint32_t in_flight, uint32_t failed,
                          Address plan_header, bool out_of_order) {
  return call.may_begin(failed) && call.may_follow(plan_header) &&
         (!out_of_order || call.fail(FAULT_OUT_OF_TURN, call.peers.rank, in_flight));
}

/// Copies a staged token, with `scale_columns` of its scales, to the `RowPlace` that
/// `destination()` gives in each lane. If both fit the mover's buffer, one load fetches them.
template <class Destination>
FERRY_DEVICE void move_token(Mover& mover, const LowLatencyDispatchArgs& args, const RowPlace& from,
                             uint32_t scale_columns, Destination destination) {
  if (scale_columns > 0 && args.staged_bytes <= args.call.chunk_bytes) {
    mover.move_staged(lane_index() == 0 ? from.row : nullptr, 0, destination, args.row_bytes,
                      scale_columns, ptx::evict_normal(), ptx::evict_first());
  } else {
    mover.move(from, destination, args.row_bytes, scale_columns, ptx::evict_normal(),
               ptx::evict_first());
  }
}

/// Where a dispatch stores the row and the scales at `position` of a local expert.
FERRY_DEVICE RowPlace expert_row(const LowLatencyDispatchArgs& args, uint32_t expert,
                                 uint32_t position) {
  const uint64_t before = expert * args.call.peers.ranks * args.call.max_tokens;
  RowPlace place = output_row(args.output + before * args.row_bytes, args.row_bytes,
                              args.output_scales, position);
  place.scales += expert * args.expert_scales;
  return place;
}

/// The passes in which a receive half takes its tokens. With `LowLatencyDispatchArgs::arrived`, a
/// token belongs to the pass of its first local expert, so that each pass completes some experts.
FERRY_DEVICE uint32_t arrival_passes(const LowLatencyDispatchArgs& args) {
  return args.arrived ? ARRIVAL_PASSES : 1;
}

FERRY_DEVICE uint32_t arrival_pass(const LowLatencyDispatchArgs& args, uint32_t first_expert) {
  return first_expert / ceil_div(split_of(args).largest(), ARRIVAL_PASSES);
}

/// One thread publishes what it has seen written, and adds to an expert's `arrived`.
FERRY_DEVICE void count_arrival(const LowLatencyDispatchArgs& args, uint32_t expert,
                                uint32_t amount) {
  ptx::fence_device();
  atomicAdd(at<uint32_t>(args.arrived) + expert, amount);
}

/// One thread tells the caller how many rows a local expert gets.
FERRY_DEVICE void report_rows(const LowLatencyDispatchArgs& args, uint32_t expert, uint32_t rows) {
  at<uint32_t>(args.rows_per_expert)[expert] = rows;
  if (args.expert_load) atomicAdd(at<uint32_t>(args.expert_load) + expert, rows);
  if (kIsFull && args.arrived)
    count_arrival(args, expert, args.call.peers.ranks * args.call.max_tokens + 1 - rows);
}

/// One thread writes what the caller gets for an output row besides the row and its scales.
FERRY_DEVICE void describe_row(const LowLatencyDispatchArgs& args, uint32_t row, uint32_t token,
                               const char* staged) {
  at<uint32_t>(args.source_token)[row] = token;
  if (kIsFull) deliver_payload(args.payload, staged, row);
}

}  // namespace ferry

#endif  // CUDA_COMMON_LOW_LATENCY_CALL_CUH_
