// A window is the memory of a rank that all ranks of its node map. It starts as zeros, and has
// these parts: a `WindowHeader` with the signals; with several nodes, the tables that `nodes.h`
// lists; the staging and the eager buffers of normal mode; the low-latency slots; and the arena
// from which lent (zero-copy) tensors are allocated.
#ifndef CUDA_COMMON_ABI_WINDOW_H_
#define CUDA_COMMON_ABI_WINDOW_H_

#include "cuda/common/abi/nodes.h"

/// What one channel of the sender tells the same channel of one peer as a normal-mode call begins
/// on one node.
typedef struct Descriptor {
  CallSignature signature;
  /// How many tokens the sender has.
  uint32_t tokens;
  /// How many of them go to the peer. Of those, this channel has `sent_begin..sent_end`.
  uint32_t sent_rows;
  uint32_t sent_begin;
  uint32_t sent_end;
  /// Where the peer's tokens begin among the rows that the sender holds.
  uint32_t held_begin;
  /// In a dispatch, the strides of the sender's output scales.
  uint32_t scale_row_stride;
  uint32_t scale_column_stride;
  uint32_t reserved;
  /// Where in the sender's window its lent rows and scales are: a dispatch's output, or a combine's
  /// input. 0 if they are not lent, and must be staged.
  uint64_t rows_offset;
  uint64_t scales_offset;
} Descriptor;

/// The signals that one channel receives from one peer in normal mode. Only that peer writes them.
typedef struct Mailbox {
  /// By the parity of the call's epoch, since a peer may begin its next call while this rank still
  /// reads the descriptor of the present one.
  Descriptor descriptors[2];
  /// The last call that the peer has begun. A release store to it publishes that call's descriptor,
  /// and what the peer's block has written to eager buffers.
  uint64_t epoch;
  /// The last barrier that the peer has reached: `epoch << 24 | step`, with steps counted from 1.
  uint64_t step;
  /// In a staged dispatch, by round modulo 4: how many of the peer's tokens go to this rank, from
  /// its first token to the end of that round.
  uint32_t round_end[4];
  /// In a combine: the chunks that the peer has put into its ring in this window, and those that it
  /// has taken from this rank's ring in its own window. Both restart from 0 with each descriptor.
  /// If rows return singly, `freed` is instead how many chunks this rank may have sent by now.
  uint32_t filled;
  uint32_t freed;
} Mailbox;

/// The indices into a low-latency call header, which begins with the fields of the call signature.
enum HeaderWord {
  /// How many tokens the sender has.
  WORD_TOKENS = SIGNATURE_FIELDS,
  /// In a combine, the offset of the sender's lent rows in its window, or 0 if it copies them.
  WORD_ROWS_OFFSET_LOW,
  WORD_ROWS_OFFSET_HIGH,
  NUM_WORDS,
};

/// The signals that one peer sends for one low-latency slot. Only that peer writes them.
typedef struct LowLatencyMailbox {
  /// By `HeaderWord`: `epoch << 32 | word`. A reader can tell of each entry whether it is current,
  /// so the writer needs no fence.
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

/// Statistics for the host: the bytes of rows and scales that this rank's normal-mode calls have
/// written to and read from each peer.
typedef struct Traffic {
  uint64_t written[MAX_RANKS];
  uint64_t read[MAX_RANKS];
  /// The rows that its dispatches, in either mode, have sent to other nodes.
  uint64_t wire_rows;
  /// By peer: for how long the calls of either mode have waited for it.
  uint64_t waited_ns[MAX_RANKS];
  /// By peer: the GPU's clock when a wait for it was last counted.
  uint64_t waited_until[MAX_RANKS];
} Traffic;

/// Values of `WindowHeader::failed` that stop a rank's kernels although they have no fault.
enum Fence {
  /// Written by a peer that has masked the rank.
  FENCED = 2,
  /// The window's memory has been given back, and only a placeholder for its header is mapped. So a
  /// kernel must touch no window's data, and no wire memory, before it has read `failed`.
  SUSPENDED = 3,
};

/// Which ranks are masked, that is, dropped from the group. Nothing goes to a masked rank, every
/// wait for it succeeds, and its mailboxes stay zeros.
///
/// Only the host writes this, while no kernel runs, and it then clears the rest of the header too.
typedef struct Membership {
  /// Overrides `Internode::sources`, since a captured CUDA graph keeps its old arguments.
  uint32_t sources;
  /// How often the membership has changed.
  uint32_t restarts;
  /// Nonzero for a masked rank: by rank in the group, and by local rank in this node.
  uint8_t masked[MAX_RANKS];
  uint8_t masked_local_ranks[MAX_NODE_RANKS];
} Membership;

/// The start of every window: the signals that peers write, then the state that the rank's kernels
/// keep from one call to the next.
typedef struct WindowHeader {
  /// By channel and sender.
  Mailbox mailboxes[MAX_CHANNELS][MAX_NODE_RANKS];
  /// By low-latency slot and sender.
  LowLatencyMailbox low_latency[MAX_LOW_LATENCY_SLOTS][MAX_NODE_RANKS];
  /// By block and peer: the last low-latency combine in which that block of the peer has finished
  /// reading this rank's lent rows.
  uint64_t low_latency_read[MAX_CHANNELS][MAX_NODE_RANKS];
  /// By local rank, this one included: how many calls it has refused. See `RefuseArgs`.
  uint32_t refusals[MAX_NODE_RANKS];
  /// The CPU executor's futex: nonzero while this rank sleeps, and says who is to wake it.
  uint32_t sleeping;
  /// Nonzero once a fault is recorded. Every later call returns at once.
  uint32_t failed;
  InternodeState internode;

  // No peer touches the rest.

  /// By block: how many normal-mode calls this rank has begun. Each block reads only its own copy,
  /// so blocks need not synchronise. A smaller grid also updates the copies of the blocks that it
  /// lacks.
  uint64_t epochs[MAX_CHANNELS];
  /// The same for the low-latency calls that it has sent.
  uint64_t low_latency_epochs[MAX_CHANNELS];
  /// By block and low-latency slot: the last call whose receive half has begun.
  uint64_t low_latency_received[MAX_CHANNELS][MAX_LOW_LATENCY_SLOTS];
  Membership membership;
  LayoutScratch layout;
  /// This must come last, since a change of membership clears the header only up to here.
  Traffic traffic;
} WindowHeader;

/// A rank's view of its node. Every kernel that talks to peers takes one.
typedef struct Peers {
  /// The address of each window of the node, by local rank.
  Address windows[MAX_NODE_RANKS];
  /// This rank's `Status`.
  Address status;
  /// How long a kernel waits for a peer before it records `FAULT_TIMEOUT`.
  uint64_t timeout_ns;
  /// The size of normal mode's staging, which is free whenever a call begins.
  uint64_t staging_bytes;
  /// On one node, where the two eager buffers lie in each window, and the size of each. A call uses
  /// the one of its epoch's parity, and may write to it before it has heard from any peer.
  /// `cuda/intranode/channel.cuh` says why that is safe.
  uint64_t eager_offset;
  uint64_t eager_bytes;
  /// Where the staging lies in each window.
  uint32_t staging_offset;
  /// Whether the group may mask ranks. If not, kernels ignore `WindowHeader::membership`.
  uint32_t is_masking;
  uint32_t rank;
  uint32_t ranks;
  /// The rank's index in its node, and that node's size. With one node they are the two above.
  uint32_t local_rank;
  uint32_t local_ranks;
} Peers;

#endif  // CUDA_COMMON_ABI_WINDOW_H_
