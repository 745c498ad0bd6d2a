// Combine across nodes: the rounds of a dispatch, backwards.
//
//   offer    A holder says where its shares are, after staging them unless they are lent.
//   reduce   A forwarder sums its node's shares for each of its sources, and puts one message each.
//   finish   The owner sums the nodes' rows.
#include "cuda/internode/rounds.cuh"
#include "cuda/internode/sum.cuh"

namespace ferry {
namespace {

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
      return round < INTERNODE_COMBINE_BUFFERS ||
             await_local_ranks(&InternodeState::freed, round + 1 - INTERNODE_COMBINE_BUFFERS);
    }
    if (stage == kFinish) {
      make_bitmaps(
          network.nodes(),
          [&](uint32_t node, uint32_t word) {
            return sent_to_node(plan.tiles, tokens_of(round, word), node);
          },
          [&](uint32_t node, uint32_t word, Tile tile) { bitmap(0, round, node)[word] = tile; });
      return await_closed(kReduce, round + 1) && await_wire_slots(network.forwarders(), round);
    }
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
          bitmap(1, round, source_slot)[word] = tile;
        });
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
      // The caller may change a lent input as soon as this kernel has ended.
      const bool releases = args_.input_offset && round + 1 == round_count();
      return free_wire_slots(network.forwarders(), round) &&
             (!releases || await_local_ranks(&InternodeState::freed, round + 1));
    }
    const auto is_waiting = [&](uint32_t local_rank) {
      return network.call.is_local_rank_masked(local_rank) ||
             !network.call.has_failed(local_rank) ||
             network.call.fail(FAULT_PEER_GONE, network.rank_of(local_rank));
    };
    if (!all_of({0, network.local_ranks()}, is_waiting)) return false;
    announce(&InternodeState::freed, round + 1);
    return network.put_each({1, indices(kReduce)}, [&](uint32_t source_slot) {
      const uint64_t records = records_in(bitmap(1, round, source_slot));
      count_rows(source_of(source_slot), records, 0);
      return put_of(network.connection_of(source_slot), round, records * rounds.record_bytes);
    });
  }

 private:
  static constexpr uint32_t kPublish = 0, kReduce = 1, kFinish = 2;

  /// A stage's tasks are for each owner, for each lane, or for this rank.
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

  FERRY_DEVICE PartialSumList& partial_sum_list(uint32_t expert_rank, uint32_t round,
                                                uint32_t source, uint32_t word) const {
    char* buffer = network.window(expert_rank, buffer_offset(round % INTERNODE_COMBINE_BUFFERS));
    return reinterpret_cast<PartialSumList*>(buffer)[source * rounds.words + word];
  }

  /// The sums of this rank's own node for its own tokens.
  FERRY_DEVICE char* own_message(uint32_t round) const {
    return record(network.window(network.local_rank(), buffer_offset(INTERNODE_COMBINE_BUFFERS)),
                  round % WIRE_SLOTS * rounds.tokens);
  }

  FERRY_DEVICE char* record(char* first, uint32_t index) const {
    return first + uint64_t{index} * rounds.record_bytes;
  }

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

  FERRY_DEVICE void make_partial_sum(char* to, uint32_t held) const {
    if (is(args_.signature, OP_COMBINE_WEIGHTS)) {
      if (lane_index() >= plan.topk) return;
      reinterpret_cast<float*>(to)[lane_index()] =
          slot_value(plan, args_.input, uint64_t{held} * plan.topk + lane_index());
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

  FERRY_DEVICE void reduce(uint32_t round, const Task& task) const {
    const uint32_t source_slot = task.index, source = source_of(source_slot);
    const Tile tile = load_tile(bitmap(1, round, source_slot) + task.word);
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

  /// Gives each lane's share, if it has one, to the lane of that share's slot.
  FERRY_DEVICE void sort_by_topk_slot(char* partial, char*& dealt) const {
    const uint32_t slot = partial ? __ldcg(topk_slot_of(partial)) : 0;
    for (uint32_t lanes = __ballot_sync(kAllLanes, partial != nullptr); lanes; lanes &= lanes - 1) {
      char* theirs = from_lane(partial, lowest_bit(lanes));
      if (__shfl_sync(kAllLanes, slot, lowest_bit(lanes)) == lane_index()) dealt = theirs;
    }
  }

  FERRY_DEVICE void finish(uint32_t round, const Task& task) const {
    const Range tokens = tokens_of(round, task.word);
    for (uint32_t token = tokens.begin + task.part; token < min(tokens.end, plan.tokens);
         token += rounds.parts[kFinish]) {
      Sum sum(terms_);
      const Address bias = lane_index() < 2 ? args_.bias[lane_index()] : 0;
      sum.add(bias ? row(bias, token) : nullptr);
      const auto sum_of = [&](uint32_t node) -> const char* {
        if (node >= network.nodes()) return nullptr;
        const Tile tile = load_tile(bitmap(0, round, node) + task.word);
        const uint32_t connection = network.node(node).connection, offset = token - tokens.begin;
        char* message =
            connection == NO_CONNECTION ? own_message(round) : wire_slot(connection, round);
        return goes_there(tile, offset) ? record(message, position_in(tile, offset)) : nullptr;
      };
      if (args_.sent_ids) {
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
