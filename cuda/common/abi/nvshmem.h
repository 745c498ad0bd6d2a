// The arguments of the trial that ends the set-up of the NVSHMEM link. In it, each rank sends a
// known pattern to each of its peers. The kernel is in cuda/nvshmem/upkeep.cu.
#ifndef CUDA_COMMON_ABI_NVSHMEM_H_
#define CUDA_COMMON_ABI_NVSHMEM_H_

#include "cuda/common/abi/signature.h"

enum TrialGeometry {
  /// Enough for a thread for each rank.
  TRIAL_WARPS = 32,
  /// The length of the pattern.
  TRIAL_WORDS = 30,
};

/// What a rank found out about the puts from one peer.
enum TrialResult {
  /// The two ranks have no connection, so nothing is tried.
  TRIAL_LEFT_OUT,
  /// The signal did not reach 2 in time: one for a put with bytes, and one for a put without.
  TRIAL_SILENT,
  /// The pattern arrived wrong, or the signal went past 2.
  TRIAL_GARBLED,
  TRIAL_PASSED,
};

/// Where the pattern of one rank arrives. A rank's own box has the pattern that it sends.
typedef struct TrialBox {
  uint64_t words[TRIAL_WORDS];
  uint64_t signal;
  uint64_t reserved;
} TrialBox;

typedef struct TrialArgs {
  /// `[ranks]` of `TrialBox` in symmetric memory, which start as zeros.
  Address boxes;
  /// `[ranks]` int32: each rank's PE number.
  Address pes;
  /// `[ranks]` uint32 in host memory: a `TrialResult` for each rank. The host sets each to
  /// `TRIAL_LEFT_OUT` or `TRIAL_SILENT` before the launch.
  Address results;
  /// Seeds the pattern. It is the same on all ranks, and new in each trial.
  uint64_t nonce;
  uint64_t timeout_ns;
  uint32_t rank;
  uint32_t ranks;
} TrialArgs;

#endif  // CUDA_COMMON_ABI_NVSHMEM_H_
