// Combine. A token's owner sums one share from each holder, in rank order. It reads a share in
// place if the holder's rows are lent, and otherwise from the holder's ring.
//
// The warps of a block, in order:
//
//   token reducers   sum the shares of this rank's tokens
//   share reducers   sum and weigh this rank's rows for a token into its owner's ring
//   pushers          copy rows that are shares as they stand into their owners' rings
//   two more         keep the rings' signals
#include "cuda/intranode/rings.cuh"

namespace ferry {
namespace {

class Combiner {
 public:
  FERRY_DEVICE explicit Combiner(const CombineArgs& args)
      : args_(args), plan_(args.plan), channel_(args.peers, args.terms) {
    SharedMemory shared;
    buffers_ = shared.take<char>((reducer_stages() + args.pushers) * args.piece_bytes);
    stages_ = shared.take<Stage>(reducer_stages() + args.pushers);
    links_ = shared.take<Link>(channel_.ranks());
  }

  FERRY_DEVICE void run() const {
    for (uint32_t stage = threadIdx.x; stage < reducer_stages(); stage += blockDim.x) {
      Pipeline::prepare(stages_[stage], args_.adders);
    }
    if (enter() && channel_.peers_are_waiting(play_role())) channel_.take_step(1);
  }

 private:
  FERRY_DEVICE uint32_t reducer_stages() const {
    return (args_.token_reducers + args_.share_reducers) * args_.stages;
  }

  FERRY_DEVICE uint32_t pieces() const { return ceil_div(args_.row_bytes, args_.piece_bytes); }
  FERRY_DEVICE Rings rings() const { return Rings(channel_, args_, links_); }

  FERRY_DEVICE uint32_t bytes_from(uint32_t offset) const {
    return min(args_.piece_bytes, args_.row_bytes - offset);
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
      const bool own_rows = peer == channel_.rank() && args_.share_reducers == 0;
      const bool reads = own_rows || theirs.rows_offset, pushes = !own_rows && !ours.rows_offset;
      const uint32_t rows_in = ours.sent_end - ours.sent_begin;
      const uint32_t rows_out = pushes ? theirs.sent_end - theirs.sent_begin : 0;
      const Address input = own_rows ? args_.input : args_.peers.windows[peer] + theirs.rows_offset;
      links_[peer] = {.rows = reads ? place(input, theirs.held_begin, 0) : nullptr,
                      .first_position = ours.sent_begin,
                      .expected = reads ? 0 : rows_in * pieces(),
                      .first_row = ours.held_begin + theirs.sent_begin,
                      .owed = rows_out * pieces(),
                      .allowed = min(rows_out * pieces(), args_.ring_depth)};
      channel_.call.count_traffic(peer, uint64_t{rows_out} * args_.row_bytes,
                                  reads ? uint64_t{rows_in} * args_.row_bytes : 0);
    };
    return channel_.enter(plan_.header, describe, meet);
  }

  FERRY_DEVICE bool play_role() const {
    const uint32_t warp = warp_index(), team = 1 + args_.adders;
    const bool has_rings = largest_over_peers(
        channel_, [&](uint32_t peer) { return links_[peer].expected | links_[peer].owed; });
    if (has_rings && warp == COMBINE_WARPS - 1) return rings().watch_peers();
    // With lent rows every warp may be in a reducer. If a peer's are not lent, the last gives way.
    const uint32_t token_reducers = min(args_.token_reducers, (COMBINE_WARPS - has_rings) / team);
    const uint32_t reducers = token_reducers + args_.share_reducers;
    const uint32_t reducer = warp / team, role = warp % team;

    if (reducer < reducers) {
      const uint32_t first = reducer * args_.stages;
      Pipeline pipeline(channel_.call, stages_ + first, buffers_ + first * args_.piece_bytes,
                        args_.stages, args_.piece_bytes);
      if (role > 0) {
        return with_real_type(args_.element_type, [&]<class Type>(Type) {
          return pipeline.add<Type>(role - 1, args_.adders);
        });
      }
      const bool ok = reducer < token_reducers ? load_tokens(pipeline, reducer, token_reducers)
                                               : load_shares(pipeline, reducer);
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
  FERRY_DEVICE bool load_tokens(Pipeline& pipeline, uint32_t reducer, uint32_t reducers) const {
    const Range tokens = channel_tokens(plan_.tokens);
    const TileTable table = {plan_.tiles, channel_.ranks()};
    const uint32_t lane = lane_index(), pieces = this->pieces();
    Tile low = {}, high = {};
    uint32_t loaded_tile = ~0u;
    for (uint32_t unit = reducer; unit < tokens.size() * pieces; unit += reducers) {
      const uint32_t token = tokens.begin + unit / pieces, piece = unit % pieces;
      if (token / TILE_TOKENS != loaded_tile) {
        loaded_tile = token / TILE_TOKENS;
        if (lane < channel_.ranks()) low = table.tile(token, lane);
        if (lane + kWarpSize < channel_.ranks()) high = table.tile(token, lane + kWarpSize);
      }
      uint64_t holders = __ballot_sync(kAllLanes, goes_there(low, token)) |
                         uint64_t{__ballot_sync(kAllLanes, goes_there(high, token))} << kWarpSize;
      // In slot order, the bits stand for slots.
      const uint32_t of_slot = args_.sent_ids ? holder_of_slot(args_, token) : 0;
      if (args_.sent_ids) holders = __ballot_sync(kAllLanes, is_last_slot(of_slot));
      const uint32_t low_position = position_in(low, token);
      const uint32_t high_position = position_in(high, token);
      const uint32_t offset = piece * args_.piece_bytes;
      char* const output = place(args_.output, token, offset);
      Summand summand = {.bytes = static_cast<uint16_t>(bytes_from(offset)), .has_row = true};

#pragma unroll 1
      for (const Address bias : args_.bias) {
        if (bias && !pipeline.push(summand, place(bias, token, offset), ptx::evict_first())) {
          return false;
        }
      }
      summand.has_row = holders != 0;
      do {
        const char* row = nullptr;
        summand.loaded = {};
        if (holders) {
          uint32_t holder = __ffsll(holders) - 1;
          if (args_.sent_ids) holder = __shfl_sync(kAllLanes, of_slot, holder);
          holders &= holders - 1;
          const uint32_t position =
              __shfl_sync(kAllLanes, holder < kWarpSize ? low_position : high_position, holder);
          Link& link = links_[holder];
          if (link.rows) {
            row = place(reinterpret_cast<Address>(link.rows), position, offset);
          } else {
            const uint32_t sequence = (position - link.first_position) * pieces + piece;
            row = rings().slot(channel_.rank(), holder, sequence);
            summand.loaded = link.consumed.notice(sequence);
            if (!rings().await_arrival(holder, sequence)) return false;
          }
        }
        if (!holders) summand.output = output;
        if (!pipeline.push(summand, row,
                           summand.loaded ? ptx::evict_normal() : ptx::evict_first())) {
          return false;
        }
      } while (holders);
    }
    return true;
  }

  /// Lane `k` follows slot `k` of the held token.
  FERRY_DEVICE bool load_shares(Pipeline& pipeline, uint32_t reducer) const {
    bool ok = true;
    for (Claim claim = {channel_.peer_at(reducer % channel_.ranks())};
         (claim = rings().await_claim(wrap(claim.owner + 1, channel_.ranks()), ok));) {
      Link& link = links_[claim.owner];
      const uint32_t held = link.first_row + claim.piece / pieces();
      const uint32_t offset = claim.piece % pieces() * args_.piece_bytes;
      const int32_t row = output_index(plan_, held);
      const float weight = row >= 0 && args_.weights ? __ldg(at<float>(args_.weights) + row) : 1;
      for (uint32_t slots = __ballot_sync(kAllLanes, row >= 0); slots;) {
        const uint32_t slot = lowest_bit(slots);
        slots &= slots - 1;
        Summand summand = {.weight = __shfl_sync(kAllLanes, weight, slot),
                           .bytes = static_cast<uint16_t>(bytes_from(offset)),
                           .has_row = true};
        if (!slots) {
          summand.output = rings().slot(claim.owner, channel_.rank(), claim.piece);
          summand.stored = link.stored.notice(claim.piece);
        }
        const char* from = place(args_.input, __shfl_sync(kAllLanes, row, slot), offset);
        if (!pipeline.push(summand, from, ptx::evict_first())) return false;
      }
    }
    return ok;
  }

  /// The next piece, if one can be claimed, loads while the store of the last one completes.
  FERRY_DEVICE bool push_rows(uint32_t pusher) const {
    const uint32_t buffer = reducer_stages() + pusher;
    Mover::prepare(&stages_[buffer].full);
    Mover mover(channel_.call, buffers_ + buffer * args_.piece_bytes, args_.piece_bytes,
                &stages_[buffer].full);
    bool ok = true;
    uint32_t first = channel_.peer_at(pusher % channel_.ranks());
    for (Claim sent;;) {
      const Claim claim = sent ? rings().try_claim(first) : rings().await_claim(first, ok);
      const uint32_t offset = claim.piece % pieces() * args_.piece_bytes;
      if (claim) {
        const uint32_t row = links_[claim.owner].first_row + claim.piece / pieces();
        mover.load(place(args_.input, row, offset), bytes_from(offset), ptx::evict_first());
      }
      if (sent) {
        mover.drain();
        if (lane_index() == 0) links_[sent.owner].stored.notice(sent.piece).give();
      } else if (!claim) {
        return ok;
      }
      if ((sent = claim)) {
        char* slot = rings().slot(claim.owner, channel_.rank(), claim.piece);
        mover.await_load();
        mover.store(lane_index() == 0 ? slot : nullptr, bytes_from(offset), ptx::evict_normal());
        first = wrap(claim.owner + 1, channel_.ranks());
      }
    }
  }

  const CombineArgs& args_;
  const PlanView& plan_;
  const Channel channel_;
  char* buffers_;
  Stage* stages_;
  Link* links_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(COMBINE_WARPS* kWarpSize, 1)
    ferry_combine(const __grid_constant__ CombineArgs args) {
  Combiner(args).run();
}

}  // namespace ferry
