// Limits, element types, and the terms that the ranks of a call agree on.
#ifndef CUDA_COMMON_ABI_SIGNATURE_H_
#define CUDA_COMMON_ABI_SIGNATURE_H_

#include <stdint.h>

/// An address in the executor's memory.
typedef uint64_t Address;

enum Limit {
  MAX_NODE_RANKS = 64,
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

enum Geometry {
  /// Tokens that one `Tile` describes.
  TILE_TOKENS = 32,
  /// Tokens that a block of the layout kernel takes at a time.
  LAYOUT_SPAN_TOKENS = 128,
  /// Rounds of a staged dispatch that are in the window at once.
  DISPATCH_BUFFERS = 3,
  /// The most warps in a block of the dispatch kernel, and those in one of the others.
  DISPATCH_WARPS = 24,
  COMBINE_WARPS = 24,
  LOW_LATENCY_WARPS = 32,
  /// From this many tokens of a rank, a low-latency dispatch moves scales apart from their rows.
  LISTED_TOKENS = 24,
  /// The bytes of a row that one adding warp holds in its registers.
  ADDER_BYTES = 7 * 512,
  /// The same for a warp that loads them too.
  LONE_BYTES = 6 * 512,
  /// Shared memory that a block needs for itself, for each peer and for each row buffer.
  BLOCK_STATE_BYTES = 256,
  PEER_STATE_BYTES = 64,
  BUFFER_STATE_BYTES = 48,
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

/// A bit for each operation of low-latency mode. The others belong to normal mode. Each mode has
/// its own signals, and counts its own calls.
enum OperationMode {
  LOW_LATENCY_OPERATIONS = 1 << OP_LOW_LATENCY_DISPATCH | 1 << OP_LOW_LATENCY_COMBINE,
};

/// What the ranks of a call must agree on. The first term that differs is the one reported.
enum SignatureField {
  /// Calls that the rank has refused so far. The kernel fills it in.
  FIELD_REFUSALS,
  FIELD_OPERATION,
  FIELD_CHANNELS,
  FIELD_EXPERTS,
  FIELD_TOPK,
  FIELD_TYPE,
  FIELD_HIDDEN,
  FIELD_SCALES,
  /// 0 for a row per rank, else the alignment of each expert's rows.
  FIELD_ALIGNMENT,
  FIELD_WEIGHTED,
  FIELD_MAX_TOKENS,
  /// A low-latency dispatch's `Cast`, whether a low-latency combine is split, or whether a combine
  /// sums in slot order.
  FIELD_VARIANT,
  /// `PlanHeader::id`. The kernel fills it in.
  FIELD_PLAN,
  SIGNATURE_FIELDS,
};

/// A number that a kernel divides by, without the hundred cycles that a division takes.
typedef struct Divisor {
  /// `ceil(2^63 / value)`.
  uint64_t multiplier;
  uint32_t value;
  uint32_t reserved;
} Divisor;

typedef struct CallSignature {
  uint32_t values[SIGNATURE_FIELDS];
  uint32_t reserved;
} CallSignature;

#endif  // CUDA_COMMON_ABI_SIGNATURE_H_
