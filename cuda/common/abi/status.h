// The status block: host memory through which a rank's kernels and its host talk while the kernels
// run.
#ifndef CUDA_COMMON_ABI_STATUS_H_
#define CUDA_COMMON_ABI_STATUS_H_

#include "cuda/common/abi/signature.h"

/// Why a kernel gave up. The comments refer to the fields of `Fault`.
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
  /// The signature's `field` is `ours` here and `theirs` on `peer`.
  FAULT_MISMATCH,
  /// `theirs` rows arrive, and there is room for `ours`.
  FAULT_OVERFLOW,
  /// A low-latency call was sent while the limit of `ours` calls were in flight, or received twice.
  FAULT_OUT_OF_TURN,
  /// The call's tables were made for an earlier membership.
  FAULT_STALE,
  /// The other ranks have masked this one. No other field of the fault counts.
  FAULT_MASKED,
  /// A wait for another warp of the same block, or for a copy, timed out.
  FAULT_STALLED,
  /// Top-k slot `field` of token `ours` names expert `theirs` in a low-latency combine, but the
  /// dispatch did not send that token there.
  FAULT_NOT_DISPATCHED,
  /// A dense routing map gives token `ours` `theirs` experts, but a token has `field` top-k slots.
  FAULT_TOO_MANY_EXPERTS,
  /// Entry `field` of a combine's `ReadyCounters` stayed at `theirs`, and should reach `ours`.
  FAULT_NOT_READY,
  /// Spare slot `ours` of `peer` is to hold expert `theirs`, which is not in its node.
  FAULT_FOREIGN_EXPERT,
};

/// Why a rank stopped. A kernel writes it once, and `kind` last, since the host polls that.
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

/// A report of an expert id that is neither -1 nor in range: top-k slot `slot` of `token` has
/// `value`. A kernel fills this in only while `pending` is 0, and sets `pending` last. The host
/// clears it.
typedef struct Unrouted {
  uint32_t pending;
  uint32_t token;
  uint32_t slot;
  uint32_t experts;
  int64_t value;
} Unrouted;

/// The fields of `Status::waiting`. From the top it has 32 bits of the call's epoch, 16 bits of
/// the number of calls that the rank has begun in the other mode, 4 bits of `Operation`, and 12
/// bits of the rank that it waits for.
enum WaitReport {
  WAIT_CALL_SHIFT = 32,
  WAIT_OTHER_CALLS_SHIFT = 16,
  WAIT_OPERATION_SHIFT = 12,
  /// A shorter wait is not reported.
  WAIT_REPORT_NS = 50000000,
};

/// A rank's status block. The host uses it to end waits, and kernels use it to report faults and
/// counts.
typedef struct Status {
  /// Set by the host: give up every wait.
  uint32_t abort;
  /// Set by a kernel that has found its window `SUSPENDED`. The host clears it.
  uint32_t ran_suspended;
  /// Set by the host once it knows the root cause of a fault: the rank at fault, plus 1.
  uint32_t blamed;
  uint32_t reserved;
  /// A kernel that has long waited for a peer keeps writing a `WaitReport` here, from which the
  /// host finds the cause of a stall. The host clears it.
  uint64_t waiting;
  /// By rank, set by the host: that peer has left, and will write no more signals.
  uint32_t gone[MAX_RANKS];
  Fault fault;
  Unrouted unrouted;
  /// What the last `OP_COUNT` found: the rows that this rank would receive with one row per token,
  /// and with one row per token and expert, padding included.
  uint64_t rank_rows;
  uint64_t expert_rows;
  /// From the same call: the rows of each local expert, without padding.
  uint32_t rows_per_expert[MAX_EXPERTS];
} Status;

/// The arguments of `cuda/layout/query_mask.cu`, which tells a caller in stream order which ranks
/// are masked or at fault.
typedef struct QueryMaskArgs {
  /// The rank's `WindowHeader` and its `Status`.
  Address window;
  Address status;
  /// Out, by rank, of `int32_t`.
  Address mask;
  uint32_t rank;
  uint32_t ranks;
} QueryMaskArgs;

#endif  // CUDA_COMMON_ABI_STATUS_H_
