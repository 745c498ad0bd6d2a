// The trial with which the set-up of the NVSHMEM link ends.
#ifndef CUDA_COMMON_ABI_NVSHMEM_H_
#define CUDA_COMMON_ABI_NVSHMEM_H_

#include "cuda/common/abi/signature.h"

enum TrialGeometry {
  TRIAL_WARPS = 32,
  TRIAL_WORDS = 30,
};

/// What a rank makes of one peer's part in the trial.
enum TrialResult {
  /// The two have no connection.
  TRIAL_LEFT_OUT,
  /// Its signal has not reached 2: one for a put with bytes, and one for a put without.
  TRIAL_SILENT,
  TRIAL_GARBLED,
  TRIAL_PASSED,
};

/// Where one rank's put arrives. Its own box is what it sends.
typedef struct TrialBox {
  uint64_t words[TRIAL_WORDS];
  uint64_t signal;
  uint64_t reserved;
} TrialBox;

typedef struct TrialArgs {
  /// `[ranks]` of `TrialBox` in symmetric memory, which start as zeros.
  Address boxes;
  /// As in `Internode`.
  Address pes;
  /// `[ranks]` uint32 in host memory, which start as `TRIAL_LEFT_OUT` or `TRIAL_SILENT`.
  Address results;
  /// The same on all ranks, and new in each trial.
  uint64_t nonce;
  uint64_t timeout_ns;
  uint32_t rank;
  uint32_t ranks;
} TrialArgs;

#endif  // CUDA_COMMON_ABI_NVSHMEM_H_
