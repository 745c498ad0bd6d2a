// Normal-mode combine across nodes, and the combine of top-k weights. Rows take a dispatch's path
// backwards, and are summed on the way, so that a token crosses back once from each node.
// rounds.cuh schedules the three stages:
//
// 1. Publish. An expert rank has one *partial sum* for each token that it received: its output row,
//    or the weighted sum of its experts' rows. It writes these into its staging, unless its input
//    is lent and can be read in place. It also writes a `PartialSumList` there for each source rank
//    and word, and then raises `filled` in its node.
// 2. Reduce. Once the whole node has raised `filled`, a forwarder sums the node's partial sums for
//    each token of its sources into their wire slots, and for its own tokens into its staging. It
//    then raises `freed` in its node, and puts the messages with `SIGNAL_ROUND`.
// 3. Finish. The source rank waits for its forwarders' messages, and sums each token's biases and
//    its row from each node into the output.
//
// A staging buffer is reused once the whole node has raised `freed` for its last round. A wire slot
// is reused once the source rank has acknowledged it with an empty put, at the end of stage 3.
#include "cuda/common/sum.cuh"
#include "cuda/internode/rounds.cuh"

namespace ferry {
namespace {

/// The `Flow` of `run_rounds` for that protocol.
class Combiner : public RoundBase {
 public:
  static constexpr uint32_t kLag = REDUCE_LAG;

  FERRY_DEVICE Combiner(const InternodeCombineArgs& args, Sum::Terms& terms)
      : RoundBase(args.base.peers, args.base.signature, args.internode, args.rounds,
                  args.base.plan),
        args_(args.base),
        terms_(terms) {}

  FERRY_DEVICE uint32_t tasks(uint32_t stage) const {
    return indices(stage) * rounds.words * rounds.parts[stage];
  }

  FERRY_DEVICE bool open(uint32_t stage, uint32_t round) const {
    if (stage == kPublish) {
      // Wait until the node has read what the staging buffer last held.
      return round < INTERNODE_COMBINE_BUFFERS ||
             await_local_ranks(&InternodeState::freed, round + 1 - INTERNODE_COMBINE_BUFFERS);
    }
    if (stage == kFinish) {
      // The messages have no bitmaps, so work out from the plan which tokens each has. Then wait
      // for the sums of this node and of the others.
      make_bitmaps(
          network.nodes(),
          [&](uint32_t node, uint32_t word) {
            return sent_to_node(plan.tiles, tokens_of(round, word), node);
          },
          [&](uint32_t node, uint32_t word, Tile tile) {
            bitmap(kByNode, round, node)[word] = tile;
          });
      return await_closed(kReduce, round + 1) && await_wire_slots(network.forwarders(), round);
    }

    // Reduce: wait for the node's partial sums, and find the tokens that have any.
    if (!await_local_ranks(&InternodeState::filled, round + 1)) return false;
    make_bitmaps(
        indices(kReduce),
        [&](uint32_t source_slot, uint32_t word) {
          const uint32_t source = source_of(source_slot);
          uint32_t bits = 0;
#pragma unroll 4
          for (uint32_t expert_rank = 0; expert_rank < network.local_ranks(); ++expert_rank) {
            if (network.call.is_local_rank_masked(expert_rank)) continue;
            bits |= __ldcg(&partial_sum_list(expert_rank, round, source, word).bits);
          }
          return bits;
        },
        [&](uint32_t source_slot, uint32_t word, Tile tile) {
          bitmap(kBySourceSlot, round, source_slot)[word] = tile;
        });
    // Wait until `own_message` and the wire slots may be overwritten.
    return (round < WIRE_SLOTS || await_closed(kFinish, round + 1 - WIRE_SLOTS)) &&
           await_free_wire_slots(network.sources(), round);
  }

  FERRY_DEVICE void work(uint32_t stage, uint32_t round, uint32_t number) const {
    const Task task = split(number, indices(stage));
    if (stage == kPublish) return publish(round, task);
    if (stage == kReduce) return reduce(round, task);
    finish(round, task);
  }

  FERRY_DEVICE bool close(uint32_t stage, uint32_t round) const {
    if (stage == kPublish) return announce(&InternodeState::filled, round + 1), true;
    if (stage == kFinish) {
      // The caller may overwrite a lent input as soon as this kernel has ended, so the last round
      // waits until the node has read it.
      const bool releases = args_.input_offset && round + 1 == round_count();
      return free_wire_slots(network.forwarders(), round) &&
             (!releases || await_local_ranks(&InternodeState::freed, round + 1));
    }

    // Reduce. A rank that has failed no longer waits for its readers, and may have overwritten its
    // lent input. The sums are then not to be trusted, so check for that before they are sent.
    const auto is_waiting = [&](uint32_t local_rank) {
      return network.call.is_local_rank_masked(local_rank) ||
             !network.call.has_failed(local_rank) ||
             network.call.fail(FAULT_PEER_GONE, network.rank_of(local_rank));
    };
    if (!all_of({0, network.local_ranks()}, is_waiting)) return false;
    announce(&InternodeState::freed, round + 1);
    return network.put_each({1, indices(kReduce)}, [&](uint32_t source_slot) {
      const uint64_t records = records_in(bitmap(kBySourceSlot, round, source_slot));
      count_rows(source_of(source_slot), records, 0);
      return put_of(network.connection_of(source_slot), round, records * rounds.record_bytes);
    });
  }

 private:
  static constexpr uint32_t kPublish = 0, kReduce = 1, kFinish = 2;

  /// The values of `Task::index`: a stage has tasks for each source rank, for each source slot, or
  /// for this rank's own tokens alone.
  FERRY_DEVICE uint32_t indices(uint32_t stage) const {
    return stage == kPublish ? network.ranks() : stage == kReduce ? 1 + network.source_count() : 1;
  }

  FERRY_DEVICE uint32_t source_of(uint32_t source_slot) const {
    return source_slot == 0 ? network.rank()
                            : network.connection(network.connection_of(source_slot)).peer;
  }

  FERRY_DEVICE uint64_t buffer_offset(uint32_t buffer) const {
    return args_.peers.staging_offset + buffer * rounds.buffer_bytes;
  }

  /// In the staging of `expert_rank`, which here and in `reduce` is a local rank of this node.
  FERRY_DEVICE PartialSumList& partial_sum_list(uint32_t expert_rank, uint32_t round,
                                                uint32_t source, uint32_t word) const {
    char* buffer = network.window(expert_rank, buffer_offset(round % INTERNODE_COMBINE_BUFFERS));
    return reinterpret_cast<PartialSumList*>(buffer)[source * rounds.words + word];
  }

  /// Where this rank keeps its own node's sums for its own tokens, which need no put.
  FERRY_DEVICE char* own_message(uint32_t round) const {
    return record(network.window(network.local_rank(), buffer_offset(INTERNODE_COMBINE_BUFFERS)),
                  round % WIRE_SLOTS * rounds.tokens);
  }

  FERRY_DEVICE char* record(char* first, uint32_t index) const {
    return first + uint64_t{index} * rounds.record_bytes;
  }

  /// Where a staged partial sum names the last top-k slot that it serves. Only a combine that sums
  /// in top-k slot order, which has `sent_ids`, makes room for that.
  FERRY_DEVICE uint32_t* topk_slot_of(char* partial) const {
    return reinterpret_cast<uint32_t*>(partial + rounds.record_bytes - kVectorBytes);
  }

  FERRY_DEVICE char* row(Address rows, uint32_t index) const {
    return at<char>(rows) + uint64_t{index} * args_.row_bytes;
  }

  FERRY_DEVICE void store(const Sum& sum, char* to) const {
    sum.store<3, 2>(to, {0, args_.row_bytes}, args_.element_type);
  }

  FERRY_DEVICE void count_rows(uint32_t peer, uint64_t written, uint64_t read) const {
    if (!is(args_.signature, OP_COMBINE)) return;
    network.call.count_traffic(peer, written * args_.row_bytes, read * args_.row_bytes);
  }

  /// Lists this rank's partial sums for one word of one source rank, and stages the task's part of
  /// them unless the input is lent.
  FERRY_DEVICE void publish(uint32_t round, const Task& task) const {
    const uint32_t source = peer_at(task.index);
    const Tile held = held_from(source, tokens_of(round, task.word));
    const uint64_t first = uint64_t{source} * rounds.tokens + task.word * kWarpSize;
    PartialSumList ours = {buffer_offset(round % INTERNODE_COMBINE_BUFFERS) + rounds.head_bytes +
                               first * rounds.record_bytes,
                           rounds.record_bytes, held.bits};
    if (args_.input_offset) {
      ours = {args_.input_offset + uint64_t{held.before} * args_.row_bytes, args_.row_bytes,
              held.bits};
    }
    if (task.part == 0 && lane_index() == 0)
      partial_sum_list(network.local_rank(), round, source, task.word) = ours;
    if (args_.input_offset) return;
    char* partials = network.window(network.local_rank(), ours.offset);
    for_each_bit(held.bits, task.part, rounds.parts[kPublish], [&](uint32_t, uint32_t index) {
      make_partial_sum(record(partials, index), held.before + index);
    });
  }

  /// Stores the partial sum of the received token with index `held`.
  FERRY_DEVICE void make_partial_sum(char* to, uint32_t held) const {
    if (is(args_.signature, OP_COMBINE_WEIGHTS)) {
      if (lane_index() >= plan.topk) return;
      reinterpret_cast<float*>(to)[lane_index()] =
          slot_value(plan, args_.input, {args_.held_ids, args_.id_bytes},
                     uint64_t{held} * plan.topk + lane_index());
      return;
    }
    if (args_.sent_ids) {
      const IdTable ids = {args_.held_ids, args_.id_bytes};
      const bool is_here =
          lane_index() < plan.topk && ids[uint64_t{held} * plan.topk + lane_index()] >= 0;
      if (is_last_slot(is_here ? 0 : NO_ROUTE)) *topk_slot_of(to) = lane_index();
    }
    const int32_t index = output_index(plan, held);
    Sum sum(terms_);
    sum.add(index < 0 ? nullptr : row(args_.input, index),
            index >= 0 && args_.weights ? __ldg(at<float>(args_.weights) + index) : 1);
    store(sum, to);
  }

  /// Sums the node's partial sums for each of the task's tokens, with a lane for each local rank.
  FERRY_DEVICE void reduce(uint32_t round, const Task& task) const {
    const uint32_t source_slot = task.index, source = source_of(source_slot);
    const Tile tile = load_tile(bitmap(kBySourceSlot, round, source_slot) + task.word);
    char* message = source_slot == 0 ? own_message(round)
                                     : wire_slot(network.connection_of(source_slot), round);
    for_each_bit(tile.bits, task.part, rounds.parts[kReduce], [&](uint32_t offset, uint32_t index) {
      Sum sum(terms_);
      char* by_slot = nullptr;
      for (uint32_t expert_rank = lane_index(); expert_rank - lane_index() < network.local_ranks();
           expert_rank += kWarpSize) {
        char* partial = nullptr;
        if (expert_rank < network.local_ranks() &&
            !network.call.is_local_rank_masked(expert_rank)) {
          // One load reads the whole list: its offset in `x` and `y`, its stride, and its bits.
          const uint4 words = __ldcg(reinterpret_cast<const uint4*>(
              &partial_sum_list(expert_rank, round, source, task.word)));
          const Tile theirs = {words.w, 0};
          if (index == 0) count_rows(network.rank_of(expert_rank), 0, __popc(theirs.bits));
          if (goes_there(theirs, offset)) {
            partial = network.window(expert_rank, uint64_t{words.y} << 32 | words.x) +
                      uint64_t{position_in(theirs, offset)} * words.z;
          }
        }
        if (args_.sent_ids) {
          sort_by_topk_slot(partial, by_slot);
        } else {
          sum.add(partial);
        }
      }
      if (args_.sent_ids) sum.add(by_slot);
      store(sum, record(message, tile.before + index));
    });
  }

  /// Hands each lane's partial sum, if it has one, to the lane whose index is its top-k slot.
  FERRY_DEVICE void sort_by_topk_slot(char* partial, char*& sorted) const {
    const uint32_t slot = partial ? __ldcg(topk_slot_of(partial)) : 0;
    for (uint32_t lanes = __ballot_sync(kAllLanes, partial != nullptr); lanes; lanes &= lanes - 1) {
      char* theirs = from_lane(partial, lowest_bit(lanes));
      if (__shfl_sync(kAllLanes, slot, lowest_bit(lanes)) == lane_index()) sorted = theirs;
    }
  }

  /// Sums the biases and the nodes' rows of each of the task's tokens into the output.
  FERRY_DEVICE void finish(uint32_t round, const Task& task) const {
    const Range tokens = tokens_of(round, task.word);
    for (uint32_t token = tokens.begin + task.part; token < min(tokens.end, plan.tokens);
         token += rounds.parts[kFinish]) {
      Sum sum(terms_);
      const Address bias = lane_index() < 2 ? args_.bias[lane_index()] : 0;
      sum.add(bias ? row(bias, token) : nullptr);
      const auto sum_of = [&](uint32_t node) -> const char* {
        if (node >= network.nodes()) return nullptr;
        const Tile tile = load_tile(bitmap(kByNode, round, node) + task.word);
        const uint32_t connection = network.node(node).connection, offset = token - tokens.begin;
        char* message =
            connection == NO_CONNECTION ? own_message(round) : wire_slot(connection, round);
        return goes_there(tile, offset) ? record(message, position_in(tile, offset)) : nullptr;
      };
      if (args_.sent_ids) {
        // A lane for each top-k slot: a node's row is added at the last slot that the node serves.
        const uint32_t expert_rank = expert_rank_of_slot(args_, token);
        const uint32_t node =
            expert_rank == NO_ROUTE ? NO_ROUTE : network.rank_info(expert_rank).node;
        sum.add(sum_of(is_last_slot(node) ? node : NO_ROUTE));
      } else {
        for (uint32_t first = 0; first < network.nodes(); first += kWarpSize) {
          sum.add(sum_of(first + lane_index()));
        }
      }
      store(sum, row(args_.output, token));
    }
  }

  const CombineArgs& args_;
  Sum::Terms& terms_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(INTERNODE_WARPS* kWarpSize, 1)
    ferry_internode_combine(const __grid_constant__ InternodeCombineArgs args) {
  __shared__ Sum::Terms terms[INTERNODE_WARPS];
  const Combiner combiner(args, terms[warp_index()]);
  if (combiner.begin()) run_rounds(combiner);
}

}  // namespace ferry
