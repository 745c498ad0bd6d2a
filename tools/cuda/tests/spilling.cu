// Keeps more values alive than it is allowed registers.

constexpr int kNumValues = 64;

extern "C" __global__ void __maxnreg__(24) reverse(volatile float* values) {
  float held[kNumValues];
#pragma unroll
  for (int i = 0; i < kNumValues; ++i) held[i] = values[i];
#pragma unroll
  for (int i = 0; i < kNumValues; ++i) values[i] = held[kNumValues - 1 - i];
}
