// Low-latency mode. Call `epoch` uses slot `epoch % slots` of every window.
#ifndef CUDA_COMMON_ABI_LOW_LATENCY_H_
#define CUDA_COMMON_ABI_LOW_LATENCY_H_

#include "cuda/common/abi/normal.h"

enum Route { NO_ROUTE = 0xffffffffu };

enum Half {
  HALF_SEND = 1,
  HALF_RECEIVE = 2,
};

/// For each block of `SCALE_BLOCK` channels, in float32: `amax` is the largest finite magnitude,
/// and at least 1e-4. A finite `x` becomes `e4m3(x * m)`, rounded to nearest even and saturating;
/// NaN and Inf become 0x7f.
enum Cast {
  /// Rows and their scales, if any, travel as they are.
  CAST_NONE,
  /// `m = 448 / amax`, and the scale is `amax * float32(1 / 448)`.
  CAST_FP8,
  /// That scale is rounded up to `2^p`, and `m = 2^-p`.
  CAST_FP8_POWER_OF_TWO,
  /// The same, stored as bytes `p + 127`, four to a word from the low end. Spare bytes are 0.
  CAST_FP8_UE8M0,
};

/// What a send half that runs alone leaves for its receive half.
typedef struct SendReceipt {
  uint64_t epoch;
  /// The rank may refuse a later call before it receives this one.
  uint32_t refusals;
  uint32_t reserved;
} SendReceipt;

typedef struct LowLatencyCall {
  Peers peers;
  CallSignature signature;
  uint64_t slots_offset;
  uint64_t slot_bytes;
  /// `[ranks]` int64, optional: gains the nanoseconds that the receive half waits for each peer.
  Address wait_ns;
  /// A `SendReceipt`.
  Address receipt;
  /// The runs of 512 bytes in a row that is staged or summed, and how many of those of all tokens
  /// each warp takes.
  Divisor runs_per_row;
  uint32_t runs_per_warp;
  /// The size of such a row.
  uint32_t vector_bytes;
  /// Twice the calls that may be in flight.
  uint32_t slots;
  /// The `Half`s to run.
  uint32_t halves;
  uint32_t tokens;
  uint32_t max_tokens;
  uint32_t topk;
  uint32_t experts;
  /// A row moves in pieces of this size, a multiple of 128.
  uint32_t chunk_bytes;
  /// Warps that move rows, each with one buffer.
  uint32_t movers;
} LowLatencyCall;

/// A packed row, and the slot that it answers.
typedef struct Return {
  /// `local expert * ranks * max_tokens + position`.
  uint32_t row;
  /// `source rank << 26 | source token * topk + first slot`.
  uint32_t origin;
} Return;

/// What a low-latency dispatch leaves for its combines.
typedef struct LowLatencyPlanView {
  /// `[tokens][topk]` uint32, from the send half: `rank << 8 | first slot that names the same
  /// expert`, or `NO_ROUTE`.
  Address slot_source;
  Address header;
  /// A `Return` for each row received, in any order, and how many it has room for.
  Address returns;
  uint64_t most_returns;
} LowLatencyPlanView;

/// The slot holds, from its start: `ranks * (most local experts + 1)` counts of 4 bytes; at
/// `routes_offset`, `[ranks][max_tokens][topk]` routes of 8; at `staged_offset`, this rank's own
/// `max_tokens` staged tokens. Each source writes its part of the first two, and receivers read the
/// third.
typedef struct LowLatencyDispatchArgs {
  LowLatencyCall call;
  LowLatencyPlanView plan;
  /// Send half: `[tokens]` rows, their scales if they are quantised already, and their ids.
  Address input;
  Scales input_scales;
  Address topk_idx;
  /// Receive half: `[local experts][ranks * max_tokens]` rows, by source rank and source token.
  Address output;
  /// `[local experts][scale_columns][ranks * max_tokens]` words.
  Address output_scales;
  /// `[local experts]` int32.
  Address rows_per_expert;
  /// `[local experts]` int32, optional: gains `rows_per_expert`.
  Address expert_load;
  /// `[local experts][ranks * max_tokens]` int32: each row's token on its source.
  Address source_token;
  /// `[local experts][ranks]` int64: `first row << 32 | rows` of each source.
  Address source_range;
  uint64_t routes_offset;
  uint64_t staged_offset;
  /// Unless this is 0, sources also write `[most local experts][ranks][max_tokens]` uint16 there:
  /// the token of each of their rows.
  uint64_t lists_offset;
  uint32_t hidden;
  uint32_t input_type;
  uint32_t cast;
  uint32_t id_bytes;
  /// Of a row as it travels and arrives.
  uint32_t row_bytes;
  uint32_t scale_columns;
  /// A staged token: its row, padded to 16 bytes, then its scales, padded to 128.
  uint32_t staged_bytes;
  /// A block's first `routers` warps route, each `router_tokens` of the tokens, and the others
  /// stage. A router has `2 * (most local experts + 2)` words of shared memory.
  uint32_t routers;
  uint32_t router_tokens;
  /// `experts / ranks`.
  uint32_t experts_each;
  Divisor ranks;
} LowLatencyDispatchArgs;

/// A token's result is `round(0 + fma(weight, row) over its routed slots in slot order)`, rounded
/// as in `CombineArgs`. The slot holds uint32 `rows[max_tokens][topk]`, in which ranks that lend
/// name their rows, and at `staged_offset` the `[max_tokens][topk]` rows that the others push.
typedef struct LowLatencyCombineArgs {
  LowLatencyCall call;
  LowLatencyPlanView plan;
  /// Rows in the layout that dispatch gave. Only the send half uses them, unless they are lent or
  /// kept.
  Address input;
  /// Where `input` is in this window if peers may read straight from it, else 0. The receive half
  /// then ends only when they have.
  uint64_t input_offset;
  /// Receive half: `[tokens][topk]` float32.
  Address weights;
  /// `[tokens][topk]` ids, optional: a slot that is negative here is left out.
  Address topk_idx;
  /// `[tokens]` rows.
  Address output;
  uint64_t staged_offset;
  uint32_t row_bytes;
  /// `row_bytes`, padded to 16.
  uint32_t staged_bytes;
  uint32_t element_type;
  uint32_t id_bytes;
  /// Whether the receive half may read the rank's rows for its own tokens from `input`.
  uint32_t keeps_own_rows;
  uint32_t reserved;
  Divisor chunks_per_row;
} LowLatencyCombineArgs;

#endif  // CUDA_COMMON_ABI_LOW_LATENCY_H_
