// Combine. A token's owner sums one share from each holder, in rank order. It reads a share in
// place if the holder's rows are lent, and otherwise from the holder's ring.
//
// The warps of a block are:
//
//   token reducers   sum the shares of this rank's tokens
//   share reducers   sum and weigh this rank's rows for a token into its owner's ring
//   pushers          copy rows that are shares as they stand into their owners' rings
//   two more         keep the rings' signals
#include <type_traits>

#include "cuda/intranode/rings.cuh"

namespace ferry {
namespace {

/// For rows that need no wait, and are read only this once.
template <class Reducer>
FERRY_DEVICE bool push_at_hand(Reducer& reducer, bool has, const Summand& summand,
                               const char* row) {
  return reducer.push(has, summand, row, ptx::evict_first(), [] { return true; });
}

class Combiner {
 public:
  FERRY_DEVICE explicit Combiner(const CombineArgs& args)
      : args_(args), plan_(args.plan), channel_(args.peers, args.signature) {
    SharedMemory shared;
    buffers_ = shared.take<char>(pusher_offset(args.pushers) + (args.adders == 0 ? LONE_BYTES : 0));
    stages_ = shared.take<Stage>(reducer_stages() + args.pushers);
    states_ = shared.take<PeerRings>(channel_.ranks());
  }

  FERRY_DEVICE void run() const {
    for (uint32_t stage = threadIdx.x; stage < reducer_stages(); stage += blockDim.x) {
      Pipeline::prepare(stages_[stage], max(args_.adders, 1u));
    }
    ptx::await_previous_kernel();
    if (enter() && channel_.peers_are_waiting(play_role())) channel_.take_step(1);
  }

 private:
  FERRY_DEVICE uint32_t reducer_stages() const {
    return (args_.token_reducers + args_.partial_reducers) * args_.stages;
  }

  /// Where a pusher's buffers begin, after those of the reducers.
  FERRY_DEVICE uint32_t pusher_offset(uint32_t pusher) const {
    return reducer_stages() * args_.stage_bytes + pusher * args_.pushed_chunks * args_.chunk_bytes;
  }

  FERRY_DEVICE const Divisor& chunks() const { return args_.chunks_per_row; }
  FERRY_DEVICE Rings rings() const { return Rings(channel_, args_, states_); }

  FERRY_DEVICE uint32_t bytes_from(uint32_t offset) const {
    return min(args_.chunk_bytes, args_.row_bytes - offset);
  }

  FERRY_DEVICE char* place(Address rows, uint32_t row, uint32_t offset) const {
    return at<char>(rows) + uint64_t{row} * args_.row_bytes + offset;
  }

  FERRY_DEVICE bool enter() const {
    const auto describe = [&](uint32_t peer, Descriptor& ours) {
      describe_sent(ours, {plan_.tiles, channel_.ranks()}, plan_.tokens, peer);
      ours.held_begin = held_begin(plan_, peer);
      ours.rows_offset = args_.input_offset;
    };
    const auto meet = [&](uint32_t peer, const Descriptor& ours, const Descriptor& theirs) {
      const bool own_rows = peer == channel_.rank() && args_.partial_reducers == 0;
      const bool reads = own_rows || theirs.rows_offset, pushes = !own_rows && !ours.rows_offset;
      const uint32_t rows_in = ours.sent_end - ours.sent_begin;
      const uint32_t rows_out = pushes ? theirs.sent_end - theirs.sent_begin : 0;
      const Address input = own_rows ? args_.input : args_.peers.windows[peer] + theirs.rows_offset;
      states_[peer] = {.rows = reads ? place(input, theirs.held_begin, 0) : nullptr,
                       .first_position = ours.sent_begin,
                       .expected = reads ? 0 : rows_in * chunks().value,
                       .first_row = ours.held_begin + theirs.sent_begin,
                       .owed = rows_out * chunks().value,
                       .allowed = min(rows_out * chunks().value, rings().depth())};
      channel_.call.count_traffic(peer, uint64_t{rows_out} * args_.row_bytes,
                                  reads ? uint64_t{rows_in} * args_.row_bytes : 0);
    };
    return channel_.enter(plan_.header, describe, meet);
  }

  FERRY_DEVICE bool play_role() const {
    const uint32_t warp = warp_index(), team = 1 + args_.adders;
    const bool has_rings = largest_over_peers(
        channel_, [&](uint32_t peer) { return states_[peer].expected | states_[peer].owed; });
    if (has_rings && warp == COMBINE_WARPS - 1) return rings().watch_peers();
    // With lent rows every warp may be in a reducer. If a peer's are not lent, the last gives way.
    const uint32_t token_reducers = min(args_.token_reducers, (COMBINE_WARPS - has_rings) / team);
    const uint32_t reducers = token_reducers + args_.partial_reducers;

    if (warp < reducers * team) {
      // Neighbouring warps run on different schedulers, so this spreads the adders evenly.
      const uint32_t index = warp % reducers, role = warp / reducers, first = index * args_.stages;
      char* buffers = buffers_ + first * args_.stage_bytes;
      const auto load = [&](auto& reducer) {
        return index < token_reducers ? load_tokens(reducer, index, token_reducers, has_rings)
                                      : load_partial_sums(reducer, index);
      };
      if (args_.adders == 0) {
        return with_real_type(args_.element_type, [&]<class Type>(Type) {
          LoneReducer<Type> reducer(channel_.call, &stages_[first].full, buffers, args_.stages,
                                    args_.stage_bytes);
          return load(reducer);
        });
      }
      Pipeline pipeline(channel_.call, stages_ + first, buffers, args_.stages, args_.stage_bytes);
      if (role > 0) {
        return with_real_type(args_.element_type, [&]<class Type>(Type) {
          return pipeline.add<Type>(role - 1, args_.adders);
        });
      }
      const bool ok = load(pipeline);
      pipeline.close();
      return ok;
    }
    if (const uint32_t pusher = warp - reducers * team; pusher < args_.pushers) {
      return push_rows(pusher);
    }
    return warp != COMBINE_WARPS - 2 || rings().announce_stores();
  }

  /// Reducers take the pieces of this channel's tokens in turn. Lane `l` follows the holders `l`
  /// and `l + 32`.
  template <class Reducer>
  FERRY_DEVICE bool load_tokens(Reducer& reducer, uint32_t index, uint32_t reducers,
                                bool has_rings) const {
    // Pushed pieces are held in L2 until this load lets go of them, and the other rows make way.
    // Without pushers, that policy only slows the loads down.
    const bool makes_way = has_rings && args_.partial_reducers == 0;
    const ptx::Policy policy = makes_way ? ptx::evict_first() : ptx::evict_normal();
    const Range tokens = channel_tokens(plan_.tokens);
    const TileTable table = {plan_.tiles, channel_.ranks()};
    const uint32_t lane = lane_index(), chunks = this->chunks().value;
    Tile low = {}, high = {};
    uint32_t loaded_tile = ~0u;
    for (uint32_t unit = index; unit < tokens.size() * chunks; unit += reducers) {
      const uint32_t token = tokens.begin + unit / this->chunks(), chunk = unit % this->chunks();
      if (token / TILE_TOKENS != loaded_tile) {
        loaded_tile = token / TILE_TOKENS;
        if (lane < channel_.ranks()) low = table.tile(token, lane);
        if (lane + kWarpSize < channel_.ranks()) high = table.tile(token, lane + kWarpSize);
      }
      const uint32_t offset = chunk * args_.chunk_bytes;
      Summand summand = {.bytes = static_cast<uint16_t>(bytes_from(offset)), .has_row = true};
      if (std::is_same_v<Reducer, Pipeline> && (args_.bias[0] | args_.bias[1])) {
        const Address bias = lane == 0 ? args_.bias[0] : lane == 1 ? args_.bias[1] : 0;
        if (!push_at_hand(reducer, bias, summand, place(bias, token, offset))) return false;
      }

      const uint32_t expert_rank = expert_rank_of_lane(token, low, high);
      const uint32_t low_position = __shfl_sync(kAllLanes, position_in(low, token), expert_rank);
      const uint32_t high_position = __shfl_sync(kAllLanes, position_in(high, token), expert_rank);
      const uint32_t position = expert_rank < kWarpSize ? low_position : high_position;
      summand.has_row = expert_rank != NO_ROUTE;
      // A token without holders has one term, of zeros.
      const uint32_t terms = max(__ballot_sync(kAllLanes, summand.has_row), 1u);
      if (terms >> lane == 1) summand.output = place(args_.output, token, offset);

      PeerRings& state = states_[summand.has_row ? expert_rank : 0];
      const uint32_t sequence = (position - state.first_position) * chunks + chunk;
      const bool in_ring = summand.has_row && !state.rows;
      if (in_ring) summand.loaded = state.consumed.notice(sequence);
      const char* row = in_ring ? rings().slot(channel_.rank(), expert_rank, sequence)
                                : place(reinterpret_cast<Address>(state.rows), position, offset);
      if (!reducer.push(terms >> lane & 1, summand, row, policy,
                        [&] { return !in_ring || rings().has_arrived(expert_rank, sequence); })) {
        return false;
      }
    }
    return true;
  }

  /// Deals a token's holders to the lanes in the order of their terms. The rest get `NO_ROUTE`.
  FERRY_DEVICE uint32_t expert_rank_of_lane(uint32_t token, Tile low, Tile high) const {
    const uint32_t lane = lane_index();
    if (args_.sent_ids) {
      const uint32_t expert_rank = expert_rank_of_slot(args_, token);
      return is_last_slot(expert_rank) ? expert_rank : NO_ROUTE;
    }
    if (channel_.ranks() <= kWarpSize) return goes_there(low, token) ? lane : NO_ROUTE;
    const uint32_t lows = __ballot_sync(kAllLanes, goes_there(low, token));
    const uint32_t highs = __ballot_sync(kAllLanes, goes_there(high, token));
    const bool is_low = lane < __popc(lows);
    const uint32_t bit = __fns(is_low ? lows : highs, 0, lane + 1 - (is_low ? 0 : __popc(lows)));
    return bit < kWarpSize ? bit + (is_low ? 0 : kWarpSize) : NO_ROUTE;
  }

  /// Lane `k` follows slot `k` of the held token.
  template <class Reducer>
  FERRY_DEVICE bool load_partial_sums(Reducer& reducer, uint32_t index) const {
    bool ok = true;
    for (Claim claim = {channel_.peer_at(index % channel_.ranks())};
         (claim = rings().await_claim(wrap(claim.owner + 1, channel_.ranks()), 1, ok));) {
      PeerRings& state = states_[claim.owner];
      const uint32_t held = state.first_row + claim.chunk / chunks();
      const uint32_t offset = claim.chunk % chunks() * args_.chunk_bytes;
      const int32_t row = output_index(plan_, held);
      Summand summand = {.bytes = static_cast<uint16_t>(bytes_from(offset)), .has_row = true};
      if (row >= 0 && args_.weights) summand.weight = at<float>(args_.weights)[row];
      if (__ballot_sync(kAllLanes, row >= 0) >> lane_index() == 1) {
        summand.output = rings().slot(claim.owner, channel_.rank(), claim.chunk);
        summand.stored = state.stored.notice(claim.chunk);
      }
      if (!push_at_hand(reducer, row >= 0, summand, place(args_.input, row, offset))) return false;
    }
    return ok;
  }

  /// The next pieces, if any can be claimed, load while the store of the last ones completes.
  FERRY_DEVICE bool push_rows(uint32_t pusher) const {
    const uint32_t most = args_.pushed_chunks;
    uint64_t* loaded = &stages_[reducer_stages() + pusher].full;
    Mover::prepare(loaded);
    Mover mover(channel_.call, buffers_ + pusher_offset(pusher), most * args_.chunk_bytes, loaded);
    bool ok = true;
    uint32_t first = channel_.peer_at(pusher % channel_.ranks());
    for (Claim sent;;) {
      const Claim claim =
          sent ? rings().try_claim(first, most) : rings().await_claim(first, most, ok);
      const uint32_t offset = claim.chunk % chunks() * args_.chunk_bytes;
      const uint32_t bytes = claim.count * bytes_from(offset);
      if (claim) {
        const uint32_t row = states_[claim.owner].first_row + claim.chunk / chunks();
        mover.load(place(args_.input, row, offset), bytes, ptx::evict_first());
      }
      if (sent) {
        mover.drain();
        if (lane_index() == 0) states_[sent.owner].stored.finish(sent.chunk, sent.count);
      } else if (!claim) {
        return ok;
      }
      if ((sent = claim)) {
        char* slot = rings().slot(claim.owner, channel_.rank(), claim.chunk);
        mover.await_load();
        mover.store(lane_index() == 0 ? slot : nullptr, bytes, ptx::evict_last());
        first = wrap(claim.owner + 1, channel_.ranks());
      }
    }
  }

  const CombineArgs& args_;
  const PlanView& plan_;
  const Channel channel_;
  char* buffers_;
  Stage* stages_;
  PeerRings* states_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(COMBINE_WARPS* kWarpSize, 1)
    ferry_combine(const __grid_constant__ CombineArgs args) {
  Combiner(args).run();
}

}  // namespace ferry
