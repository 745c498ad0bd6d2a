// Reducers, which sum pieces of rows through shared memory. In a `Pipeline` one warp loads them and
// a few others add. A `LoneReducer` is one warp that does both.
//
// The loader decides what is summed and where it goes, and passes that along with each piece.
#ifndef CUDA_COMMON_REDUCER_CUH_
#define CUDA_COMMON_REDUCER_CUH_

#include "cuda/common/mover.cuh"
#include "cuda/common/vector.cuh"

namespace ferry {

/// A bit in shared memory that a reducer sets for another warp.
class Notice {
 public:
  Notice() = default;
  FERRY_DEVICE Notice(uint32_t* word, uint32_t bit)
      : packed_(ptx::shared_address(word) << 6 | 32 | bit % 32) {}

  FERRY_DEVICE explicit operator bool() const { return packed_; }

  FERRY_DEVICE void give() const {
    auto* word = static_cast<uint32_t*>(__cvta_shared_to_generic(packed_ >> 6));
    ptx::or_release_shared(word, 1u << packed_ % 32);
  }

 private:
  uint32_t packed_ = 0;
};

/// One term of a sum.
struct alignas(8) Summand {
  /// Where the sum goes if this is its last term, else null.
  char* output = nullptr;
  float weight = 1;
  /// The size of the piece. 0 ends the pipeline.
  uint16_t bytes = 0;
  /// Without a row the term is zero.
  bool has_row = false;
  /// Given once the row has left its source.
  Notice loaded;
  /// Given once the sum is stored.
  Notice stored;
};

/// What goes with one buffer of a pipeline.
struct Stage {
  uint64_t full;
  uint64_t empty;
  Summand summand;
  uint32_t adders_done;
};
static_assert(sizeof(Stage) == BUFFER_STATE_BYTES);

/// One warp's part of the sum of a piece: `kVectors` vectors a lane, `step` bytes apart from
/// `first`.
template <class Type, uint32_t kVectors>
class PartialSum {
 public:
  FERRY_DEVICE PartialSum(uint32_t first, uint32_t step) : first_(first), step_(step) {}

  /// Adds a piece of `bytes`, and reads no vector that begins after `last`.
  FERRY_DEVICE void add(float weight, const char* from, uint32_t bytes, uint32_t last) {
    const auto add_vectors = [&](uint32_t begin, uint32_t end) {
      uint4 vectors[kVectors];
#pragma unroll
      for (uint32_t i = begin; i < end; ++i) {
        // What is summed past the end of the piece is never stored.
        vectors[i] = ptx::load_shared(from + min(first_ + i * step_, last));
      }
#pragma unroll
      for (uint32_t i = begin; i < end; ++i) sums_[i].add(weight, vectors[i]);
    };
    // A short piece is spared the arithmetic on vectors that it does not have.
    constexpr uint32_t kShort = 4;
    add_vectors(0, kShort);
    if (bytes > kShort * step_) add_vectors(kShort, kVectors);
  }

  /// A share is read again soon, by another reducer.
  FERRY_DEVICE void store(char* to, uint32_t bytes, bool is_partial_sum) const {
    const bool aligned = alignment_bits(to, bytes) % kVectorBytes == 0;
#pragma unroll
    for (uint32_t i = 0; i < kVectors; ++i) {
      const uint32_t offset = first_ + i * step_;
      if (offset >= bytes) break;
      const uint4 vector = sums_[i].narrow();
      if (!aligned) {
        store_ragged(to + offset, vector, bytes - offset);
      } else if (is_partial_sum) {
        __stcg(reinterpret_cast<uint4*>(to + offset), vector);
      } else {
        __stcs(reinterpret_cast<uint4*>(to + offset), vector);
      }
    }
  }

 private:
  uint32_t first_;
  uint32_t step_;
  Floats<Type> sums_[kVectors];
};

/// One warp's end of a pipeline.
class Pipeline {
 public:
  FERRY_DEVICE Pipeline(const Call& call, Stage* stages, char* buffers, uint32_t count,
                        uint32_t buffer_bytes)
      : call_(call), stages_(stages), buffers_(buffers), count_(count), bytes_(buffer_bytes) {}

  /// A block-wide barrier must follow before the stage is used.
  FERRY_DEVICE static void prepare(Stage& stage, uint32_t adders) {
    ptx::barrier_init(&stage.full, 1);
    ptx::barrier_init(&stage.empty, adders);
    stage.adders_done = 0;
  }

  /// The loader adds a term for each lane that `has` one, in the lanes' order. A term's `row` is
  /// loaded once `is_there()`, and ignored unless `summand.has_row`.
  template <class IsThere>
  FERRY_DEVICE bool push(bool has, const Summand& summand, const char* row, ptx::Policy policy,
                         IsThere is_there) {
    for (uint32_t left = __ballot_sync(kAllLanes, has); left;) {
      if (!await_barrier(call_, &stages_[index_].empty, parity_ ^ 1)) return false;
      const uint32_t ahead = __popc(left & bits_below(lane_index()));
      const uint32_t index = wrap(index_ + min(ahead, count_ - 1), count_);
      Stage& stage = stages_[index];
      uint32_t going;
      const auto some_go = [&] {
        const bool can = has && ahead < count_ &&
                         ptx::barrier_passed(&stage.empty, parity_ ^ (index >= index_)) &&
                         is_there();
        const uint32_t held = left & ~__ballot_sync(kAllLanes, can);
        if ((going = left & (held - 1) & ~held)) return true;
        __nanosleep(kNap);
        return false;
      };
      if (!await_block(call_, some_go)) return false;
      const bool goes = going >> lane_index() & 1;
      if (goes) stage.summand = summand;
      if (goes && !summand.has_row) ptx::barrier_arrive(&stage.full);
      start_loads(goes && summand.has_row, index, row, summand.bytes, policy);
      left &= ~going, has &= !goes;
      advance(__popc(going));
    }
    return true;
  }

  /// The loader ends the pipeline. No copy into it outlives this call, even after a fault.
  FERRY_DEVICE void close() {
    if (Stage& stage = stages_[index_]; await_barrier(call_, &stage.empty, parity_ ^ 1)) {
      if (lane_index() == 0) stage.summand = {}, ptx::barrier_arrive(&stage.full);
      advance();
    }
    for (uint32_t i = 0; i < count_; ++i, advance()) {
      await_copy(call_, &stages_[index_].full, parity_ ^ 1);
    }
  }

  /// The life of adder `adder` of `adders`. Returns false if it gave up.
  template <class Type>
  FERRY_DEVICE bool add(uint32_t adder, uint32_t adders) {
    const uint32_t first = adder * kWarpBytes + lane_index() * kVectorBytes;
    const uint32_t step = adders * kWarpBytes;
    while (true) {
      PartialSum<Type, ADDER_BYTES / kWarpBytes> sum(first, step);
      Summand summand;
      while (true) {
        Stage& stage = stages_[index_];
        if (!await_barrier(call_, &stage.full, parity_)) return false;
        summand = stage.summand;
        if (summand.bytes == 0) return true;
        if (first == 0 && summand.loaded) summand.loaded.give();
        if (summand.has_row) {
          sum.add(summand.weight, buffer(index_), summand.bytes, bytes_ - kVectorBytes);
        }
        if (summand.output) break;
        release();
      }
      // A stage's count of finished adders serves one sum at a time, so that sum keeps the stage.
      if (!summand.stored) release();
      sum.store(summand.output, summand.bytes, bool{summand.stored});
      if (summand.stored) {
        __syncwarp();
        if (lane_index() == 0 &&
            ptx::increment_shared(&stages_[index_].adders_done, adders - 1) == adders - 1) {
          summand.stored.give();
        }
        release();
      }
    }
  }

 private:
  FERRY_DEVICE char* buffer(uint32_t index) const { return buffers_ + index * bytes_; }

  /// Each lane that `loads` has its own stage. The warp takes in turn those that TMA cannot.
  FERRY_DEVICE void start_loads(bool loads, uint32_t index, const char* row, uint32_t bytes,
                                ptx::Policy policy) const {
#if FERRY_HAS_TMA
    if (loads && alignment_bits(row, bytes) % 16 == 0) {
      ptx::bulk_load(buffer(index), row, bytes, &stages_[index].full, policy);
      loads = false;
    }
#endif
    for (uint32_t lanes = __ballot_sync(kAllLanes, loads); lanes; lanes &= lanes - 1) {
      __syncwarp();
      const uint32_t its = __shfl_sync(kAllLanes, index, lowest_bit(lanes));
      start_plain_load(buffer(its), from_lane(row, lowest_bit(lanes)), bytes, &stages_[its].full);
    }
  }

  FERRY_DEVICE void release() {
    __syncwarp();
    if (lane_index() == 0) ptx::barrier_arrive(&stages_[index_].empty);
    advance();
  }

  FERRY_DEVICE void advance(uint32_t stages = 1) {
    if ((index_ += stages) >= count_) index_ -= count_, parity_ ^= 1;
  }

  const Call& call_;
  Stage* stages_;
  char* buffers_;
  uint32_t count_;
  uint32_t bytes_;
  uint32_t index_ = 0;
  uint32_t parity_ = 0;
};

/// For short pieces, whose terms take longer to hand from warp to warp than to load or add. Its
/// loads share one barrier, since a hundred busy barriers halve an SM's speed.
///
/// The sum leaves it few registers. So it reads up to `LONE_BYTES` from each buffer, whatever their
/// size, and is slow if a row is not aligned.
template <class Type>
class LoneReducer {
 public:
  FERRY_DEVICE LoneReducer(const Call& call, uint64_t* barrier, char* buffers, uint32_t count,
                           uint32_t buffer_bytes)
      : call_(call), barrier_(barrier), buffers_(buffers), count_(count), bytes_(buffer_bytes) {}

  /// As `Pipeline::push`, but the terms are a whole sum, which is stored when it returns. A piece
  /// that is longer than a buffer is summed in parts.
  template <class IsThere>
  FERRY_DEVICE bool push(bool has, const Summand& summand, const char* row, ptx::Policy policy,
                         IsThere is_there) {
    const bool loads = has && summand.has_row;
    const auto all_are_there = [&] {
      if (__all_sync(kAllLanes, !loads || is_there())) return true;
      __nanosleep(kNap);
      return false;
    };
    if (!await_block(call_, all_are_there)) return false;

    const uint32_t last = lowest_bit(__ballot_sync(kAllLanes, summand.output != nullptr));
    char* output = from_lane(summand.output, last);
    for (uint32_t rest = summand.bytes;; rest -= bytes_, row += bytes_, output += bytes_) {
      const uint32_t bytes = min(rest, bytes_);
      PartialSum<Type, LONE_BYTES / kWarpBytes> sum(lane_index() * kVectorBytes, kWarpBytes);
      for (uint32_t left = __ballot_sync(kAllLanes, loads); left;) {
        const uint32_t ahead = __popc(left & bits_below(lane_index()));
        load((left >> lane_index() & 1) && ahead < count_, ahead, row, bytes, policy);
#pragma unroll 1
        for (uint32_t index = 0; index < count_ && left; ++index, left &= left - 1) {
          const float weight = __shfl_sync(kAllLanes, summand.weight, lowest_bit(left));
          sum.add(weight, buffer(index), bytes, ~0u);
        }
        __syncwarp();
      }
      if (rest <= bytes_ && summand.loaded) summand.loaded.give();
      sum.store(output, bytes, __any_sync(kAllLanes, bool{summand.stored}));
      if (rest <= bytes_) break;
    }
    __syncwarp();
    if (summand.stored) summand.stored.give();
    return true;
  }

 private:
  FERRY_DEVICE char* buffer(uint32_t index) const { return buffers_ + index * bytes_; }

  /// Each lane that `loads` fills a buffer. The warp takes in turn those that TMA cannot.
  FERRY_DEVICE void load(bool loads, uint32_t index, const char* row, uint32_t bytes,
                         ptx::Policy policy) {
#if FERRY_HAS_TMA
    if (loads && alignment_bits(row, bytes) % 16 == 0) {
      ptx::bulk_load_held(buffer(index), row, bytes, barrier_, policy);
      loads = false;
    }
#endif
    for (uint32_t lanes = __ballot_sync(kAllLanes, loads); lanes; lanes &= lanes - 1) {
      __syncwarp();
      char* to = buffer(__shfl_sync(kAllLanes, index, lowest_bit(lanes)));
      hold_plain_load(to, from_lane(row, lowest_bit(lanes)), bytes, barrier_, copy_halves);
    }
    __syncwarp();
    if (lane_index() == 0) ptx::barrier_arrive(barrier_);
    await_copy(call_, barrier_, parity_);
    parity_ ^= 1;
  }

  FERRY_DEVICE static void copy_halves(char* to, const char* from, uint32_t bytes) {
#pragma unroll 1
    for (uint32_t base = 0; base < bytes / 2; base += kWarpSize) {
      if (const uint32_t index = base + lane_index(); index < bytes / 2) {
        reinterpret_cast<uint16_t*>(to)[index] =
            __ldcg(reinterpret_cast<const uint16_t*>(from) + index);
      }
    }
  }

  const Call& call_;
  uint64_t* barrier_;
  char* buffers_;
  uint32_t count_;
  uint32_t bytes_;
  uint32_t parity_ = 0;
};

}  // namespace ferry

#endif  // CUDA_COMMON_REDUCER_CUH_
