// The keywords, types and built-in functions that NVCC gives every kernel, for the host compiler.
// It has only those that Ferry's kernels use.
#ifndef CUDA_SIMULATOR_REPLACEMENTS_CUDA_RUNTIME_H_
#define CUDA_SIMULATOR_REPLACEMENTS_CUDA_RUNTIME_H_

#include <stdint.h>
#include <string.h>

#include <type_traits>

#include "cuda/simulator/runtime.h"

// Keywords and coordinates.

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// block_memory.cc gives each block its own copy of every `thread_local` variable.
#define __shared__ thread_local

#define threadIdx (simulator::coordinates().thread_index)
#define blockIdx (simulator::coordinates().block_index)
#define blockDim (simulator::coordinates().block_size)
#define gridDim (simulator::coordinates().grid_size)

// Vectors. An access that is not aligned as these are fails the simulation: see traps.cc.

struct alignas(8) uint2 {
  uint32_t x, y;
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct alignas(8) float2 {
  float x, y;
};

// Integers.

template <class A, class B>
constexpr auto min(A a, B b) {
  using Common = decltype(+a + +b);
  return Common(b) < Common(a) ? Common(b) : Common(a);
}

template <class A, class B>
constexpr auto max(A a, B b) {
  using Common = decltype(+a + +b);
  return Common(a) < Common(b) ? Common(b) : Common(a);
}

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t{a} * b >> 64; }

inline uint32_t __vmaxu2(uint32_t one, uint32_t other) {
  const auto larger = [&](uint32_t half) {
    return ((one & half) > (other & half) ? one : other) & half;
  };
  return larger(0xffff) | larger(0xffff0000);
}

inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) << shift % 32 >> 32;
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}

/// The position of the `nth` set bit, going up from `base`, or down if `nth` is negative.
inline uint32_t __fns(uint32_t bits, uint32_t base, int nth) {
  if (nth == 0) return bits >> base & 1 ? base : ~0u;
  const int step = nth > 0 ? 1 : -1;
  for (uint32_t position = base; position < 32; position += step) {
    if (bits >> position & 1 && (nth -= step) == 0) return position;
  }
  return ~0u;
}

// Floats.

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }

namespace simulator {
/// A GPU's arithmetic yields one NaN only, where the host's passes on an operand's sign and
/// payload.
inline float canonical(float value) { return value == value ? value : __uint_as_float(0x7fffffff); }
}  // namespace simulator

inline float __fadd_rn(float a, float b) { return simulator::canonical(a + b); }
inline float __fmul_rn(float a, float b) { return simulator::canonical(a * b); }
inline float __fdiv_rn(float a, float b) { return simulator::canonical(a / b); }

inline float __fmaf_rn(float a, float b, float c) {
  return simulator::canonical(__builtin_fmaf(a, b, c));
}

#define fabsf __builtin_fabsf
#define fmaxf __builtin_fmaxf

// Loads and stores with hints for the caches, which the simulator does not have.

template <class T>
__forceinline__ T __ldg(const T* from) {
  simulator::begin_load(from);
  return *from;
}

template <class T>
__forceinline__ T __ldcg(const T* from) {
  simulator::begin_load(from);
  return *from;
}

template <class T>
__forceinline__ T __ldcs(const T* from) {
  simulator::begin_load(from);
  return *from;
}

template <class T>
void __stcg(T* to, std::type_identity_t<T> value) {
  *to = value;
}

template <class T>
void __stcs(T* to, std::type_identity_t<T> value) {
  *to = value;
}

inline void* __cvta_shared_to_generic(uint64_t offset) { return simulator::shared_pointer(offset); }

/// The scheduler delays warps of its own accord, and puts those that poll to sleep.
inline void __nanosleep(uint32_t) {}

// Atomic operations.

namespace simulator {
/// Replaces `*word` with `change(*word)`, and returns the old value.
template <class T, class Change>
__forceinline__ T atomically(T* word, Change change) {
  begin_atomic(word);
  const T old = *word;
  *word = change(old);
  end_atomic(word, *word != old);
  return old;
}
}  // namespace simulator

#define FERRY_ATOMIC(name, result)                                          \
  template <class T>                                                        \
  __forceinline__ T name(T* word, std::type_identity_t<T> operand) {        \
    return simulator::atomically(word, [=](T old) -> T { return result; }); \
  }

FERRY_ATOMIC(atomicAdd, old + operand)
FERRY_ATOMIC(atomicAnd, (old & operand))
FERRY_ATOMIC(atomicOr, old | operand)
FERRY_ATOMIC(atomicMax, max(old, operand))
FERRY_ATOMIC(atomicExch, operand)
FERRY_ATOMIC(atomicInc, old >= operand ? 0 : old + 1)

#undef FERRY_ATOMIC

template <class T>
__forceinline__ T atomicCAS(T* word, std::type_identity_t<T> expected,
                            std::type_identity_t<T> desired) {
  return simulator::atomically(word, [=](T old) { return old == expected ? desired : old; });
}

#define atomicCAS_system atomicCAS

// The collectives of a warp.

__forceinline__ void __syncwarp(uint32_t mask = ~0u) {
  simulator::meet_warp(simulator::Collective::kSync, mask, 0);
}

__forceinline__ uint32_t __ballot_sync(uint32_t mask, bool holds) {
  return simulator::meet_warp(simulator::Collective::kVote, mask, holds).nonzero;
}

__forceinline__ bool __any_sync(uint32_t mask, bool holds) { return __ballot_sync(mask, holds); }
__forceinline__ bool __all_sync(uint32_t mask, bool holds) { return !__ballot_sync(mask, !holds); }

template <class T>
__forceinline__ auto __shfl_sync(uint32_t mask, T own, uint32_t lane) {
  // As in CUDA, a type that is narrower than `int` is promoted.
  auto value = +own;
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(value));
  const auto& lanes = simulator::meet_warp(simulator::Collective::kShuffle, mask, bits);
  memcpy(&value, &lanes.values[lane % simulator::kLanes], sizeof(value));
  return value;
}

template <class T>
__forceinline__ auto __shfl_up_sync(uint32_t mask, T value, uint32_t distance) {
  const uint32_t lane = threadIdx.x % simulator::kLanes;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

template <class T>
__forceinline__ auto __shfl_xor_sync(uint32_t mask, T value, uint32_t bits) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

__forceinline__ uint32_t __match_any_sync(uint32_t mask, uint64_t value) {
  const auto& lanes = simulator::meet_warp(simulator::Collective::kMatch, mask, value);
  uint32_t matches = 0;
  for (uint32_t lane = 0; lane < simulator::kLanes; ++lane) {
    matches |= uint32_t{lanes.values[lane] == value} << lane;
  }
  return matches & lanes.present;
}

#define FERRY_REDUCE(name, step)                                                            \
  template <class T>                                                                        \
  __forceinline__ T name(uint32_t mask, T result) {                                         \
    const auto& lanes = simulator::meet_warp(simulator::Collective::kReduce, mask, result); \
    const uint32_t own = 1u << threadIdx.x % simulator::kLanes;                             \
    for (uint32_t others = lanes.present & ~own; others; others &= others - 1) {            \
      const T other = lanes.values[__builtin_ctz(others)];                                  \
      result = step;                                                                        \
    }                                                                                       \
    return result;                                                                          \
  }

FERRY_REDUCE(__reduce_add_sync, result + other)
FERRY_REDUCE(__reduce_or_sync, result | other)
FERRY_REDUCE(__reduce_min_sync, min(result, other))
FERRY_REDUCE(__reduce_max_sync, max(result, other))

#undef FERRY_REDUCE

// The barriers of a block.

__forceinline__ void __syncthreads() { simulator::meet_block(false); }
__forceinline__ int __syncthreads_or(int holds) { return simulator::meet_block(holds); }
__forceinline__ int __syncthreads_and(int holds) { return !simulator::meet_block(!holds); }

#endif  // CUDA_SIMULATOR_REPLACEMENTS_CUDA_RUNTIME_H_
