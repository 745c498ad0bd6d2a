// What the kernels of an eager call share. `channel.cuh` describes the eager protocol.
#ifndef CUDA_INTRANODE_EAGER_CUH_
#define CUDA_INTRANODE_EAGER_CUH_

#include "cuda/common/quantize.cuh"
#include "cuda/intranode/channel.cuh"

namespace ferry {

/// The eager buffer that the call of `epoch` uses in the window of `rank`.
FERRY_DEVICE char* eager_buffer(const Peers& peers, uint32_t rank, uint32_t epoch) {
  return at<char>(peers.windows[rank]) + peers.eager_offset + (epoch % 2 ? peers.eager_bytes : 0);
}

/// Where an eager dispatch stages that rank's tokens. The first half of the buffer is for a plan's
/// routes, which may travel in the same call.
FERRY_DEVICE char* eager_tokens(const Peers& peers, uint32_t rank, uint32_t epoch) {
  return eager_buffer(peers, rank, epoch) + peers.eager_bytes / 2;
}

/// Like `spread_warp_index`, among the warps of the first `blocks` blocks.
FERRY_DEVICE uint32_t warp_among(uint32_t blocks) { return warp_index() * blocks + blockIdx.x; }

/// A warp copies bytes through its registers to memory that is aligned to 16. That has less latency
/// than TMA, which counts for more than bandwidth here.
FERRY_DEVICE void copy_eagerly(char* to, const char* from, uint32_t bytes) {
  if (alignment_bits(from, bytes) % kVectorBytes != 0) return copy_in(to, from, bytes);
  constexpr uint32_t kInFlight = 4;
#pragma unroll 1
  for (uint32_t first = lane_index() * kVectorBytes; first < bytes;
       first += kInFlight * kWarpBytes) {
    uint4 vectors[kInFlight];
#pragma unroll
    for (uint32_t i = 0, offset = first; i < kInFlight; ++i, offset += kWarpBytes) {
      if (offset < bytes) vectors[i] = __ldcs(reinterpret_cast<const uint4*>(from + offset));
    }
#pragma unroll
    for (uint32_t i = 0, offset = first; i < kInFlight; ++i, offset += kWarpBytes) {
      if (offset < bytes) *reinterpret_cast<uint4*>(to + offset) = vectors[i];
    }
  }
}

/// The first `blocks` blocks copy or cast this rank's `tokens` tokens to `staged`.
template <bool kCasts>
FERRY_DEVICE void stage_tokens(const EagerRows& rows, uint32_t tokens, char* staged,
                               uint32_t blocks) {
  constexpr uint32_t kChunkBytes = 4 * kWarpBytes;
  static_assert(kChunkBytes % (CAST_UNIT * sizeof(float)) == 0);
  const Cast& cast = rows.cast;
  // A token's own scales and its payload count as one more chunk.
  const uint32_t chunks =
      ceil_div(cast.input_bytes, kChunkBytes) + (rows.input_scales.data || rows.payload.words > 0);
#pragma unroll 1
  for (uint32_t item = warp_among(blocks); item < tokens * chunks; item += blocks * warp_count()) {
    const uint32_t token = item / chunks, offset = (item - token * chunks) * kChunkBytes;
    const RowPlace from = row_of(rows.input, cast.input_bytes, rows.input_scales, token);
    const RowPlace to = staged_row(staged + token * rows.staged_bytes, rows.row_bytes);
    if (offset < cast.input_bytes) {
      const uint32_t bytes = min(kChunkBytes, cast.input_bytes - offset);
      if constexpr (!kCasts) {
        copy_eagerly(to.row + offset, from.row + offset, bytes);
      } else {
        const uint32_t first = input_elements(cast, offset);
        cast_row(cast, {to.row + value_bytes(cast, first), to.scales + first / cast.word_elements},
                 from.row + offset, bytes);
      }
      continue;
    }
    if (lane_index() == 0) stage_payload(rows.payload, token, to.row);
    if (!rows.input_scales.data) continue;
    const RowPlace in_first_lane = lane_index() == 0 ? to : RowPlace{};
    for (ScaleRun scales(from, {0, rows.scale_columns}); scales.store(in_first_lane);) {
      scales = ScaleRun(from, scales.rest());
    }
  }
}

}  // namespace ferry

#endif  // CUDA_INTRANODE_EAGER_CUH_
