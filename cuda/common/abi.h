// What the host, the kernels and the ranks of a group agree on: limits, the layout of a window, and
// each kernel's arguments. Rust reads this file through bindgen, and the CPU executor runs the same
// arguments as the GPU does.
//
// It is plain C, and no struct has hidden padding. An address of 0 means "absent". Tensors are
// row-major and dense unless strides are given.
#ifndef CUDA_COMMON_ABI_H_
#define CUDA_COMMON_ABI_H_

#include <stdint.h>

/// An address in the executor's memory.
typedef uint64_t Address;

enum Limit {
  MAX_NODE_RANKS = 64,
  MAX_RANKS = 1024,
  MAX_EXPERTS = 4096,
  MAX_TOPK = 32,
  /// Tokens of one rank in one call. A signal counts a call's rounds in 24 bits.
  MAX_TOKENS = 1 << 23,
  /// Blocks of a kernel that talks to peers, and so the largest SM budget.
  MAX_CHANNELS = 128,
  MAX_RING_DEPTH = 16,
  MAX_CALLS_IN_FLIGHT = 8,
  MAX_LOW_LATENCY_SLOTS = 2 * MAX_CALLS_IN_FLIGHT,
};

enum Geometry {
  /// Tokens that one `Tile` describes.
  TILE_TOKENS = 32,
  /// Tokens that a block of the layout kernel takes at a time.
  LAYOUT_CHUNK_TOKENS = 256,
  /// Rounds of a staged dispatch that are in the window at once.
  DISPATCH_BUFFERS = 3,
  /// Warps in a block of the combine kernel.
  COMBINE_WARPS = 20,
  /// The bytes of a row that one adding warp holds in its registers.
  ADDER_BYTES = 7 * 512,
  /// Row buffers that the reducers of one block can have between them.
  MAX_STAGES = 64,
  /// Channels of a row that share one FP8 scale.
  SCALE_BLOCK = 128,
  /// In a table of 16-bit expert ids, a slot that goes nowhere.
  NO_EXPERT = 0xffff,
};

enum ElementType {
  TYPE_BF16 = 1,
  TYPE_F16,
  TYPE_F32,
  TYPE_F64,
  TYPE_F8E4M3,
  TYPE_F8E5M2,
  TYPE_U8,
  TYPE_I8,
  TYPE_I16,
  TYPE_I32,
  TYPE_I64,
};

enum Operation {
  OP_BARRIER = 1,
  OP_COUNT,
  OP_PLAN,
  OP_DISPATCH,
  OP_DISPATCH_WEIGHTS,
  OP_COMBINE,
  OP_COMBINE_WEIGHTS,
  OP_LOW_LATENCY_DISPATCH,
  OP_LOW_LATENCY_COMBINE,
};

/// What the ranks of a call must agree on. The first term that differs is the one reported.
enum Term {
  TERM_OPERATION,
  TERM_CHANNELS,
  TERM_EXPERTS,
  TERM_TOPK,
  TERM_TYPE,
  TERM_HIDDEN,
  TERM_SCALES,
  /// 0 for a row per rank, else the alignment of each expert's rows.
  TERM_ALIGNMENT,
  TERM_WEIGHTED,
  TERM_MAX_TOKENS,
  /// A low-latency dispatch's `Cast`, or whether a low-latency combine is split.
  TERM_VARIANT,
  /// `PlanHeader::id`. The host leaves it 0 and the kernel fills it in.
  TERM_PLAN,
  NUM_TERMS,
};

typedef struct Terms {
  uint32_t values[NUM_TERMS];
} Terms;

// ------------------------------------------------------------------------------------------------
// Status: host memory that a rank's kernels and its host both see.

enum FaultKind {
  FAULT_NONE,
  /// `peer` did not answer in time.
  FAULT_TIMEOUT,
  /// The host set `Status::abort`.
  FAULT_ABORTED,
  /// The call needs `peer`, which has left the group.
  FAULT_PEER_GONE,
  /// `peer` refused its own arguments to this call.
  FAULT_PEER_REFUSED,
  /// `term` is `ours` here and `theirs` on `peer`.
  FAULT_MISMATCH,
  /// `theirs` rows arrive, and there is room for `ours`.
  FAULT_OVERFLOW,
  /// The plan expects `ours` rows from `peer`, whose layout now has `theirs`.
  FAULT_STALE_PLAN,
  /// A wait inside a block ran out.
  FAULT_STALLED,
};

/// Why a rank stopped. Written once, `kind` last.
typedef struct Fault {
  uint32_t kind;
  uint32_t peer;
  uint32_t operation;
  uint32_t term;
  /// The call's epoch: 1 for the first. Low-latency calls are counted apart.
  uint64_t call;
  uint64_t ours;
  uint64_t theirs;
} Fault;

/// An expert id that is neither -1 nor in range. A kernel fills this in only while `pending` is 0,
/// and sets `pending` last; the host clears it.
typedef struct Unrouted {
  uint32_t pending;
  uint32_t token;
  uint32_t slot;
  uint32_t experts;
  int64_t value;
} Unrouted;

typedef struct Status {
  /// Set by the host: give up every wait.
  uint32_t abort;
  uint32_t reserved;
  /// Set by the host: this peer will write no more signals.
  uint32_t gone[MAX_NODE_RANKS];
  Fault fault;
  Unrouted unrouted;
  /// What the last `OP_COUNT` found: rows at one per token, and rows at one per expert, padded.
  uint64_t rank_rows;
  uint64_t expert_rows;
} Status;

// ------------------------------------------------------------------------------------------------
// The window: a `WindowHeader`, staging, the low-latency slots and the arena. It starts as zeros.

/// What one channel of a rank tells the same channel of one peer as a normal-mode call begins.
typedef struct Descriptor {
  Terms terms;
  /// The sender's tokens.
  uint32_t tokens;
  /// How many of them go to the peer, and which of those belong to this channel.
  uint32_t sent_rows;
  uint32_t sent_begin;
  uint32_t sent_end;
  /// Where the peer's tokens lie among the rows that the sender holds.
  uint32_t held_begin;
  uint32_t held_rows;
  uint32_t scale_row_stride;
  uint32_t scale_column_stride;
  /// Where in the sender's window its lent tensors are, or 0 for "staged".
  uint64_t rows_offset;
  uint64_t scales_offset;
} Descriptor;

/// What one channel receives from one peer. Only that peer writes it.
typedef struct Mailbox {
  Descriptor descriptor;
  /// The call that `descriptor` belongs to.
  uint64_t epoch;
  /// The peer's progress: `epoch << 24 | steps`.
  uint64_t step;
  /// By round of a staged dispatch, modulo 4: `sent_end` as far as that round.
  uint32_t round_end[4];
} Mailbox;

/// The signals of the ring between one channel and one peer: `epoch << 24 | laps` for each slot.
typedef struct RingSignals {
  /// The peer has filled this slot of its ring in this window.
  uint64_t filled[MAX_RING_DEPTH];
  /// The peer has read this slot of this rank's ring in its window.
  uint64_t freed[MAX_RING_DEPTH];
} RingSignals;

/// What a low-latency slot receives from one peer, besides data.
typedef struct LowLatencyMailbox {
  Terms terms;
  uint32_t tokens;
  uint32_t reserved;
  /// Where in the peer's window its lent rows are, or 0 if it pushes them.
  uint64_t rows_offset;
  /// By block: the last call whose send half that block has finished.
  uint64_t sent[MAX_CHANNELS];
} LowLatencyMailbox;

/// Sums that the blocks of the layout kernel build together. The last block leaves them at zero.
typedef struct LayoutScratch {
  uint32_t finished_blocks;
  /// The complement of the flat index of the first id out of range, or 0.
  uint32_t first_unrouted;
  uint32_t tokens_per_node[MAX_RANKS];
  uint32_t tokens_per_expert[MAX_EXPERTS];
} LayoutScratch;

/// Bytes of rows and scales that this rank's normal-mode calls have moved, by peer.
typedef struct Traffic {
  uint64_t written[MAX_NODE_RANKS];
  uint64_t read[MAX_NODE_RANKS];
} Traffic;

typedef struct WindowHeader {
  Mailbox mailboxes[MAX_CHANNELS][MAX_NODE_RANKS];
  RingSignals rings[MAX_CHANNELS][MAX_NODE_RANKS];
  LowLatencyMailbox low_latency[MAX_LOW_LATENCY_SLOTS][MAX_NODE_RANKS];
  /// By block and peer: the last low-latency call in which it finished reading lent rows.
  uint64_t low_latency_read[MAX_CHANNELS][MAX_NODE_RANKS];
  /// By peer: the last call that it refused, in channel 0's count and in the low-latency count.
  uint64_t refused[MAX_NODE_RANKS];
  uint64_t low_latency_refused[MAX_NODE_RANKS];
  /// This rank's tokens per expert, for the peers to read while a plan is made.
  uint32_t tokens_per_expert[MAX_EXPERTS];

  // No peer touches the rest.

  /// The calls that each channel has begun.
  uint64_t epochs[MAX_CHANNELS];
  uint64_t low_latency_epochs[MAX_CHANNELS];
  /// The epoch that a send half leaves for its receive half.
  uint64_t tickets[MAX_CALLS_IN_FLIGHT][MAX_CHANNELS];
  Traffic traffic;
  LayoutScratch layout;
  /// Nonzero once a fault is recorded. Every later call returns at once.
  uint32_t failed;
  uint32_t reserved;
} WindowHeader;

/// A rank's view of its node. Every kernel that talks to peers takes one.
typedef struct Peers {
  Address windows[MAX_NODE_RANKS];
  /// This rank's `Status`.
  Address status;
  uint64_t timeout_ns;
  /// Where normal-mode staging lies in each window. It is free whenever a call begins.
  uint64_t staging_offset;
  uint64_t staging_bytes;
  uint32_t rank;
  uint32_t ranks;
} Peers;

// ------------------------------------------------------------------------------------------------
// Layout and plans. Experts go to ranks evenly and in order, the first ranks taking the remainder.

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
  /// `[ranks]` uint32.
  Address node_of_rank;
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
  /// The low half of channel 0's epoch in the call that made the plan.
  uint32_t id;
  /// Rows received, at one per token.
  uint32_t rows;
} PlanHeader;

/// Where every row of a routing goes. A rank *sends* its own tokens and *holds* the rows that it
/// receives, ordered by source rank and then by source token. Tables are int32.
typedef struct PlanView {
  Address header;
  /// From the layout.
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

/// `OP_COUNT` fills `Status::rank_rows` and `expert_rows`, and touches none of the plan's tables
/// but `tiles`. `OP_PLAN` fills all of them but `slot_row`, and the outputs below.
/// `OP_DISPATCH_WEIGHTS` reads a finished plan and fills `held_weights` alone.
typedef struct PlanArgs {
  Peers peers;
  Terms terms;
  PlanView plan;
  /// From the layout.
  Address ids;
  Address tokens_per_expert;
  /// `[tokens][topk]` float32, optional.
  Address weights;
  /// `[capacity][topk]` of `id_bytes`: the local expert, or -1. Rows past the last held are -1.
  Address held_ids;
  /// `[capacity][topk]` float32: the weight where `held_ids` is not -1, else 0.
  Address held_weights;
  uint32_t id_bytes;
  /// Tokens of one channel that are staged at a time.
  uint32_t round_tokens;
} PlanArgs;

enum ExpandPhase {
  /// Fills `block_counts`.
  EXPAND_COUNT,
  /// Fills `PlanView::slot_row`, with -1 past the last held row.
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
  /// repeat it in slot order. Rows of padding get 0.
  Address row_weights;
  uint32_t id_bytes;
  uint32_t local_experts;
  uint32_t phase;
  uint32_t reserved;
} ExpandArgs;

// ------------------------------------------------------------------------------------------------
// Normal mode. Channel `c` of `n` takes tokens `[c * T / n, (c + 1) * T / n)` of each rank.

typedef struct BarrierArgs {
  Peers peers;
  Terms terms;
} BarrierArgs;

/// Takes the place of a call whose arguments this rank refused. It counts the call, tells the
/// peers, and waits for nobody. If every rank refuses, the group goes on.
typedef struct RefuseArgs {
  Peers peers;
  /// 0 for a normal-mode call, which counts on channel 0. Else the low-latency blocks.
  uint32_t low_latency_blocks;
  uint32_t reserved;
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
  Terms terms;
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
  uint32_t piece_bytes;
  uint32_t padding;
} DispatchArgs;

/// A token's result is `round(0 + bias 0 + bias 1 + the share of each rank in rank order)`, summed
/// in float32 and rounded to nearest even. A rank's share is its row. With a row per expert or with
/// weights it is `round(0 + fma(weight, row) over its rows in slot order)` instead. A NaN comes out
/// with the sign bit clear and every other bit set.
typedef struct CombineArgs {
  Peers peers;
  Terms terms;
  PlanView plan;
  /// `[output_rows]` rows in, `[tokens]` rows out.
  Address input;
  Address output;
  /// `[output_rows]` float32, optional.
  Address weights;
  /// `[tokens]` rows each, optional.
  Address bias[2];
  /// Where `input` is in this window if peers may read their shares straight from it, else 0.
  uint64_t input_offset;
  uint32_t row_bytes;
  uint32_t element_type;
  /// A row moves in pieces of this size, a multiple of 128. A ring slot holds one.
  uint32_t piece_bytes;
  uint32_t ring_depth;
  /// How a block's warps and buffers are dealt. A reducer is a loading warp, `adders` adding warps
  /// and `stages` buffers; `share_reducers` of them make shares and `token_reducers` make results.
  /// A pusher is a warp with one buffer, for shares that need no sum.
  uint32_t adders;
  uint32_t stages;
  uint32_t token_reducers;
  uint32_t share_reducers;
  uint32_t pushers;
  uint32_t reserved;
} CombineArgs;

/// Brings one float32 per slot back: `output[t][k] = 0 + each holder's value, in rank order`.
typedef struct CombineWeightsArgs {
  Peers peers;
  Terms terms;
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

// ------------------------------------------------------------------------------------------------
// Low-latency mode. Call `epoch` uses slot `epoch % slots` of every window.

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

typedef struct LowLatencyCall {
  Peers peers;
  Terms terms;
  uint64_t slots_offset;
  uint64_t slot_bytes;
  /// `[ranks]` int64, optional: gains the nanoseconds that the receive half waits for each peer.
  Address wait_ns;
  uint32_t slots;
  /// Which of `WindowHeader::tickets` joins the halves.
  uint32_t ticket;
  /// The `Half`s to run.
  uint32_t halves;
  uint32_t tokens;
  uint32_t max_tokens;
  uint32_t topk;
  uint32_t experts;
  /// A row moves in pieces of this size, a multiple of 128.
  uint32_t piece_bytes;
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
  /// `[tokens][topk]` int32, from the send half: `rank << 8 | first slot that names the same
  /// expert`, or -1.
  Address slot_source;
  /// One uint32: the rows received.
  Address total_rows;
  /// A `Return` for each of them, by expert and position.
  Address returns;
} LowLatencyPlanView;

/// The slot holds, from its start: int32 `counts[ranks][most local experts]`; at `routes_offset`,
/// uint32 `routes[ranks][max_tokens][topk]`; at `staged_offset`, this rank's own `max_tokens`
/// staged tokens. Each source writes its part of the first two, and receivers read the third.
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
  uint32_t hidden;
  uint32_t input_type;
  uint32_t cast;
  uint32_t id_bytes;
  /// Of a row as it travels and arrives.
  uint32_t row_bytes;
  uint32_t scale_columns;
  /// A staged token: its row, padded to 16 bytes, then its scales, padded to 128.
  uint32_t staged_bytes;
  uint32_t reserved;
} LowLatencyDispatchArgs;

/// A token's result is `round(0 + fma(weight, row) over its routed slots in slot order)`, rounded
/// as in `CombineArgs`. The slot holds uint32 `rows[max_tokens][topk]`, in which ranks that lend
/// name their rows, and at `staged_offset` the `[max_tokens][topk]` rows that the others push.
typedef struct LowLatencyCombineArgs {
  LowLatencyCall call;
  LowLatencyPlanView plan;
  /// Send half: rows in the layout that dispatch gave.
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
} LowLatencyCombineArgs;

#endif  // CUDA_COMMON_ABI_H_
