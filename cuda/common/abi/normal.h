// Normal mode. Channel `c` of `n` takes tokens `[c * T / n, (c + 1) * T / n)` of each rank.
#ifndef CUDA_COMMON_ABI_NORMAL_H_
#define CUDA_COMMON_ABI_NORMAL_H_

#include "cuda/common/abi/plan.h"

typedef struct BarrierArgs {
  Peers peers;
  CallSignature signature;
} BarrierArgs;

/// Takes the place of a call, in either mode, whose arguments this rank refused. It tells the peers
/// and waits for nobody. If every rank refuses, the group goes on.
typedef struct RefuseArgs {
  Peers peers;
} RefuseArgs;

/// A matrix of 4-byte scales. Strides are in elements.
typedef struct Scales {
  Address data;
  uint32_t row_stride;
  uint32_t column_stride;
} Scales;

enum Padding {
  PADDING_UNTOUCHED,
  /// Zero the rows and scales between one expert's last row and the next one's first.
  PADDING_ZERO_GAPS,
  /// Zero those after the last row as well.
  PADDING_ZERO_ALL,
};

typedef struct DispatchArgs {
  Peers peers;
  CallSignature signature;
  PlanView plan;
  /// `[tokens]` rows in, `[output_rows]` rows out.
  Address input;
  Address output;
  Scales input_scales;
  Scales output_scales;
  /// Where the outputs are in this window if peers may write them, else 0.
  uint64_t output_offset;
  uint64_t output_scales_offset;
  uint32_t row_bytes;
  uint32_t scale_columns;
  /// A staged token: its row, padded to 16 bytes, then its scales, padded to 128.
  uint32_t staged_bytes;
  /// Tokens of one channel in one of its `DISPATCH_BUFFERS`.
  uint32_t round_tokens;
  /// A row moves in pieces of this size, a multiple of 128.
  uint32_t chunk_bytes;
  uint32_t padding;
} DispatchArgs;

/// A token's result is `round(0 + bias 0 + bias 1 + the share of each rank in rank order)`, summed
/// in float32 and rounded to nearest even. A rank's share is its row. With a row per expert or with
/// weights it is `round(0 + fma(weight, row) over its rows in slot order)` instead. A NaN comes out
/// with the sign bit clear and every other bit set.
typedef struct CombineArgs {
  Peers peers;
  CallSignature signature;
  PlanView plan;
  /// `[output_rows]` rows in, `[tokens]` rows out.
  Address input;
  Address output;
  /// `[output_rows]` float32, optional.
  Address weights;
  /// `[tokens]` rows each, optional.
  Address bias[2];
  /// Optional: the layout's `ids`. With them, shares and nodes' sums are not added by rank, but by
  /// the last slot that each serves. The plan's `held_ids` come with them.
  Address sent_ids;
  Address held_ids;
  /// Where `input` is in this window if peers may read their shares straight from it, else 0.
  uint64_t input_offset;
  uint32_t row_bytes;
  uint32_t element_type;
  Divisor chunks_per_row;
  Divisor ring_depth;
  /// A row moves in pieces of this size, a multiple of 128. A ring slot holds one.
  uint32_t chunk_bytes;
  /// How a block's warps and buffers are dealt. A reducer is a loading warp, `adders` adding warps
  /// and `stages` buffers of `stage_bytes`, which hold a piece. Without adders the loader adds. It
  /// then takes no bias, its buffers hold at most `LONE_BYTES` of a piece, and that much shared
  /// memory must be spare. `partial_reducers` of them make shares and `token_reducers` make
  /// results. A pusher is a warp with `pushed_chunks` buffers, for shares that need no sum. It has
  /// several only if a piece is exactly a row.
  uint32_t adders;
  uint32_t stages;
  uint32_t stage_bytes;
  uint32_t token_reducers;
  uint32_t partial_reducers;
  uint32_t pushers;
  uint32_t pushed_chunks;
  uint32_t id_bytes;
  uint32_t reserved;
} CombineArgs;

/// Brings one float32 per slot back: `output[t][k] = 0 + each expert_rank's value, in rank order`.
typedef struct CombineWeightsArgs {
  Peers peers;
  CallSignature signature;
  PlanView plan;
  /// `[output_rows][topk]`. With a row per expert `[output_rows]`: a slot's value is its row's on
  /// the rank that has its expert, and 0 on the others.
  Address input;
  /// `[tokens][topk]`.
  Address output;
  /// Tokens of one channel that are staged at a time.
  uint32_t round_tokens;
  uint32_t reserved;
} CombineWeightsArgs;

#endif  // CUDA_COMMON_ABI_NORMAL_H_
