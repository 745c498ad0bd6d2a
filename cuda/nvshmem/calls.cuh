// The three calls that Ferry's kernels make into NVSHMEM.
//
// Only calls.cu includes NVSHMEM's headers. So each kernel is compiled for NVSHMEM once, and then
// linked with a build of calls.cu for each supported version.
#ifndef CUDA_NVSHMEM_CALLS_CUH_
#define CUDA_NVSHMEM_CALLS_CUH_

#include <stdint.h>

namespace ferry::nvshmem {

/// Whether this is the build of a kernel that posts its puts through NVSHMEM, and not the proxy.
#ifdef FERRY_NVSHMEM
constexpr bool kIsTheLink = true;
#else
constexpr bool kIsTheLink = false;
#endif

/// Passed to `put` by a lane that has nothing to send.
constexpr int kNoPe = -1;

/// A whole warp calls this, and posts a put for each lane that names a PE: copy the bytes, and then
/// add one to the signal. A put publishes what any of the lanes has written or acquired. All
/// addresses are in symmetric memory.
__device__ void put(int pe, char* to, const char* from, uint64_t bytes, uint64_t* signal);

/// Whether `signal` has reached `count`. If so, the bytes of those puts can be read.
__device__ bool has_arrived(uint64_t* signal, uint64_t count);

/// Waits until the puts that this thread knows to be posted have arrived. NVSHMEM has no deadline
/// for this wait, nor for the wait of `put` for room in a queue.
__device__ void flush();

}  // namespace ferry::nvshmem

#endif  // CUDA_NVSHMEM_CALLS_CUH_
