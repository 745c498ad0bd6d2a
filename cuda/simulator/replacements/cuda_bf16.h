// CUDA's conversion to BF16, for the host compiler.
#ifndef CUDA_SIMULATOR_REPLACEMENTS_CUDA_BF16_H_
#define CUDA_SIMULATOR_REPLACEMENTS_CUDA_BF16_H_

#include <cuda_runtime.h>

struct __nv_bfloat162_raw {
  uint16_t x, y;
};

/// Rounds to nearest even. Every NaN becomes 0x7fff.
inline __nv_bfloat162_raw __floats2bfloat162_rn(float x, float y) {
  const auto narrow = [](float value) -> uint16_t {
    const uint32_t bits = __float_as_uint(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
  };
  return {narrow(x), narrow(y)};
}

#endif  // CUDA_SIMULATOR_REPLACEMENTS_CUDA_BF16_H_
