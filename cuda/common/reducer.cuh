// The reducer: a pipeline in which one warp loads pieces of rows and a few others sum them.
//
// The loader decides what is summed and where it goes, and passes that along with each piece.
#ifndef CUDA_COMMON_REDUCER_CUH_
#define CUDA_COMMON_REDUCER_CUH_

#include "cuda/common/mover.cuh"
#include "cuda/common/vector.cuh"

namespace ferry {

/// A bit in shared memory that the adders set for another warp.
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

  /// The loader adds a term. `row` is ignored unless `summand.has_row`.
  FERRY_DEVICE bool push(const Summand& summand, const char* row, ptx::Policy policy) {
    Stage& stage = stages_[index_];
    if (!await_barrier(call_, &stage.empty, parity_ ^ 1)) return false;
    if (lane_index() == 0) stage.summand = summand;
    if (summand.has_row) {
      start_load(buffer(), row, summand.bytes, &stage.full, policy);
    } else if (lane_index() == 0) {
      ptx::barrier_arrive(&stage.full);
    }
    advance();
    return true;
  }

  /// The loader ends the pipeline. No copy into it outlives this call, even after a fault.
  FERRY_DEVICE void close() {
    push({}, nullptr, {});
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
      Floats<Type> sums[kVectors];
      Summand summand;
      while (true) {
        Stage& stage = stages_[index_];
        if (!await_barrier(call_, &stage.full, parity_)) return false;
        summand = stage.summand;
        if (summand.bytes == 0) return true;
        if (first == 0 && summand.loaded) summand.loaded.give();
        const uint32_t bytes = summand.has_row ? summand.bytes : 0;
#pragma unroll
        for (uint32_t i = 0; i < kVectors; ++i) {
          const uint32_t offset = first + i * step;
          uint4 vector = {};
          if (offset < bytes) vector = *reinterpret_cast<const uint4*>(buffer() + offset);
          sums[i].add(summand.weight, vector);
        }
        if (summand.output) break;
        release();
      }
      // A stage's count of finished adders serves one sum at a time, so that sum keeps the stage.
      if (!summand.stored) release();
      store(sums, summand, first, step);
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
  static constexpr uint32_t kVectors = ADDER_BYTES / kWarpBytes;

  template <class Type>
  FERRY_DEVICE static void store(const Floats<Type> (&sums)[kVectors], const Summand& summand,
                                 uint32_t first, uint32_t step) {
    const bool aligned = alignment_bits(summand.output, summand.bytes) % kVectorBytes == 0;
#pragma unroll
    for (uint32_t i = 0; i < kVectors; ++i) {
      const uint32_t offset = first + i * step;
      if (offset >= summand.bytes) break;
      const uint4 vector = sums[i].narrow();
      if (!aligned) {
        store_ragged(summand.output + offset, vector, summand.bytes - offset);
      } else if (summand.stored) {
        // Another reducer reads it soon.
        __stcg(reinterpret_cast<uint4*>(summand.output + offset), vector);
      } else {
        __stcs(reinterpret_cast<uint4*>(summand.output + offset), vector);
      }
    }
  }

  FERRY_DEVICE char* buffer() const { return buffers_ + index_ * bytes_; }

  FERRY_DEVICE void release() {
    __syncwarp();
    if (lane_index() == 0) ptx::barrier_arrive(&stages_[index_].empty);
    advance();
  }

  FERRY_DEVICE void advance() {
    if (++index_ == count_) index_ = 0, parity_ ^= 1;
  }

  const Call& call_;
  Stage* stages_;
  char* buffers_;
  uint32_t count_;
  uint32_t bytes_;
  uint32_t index_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace ferry

#endif  // CUDA_COMMON_REDUCER_CUH_
