// Status: host memory that a rank's kernels and its host both see.
#ifndef CUDA_COMMON_ABI_STATUS_H_
#define CUDA_COMMON_ABI_STATUS_H_

#include "cuda/common/abi/signature.h"

enum FaultKind {
  FAULT_NONE,
  /// `peer` did not answer in time.
  FAULT_TIMEOUT,
  /// The host set `Status::abort`.
  FAULT_ABORTED,
  /// The call needs `peer`, which has left the group.
  FAULT_PEER_GONE,
  /// `peer`, which may be this rank, refused its arguments to a call that another rank made.
  FAULT_PEER_REFUSED,
  /// `term` is `ours` here and `theirs` on `peer`.
  FAULT_MISMATCH,
  /// `theirs` rows arrive, and there is room for `ours`.
  FAULT_OVERFLOW,
  /// A low-latency half ran out of turn, with `ours` calls allowed in flight.
  FAULT_OUT_OF_TURN,
  /// The call's tables were made for an earlier membership.
  FAULT_STALE,
  /// The other ranks have masked this one. No other field of the fault counts.
  FAULT_MASKED,
  /// A wait inside a block ran out.
  FAULT_STALLED,
};

/// Why a rank stopped. Written once, `kind` last.
typedef struct Fault {
  uint32_t kind;
  uint32_t peer;
  uint32_t operation;
  uint32_t field;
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

/// `Status::waiting` has, from the top: 32 bits of the call's epoch, 16 bits of the calls that the
/// rank has begun in the other mode, the operation in 4, and the peer in 12.
enum WaitReport {
  WAIT_CALL_SHIFT = 32,
  WAIT_OTHER_CALLS_SHIFT = 16,
  WAIT_OPERATION_SHIFT = 12,
  /// A shorter wait is not reported.
  WAIT_REPORT_NS = 50000000,
};

typedef struct Status {
  /// Set by the host: give up every wait.
  uint32_t abort;
  uint32_t reserved;
  /// Written again and again by a long wait for a peer. The host clears it.
  uint64_t waiting;
  /// Set by the host: this peer will write no more signals.
  uint32_t gone[MAX_RANKS];
  Fault fault;
  Unrouted unrouted;
  /// What the last `OP_COUNT` found: rows at one per token, and rows at one per expert, padded.
  uint64_t rank_rows;
  uint64_t expert_rows;
  /// And the rows of each local expert, without padding.
  uint32_t rows_per_expert[MAX_EXPERTS];
} Status;

#endif  // CUDA_COMMON_ABI_STATUS_H_
