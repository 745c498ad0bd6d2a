// Takes the place of cuda/common/ptx.cuh, which says what each function means. It simulates a GPU
// that has TMA.
//
// Ordinary memory is sequentially consistent in the simulator. So the relaxed, acquiring and
// releasing forms of an access are the same here, and the fences for ordinary accesses do nothing.
#ifndef CUDA_SIMULATOR_REPLACEMENTS_CUDA_COMMON_PTX_CUH_
#define CUDA_SIMULATOR_REPLACEMENTS_CUDA_COMMON_PTX_CUH_

#include <cuda_runtime.h>

#define FERRY_DEVICE __forceinline__
#define FERRY_HAS_TMA 1

namespace ferry::ptx {

using simulator::nanoseconds;

// The scheduler must not take a change of a statistic for progress.

FERRY_DEVICE uint64_t swap_statistic(uint64_t* word, uint64_t value) {
  const uint64_t last = *word;
  *word = value;
  return last;
}

FERRY_DEVICE void add_statistic(uint64_t* word, uint64_t value) { *word += value; }

FERRY_DEVICE uint32_t shared_address(const void* pointer) {
  return simulator::shared_offset(pointer);
}

// Signals.

#define FERRY_LOAD(name, Word) \
  FERRY_DEVICE Word name(const Word* word) { return simulator::load_signal(word, sizeof(Word)); }
#define FERRY_STORE(name, Word)                         \
  FERRY_DEVICE void name(Word* word, Word value) {      \
    simulator::store_signal(word, sizeof(Word), value); \
  }

FERRY_LOAD(load_relaxed, uint32_t)
FERRY_LOAD(load_relaxed, uint64_t)
FERRY_LOAD(load_acquire, uint32_t)
FERRY_LOAD(load_acquire, uint64_t)
FERRY_LOAD(load_acquire_device, uint32_t)
FERRY_LOAD(load_acquire_device, uint64_t)
FERRY_LOAD(load_acquire_shared, uint32_t)
FERRY_STORE(store_relaxed, uint32_t)
FERRY_STORE(store_relaxed, uint64_t)
FERRY_STORE(store_release, uint32_t)
FERRY_STORE(store_release, uint64_t)
FERRY_STORE(store_release_device, uint32_t)
FERRY_STORE(store_release_device, uint64_t)
FERRY_STORE(store_release_shared, uint32_t)

#undef FERRY_LOAD
#undef FERRY_STORE

FERRY_DEVICE uint2 load_acquire_pair(const uint32_t* words) {
  return __builtin_bit_cast(uint2, simulator::load_signal(words, sizeof(uint2)));
}

FERRY_DEVICE void add_release_device(uint64_t* word, uint64_t value) { atomicAdd(word, value); }
FERRY_DEVICE void or_release_shared(uint32_t* word, uint32_t bits) { atomicOr(word, bits); }

FERRY_DEVICE void fence_system() {}
FERRY_DEVICE void fence_device() {}

FERRY_DEVICE uint4 load_shared(const void* pointer) { return *static_cast<const uint4*>(pointer); }

// Kernels that overlap, and barriers.

using simulator::admit_next_kernel;
using simulator::await_previous_kernel;

FERRY_DEVICE void sync_first_warps(uint32_t warps) {
  simulator::meet_threads(warps * simulator::kLanes);
}

FERRY_DEVICE bool block_all(bool holds) { return __syncthreads_and(holds); }

using simulator::barrier_arrive;
using simulator::barrier_init;
using simulator::barrier_passed;

FERRY_DEVICE bool barrier_passes(uint64_t* barrier, uint32_t parity) {
  return barrier_passed(barrier, parity);
}

// The L2 cache.

enum class Policy : uint64_t {};

FERRY_DEVICE Policy evict_first() { return {}; }
FERRY_DEVICE Policy evict_last() { return {}; }
FERRY_DEVICE Policy evict_normal() { return {}; }

constexpr uint32_t kLineBytes = 128;

FERRY_DEVICE void discard_line(const void* line) {
  if (reinterpret_cast<uint64_t>(line) % kLineBytes != 0) {
    simulator::fail("a discarded line is misaligned");
  }
  memset(const_cast<void*>(line), simulator::kPoison, kLineBytes);
}

// Bulk copies.

FERRY_DEVICE void bulk_load(void* shared, const void* global, uint32_t bytes, uint64_t* barrier,
                            Policy) {
  simulator::bulk_load(shared, global, bytes, barrier, /*arrives=*/true);
}

FERRY_DEVICE void bulk_load_held(void* shared, const void* global, uint32_t bytes,
                                 uint64_t* barrier, Policy) {
  simulator::bulk_load(shared, global, bytes, barrier, /*arrives=*/false);
}

FERRY_DEVICE void bulk_store(void* global, const void* shared, uint32_t bytes, Policy) {
  simulator::bulk_store(global, shared, bytes);
}

using simulator::bulk_commit;
using simulator::bulk_wait;
using simulator::bulk_wait_read;
using simulator::fence_bulk_global;

FERRY_DEVICE void fence_bulk_shared() {}

}  // namespace ferry::ptx

#endif  // CUDA_SIMULATOR_REPLACEMENTS_CUDA_COMMON_PTX_CUH_
