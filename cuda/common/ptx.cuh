// All inline PTX, behind named functions.
#ifndef CUDA_COMMON_PTX_CUH_
#define CUDA_COMMON_PTX_CUH_

#include <stdint.h>

#define FERRY_DEVICE __device__ __forceinline__
#define FERRY_HAS_TMA (__CUDA_ARCH__ >= 900)

namespace ferry::ptx {

FERRY_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

FERRY_DEVICE uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

/// A volatile load, so that the compiler issues several back to back instead of moving each down to
/// its use.
FERRY_DEVICE uint4 load_shared(const void* pointer) {
  uint4 vector;
  asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "r"(shared_address(pointer))
               : "memory");
  return vector;
}

/// Atomics on a statistic, which no thread waits for.
FERRY_DEVICE uint64_t swap_statistic(uint64_t* word, uint64_t value) {
  return atomicExch(reinterpret_cast<unsigned long long*>(word), value);
}

FERRY_DEVICE void add_statistic(uint64_t* word, uint64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(word), value);
}

// Signals in global memory have system scope, since a peer is another GPU or the host.

FERRY_DEVICE uint32_t load_relaxed(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

FERRY_DEVICE uint64_t load_relaxed(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

FERRY_DEVICE uint32_t load_acquire(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

FERRY_DEVICE uint64_t load_acquire(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

/// Loads two neighbouring signals, aligned to 8 bytes, with one access.
FERRY_DEVICE uint2 load_acquire_pair(const uint32_t* words) {
  uint2 pair;
  asm volatile("ld.acquire.sys.global.v2.u32 {%0, %1}, [%2];"
               : "=r"(pair.x), "=r"(pair.y)
               : "l"(words)
               : "memory");
  return pair;
}

FERRY_DEVICE void store_relaxed(uint32_t* word, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

FERRY_DEVICE void store_relaxed(uint64_t* word, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

FERRY_DEVICE void store_release(uint32_t* word, uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

FERRY_DEVICE void store_release(uint64_t* word, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

FERRY_DEVICE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

FERRY_DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Signals between the blocks of a kernel.

FERRY_DEVICE uint32_t load_acquire_device(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

FERRY_DEVICE uint64_t load_acquire_device(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

FERRY_DEVICE void store_release_device(uint32_t* word, uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

FERRY_DEVICE void store_release_device(uint64_t* word, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

FERRY_DEVICE void add_release_device(uint64_t* word, uint64_t value) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// Signals between the warps of a block.

FERRY_DEVICE uint32_t load_acquire_shared(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];"
               : "=r"(value)
               : "r"(shared_address(word))
               : "memory");
  return value;
}

FERRY_DEVICE void store_release_shared(uint32_t* word, uint32_t value) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(word)), "r"(value)
               : "memory");
}

FERRY_DEVICE void or_release_shared(uint32_t* word, uint32_t bits) {
  asm volatile("red.release.cta.shared.or.b32 [%0], %1;" ::"r"(shared_address(word)), "r"(bits)
               : "memory");
}

/// With programmatic dependent launch, a kernel may start before the one before it has ended. It
/// must call this before it touches global memory. It must not use `__ldg` on anything that kernels
/// write, since the compiler may move such a load above this call.
FERRY_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel start, and take SMs, once every block of this one has called this or ended.
/// A peer on the same GPU may need those SMs, so the caller must not wait afterwards for a peer's
/// kernel that may not have started.
FERRY_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// A barrier of the block's first `warps` warps.
FERRY_DEVICE void sync_first_warps(uint32_t warps) {
  asm volatile("barrier.sync 1, %0;" ::"r"(warps * 32) : "memory");
}

/// Like `__syncthreads_and`, but the warps may come to it from different places in the code.
FERRY_DEVICE bool block_all(bool holds) {
  uint32_t all;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.and.pred p, 0, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(all)
      : "r"(uint32_t{holds})
      : "memory");
  return all;
}

FERRY_DEVICE void barrier_init(uint64_t* barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
#if FERRY_HAS_TMA
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

FERRY_DEVICE void barrier_arrive(uint64_t* barrier) {
  asm volatile(
      "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(barrier))
      : "memory");
}

#define FERRY_TEST_BARRIER(instruction)                                  \
  asm volatile("{ .reg .pred p; " instruction                            \
               ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }" \
               : "=r"(passed)                                            \
               : "r"(shared_address(barrier)), "r"(parity)               \
               : "memory")

/// Whether the last phase of this parity has completed. A new barrier has passed phase 1.
FERRY_DEVICE bool barrier_passed(uint64_t* barrier, uint32_t parity) {
  uint32_t passed;
  FERRY_TEST_BARRIER("mbarrier.test_wait");
  return passed;
}

/// Like `barrier_passed`, but the hardware may suspend the warp for a moment to wait for the phase.
FERRY_DEVICE bool barrier_passes(uint64_t* barrier, uint32_t parity) {
#if FERRY_HAS_TMA
  uint32_t passed;
  FERRY_TEST_BARRIER("mbarrier.try_wait");
  return passed;
#else
  return barrier_passed(barrier, parity);
#endif
}

#undef FERRY_TEST_BARRIER

/// An L2 eviction policy.
enum class Policy : uint64_t {};

/// For data that is not read again soon.
FERRY_DEVICE Policy evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return Policy{policy};
}

/// For data that is read once, and soon. That read must be `evict_first`, or the data lingers.
FERRY_DEVICE Policy evict_last() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  return Policy{policy};
}

FERRY_DEVICE Policy evict_normal() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return Policy{policy};
}

constexpr uint32_t kLineBytes = 128;

/// Drops a whole line from L2 without writing it back, which leaves its bytes undefined.
FERRY_DEVICE void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

#if FERRY_HAS_TMA

#define FERRY_BULK_LOAD(expect)                                                                   \
  asm volatile(expect                                                                             \
               "[%3], %2;\n"                                                                      \
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint" \
               " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),                        \
               "l"(global), "r"(bytes), "r"(shared_address(barrier)),                             \
               "l"(static_cast<uint64_t>(policy))                                                 \
               : "memory")

/// Starts a TMA load and arrives at `barrier`, whose phase then also waits for the copy.
FERRY_DEVICE void bulk_load(void* shared, const void* global, uint32_t bytes, uint64_t* barrier,
                            Policy policy) {
  FERRY_BULK_LOAD("mbarrier.arrive.expect_tx.shared.b64 _, ");
}

/// Like `bulk_load` without the arrival, so that several copies can complete in one phase.
FERRY_DEVICE void bulk_load_held(void* shared, const void* global, uint32_t bytes,
                                 uint64_t* barrier, Policy policy) {
  FERRY_BULK_LOAD("mbarrier.expect_tx.shared.b64 ");
}

#undef FERRY_BULK_LOAD

FERRY_DEVICE void bulk_store(void* global, const void* shared, uint32_t bytes, Policy policy) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(
          global),
      "r"(shared_address(shared)), "r"(bytes), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

FERRY_DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until this thread's bulk stores have read their source.
FERRY_DEVICE void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Waits until this thread's bulk stores are complete. That alone does not publish them.
FERRY_DEVICE void bulk_wait() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

/// Orders bulk copies against ordinary accesses to global memory, in both directions.
FERRY_DEVICE void fence_bulk_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

FERRY_DEVICE void fence_bulk_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#else

FERRY_DEVICE void async_load_16(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}

/// Holds the current phase of `barrier` open until this thread's asynchronous loads are complete.
FERRY_DEVICE void async_hold(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

FERRY_DEVICE void bulk_commit() {}
FERRY_DEVICE void bulk_wait_read() {}
FERRY_DEVICE void bulk_wait() {}
FERRY_DEVICE void fence_bulk_global() {}
FERRY_DEVICE void fence_bulk_shared() {}

#endif

}  // namespace ferry::ptx

#endif  // CUDA_COMMON_PTX_CUH_
