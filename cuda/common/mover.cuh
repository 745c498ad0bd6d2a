// Copying rows. A *mover* is a warp that loads a row into shared memory once, and stores it to up
// to 32 destinations, one for each lane.
//
// It uses TMA wherever an address and a size are multiples of 16, and plain copies elsewhere.
#ifndef CUDA_COMMON_MOVER_CUH_
#define CUDA_COMMON_MOVER_CUH_

#include "cuda/common/wait.cuh"

namespace ferry {

/// Calls `work(T{})` with the widest type whose size divides `bits`.
template <class Work>
FERRY_DEVICE void with_widest_word(uint64_t bits, Work work) {
  if (bits % 16 == 0) return work(uint4{});
  if (bits % 4 == 0) return work(uint32_t{});
  if (bits % 2 == 0) return work(uint16_t{});
  work(uint8_t{});
}

/// A number that is a multiple of a power of two only if both the address and the size are.
FERRY_DEVICE uint64_t alignment_bits(const void* pointer, uint32_t bytes) {
  return reinterpret_cast<uint64_t>(pointer) | bytes;
}

/// A warp copies from global memory, which a peer may have written, to memory aligned to 16.
FERRY_DEVICE void copy_in(char* to, const char* from, uint32_t bytes) {
  with_widest_word(alignment_bits(from, bytes), [&]<class Word>(Word) {
#pragma unroll 2
    for (uint32_t index = lane_index(); index < bytes / sizeof(Word); index += kWarpSize) {
      reinterpret_cast<Word*>(to)[index] = __ldcg(reinterpret_cast<const Word*>(from) + index);
    }
  });
}

/// A warp copies from shared memory that is aligned to 16.
FERRY_DEVICE void copy_out(char* to, const char* from, uint32_t bytes) {
  with_widest_word(alignment_bits(to, bytes), [&]<class Word>(Word) {
#pragma unroll 2
    for (uint32_t index = lane_index(); index < bytes / sizeof(Word); index += kWarpSize) {
      reinterpret_cast<Word*>(to)[index] = reinterpret_cast<const Word*>(from)[index];
    }
  });
}

FERRY_DEVICE void zero_bytes(char* to, uint32_t bytes) {
  with_widest_word(alignment_bits(to, bytes), [&]<class Word>(Word zero) {
#pragma unroll 1
    for (uint32_t index = lane_index(); index < bytes / sizeof(Word); index += kWarpSize) {
      reinterpret_cast<Word*>(to)[index] = zero;
    }
  });
}

/// A warp starts to fill `buffer` without TMA, and keeps the current phase of `barrier` from
/// completing until the bytes are there. The caller must then `__syncwarp` and arrive at the
/// barrier. `copy`, which works like `copy_in`, is used where `cp.async` is not.
template <class Copy>
FERRY_DEVICE void hold_plain_load(char* buffer, const char* from, uint32_t bytes, uint64_t* barrier,
                                  Copy copy) {
#if !FERRY_HAS_TMA
  if (alignment_bits(from, bytes) % 16 == 0) {
    for (uint32_t offset = lane_index() * 16; offset < bytes; offset += kWarpSize * 16) {
      ptx::async_load_16(buffer + offset, from + offset);
    }
    return ptx::async_hold(barrier);
  }
#endif
  copy(buffer, from, bytes);
  ptx::fence_bulk_shared();
}

/// `hold_plain_load`, followed by the arrival of lane 0.
FERRY_DEVICE void start_plain_load(char* buffer, const char* from, uint32_t bytes,
                                   uint64_t* barrier) {
  hold_plain_load(buffer, from, bytes, barrier, copy_in);
  __syncwarp();
  if (lane_index() == 0) ptx::barrier_arrive(barrier);
}

/// Where a row and its scales are. A null pointer means "nowhere".
struct RowPlace {
  char* row = nullptr;
  uint32_t* scales = nullptr;
  uint32_t scale_stride = 1;
};

/// Row `index` of a dense matrix and its scales.
FERRY_DEVICE RowPlace row_of(Address rows, uint32_t row_bytes, const Scales& scales,
                             uint64_t index) {
  return {at<char>(rows) + index * row_bytes, at<uint32_t>(scales.data) + index * scales.row_stride,
          scales.column_stride};
}

/// The same for an output, which may have scale tiles.
FERRY_DEVICE RowPlace output_row(Address rows, uint32_t row_bytes, const Scales& scales,
                                 uint32_t index) {
  RowPlace place = row_of(rows, row_bytes, scales, index);
  if (kIsFull && scales.is_tiled) [[unlikely]] {
    const uint32_t within = index % SCALE_TILE_ROWS;
    place.scales = row_of(0, 0, scales, index - within).scales + within % 32 * 4 + within / 32;
  }
  return place;
}

/// One thread copies a token's payload from the input to its staged token.
FERRY_DEVICE void stage_payload(const Payload& payload, uint32_t token, char* staged) {
  const uint32_t* from = at<uint32_t>(payload.input) + uint64_t{token} * payload.words;
#pragma unroll 2
  for (uint32_t word = 0; word < payload.words; ++word) {
    reinterpret_cast<uint32_t*>(staged + payload.offset)[word] = __ldcg(from + word);
  }
}

/// One thread copies a staged token's payload to that of an output row.
FERRY_DEVICE void deliver_payload(const Payload& payload, const char* staged, uint32_t row) {
  uint32_t* to = at<uint32_t>(payload.output) + uint64_t{row} * payload.words;
#pragma unroll 2
  for (uint32_t word = 0; word < payload.words; ++word) {
    to[word] = __ldcg(reinterpret_cast<const uint32_t*>(staged + payload.offset) + word);
  }
}

/// The row and scales of a staged token.
FERRY_DEVICE RowPlace staged_row(char* token, uint32_t row_bytes) {
  return {token, reinterpret_cast<uint32_t*>(token + ceil_div(row_bytes, 16) * 16)};
}

/// Loads the first 64 of a range of a row's scales into a warp's registers.
class ScaleRun {
 public:
  FERRY_DEVICE ScaleRun(const RowPlace& from, Range columns) : columns_(columns) {
#pragma unroll
    for (uint32_t i = 0; i < kPerLane; ++i) {
      if (column(i) < columns.end) words_[i] = __ldcg(from.scales + column(i) * from.scale_stride);
    }
  }

  /// The columns that did not fit.
  FERRY_DEVICE Range rest() const { return {columns_.begin + kPerLane * kWarpSize, columns_.end}; }

  /// Stores the scales to the `to` of every lane that has one. Returns whether columns remain.
  FERRY_DEVICE bool store(const RowPlace& to) const {
    if (columns_.size() == 0) return false;
    for (uint32_t lanes = __ballot_sync(kAllLanes, to.scales != nullptr); lanes;
         lanes &= lanes - 1) {
      uint32_t* scales = from_lane(to.scales, lowest_bit(lanes));
      const uint32_t stride = __shfl_sync(kAllLanes, to.scale_stride, lowest_bit(lanes));
#pragma unroll
      for (uint32_t i = 0; i < kPerLane; ++i) {
        if (column(i) < columns_.end) __stcg(scales + column(i) * stride, words_[i]);
      }
    }
    return rest().begin < columns_.end;
  }

 private:
  static constexpr uint32_t kPerLane = 2;

  FERRY_DEVICE uint64_t column(uint32_t i) const {
    return columns_.begin + i * kWarpSize + lane_index();
  }

  Range columns_;
  uint32_t words_[kPerLane] = {};
};

/// A warp with one buffer in shared memory, through which it copies rows a chunk at a time. All
/// lanes call each method together.
class Mover {
 public:
  FERRY_DEVICE Mover(const Call& call, char* buffer, uint32_t buffer_bytes, uint64_t* barrier)
      : call_(call), buffer_(buffer), buffer_bytes_(buffer_bytes), barrier_(barrier) {}

  /// Initialises the mbarrier on which a mover waits for its loads.
  FERRY_DEVICE static void prepare(uint64_t* barrier) {
    if (lane_index() == 0) ptx::barrier_init(barrier, 1);
    __syncwarp();
  }

  /// Starts to load a chunk, once the stores of the last one have left the buffer.
  FERRY_DEVICE void load(const char* from, uint32_t bytes, ptx::Policy policy) {
    ptx::bulk_wait_read();
    __syncwarp();
#if FERRY_HAS_TMA
    if (alignment_bits(from, bytes) % 16 == 0) {
      if (lane_index() == 0) ptx::bulk_load(buffer_, from, bytes, barrier_, policy);
      return;
    }
#endif
    start_plain_load(buffer_, from, bytes, barrier_);
  }

  /// The same for several chunks at once. A lane whose `from` is not null loads one to its `offset`
  /// in the buffer, a multiple of 16.
  FERRY_DEVICE void load_each(const char* from, uint32_t offset, uint32_t bytes,
                              ptx::Policy policy) {
    ptx::bulk_wait_read();
    __syncwarp();
#if FERRY_HAS_TMA
    if (from && alignment_bits(from, bytes) % 16 == 0) {
      ptx::bulk_load_held(buffer_ + offset, from, bytes, barrier_, policy);
      from = nullptr;
    }
#endif
    for (uint32_t lanes = __ballot_sync(kAllLanes, from != nullptr); lanes; lanes &= lanes - 1) {
      const uint32_t lane = lowest_bit(lanes);
      hold_plain_load(buffer_ + __shfl_sync(kAllLanes, offset, lane), from_lane(from, lane), bytes,
                      barrier_, copy_in);
    }
    __syncwarp();
    if (lane_index() == 0) ptx::barrier_arrive(barrier_);
  }

  FERRY_DEVICE void await_load() {
    await_copy(call_, barrier_, parity_);
    parity_ ^= 1;
  }

  /// Starts to store the chunk to the `to` of every lane in which that is not null. A lane's chunk
  /// begins at its `offset` in the buffer, a multiple of 16.
  FERRY_DEVICE void store(char* to, uint32_t bytes, ptx::Policy policy, uint32_t offset = 0) {
#if FERRY_HAS_TMA
    if (to && alignment_bits(to, bytes) % 16 == 0) {
      ptx::bulk_store(to, buffer_ + offset, bytes, policy);
      to = nullptr;
    }
    ptx::bulk_commit();
#endif
    for (uint32_t lanes = __ballot_sync(kAllLanes, to != nullptr); lanes; lanes &= lanes - 1) {
      const uint32_t lane = lowest_bit(lanes);
      copy_out(from_lane(to, lane), buffer_ + __shfl_sync(kAllLanes, offset, lane), bytes);
    }
  }

  /// Copies a whole row and its scales to the `RowPlace` that `destination()` gives in each lane.
  /// It calls `destination` only after it has started the first loads, so the two overlap.
  template <class Destination>
  FERRY_DEVICE void move(const RowPlace& from, Destination destination, uint32_t row_bytes,
                         uint32_t scale_columns, ptx::Policy load_policy,
                         ptx::Policy store_policy) {
    RowPlace to;
    for (uint32_t offset = 0; offset < row_bytes; offset += buffer_bytes_) {
      const uint32_t bytes = min(buffer_bytes_, row_bytes - offset);
      load(from.row + offset, bytes, load_policy);
      if (offset == 0) {
        ScaleRun scales(from, {0, scale_columns});
        to = destination();
        for (; scales.store(to); scales = ScaleRun(from, scales.rest())) {
        }
      }
      await_load();
      store(to.row ? to.row + offset : nullptr, bytes, store_policy);
    }
  }

  /// Copies several staged tokens at once, each with its scales in one load. A lane whose `from` is
  /// not null loads that token to its `offset` in the buffer. Every lane then stores the token at
  /// its `offset` to the `RowPlace` that `destination()` gives.
  template <class Destination>
  FERRY_DEVICE void move_staged(const char* from, uint32_t offset, Destination destination,
                                uint32_t row_bytes, uint32_t scale_columns, ptx::Policy load_policy,
                                ptx::Policy store_policy) {
    const uint32_t scales_offset = ceil_div(row_bytes, 16) * 16;
    const uint32_t bytes = scales_offset + ceil_div(scale_columns, 4) * 16;
    load_each(from, offset, bytes, load_policy);
    const RowPlace to = destination();
    await_load();
    store(to.row, row_bytes, store_policy, offset);
    if (scale_columns > 0) store_scales(to, offset + scales_offset, 0, scale_columns);
  }

  /// Stores `count` scales, from column `first` on, to the `to` of every lane that has one. A
  /// lane's scales are at its `offset` in the buffer.
  FERRY_DEVICE void store_scales(const RowPlace& to, uint32_t offset, uint32_t first,
                                 uint32_t count) const {
    for (uint32_t lanes = __ballot_sync(kAllLanes, to.scales != nullptr); lanes;
         lanes &= lanes - 1) {
      const uint32_t lane = lowest_bit(lanes);
      const char* loaded = buffer_ + __shfl_sync(kAllLanes, offset, lane);
      const uint64_t stride = __shfl_sync(kAllLanes, to.scale_stride, lane);
      uint32_t* scales = from_lane(to.scales, lane) + first * stride;
#pragma unroll 1
      for (uint32_t column = lane_index(); column < count; column += kWarpSize) {
        __stcg(scales + column * stride, reinterpret_cast<const uint32_t*>(loaded)[column]);
      }
    }
  }

  /// Lets `store` see what the lanes have written to the buffer.
  FERRY_DEVICE static void finish_writing() {
    ptx::fence_bulk_shared();
    __syncwarp();
  }

  /// Completes the stores, so that a release by any lane publishes them.
  FERRY_DEVICE void drain() {
    ptx::bulk_wait();
    ptx::fence_bulk_global();
    __syncwarp();
  }

  FERRY_DEVICE char* buffer() const { return buffer_; }
  FERRY_DEVICE uint32_t buffer_bytes() const { return buffer_bytes_; }

 private:
  const Call& call_;
  char* buffer_;
  uint32_t buffer_bytes_;
  uint64_t* barrier_;
  uint32_t parity_ = 0;
};

}  // namespace ferry

#endif  // CUDA_COMMON_MOVER_CUH_
