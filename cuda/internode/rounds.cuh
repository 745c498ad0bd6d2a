// The scheduler of normal mode across nodes, which plan, dispatch and combine share.
//
// A batch may be larger than the buffers, so it moves in *rounds* of a fixed number of tokens of
// each rank. A round passes through three *stages*: on the sender, the forwarder and the receiver.
// Every rank plays all three roles. A stage of a round consists of:
//
//   one opening task   waits until the stage's input has arrived and its output buffer is free
//   the work tasks     move the rows, and wait only for the opening task
//   one closing task   waits for the work tasks, and then signals or puts to the peers
//
// All tasks form one list, from which the warps of the grid claim the next with an atomic add. Step
// `t` of the list has the first stage of round `t`, the second of round `t - kLag`, and the third
// of round `t - LAST_LAG`. The lags give a message time to cross the network.
//
// A task waits only for tasks that are earlier in the list, on this rank or on a peer. So any
// number of warps makes progress, down to the CPU executor's one thread, and the stages overlap
// without a warp being dedicated to any.
//
// A set of a round's tokens is a *bitmap*: one `Tile` for each *word* of 32 tokens.
#ifndef CUDA_INTERNODE_ROUNDS_CUH_
#define CUDA_INTERNODE_ROUNDS_CUH_

#include "cuda/common/plan.cuh"
#include "cuda/internode/network.cuh"

namespace ferry {

/// Calls `use(offset, index)` for every `parts`th set bit, from number `part`. `offset` is the
/// bit's position, and `index` the number of set bits below it. `parts` is a power of two.
template <class Use>
FERRY_DEVICE void for_each_bit(uint32_t bits, uint32_t part, uint32_t parts, Use use) {
#pragma unroll 1
  for (uint32_t index = 0; bits; bits &= bits - 1, ++index) {
    if ((index & (parts - 1)) == part) use(lowest_bit(bits), index);
  }
}

/// What a work task covers: one part of the tokens in one word of a round.
struct Task {
  /// Whose tokens they are. Depending on the stage, it counts source ranks or source slots.
  uint32_t index;
  uint32_t word;
  uint32_t part;
};

/// The addresses, waits and bitmaps that dispatch and combine share. A whole warp calls each
/// method, unless it says otherwise.
class RoundBase {
 public:
  /// The two tables of `bitmap`.
  static constexpr uint32_t kByNode = 0, kBySourceSlot = 1;

  FERRY_DEVICE RoundBase(const Peers& peers, const CallSignature& signature,
                         const Internode& internode, const Rounds& rounds, const PlanView& plan)
      : network(peers, signature, internode), rounds(rounds), plan(plan) {}

  /// The whole block takes over the entry kernel's epoch, and learns whether that kernel succeeded.
  FERRY_DEVICE bool begin() const {
    if (threadIdx.x == 0) Network::epoch() = network.state().entered[network.local_rank()];
    return __syncthreads_and(threadIdx.x != 0 || !network.call.has_failed());
  }

  FERRY_DEVICE Schedule& schedule() const { return network.state().schedule; }
  FERRY_DEVICE uint32_t round_count() const { return schedule().rounds; }

  /// Waits until other warps of this grid have raised `count` to `value`.
  template <class Word>
  FERRY_DEVICE bool await_count(const Word* count, Word value) const {
    return await_block(network.call, [&] {
      if (ptx::load_acquire_device(count) >= value) return true;
      __nanosleep(100);
      return false;
    });
  }

  /// Waits until this rank has closed `stage` for the first `count` rounds.
  FERRY_DEVICE bool await_closed(uint32_t stage, uint32_t count) const {
    return await_count(&schedule().closed[stage], count);
  }

  /// Decodes the number of a work task. `Task::index` has `count` values and varies fastest, so
  /// that warps which run at the same time serve different peers.
  FERRY_DEVICE Task split(uint32_t task, uint32_t count) const {
    const uint32_t rest = task / count;
    return {task - rest * count, rest % rounds.words, rest / rounds.words};
  }

  /// The peer that this rank serves as number `order`. It begins with the next rank, so that ranks
  /// do not all begin with the same peer.
  FERRY_DEVICE uint32_t peer_at(uint32_t order) const {
    return wrap(network.rank() + 1 + order, network.ranks());
  }

  /// The tokens that one word of a round stands for. They may lie past the end of a rank's batch.
  FERRY_DEVICE Range tokens_of(uint32_t round, uint32_t word) const {
    const uint32_t first = round * rounds.tokens + word * kWarpSize;
    return {first, first + min(rounds.tokens, kWarpSize)};
  }

  FERRY_DEVICE uint64_t wire_slot_offset(uint32_t round) const {
    return 2 * network.internode.entry_bytes +
           round % WIRE_SLOTS * network.internode.wire_slot_bytes;
  }

  FERRY_DEVICE char* wire_slot(uint32_t connection, uint32_t round) const {
    return network.wire(connection, wire_slot_offset(round));
  }

  /// In one thread: describes the put of the first `bytes` of the round's wire slot.
  FERRY_DEVICE Put put_of(uint32_t connection, uint32_t round, uint64_t bytes) const {
    return network.put_over(connection, wire_slot_offset(round), bytes,
                            SIGNAL_ROUND + round % WIRE_SLOTS);
  }

  /// Waits for one more put for the round's wire slot on each of `connections`, which are all those
  /// to forwarders or all those to sources. The put is a message or an acknowledgement.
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

  /// Waits until the peers have acknowledged the previous messages in the round's wire slots.
  FERRY_DEVICE bool await_free_wire_slots(Range connections, uint32_t round) const {
    return round < WIRE_SLOTS || await_wire_slots(connections, round);
  }

  /// Acknowledges the round's messages with empty puts. The last `WIRE_SLOTS` rounds need none:
  /// only the next call reuses their wire slots, and its entry kernel is a barrier.
  FERRY_DEVICE bool free_wire_slots(Range connections, uint32_t round) const {
    return round + WIRE_SLOTS >= round_count() ||
           network.put_each(connections,
                            [&](uint32_t connection) { return put_of(connection, round, 0); });
  }

  using Table = uint64_t (InternodeState::*)[MAX_NODE_RANKS];

  /// Tells the node that this rank has filled or freed the first `count` rounds.
  FERRY_DEVICE void announce(Table table, uint32_t count) const {
    network.signal_node(table, network.call.epoch << 24 | count);
  }

  /// Waits until every rank of the node has announced `count` rounds.
  FERRY_DEVICE bool await_local_ranks(Table table, uint32_t count) const {
    return all_of({0, network.local_ranks()}, [&](uint32_t local_rank) {
      return await_signal(network.call, network.rank_of(local_rank),
                          &(network.state().*table)[local_rank], network.call.epoch << 24 | count);
    });
  }

  /// A bitmap in this rank's window, which an opening task leaves for the stage's other tasks. In
  /// the table `kByNode`, it has this rank's tokens that go to node `index`. In `kBySourceSlot`, it
  /// has the tokens of that source slot's rank that come to this node.
  FERRY_DEVICE Tile* bitmap(uint32_t table, uint32_t round, uint32_t index) const {
    const Internode& internode = network.internode;
    return reinterpret_cast<Tile*>(network.window(network.local_rank(), internode.bitmaps_offset)) +
           ((table * WIRE_SLOTS + round % WIRE_SLOTS) * internode.bitmaps + index) *
               MAX_ROUND_WORDS;
  }

  /// In one thread: the number of tokens in a bitmap, from its last word alone.
  FERRY_DEVICE uint32_t records_in(const Tile* bitmap) const {
    const Tile last = load_tile(bitmap + rounds.words - 1);
    return last.before + __popc(last.bits);
  }

  /// Builds `count` bitmaps from their `bits_of(index, word)`, with a prefix sum for
  /// `Tile::before`. One lane calls `use(index, word, tile)` for each word.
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

  /// In one thread: which of this rank's `tokens` go to `rank`, with the first token as bit 0, and
  /// how many earlier tokens go there.
  FERRY_DEVICE Tile sent_to(Address tiles, Range tokens, uint32_t rank) const {
    if (tokens.begin >= plan.tokens) return {};
    const Tile tile = TileTable{tiles, network.ranks()}.tile(tokens.begin, rank);
    return {tile.bits >> tokens.begin % TILE_TOKENS & kAllLanes >> (kWarpSize - tokens.size()),
            position_in(tile, tokens.begin)};
  }

  /// In one thread: which of this rank's `tokens` go to any rank of node `index`.
  FERRY_DEVICE uint32_t sent_to_node(Address tiles, Range tokens, uint32_t index) const {
    const NodeInfo node = network.node(index);
    uint32_t bits = 0;
#pragma unroll 4
    for (uint32_t local_rank = 0; local_rank < node.size; ++local_rank) {
      bits |= sent_to(tiles, tokens, network.rank_by_node(node.first + local_rank)).bits;
    }
    return bits;
  }

  /// Which of the `tokens` of `source` this rank receives, and the first one's index among all
  /// tokens that it receives.
  FERRY_DEVICE Tile held_from(uint32_t source, Range tokens) const {
    const uint32_t* source_token = at<uint32_t>(plan.source_token);
    const uint32_t end = held_begin(plan, source + 1);
    // The rows are sorted by token. Search for the first one 32 ways at a time, a lane for each.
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

/// Claims and runs tasks until the list ends or the call fails. Every warp of the grid calls it.
///
/// `Flow` derives from `RoundBase`, and supplies:
///
///   kLag                       the rounds by which the second stage trails the first
///   tasks(stage)               the number of work tasks in a round
///   open(stage, round)         the opening task, which returns false on failure
///   work(stage, round, task)   one work task
///   close(stage, round)        the closing task, which returns false on failure
template <class Flow>
FERRY_DEVICE void run_rounds(Flow& flow) {
  Schedule& schedule = flow.schedule();
  const uint32_t count = flow.round_count();
  // Where each stage's tasks end within a step, counting its opening and closing tasks.
  const uint32_t stage_ends[STAGES] = {flow.tasks(0) + 2, flow.tasks(0) + flow.tasks(1) + 4,
                                       flow.tasks(0) + flow.tasks(1) + flow.tasks(2) + 6};
  for (bool ok = count > 0; ok;) {
    // Claim the next task, and find its stage and round.
    uint64_t number = lane_index() == 0 ? add(&schedule.next_task, 1) : 0;
    number = __shfl_sync(kAllLanes, number, 0);
    const uint32_t step = number / stage_ends[2], place = number - uint64_t{step} * stage_ends[2];
    if (step >= count + LAST_LAG) return;
    const uint32_t stage = (place >= stage_ends[0]) + (place >= stage_ends[1]);
    const uint32_t round = step - (stage == 0 ? 0 : stage == 1 ? Flow::kLag : LAST_LAG);
    // Near both ends of the list some stages have no round. One before round 0 wraps around.
    if (round >= count) continue;

    const uint32_t task = place - (stage == 0 ? 0 : stage == 1 ? stage_ends[0] : stage_ends[1]);
    const uint32_t tasks = flow.tasks(stage);
    uint64_t* finished = &schedule.finished_tasks[stage][round % WIRE_SLOTS];
    uint32_t* done = nullptr;
    if (task == 0) {
      // Open the stage. Rounds open in order, and each reuses the bitmaps and the counter of
      // finished tasks of the round `WIRE_SLOTS` before it.
      ok = flow.await_count(&schedule.opened[stage], round) &&
           (round < WIRE_SLOTS || flow.await_closed(stage, round + 1 - WIRE_SLOTS)) &&
           flow.open(stage, round);
      done = &schedule.opened[stage];
    } else if (!(ok = flow.await_count(&schedule.opened[stage], round + 1))) {
      return;
    } else if (task <= tasks) {
      // Move rows.
      flow.work(stage, round, task - 1);
      __syncwarp();
      if (lane_index() == 0) ptx::add_release_device(finished, 1);
    } else {
      // Close the stage. Rounds close in order too, since the signals count them.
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
