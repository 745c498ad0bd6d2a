// Reading tables of top-k ids, a few tokens to a warp, and numbering each expert's tokens in order.
#ifndef CUDA_COMMON_ROUTING_CUH_
#define CUDA_COMMON_ROUTING_CUH_

#include "cuda/common/warp.cuh"

namespace ferry {

/// A `[tokens][topk]` table of int32 or int64.
struct IdTable {
  Address data;
  uint32_t id_bytes;

  FERRY_DEVICE int64_t operator[](uint64_t index) const {
    return id_bytes == 8 ? __ldg(at<int64_t>(data) + index) : __ldg(at<int32_t>(data) + index);
  }

  FERRY_DEVICE void set(uint64_t index, int32_t id) const {
    if (id_bytes == 8) {
      at<int64_t>(data)[index] = id;
    } else {
      at<int32_t>(data)[index] = id;
    }
  }
};

/// Tells the host of an id that is out of range, unless it has yet to read an earlier report.
FERRY_DEVICE void report_unrouted(Address status, const IdTable& ids, uint32_t index, uint32_t topk,
                                  uint32_t experts) {
  Unrouted& report = at<Status>(status)->unrouted;
  if (ptx::load_acquire(&report.pending)) return;
  report.token = index / topk;
  report.slot = index % topk;
  report.experts = experts;
  report.value = ids[index];
  ptx::store_release(&report.pending, 1);
}

/// What one lane knows of one slot of one token.
struct Slot {
  /// Whether the lane has a slot at all.
  bool exists;
  uint32_t token;
  /// Its place in the table.
  uint64_t index;
  /// `NO_EXPERT` unless the id is in range.
  uint32_t expert;
  bool out_of_range;
  /// The first slot of the token that names the same expert.
  uint32_t first_slot;
  /// Whether the slot names an expert that no earlier slot of the token does.
  bool counts;
  /// The lanes that name the same expert, and those that have earlier tokens.
  uint32_t same_expert;
  uint32_t earlier_tokens;

  FERRY_DEVICE bool is_routed() const { return expert != NO_EXPERT; }
};

/// Deals the slots of as many whole tokens as fit to the lanes of a warp.
class SlotReader {
 public:
  FERRY_DEVICE SlotReader(IdTable ids, uint32_t topk, uint32_t experts)
      : ids_(ids),
        topk_(topk),
        experts_(experts),
        tokens_(kWarpSize / topk),
        token_(lane_index() / topk) {}

  FERRY_DEVICE uint32_t tokens_per_warp() const { return tokens_; }

  /// The warp reads the tokens at the start of `tokens`.
  FERRY_DEVICE Slot read(Range tokens) const {
    Slot slot;
    slot.token = tokens.begin + token_;
    slot.exists = token_ < tokens_ && slot.token < tokens.end;
    slot.index = uint64_t{tokens.begin} * topk_ + lane_index();
    const int64_t id = slot.exists ? ids_[slot.index] : -1;
    slot.expert = static_cast<uint64_t>(id) < experts_ ? static_cast<uint32_t>(id) : NO_EXPERT;
    slot.out_of_range = id != -1 && !slot.is_routed();
    slot.same_expert = __match_any_sync(kAllLanes, slot.expert);
    const uint32_t first_lane = token_ * topk_;
    slot.earlier_tokens = bits_below(first_lane);
    slot.first_slot = lowest_bit(slot.same_expert >> first_lane);
    slot.counts = slot.is_routed() && first_lane + slot.first_slot == lane_index();
    return slot;
  }

  /// The warp calls `visit(slot)` in every lane, for all of `tokens` in order.
  template <class Visit>
  FERRY_DEVICE void for_each(Range tokens, Visit visit) const {
    for (; tokens.begin < tokens.end; tokens.begin += tokens_) visit(read(tokens));
  }

 private:
  IdTable ids_;
  uint32_t topk_;
  uint32_t experts_;
  uint32_t tokens_;
  uint32_t token_;
};

/// Numbers the tokens of each of some experts, in token order, without atomics on the result.
///
/// Each of the block's first `warps` warps takes a run of the tokens and has a counter for every
/// expert. All threads call `count`, then `number`.
class Ranking {
 public:
  /// `counters` has room for `warps * experts.size()`.
  FERRY_DEVICE Ranking(const SlotReader& reader, Range tokens, Range experts, uint32_t warps,
                       uint32_t* counters)
      : reader_(reader), experts_(experts), warps_(warps), counters_(counters) {
    const uint32_t step = reader.tokens_per_warp();
    run_ = tokens.run(warp_index(), ceil_div(tokens.size(), warps * step) * step);
  }

  /// Counts the tokens. One thread calls `start(expert, tokens)` for each expert, counted from the
  /// first; it returns the number of that expert's first token.
  template <class Start>
  FERRY_DEVICE void count(Start start) const {
    const uint32_t experts = experts_.size();
    for (uint32_t i = threadIdx.x; i < warps_ * experts; i += blockDim.x) counters_[i] = 0;
    __syncthreads();
    reader_.for_each(run_, [&](const Slot& slot) {
      if (slot.counts && experts_.contains(slot.expert)) atomicAdd(&counter(slot), 1);
    });
    __syncthreads();
    for (uint32_t expert = warp_index(); expert < experts; expert += warp_count()) {
      uint32_t* counter = counters_ + lane_index() * experts + expert;
      const uint32_t tokens = lane_index() < warps_ ? *counter : 0;
      const uint32_t through = inclusive_sum(tokens);
      const uint32_t first = lane_index() == kWarpSize - 1 ? start(expert, through) : 0;
      const uint32_t base = __shfl_sync(kAllLanes, first, kWarpSize - 1);
      if (lane_index() < warps_) *counter = base + through - tokens;
    }
    __syncthreads();
  }

  /// Calls `use(slot, number)` for every slot. The number is -1 unless it names one of the experts.
  template <class Use>
  FERRY_DEVICE void number(Use use) const {
    reader_.for_each(run_, [&](const Slot& slot) {
      const bool ours = experts_.contains(slot.expert);
      const uint32_t rivals = slot.same_expert & __ballot_sync(kAllLanes, slot.counts);
      int32_t number = -1;
      if (ours) number = counter(slot) + __popc(rivals & slot.earlier_tokens);
      __syncwarp();
      if (ours && lane_index() == lowest_bit(rivals)) counter(slot) += __popc(rivals);
      __syncwarp();
      if (slot.exists) use(slot, number);
    });
  }

 private:
  FERRY_DEVICE uint32_t& counter(const Slot& slot) const {
    return counters_[threadIdx.x / kWarpSize * experts_.size() + slot.expert - experts_.begin];
  }

  const SlotReader& reader_;
  Range experts_;
  uint32_t warps_;
  uint32_t* counters_;
  Range run_;
};

/// Whether `token` goes to the rank of its tile.
FERRY_DEVICE bool goes_there(Tile tile, uint32_t token) {
  return tile.bits >> token % TILE_TOKENS & 1;
}

/// How many tokens before `token` go to the rank of its tile.
FERRY_DEVICE uint32_t position_in(Tile tile, uint32_t token) {
  return tile.before + __popc(tile.bits & bits_below(token % TILE_TOKENS));
}

FERRY_DEVICE Tile load_tile(const Tile* tile) {
  const uint2 words = __ldcg(reinterpret_cast<const uint2*>(tile));
  return {words.x, words.y};
}

/// A layout's `[tokens / 32 + 1][ranks]` tiles.
struct TileTable {
  Address tiles;
  uint32_t ranks;

  FERRY_DEVICE Tile tile(uint32_t token, uint32_t rank) const {
    return load_tile(at<Tile>(tiles) + token / TILE_TOKENS * ranks + rank);
  }

  FERRY_DEVICE uint32_t position(uint32_t token, uint32_t rank) const {
    return position_in(tile(token, rank), token);
  }
};

}  // namespace ferry

#endif  // CUDA_COMMON_ROUTING_CUH_
