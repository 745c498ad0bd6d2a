// Normal-mode combine across nodes, and the combine of top-k weights. combine_rounds.cuh has the
// protocol, which serves two kinds of cell:
//
// - Normally a token is one cell. Each expert rank makes one partial sum for it, and each forwarder
//   adds up its node's, so that the token crosses back once from each node.
// - If the `SumOrder` forbids those sums, a token has a cell for each top-k slot. At most one rank
//   serves a cell, and the forwarder only copies that rank's row. Empty cells take no room in a
//   message.
#include "cuda/internode/combine_rounds.cuh"

namespace ferry {
namespace {

/// The combine in which a token is one cell.
class NodeSums : public CombineRounds<NodeSums> {
 public:
  using CombineRounds::CombineRounds;

  FERRY_DEVICE uint32_t token_cells() const { return 1; }
  FERRY_DEVICE uint32_t served_cells(Tile held) const { return held.bits; }

  FERRY_DEVICE void stage(char* to, uint32_t held, uint32_t) const {
    const IdTable ids = {args_.held_ids, args_.id_bytes};
    const uint64_t index = uint64_t{held} * plan.topk + lane_index();
    const bool exists = lane_index() < plan.topk;
    if (is(args_.signature, OP_COMBINE_WEIGHTS)) {
      if (exists) {
        reinterpret_cast<float*>(to)[lane_index()] = slot_value(plan, args_.input, ids, index);
      }
      return;
    }
    if (is_by_slot() && is_last_slot(exists && ids[index] >= 0 ? 0 : NO_ROUTE)) {
      *topk_slot_of(to) = lane_index();
    }
    sum_own_rows(to, held);
  }

  /// Sums the node's partial sums, with a lane for each local rank.
  template <class Partial>
  FERRY_DEVICE void merge(char* to, Partial partial_of) const {
    Sum sum(terms_);
    char* by_slot = nullptr;
    for (uint32_t first = 0; first < network.local_ranks(); first += kWarpSize) {
      char* partial = partial_of(first + lane_index());
      if (is_by_slot()) {
        sort_by_topk_slot(partial, by_slot);
      } else {
        sum.add(partial);
      }
    }
    if (is_by_slot()) sum.add(by_slot);
    store(sum, to, args_.packs);
  }

  FERRY_DEVICE void map_cells(uint32_t round) const {
    map_nodes(round, [&](uint32_t node, uint32_t word) {
      return sent_to_node(plan.tiles, tokens_in(round, word), node);
    });
  }

  FERRY_DEVICE void finish(uint32_t round, const Task& task) const {
    const Range tokens = tokens_in(round, task.word);
    for (uint32_t token = tokens.begin + task.part; token < min(tokens.end, plan.tokens);
         token += rounds.parts[kFinish]) {
      Sum sum(terms_);
      add_biases(sum, token);
      const uint32_t biases = sum.count();
      const auto add_node = [&](uint32_t node) {
        sum.add(returned_row(round, task.word, token - tokens.begin, node));
      };
      if (is_by_slot()) {
        // A lane for each top-k slot: a node's row is added at the last slot that the node serves.
        const uint32_t expert_rank = expert_rank_of_slot(args_, token);
        const uint32_t node =
            expert_rank == NO_ROUTE ? NO_ROUTE : network.rank_info(expert_rank).node;
        add_node(is_last_slot(node) ? node : NO_ROUTE);
      } else {
        for (uint32_t first = 0; first < network.nodes(); first += kWarpSize) {
          add_node(first + lane_index());
        }
      }
      store_result<3, 2>(sum, biases, token, {0, args_.row_bytes});
    }
  }

 private:
  FERRY_DEVICE bool is_by_slot() const { return args_.sum_order == SUM_BY_SLOT; }

  /// Where a staged partial sum names the last top-k slot that it serves. Only `SUM_BY_SLOT` makes
  /// room for that.
  FERRY_DEVICE uint32_t* topk_slot_of(char* partial) const {
    return reinterpret_cast<uint32_t*>(partial + rounds.record_bytes - kVectorBytes);
  }

  /// Hands each lane's partial sum, if it has one, to the lane whose index is its top-k slot.
  FERRY_DEVICE void sort_by_topk_slot(char* partial, char*& sorted) const {
    const uint32_t slot = partial ? __ldcg(topk_slot_of(partial)) : 0;
    for (uint32_t lanes = __ballot_sync(kAllLanes, partial != nullptr); lanes; lanes &= lanes - 1) {
      char* theirs = from_lane(partial, lowest_bit(lanes));
      if (__shfl_sync(kAllLanes, slot, lowest_bit(lanes)) == lane_index()) sorted = theirs;
    }
  }
};

/// The combine in which a token has a cell for each top-k slot. A lane stands for one cell of a
/// word. The expert rank and the source rank each find from their own ids which cells have rows.
class SingleRows : public CombineRounds<SingleRows> {
 public:
  using CombineRounds::CombineRounds;

  FERRY_DEVICE uint32_t token_cells() const { return all_.token_cells; }

  FERRY_DEVICE uint32_t served_cells(Tile held) const {
    if (held.bits == 0) return 0;
    int32_t expert = -1;
    if (own_slot() < plan.topk && goes_there(held, own_token())) {
      const uint64_t index = uint64_t{position_in(held, own_token())} * plan.topk + own_slot();
      expert = IdTable{args_.held_ids, args_.id_bytes}[index];
    }
    return __ballot_sync(kAllLanes, has_row(expert < 0 ? NO_EXPERT : expert, 0));
  }

  /// Rows are copied unless they must be summed, since even a sum of one term turns -0 into 0.
  FERRY_DEVICE void stage(char* to, uint32_t held, uint32_t slot) const {
    if (!is_by_expert()) {
      if (plan.slot_row || args_.weights) return sum_own_rows(to, held);
      return copy(to, row(args_.input, held));
    }
    // The source rank cannot know that a row was dropped, so it gets zeros.
    const int32_t index = __ldg(at<int32_t>(plan.slot_row) + uint64_t{held} * plan.topk + slot);
    index < 0 ? zero_bytes(to, args_.row_bytes) : copy(to, row(args_.input, index));
  }

  template <class Partial>
  FERRY_DEVICE void merge(char* to, Partial partial_of) const {
    for (uint32_t first = 0; first < network.local_ranks(); first += kWarpSize) {
      char* partial = partial_of(first + lane_index());
      const uint32_t lanes = __ballot_sync(kAllLanes, partial != nullptr);
      if (lanes == 0) continue;
      if (!args_.packs) return copy(to, from_lane(partial, lowest_bit(lanes)));
      Sum sum(terms_);
      sum.add(partial);
      return sum.store_packed<4, 1>(to, {0, args_.row_bytes}, args_.element_type);
    }
  }

  /// Clears the nodes' bitmaps, enters the cells that have rows, and then counts them.
  FERRY_DEVICE void map_cells(uint32_t round) const {
#pragma unroll 1
    for (uint32_t i = lane_index(); i < network.nodes() * rounds.words; i += kWarpSize) {
      bitmap(kByNode, round, i / rounds.words)[i % rounds.words] = {};
    }
    __syncwarp();
#pragma unroll 1
    for (uint32_t word = 0; word < rounds.words; ++word) {
      const uint32_t node = serving_node(tokens_in(round, word));
      const uint32_t cells = __match_any_sync(kAllLanes, node);
      if (node != NO_ROUTE && lane_index() == lowest_bit(cells)) {
        bitmap(kByNode, round, node)[word].bits = cells;
      }
    }
    __syncwarp();
    map_nodes(round, [&](uint32_t node, uint32_t word) {
      return load_tile(bitmap(kByNode, round, node) + word).bits;
    });
  }

  /// A word has few tokens with many rows each, so several tasks may divide a token's columns.
  FERRY_DEVICE void finish(uint32_t round, const Task& task) const {
    const Range tokens = tokens_in(round, task.word);
    const uint32_t parts = rounds.parts[kFinish], team = max(1u, parts / tokens.size());
    const Range bytes = Range{0, args_.row_bytes}.run(
        task.part % team, ceil_div(args_.row_bytes, team * kWarpBytes) * kWarpBytes);
    if (bytes.size() == 0 || tokens.begin >= plan.tokens) return;
    const char* from = returned_row(round, task.word, lane_index(), serving_node(tokens));
    const uint32_t own = tokens.begin + own_token();
    const float weight = from && args_.slot_weights
                             ? __ldg(at<float>(args_.slot_weights) + own * plan.topk + own_slot())
                             : 1;
#pragma unroll 1
    for (uint32_t token = tokens.begin + task.part / team; token < min(tokens.end, plan.tokens);
         token += parts / team) {
      Sum sum(terms_);
      add_biases(sum, token);
      const uint32_t biases = sum.count();
      sum.add(token == own ? from : nullptr, weight);
      store_result<2, 4>(sum, biases, token, bytes);
    }
  }

 private:
  /// The token of this lane's cell, as an offset in the word, and the cell's top-k slot.
  FERRY_DEVICE uint32_t own_token() const { return lane_index() / token_cells(); }
  FERRY_DEVICE uint32_t own_slot() const { return lane_index() % token_cells(); }

  /// Whether each expert returns a row for a token, rather than each expert rank.
  FERRY_DEVICE bool is_by_expert() const { return plan.slot_row && args_.sum_order == SUM_ONCE; }

  /// Whether this lane's cell has a row, given the expert that its slot names and that expert's
  /// rank. An expert's row takes the token's first slot that names it, and a rank's the last.
  FERRY_DEVICE bool has_row(uint32_t expert, uint32_t rank) const {
    const uint32_t key =
        expert == NO_EXPERT ? NO_ROUTE : (is_by_expert() ? expert : rank) * kWarpSize + own_token();
    return is_by_expert() ? is_first_slot(key) && key != NO_ROUTE : is_last_slot(key);
  }

  /// The node that returns a row for this lane's cell of this rank's own `tokens`, or `NO_ROUTE`.
  FERRY_DEVICE uint32_t serving_node(Range tokens) const {
    const uint32_t token = tokens.begin + own_token();
    const bool exists = token < min(tokens.end, plan.tokens) && own_slot() < plan.topk;
    const uint32_t expert =
        exists ? __ldg(at<uint16_t>(args_.sent_ids) + token * plan.topk + own_slot()) : NO_EXPERT;
    const uint32_t rank = rank_of_expert(args_, expert);
    return has_row(expert, rank) ? network.rank_info(rank).node : NO_ROUTE;
  }

  /// Copies a row into a record.
  FERRY_DEVICE void copy(char* to, const char* from) const {
    if (alignment_bits(from, args_.row_bytes) % kVectorBytes != 0) {
      return copy_in(to, from, args_.row_bytes);
    }
    copy_from_wire(to, from, args_.row_bytes);
  }
};

}  // namespace

extern "C" __global__ void __launch_bounds__(INTERNODE_WARPS* kWarpSize, 1)
    ferry_internode_combine(const __grid_constant__ InternodeCombineArgs args) {
  SharedMemory shared;
  char* buffer = shared.take<char>(warp_count() * args.base.chunk_bytes) +
                 warp_index() * args.base.chunk_bytes;
  uint64_t* loaded = shared.take<uint64_t>(warp_count()) + warp_index();
  Sum::Terms& terms = shared.take<Sum::Terms>(warp_count())[warp_index()];
  Mover::prepare(loaded);
  const Call call = {args.base.peers, args.base.signature, Network::epoch()};
  Mover mover(call, buffer, args.base.chunk_bytes, loaded);
  if (args.token_cells == 0) return NodeSums(args, terms, mover).run();
  SingleRows(args, terms, mover).run();
}

}  // namespace ferry
