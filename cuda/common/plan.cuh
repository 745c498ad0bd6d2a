// Filling and reading a plan's tables, for the intranode and the internode kernels. A *held* token
// is one that this rank receives; see `PlanView`.
#ifndef CUDA_COMMON_PLAN_CUH_
#define CUDA_COMMON_PLAN_CUH_

#include "cuda/common/mover.cuh"
#include "cuda/common/routing.cuh"

namespace ferry {

FERRY_DEVICE bool is(const CallSignature& signature, Operation operation) {
  return signature.values[FIELD_OPERATION] == operation;
}

/// Where the rows of `source` begin among those that this rank holds.
FERRY_DEVICE uint32_t held_begin(const PlanView& plan, uint32_t source) {
  return source == 0 ? 0 : __ldcg(at<uint32_t>(plan.source_end) + source - 1);
}

/// A warp records that this rank receives `rows` tokens, and `counts[i]` of them for local expert
/// `i` of `experts`. `OP_COUNT` writes to the status block, and `OP_PLAN` to the plan. Returns
/// false, with a fault, if the experts' padded rows do not fit the output.
FERRY_DEVICE bool record_totals(const Call& call, const PlanView& plan, const uint32_t* counts,
                                uint32_t experts, uint32_t rows) {
  const uint64_t expert_rows = running_sum(
      experts,
      [&](uint32_t local) {
        return uint64_t{ceil_div(counts[local], plan.alignment)} * plan.alignment;
      },
      [&](uint32_t local, uint64_t before) {
        if (!is(call.signature, OP_PLAN)) {
          call.status()->rows_per_expert[local] = counts[local];
          return;
        }
        at<uint32_t>(plan.rows_per_expert)[local] = counts[local];
        at<uint32_t>(plan.expert_begin)[local] = before;
      });
  if (lane_index() != 0) return true;
  if (is(call.signature, OP_COUNT)) {
    call.status()->rank_rows = rows;
    call.status()->expert_rows = expert_rows;
    return true;
  }
  at<uint32_t>(plan.expert_begin)[experts] = expert_rows;
  *at<PlanHeader>(plan.header) = call.new_plan(rows);
  return !plan.slot_row || expert_rows <= plan.output_rows ||
         call.fail(FAULT_OVERFLOW, call.peers.rank, plan.output_rows, expert_rows);
}

/// Records one top-k slot of held token `row`, which is `token` on its source rank.
/// `OP_DISPATCH_WEIGHTS` uses only the weight.
FERRY_DEVICE void hold(const PlanArgs& args, uint32_t row, uint32_t slot, uint32_t token,
                       int32_t local_expert, float weight) {
  const uint64_t index = uint64_t{row} * args.plan.topk + slot;
  const IdTable held_ids = {args.held_ids, args.id_bytes};
  if (is(args.signature, OP_PLAN)) {
    held_ids.set(index, local_expert);
    if (slot == 0) at<uint32_t>(args.plan.source_token)[row] = token;
  } else {
    local_expert = held_ids[index];
  }
  if (!args.held_weights) return;
  at<float>(args.held_weights)[index] = local_expert < 0 && !args.keeps_weights ? 0 : weight;
}

/// The grid marks the rows past the last held one as empty.
FERRY_DEVICE void fill_rest(const PlanArgs& args, uint32_t rows) {
  const PlanView& plan = args.plan;
  const bool plans = is(args.signature, OP_PLAN);
  const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  const uint64_t end = uint64_t{plan.capacity} * plan.topk;
  for (uint64_t i = uint64_t{rows} * plan.topk + thread; i < end; i += threads) {
    if (plans) IdTable{args.held_ids, args.id_bytes}.set(i, -1);
    if (args.held_weights) at<float>(args.held_weights)[i] = 0;
  }
  for (uint32_t row = rows + thread; plans && row < plan.capacity; row += threads) {
    at<int32_t>(plan.source_token)[row] = -1;
  }
}

/// The rows that a held token has in dispatch's output and combine's input, one to a lane. With a
/// row per expert, lane `k` gets that of top-k slot `k`. Otherwise lane 0 gets the only one. A lane
/// without a row gets a negative number.
FERRY_DEVICE int32_t output_index(const PlanView& plan, uint32_t held) {
  if (!plan.slot_row) return lane_index() == 0 ? static_cast<int32_t>(held) : -1;
  if (lane_index() >= plan.topk) return -1;
  return at<int32_t>(plan.slot_row)[uint64_t{held} * plan.topk + lane_index()];
}

/// In lane `k`, the expert rank of top-k slot `k` of one of this rank's own tokens, or `NO_ROUTE`.
FERRY_DEVICE uint32_t expert_rank_of_slot(const CombineArgs& args, uint32_t token) {
  const PlanView& plan = args.plan;
  if (lane_index() >= plan.topk) return NO_ROUTE;
  const uint32_t id = at<uint16_t>(args.sent_ids)[token * plan.topk + lane_index()];
  return id == NO_EXPERT ? NO_ROUTE : ExpertSplit(plan.experts, args.peers.ranks).rank_of(id);
}

/// Whether this is the last lane, and so the last top-k slot, that goes to `place`: a rank or a
/// node. False for `NO_ROUTE`.
FERRY_DEVICE bool is_last_slot(uint32_t place) {
  return __match_any_sync(kAllLanes, place) >> lane_index() == 1 && place != NO_ROUTE;
}

/// What `CombineWeightsArgs::input` has for top-k slot `index` of the held tokens.
FERRY_DEVICE float slot_value(const PlanView& plan, Address input, uint64_t index) {
  if (!plan.slot_row) return __ldg(at<float>(input) + index);
  const int32_t row = __ldg(at<int32_t>(plan.slot_row) + index);
  return row == -1 ? 0 : __ldg(at<float>(input) + (row < 0 ? -2 - row : row));
}

/// The first `warps` warps of each block zero what `DispatchArgs::padding` asks for.
FERRY_DEVICE void zero_padding(const DispatchArgs& args, uint32_t warps) {
  if (args.padding == PADDING_UNTOUCHED) return;
  const PlanView& plan = args.plan;
  const uint32_t* expert_begin = at<uint32_t>(plan.expert_begin);
  const uint32_t gaps =
      plan.slot_row ? ExpertSplit(plan.experts, args.peers.ranks).of(args.peers.rank).size() : 0;
  uint32_t skip = warp_index() * gridDim.x + blockIdx.x;
  for (uint32_t gap = 0; gap < gaps + (args.padding == PADDING_ZERO_ALL); ++gap) {
    Range rows = {at<PlanHeader>(plan.header)->rows, plan.output_rows};
    if (plan.slot_row) rows.begin = expert_begin[gap];
    if (gap < gaps) {
      rows.begin += at<uint32_t>(plan.rows_per_expert)[gap];
      rows.end = expert_begin[gap + 1];
    }
    for (; skip < rows.size(); skip += gridDim.x * warps) {
      const RowPlace place =
          row_of(args.output, args.row_bytes, args.output_scales, rows.begin + skip);
      zero_bytes(place.row, args.row_bytes);
      for (uint32_t column = lane_index(); column < args.scale_columns; column += kWarpSize) {
        place.scales[uint64_t{column} * place.scale_stride] = 0;
      }
    }
    skip -= rows.size();
  }
}

}  // namespace ferry

#endif  // CUDA_COMMON_PLAN_CUH_
