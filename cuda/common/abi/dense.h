// Dense routing, in which a token has a flag and a probability for every expert instead of top-k
// ids and weights. DeepEP's `HybridEPBuffer` takes that form. The kernels here convert between the
// two forms, so that planning sees only ids. None of them talks to a peer.
#ifndef CUDA_COMMON_ABI_DENSE_H_
#define CUDA_COMMON_ABI_DENSE_H_

#include "cuda/common/abi/plan.h"

/// The arguments of `cuda/layout/gather_routing.cu`, which finds each token's experts and their
/// probabilities. The experts come from either `map` or `given_ids`.
typedef struct GatherRoutingArgs {
  /// These two serve only to record `FAULT_TOO_MANY_EXPERTS`.
  Peers peers;
  CallSignature signature;
  /// `[tokens][experts]` bytes. Any but 0 sends the token to that expert.
  Address map;
  /// `[tokens][topk]` signed ids of `id_bytes` each, which may be 2, 4 or 8.
  Address given_ids;
  /// Optional: `[tokens][experts]` float32.
  Address probs;
  /// Optional, with `given_ids` and in place of `probs`: `[tokens][topk]` float32. An expert gets
  /// the sum of the slots that name it, added in slot order.
  Address given_weights;
  /// Output: `[tokens][topk]` int32, in which a token names each of its experts once, in ascending
  /// order. From `map` they take the first slots, and the rest are -1. From `given_ids` they take
  /// the slots in which an expert was first named, and a slot that repeated one is -1. Every other
  /// id stays in its slot, saturated to 32 bits, so that planning can report it.
  ///
  /// It is optional with `given_ids`. Without it every expert stays in its slot.
  Address ids;
  /// Output, exactly if there are `probs` or `given_weights`: `[tokens][topk]` float32, the
  /// probability of each slot's expert, or 0 if the slot has none.
  Address weights;
  uint32_t tokens;
  uint32_t topk;
  uint32_t experts;
  uint32_t id_bytes;
} GatherRoutingArgs;

/// The arguments of `cuda/layout/scatter_weights.cu`, which turns a weight for each top-k slot into
/// a probability for each expert.
typedef struct ScatterWeightsArgs {
  /// `[tokens][topk]` uint16. A slot whose id is out of range has no expert.
  Address ids;
  /// `[tokens][topk]` float32. Slots of a token that name the same expert must have the same value.
  Address weights;
  /// Output: `[tokens][experts]` float32, with 0 for the experts that a token does not name.
  Address probs;
  uint32_t tokens;
  uint32_t topk;
  uint32_t experts;
  uint32_t reserved;
} ScatterWeightsArgs;

/// The arguments of `cuda/layout/summarize_plan.cu`, which writes the counts of a plan with a row
/// per expert in the types that `HybridEPBuffer` returns. If the rank has a fault, the plan may be
/// unfilled, and then every count is 0 and `has_dropped` is 1.
typedef struct SummarizePlanArgs {
  PlanView plan;
  /// This rank's `WindowHeader`.
  Address window;
  /// Output: `[local experts]` int64, each expert's rows with their padding.
  Address padded_rows;
  /// Output: `[local experts]` int32, the same without the padding.
  Address rows_per_expert;
  /// Output: an int32, the number of held tokens.
  Address held_tokens;
  /// Output: an int32, which is 1 if the plan has dropped a row, and else 0.
  Address has_dropped;
  uint32_t local_experts;
  uint32_t reserved;
} SummarizePlanArgs;

#endif  // CUDA_COMMON_ABI_DENSE_H_
