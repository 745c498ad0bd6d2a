// Completes a plan that has a row per expert: it gives each held (received) token an output row for
// each of its local experts. It talks to no peer.
//
// Each warp takes a run of the held tokens. `EXPAND_COUNT` writes each block's rows for each
// expert. `EXPAND_PLACE` adds up those of the earlier blocks and warps, and numbers its own rows
// from there. `EXPAND_WEIGHTS` then writes each row's weight. Each phase is a launch of its own on
// the same grid, so the stream orders them and no block waits for another.
#include "cuda/common/routing.cuh"

namespace ferry {
namespace {

/// `EXPAND_COUNT` and `EXPAND_PLACE`.
FERRY_DEVICE void number_rows(const ExpandArgs& args, const SlotReader& reader, Range run) {
  // Each warp counts the rows of its run for every expert.
  const uint32_t experts = args.local_experts, warps = warp_count();
  uint32_t* counters = SharedMemory().take<uint32_t>(warps * experts);
  uint32_t* own = counters + warp_index() * experts;
  for (uint32_t expert = lane_index(); expert < experts; expert += kWarpSize) own[expert] = 0;
  __syncwarp();
  reader.for_each(run, [&](const Slot& slot) {
    if (slot.counts) atomicAdd(own + slot.expert, 1);
  });
  __syncthreads();

  // Sum those over the warps. Either store the block's total, or turn each count into its warp's
  // first row.
  uint32_t* block_counts = at<uint32_t>(args.block_counts);
  for (uint32_t expert = warp_index(); expert < experts; expert += warps) {
    uint32_t* counter = counters + lane_index() * experts + expert;
    const uint32_t rows = lane_index() < warps ? *counter : 0, through = inclusive_sum(rows);
    if (args.phase == EXPAND_COUNT) {
      if (lane_index() == kWarpSize - 1) block_counts[blockIdx.x * experts + expert] = through;
      continue;
    }
    uint32_t earlier = 0;
    for (uint32_t block = lane_index(); block < blockIdx.x; block += kWarpSize) {
      earlier += __ldg(block_counts + block * experts + expert);
    }
    const uint32_t first = __ldg(at<uint32_t>(args.plan.expert_begin) + expert) +
                           __reduce_add_sync(kAllLanes, earlier);
    if (lane_index() < warps) *counter = first + through - rows;
  }
  if (args.phase == EXPAND_COUNT) return;
  __syncthreads();

  // Number the rows.
  reader.for_each(run, [&](const Slot& slot) {
    const int32_t row = take_number(slot, own + slot.expert);
    if (!slot.exists) return;
    // A slot without an expert has -1, and so counts as dropped too.
    const bool is_dropped = static_cast<uint32_t>(row) >= args.plan.output_rows;
    at<int32_t>(args.plan.slot_row)[slot.index] = is_dropped ? -1 : slot.counts ? row : -2 - row;
  });
}

/// `EXPAND_WEIGHTS`. The first top-k slot that names an expert adds the weights of those that
/// repeat it.
FERRY_DEVICE void weigh_rows(const ExpandArgs& args, const SlotReader& reader, Range run) {
  reader.for_each(run, [&](const Slot& slot) {
    if (!slot.counts) return;
    const float* weights = at<float>(args.held_weights) + slot.index;
    float sum = __ldg(weights);
    const uint32_t later_slots = args.plan.topk - 1 - slot.first_slot;
    for (uint32_t repeats = slot.same_expert >> lane_index() >> 1 & bits_below(later_slots);
         repeats; repeats &= repeats - 1) {
      sum += __ldg(weights + 1 + lowest_bit(repeats));
    }
    const int32_t row = __ldg(at<int32_t>(args.plan.slot_row) + slot.index);
    if (row >= 0) at<float>(args.row_weights)[row] = sum;
  });
}

}  // namespace

extern "C" __global__ void __launch_bounds__(1024, 1)
    ferry_expand(const __grid_constant__ ExpandArgs args) {
  if (at<WindowHeader>(args.window)->failed) return;
  const uint32_t held = at<PlanHeader>(args.plan.header)->rows;
  const Range run = Range{0, held}.run(blockIdx.x * warp_count() + warp_index(),
                                       ceil_div(held, gridDim.x * warp_count()));
  const SlotReader reader({args.held_ids, args.id_bytes}, args.plan.topk, args.local_experts);
  if (args.phase == EXPAND_WEIGHTS) {
    weigh_rows(args, reader, run);
  } else {
    number_rows(args, reader, run);
  }
}

}  // namespace ferry
