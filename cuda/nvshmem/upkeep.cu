// The NVSHMEM link's own two kernels: a trial of every connection, which ends the set-up, and a
// flush. NVSHMEM's waits have no deadline, so the host runs these on a separate stream, and waits
// for them under a deadline of its own.
//
// In the trial, each rank fills its own `TrialBox` with a pattern, and puts it to the box with the
// same index on each peer. A second, empty put tests a signal alone. The rank then waits for both
// signals from each peer, checks the pattern, and writes a `TrialResult` to host memory.
#include "cuda/common/warp.cuh"
#include "cuda/nvshmem/calls.cuh"

namespace ferry {
namespace {

/// One word of the pattern that `rank` sends.
FERRY_DEVICE uint64_t word_of(const TrialArgs& args, uint32_t rank, uint32_t index) {
  return args.nonce + rank * TRIAL_WORDS + index;
}

/// Waits for the two puts of `peer`, and checks what they brought.
FERRY_DEVICE TrialResult check_peer(const TrialArgs& args, uint32_t peer) {
  TrialBox& box = at<TrialBox>(args.boxes)[peer];
  // If the timer is set back, the difference is huge, so the wait still ends.
  for (const uint64_t start = ptx::nanoseconds(); !nvshmem::has_arrived(&box.signal, 2);) {
    if (ptx::nanoseconds() - start > args.timeout_ns) return TRIAL_SILENT;
  }
  bool is_right = ptx::load_acquire(&box.signal) == 2;
#pragma unroll 1
  for (uint32_t index = 0; index < TRIAL_WORDS; ++index) {
    is_right &= __ldcg(&box.words[index]) == word_of(args, peer, index);
  }
  return is_right ? TRIAL_PASSED : TRIAL_GARBLED;
}

}  // namespace

/// One block, with a thread for each peer.
extern "C" __global__ void __launch_bounds__(TRIAL_WARPS* kWarpSize, 1)
    ferry_nvshmem_trial(const __grid_constant__ TrialArgs args) {
  static_assert(TRIAL_WARPS * kWarpSize >= MAX_RANKS);
  const uint32_t peer = threadIdx.x;

  // Write the pattern.
  TrialBox& own = at<TrialBox>(args.boxes)[args.rank];
  if (threadIdx.x < TRIAL_WORDS) own.words[threadIdx.x] = word_of(args, args.rank, threadIdx.x);
  __syncthreads();

  // Send it to each peer, and check each peer's.
  uint32_t* result = at<uint32_t>(args.results) + peer;
  const bool takes_part = peer < args.ranks && ptx::load_relaxed(result) != TRIAL_LEFT_OUT;
  const int pe = takes_part ? at<int>(args.pes)[peer] : nvshmem::kNoPe;
  char* words = reinterpret_cast<char*>(own.words);
  nvshmem::put(pe, words, words, sizeof(own.words), &own.signal);
  nvshmem::put(pe, words, words, 0, &own.signal);
  if (takes_part) ptx::store_release(result, check_peer(args, peer));

  // Wait until this rank's puts have arrived.
  __syncthreads();
  if (threadIdx.x == 0) nvshmem::flush();
}

/// Ends once the puts of all kernels that ended before it have arrived.
extern "C" __global__ void __launch_bounds__(kWarpSize) ferry_nvshmem_flush() {
  if (threadIdx.x == 0) nvshmem::flush();
}

}  // namespace ferry
