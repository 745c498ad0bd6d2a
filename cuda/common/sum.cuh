// A weighted sum of rows by one warp, for the internode combines, the eager one, and a low-latency
// one with packed rows. The warp reads the rows with plain loads, which suit a short sum and wire
// memory, or through a mover's buffer.
#ifndef CUDA_COMMON_SUM_CUH_
#define CUDA_COMMON_SUM_CUH_

#include "cuda/common/packed.cuh"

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
        store_aligned<Type, kRuns, kTerms, kStreamed, false>(to, bytes);
      } else {
        store_unaligned<Type>(to, bytes);
      }
    });
  }

  /// Like `store`, but packs the sum into the row at `to`. The range begins with a run.
  template <uint32_t kRuns, uint32_t kTerms>
  FERRY_DEVICE void store_packed(char* to, Range bytes, uint32_t element_type) const {
    __syncwarp();
    with_half_type(element_type, [&]<class Type>(Type) {
      store_aligned<Type, kRuns, kTerms, false, true>(to, bytes);
    });
  }

  /// The terms so far.
  FERRY_DEVICE uint32_t count() const { return count_; }

  /// Like `store`, but all terms except the first `plain` are packed. The range begins with a run.
  template <uint32_t kRuns, uint32_t kTerms>
  FERRY_DEVICE void store_unpacked(char* to, Range bytes, uint32_t element_type,
                                   uint32_t plain = 0) const {
    __syncwarp();
    with_half_type(element_type, [&]<class Type>(Type) {
#pragma unroll 1
      for (uint32_t first = bytes.begin; first < bytes.end; first += kRuns * kWarpBytes) {
        Floats<Type> sums[kRuns];
        add_rows<Type, kRuns, 1, false>(sums, {first, bytes.end}, plain);
        add_packed<Type, kRuns, kTerms>(sums, {first, bytes.end}, plain);
        store_runs<Type, kRuns, false>(to, {first, bytes.end}, sums);
      }
    });
  }

  /// Like `store`, or if it `packs` like `store_packed`, for a whole row and at most 32 terms. The
  /// terms divide the mover's buffer, which keeps several times as many bytes in flight as the
  /// registers can.
  FERRY_DEVICE void store_through(Mover& mover, char* to, uint32_t bytes, uint32_t element_type,
                                  bool packs = false) const {
    const uint32_t share = mover.buffer_bytes() / max(count_, 1u);
    if (packs && share < kWarpBytes) return store_packed<1, 1>(to, {0, bytes}, element_type);
    __syncwarp();
    with_real_type(element_type, [&]<class Type>(Type) {
      if ((reinterpret_cast<Address>(to) | address_bits_ | bytes) % kVectorBytes != 0) {
        return store_unaligned<Type>(to, {0, bytes});
      }
      const uint32_t part = share - share % (share < kWarpBytes ? kVectorBytes : kWarpBytes);
      const char* row = lane_index() < count_ ? terms_.rows[lane_index()] : nullptr;
#pragma unroll 1
      for (uint32_t first = 0; first < bytes; first += part) {
        const uint32_t size = min(part, bytes - first);
        mover.load_each(row ? row + first : nullptr, lane_index() * part, size, ptx::evict_first());
        mover.await_load();
        store_loaded<Type>(to + returned_bytes(packs, first), mover.buffer(), part, size, packs);
      }
    });
  }

 private:
  /// Where this lane's vector of run `run` of `bytes` is.
  FERRY_DEVICE static uint32_t offset_in(Range bytes, uint32_t run) {
    return bytes.begin + run * kWarpBytes + lane_index() * kVectorBytes;
  }

  /// Stores the first `kRuns` runs of `bytes` into the row at `to`.
  template <class Type, uint32_t kRuns, bool kPacks>
  FERRY_DEVICE static void store_runs(char* to, Range bytes, const Floats<Type>* sums) {
#pragma unroll
    for (uint32_t run = 0; run < kRuns; ++run) {
      const uint32_t offset = offset_in(bytes, run), begin = bytes.begin + run * kWarpBytes;
      if constexpr (kPacks) {
        if (begin >= bytes.end) break;
        PackedVector::pack<Type>(sums[run].narrow()).store(to + packed_bytes(begin));
      } else if (offset < bytes.end) {
        *reinterpret_cast<uint4*>(to + offset) = sums[run].narrow();
      }
    }
  }

  /// Like `store_aligned`, for `bytes` of terms that lie `stride` apart in shared memory. Those are
  /// quick to load, so unlike `add_rows` it keeps only one term in flight.
  template <class Type>
  FERRY_DEVICE void store_loaded(char* to, const char* loaded, uint32_t stride, uint32_t bytes,
                                 bool packs) const {
    constexpr uint32_t kRuns = 3;
#pragma unroll 1
    for (Range rest = {0, bytes}; rest.begin < bytes; rest.begin += kRuns * kWarpBytes) {
      Floats<Type> sums[kRuns];
#pragma unroll 1
      for (uint32_t term = 0; term < count_; ++term) {
        const float weight = terms_.weights[term];
        uint4 vectors[kRuns] = {};
#pragma unroll
        for (uint32_t run = 0; run < kRuns; ++run) {
          const uint32_t offset = offset_in(rest, run);
          if (offset < bytes) vectors[run] = ptx::load_shared(loaded + term * stride + offset);
        }
#pragma unroll
        for (uint32_t run = 0; run < kRuns; ++run) sums[run].add(weight, vectors[run]);
      }
      if (Type::kPerWord == 2 && packs) {
        store_runs<Type, kRuns, true>(to, rest, sums);
      } else {
        store_runs<Type, kRuns, false>(to, rest, sums);
      }
    }
  }

  /// Adds the first `kRuns` runs of `bytes` of the first `count` terms.
  template <class Type, uint32_t kRuns, uint32_t kTerms, bool kStreamed>
  FERRY_DEVICE void add_rows(Floats<Type>* sums, Range bytes, uint32_t count) const {
    const uint32_t first = offset_in(bytes, 0);
    if (first >= bytes.end) return;
#pragma unroll 1
    for (uint32_t term = 0; term < count; term += kTerms) {
      uint4 vectors[kTerms][kRuns] = {};
#pragma unroll
      for (uint32_t i = 0; i < kTerms; ++i) {
        if (term + i >= count) break;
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
        if (term + i >= count) break;
#pragma unroll
        for (uint32_t run = 0; run < kRuns; ++run) {
          sums[run].add(terms_.weights[term + i], vectors[i][run]);
        }
      }
    }
  }

  /// The same for the terms from `term` on, which are packed.
  template <class Type, uint32_t kRuns, uint32_t kTerms>
  FERRY_DEVICE void add_packed(Floats<Type>* sums, Range bytes, uint32_t term) const {
#pragma unroll 1
    for (; term < count_; term += kTerms) {
      PackedVector vectors[kTerms][kRuns];
#pragma unroll
      for (uint32_t i = 0; i < kTerms; ++i) {
        if (term + i >= count_) break;
        const char* row = terms_.rows[term + i] + packed_bytes(bytes.begin);
#pragma unroll
        for (uint32_t run = 0; run < kRuns; ++run) {
          if (run * kWarpBytes >= bytes.size()) break;
          vectors[i][run] = PackedVector::load(row + run * PACKED_RUN_BYTES);
        }
      }
#pragma unroll
      for (uint32_t i = 0; i < kTerms; ++i) {
        if (term + i >= count_) break;
#pragma unroll
        for (uint32_t run = 0; run < kRuns; ++run) {
          vectors[i][run].add_to(sums[run], terms_.weights[term + i]);
        }
      }
    }
  }

  template <class Type, uint32_t kRuns, uint32_t kTerms, bool kStreamed, bool kPacks>
  FERRY_DEVICE void store_aligned(char* to, Range bytes) const {
#pragma unroll 1
    for (; bytes.begin < bytes.end; bytes.begin += kRuns * kWarpBytes) {
      Floats<Type> sums[kRuns];
      add_rows<Type, kRuns, kTerms, kStreamed>(sums, bytes, count_);
      store_runs<Type, kRuns, kPacks>(to, bytes, sums);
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
