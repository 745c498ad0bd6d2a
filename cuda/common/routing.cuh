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
    return id_bytes == 8 ? at<int64_t>(data)[index] : at<int32_t>(data)[index];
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

FERRY_DEVICE ExpertSplit split_of(const LowLatencyDispatchArgs& args) {
  return {args.call.experts, args.ranks.value, args.experts_each};
}

/// What one lane knows of one slot of one token.
struct Slot {
  /// Whether the lane has a slot at all.
  bool exists;
  uint32_t token;
  /// Its place in the table.
  uint64_t index;
  bool names_expert;
  bool out_of_range;
  /// The id if it names an expert that is wanted, else `NO_EXPERT`.
  uint32_t expert;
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

  /// This lane's id among the tokens at the start of `tokens`, or -1.
  FERRY_DEVICE int64_t id(Range tokens) const { return exists(tokens) ? ids_[index(tokens)] : -1; }

  /// The warp makes sense of those ids. Slots that name none of `wanted` count as unrouted, which
  /// makes the matching faster.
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

/// Numbers each expert's tokens in order, as a warp reads them. `counter` is the lane's expert's,
/// in shared memory that is the warp's alone. A slot without an expert gets -1.
FERRY_DEVICE int32_t take_number(const Slot& slot, uint32_t* counter) {
  const uint32_t rivals = slot.same_expert & __ballot_sync(kAllLanes, slot.counts);
  int32_t number = -1;
  if (slot.is_routed()) number = *counter + __popc(rivals & slot.earlier_tokens);
  __syncwarp();
  if (lane_index() == lowest_bit(rivals)) *counter = number + __popc(rivals);
  __syncwarp();
  return number;
}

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
