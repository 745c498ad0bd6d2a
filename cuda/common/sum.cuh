// A weighted sum of rows by one warp, for the internode combines and the eager one. The warp reads
// the rows with plain loads, which suit a short sum and wire memory, or through a mover's buffer.
#ifndef CUDA_COMMON_SUM_CUH_
#define CUDA_COMMON_SUM_CUH_

#include "cuda/common/mover.cuh"
#include "cuda/common/vector.cuh"

namespace ferry {

/// Collects the terms of one sum, and then computes it. All lanes of a warp call each method.
class Sum {
 public:
  /// The list of terms, in shared memory that only this warp uses.
  struct Terms {
    /// A token has at most a term for each top-k slot, and two biases.
    static constexpr uint32_t kMost = MAX_TOPK + 2;
    const char* rows[kMost];
    float weights[kMost];
  };
  static_assert(sizeof(Terms) == SUM_STATE_BYTES);

  FERRY_DEVICE explicit Sum(Terms& terms) : terms_(terms) { __syncwarp(); }

  /// Appends a term for each lane whose `row` is not null, in lane order.
  FERRY_DEVICE void add(const char* row, float weight = 1) {
    const uint32_t lanes = __ballot_sync(kAllLanes, row != nullptr);
    const uint32_t index = count_ + __popc(lanes & bits_below(lane_index()));
    if (row) terms_.rows[index] = row, terms_.weights[index] = weight;
    count_ += __popc(lanes);
    address_bits_ |= __reduce_or_sync(kAllLanes, reinterpret_cast<Address>(row) % kVectorBytes);
  }

  /// Stores the range `bytes` of the row `round(0 + fma(weight, row) over the terms in order)`. The
  /// range begins on a multiple of 16. A lane keeps `kRuns` vectors of each of `kTerms` terms in
  /// flight. If the rows are `kStreamed`, they are read only this once, and leave L2 first.
  template <uint32_t kRuns, uint32_t kTerms, bool kStreamed = false>
  FERRY_DEVICE void store(char* to, Range bytes, uint32_t element_type) const {
    __syncwarp();
    with_real_type(element_type, [&]<class Type>(Type) {
      if ((reinterpret_cast<Address>(to) | address_bits_ | bytes.end) % kVectorBytes == 0) {
        store_aligned<Type, kRuns, kTerms, kStreamed>(to, bytes);
      } else {
        store_unaligned<Type>(to, bytes);
      }
    });
  }

  /// Like `store`, for a whole row and at most 32 terms. The terms divide the mover's buffer, which
  /// keeps several times as many bytes in flight as the registers can.
  FERRY_DEVICE void store_through(Mover& mover, char* to, uint32_t bytes,
                                  uint32_t element_type) const {
    __syncwarp();
    with_real_type(element_type, [&]<class Type>(Type) {
      if ((reinterpret_cast<Address>(to) | address_bits_ | bytes) % kVectorBytes != 0) {
        return store_unaligned<Type>(to, {0, bytes});
      }
      const uint32_t share = mover.buffer_bytes() / max(count_, 1u);
      const uint32_t part = share - share % (share < kWarpBytes ? kVectorBytes : kWarpBytes);
      const char* row = lane_index() < count_ ? terms_.rows[lane_index()] : nullptr;
#pragma unroll 1
      for (uint32_t first = 0; first < bytes; first += part) {
        const uint32_t size = min(part, bytes - first);
        mover.load_each(row ? row + first : nullptr, lane_index() * part, size, ptx::evict_first());
        mover.await_load();
        add_loaded<Type>(to + first, mover.buffer(), part, size);
      }
    });
  }

 private:
  /// Sums `bytes` of each term, which lie `stride` apart in shared memory.
  template <class Type>
  FERRY_DEVICE void add_loaded(char* to, const char* loaded, uint32_t stride,
                               uint32_t bytes) const {
    constexpr uint32_t kRuns = 3;
#pragma unroll 1
    for (uint32_t first = lane_index() * kVectorBytes; first < bytes; first += kRuns * kWarpBytes) {
      Floats<Type> sums[kRuns];
#pragma unroll 1
      for (uint32_t term = 0; term < count_; ++term) {
        const float weight = terms_.weights[term];
        uint4 vectors[kRuns] = {};
#pragma unroll
        for (uint32_t run = 0, offset = first; run < kRuns; ++run, offset += kWarpBytes) {
          if (offset < bytes) vectors[run] = ptx::load_shared(loaded + term * stride + offset);
        }
#pragma unroll
        for (uint32_t run = 0; run < kRuns; ++run) sums[run].add(weight, vectors[run]);
      }
#pragma unroll
      for (uint32_t run = 0, offset = first; run < kRuns; ++run, offset += kWarpBytes) {
        if (offset < bytes) *reinterpret_cast<uint4*>(to + offset) = sums[run].narrow();
      }
    }
  }

  template <class Type, uint32_t kRuns, uint32_t kTerms, bool kStreamed>
  FERRY_DEVICE void store_aligned(char* to, Range bytes) const {
#pragma unroll 1
    for (uint32_t first = bytes.begin + lane_index() * kVectorBytes; first < bytes.end;
         first += kRuns * kWarpBytes) {
      Floats<Type> sums[kRuns];
#pragma unroll 1
      for (uint32_t term = 0; term < count_; term += kTerms) {
        uint4 vectors[kTerms][kRuns] = {};
#pragma unroll
        for (uint32_t i = 0; i < kTerms; ++i) {
          if (term + i >= count_) break;
          const char* row = terms_.rows[term + i] + first;
#pragma unroll
          for (uint32_t run = 0; run < kRuns; ++run) {
            if (first + run * kWarpBytes >= bytes.end) break;
            const uint4* vector = reinterpret_cast<const uint4*>(row + run * kWarpBytes);
            vectors[i][run] = kStreamed ? __ldcs(vector) : __ldcg(vector);
          }
        }
#pragma unroll
        for (uint32_t i = 0; i < kTerms; ++i) {
          if (term + i >= count_) break;
#pragma unroll
          for (uint32_t run = 0; run < kRuns; ++run) {
            sums[run].add(terms_.weights[term + i], vectors[i][run]);
          }
        }
      }
#pragma unroll
      for (uint32_t run = 0, offset = first; run < kRuns; ++run, offset += kWarpBytes) {
        if (offset < bytes.end) *reinterpret_cast<uint4*>(to + offset) = sums[run].narrow();
      }
    }
  }

  template <class Type>
  FERRY_DEVICE void store_unaligned(char* to, Range bytes) const {
#pragma unroll 1
    for (uint32_t offset = bytes.begin + lane_index() * kVectorBytes; offset < bytes.end;
         offset += kWarpBytes) {
      Floats<Type> sum;
#pragma unroll 1
      for (uint32_t term = 0; term < count_; ++term) {
        sum.add(terms_.weights[term],
                load_ragged<uint16_t>(terms_.rows[term] + offset, bytes.end - offset));
      }
      store_ragged(to + offset, sum.narrow(), bytes.end - offset);
    }
  }

  Terms& terms_;
  uint32_t count_ = 0;
  /// The low bits of all rows' addresses, ORed together. It is 0 if they are all aligned.
  uint32_t address_bits_ = 0;
};

}  // namespace ferry

#endif  // CUDA_COMMON_SUM_CUH_
