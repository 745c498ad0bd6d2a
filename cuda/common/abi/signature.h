// Limits, element types, and the call signature: what all ranks of a call must agree on.
#ifndef CUDA_COMMON_ABI_SIGNATURE_H_
#define CUDA_COMMON_ABI_SIGNATURE_H_

#include <stdint.h>

/// An address in the executor's memory.
typedef uint64_t Address;

/// The largest sizes that the tables in a window and the bit fields of words have room for.
enum Limit {
  /// The GPUs of an NVL72 rack.
  MAX_NODE_RANKS = 72,
  MAX_RANKS = 1024,
  MAX_EXPERTS = 4096,
  MAX_TOPK = 32,
  /// Tokens of one rank in one call. A signal counts a call's steps in 24 bits.
  MAX_TOKENS = 1 << 23,
  MAX_LOW_LATENCY_TOKENS = 1 << 16,
  /// Blocks of a kernel that talks to peers, and so the largest SM budget.
  MAX_CHANNELS = 128,
  MAX_RING_DEPTH = 32,
  MAX_CALLS_IN_FLIGHT = 8,
  MAX_LOW_LATENCY_SLOTS = 2 * MAX_CALLS_IN_FLIGHT,
};

/// Sizes that both the kernels and the host code that launches them depend on.
enum Geometry {
  /// The warps that have a thread for each rank of the largest node.
  PEER_WARPS = (MAX_NODE_RANKS + 31) / 32,
  /// Tokens that one `Tile` describes.
  TILE_TOKENS = 32,
  /// The tokens in a span, which is what a block of the layout kernel takes at a time.
  LAYOUT_SPAN_TOKENS = 128,
  /// Rounds of a staged dispatch that are in the window at once.
  DISPATCH_BUFFERS = 3,
  /// The most warps in a block of the planning kernel on one node.
  PLAN_WARPS = 32,
  /// The most tiles that such a block routes at a time.
  PLAN_SPAN_TILES = 4,
  /// The most warps in a block of normal mode's dispatch.
  DISPATCH_WARPS = 24,
  /// The warps in a block of normal mode's combine.
  COMBINE_WARPS = 24,
  /// The warps in a block of a low-latency kernel on one node.
  LOW_LATENCY_WARPS = 32,
  /// Once any rank has this many tokens, a low-latency dispatch has separate warps copy the scales.
  /// See `LowLatencyDispatchArgs::lists_offset`.
  LISTED_TOKENS = 24,
  /// The bytes of a row whose sum one adder warp of combine keeps in its registers.
  ADDER_BYTES = 7 * 512,
  /// The same for a single-warp reducer, which also loads the rows and so has fewer to spare.
  SINGLE_WARP_BYTES = 6 * 512,
  /// Shared memory that a block needs for itself, for each peer and for each row buffer.
  BLOCK_STATE_BYTES = 512,
  PEER_STATE_BYTES = 64,
  BUFFER_STATE_BYTES = 48,
  /// In a table of 16-bit expert ids, a top-k slot that goes nowhere.
  NO_EXPERT = 0xffff,
};

/// The element type of a tensor. These are the values of Rust's `DType`.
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

/// The kind of a collective call. Its value must fit the 4 bits that `Status::waiting` has for it.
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
  OP_PLAN_DISPATCH,
  OP_FETCH_WEIGHTS,
  OP_REDUCE_GRADIENTS,
  OP_MOVE_EXPERTS,
};

/// A bit for each operation of low-latency mode. The others belong to normal mode. Each mode has
/// its own signals, and counts its own calls.
enum OperationMode {
  LOW_LATENCY_OPERATIONS = 1 << OP_LOW_LATENCY_DISPATCH | 1 << OP_LOW_LATENCY_COMBINE,
};

/// The indices into `CallSignature::values`.
///
/// An index is also a priority: if several fields differ between two ranks, the fault names the one
/// with the lowest index, since the others are often its consequence. Ranks that have refused
/// different calls are not in the same call, the other fields mean different things in different
/// operations, and ranks that differ in anything tend to differ in their plans too.
/// `cuda/common/wait.cuh` therefore asserts that `FIELD_REFUSALS` is first, `FIELD_OPERATION`
/// second and `FIELD_PLAN` last.
enum SignatureField {
  /// Calls that the rank has refused so far. The kernel fills it in.
  FIELD_REFUSALS = 0,
  FIELD_OPERATION = 1,
  FIELD_CHANNELS = 2,
  FIELD_EXPERTS = 3,
  FIELD_TOPK = 4,
  FIELD_TYPE = 5,
  FIELD_HIDDEN = 6,
  /// In a dispatch, the words of scales and of payload. In a combine, whether it packs its rows.
  FIELD_SCALES = 7,
  /// 0 if a token gets one row on each of its expert ranks. If it gets one for each expert, the
  /// alignment of each expert's rows.
  FIELD_ALIGNMENT = 8,
  /// Whether there are weights, or in a low-latency combine `ReadyCounters`.
  FIELD_WEIGHTED = 9,
  /// In low-latency mode, the maximum tokens. In the plan that `balance` makes, the spare slots.
  FIELD_MAX_TOKENS = 10,
  /// A dispatch's `RowFormat`, whether a low-latency combine is split, a combine's `SumOrder`, or
  /// in a move of experts a hash of both placements.
  FIELD_VARIANT = 11,
  /// `PlanHeader::id`. The kernel fills it in.
  FIELD_PLAN = 12,
  SIGNATURE_FIELDS = 13,
};

/// A divisor with its reciprocal, so that a kernel can multiply instead of spending a hundred
/// cycles on a division.
typedef struct Divisor {
  /// `ceil(2^63 / value)`.
  uint64_t multiplier;
  uint32_t value;
  uint32_t reserved;
} Divisor;

/// The operation and shapes of a call, indexed by `SignatureField`. Ranks exchange their signatures
/// as a call begins, and stop with a fault if they differ.
typedef struct CallSignature {
  uint32_t values[SIGNATURE_FIELDS];
  uint32_t reserved;
} CallSignature;

#endif  // CUDA_COMMON_ABI_SIGNATURE_H_
