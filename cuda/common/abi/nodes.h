// A group of several nodes: who forwards for whom, the wire memory, and the proxy's port.
//
// A rank has a *forwarder* on every other node, and is the forwarder of some *sources*. Each such
// connection has an `End` on both ranks: first come those towards forwarders, then those towards
// sources. In its window a rank keeps a *lane* for its own tokens and one for each source.
#ifndef CUDA_COMMON_ABI_NODES_H_
#define CUDA_COMMON_ABI_NODES_H_

#include "cuda/common/abi/signature.h"

enum InternodeGeometry {
  /// Rounds that an end has room for, and that a window has for each direction.
  WIRE_SLOTS = 4,
  INTERNODE_DISPATCH_BUFFERS = 5,
  INTERNODE_COMBINE_BUFFERS = 3,
  /// A round is packed, passed on by the forwarder, and taken.
  STAGES = 3,
  /// By how many rounds the later stages follow the first.
  FORWARD_LAG = 2,
  REDUCE_LAG = 1,
  LAST_LAG = 3,
  /// A round's tokens are described in up to this many words of 32.
  MAX_ROUND_WORDS = 32,
  /// What one warp copies from the wire at a time.
  FORWARD_CHUNK_BYTES = 16 << 10,
  CALL_HEADER_BYTES = 128,
  RING_COMMANDS = 4096,
  /// The most warps in a block of a kernel that moves rows.
  INTERNODE_WARPS = 20,
  /// Shared memory that a warp needs for the terms of a sum.
  SUM_STATE_BYTES = (MAX_TOPK + 2) * 12,
  /// In a `NodeEntry`, this rank's own node.
  NO_CONNECTION = 0xffff,
};

/// The signals of an end. Each counts the puts that have arrived for it.
enum ConnectionSignal {
  /// By slot: rounds, or word that the other end has taken one.
  SIGNAL_ROUND = 0,
  /// By the parity of a normal-mode call: its introduction.
  SIGNAL_ENTRY = SIGNAL_ROUND + WIRE_SLOTS,
  SIGNAL_REFUSAL = SIGNAL_ENTRY + 2,
  /// By low-latency slot.
  SIGNAL_MESSAGE = 8,
  CONNECTION_SIGNALS = SIGNAL_MESSAGE + MAX_LOW_LATENCY_SLOTS,
};

enum CommandTag {
  /// The put may begin only once all earlier ones have left.
  TAG_IN_ORDER = 1 << 15,
  TAG_LAP_SHIFT = 16,
};

/// A put: copy bytes from this rank's wire memory to a peer's, then add one to a signal there.
typedef struct Command {
  uint64_t from;
  uint64_t to;
  uint64_t bytes;
  uint32_t signal;
  /// Written last: the peer, `TAG_IN_ORDER`, and the lap of the ring, which counts from 1.
  uint32_t tag;
} Command;

/// Host memory between a rank's kernels and its proxy.
typedef struct ProxyQueue {
  Command commands[RING_COMMANDS];
  /// How many commands, from the first, have left. Their bytes and entries may be reused.
  uint64_t completed;
  uint64_t reserved[7];
  /// Nonzero while the proxy of a CPU rank waits for its doorbell.
  uint64_t sleeping;
  uint64_t padding[7];
} ProxyQueue;

/// A rank, as this rank sees it.
typedef struct RankInfo {
  uint32_t node;
  /// Its index in that node.
  uint32_t local_rank;
  /// The member of this node in whose window its messages are, and their lane there.
  uint32_t forwarder;
  uint32_t source_slot;
  /// Its place in `Internode::turns`.
  uint32_t order;
} RankInfo;

typedef struct NodeInfo {
  /// Where its ranks begin in `Internode::local_ranks`.
  uint32_t first;
  uint32_t size;
  /// The end towards this rank's forwarder there.
  uint32_t connection;
} NodeInfo;

typedef struct Connection {
  uint32_t peer;
  /// The same connection's index on the peer.
  uint32_t index_on_peer;
} Connection;

/// How every message of a low-latency call begins, and every normal-mode call.
typedef struct CallHeader {
  CallSignature signature;
  uint32_t tokens;
  uint32_t reserved;
  /// Of the whole message, a multiple of 16.
  uint64_t bytes;
} CallHeader;

/// Wire memory has `end_bytes` for each end: two introductions of normal-mode calls with their
/// counts, `WIRE_SLOTS` rounds, and a message for each low-latency slot.
typedef struct Internode {
  /// Tables of `RankEntry`, `NodeEntry` and `End`.
  Address ranks;
  Address nodes;
  Address connections;
  /// `[ranks]` uint32: by node, and in the order in which this rank serves them, its own node last.
  Address ranks_by_node;
  Address peer_order;
  Address proxy_queue;
  /// uint64 each: after the port, or on the GPU if GDRCopy or NVSHMEM raises them.
  Address signals;
  /// `[ranks]` int32: each rank's number in NVSHMEM, if that is the link. There is then no port.
  Address pes;
  Address wire;
  uint64_t connection_bytes;
  uint64_t entry_bytes;
  uint64_t wire_slot_bytes;
  uint64_t message_bytes;
  /// The rows that a low-latency combine brings back: by slot, in wire memory at this offset.
  uint64_t returns_offset;
  uint64_t returns_bytes;
  /// Two buffers for the rows that it sends.
  uint64_t outgoing_offset;
  uint64_t outgoing_bytes;
  /// In the window: `[2][lanes]` introductions, and `[2][WIRE_SLOTS][masks][MAX_ROUND_WORDS]`
  /// tiles.
  uint64_t entries_offset;
  uint64_t bitmaps_offset;
  uint32_t bitmaps;
  uint32_t node;
  uint32_t node_count;
  /// Where this node's ranks begin in `local_ranks`.
  uint32_t node_begin;
  /// This rank's sources, and the most lanes and members that any rank and node have.
  uint32_t sources;
  uint32_t source_slots;
  uint32_t max_node_size;
  /// The first of the `[slots][ranks]` signals that count returned rows' puts.
  uint32_t return_signals;
  /// An eventfd that wakes a CPU rank's proxy.
  int32_t doorbell;
  uint32_t reserved;
} Internode;

/// How far the warps of a kernel have come with a call's rounds. The entry kernel resets it.
typedef struct Schedule {
  uint64_t next_task;
  uint64_t finished_tasks[STAGES][WIRE_SLOTS];
  uint32_t opened[STAGES];
  uint32_t closed[STAGES];
  uint32_t rounds;
  uint32_t reserved;
} Schedule;

/// The part of a window's header for a group of several nodes.
typedef struct InternodeState {
  // By member, this one included, and written by it.

  /// The normal-mode calls whose introductions it has laid out.
  uint64_t entered[MAX_NODE_RANKS];
  /// `epoch << 24 | rounds` that it has laid out for its node, and that it has taken from it.
  uint64_t filled[MAX_NODE_RANKS];
  uint64_t freed[MAX_NODE_RANKS];
  /// The low-latency calls that it has sent, and whose messages it has laid out.
  uint64_t sent[MAX_NODE_RANKS];
  uint64_t forwarded[MAX_NODE_RANKS];

  // No peer touches the rest.

  /// Commands posted, and `ProxyQueue::completed` when it was last read.
  uint64_t commands;
  uint64_t completed;
  /// What `SIGNAL_ROUND` has been waited for, on the ends towards forwarders and towards sources.
  uint64_t awaited[2][WIRE_SLOTS];
  Schedule schedule;

  /// The last low-latency call received in each slot, and the puts of rows that it has been due.
  uint64_t received[MAX_LOW_LATENCY_SLOTS];
  uint64_t returns_due[MAX_LOW_LATENCY_SLOTS][MAX_RANKS];
  /// Low-latency combines sent, and `commands` after the last one from each outgoing buffer. With
  /// NVSHMEM it is instead the first call by which that one is known to have arrived.
  uint64_t combines;
  uint64_t outgoing_until[2];
  /// Batches of outgoing rows that all blocks have finished.
  uint64_t batches;
  // Counters that a call leaves at zero.
  uint32_t blocks_sent;
  uint32_t blocks_batched;
  uint32_t blocks_forwarded[MAX_LOW_LATENCY_SLOTS];
  uint32_t node_records[MAX_RANKS];
  uint32_t stored_chunks[MAX_RANKS];
} InternodeState;

#endif  // CUDA_COMMON_ABI_NODES_H_
