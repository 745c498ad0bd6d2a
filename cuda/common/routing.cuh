// Reading tables of top-k ids, a few tokens to a warp, and numbering each expert's tokens in order.
// In this file a slot is always a top-k slot.
#ifndef CUDA_COMMON_ROUTING_CUH_
#define CUDA_COMMON_ROUTING_CUH_

#include "cuda/common/warp.cuh"

namespace ferry {

/// A `[tokens][topk]` table of int32 or int64.
struct IdTable {
  Address data;
  uint32_t id_bytes;

  FERRY_DEVICE int64_t operator[](uint64_t index) const {
    return id_bytes == 8 ? at<int64_t>(data)[index] : at<int32_t>(data)[index];
  }

  FERRY_DEVICE void set(uint64_t index, int64_t id) const {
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

FERRY_DEVICE ExpertSplit split_of(const LowLatencyDispatchArgs& args) {
  return {args.call.experts, args.ranks.value, args.experts_each};
}

/// One top-k slot of one token, as `SlotReader` gives it to one lane.
struct Slot {
  /// Whether the lane has a slot at all.
  bool exists;
  uint32_t token;
  /// Its flat index in the `[tokens][topk]` table.
  uint64_t index;
  /// Whether the id is in range, and whether it is neither that nor -1.
  bool names_expert;
  bool out_of_range;
  /// The id if it is among the `wanted` experts of `SlotReader::match`, else `NO_EXPERT`.
  uint32_t expert;
  /// The first slot of the token that names the same expert.
  uint32_t first_slot;
  /// Whether the slot names an expert that no earlier slot of the token does.
  bool counts;
  /// Masks of lanes: those that name the same expert, and those that have earlier tokens.
  uint32_t same_expert;
  uint32_t earlier_tokens;

  FERRY_DEVICE bool is_routed() const { return expert != NO_EXPERT; }
};

/// Reads top-k ids with one slot in each lane, for as many whole tokens as fit in a warp.
class SlotReader {
 public:
  FERRY_DEVICE SlotReader(IdTable ids, uint32_t topk, uint32_t experts)
      : ids_(ids),
        topk_(topk),
        experts_(experts),
        tokens_(kWarpSize / topk),
        token_(lane_index() / topk) {}

  FERRY_DEVICE uint32_t tokens_per_warp() const { return tokens_; }

  /// This lane's id among the tokens at the start of `tokens`, or -1.
  FERRY_DEVICE int64_t id(Range tokens) const { return exists(tokens) ? ids_[index(tokens)] : -1; }

  /// The warp compares the lanes' ids to fill in their `Slot`s. An id outside `wanted` counts as
  /// unrouted, which makes the comparison faster.
  FERRY_DEVICE Slot match(Range tokens, int64_t id, Range wanted) const {
    Slot slot = {.exists = exists(tokens), .token = tokens.begin + token_, .index = index(tokens)};
    slot.names_expert = static_cast<uint64_t>(id) < experts_;
    slot.out_of_range = id != -1 && !slot.names_expert;
    slot.expert = slot.names_expert && wanted.contains(id) ? static_cast<uint32_t>(id) : NO_EXPERT;
    slot.same_expert = __match_any_sync(kAllLanes, slot.expert);
    const uint32_t first_lane = token_ * topk_;
    slot.earlier_tokens = bits_below(first_lane);
    slot.first_slot = lowest_bit(slot.same_expert >> first_lane);
    slot.counts = slot.is_routed() && first_lane + slot.first_slot == lane_index();
    return slot;
  }

  FERRY_DEVICE Slot read(Range tokens) const { return match(tokens, id(tokens), {0, experts_}); }

  /// The warp calls `visit(slot)` in every lane, for all of `tokens` in order.
  template <class Visit>
  FERRY_DEVICE void for_each(Range tokens, Visit visit) const {
    for (; tokens.begin < tokens.end; tokens.begin += tokens_) visit(read(tokens));
  }

 private:
  FERRY_DEVICE bool exists(Range tokens) const {
    return token_ < tokens_ && tokens.begin + token_ < tokens.end;
  }

  FERRY_DEVICE uint64_t index(Range tokens) const {
    return uint64_t{tokens.begin} * topk_ + lane_index();
  }

  IdTable ids_;
  uint32_t topk_;
  uint32_t experts_;
  uint32_t tokens_;
  uint32_t token_;
};

/// Returns the position of the slot's token among its expert's tokens, or -1 if it has no expert.
/// `counter` has that expert's tokens so far, and is advanced. It must be in shared memory that
/// only this warp uses.
FERRY_DEVICE int32_t take_number(const Slot& slot, uint32_t* counter) {
  const uint32_t same_counter = slot.same_expert & __ballot_sync(kAllLanes, slot.counts);
  int32_t number = -1;
  if (slot.is_routed()) number = *counter + __popc(same_counter & slot.earlier_tokens);
  __syncwarp();
  if (lane_index() == lowest_bit(same_counter)) *counter = number + __popc(same_counter);
  __syncwarp();
  return number;
}

/// Whether `token`, which is one of the tile's, goes to the rank that the tile describes.
FERRY_DEVICE bool goes_there(Tile tile, uint32_t token) {
  return tile.bits >> token % TILE_TOKENS & 1;
}

/// How many tokens before `token` go to that rank.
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
