// Reducers, which sum chunks of rows through shared memory for combine.
//
// A `Pipeline` has one loader warp and a few adder warps. For short chunks the hand-off between
// them dominates, so in a `SingleWarpReducer` one warp does both jobs. Either way the loader
// decides what is summed and where the sum goes, and describes each term with a `Summand`.
#ifndef CUDA_COMMON_REDUCER_CUH_
#define CUDA_COMMON_REDUCER_CUH_

#include "cuda/common/packed.cuh"

namespace ferry {

/// Refers to a bit in shared memory, which a reducer sets to tell another warp that it is done with
/// a chunk. It fits in one register, and refers to nothing by default.
class DoneFlag {
 public:
  DoneFlag() = default;
  FERRY_DEVICE DoneFlag(uint32_t* word, uint32_t bit)
      : code_(ptx::shared_address(word) << 6 | 32 | bit % 32) {}

  FERRY_DEVICE explicit operator bool() const { return code_; }

  FERRY_DEVICE void set() const {
    auto* word = static_cast<uint32_t*>(__cvta_shared_to_generic(code_ >> 6));
    ptx::or_release_shared(word, 1u << code_ % 32);
  }

 private:
  uint32_t code_ = 0;
};

/// One term of a sum.
struct alignas(8) Summand {
  /// Where the sum goes if this is its last term, else null.
  char* output = nullptr;
  float weight = 1;
  /// The size of the chunk. 0 ends the pipeline.
  uint16_t bytes = 0;
  /// Without a row the term is zero.
  bool has_row = false;
  /// Whether the row is packed, and so shorter than `bytes`. Only a `Pipeline` takes such rows.
  bool is_packed = false;
  /// Set once the row is in shared memory, so that its source may be overwritten.
  DoneFlag loaded;
};

/// The state of one buffer of a pipeline. The loader's copy completes the mbarrier `full`, and the
/// adders complete `empty`.
struct Stage {
  uint64_t full;
  uint64_t empty;
  Summand summand;
};
static_assert(sizeof(Stage) <= BUFFER_STATE_BYTES);

/// The registers in which one warp sums up to `kVectors * kWarpBytes` of a row.
template <class Type, uint32_t kVectors>
class Accumulator {
 public:
  /// Adds a chunk of `bytes`. It may read all `kVectors * kWarpBytes`, so the last buffer of a
  /// block needs padding.
  FERRY_DEVICE void add(float weight, const char* from, uint32_t bytes) {
    const auto add_vectors = [&](uint32_t begin, uint32_t end) {
      uint4 vectors[kVectors];
#pragma unroll
      for (uint32_t i = begin; i < end; ++i) {
        // What is summed past the end of the chunk is never stored.
        vectors[i] = ptx::load_shared(from + offset_of(i));
      }
#pragma unroll
      for (uint32_t i = begin; i < end; ++i) sums_[i].add(weight, vectors[i]);
    };
    add_vectors(0, kShort);
    if (bytes > kShort * kWarpBytes) add_vectors(kShort, kVectors);
  }

  /// The same for a chunk that has been packed.
  FERRY_DEVICE void add_packed(float weight, const char* from, uint32_t bytes) {
#pragma unroll
    for (uint32_t i = 0; i < kVectors; ++i) {
      if (i == kShort && bytes <= kShort * kWarpBytes) break;
      PackedVector::load_shared(from + i * PACKED_RUN_BYTES).add_to(sums_[i], weight);
    }
  }

  FERRY_DEVICE void store(char* to, uint32_t bytes) const {
    const bool aligned = alignment_bits(to, bytes) % kVectorBytes == 0;
#pragma unroll
    for (uint32_t i = 0; i < kVectors; ++i) {
      const uint32_t offset = offset_of(i);
      if (offset >= bytes) break;
      const uint4 vector = sums_[i].narrow();
      if (!aligned) {
        store_ragged(to + offset, vector, bytes - offset);
      } else {
        __stcs(reinterpret_cast<uint4*>(to + offset), vector);
      }
    }
  }

 private:
  /// A chunk of at most this many vectors skips the arithmetic on those that lie past its end.
  static constexpr uint32_t kShort = 4;

  FERRY_DEVICE static uint32_t offset_of(uint32_t vector) {
    return vector * kWarpBytes + lane_index() * kVectorBytes;
  }

  Floats<Type> sums_[kVectors];
};

/// One warp's handle on a pipeline: a circular queue of `count` buffers in shared memory. The
/// loader calls `push` and `close`, and each adder calls `add`.
class Pipeline {
 public:
  FERRY_DEVICE Pipeline(const Call& call, Stage* stages, char* buffers, uint32_t count,
                        uint32_t buffer_bytes)
      : call_(call), stages_(stages), buffers_(buffers), count_(count), bytes_(buffer_bytes) {}

  /// A block-wide barrier must follow before the stage is used.
  FERRY_DEVICE static void prepare(Stage& stage, uint32_t adders) {
    ptx::barrier_init(&stage.full, 1);
    ptx::barrier_init(&stage.empty, adders);
  }

  /// The loader queues a term for each lane that `has` one, in the order of the lanes. It loads a
  /// term's `row` once `has_arrived()` holds in that lane, and ignores it unless `summand.has_row`.
  /// Returns false if a wait gave up.
  template <class HasArrived>
  FERRY_DEVICE bool push(bool has, const Summand& summand, const char* row, ptx::Policy policy,
                         HasArrived has_arrived) {
    for (uint32_t left = __ballot_sync(kAllLanes, has); left;) {
      if (!await_barrier(call_, &stages_[index_].empty, parity_ ^ 1)) return false;
      const uint32_t ahead = __popc(left & bits_below(lane_index()));
      const uint32_t index = wrap(index_ + min(ahead, count_ - 1), count_);
      Stage& stage = stages_[index];
      // The lanes go in order, up to the first whose buffer is still in use or whose row is
      // missing.
      uint32_t going;
      const auto some_go = [&] {
        const bool can = has && ahead < count_ &&
                         ptx::barrier_passed(&stage.empty, parity_ ^ (index >= index_)) &&
                         has_arrived();
        const uint32_t blocked = left & ~__ballot_sync(kAllLanes, can);
        if ((going = left & (blocked - 1) & ~blocked)) return true;
        __nanosleep(kBackoffNs);
        return false;
      };
      if (!await_block(call_, some_go)) return false;
      const bool goes = going >> lane_index() & 1;
      if (goes) stage.summand = summand;
      if (goes && !summand.has_row) ptx::barrier_arrive(&stage.full);
      start_loads(goes && summand.has_row, index, row,
                  returned_bytes(summand.is_packed, summand.bytes), policy);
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

  /// The main loop of adder `adder` of `adders`, until the pipeline ends. Returns false if a wait
  /// gave up. No term is packed unless the call `kPacks`.
  template <class Type, bool kPacks>
  FERRY_DEVICE bool add(uint32_t adder, uint32_t adders) {
    // Each adder takes its own part of a buffer.
    const uint32_t part = ceil_div(bytes_, adders * kWarpBytes) * kWarpBytes, first = adder * part;
    while (true) {
      Accumulator<Type, ADDER_BYTES / kWarpBytes> sum;
      char* output = nullptr;
      uint32_t bytes;
      while (!output) {
        Stage& stage = stages_[index_];
        if (!await_barrier(call_, &stage.full, parity_)) return false;
        const Summand summand = stage.summand;
        if (summand.bytes == 0) return true;
        if (first + lane_index() == 0 && summand.loaded) summand.loaded.set();
        output = summand.output;
        bytes = min(max(uint32_t{summand.bytes}, first) - first, part);
        if (summand.has_row && bytes > 0) {
          if (!kPacks || !summand.is_packed) {
            sum.add(summand.weight, buffer(index_) + first, bytes);
          } else if constexpr (kPacks) {
            sum.add_packed(summand.weight, buffer(index_) + packed_bytes(first), bytes);
          }
        }
        release();
      }
      sum.store(output + first, bytes);
    }
  }

 private:
  FERRY_DEVICE char* buffer(uint32_t index) const { return buffers_ + index * bytes_; }

  /// Each lane that `loads` starts a TMA load into its own stage. The whole warp then copies, one
  /// after another, the rows that TMA cannot.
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
      const uint32_t lane_stage = __shfl_sync(kAllLanes, index, lowest_bit(lanes));
      start_plain_load(buffer(lane_stage), from_lane(row, lowest_bit(lanes)), bytes,
                       &stages_[lane_stage].full);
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

/// A reducer in which one warp both loads and adds. It suits short chunks, which take longer to
/// hand from warp to warp than to load or add. All of its loads use one mbarrier, since a hundred
/// busy mbarriers halve an SM's speed.
///
/// The sum takes most of its registers. To save the rest, it has only a slow path for unaligned
/// rows. Like an adder, it checks no bounds, and so reads up to `SINGLE_WARP_BYTES` from any
/// buffer.
template <class Type>
class SingleWarpReducer {
 public:
  FERRY_DEVICE SingleWarpReducer(const Call& call, uint64_t* barrier, char* buffers, uint32_t count,
                                 uint32_t buffer_bytes)
      : call_(call), barrier_(barrier), buffers_(buffers), count_(count), bytes_(buffer_bytes) {}

  /// Like `Pipeline::push`, but the terms must be a whole sum, which has been stored when this
  /// returns. A chunk that is longer than a buffer is summed in parts.
  template <class HasArrived>
  FERRY_DEVICE bool push(bool has, const Summand& summand, const char* row, ptx::Policy policy,
                         HasArrived has_arrived) {
    const bool loads = has && summand.has_row;
    const auto all_have_arrived = [&] {
      if (__all_sync(kAllLanes, !loads || has_arrived())) return true;
      __nanosleep(kBackoffNs);
      return false;
    };
    if (!await_block(call_, all_have_arrived)) return false;

    const uint32_t last = lowest_bit(__ballot_sync(kAllLanes, summand.output != nullptr));
    char* output = from_lane(summand.output, last);
    for (uint32_t rest = summand.bytes;; rest -= bytes_, row += bytes_, output += bytes_) {
      const uint32_t bytes = min(rest, bytes_);
      Accumulator<Type, SINGLE_WARP_BYTES / kWarpBytes> sum;
      for (uint32_t left = __ballot_sync(kAllLanes, loads); left;) {
        const uint32_t ahead = __popc(left & bits_below(lane_index()));
        load((left >> lane_index() & 1) && ahead < count_, ahead, row, bytes, policy);
#pragma unroll 1
        for (uint32_t index = 0; index < count_ && left; ++index, left &= left - 1) {
          const float weight = __shfl_sync(kAllLanes, summand.weight, lowest_bit(left));
          sum.add(weight, buffer(index), bytes);
        }
        __syncwarp();
      }
      if (rest <= bytes_ && summand.loaded) summand.loaded.set();
      sum.store(output, bytes);
      if (rest <= bytes_) break;
    }
    return true;
  }

 private:
  FERRY_DEVICE char* buffer(uint32_t index) const { return buffers_ + index * bytes_; }

  /// Each lane that `loads` fills buffer `index`, and the warp waits for all of them. The whole
  /// warp copies, one after another, the rows that TMA cannot.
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
      hold_plain_load(to, from_lane(row, lowest_bit(lanes)), bytes, barrier_, copy_16_bit_words);
    }
    __syncwarp();
    if (lane_index() == 0) ptx::barrier_arrive(barrier_);
    await_copy(call_, barrier_, parity_);
    parity_ ^= 1;
  }

  FERRY_DEVICE static void copy_16_bit_words(char* to, const char* from, uint32_t bytes) {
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
