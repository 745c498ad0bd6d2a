// CUDA's conversions to and from FP16, for the host compiler.
#ifndef CUDA_SIMULATOR_REPLACEMENTS_CUDA_FP16_H_
#define CUDA_SIMULATOR_REPLACEMENTS_CUDA_FP16_H_

#include <cuda_runtime.h>

using __half = _Float16;

struct __half2_raw {
  uint16_t x, y;
};

inline __half __ushort_as_half(uint16_t bits) { return __builtin_bit_cast(__half, bits); }
inline float __half2float(__half value) { return simulator::canonical(value); }

/// Rounds to nearest even. Every NaN becomes 0x7fff.
inline __half2_raw __floats2half2_rn(float x, float y) {
  const auto narrow = [](float value) -> uint16_t {
    return value == value ? __builtin_bit_cast(uint16_t, static_cast<__half>(value)) : 0x7fff;
  };
  return {narrow(x), narrow(y)};
}

#endif  // CUDA_SIMULATOR_REPLACEMENTS_CUDA_FP16_H_
