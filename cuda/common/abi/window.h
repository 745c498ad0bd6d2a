// The window: a `WindowHeader`, staging, the low-latency slots and the arena. It starts as zeros.
#ifndef CUDA_COMMON_ABI_WINDOW_H_
#define CUDA_COMMON_ABI_WINDOW_H_

#include "cuda/common/abi/nodes.h"

/// What one channel of a rank tells the same channel of one peer as a normal-mode call begins.
typedef struct Descriptor {
  CallSignature signature;
  /// The sender's tokens.
  uint32_t tokens;
  /// How many of them go to the peer, and which of those belong to this channel.
  uint32_t sent_rows;
  uint32_t sent_begin;
  uint32_t sent_end;
  /// Where the peer's tokens begin among the rows that the sender holds.
  uint32_t held_begin;
  uint32_t scale_row_stride;
  uint32_t scale_column_stride;
  uint32_t reserved;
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
  /// Pieces that the peer has put into its ring in this window, and taken from this rank's ring in
  /// its own. Both start from 0 with each descriptor.
  uint32_t filled;
  uint32_t freed;
} Mailbox;

/// The words with which a rank introduces a low-latency call: its terms, then these.
enum HeaderWord {
  WORD_TOKENS = SIGNATURE_FIELDS,
  /// The halves of where in its window its lent rows are, or 0 if it pushes them.
  WORD_ROWS_OFFSET_LOW,
  WORD_ROWS_OFFSET_HIGH,
  NUM_WORDS,
};

/// What a low-latency slot receives from one peer, besides data.
typedef struct LowLatencyMailbox {
  /// `epoch << 32 | word`. Each says by itself that it is current, so none needs a fence.
  uint64_t call_header[NUM_WORDS];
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
  uint64_t written[MAX_RANKS];
  uint64_t read[MAX_RANKS];
  /// The rows that its dispatches, in either mode, have sent to other nodes.
  uint64_t wire_rows;
} Traffic;

/// In `WindowHeader::failed`: written by a peer that has masked the rank, to stop its kernels.
enum Fence { FENCED = 2 };

/// Who has been masked. Only the host writes it, while no kernel runs, and it then clears the rest
/// of the header too. Nothing goes to a masked rank, every wait for it succeeds, and its mailboxes
/// stay zeros.
typedef struct Membership {
  /// Stands in for `Internode::sources`, which a recorded call cannot change.
  uint32_t sources;
  /// How often it has changed.
  uint32_t restarts;
  uint8_t masked[MAX_RANKS];
  uint8_t masked_local_ranks[MAX_NODE_RANKS];
} Membership;

typedef struct WindowHeader {
  Mailbox mailboxes[MAX_CHANNELS][MAX_NODE_RANKS];
  LowLatencyMailbox low_latency[MAX_LOW_LATENCY_SLOTS][MAX_NODE_RANKS];
  /// By block and peer: the last low-latency call in which it finished reading lent rows.
  uint64_t low_latency_read[MAX_CHANNELS][MAX_NODE_RANKS];
  /// By member, this one included: the calls that it has refused.
  uint32_t refusals[MAX_NODE_RANKS];
  /// This rank's tokens per expert, for the peers to read while a plan is made.
  uint32_t tokens_per_expert[MAX_EXPERTS];
  /// The CPU executor's futex: nonzero while this rank sleeps, and says who is to wake it.
  uint32_t sleeping;
  /// Nonzero once a fault is recorded. Every later call returns at once.
  uint32_t failed;
  InternodeState internode;

  // No peer touches the rest.

  /// The normal-mode calls begun. Every block has its own copy, and keeps those of absent blocks up
  /// to date.
  uint64_t epochs[MAX_CHANNELS];
  /// The same for low-latency calls, and the last of those received in each slot.
  uint64_t low_latency_epochs[MAX_CHANNELS];
  uint64_t low_latency_received[MAX_CHANNELS][MAX_LOW_LATENCY_SLOTS];
  Membership membership;
  LayoutScratch layout;
  /// Last, since a new membership leaves it as it is.
  Traffic traffic;
} WindowHeader;

/// A rank's view of its node. Every kernel that talks to peers takes one.
typedef struct Peers {
  /// By member.
  Address windows[MAX_NODE_RANKS];
  /// This rank's `Status`.
  Address status;
  uint64_t timeout_ns;
  /// Where normal-mode staging lies in each window. It is free whenever a call begins.
  uint64_t staging_bytes;
  uint32_t staging_offset;
  /// Whether `WindowHeader::membership` counts.
  uint32_t is_masking;
  uint32_t rank;
  uint32_t ranks;
  /// The rank's index in its node, and that node's size. With one node they are the two above.
  uint32_t local_rank;
  uint32_t local_ranks;
} Peers;

#endif  // CUDA_COMMON_ABI_WINDOW_H_
