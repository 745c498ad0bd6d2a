// The ring buffers through which combine returns the partial sums that a source rank cannot read in
// place. In this file a slot is always a ring slot.
//
// A source rank's staging has a ring for each channel and expert rank. The expert rank writes chunk
// `n` of a call to slot `n % depth`, and raises `Mailbox::filled` in the source's window. The
// source loads the chunk, and raises `Mailbox::freed` in the expert rank's window, which may then
// reuse the slot.
//
// If rows return singly, all expert ranks share one ring instead. Its entry `n % depth` is for
// chunk `n` of the source's own tokens, and has a slot for each of the token's top-k slots. An
// expert rank still counts one chunk for each token that it holds. The source works out how many of
// those fit the free entries, and sends it that number in `Mailbox::freed`.
//
// Many warps fill and empty a ring, in any order, and set a bit in shared memory for each chunk.
// Two signalling warps turn those bits into the counts for the peer. So only they touch signals in
// global memory, and one fence publishes the stores of all.
//
// A warp claims a chunk only once its slot is free. No warp therefore waits while it holds
// something that another needs, and the rings cannot deadlock at any depth. The exception is an
// *early* claim, of the one chunk after the free slots, which lets a pusher make a partial sum
// while the ring is full. That is safe as long as some pushers never claim early.
#ifndef CUDA_INTRANODE_RINGS_CUH_
#define CUDA_INTRANODE_RINGS_CUH_

#include "cuda/common/reducer.cuh"
#include "cuda/intranode/channel.cuh"
#include "cuda/intranode/terms.cuh"

namespace ferry {

/// Tracks chunks that finish out of order, at most 32 apart. All chunks before `count` have
/// finished, and bit `n % 32` of `bits` is set if a later chunk `n` has.
struct Progress {
  uint32_t bits;
  uint32_t count;

  FERRY_DEVICE DoneFlag flag(uint32_t chunk) { return DoneFlag(&bits, chunk); }

  /// Marks `chunks` consecutive chunks as finished.
  FERRY_DEVICE void finish(uint32_t first, uint32_t chunks) {
    const uint32_t run = ~0u >> (32 - chunks);
    ptx::or_release_shared(&bits, __funnelshift_l(run, run, first));
  }

  /// Extends `count` over the finished chunks that follow it, and returns whether there were any.
  /// Only one thread may call it.
  FERRY_DEVICE bool advance() {
    const uint32_t set = ptx::load_acquire_shared(&bits);
    const uint32_t ahead = __funnelshift_r(set, set, count);
    const uint32_t run = ahead & ~(ahead + 1);
    if (run == 0) return false;
    atomicAnd(&bits, ~__funnelshift_l(run, run, count));
    count += __popc(run);
    return true;
  }
};

/// The state, in shared memory, of a channel's two rings with one peer: one in each direction.
/// Counts are in chunks.
struct PeerRings {
  /// The peer as an expert rank: its rows for this rank if they can be read in place, else null.
  const char* rows;
  /// How many of those rows belong to earlier channels.
  uint32_t first_position;
  /// The chunks that it will put into its ring here, those that it has, and those loaded from
  /// there.
  uint32_t expected;
  uint32_t arrived;
  Progress consumed;

  /// The peer as a source rank: the first held row that this channel returns to it.
  uint32_t first_row;
  /// The first of its tokens that belongs to this channel.
  uint32_t first_token;
  /// The chunks to return in all, how many of them the ring has had room for so far, those that
  /// warps have claimed, and those that they have stored.
  uint32_t to_send;
  uint32_t allowed;
  uint32_t claimed;
  Progress stored;

  /// If rows return singly, `consumed` of the rank's own entry tracks the shared ring, and this is
  /// its count as other warps may read it.
  uint32_t freed_entries;
};
static_assert(sizeof(PeerRings) <= PEER_STATE_BYTES);

/// The `count` chunks from `chunk` on, in consecutive slots, that one warp has claimed and must
/// return to `source`. It is false if the warp got none.
struct Claim {
  static constexpr uint32_t kNobody = MAX_NODE_RANKS;
  uint32_t source = kNobody;
  uint32_t chunk = 0;
  uint32_t count = 0;

  FERRY_DEVICE explicit operator bool() const { return source != kNobody; }
};

class Rings {
 public:
  FERRY_DEVICE Rings(const Channel& channel, const CombineArgs& args, PeerRings* states)
      : channel_(channel), args_(args), states_(states) {}

  FERRY_DEVICE uint32_t depth() const { return args_.ring_depth.value; }

  /// The slot for `chunk` in the ring from `expert_rank` to `source`.
  FERRY_DEVICE char* slot(uint32_t source, uint32_t expert_rank, uint32_t chunk) const {
    return channel_.staging(source, expert_rank * depth() + slot_index(chunk),
                            channel_.ranks() * depth(), args_.chunk_bytes);
  }

  /// The same if rows return singly: the slot for a top-k slot of chunk `unit` of the channel's
  /// tokens on `source`.
  FERRY_DEVICE char* single_slot(uint32_t source, uint32_t unit, uint32_t topk_slot) const {
    const uint32_t topk = args_.plan.topk;
    return channel_.staging(source, slot_index(unit) * topk + topk_slot, depth() * topk,
                            args_.chunk_bytes);
  }

  /// The warp waits until it may mark `unit` as consumed. A token that went nowhere waits for no
  /// peer, and could otherwise get further ahead than `Progress` tracks.
  FERRY_DEVICE bool await_entry(uint32_t unit) const {
    return await_block(channel_.call, [&] {
      return unit - ptx::load_acquire_shared(&own().freed_entries) < MAX_RING_DEPTH;
    });
  }

  FERRY_DEVICE DoneFlag entry_flag(uint32_t unit) const { return own().consumed.flag(unit); }

  /// The warp claims up to `most` chunks whose slots are free. It tries the source ranks in order,
  /// starting at `first`. If it `is_early`, the last of them may be one whose slot is not yet free,
  /// so it must `await_slot` for each.
  FERRY_DEVICE Claim try_claim(uint32_t first, uint32_t most, bool is_early = false) const {
    for (uint32_t base = 0; base < channel_.ranks(); base += kWarpSize) {
      const bool looks = base + lane_index() < channel_.ranks();
      const uint32_t source = looks ? wrap(first + base + lane_index(), channel_.ranks()) : 0;
      PeerRings& state = states_[source];
      const uint32_t chunk = ptx::load_acquire_shared(&state.claimed);
      const uint32_t allowed =
          looks ? min(ptx::load_acquire_shared(&state.allowed) + is_early, state.to_send) : 0;
      for (uint32_t lanes = __ballot_sync(kAllLanes, chunk < allowed); lanes; lanes &= lanes - 1) {
        const uint32_t lane = lowest_bit(lanes);
        const uint32_t count = min(min(most, allowed - chunk), depth() - slot_index(chunk));
        const bool won =
            lane_index() == lane && atomicCAS(&state.claimed, chunk, chunk + count) == chunk;
        if (__any_sync(kAllLanes, won)) {
          __syncwarp();
          const auto of_winner = [&](uint32_t value) {
            return __shfl_sync(kAllLanes, value, lane);
          };
          return {of_winner(source), of_winner(chunk), of_winner(count)};
        }
      }
    }
    return {};
  }

  /// The warp waits for a claim. It gets none if all chunks are claimed, or if the wait gives up,
  /// which clears `ok`.
  FERRY_DEVICE Claim await_claim(uint32_t first, uint32_t most, bool& ok,
                                 bool is_early = false) const {
    Claim claim;
    uint32_t last_unclaimed = 0;
    for (SpinTimeout spin; !(claim = try_claim(first, most, is_early));) {
      uint32_t unclaimed = 0;
#pragma unroll 1
      for (uint32_t peer = lane_index(); peer < channel_.ranks(); peer += kWarpSize) {
        unclaimed += states_[peer].to_send - ptx::load_acquire_shared(&states_[peer].claimed);
      }
      if (!__any_sync(kAllLanes, unclaimed)) break;
      // Other warps may win every claim of a long call, which is progress and not a stall.
      if (__any_sync(kAllLanes, unclaimed != last_unclaimed)) spin.restart();
      last_unclaimed = unclaimed;
      if (!(ok = __all_sync(kAllLanes, spin.waits_for_block(channel_.call)))) break;
      __nanosleep(kBackoffNs);
    }
    return claim;
  }

  /// The warp waits until the slot of a chunk that it has claimed is free.
  FERRY_DEVICE bool await_slot(uint32_t source, uint32_t chunk) const {
    return await_block(channel_.call, [&] {
      if (ptx::load_acquire_shared(&states_[source].allowed) > chunk) return true;
      __nanosleep(kBackoffNs);
      return false;
    });
  }

  FERRY_DEVICE bool has_arrived(uint32_t expert_rank, uint32_t chunk) const {
    return ptx::load_acquire_shared(&states_[expert_rank].arrived) > chunk;
  }

  /// The main loop of the signalling warp that tells source ranks which chunks are stored.
  FERRY_DEVICE bool announce_stores() const {
    while (any_peer([](PeerRings& state) { return state.stored.count < state.to_send; })) {
      uint32_t advanced = 0;
      const bool ok = await_block(channel_.call, [&] {
        for (uint32_t source = lane_index(); source < channel_.ranks(); source += kWarpSize) {
          advanced |= states_[source].stored.advance() << source / kWarpSize;
        }
        if (__any_sync(kAllLanes, advanced)) return true;
        __nanosleep(kBackoffNs);
        return false;
      });
      if (!ok) return false;
      ptx::fence_system();
      for (uint32_t source = lane_index(); advanced; source += kWarpSize, advanced >>= 1) {
        if (advanced & 1) {
          ptx::store_relaxed(&channel_.outbox(source).filled, states_[source].stored.count);
        }
      }
    }
    return true;
  }

  /// The main loop of the other signalling warp, which polls the peers' counts and tells expert
  /// ranks which slots are free. It may end before the last chunks are loaded: once all have
  /// arrived, no expert rank needs another slot.
  FERRY_DEVICE bool watch_peers() const {
    SharedRing shared_ring;
    for (SpinTimeout spin[PEER_WARPS];;) {
      bool moved = false, is_done = true, waits = true;
      if (returns_singly(args_)) moved = free_entries(shared_ring);
#pragma unroll
      for (uint32_t i = 0; i < PEER_WARPS; ++i) {
        const uint32_t peer = i * kWarpSize + lane_index();
        if (peer >= channel_.ranks()) break;
        moved |= exchange_counts(peer);
        const PeerRings& state = states_[peer];
        if (state.arrived == state.expected && state.allowed == state.to_send) continue;
        is_done = false;
        waits &= spin[i].waits_for_peer(channel_.call, peer);
      }
      if (!__all_sync(kAllLanes, waits)) return false;
      if (__all_sync(kAllLanes, is_done)) return !returns_singly(args_) || free_last_entries();
      // A ring may be idle only because the reducers are busy with another, so progress on any ring
      // restarts every timeout.
      if (__any_sync(kAllLanes, moved)) {
#pragma unroll
        for (SpinTimeout& each : spin) each = {};
      }
    }
  }

 private:
  /// What the signalling warp keeps about the shared ring. Lane `l` has every 32nd rank from `l`.
  struct SharedRing {
    uint32_t freed = ~0u;
    uint32_t loaded_tile = ~0u;
    Tile tiles[PEER_WARPS] = {};
  };

  FERRY_DEVICE uint32_t slot_index(uint32_t chunk) const { return chunk % args_.ring_depth; }
  FERRY_DEVICE PeerRings& own() const { return states_[channel_.rank()]; }

  /// The chunks of all of this channel's tokens.
  FERRY_DEVICE uint32_t units() const {
    return channel_tokens(args_.plan.tokens).size() * args_.chunks_per_row.value;
  }

  /// The warp returns how many entries of the shared ring have been consumed.
  FERRY_DEVICE uint32_t count_freed_entries() const {
    uint32_t freed = 0;
    if (lane_index() == 0) {
      Progress& consumed = own().consumed;
      if (consumed.advance()) ptx::store_release_shared(&own().freed_entries, consumed.count);
      freed = consumed.count;
    }
    return __shfl_sync(kAllLanes, freed, 0);
  }

  /// The warp tells each expert rank how many chunks it may have sent by now. Returns whether any
  /// entry has been freed since the last time.
  FERRY_DEVICE bool free_entries(SharedRing& ring) const {
    const uint32_t freed = count_freed_entries();
    if (freed == ring.freed) return false;
    ring.freed = freed;
    const uint32_t unit = min(freed + depth(), units()), chunk = unit % args_.chunks_per_row;
    const uint32_t token = channel_tokens(args_.plan.tokens).begin + unit / args_.chunks_per_row;
#pragma unroll
    for (uint32_t i = 0; i < PEER_WARPS; ++i) {
      const uint32_t peer = i * kWarpSize + lane_index();
      if (peer >= channel_.ranks()) break;
      const PeerRings& state = states_[peer];
      if (state.arrived == state.expected) continue;
      Tile& tile = ring.tiles[i];
      if (token / TILE_TOKENS != ring.loaded_tile) {
        tile = TileTable{args_.plan.tiles, channel_.ranks()}.tile(token, peer);
      }
      const uint32_t tokens = position_in(tile, token) - state.first_position;
      ptx::store_relaxed(&channel_.outbox(peer).freed, tokens * args_.chunks_per_row.value +
                                                           (goes_there(tile, token) ? chunk : 0));
    }
    ring.loaded_tile = token / TILE_TOKENS;
    return true;
  }

  /// Once every chunk has arrived, the warp still counts the entries that `await_entry` waits for.
  FERRY_DEVICE bool free_last_entries() const {
    for (uint32_t freed = count_freed_entries(); freed + MAX_RING_DEPTH < units();) {
      const uint32_t before = freed;
      if (!await_block(channel_.call, [&] { return (freed = count_freed_entries()) != before; })) {
        return false;
      }
    }
    return true;
  }

  /// Sends `peer` the count of freed slots, and copies its counts into shared memory. Returns
  /// whether they have changed.
  FERRY_DEVICE bool exchange_counts(uint32_t peer) const {
    PeerRings& state = states_[peer];
    // A consumed chunk is in shared memory, so freeing its slot needs no fence.
    const bool is_single = returns_singly(args_);
    if (!is_single && state.consumed.advance())
      ptx::store_relaxed(&channel_.outbox(peer).freed, state.consumed.count);
    const uint2 counts = ptx::load_acquire_pair(&channel_.inbox(peer).filled);
    const uint32_t arrived = counts.x,
                   allowed = min(state.to_send, counts.y + (is_single ? 0 : depth()));
    if (arrived == state.arrived && allowed == state.allowed) return false;
    ptx::fence_bulk_global();
    ptx::store_release_shared(&state.arrived, arrived);
    ptx::store_release_shared(&state.allowed, allowed);
    return true;
  }

  template <class Predicate>
  FERRY_DEVICE bool any_peer(Predicate predicate) const {
    return largest_over_peers(channel_,
                              [&](uint32_t peer) -> uint32_t { return predicate(states_[peer]); });
  }

  const Channel& channel_;
  const CombineArgs& args_;
  PeerRings* states_;
};

}  // namespace ferry

#endif  // CUDA_INTRANODE_RINGS_CUH_
