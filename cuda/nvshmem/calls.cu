// Implements calls.cuh. It is compiled for each version of NVSHMEM, and uses only the public API.
#include <nvshmem.h>

#include "cuda/common/warp.cuh"
#include "cuda/nvshmem/calls.cuh"

namespace ferry::nvshmem {

__device__ void put(int pe, char* to, const char* from, uint64_t bytes, uint64_t* signal) {
  // The data is read by a NIC or by another GPU, but NVSHMEM fences only within this GPU, if at
  // all.
  __syncwarp();
  ptx::fence_system();
  if (pe != kNoPe && bytes == 0) nvshmemx_signal_op(signal, 1, NVSHMEM_SIGNAL_ADD, pe);

  // A put with data uses NVSHMEM's call for a warp, not that for a thread, for two reasons. To a
  // peer whose memory it maps, NVSHMEM copies with the calling threads. And with IBGDA, a thread's
  // put that spans two memory registrations may take another queue pair than its signal.
  for (uint32_t lanes = __ballot_sync(kAllLanes, pe != kNoPe && bytes > 0); lanes;
       lanes &= lanes - 1) {
    const uint32_t lane = lowest_bit(lanes);
    nvshmemx_putmem_signal_nbi_warp(from_lane(to, lane), from_lane(from, lane),
                                    __shfl_sync(kAllLanes, bytes, lane), from_lane(signal, lane), 1,
                                    NVSHMEM_SIGNAL_ADD, __shfl_sync(kAllLanes, pe, lane));
  }
}

// Unlike a plain load, NVSHMEM's test also flushes the NIC's writes on a GPU that does not order
// them.
__device__ bool has_arrived(uint64_t* signal, uint64_t count) {
  return nvshmem_uint64_test(signal, NVSHMEM_CMP_GE, count);
}

__device__ void flush() { nvshmem_quiet(); }

}  // namespace ferry::nvshmem
