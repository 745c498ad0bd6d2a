// Gives each held token a row with each of its local experts. It talks to no peer, and each phase
// is a launch of its own on the same grid, so no block waits for another.
#include "cuda/common/routing.cuh"

namespace ferry {
namespace {

FERRY_DEVICE void number_rows(const ExpandArgs& args, const SlotReader& reader, Range rows) {
  const uint32_t experts = args.local_experts;
  const Ranking ranking(reader, rows, {0, experts}, warp_count(),
                        SharedMemory().take<uint32_t>(warp_count() * experts));
  uint32_t* block_counts = at<uint32_t>(args.block_counts);
  ranking.count([&](uint32_t expert, uint32_t tokens) {
    if (args.phase == EXPAND_COUNT) return block_counts[blockIdx.x * experts + expert] = tokens;
    uint32_t first = __ldg(at<uint32_t>(args.plan.expert_begin) + expert);
#pragma unroll 8
    for (uint32_t block = 0; block < blockIdx.x; ++block) {
      first += __ldg(block_counts + block * experts + expert);
    }
    return first;
  });
  if (args.phase == EXPAND_COUNT) return;
  ranking.number([&](const Slot& slot, int32_t row) {
    at<int32_t>(args.plan.slot_row)[slot.index] = slot.counts || row < 0 ? row : -2 - row;
  });
}

FERRY_DEVICE void weigh_rows(const ExpandArgs& args, const SlotReader& reader, Range rows) {
  const Range run = rows.run(warp_index(), ceil_div(rows.size(), warp_count()));
  reader.for_each(run, [&](const Slot& slot) {
    if (!slot.counts) return;
    const float* weights = at<float>(args.held_weights) + slot.index;
    float sum = __ldg(weights);
    const uint32_t later_slots = args.plan.topk - 1 - slot.first_slot;
    for (uint32_t repeats = slot.same_expert >> lane_index() >> 1 & bits_below(later_slots);
         repeats; repeats &= repeats - 1) {
      sum += __ldg(weights + 1 + lowest_bit(repeats));
    }
    at<float>(args.row_weights)[__ldg(at<int32_t>(args.plan.slot_row) + slot.index)] = sum;
  });
}

}  // namespace

extern "C" __global__ void __launch_bounds__(1024, 1)
    ferry_expand(const __grid_constant__ ExpandArgs args) {
  if (at<WindowHeader>(args.window)->failed) return;
  const uint32_t held = at<PlanHeader>(args.plan.header)->rows;
  const Range rows = Range{0, held}.run(blockIdx.x, ceil_div(held, gridDim.x));
  const SlotReader reader({args.held_ids, args.id_bytes}, args.plan.topk, args.local_experts);
  if (args.phase == EXPAND_WEIGHTS) {
    weigh_rows(args, reader, rows);
  } else {
    number_rows(args, reader, rows);
  }
}

}  // namespace ferry
