// Compiled for each version of NVSHMEM, against its public API alone.
#include <nvshmem.h>

#include "cuda/common/warp.cuh"
#include "cuda/nvshmem/calls.cuh"

namespace ferry::nvshmem {

__device__ void put(int pe, char* to, const char* from, uint64_t bytes, uint64_t* signal) {
  // NVSHMEM fences only within the GPU, if at all, and the reader is an adapter or another GPU.
  __syncwarp();
  ptx::fence_system();
  if (pe != kNoPe && bytes == 0) nvshmemx_signal_op(signal, 1, NVSHMEM_SIGNAL_ADD, pe);

  // Bytes take the warp's call and not the thread's, for two reasons. To a peer that it maps,
  // NVSHMEM copies with the calling threads. And with IBGDA, a thread's put that spans two
  // registrations may take another queue pair than its signal.
  for (uint32_t lanes = __ballot_sync(kAllLanes, pe != kNoPe && bytes > 0); lanes;
       lanes &= lanes - 1) {
    const uint32_t lane = lowest_bit(lanes);
    nvshmemx_putmem_signal_nbi_warp(from_lane(to, lane), from_lane(from, lane),
                                    __shfl_sync(kAllLanes, bytes, lane), from_lane(signal, lane), 1,
                                    NVSHMEM_SIGNAL_ADD, __shfl_sync(kAllLanes, pe, lane));
  }
}

// Unlike a plain load, it flushes an adapter's writes on a GPU that does not order them.
__device__ bool has_arrived(uint64_t* signal, uint64_t count) {
  return nvshmem_uint64_test(signal, NVSHMEM_CMP_GE, count);
}

__device__ void flush() { nvshmem_quiet(); }

}  // namespace ferry::nvshmem
