// The rounds of a normal-mode call, as one list of tasks that all warps of the grid take in order.
//
// Step `t` of the list has each of three stages for the round `t - lag`. A stage is a task that
// opens it, which alone waits for peers; the tasks that move rows; and one that closes it, which
// alone signals. A task waits only for tasks that are earlier in the list, here or on a peer. So
// any number of warps makes progress, down to the CPU's one, and the stages overlap by themselves.
#ifndef CUDA_INTERNODE_ROUNDS_CUH_
#define CUDA_INTERNODE_ROUNDS_CUH_

#include "cuda/common/plan.cuh"
#include "cuda/internode/network.cuh"

namespace ferry {

/// Calls `use(offset, index)` for this part's share of the set bits, where `index` counts them.
template <class Use>
FERRY_DEVICE void for_each_bit(uint32_t bits, uint32_t part, uint32_t parts, Use use) {
#pragma unroll 1
  for (uint32_t index = 0; bits; bits &= bits - 1, ++index) {
    if ((index & (parts - 1)) == part) use(lowest_bit(bits), index);
  }
}

/// A task that moves rows: one part of one word of a rank, a lane or this rank's own tokens.
struct Task {
  uint32_t index;
  uint32_t word;
  uint32_t part;
};

/// What both directions share. A whole warp calls each method.
class RoundBase {
 public:
  FERRY_DEVICE RoundBase(const Peers& peers, const CallSignature& signature,
                         const Internode& internode, const Rounds& rounds, const PlanView& plan)
      : network(peers, signature, internode), rounds(rounds), plan(plan) {}

  /// The block learns whether the entry kernel has succeeded.
  FERRY_DEVICE bool begin() const {
    if (threadIdx.x == 0) Network::epoch() = network.state().entered[network.local_rank()];
    return __syncthreads_and(threadIdx.x != 0 || !network.call.has_failed());
  }

  FERRY_DEVICE Schedule& schedule() const { return network.state().schedule; }
  FERRY_DEVICE uint32_t round_count() const { return schedule().rounds; }

  /// Waits for other warps of this grid.
  template <class Word>
  FERRY_DEVICE bool await_count(const Word* count, Word value) const {
    return await_block(network.call, [&] {
      if (ptx::load_acquire_device(count) >= value) return true;
      __nanosleep(100);
      return false;
    });
  }

  FERRY_DEVICE bool await_closed(uint32_t stage, uint32_t count) const {
    return await_count(&schedule().closed[stage], count);
  }

  /// Consecutive tasks have different indices, of which there are `count`.
  FERRY_DEVICE Task split(uint32_t task, uint32_t count) const {
    const uint32_t rest = task / count;
    return {task - rest * count, rest % rounds.words, rest / rounds.words};
  }

  /// Ranks begin with different peers.
  FERRY_DEVICE uint32_t peer_at(uint32_t order) const {
    return wrap(network.rank() + 1 + order, network.ranks());
  }

  FERRY_DEVICE Range tokens_of(uint32_t round, uint32_t word) const {
    const uint32_t first = round * rounds.tokens + word * kWarpSize;
    return {first, first + min(rounds.tokens, kWarpSize)};
  }

  FERRY_DEVICE uint64_t slot_offset(uint32_t round) const {
    return 2 * network.internode.entry_bytes +
           round % WIRE_SLOTS * network.internode.wire_slot_bytes;
  }

  FERRY_DEVICE char* wire_slot(uint32_t connection, uint32_t round) const {
    return network.wire(connection, slot_offset(round));
  }

  /// In one thread: the put of the start of a round's slot.
  FERRY_DEVICE Put put_of(uint32_t connection, uint32_t round, uint64_t bytes) const {
    return network.put_over(connection, slot_offset(round), bytes,
                            SIGNAL_ROUND + round % WIRE_SLOTS);
  }

  /// Waits for the next put for the round's slot on each of `ends`.
  FERRY_DEVICE bool await_wire_slots(Range connections, uint32_t round) const {
    uint64_t* awaited = &network.state().awaited[connections.begin != 0][round % WIRE_SLOTS];
    const uint64_t count = __ldcg(awaited) + 1;
    __syncwarp();
    if (lane_index() == 0) *awaited = count;
    return all_of(connections, [&](uint32_t connection) {
      const uint32_t signal = connection * CONNECTION_SIGNALS + SIGNAL_ROUND + round % WIRE_SLOTS;
      return network.await(network.connection(connection).peer,
                           [&] { return network.has_arrived(signal, count); });
    });
  }

  /// Waits until the other ends have taken what was last in the round's slots.
  FERRY_DEVICE bool await_free_wire_slots(Range connections, uint32_t round) const {
    return round < WIRE_SLOTS || await_wire_slots(connections, round);
  }

  /// The counterpart. The last rounds need no answer, since the next call's entry is one.
  FERRY_DEVICE bool free_wire_slots(Range connections, uint32_t round) const {
    return round + WIRE_SLOTS >= round_count() ||
           network.put_each(connections,
                            [&](uint32_t connection) { return put_of(connection, round, 0); });
  }

  using Table = uint64_t (InternodeState::*)[MAX_NODE_RANKS];

  FERRY_DEVICE void announce(Table table, uint32_t count) const {
    network.signal_node(table, network.call.epoch << 24 | count);
  }

  FERRY_DEVICE bool await_local_ranks(Table table, uint32_t count) const {
    return all_of({0, network.local_ranks()}, [&](uint32_t local_rank) {
      return await_signal(network.call, network.rank_of(local_rank),
                          &(network.state().*table)[local_rank], network.call.epoch << 24 | count);
    });
  }

  /// The tiles, by word, that the opening of a stage leaves for its other tasks. Table 0 is by
  /// node, and table 1 by lane.
  FERRY_DEVICE Tile* bitmap(uint32_t table, uint32_t round, uint32_t index) const {
    const Internode& internode = network.internode;
    return reinterpret_cast<Tile*>(network.window(network.local_rank(), internode.bitmaps_offset)) +
           ((table * WIRE_SLOTS + round % WIRE_SLOTS) * internode.bitmaps + index) *
               MAX_ROUND_WORDS;
  }

  /// In one thread.
  FERRY_DEVICE uint32_t records_in(const Tile* bitmap) const {
    const Tile last = load_tile(bitmap + rounds.words - 1);
    return last.before + __popc(last.bits);
  }

  /// Calls `use(index, word, tile)` in some lane for each word of `count` masks, which have
  /// `bits_of(index, word)`.
  template <class Bits, class Use>
  FERRY_DEVICE void make_bitmaps(uint32_t count, Bits bits_of, Use use) const {
#pragma unroll 1
    for (uint32_t i = lane_index(); i - lane_index() < count * rounds.words; i += kWarpSize) {
      const uint32_t index = i / rounds.words, word = i % rounds.words;
      const uint32_t bits = index < count ? bits_of(index, word) : 0;
      uint32_t through = __popc(bits);
      for (uint32_t distance = 1; distance < rounds.words; distance *= 2) {
        const uint32_t below = __shfl_up_sync(kAllLanes, through, distance);
        if (word >= distance) through += below;
      }
      if (index < count) use(index, word, Tile{bits, through - __popc(bits)});
    }
  }

  /// In one thread: which of this rank's `tokens` go to `rank`, from bit 0.
  FERRY_DEVICE Tile sent_to(Address tiles, Range tokens, uint32_t rank) const {
    if (tokens.begin >= plan.tokens) return {};
    const Tile tile = TileTable{tiles, network.ranks()}.tile(tokens.begin, rank);
    return {tile.bits >> tokens.begin % TILE_TOKENS & kAllLanes >> (kWarpSize - tokens.size()),
            position_in(tile, tokens.begin)};
  }

  /// The same for any rank of a node.
  FERRY_DEVICE uint32_t sent_to_node(Address tiles, Range tokens, uint32_t index) const {
    const NodeInfo node = network.node(index);
    uint32_t bits = 0;
#pragma unroll 4
    for (uint32_t local_rank = 0; local_rank < node.size; ++local_rank) {
      bits |= sent_to(tiles, tokens, network.rank_by_node(node.first + local_rank)).bits;
    }
    return bits;
  }

  /// Which of the `tokens` of `source` this rank holds, and the first one's row.
  FERRY_DEVICE Tile held_from(uint32_t source, Range tokens) const {
    const uint32_t* source_token = at<uint32_t>(plan.source_token);
    const uint32_t end = held_begin(plan, source + 1);
    // Each pass leaves a 32nd of the rows in which the first one may be.
    Range rows = {held_begin(plan, source), end};
    while (rows.size() > 0) {
      const uint32_t step = ceil_div(rows.size(), kWarpSize);
      const uint32_t last = rows.begin + (lane_index() + 1) * step - 1;
      const bool is_earlier = last < rows.end && __ldg(source_token + last) < tokens.begin;
      rows.begin += __popc(__ballot_sync(kAllLanes, is_earlier)) * step;
      rows.end = min(rows.end, rows.begin + step - 1);
    }
    const uint32_t row = rows.begin + lane_index();
    const uint32_t token = row < end ? __ldg(source_token + row) : ~0u;
    const uint32_t bit = tokens.contains(token) ? 1u << (token - tokens.begin) : 0;
    return {__reduce_or_sync(kAllLanes, bit), rows.begin};
  }

  const Network network;
  const Rounds& rounds;
  const PlanView& plan;
};

/// The life of a warp. `Flow` has the middle stage's `kLag`, and `tasks`, `open`, `work` and
/// `close` for each stage.
template <class Flow>
FERRY_DEVICE void run_rounds(Flow& flow) {
  Schedule& schedule = flow.schedule();
  const uint32_t count = flow.round_count();
  const uint32_t stage_ends[STAGES] = {flow.tasks(0) + 2, flow.tasks(0) + flow.tasks(1) + 4,
                                       flow.tasks(0) + flow.tasks(1) + flow.tasks(2) + 6};
  for (bool ok = count > 0; ok;) {
    uint64_t number = lane_index() == 0 ? add(&schedule.next_task, 1) : 0;
    number = __shfl_sync(kAllLanes, number, 0);
    const uint32_t step = number / stage_ends[2], place = number - uint64_t{step} * stage_ends[2];
    if (step >= count + LAST_LAG) return;
    const uint32_t stage = (place >= stage_ends[0]) + (place >= stage_ends[1]);
    const uint32_t round = step - (stage == 0 ? 0 : stage == 1 ? Flow::kLag : LAST_LAG);
    if (round >= count) continue;

    const uint32_t task = place - (stage == 0 ? 0 : stage == 1 ? stage_ends[0] : stage_ends[1]);
    const uint32_t tasks = flow.tasks(stage);
    uint64_t* finished = &schedule.finished_tasks[stage][round % WIRE_SLOTS];
    uint32_t* done = nullptr;
    if (task == 0) {
      // A round's masks and its count of tasks take the place of an earlier round's.
      ok = flow.await_count(&schedule.opened[stage], round) &&
           (round < WIRE_SLOTS || flow.await_closed(stage, round + 1 - WIRE_SLOTS)) &&
           flow.open(stage, round);
      done = &schedule.opened[stage];
    } else if (!(ok = flow.await_count(&schedule.opened[stage], round + 1))) {
      return;
    } else if (task <= tasks) {
      flow.work(stage, round, task - 1);
      __syncwarp();
      if (lane_index() == 0) ptx::add_release_device(finished, 1);
    } else {
      ok = flow.await_count(finished, uint64_t{round / WIRE_SLOTS + 1} * tasks) &&
           flow.await_closed(stage, round) && flow.close(stage, round);
      done = &schedule.closed[stage];
    }
    __syncwarp();
    if (ok && done && lane_index() == 0) ptx::store_release_device(done, round + 1);
  }
}

}  // namespace ferry

#endif  // CUDA_INTERNODE_ROUNDS_CUH_
