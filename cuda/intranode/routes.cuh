// The source rank's half of planning: it numbers its tokens, and tells each peer which of them that
// peer will hold.
//
// A channel takes whole tiles of the rank's tokens. The first half of the eager buffer has
//
//   [channels]          this rank's own sent counts, for its other channels to read
//   [ranks][channels]   a message from each channel of each source rank
//
// A message has the channel's counts for the receiver, and then a route and a weight for each top-k
// slot of each token that goes there. A channel with more tiles than a message holds sends them in
// rounds.
#ifndef CUDA_INTRANODE_ROUTES_CUH_
#define CUDA_INTRANODE_ROUTES_CUH_

#include "cuda/intranode/eager.cuh"

namespace ferry {

/// The tiles that this channel takes, of a rank that has `tokens`.
FERRY_DEVICE Range channel_tiles(const PlanArgs& args, uint32_t tokens) {
  const uint32_t tiles = tokens / TILE_TOKENS + 1;
  return {tiles * blockIdx.x / args.channels, tiles * (blockIdx.x + 1) / args.channels};
}

FERRY_DEVICE ExpertSplit split_of(const PlanArgs& args) {
  return {args.plan.experts, args.peers.ranks, args.experts_each};
}

/// What an expert rank learns of one top-k slot of a token that it will hold.
struct alignas(8) SlotRoute {
  static constexpr uint16_t kElsewhere = 1 << 14, kRepeats = 1 << 15;

  /// The local expert, with `kRepeats` if an earlier slot names it too. Or else `kElsewhere`.
  uint16_t expert;
  /// The token, counted from the first of its round.
  uint16_t token;
  /// How many earlier tokens of the channel name that expert.
  uint32_t number;
};

/// The planning part of the eager buffer of one rank.
class RouteBuffer {
 public:
  FERRY_DEVICE RouteBuffer(const PlanArgs& args, const Channel& channel, uint32_t rank)
      : args_(args), start_(eager_buffer(args.peers, rank, channel.call.epoch)) {}

  /// The tokens that `channel` of this rank sends to each rank. They are followed by the complement
  /// of the flat index of its first id out of range, or 0.
  FERRY_DEVICE uint32_t* sent(uint32_t channel) const {
    return reinterpret_cast<uint32_t*>(start_) + channel * ceil_div(args_.peers.ranks + 1, 32) * 32;
  }

  /// How many tokens this channel of `source` has sent here, up to the end of the present round.
  FERRY_DEVICE uint32_t* round_end(uint32_t source) const {
    return reinterpret_cast<uint32_t*>(message(source, blockIdx.x));
  }

  /// The tokens that `channel` of `source` sends here in all, and then those for each local expert.
  FERRY_DEVICE uint32_t* counts(uint32_t source, uint32_t channel) const {
    return reinterpret_cast<uint32_t*>(message(source, channel)) + 1;
  }

  /// `[tokens of the round][topk]`, from this channel of `source`.
  FERRY_DEVICE SlotRoute* routes(uint32_t source) const {
    return reinterpret_cast<SlotRoute*>(message(source, blockIdx.x) + args_.counts_bytes);
  }

  FERRY_DEVICE float* weights(uint32_t source) const {
    return reinterpret_cast<float*>(routes(source) +
                                    args_.round_tiles * TILE_TOKENS * args_.plan.topk);
  }

 private:
  FERRY_DEVICE char* message(uint32_t source, uint32_t channel) const {
    return start_ + args_.messages_offset + (source * gridDim.x + channel) * args_.message_bytes;
  }

  const PlanArgs& args_;
  char* start_;
};

/// A block routes its channel's tokens a *span* of a few tiles at a time, with a top-k slot for
/// each thread. In shared memory each expert and each rank has a *column*: a bit for each token of
/// the span that goes there, and the count of earlier tokens that do. A token's number in a column
/// is then a few population counts, so no warp waits for another's tokens.
class Router {
 public:
  /// What a thread loads for its top-k slot.
  struct Choice {
    int64_t id = -1;
    float weight = 0;
  };

  FERRY_DEVICE Router(const PlanArgs& args, const Channel& channel, SharedMemory& shared)
      : args_(args),
        plan_(args.plan),
        channel_(channel),
        bits_(shared.take<uint32_t>(columns() * args.span_tiles)),
        before_(shared.take<uint32_t>(columns())),
        round_begin_(shared.take<uint32_t>(args.peers.ranks)),
        first_unrouted_(shared.take<uint32_t>(1)) {
    const uint32_t tokens_per_warp = kWarpSize / args.topk, in_warp = lane_index() / args.topk;
    slot_ = lane_index() - in_warp * plan_.topk;
    const uint32_t first_token = warp_index() * tokens_per_warp;
    offset_ = in_warp < tokens_per_warp ? first_token + in_warp : ~0u;
  }

  /// Forgets all tokens. A `__syncthreads` must follow.
  FERRY_DEVICE void reset() const {
    const uint32_t words = first_unrouted_ + 1 - bits_;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < words; i += blockDim.x) bits_[i] = 0;
  }

  /// Starts to load this thread's slot of the first span of `tiles`.
  FERRY_DEVICE Choice load(Range tiles) const {
    if (!has_slot(tiles)) return {};
    const uint32_t index = index_in(tiles);
    const float weight = args_.weights ? at<float>(args_.weights)[index] : 0;
    if (args_.topk_idx) return {IdTable{args_.topk_idx, args_.id_bytes}[index], weight};
    return {at<int16_t>(args_.ids)[index], weight};
  }

  /// The block numbers the tokens of `tiles`, whose first span `next` is loaded from. If it
  /// `records`, it writes the plan's tables about them. If it `sends`, they are a round, and it
  /// writes their routes to the peers.
  FERRY_DEVICE void route(Range tiles, Choice next, bool records, bool sends) const {
    const uint32_t round_first = tiles.begin * TILE_TOKENS;
#pragma unroll 1
    for (; tiles.begin < tiles.end; tiles.begin += args_.span_tiles) {
      const Choice choice = next;
      if (tiles.size() > args_.span_tiles) next = load({tiles.begin + args_.span_tiles, tiles.end});
      const bool exists = has_slot(tiles);
      const bool warp_has_tokens = __any_sync(kAllLanes, exists);
      Marked marked = {};
      if (warp_has_tokens) marked = mark(tiles, choice, exists, records);
      __syncthreads();
      if (sends && warp_has_tokens) {
        send(marked, exists, tiles.begin * TILE_TOKENS + offset_ - round_first);
      }
      if (records) record_tiles(tiles);
      __syncthreads();
      advance_columns();
      __syncthreads();
    }
  }

  /// Writes the channel's counts to the peers, once all of its tokens are numbered.
  FERRY_DEVICE void send_counts() const {
    const ExpertSplit split = split_of(args_);
    const uint32_t ranks = channel_.ranks();
#pragma unroll 1
    for (uint32_t order = warp_index(); order < ranks; order += warp_count()) {
      const uint32_t peer = channel_.peer_at(order);
      if (channel_.call.is_masked(peer)) continue;
      const Range experts = split.of(peer);
      uint32_t* counts = RouteBuffer(args_, channel_, peer).counts(channel_.rank(), blockIdx.x);
      // Zeros complete the last sector, which L2 would otherwise have to fetch from memory.
#pragma unroll 1
      for (uint32_t i = lane_index(); i < args_.counts_bytes / 4 - 1; i += kWarpSize) {
        counts[i] = i == 0                ? before_[rank_column(peer)]
                    : i <= experts.size() ? tokens_of(experts.begin + i - 1)
                                          : 0;
      }
    }
    // The last threads do this, since the first warps are busy above.
    if (const uint32_t i = blockDim.x - 1 - threadIdx.x; i <= (ranks | 7)) {
      RouteBuffer(args_, channel_, channel_.rank()).sent(blockIdx.x)[i] =
          i < ranks ? before_[rank_column(i)] : *first_unrouted_;
    }
  }

  /// Tells the peers where the round that was just routed ends.
  FERRY_DEVICE void end_round() const {
    const uint32_t peer = threadIdx.x;
    if (peer >= channel_.ranks() || channel_.call.is_masked(peer)) return;
    round_begin_[peer] = before_[rank_column(peer)];
    *RouteBuffer(args_, channel_, peer).round_end(channel_.rank()) = round_begin_[peer];
  }

 private:
  /// What a thread knows of its slot and token once they are marked in their columns.
  struct Marked {
    uint32_t expert;
    uint32_t expert_rank;
    /// Whether this is the one slot of the token that looks after its `expert_rank`.
    bool leads_rank;
    bool repeats;
    /// With a row per expert, it includes the weights of the later slots that repeat the expert.
    float weight;
  };

  FERRY_DEVICE uint32_t columns() const { return plan_.experts + args_.peers.ranks; }
  FERRY_DEVICE uint32_t rank_column(uint32_t rank) const { return plan_.experts + rank; }

  FERRY_DEVICE bool has_slot(Range tiles) const {
    return offset_ < min(tiles.size(), args_.span_tiles) * TILE_TOKENS &&
           tiles.begin * TILE_TOKENS + offset_ < plan_.tokens;
  }

  FERRY_DEVICE uint32_t index_in(Range tiles) const {
    return (tiles.begin * TILE_TOKENS + offset_) * plan_.topk + slot_;
  }

  /// If the caller has given its own counts, the first channel reports them all.
  FERRY_DEVICE uint32_t tokens_of(uint32_t expert) const {
    if (args_.follows_ids || !args_.tokens_per_expert) return before_[expert];
    return blockIdx.x == 0 ? at<uint32_t>(args_.tokens_per_expert)[expert] : 0;
  }

  FERRY_DEVICE uint32_t* word_of(uint32_t column) const {
    return &bits_[column * args_.span_tiles + offset_ / TILE_TOKENS];
  }

  /// Enters this thread's token in `column`. Returns false if another of its slots has done so.
  FERRY_DEVICE bool set_bit(uint32_t column) const {
    const uint32_t bit = 1u << offset_ % TILE_TOKENS;
    return !(atomicOr(word_of(column), bit) & bit);
  }

  /// How many of the channel's tokens before the span's token `offset` are in `column`.
  FERRY_DEVICE uint32_t number_in(uint32_t column, uint32_t offset) const {
    const uint32_t* bits = bits_ + column * args_.span_tiles;
    const uint32_t tile = offset / TILE_TOKENS;
    uint32_t number = before_[column] + __popc(bits[tile] & bits_below(offset % TILE_TOKENS));
#pragma unroll
    for (uint32_t earlier = 0; earlier < PLAN_SPAN_TILES - 1; ++earlier) {
      if (earlier < tile) number += __popc(bits[earlier]);
    }
    return number;
  }

  /// A warp finds where its tokens go, and sets their bits in those columns.
  FERRY_DEVICE Marked mark(Range tiles, Choice choice, bool exists, bool records) const {
    const Call& call = channel_.call;
    const bool names_expert = exists && static_cast<uint64_t>(choice.id) < plan_.experts;
    Marked own = {.expert = names_expert ? static_cast<uint32_t>(choice.id) : NO_EXPERT,
                  .weight = choice.weight};
    if (names_expert) own.expert_rank = split_of(args_).rank_of(own.expert);
    if (names_expert && call.is_masked(own.expert_rank)) [[unlikely]] {
      // A layout leaves such slots out, so this one was made before the rank was masked.
      if (!args_.topk_idx) call.fail(FAULT_STALE, own.expert_rank);
      own.expert = NO_EXPERT;
    }
    if (records && exists && args_.kept_ids)
      at<uint16_t>(args_.kept_ids)[index_in(tiles)] = own.expert;
    if (records && exists && args_.topk_idx) record_id(index_in(tiles), choice.id, own.expert);

    const bool is_routed = own.expert != NO_EXPERT, is_repeated = is_routed && !set_bit(own.expert);
    if (args_.follows_ids) {
      own.leads_rank = is_routed && set_bit(rank_column(own.expert_rank));
    } else if (exists) {
      mark_given_ranks(tiles.begin * TILE_TOKENS + offset_);
    }
    if (__any_sync(kAllLanes, is_repeated)) [[unlikely]]
      merge_repeats(own, choice.weight);
    return own;
  }

  /// A warp finds which slots repeat an expert, and adds their weights to those of the first.
  FERRY_DEVICE void merge_repeats(Marked& own, float own_weight) const {
#pragma unroll 1
    for (uint32_t slot = 0; slot < plan_.topk; ++slot) {
      const uint32_t lane = lane_index() - slot_ + slot;
      const float weight = __shfl_sync(kAllLanes, own_weight, lane);
      const uint32_t expert = __shfl_sync(kAllLanes, own.expert, lane);
      if (expert != own.expert || expert == NO_EXPERT) continue;
      own.repeats |= slot < slot_;
      if (slot > slot_ && plan_.slot_row) own.weight += weight;
    }
  }

  FERRY_DEVICE void record_id(uint32_t index, int64_t id, uint32_t expert) const {
    at<uint16_t>(args_.ids)[index] = expert;
    if (args_.token_copies.topk_idx) {
      IdTable{args_.token_copies.topk_idx, args_.id_bytes}.set(index, id);
    }
    if (id != -1 && static_cast<uint64_t>(id) >= plan_.experts) atomicMax(first_unrouted_, ~index);
  }

  /// Enters `token` in the columns of the ranks that the layout sends it to. Its slots share them
  /// out.
  FERRY_DEVICE void mark_given_ranks(uint32_t token) const {
    const TileTable tiles = {args_.tiles, channel_.ranks()};
#pragma unroll 1
    for (uint32_t rank = slot_; rank < channel_.ranks(); rank += plan_.topk) {
      if (!goes_there(tiles.tile(token, rank), token)) continue;
      if (!channel_.call.is_masked(rank) || channel_.call.fail(FAULT_STALE, rank)) {
        set_bit(rank_column(rank));
      }
    }
  }

  /// A warp writes each of its slots to each rank that the slot's token goes to.
  FERRY_DEVICE void send(const Marked& own, bool exists, uint32_t token_in_round) const {
    const SlotRoute elsewhere = {SlotRoute::kElsewhere, static_cast<uint16_t>(token_in_round), 0};
    SlotRoute here = elsewhere;
    if (own.expert != NO_EXPERT) {
      here.expert = (own.expert - split_of(args_).of(own.expert_rank).begin) |
                    (own.repeats ? SlotRoute::kRepeats : 0);
      here.number = number_in(own.expert, offset_);
    }
    // Each slot finds the token's place at one rank, and tells the token's other slots. If the
    // layout decides the ranks, there may be more of them than slots.
#pragma unroll 1
    for (uint32_t first = 0; first < (args_.follows_ids ? 1 : channel_.ranks());
         first += plan_.topk) {
      const uint32_t rank = args_.follows_ids ? own.expert_rank : first + slot_;
      const bool leads = args_.follows_ids
                             ? own.leads_rank
                             : exists && rank < channel_.ranks() &&
                                   *word_of(rank_column(rank)) >> offset_ % TILE_TOKENS & 1;
      uint32_t place = ~0u;
      if (leads) place = rank << 16 | (number_in(rank_column(rank), offset_) - round_begin_[rank]);
#pragma unroll 4
      for (uint32_t slot = 0; slot < plan_.topk; ++slot) {
        const uint32_t its = __shfl_sync(kAllLanes, place, lane_index() - slot_ + slot);
        if (its == ~0u || !exists) continue;
        const uint32_t peer = its >> 16, index = (its & 0xffff) * plan_.topk + slot_;
        const RouteBuffer theirs(args_, channel_, peer);
        theirs.routes(channel_.rank())[index] = peer == own.expert_rank ? here : elsewhere;
        if (args_.weights) theirs.weights(channel_.rank())[index] = own.weight;
      }
    }
  }

  /// Writes the span's tiles. Their counts begin with this channel, and are completed later.
  FERRY_DEVICE void record_tiles(Range tiles) const {
    // The last threads do this, since the first have tokens to send.
    const uint32_t thread = blockDim.x - 1 - threadIdx.x;
    const uint32_t tile = thread / MAX_NODE_RANKS, rank = thread % MAX_NODE_RANKS;
    if (tile >= min(tiles.size(), args_.span_tiles) || rank >= channel_.ranks()) return;
    at<Tile>(plan_.tiles)[(tiles.begin + tile) * channel_.ranks() + rank] = {
        bits_[rank_column(rank) * args_.span_tiles + tile],
        number_in(rank_column(rank), tile * TILE_TOKENS)};
  }

  /// Adds the span's tokens to each column's count, and clears its bits.
  FERRY_DEVICE void advance_columns() const {
#pragma unroll 1
    for (uint32_t column = threadIdx.x; column < columns(); column += blockDim.x) {
      uint32_t* bits = bits_ + column * args_.span_tiles;
      uint32_t count = before_[column];
#pragma unroll
      for (uint32_t tile = 0; tile < PLAN_SPAN_TILES; ++tile) {
        if (tile < args_.span_tiles) count += __popc(bits[tile]), bits[tile] = 0;
      }
      before_[column] = count;
    }
  }

  const PlanArgs& args_;
  const PlanView& plan_;
  const Channel channel_;
  uint32_t* bits_;
  uint32_t* before_;
  /// By rank: the channel's tokens that went there in earlier rounds.
  uint32_t* round_begin_;
  uint32_t* first_unrouted_;
  /// This thread's top-k slot, and its token's index in a span.
  uint32_t slot_;
  uint32_t offset_;
};

}  // namespace ferry

#endif  // CUDA_INTRANODE_ROUTES_CUH_
