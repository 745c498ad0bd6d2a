// Layout and plans. Experts go to ranks evenly and in order, the first ranks taking the remainder.
#ifndef CUDA_COMMON_ABI_PLAN_H_
#define CUDA_COMMON_ABI_PLAN_H_

#include "cuda/common/abi/window.h"

/// Which of 32 consecutive tokens go to one rank. A layout has `[tokens / 32 + 1][ranks]` tiles, so
/// that the position of one token past the last is defined too.
typedef struct Tile {
  /// Bit `i`: the tile's token `i` goes there.
  uint32_t bits;
  /// How many tokens of earlier tiles go there.
  uint32_t before;
} Tile;

typedef struct LayoutArgs {
  /// `[tokens][topk]` ids of `id_bytes` each.
  Address topk_idx;
  /// Optional, and given together: they stand in for what the ids say of `token_in_rank` and
  /// `tokens_per_expert`. Any byte but 0 counts as 1.
  Address given_ranks;
  Address given_counts;
  /// `[ranks]` uint32.
  Address node_of_rank;
  /// `Membership::masked`, optional. A slot for such a rank counts as unused.
  Address masked;
  Address scratch;
  Address status;
  /// Outputs of int32. A token counts once for an expert, however often it names it.
  Address tokens_per_rank;
  Address tokens_per_node;
  Address tokens_per_expert;
  /// Output: `[tokens][ranks]` bytes of 0 or 1.
  Address token_in_rank;
  /// Output: `Tile`s.
  Address tiles;
  /// Output: `topk_idx` as uint16, with `NO_EXPERT` for every id out of range.
  Address ids;
  uint32_t tokens;
  uint32_t topk;
  uint32_t experts;
  uint32_t ranks;
  uint32_t nodes;
  uint32_t id_bytes;
} LayoutArgs;

typedef struct PlanHeader {
  /// The low half of the epoch of the call that made the plan.
  uint32_t id;
  /// Rows received: one per token in normal mode, one per expert in low-latency mode.
  uint32_t rows;
  /// `Membership::restarts` at that time.
  uint32_t restarts;
  uint32_t reserved;
} PlanHeader;

/// Where every row of a routing goes. A rank *sends* its own tokens and *holds* the rows that it
/// receives, ordered by source rank and then by source token. Tables are int32.
typedef struct PlanView {
  Address header;
  /// A copy of the layout's.
  Address tiles;
  /// `[ranks]`: the rows held from sources up to and including each.
  Address source_end;
  /// `[capacity]`: each held row's token on its source.
  Address source_token;
  /// `[local experts]`: rows without padding.
  Address rows_per_expert;
  /// `[local experts + 1]`: the running sum of `rows_per_expert`, each rounded up to `alignment`.
  Address expert_begin;
  /// With a row per expert, `[capacity][topk]`: the row of each slot of each held token. It is -1
  /// for a slot of another rank, and `-2 - row` for a slot that repeats an earlier one's expert.
  Address slot_row;
  uint32_t tokens;
  uint32_t topk;
  uint32_t experts;
  /// At least 1.
  uint32_t alignment;
  /// Rows that the tables by held row have room for.
  uint32_t capacity;
  /// Rows of the tensors that dispatch fills and combine reads.
  uint32_t output_rows;
} PlanView;

/// `OP_COUNT` fills the counts in `Status`, and touches none of the plan's tables.
/// `OP_PLAN` fills all of them but `slot_row`, and the outputs below. `OP_DISPATCH_WEIGHTS` reads a
/// finished plan and `held_ids`, and fills `held_weights` alone.
typedef struct PlanArgs {
  Peers peers;
  CallSignature signature;
  PlanView plan;
  /// From the layout. `OP_DISPATCH_WEIGHTS` has only `tiles`, which are the plan's.
  Address tiles;
  Address ids;
  Address tokens_per_expert;
  /// `[tokens][topk]` float32, optional.
  Address weights;
  /// `[capacity][topk]` of `id_bytes`: the local expert, or -1. Rows past the last held are -1.
  Address held_ids;
  /// `[capacity][topk]` float32: the weight where `held_ids` is not -1, else 0.
  Address held_weights;
  uint32_t id_bytes;
  /// Tokens of one channel that are staged at a time: their tiles, their weights, then their ids.
  uint32_t round_tokens;
  /// Whether `held_weights` has the weights of all slots instead.
  uint32_t keeps_weights;
  uint32_t reserved;
  /// On one node only.
  Divisor ranks;
  Divisor topk;
} PlanArgs;

enum ExpandPhase {
  /// Fills `block_counts`.
  EXPAND_COUNT,
  /// Fills `PlanView::slot_row` for the held rows.
  EXPAND_PLACE,
  /// Fills `row_weights`.
  EXPAND_WEIGHTS,
};

/// Gives each held token a row with each of its local experts, in the order of the held rows.
typedef struct ExpandArgs {
  PlanView plan;
  /// This rank's `WindowHeader`. Nothing is done once it has `failed`.
  Address window;
  Address held_ids;
  Address held_weights;
  /// `[blocks][local experts]` uint32, scratch.
  Address block_counts;
  /// `[output_rows]` float32: the weight of the row's first slot, plus those of the slots that
  /// repeat it in slot order. Rows of padding are left alone.
  Address row_weights;
  uint32_t id_bytes;
  uint32_t local_experts;
  uint32_t phase;
  uint32_t reserved;
} ExpandArgs;

#endif  // CUDA_COMMON_ABI_PLAN_H_
