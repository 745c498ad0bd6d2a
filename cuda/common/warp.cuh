// Lanes, scans and index arithmetic.
#ifndef CUDA_COMMON_WARP_CUH_
#define CUDA_COMMON_WARP_CUH_

#include "cuda/common/abi.h"
#include "cuda/common/ptx.cuh"

namespace ferry {

constexpr uint32_t kWarpSize = 32;
constexpr uint32_t kAllLanes = ~0u;

FERRY_DEVICE uint32_t lane_index() { return threadIdx.x % kWarpSize; }

/// Read through a shuffle, so that the compiler knows it to be the same in every lane.
FERRY_DEVICE uint32_t warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

FERRY_DEVICE uint32_t warp_count() { return blockDim.x / kWarpSize; }

/// This warp's index in the grid, numbered so that consecutive indices lie in different blocks. A
/// small amount of work then still spreads over all SMs.
FERRY_DEVICE uint32_t spread_warp_index() { return warp_index() * gridDim.x + blockIdx.x; }

FERRY_DEVICE uint32_t lowest_bit(uint32_t mask) { return __ffs(mask) - 1; }

/// The bits below `bit`, which is at most 31.
FERRY_DEVICE uint32_t bits_below(uint32_t bit) { return (1u << bit) - 1; }

FERRY_DEVICE uint32_t ceil_div(uint32_t value, uint32_t divisor) {
  return (value + divisor - 1) / divisor;
}

/// `value / divisor.value`, for a value below 2^31.
FERRY_DEVICE uint32_t operator/(uint32_t value, const Divisor& divisor) {
  return __umul64hi(2 * value, divisor.multiplier);
}

FERRY_DEVICE uint32_t operator%(uint32_t value, const Divisor& divisor) {
  return value - value / divisor * divisor.value;
}

/// `value % modulus`, for a value below twice the modulus.
FERRY_DEVICE uint32_t wrap(uint32_t value, uint32_t modulus) {
  return value < modulus ? value : value - modulus;
}

template <class T>
FERRY_DEVICE T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

template <class T>
FERRY_DEVICE T* from_lane(T* pointer, uint32_t lane) {
  return at<T>(__shfl_sync(kAllLanes, reinterpret_cast<Address>(pointer), lane));
}

/// `atomicAdd` for the ABI's 64-bit words.
FERRY_DEVICE uint64_t add(uint64_t* word, uint64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(word), value);
}

/// The sum over this lane and those below it.
template <class T>
FERRY_DEVICE T inclusive_sum(T value) {
#pragma unroll
  for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

/// Calls `use(index, sum of the values before it)` for every index, and returns the whole sum.
/// One warp runs it.
template <class Value, class Use>
FERRY_DEVICE auto running_sum(uint32_t count, Value value_of, Use use) {
  decltype(value_of(0)) total = 0;
  for (uint32_t base = 0; base < count; base += kWarpSize) {
    const uint32_t index = base + lane_index();
    const auto value = index < count ? value_of(index) : 0;
    const auto through = total + inclusive_sum(value);
    if (index < count) use(index, through - value);
    total = __shfl_sync(kAllLanes, through, kWarpSize - 1);
  }
  return total;
}

/// Whether this is the last block of the grid to get here. If so, it sees what the others wrote.
/// The counter `arrived` must be 0 at the launch, and is 0 again afterwards.
FERRY_DEVICE bool is_last_block(uint32_t* arrived) {
  __syncthreads();
  if (gridDim.x == 1) return true;
  bool is_last = false;
  if (threadIdx.x == 0) {
    ptx::fence_device();
    is_last = atomicInc(arrived, gridDim.x - 1) == gridDim.x - 1;
    if (is_last) ptx::fence_device();
  }
  return __syncthreads_or(is_last);
}

struct Range {
  uint32_t begin;
  uint32_t end;

  FERRY_DEVICE uint32_t size() const { return end - begin; }
  FERRY_DEVICE bool contains(uint32_t value) const { return value - begin < size(); }

  /// Part `index` of `parts` nearly equal ones. There are at most 256 parts of 2^23 items.
  FERRY_DEVICE Range part(uint32_t index, uint32_t parts) const {
    return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
  }

  /// Cuts the range into runs of `length` items, and returns run `index`. It is empty past the end.
  FERRY_DEVICE Range run(uint32_t index, uint32_t length) const {
    return {begin + min(size(), index * length), begin + min(size(), (index + 1) * length)};
  }
};

/// Experts go to ranks evenly and in order, the first ranks taking the remainder.
class ExpertSplit {
 public:
  FERRY_DEVICE ExpertSplit(uint32_t experts, uint32_t ranks)
      : ExpertSplit(experts, ranks, experts / ranks) {}

  /// For a caller that knows the quotient.
  FERRY_DEVICE ExpertSplit(uint32_t experts, uint32_t ranks, uint32_t each)
      : each_(each), remainder_(experts - each * ranks) {}

  FERRY_DEVICE Range of(uint32_t rank) const { return {first(rank), first(rank + 1)}; }
  FERRY_DEVICE uint32_t largest() const { return first(1); }

  FERRY_DEVICE uint32_t rank_of(uint32_t expert) const {
    return expert < first(remainder_) ? expert / (each_ + 1) : (expert - remainder_) / each_;
  }

 private:
  FERRY_DEVICE uint32_t first(uint32_t rank) const { return rank * each_ + min(rank, remainder_); }

  uint32_t each_;
  uint32_t remainder_;
};

/// Allocates from a block's dynamic shared memory. It adds no padding, so take the most strictly
/// aligned parts first.
class SharedMemory {
 public:
  template <class T>
  FERRY_DEVICE T* take(uint32_t count) {
#ifdef __CUDACC_RDC__
    // The device linker aligns this to 16 bytes at most, which is enough for bulk copies.
    extern __shared__ __align__(16) char dynamic_shared[];
#else
    extern __shared__ __align__(128) char dynamic_shared[];
#endif
    T* part = reinterpret_cast<T*>(dynamic_shared + used_);
    used_ += count * sizeof(T);
    return part;
  }

 private:
  uint32_t used_ = 0;
};

/// Brings a kernel's arguments into the constant cache while the kernel before is still running.
/// They must begin with `Peers`, most of whose windows are unused.
template <class Args>
FERRY_DEVICE void touch_arguments(const Args& args) {
  constexpr uint32_t kLineWords = 16, kWords = sizeof(args) / 4;
  const uint32_t* words = reinterpret_cast<const uint32_t*>(&args);
  uint32_t all = words[kWords - 1];
#pragma unroll
  for (uint32_t i = sizeof(Peers::windows) / 4; i < kWords; i += kLineWords) all ^= words[i];
  // A use that does nothing, and that the compiler cannot drop.
  if (all == 0x9e3779b9) __nanosleep(0);
}

}  // namespace ferry

#endif  // CUDA_COMMON_WARP_CUH_
