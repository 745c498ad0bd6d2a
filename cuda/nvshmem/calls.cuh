// All that Ferry's kernels ask of NVSHMEM.
//
// Only `calls.cu` sees NVSHMEM's headers. So a kernel is compiled once, and linked with each
// version.
#ifndef CUDA_NVSHMEM_CALLS_CUH_
#define CUDA_NVSHMEM_CALLS_CUH_

#include <stdint.h>

namespace ferry::nvshmem {

#ifdef FERRY_NVSHMEM
constexpr bool kIsTheLink = true;
#else
constexpr bool kIsTheLink = false;
#endif

constexpr int kNoPe = -1;

/// A warp posts a put for each lane that names a PE: copy the bytes, and then add one to the
/// signal. It publishes what any of the lanes has written or acquired. All addresses are symmetric.
__device__ void put(int pe, char* to, const char* from, uint64_t bytes, uint64_t* signal);

/// Whether `signal` has reached `count`. If so, the bytes of those puts can be read.
__device__ bool has_arrived(uint64_t* signal, uint64_t count);

/// Waits until the puts that this thread knows to be posted have arrived. NVSHMEM gives this wait
/// no deadline, nor that of `put` for room in a queue.
__device__ void flush();

}  // namespace ferry::nvshmem

#endif  // CUDA_NVSHMEM_CALLS_CUH_
