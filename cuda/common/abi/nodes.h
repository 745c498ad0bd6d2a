// What kernels need in a group of several nodes: the connections between ranks, the layout of the
// memory that the link moves, and the queue through which kernels post puts.
//
// A dispatch sends a token once to each node that it goes to. It goes to one rank there, the
// sender's *forwarder*, from whose window the node's other ranks read it. A rank has a forwarder on
// every other node, and the ranks whose forwarder it is are its *sources*. Each such pair has a
// `Connection`. Each rank numbers its own connections as follows, so the two ends of one usually
// know it by different numbers:
//
//   0 .. nodes - 2                     to the rank's forwarders, from the next node on
//   nodes - 1 .. nodes - 2 + sources   to its sources, in rank order
//
// *Wire memory* is what a rank's link reads and writes. Its layout is the same on every rank:
//
//   for each connection, `connection_bytes`:
//     [2] x entry_bytes                entry messages, by the parity of the normal-mode call
//     [WIRE_SLOTS] x wire_slot_bytes   normal-mode messages, by round
//     [slots] x message_bytes          low-latency messages, by low-latency slot
//   at `returns_offset`:
//     [slots] x returns_bytes          rows that a low-latency combine receives
//   at `outgoing_offset`:
//     [2] x outgoing_bytes             rows that a low-latency combine sends
//
// A put over a connection goes from the sender's part for that connection to the same offset of the
// receiver's part. Other ranks cannot read the forwarder's wire memory, so it copies each message
// into its window. There, each buffer of messages is an array of *source slots*: slot 0 has the
// message of the rank itself to its own node, and slot `1 + i` that of its source `i`.
//
// Between its `WindowHeader` and its staging, a window has:
//
//   at `entries_offset`:   [2][source_slots] x entry_bytes, the forwarded entry messages
//   at `bitmaps_offset`:   [2][WIRE_SLOTS][bitmaps][MAX_ROUND_WORDS] of `Tile`; see rounds.cuh
//   then the directory:    the five tables that `Internode` points to
//
// cuda/common/abi.h lists all kinds of slot. internode.h has the layout of the messages and of
// staging.
#ifndef CUDA_COMMON_ABI_NODES_H_
#define CUDA_COMMON_ABI_NODES_H_

#include "cuda/common/abi/signature.h"

enum InternodeGeometry {
  /// The rounds that a connection's wire memory has room for. Round `r` uses `r % WIRE_SLOTS`.
  WIRE_SLOTS = 4,
  /// The rounds that a window's staging has room for, in a dispatch and in a combine.
  INTERNODE_DISPATCH_BUFFERS = 5,
  INTERNODE_COMBINE_BUFFERS = 3,
  /// A round has one stage on the sender, one on the forwarder, and one on the receiver.
  STAGES = 3,
  /// By how many rounds a stage trails the first: the second stage of a dispatch, the second of a
  /// combine, and the third of either.
  FORWARD_LAG = 2,
  REDUCE_LAG = 1,
  LAST_LAG = 3,
  /// The most words in a bitmap of a round's tokens, at 32 tokens for each word.
  MAX_ROUND_WORDS = 32,
  /// How much of a normal-mode message one task of the forwarder copies out of wire memory.
  FORWARD_CHUNK_BYTES = 16 << 10,
  /// The room for the `CallHeader` at the start of a message.
  CALL_HEADER_BYTES = 128,
  /// The capacity of `ProxyQueue::commands`.
  RING_COMMANDS = 4096,
  /// The most warps in a block of a kernel that moves rows.
  INTERNODE_WARPS = 20,
  /// Shared memory that a warp needs for the terms of a sum.
  SUM_STATE_BYTES = (MAX_TOPK + 2) * 12,
  /// The `NodeInfo::connection` of a rank's own node.
  NO_CONNECTION = 0xffff,
};

/// Where each signal lies among the `CONNECTION_SIGNALS` of one connection. A signal counts the
/// puts that have arrived for it, so it does not matter in which order they arrive.
enum ConnectionSignal {
  /// One for each wire slot. Where a round's messages arrive, it counts those. On their sender it
  /// counts the empty puts that acknowledge them, after which the wire slot may be reused.
  SIGNAL_ROUND = 0,
  /// One for each parity of normal-mode calls: counts the entry messages.
  SIGNAL_ENTRY = SIGNAL_ROUND + WIRE_SLOTS,
  /// Counts the calls that the source has refused.
  SIGNAL_REFUSAL = SIGNAL_ENTRY + 2,
  /// One for each low-latency slot: counts its messages.
  SIGNAL_MESSAGE = 8,
  CONNECTION_SIGNALS = SIGNAL_MESSAGE + MAX_LOW_LATENCY_SLOTS,
};

/// The fields of `Command::tag`. The bits below these have the peer's rank.
enum CommandTag {
  /// The put may begin only once all earlier ones have completed.
  TAG_IN_ORDER = 1 << 15,
  TAG_LAP_SHIFT = 16,
};

/// A put: copy bytes from this rank's wire memory to a peer's, then add one to a signal there.
typedef struct Command {
  uint64_t from;
  uint64_t to;
  uint64_t bytes;
  uint32_t signal;
  /// The peer, `TAG_IN_ORDER`, and the lap of the ring, which counts from 1. The kernel writes the
  /// tag last, so the proxy knows by the lap that the command is complete.
  uint32_t tag;
} Command;

/// The ring in host memory through which a rank's kernels hand puts to its proxy thread.
typedef struct ProxyQueue {
  Command commands[RING_COMMANDS];
  /// How many commands, from the first, have completed: their entries here and the bytes that they
  /// sent may be reused. They need not have arrived yet.
  uint64_t completed;
  uint64_t reserved[7];
  /// Nonzero while the proxy of a CPU rank waits for its doorbell.
  uint64_t sleeping;
  uint64_t padding[7];
} ProxyQueue;

/// Where one rank of the group is, and where this rank finds its messages.
typedef struct RankInfo {
  uint32_t node;
  /// The rank's index in its node.
  uint32_t local_rank;
  /// The local rank, in this node, whose window has the rank's messages, and their source slot
  /// there. A rank of this node is its own forwarder, with source slot 0.
  uint32_t forwarder;
  uint32_t source_slot;
  /// The rank's index in `Internode::peer_order`.
  uint32_t order;
} RankInfo;

/// Which ranks one node has, and how this rank reaches it.
typedef struct NodeInfo {
  /// Where the node's ranks begin in `Internode::ranks_by_node`.
  uint32_t first;
  uint32_t size;
  /// The connection to this rank's forwarder there, or `NO_CONNECTION`.
  uint32_t connection;
} NodeInfo;

/// One rank's side of the pair of a source and its forwarder.
typedef struct Connection {
  uint32_t peer;
  /// The same connection's index on the peer.
  uint32_t index_on_peer;
} Connection;

/// The start of every entry message and of every low-latency message.
typedef struct CallHeader {
  CallSignature signature;
  /// How many tokens the sender has in this call.
  uint32_t tokens;
  /// In a low-latency combine that keeps to rails, the terms in each record of the message.
  uint32_t terms;
  /// The size of the whole message. In a low-latency message it is a multiple of 16.
  uint64_t bytes;
} CallHeader;

/// A rank's view of the other nodes, which every internode kernel takes. The top of this file draws
/// the sizes and offsets.
typedef struct Internode {
  /// `[ranks]` of `RankInfo`, `[node_count]` of `NodeInfo`, and the rank's `Connection`s.
  Address ranks;
  Address nodes;
  Address connections;
  /// `[ranks]` uint32: all ranks, sorted by node and then by local rank.
  Address ranks_by_node;
  /// `[ranks]` uint32: the order in which this rank serves its peers in low-latency mode. It begins
  /// with the next node and ends with its own, so that ranks do not all begin with the same peer.
  Address peer_order;
  /// The `ProxyQueue`. With NVSHMEM there is none.
  Address proxy_queue;
  /// uint64 each: `[connections][CONNECTION_SIGNALS]`, and then those of `return_signals`. They
  /// follow the `ProxyQueue`, or lie on the GPU if GDRCopy or NVSHMEM raises them.
  Address signals;
  /// `[ranks]` int32: each rank's PE number, if the link is NVSHMEM.
  Address pes;
  /// Wire memory, and the sizes and offsets of its parts.
  Address wire;
  uint64_t connection_bytes;
  uint64_t entry_bytes;
  uint64_t wire_slot_bytes;
  uint64_t message_bytes;
  uint64_t returns_offset;
  uint64_t returns_bytes;
  uint64_t outgoing_offset;
  uint64_t outgoing_bytes;
  /// Offsets in the window.
  uint64_t entries_offset;
  uint64_t bitmaps_offset;
  /// The bitmaps in one table: enough for one for each node, or for each source slot.
  uint32_t bitmaps;
  /// This rank's node.
  uint32_t node;
  uint32_t node_count;
  /// Where this node's ranks begin in `ranks_by_node`.
  uint32_t node_begin;
  /// How many sources this rank has. With masking on, kernels read `Membership::sources` instead.
  uint32_t sources;
  /// The source slots of a buffer: one more than the most sources that any rank can have.
  uint32_t source_slots;
  uint32_t max_node_size;
  /// The index of the first of `[low-latency slots][ranks]` signals, which count the puts of rows
  /// that each expert rank has returned in low-latency combines.
  uint32_t return_signals;
  /// An eventfd that wakes a CPU rank's proxy.
  int32_t doorbell;
  uint32_t reserved;
} Internode;

/// The progress of a kernel's warps through the task list of cuda/internode/rounds.cuh. The entry
/// kernel resets it.
typedef struct Schedule {
  /// The next task that a warp may claim.
  uint64_t next_task;
  /// By stage and wire slot: the work tasks that have finished, summed over the slot's rounds.
  uint64_t finished_tasks[STAGES][WIRE_SLOTS];
  /// By stage: the rounds whose opening task, and whose closing task, has finished.
  uint32_t opened[STAGES];
  uint32_t closed[STAGES];
  /// The rounds of the call, which are the same on all ranks.
  uint32_t rounds;
  /// The tokens of the rank that has the most.
  uint32_t most_tokens;
} Schedule;

/// The signals and counters of the internode kernels, in the `WindowHeader`.
typedef struct InternodeState {
  // Signals within the node. Local rank `i` writes entry `i` in every window, its own included.

  /// The last normal-mode call whose entry messages the rank has forwarded.
  uint64_t entered[MAX_NODE_RANKS];
  /// `epoch << 24 | rounds`: the rounds that the rank has staged for its node to read.
  uint64_t filled[MAX_NODE_RANKS];
  /// `epoch << 24 | rounds`: the rounds that the rank has finished reading from its node's staging.
  uint64_t freed[MAX_NODE_RANKS];
  /// The last low-latency call whose send half the rank has finished.
  uint64_t sent[MAX_NODE_RANKS];
  /// The last low-latency call whose messages the rank has forwarded.
  uint64_t forwarded[MAX_NODE_RANKS];
  /// The last low-latency combine on rails in which the rank has summed or copied all that it
  /// returns, and so no longer reads the node's rows.
  uint64_t summed[MAX_NODE_RANKS];

  // No peer touches the rest.

  /// How many commands have been posted to the proxy.
  uint64_t commands;
  /// `ProxyQueue::completed` as it was last read, which saves reads of host memory.
  uint64_t completed;
  /// By wire slot: the last value of `SIGNAL_ROUND` that was waited for, on the connections to
  /// forwarders (row 0) and on those to sources (row 1).
  uint64_t awaited[2][WIRE_SLOTS];
  Schedule schedule;

  /// By low-latency slot and expert rank: the value that its signal of `Internode::return_signals`
  /// has once all rows that this rank expects have arrived.
  uint64_t returns_due[MAX_LOW_LATENCY_SLOTS][MAX_RANKS];
  /// Only the first block polls the link's signals, which may be in host memory. Here it tells the
  /// others the last call whose messages have arrived, and by low-latency slot that whose rows
  /// have.
  uint64_t messages_arrived;
  uint64_t rows_arrived[MAX_LOW_LATENCY_SLOTS];
  /// How many low-latency combines have been sent. Its parity picks the outgoing buffer.
  uint64_t combines;
  /// By outgoing buffer: it is free once this many commands have completed. With NVSHMEM, which
  /// does not count puts, this is instead the first call in which it is known to be free.
  uint64_t outgoing_until[2];
  /// How many times all blocks have finished a batch of outgoing rows, and waited for it to leave.
  uint64_t batches;

  // Counters that a low-latency call leaves at zero.

  /// The blocks that have finished the send half, a batch, and forwarding. A combine on rails has
  /// no batches, and uses the second for writing its records, and again for making its rows.
  uint32_t blocks_sent;
  uint32_t blocks_batched;
  uint32_t blocks_forwarded[MAX_LOW_LATENCY_SLOTS];
  /// By node: the records that the send half has allocated in the message for it.
  uint32_t node_records[MAX_RANKS];
  /// By index in `peer_order` and group of experts, or on rails by source slot: the chunks of rows
  /// that a combine has stored for that put.
  uint32_t stored_chunks[MAX_EXPERTS + MAX_RANKS];
} InternodeState;

#endif  // CUDA_COMMON_ABI_NODES_H_
