// Writes a plan's counts in the types that DeepEP's `HybridEPBuffer` returns. It is one block, and
// talks to no peer.
//
// A grouped GEMM may read the counts before the host has heard of a fault. So after a fault they
// are zeros, and not whatever the unfilled tables hold.
#include "cuda/common/warp.cuh"

namespace ferry {

extern "C" __global__ void __launch_bounds__(1024, 1)
    ferry_summarize_plan(const __grid_constant__ SummarizePlanArgs args) {
  const PlanView& plan = args.plan;
  const bool has_failed = at<WindowHeader>(args.window)->failed;
  const uint32_t* begin = at<uint32_t>(plan.expert_begin);
  for (uint32_t expert = threadIdx.x; expert < args.local_experts; expert += blockDim.x) {
    at<int64_t>(args.padded_rows)[expert] = has_failed ? 0 : begin[expert + 1] - begin[expert];
    at<uint32_t>(args.rows_per_expert)[expert] =
        has_failed ? 0 : at<uint32_t>(plan.rows_per_expert)[expert];
  }
  if (threadIdx.x != 0) return;
  *at<uint32_t>(args.held_tokens) = has_failed ? 0 : at<PlanHeader>(plan.header)->rows;
  *at<uint32_t>(args.has_dropped) = has_failed || (plan.dropped && *at<uint32_t>(plan.dropped));
}

}  // namespace ferry
