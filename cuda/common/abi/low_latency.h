// The arguments of low-latency mode's kernels.
//
// Every window has `slots` low-latency slots, and the call with a given epoch uses slot
// `epoch % slots` of each. A call has a send half and a receive half, which run in one launch or in
// two. `cuda/low_latency/exchange.cuh` has the protocol.
#ifndef CUDA_COMMON_ABI_LOW_LATENCY_H_
#define CUDA_COMMON_ABI_LOW_LATENCY_H_

#include "cuda/common/abi/normal.h"

/// In a table of routes, the top-k slots that go nowhere.
enum Route {
  NO_ROUTE = 0xffffffffu,
  /// Only in `LowLatencyPlanView::slot_source`: the slot's id was out of range.
  ROUTE_OUT_OF_RANGE = 0xfffeffffu,
};

/// The bits of `LowLatencyCall::halves`.
enum Half {
  HALF_SEND = 1,
  HALF_RECEIVE = 2,
  /// With `HALF_SEND`, in a combine that keeps to rails: the launch only waits for `ReadyCounters`.
  HALF_READY = 4,
};

enum LowLatencyGeometry {
  /// `Return::origin` has the source rank from this bit up.
  ORIGIN_RANK_SHIFT = 24,
  /// With `LowLatencyDispatchArgs::arrived`, rows land in this many passes over the local experts.
  ARRIVAL_PASSES = 4,
  /// With `ReadyCounters`, the most puts in which a rank's rows return to one source rank.
  RETURN_GROUPS = 8,
};

/// What a send half that is launched alone leaves in device memory for its receive half.
typedef struct SendReceipt {
  uint64_t epoch;
  /// `FIELD_REFUSALS` as it was sent. The rank may refuse a later call before it receives this one.
  uint32_t refusals;
  uint32_t reserved;
} SendReceipt;

/// The arguments that low-latency dispatch and combine have in common.
typedef struct LowLatencyCall {
  Peers peers;
  CallSignature signature;
  /// Where the first low-latency slot is in each window, and the size of each.
  uint64_t slots_offset;
  uint64_t slot_bytes;
  /// `[ranks]` int64, optional: the receive half adds the nanoseconds that it waits for each peer.
  Address wait_ns;
  /// A `SendReceipt`.
  Address receipt;
  /// Dispatch stages, and combine sums, in *runs* of 512 bytes: 16 for each lane of a warp. These
  /// are the runs in a row, and how many consecutive runs of the whole tensor each warp takes.
  Divisor runs_per_row;
  uint32_t runs_per_warp;
  /// The size of the rows that are so divided: dispatch's input before the cast, or combine's
  /// output.
  uint32_t vector_bytes;
  /// The number of low-latency slots, which is twice the calls that may be in flight.
  uint32_t slots;
  /// The `Half`s to run.
  uint32_t halves;
  /// This rank's tokens, and the most that any rank may have.
  uint32_t tokens;
  uint32_t max_tokens;
  uint32_t topk;
  uint32_t experts;
  /// A row moves in chunks of this size, a multiple of 128.
  uint32_t chunk_bytes;
  /// The warps of a block that copy rows, each through one buffer of `chunk_bytes`.
  uint32_t movers;
  /// The blocks of the send half. On one node, every rank has as many.
  uint32_t sender_blocks;
  uint32_t reserved;
} LowLatencyCall;

/// Where combine must return one row of dispatch's output: to which top-k slot of which token.
typedef struct Return {
  /// `local expert * ranks * max_tokens + position`.
  uint32_t row;
  /// The source rank, above `source token * topk + the first top-k slot that names the expert`.
  uint32_t origin;
} Return;

/// The tables that a low-latency dispatch fills and its combines follow. It is DeepEP's handle.
typedef struct LowLatencyPlanView {
  /// `[tokens][topk]` uint32, written by the send half: where combine finds the row of each top-k
  /// slot of this rank's tokens. An entry is a `Route`, or has the expert in its upper 16 bits. On
  /// one node its lower bits are `expert rank << 8 | first`, where `first` is the token's first
  /// top-k slot that names the same expert.
  Address slot_source;
  /// A `PlanHeader`, written by the receive half.
  Address header;
  /// Written by the receive half: a `Return` for each row received, in the order in which combine
  /// sends them. On one node that takes the peers in turn, and ends with this rank's own rows. The
  /// table has room for `most_returns`.
  Address returns;
  uint64_t most_returns;
} LowLatencyPlanView;

/// The arguments of a low-latency dispatch. On one node, its low-latency slot holds:
///
/// - At the start, `ranks * (most local experts + 1)` counts of 4 bytes. Each source rank writes
///   how many rows it has for this rank, and for each of its experts.
/// - At `routes_offset`, `[ranks][max_tokens][topk]` routes of 8 bytes. Each source rank writes
///   which of its tokens go to which of those experts.
/// - At `staged_offset`, this rank's own `max_tokens` staged tokens, which their expert ranks read.
typedef struct LowLatencyDispatchArgs {
  LowLatencyCall call;
  LowLatencyPlanView plan;
  /// Send half: `[tokens]` rows, their scales if they are quantised already, and their ids.
  Address input;
  Scales input_scales;
  Address topk_idx;
  Cast cast;
  Payload payload;
  /// Receive half: `[local experts][ranks * max_tokens]` rows, by source rank and source token.
  Address output;
  /// The scales of the first expert's rows, and the words from one expert's to the next.
  Scales output_scales;
  uint64_t expert_scales;
  /// `[local experts]` int32, optional. The receive half adds `ranks * max_tokens + 1` to each in
  /// all, and the last of that once the expert's rows and its `rows_per_expert` can be read.
  Address arrived;
  /// `[local experts]` int32.
  Address rows_per_expert;
  /// `[local experts]` int32, optional: the kernel adds `rows_per_expert` to it.
  Address expert_load;
  /// `[local experts][ranks * max_tokens]` int32: the index of each row's token on its source rank.
  Address source_token;
  /// `[local experts][ranks]` int64: `first row << 32 | rows` of each source.
  Address source_range;
  uint64_t routes_offset;
  uint64_t staged_offset;
  /// Unless this is 0, source ranks also write `[most local experts][ranks][max_tokens]` uint16 at
  /// this offset of the low-latency slot: the token of each of their rows. With these lists the
  /// receiver can copy scales in the order of its output, which is faster for many tokens.
  uint64_t lists_offset;
  uint32_t id_bytes;
  uint32_t reserved;
  /// The size of a row as it travels and arrives, after any cast.
  uint32_t row_bytes;
  uint32_t scale_columns;
  /// The size of a staged token.
  uint32_t staged_bytes;
  /// In the send half, a block's first `routers` warps write the routes, each for `router_tokens`
  /// of the tokens, and the other warps stage rows. A router needs `2 * (most local experts + 2)`
  /// words of shared memory. cuda/internode/message.cuh says how that differs across nodes.
  uint32_t routers;
  uint32_t router_tokens;
  /// `experts / ranks`.
  uint32_t experts_each;
  Divisor ranks;
} LowLatencyDispatchArgs;

/// Counters that the kernel which computes a combine's input raises, while the send half runs
/// beside it. A row is sent once the counter of its block has reached `threshold`.
typedef struct ReadyCounters {
  /// `[local experts][blocks]` uint32, optional. Here a block is `block_rows` of an expert's rows.
  Address counters;
  /// The rows of an expert, `ranks * max_tokens`, and those of a block.
  Divisor capacity;
  Divisor block_rows;
  uint32_t blocks;
  uint32_t threshold;
} ReadyCounters;

/// The arguments of a low-latency combine. A token's result is `round(0 + fma(weight, row) over its
/// terms in order)`, rounded as in `CombineArgs`. `call.topk` is the dispatch's, and `call.tokens`
/// may be less than the dispatch's.
///
/// On one node, its low-latency slot holds two tables of `[max_tokens][topk]`, for this rank's
/// tokens. At the start are uint32 row indices, written by expert ranks whose rows are read in
/// place. At `staged_offset` are the rows themselves, written by the other expert ranks.
typedef struct LowLatencyCombineArgs {
  LowLatencyCall call;
  LowLatencyPlanView plan;
  /// The experts' outputs, in the layout that dispatch gave. Only the send half reads them, unless
  /// `input_offset` or `keeps_own_rows` is set.
  Address input;
  /// Where `input` is in this rank's window if it is lent (zero-copy), else 0. Peers read lent rows
  /// in place, so the receive half ends only when they have.
  uint64_t input_offset;
  /// Receive half: `[tokens][terms]` float32.
  Address weights;
  /// `[tokens][terms]` ids, optional: the expert whose row each term has, or a negative number to
  /// leave the term out. Without them the terms are the dispatch's top-k slots.
  Address topk_idx;
  /// `[tokens]` rows.
  Address output;
  uint64_t staged_offset;
  uint32_t row_bytes;
  /// `row_bytes`, padded to 16.
  uint32_t staged_bytes;
  uint32_t element_type;
  uint32_t id_bytes;
  /// Whether the rows for this rank's own tokens stay in `input`, for the receive half to read
  /// there, even if it is not lent.
  uint32_t keeps_own_rows;
  /// The terms of each token's sum, at most `MAX_TOPK`.
  uint32_t terms;
  /// As in `CombineArgs`. No row is then read in place by its source rank.
  uint32_t packs;
  /// The size of a row as it returns: packed, or else `staged_bytes`.
  uint32_t returned_bytes;
  Divisor chunks_per_row;
  /// With them, no row is read in place.
  ReadyCounters ready;
} LowLatencyCombineArgs;

#endif  // CUDA_COMMON_ABI_LOW_LATENCY_H_
