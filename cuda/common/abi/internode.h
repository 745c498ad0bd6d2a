// The kernels of a group of several nodes. Each takes the arguments of its one-node counterpart as
// `base`, and ignores those that size that kernel.
#ifndef CUDA_COMMON_ABI_INTERNODE_H_
#define CUDA_COMMON_ABI_INTERNODE_H_

#include "cuda/common/abi/low_latency.h"

/// Begins any normal-mode call, and is the whole of `OP_BARRIER` and `OP_COUNT`.
///
/// For `OP_COUNT` and `OP_PLAN` an introduction is followed by uint32 counts for the node that gets
/// it: tokens by member, `[max_node_size]`, and by expert, `[local_ranks][most local experts]`.
typedef struct InternodeEntryArgs {
  Peers peers;
  CallSignature signature;
  Internode internode;
  PlanView plan;
  Address tiles;
  Address tokens_per_expert;
  /// Of the kernel that follows, or 0.
  uint32_t round_tokens;
  uint32_t reserved;
} InternodeEntryArgs;

typedef struct InternodeRefuseArgs {
  Peers peers;
  Internode internode;
} InternodeRefuseArgs;

/// Round `r` has the tokens from `r * tokens` of every rank.
///
/// An outward message has a `Tile` for each word, which says which tokens it holds, and from
/// `head_bytes` a record for each. Staging has `[INTERNODE_DISPATCH_BUFFERS][lanes]` of them.
///
/// A homeward message has the records alone. Staging has `INTERNODE_COMBINE_BUFFERS` buffers, each
/// with
/// `[ranks][words]` of `Offer` and from `head_bytes` `[ranks][tokens]` records, and then
/// `WIRE_SLOTS` messages from this rank's own node.
typedef struct Rounds {
  /// Of an outward message, or of a homeward buffer.
  uint64_t buffer_bytes;
  uint64_t head_bytes;
  uint32_t record_bytes;
  /// A power of two, and the words of up to 32 that they fill.
  uint32_t tokens;
  uint32_t words;
  /// By stage: the tasks that share one word. Ranks may differ in these.
  uint32_t parts[STAGES];
} Rounds;

/// Where a holder has its shares for the tokens of one word of one owner.
typedef struct PartialSumList {
  /// In its window.
  uint64_t offset;
  uint32_t stride;
  uint32_t bits;
} PartialSumList;

/// A message's tiles are followed by `[local_ranks][words]` more, with the tokens of each member of
/// the node. A record is a token's weights and then its 16-bit ids.
typedef struct InternodePlanArgs {
  PlanArgs base;
  Internode internode;
  Rounds rounds;
} InternodePlanArgs;

typedef struct InternodeDispatchArgs {
  DispatchArgs base;
  Internode internode;
  Rounds rounds;
} InternodeDispatchArgs;

/// A token's result is `round(0 + bias 0 + bias 1 + the sum of each node in node order)`. A node's
/// sum is `round(0 + the share of each of its ranks in rank order)`.
///
/// To sum in slot order, a share is staged, and the last 16 bytes of its record begin with its
/// slot.
///
/// `OP_COMBINE_WEIGHTS` has rows of `topk` float32, which are shares as `CombineWeightsArgs` says.
typedef struct InternodeCombineArgs {
  CombineArgs base;
  Internode internode;
  Rounds rounds;
} InternodeCombineArgs;

/// The rows that a rank returns to one owner in a low-latency combine.
typedef struct ReturnRange {
  /// Where they are in `LowLatencyPlanView::returns`, and among the rows that the owner gets.
  uint32_t begin;
  uint32_t rows;
  uint32_t first_at_source;
} ReturnRange;

/// What a low-latency dispatch leaves beside its `LowLatencyPlanView`. There, `slot_source` has
/// `expert << 16 | position among this rank's tokens for it`, and `returns` is ordered by the
/// owner's turn, which is also its `origin`. An owner gets its rows by expert and then by token.
typedef struct InternodePlanView {
  /// `[experts + 1]` uint32: this rank's rows for earlier experts.
  Address expert_begin;
  /// `[ranks]` of `Owner`, by turn.
  Address return_ranges;
} InternodePlanView;

/// A slot in the window has a message for each lane, the returned rows from this node, and the
/// nanoseconds that each lane's message was waited for.
///
/// After its introduction a message has `[local_ranks][most local experts + 1]` of `expert_begin`.
/// From `base.routes_offset` it has `[tokens][topk + 1]` words: `slot_source` for the first slot
/// that names each expert, and the token's record. The records follow on a multiple of 128.
typedef struct InternodeLowLatencyDispatchArgs {
  LowLatencyDispatchArgs base;
  Internode internode;
  InternodePlanView plan;
} InternodeLowLatencyDispatchArgs;

/// A message is its introduction alone. Rows go straight to their owners, in one put each.
typedef struct InternodeLowLatencyCombineArgs {
  LowLatencyCombineArgs base;
  Internode internode;
  InternodePlanView plan;
  /// A batch of outgoing rows ends with the owner that brings it to this many.
  uint32_t batch_rows;
  uint32_t reserved;
} InternodeLowLatencyCombineArgs;

#endif  // CUDA_COMMON_ABI_INTERNODE_H_
