// The layout, which says where a rank's own tokens go, and the plan, which adds what the rank
// receives. Experts go to ranks evenly and in order, the first ranks taking the remainder.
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

/// The arguments of `cuda/layout/layout.cu`, which is DeepEP's `get_dispatch_layout`.
typedef struct LayoutArgs {
  /// `[tokens][topk]` ids of `id_bytes` each.
  Address topk_idx;
  /// Optional, and given together: the caller's own `token_in_rank` and `tokens_per_expert`, which
  /// are then not derived from the ids. In `given_ranks`, any byte but 0 counts as 1.
  Address given_ranks;
  Address given_counts;
  /// `[ranks]` uint32.
  Address node_of_rank;
  /// `Membership::masked`, optional. A top-k slot whose expert is on a masked rank counts as
  /// unused.
  Address masked;
  /// This rank's `LayoutScratch` and `Status`.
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

/// What identifies a plan. It is in device memory, since only a kernel knows these values.
typedef struct PlanHeader {
  /// The low 32 bits of the epoch of the call that made the plan.
  uint32_t id;
  /// Rows received: one per token in normal mode, one per token and expert in low-latency mode.
  uint32_t rows;
  /// `Membership::restarts` when the plan was made. A plan of an earlier membership is refused.
  uint32_t restarts;
  uint32_t reserved;
} PlanHeader;

/// The tables of a normal-mode plan, which dispatch and combine follow. It is DeepEP's handle.
///
/// A rank *sends* its own tokens and *holds* those that it receives, ordered by source rank and
/// then by source token. Normally held token `i` is row `i` of dispatch's output. With *a row per
/// expert*, a token instead gets a row for each of its local experts, and rows are grouped by
/// expert. Tables are int32.
typedef struct PlanView {
  /// A `PlanHeader`.
  Address header;
  /// A copy of the layout's `Tile`s.
  Address tiles;
  /// `[ranks]`: the rows held from sources up to and including each.
  Address source_end;
  /// `[capacity]`: each held token's index on its source rank.
  Address source_token;
  /// `[local experts]`: rows without padding.
  Address rows_per_expert;
  /// `[local experts + 1]`: the running sum of `rows_per_expert`, each rounded up to `alignment`.
  Address expert_begin;
  /// Present only with a row per expert, `[capacity][topk]`: the output row of each top-k slot of
  /// each held token. It is -1 if the slot's expert is not local, and `-2 - row` if the slot
  /// repeats the expert of an earlier one.
  Address slot_row;
  uint32_t tokens;
  uint32_t topk;
  uint32_t experts;
  /// Each expert's first row is a multiple of this, which is at least 1.
  uint32_t alignment;
  /// The most held tokens that the tables have room for.
  uint32_t capacity;
  /// Rows of the tensors that dispatch fills and combine reads.
  uint32_t output_rows;
} PlanView;

/// The arguments of the planning kernel, which serves three operations:
///
/// - `OP_COUNT` fills the counts in `Status`, and touches none of the plan's tables.
/// - `OP_PLAN` fills all of the tables but `slot_row`, and also `held_ids` and `held_weights`.
/// - `OP_DISPATCH_WEIGHTS` reads a finished plan and `held_ids`, and fills only `held_weights`.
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
  /// `[capacity][topk]` ids of `id_bytes` each: the local expert of each top-k slot of each held
  /// token, or -1. Rows past the last held token are -1.
  Address held_ids;
  /// `[capacity][topk]` float32: the weight where `held_ids` is not -1, else 0.
  Address held_weights;
  uint32_t id_bytes;
  /// Tokens of one channel that are staged at a time: their tiles, their weights, then their ids.
  uint32_t round_tokens;
  /// Whether `held_weights` also keeps the weights of the slots for which `held_ids` is -1.
  uint32_t keeps_weights;
  uint32_t reserved;
  /// `peers.ranks` and `plan.topk` as divisors. Only the intranode kernel uses them.
  Divisor ranks;
  Divisor topk;
} PlanArgs;

/// Which of its jobs a launch of `cuda/layout/expand.cu` does.
enum ExpandPhase {
  /// Fills `block_counts`.
  EXPAND_COUNT,
  /// Fills `PlanView::slot_row` for the held rows.
  EXPAND_PLACE,
  /// Fills `row_weights`.
  EXPAND_WEIGHTS,
};

/// The arguments of `cuda/layout/expand.cu`, which gives each held token a row for each of its
/// local experts. An expert's rows are in the order of the held tokens.
typedef struct ExpandArgs {
  PlanView plan;
  /// This rank's `WindowHeader`. The kernel does nothing once `failed` is set there.
  Address window;
  /// As `PlanArgs` left them.
  Address held_ids;
  Address held_weights;
  /// `[blocks][local experts]` uint32, scratch.
  Address block_counts;
  /// `[output_rows]` float32: the weight of the first top-k slot that names the row's expert, plus
  /// those of any later slots that repeat it, added in slot order. Rows of padding are left alone.
  Address row_weights;
  uint32_t id_bytes;
  uint32_t local_experts;
  uint32_t phase;
  uint32_t reserved;
} ExpandArgs;

#endif  // CUDA_COMMON_ABI_PLAN_H_
