// The arguments of normal mode's kernels. Of a rank's `T` tokens, channel `c` of `n` takes
// `[c * T / n, (c + 1) * T / n)`.
#ifndef CUDA_COMMON_ABI_NORMAL_H_
#define CUDA_COMMON_ABI_NORMAL_H_

#include "cuda/common/abi/plan.h"

/// The arguments of a barrier of all ranks.
typedef struct BarrierArgs {
  Peers peers;
  CallSignature signature;
} BarrierArgs;

/// The arguments of the kernel that runs in place of a call, in either mode, whose arguments this
/// rank refused. It tells the peers, so that they do not wait for the timeout, and waits for
/// nobody. If every rank refuses the call, the group goes on.
typedef struct RefuseArgs {
  Peers peers;
} RefuseArgs;

/// What dispatch does with the rows of its output that receive no token.
enum Padding {
  PADDING_UNTOUCHED,
  /// Zero the rows and scales between one expert's last row and the next one's first.
  PADDING_ZERO_GAPS,
  /// Zero those after the last row as well.
  PADDING_ZERO_ALL,
};

/// The arguments of dispatch, which copies each token's row and scales to its expert ranks.
typedef struct DispatchArgs {
  Peers peers;
  CallSignature signature;
  PlanView plan;
  /// `[tokens]` rows in, `[output_rows]` rows out.
  Address input;
  Address output;
  Scales input_scales;
  Scales output_scales;
  Cast cast;
  /// With a payload, `output_offset` is 0.
  Payload payload;
  /// Where `output` and its scales are in this rank's window if they are lent (zero-copy), so that
  /// peers may write them. Otherwise 0.
  uint64_t output_offset;
  uint64_t output_scales_offset;
  /// The size of a row as it travels and arrives, after any cast.
  uint32_t row_bytes;
  uint32_t scale_columns;
  /// The size of a staged token.
  uint32_t staged_bytes;
  /// The tokens that a channel stages in one round, into one of its `DISPATCH_BUFFERS`.
  uint32_t round_tokens;
  /// A row moves in chunks of this size, a multiple of 128.
  uint32_t chunk_bytes;
  /// A `Padding`.
  uint32_t padding;
  /// The rest is for one node. If the output's scales are not row-major, this is scratch memory for
  /// `[capacity][scale_columns rounded up to 4]` of them, and `output_offset` is 0.
  Address held_scales;
  /// How many staged tokens a mover gathers at once. Its buffer, of `chunk_bytes`, holds them all,
  /// unless that is 1.
  Divisor batch_tokens;
  /// The call is eager if `PlanHeader::most_tokens` is below this.
  uint32_t token_limit;
  /// Whether `OP_PLAN_DISPATCH` came just before, and so has staged the rows of an eager call.
  uint32_t is_staged;
  /// How many blocks are sure to be on the GPU together, and so may wait for each other.
  uint32_t resident_blocks;
  uint32_t reserved;
} DispatchArgs;

/// How a combine groups and orders the terms of a token's sum. Each group's sum is rounded.
enum SumOrder {
  /// The ranks' partial sums in rank order. Across nodes, those of each node are summed first.
  SUM_BY_RANK,
  /// The same, but a rank or node takes the place of the last top-k slot that it serves.
  SUM_BY_SLOT,
  /// As `SUM_BY_SLOT`, but nodes make no sums.
  SUM_WITHOUT_NODES,
  /// Ranks make no sums either: rows return singly, and the source rank applies `slot_weights`.
  /// With a row per expert, a row takes the place of the first top-k slot that names its expert.
  SUM_ONCE,
};

/// The arguments of combine, which sums the experts' outputs on each token's source rank.
///
/// Each expert rank contributes one *partial sum* for a token. Normally that is simply its row.
/// With a row per expert or with weights, it is `round(0 + fma(weight, row) over its rows in top-k
/// slot order)`. The result is `round(0 + bias 0 + bias 1 + the partial sums)`, in the order
/// that `sum_order` gives. A held token that has no rows gives a partial sum of zeros.
///
/// Sums are in float32 and round to nearest even. A NaN comes out with the sign bit clear and every
/// other bit set.
typedef struct CombineArgs {
  Peers peers;
  CallSignature signature;
  PlanView plan;
  /// `[output_rows]` rows in, `[tokens]` rows out.
  Address input;
  Address output;
  /// `[output_rows]` float32, optional. Absent with `SUM_ONCE`.
  Address weights;
  /// `[tokens][topk]` float32, optional, and only with `SUM_ONCE`: the weight of each top-k slot's
  /// row.
  Address slot_weights;
  /// `[tokens]` rows each, optional.
  Address bias[2];
  /// `LayoutArgs::ids` and `PlanArgs::held_ids`. Both are absent with `SUM_BY_RANK`.
  Address sent_ids;
  Address held_ids;
  /// Where `input` is in this rank's window if it is lent (zero-copy) and its rows are the partial
  /// sums, so that peers may read them in place. Otherwise 0.
  uint64_t input_offset;
  uint32_t row_bytes;
  uint32_t element_type;
  /// `plan.topk` as a divisor.
  Divisor topk;
  Divisor chunks_per_row;
  /// The slots of each ring. `cuda/intranode/rings.cuh` describes the rings.
  Divisor ring_depth;
  /// A row moves in chunks of this size, a multiple of 128. A ring slot holds one chunk.
  uint32_t chunk_bytes;
  /// The fields from here to `early_pushers` divide a block's warps and shared memory among the
  /// roles that `cuda/intranode/combine.cu` describes.
  ///
  /// A reducer is one loader warp and this many adder warps. With 0, the loader also adds. It then
  /// takes no bias, `stage_bytes` is at most `SINGLE_WARP_BYTES`, and the block needs that much
  /// spare shared memory, since a warp that adds reads past the end of a shorter buffer. With
  /// adders, it needs what a buffer lacks of `adders * ADDER_BYTES`.
  uint32_t adders;
  /// The buffers of each reducer, and their size. With adders, a buffer holds a whole chunk.
  uint32_t stages;
  uint32_t stage_bytes;
  uint32_t reducers;
  /// Warps that return this rank's rows to their source ranks.
  uint32_t pushers;
  /// The most chunks that a pusher claims at once. If it only copies them, its buffer holds that
  /// many, so it gets more than 1 only if a chunk is exactly a row.
  uint32_t claimed_chunks;
  /// The size of a pusher's buffer.
  uint32_t pusher_bytes;
  /// The pushers that may claim a chunk before its ring slot is free. It is less than `pushers`,
  /// and 0 at the largest ring depth.
  uint32_t early_pushers;
  /// The size of an entry of `held_ids`.
  uint32_t id_bytes;
  /// A `SumOrder`.
  uint32_t sum_order;
  /// On one node: the call is eager if `PlanHeader::most_tokens` is below this.
  uint32_t token_limit;
  /// As in `DispatchArgs`.
  uint32_t resident_blocks;
  /// Whether every term that the source rank adds, but for the biases, is packed on its way (see
  /// `PACKED_RUN_BYTES`). It is then added as `fma(weight * scale, value)`. All rows are aligned to
  /// 16 bytes and have whole `MX_BLOCK`s. They have at least one whole run, so that a packed row
  /// fits the room of a plain one. On one node, chunks are whole runs.
  uint32_t packs;
} CombineArgs;

/// The arguments of the kernel that combines one float32 for each top-k slot, such as the gradient
/// of the weights: `output[t][k] = 0 + each expert rank's value, in rank order`.
typedef struct CombineWeightsArgs {
  Peers peers;
  CallSignature signature;
  PlanView plan;
  /// `[output_rows][topk]`. With a row per expert it is `[output_rows]`: a top-k slot then has its
  /// row's value on the rank that has its expert, and 0 on the others.
  Address input;
  /// `[tokens][topk]`.
  Address output;
  /// Optional, and only without a row per expert: `PlanArgs::held_ids`. With them `input` is
  /// `[output_rows]` too, and is read as with a row per expert.
  Address held_ids;
  uint32_t id_bytes;
  /// Tokens of one channel that are staged at a time.
  uint32_t round_tokens;
} CombineWeightsArgs;

#endif  // CUDA_COMMON_ABI_NORMAL_H_
