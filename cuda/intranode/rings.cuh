// The rings through which combine returns rows that its owner cannot read in place.
//
// Each channel has a ring for every holder, in the owner's staging. Piece `n` of a call goes to
// slot `n % depth`. Many warps fill and empty a ring, in any order, and set a bit in shared memory
// for each piece. Two warps turn those bits into counts for the peer, so only they touch signals in
// global memory, and one fence publishes the stores of all.
//
// A piece is claimed only once its slot is free. No warp therefore waits while it holds something
// that another needs, and the rings cannot deadlock at any depth.
#ifndef CUDA_INTRANODE_RINGS_CUH_
#define CUDA_INTRANODE_RINGS_CUH_

#include "cuda/common/reducer.cuh"
#include "cuda/intranode/channel.cuh"

namespace ferry {

/// Pieces that finish out of order, at most 32 apart, and how many have finished without a gap.
struct Progress {
  uint32_t bits;
  uint32_t count;

  FERRY_DEVICE Notice notice(uint32_t chunk) { return Notice(&bits, chunk); }

  /// Finishes that many consecutive pieces.
  FERRY_DEVICE void finish(uint32_t first, uint32_t chunks) {
    const uint32_t run = ~0u >> (32 - chunks);
    ptx::or_release_shared(&bits, __funnelshift_l(run, run, first));
  }

  /// Takes the bits that extend `count`. Only one thread does so.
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

/// A channel's dealings with one peer in combine. Counts are in pieces.
struct PeerRings {
  /// The peer as a holder: its rows for this rank if they can be read in place, else null.
  const char* rows;
  /// How many of those rows belong to earlier channels.
  uint32_t first_position;
  uint32_t expected;
  uint32_t arrived;
  Progress consumed;

  /// The peer as an owner: the first of its rows that this channel returns.
  uint32_t first_row;
  uint32_t owed;
  uint32_t allowed;
  uint32_t claimed;
  Progress stored;
};
static_assert(sizeof(PeerRings) <= PEER_STATE_BYTES);

/// Pieces in consecutive slots that a warp has taken on itself to return.
struct Claim {
  static constexpr uint32_t kNobody = MAX_NODE_RANKS;
  uint32_t owner = kNobody;
  uint32_t chunk = 0;
  uint32_t count = 0;

  FERRY_DEVICE explicit operator bool() const { return owner != kNobody; }
};

class Rings {
 public:
  FERRY_DEVICE Rings(const Channel& channel, const CombineArgs& args, PeerRings* states)
      : channel_(channel), args_(args), states_(states) {}

  FERRY_DEVICE uint32_t depth() const { return args_.ring_depth.value; }

  FERRY_DEVICE char* slot(uint32_t owner, uint32_t expert_rank, uint32_t chunk) const {
    return channel_.staging(owner, expert_rank * depth() + slot_index(chunk),
                            channel_.ranks() * depth(), args_.chunk_bytes);
  }

  /// The warp claims up to `most` pieces whose slots are free, looking at `first` first.
  FERRY_DEVICE Claim try_claim(uint32_t first, uint32_t most) const {
    for (uint32_t base = 0; base < channel_.ranks(); base += kWarpSize) {
      const bool looks = base + lane_index() < channel_.ranks();
      const uint32_t owner = looks ? wrap(first + base + lane_index(), channel_.ranks()) : 0;
      PeerRings& state = states_[owner];
      const uint32_t chunk = ptx::load_acquire_shared(&state.claimed);
      const uint32_t allowed = looks ? ptx::load_acquire_shared(&state.allowed) : 0;
      for (uint32_t lanes = __ballot_sync(kAllLanes, chunk < allowed); lanes; lanes &= lanes - 1) {
        const uint32_t lane = lowest_bit(lanes);
        const uint32_t count = min(min(most, allowed - chunk), depth() - slot_index(chunk));
        const bool won =
            lane_index() == lane && atomicCAS(&state.claimed, chunk, chunk + count) == chunk;
        if (__any_sync(kAllLanes, won)) {
          __syncwarp();
          const auto its = [&](uint32_t value) { return __shfl_sync(kAllLanes, value, lane); };
          return {its(owner), its(chunk), its(count)};
        }
      }
    }
    return {};
  }

  /// The warp waits for a claim. It gets none once all are taken, or if it gives up and clears
  /// `ok`.
  FERRY_DEVICE Claim await_claim(uint32_t first, uint32_t most, bool& ok) const {
    Claim claim;
    ok = await_block(channel_.call, [&] {
      if ((claim = try_claim(first, most))) return true;
      const auto unclaimed = [](PeerRings& state) {
        return ptx::load_acquire_shared(&state.claimed) < state.owed;
      };
      if (!any_peer(unclaimed)) return true;
      __nanosleep(kNap);
      return false;
    });
    return claim;
  }

  FERRY_DEVICE bool has_arrived(uint32_t expert_rank, uint32_t chunk) const {
    return ptx::load_acquire_shared(&states_[expert_rank].arrived) > chunk;
  }

  /// The life of the warp that tells owners of stored pieces.
  FERRY_DEVICE bool announce_stores() const {
    while (any_peer([](PeerRings& state) { return state.stored.count < state.owed; })) {
      uint32_t advanced = 0;
      const bool ok = await_block(channel_.call, [&] {
        for (uint32_t owner = lane_index(); owner < channel_.ranks(); owner += kWarpSize) {
          advanced |= states_[owner].stored.advance() << owner / kWarpSize;
        }
        if (__any_sync(kAllLanes, advanced)) return true;
        __nanosleep(kNap);
        return false;
      });
      if (!ok) return false;
      ptx::fence_system();
      for (uint32_t owner = lane_index(); advanced; owner += kWarpSize, advanced >>= 1) {
        if (advanced & 1) {
          ptx::store_relaxed(&channel_.outbox(owner).filled, states_[owner].stored.count);
        }
      }
    }
    return true;
  }

  /// The life of the warp that watches the peers' counts and tells holders of free slots. Once
  /// every piece has arrived, no holder needs to hear of any.
  FERRY_DEVICE bool watch_peers() const {
    constexpr uint32_t kPerLane = MAX_NODE_RANKS / kWarpSize;
    for (SpinTimeout spin[kPerLane];;) {
      bool moved = false, is_done = true, waits = true;
#pragma unroll
      for (uint32_t i = 0; i < kPerLane; ++i) {
        const uint32_t peer = i * kWarpSize + lane_index();
        if (peer >= channel_.ranks()) break;
        moved |= exchange_counts(peer);
        const PeerRings& state = states_[peer];
        if (state.arrived == state.expected && state.allowed == state.owed) continue;
        is_done = false;
        waits &= spin[i].waits_for_peer(channel_.call, peer);
      }
      if (!__all_sync(kAllLanes, waits)) return false;
      if (__all_sync(kAllLanes, is_done)) return true;
      // A ring may be idle only because the reducers are busy with another.
      if (__any_sync(kAllLanes, moved)) {
#pragma unroll
        for (SpinTimeout& each : spin) each = {};
      }
    }
  }

 private:
  FERRY_DEVICE uint32_t slot_index(uint32_t chunk) const { return chunk % args_.ring_depth; }

  /// Returns whether the peer's counts have changed.
  FERRY_DEVICE bool exchange_counts(uint32_t peer) const {
    PeerRings& state = states_[peer];
    // A consumed piece is in shared memory, so freeing its slot needs no fence.
    if (state.consumed.advance())
      ptx::store_relaxed(&channel_.outbox(peer).freed, state.consumed.count);
    const uint2 counts = ptx::load_acquire_pair(&channel_.inbox(peer).filled);
    const uint32_t arrived = counts.x, allowed = min(state.owed, counts.y + depth());
    if (arrived == state.arrived && allowed == state.allowed) return false;
    ptx::fence_bulk_global();
    ptx::store_release_shared(&state.arrived, arrived);
    ptx::store_release_shared(&state.allowed, allowed);
    return true;
  }

  template <class Holds>
  FERRY_DEVICE bool any_peer(Holds holds) const {
    return largest_over_peers(channel_,
                              [&](uint32_t peer) -> uint32_t { return holds(states_[peer]); });
  }

  const Channel& channel_;
  const CombineArgs& args_;
  PeerRings* states_;
};

}  // namespace ferry

#endif  // CUDA_INTRANODE_RINGS_CUH_
