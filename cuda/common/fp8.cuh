// The cast to FP8 that `Cast` in the ABI defines.
#ifndef CUDA_COMMON_FP8_CUH_
#define CUDA_COMMON_FP8_CUH_

#include <cuda_fp8.h>

#include "cuda/common/mover.cuh"
#include "cuda/common/vector.cuh"

namespace ferry {

/// One lane's part of a block of `SCALE_BLOCK` elements, after the cast.
template <class Type>
struct Quantized {
  static constexpr uint32_t kCount = Floats<Type>::kCount;
  /// Neighbouring lanes that share a scale.
  static constexpr uint32_t kLanes = SCALE_BLOCK / kCount;

  uint32_t words[kCount / 4];
  float scale;

  /// The whole warp constructs it together, each lane with its 16 bytes of the input.
  FERRY_DEVICE Quantized(uint4 vector, bool power_of_two) {
    constexpr float kLargest = 448;
    Floats<Type> floats = Floats<Type>::widen(vector);
    float amax = 1e-4f;
#pragma unroll
    for (float& value : floats.values) {
      // Turns Inf into NaN, which fmaxf ignores, and changes nothing else.
      value = __fmaf_rn(value, 0, value);
      amax = fmaxf(amax, fabsf(value));
    }
#pragma unroll
    for (uint32_t distance = kLanes / 2; distance > 0; distance /= 2) {
      amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
    }
    scale = __fmul_rn(amax, 1 / kLargest);
    float multiplier;
    if (power_of_two) {
      const uint32_t exponent = (__float_as_uint(scale) + 0x7fffff) >> 23;
      scale = __uint_as_float(exponent << 23);
      multiplier = __uint_as_float((254 - exponent) << 23);
    } else {
      multiplier = __fdiv_rn(kLargest, amax);
    }
    const auto pair = [&](uint32_t i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2(
          {__fmul_rn(floats.values[i], multiplier), __fmul_rn(floats.values[i + 1], multiplier)},
          __NV_SATFINITE, __NV_E4M3);
    };
#pragma unroll
    for (uint32_t i = 0; i < kCount / 4; ++i) words[i] = pair(4 * i) | pair(4 * i + 2) << 16;
  }

  /// Stores the lane's part, which came from `offset` of the input's row, with its block's scale.
  FERRY_DEVICE void store(const RowPlace& to, uint32_t offset, uint32_t hidden,
                          uint32_t cast) const {
    const uint32_t column = offset / (4 / Type::kPerWord), block = column / SCALE_BLOCK;
    if (column >= hidden) return;
    if constexpr (kCount == 8) {
      *reinterpret_cast<uint2*>(to.row + column) = {words[0], words[1]};
    } else {
      *reinterpret_cast<uint32_t*>(to.row + column) = words[0];
    }
    if (column % SCALE_BLOCK != 0) return;
    if (cast != CAST_FP8_UE8M0) {
      to.scales[block] = __float_as_uint(scale);
      return;
    }
    uint8_t* exponents = reinterpret_cast<uint8_t*>(to.scales);
    exponents[block] = __float_as_uint(scale) >> 23;
    if (column + SCALE_BLOCK < hidden) return;
#pragma unroll 1
    for (uint32_t spare = block + 1; spare % 4 != 0; ++spare) exponents[spare] = 0;
  }
};

}  // namespace ferry

#endif  // CUDA_COMMON_FP8_CUH_
