// The protocol that brings rows back from the expert ranks to their tokens. They take a dispatch's
// path backwards. A token has one or more *cells*, and at most one row for each cell crosses back
// from each node. Rounds, bitmaps and messages count cells where those of a dispatch count tokens.
// combine.cu says what a cell holds, and rounds.cuh schedules the three stages:
//
// 1. Publish. An expert rank writes its *partial sum* for each cell that it serves into its
//    staging, unless its input is lent and can be read in place. It also writes a `PartialSumList`
//    there for each source rank and word, and then raises `filled` in its node.
// 2. Reduce. Once the whole node has raised `filled`, a forwarder merges the node's partial sums
//    for each cell of its sources into their wire slots, and for its own cells into its staging. It
//    then raises `freed` in its node, and puts the messages with `SIGNAL_ROUND`.
// 3. Finish. The source rank waits for its forwarders' messages, and sums each token's biases and
//    the rows of its cells into the output.
//
// A staging buffer is reused once the whole node has raised `freed` for its last round. A wire slot
// is reused once the source rank has acknowledged it with an empty put, at the end of stage 3.
#ifndef CUDA_INTERNODE_COMBINE_ROUNDS_CUH_
#define CUDA_INTERNODE_COMBINE_ROUNDS_CUH_

#include "cuda/common/sum.cuh"
#include "cuda/internode/rounds.cuh"

namespace ferry {

/// The `Flow` of `run_rounds` for that protocol. `Derived` knows what a cell holds. A warp calls
/// its methods:
///
///   token_cells()           the cells of a token
///   served_cells(held)      the cells of a word that this rank serves, given the tokens it holds
///   stage(to, held, cell)   stores this rank's partial sum for one cell of a held token
///   merge(to, partial_of)   stores the node's row for a cell; `partial_of(local_rank)` may be null
///   map_cells(round)        finds this rank's cells that each node serves, for `map_nodes`
///   finish(round, task)     sums the task's tokens into the output
template <class Derived>
class CombineRounds : public RoundBase {
 public:
  static constexpr uint32_t kLag = REDUCE_LAG;

  FERRY_DEVICE CombineRounds(const InternodeCombineArgs& args, Sum::Terms& terms, Mover& mover)
      : RoundBase(args.base.peers, args.base.signature, args.internode, args.rounds,
                  args.base.plan),
        all_(args),
        args_(args.base),
        terms_(terms),
        mover_(mover) {}

  FERRY_DEVICE void run() const {
    if (begin()) run_rounds(*this);
  }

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
      // The messages have no bitmaps, so work out from the plan which cells each has. Then wait
      // for the rows of this node and of the others.
      derived().map_cells(round);
      return await_closed(kReduce, round + 1) && await_wire_slots(network.forwarders(), round);
    }

    // Reduce: wait for the node's partial sums, and find the cells that have any.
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
    derived().finish(round, task);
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

    if (!network.node_is_waiting()) return false;
    announce(&InternodeState::freed, round + 1);
    return network.put_each({1, indices(kReduce)}, [&](uint32_t source_slot) {
      const uint64_t records = records_in(bitmap(kBySourceSlot, round, source_slot));
      count_rows(source_of(source_slot), records, 0);
      return put_of(network.connection_of(source_slot), round, records * all_.returned_bytes);
    });
  }

 protected:
  static constexpr uint32_t kPublish = 0, kReduce = 1, kFinish = 2;

  /// The tokens whose cells one word of a round stands for.
  FERRY_DEVICE Range tokens_in(uint32_t round, uint32_t word) const {
    const Range cells = tokens_of(round, word);
    return {cells.begin / derived().token_cells(), cells.end / derived().token_cells()};
  }

  FERRY_DEVICE char* row(Address rows, uint32_t index) const {
    return at<char>(rows) + uint64_t{index} * all_.row_stride;
  }

  /// Stores a sum of rows that are not in wire memory.
  FERRY_DEVICE void store(const Sum& sum, char* to, bool packs = false) const {
    sum.store_through(mover_, to, args_.row_bytes, args_.element_type, packs);
  }

  /// Stores `bytes` of a token's result: the sum of its `biases`, and of the rows that have
  /// returned.
  template <uint32_t kRuns, uint32_t kTerms>
  FERRY_DEVICE void store_result(const Sum& sum, uint32_t biases, uint32_t token,
                                 Range bytes) const {
    char* to = row(args_.output, token);
    if (args_.packs)
      return sum.store_unpacked<kRuns, kTerms>(to, bytes, args_.element_type, biases);
    sum.store<kRuns, kTerms>(to, bytes, args_.element_type);
  }

  /// Stores the weighted sum of this rank's rows for the received token with index `held`.
  FERRY_DEVICE void sum_own_rows(char* to, uint32_t held) const {
    const int32_t index = output_index(plan, held);
    if (!plan.slot_row && !args_.weights) {
      // The token's only row is copied. A later sum turns -0 into 0, and makes every NaN the same.
      const RowPlace from = {row(args_.input, held)}, place = {lane_index() == 0 ? to : nullptr};
      return mover_.move(
          from, [&] { return place; }, args_.row_bytes, 0, ptx::evict_first(), ptx::evict_normal());
    }
    Sum sum(terms_);
    sum.add(index < 0 ? nullptr : row(args_.input, index),
            index >= 0 && args_.weights ? __ldg(at<float>(args_.weights) + index) : 1);
    store(sum, to);
  }

  /// Records which of this rank's cells each node serves, from `bits_of(node, word)`.
  template <class Bits>
  FERRY_DEVICE void map_nodes(uint32_t round, Bits bits_of) const {
    make_bitmaps(network.nodes(), bits_of, [&](uint32_t node, uint32_t word, Tile tile) {
      bitmap(kByNode, round, node)[word] = tile;
    });
  }

  /// In one thread: the row that `node` has returned for cell `offset` of a word, or null.
  FERRY_DEVICE const char* returned_row(uint32_t round, uint32_t word, uint32_t offset,
                                        uint32_t node) const {
    if (node >= network.nodes()) return nullptr;
    const Tile tile = load_tile(bitmap(kByNode, round, node) + word);
    const uint32_t connection = network.node(node).connection;
    char* message = connection == NO_CONNECTION ? own_message(round) : wire_slot(connection, round);
    return goes_there(tile, offset) ? returned(message, position_in(tile, offset)) : nullptr;
  }

  FERRY_DEVICE void add_biases(Sum& sum, uint32_t token) const {
    const Address bias = lane_index() < 2 ? args_.bias[lane_index()] : 0;
    sum.add(bias ? row(bias, token) : nullptr);
  }

  const InternodeCombineArgs& all_;
  const CombineArgs& args_;
  Sum::Terms& terms_;
  Mover& mover_;

 private:
  FERRY_DEVICE const Derived& derived() const { return static_cast<const Derived&>(*this); }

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

  /// Where this rank keeps its own node's rows for its own cells, which need no put.
  FERRY_DEVICE char* own_message(uint32_t round) const {
    return record(network.window(network.local_rank(), buffer_offset(INTERNODE_COMBINE_BUFFERS)),
                  round % WIRE_SLOTS * rounds.tokens);
  }

  FERRY_DEVICE char* record(char* first, uint32_t index) const {
    return first + uint64_t{index} * rounds.record_bytes;
  }

  /// The same in a message.
  FERRY_DEVICE char* returned(char* message, uint32_t index) const {
    return message + uint64_t{index} * all_.returned_bytes;
  }

  FERRY_DEVICE void count_rows(uint32_t peer, uint64_t written, uint64_t read) const {
    if (!is(args_.signature, OP_COMBINE)) return;
    network.call.count_traffic(peer, written * returned_bytes(args_.packs, args_.row_bytes),
                               read * args_.row_bytes);
  }

  /// Lists this rank's partial sums for one word of one source rank, and stages the task's part of
  /// them unless the input is lent.
  FERRY_DEVICE void publish(uint32_t round, const Task& task) const {
    const uint32_t source = peer_at(task.index);
    const Tile held = held_from(source, tokens_in(round, task.word));
    const uint32_t bits = derived().served_cells(held), cells = derived().token_cells();
    const uint64_t first = uint64_t{source} * rounds.tokens + task.word * kWarpSize;
    PartialSumList ours = {buffer_offset(round % INTERNODE_COMBINE_BUFFERS) + rounds.head_bytes +
                               first * rounds.record_bytes,
                           rounds.record_bytes, bits};
    if (args_.input_offset) {
      // A lent input has one row for each held token, and so serves one of its cells.
      ours = {args_.input_offset + uint64_t{held.before} * all_.row_stride, all_.row_stride, bits};
    }
    if (task.part == 0 && lane_index() == 0)
      partial_sum_list(network.local_rank(), round, source, task.word) = ours;
    if (args_.input_offset) return;
    char* partials = network.window(network.local_rank(), ours.offset);
    for_each_bit(bits, task.part, rounds.parts[kPublish], [&](uint32_t offset, uint32_t index) {
      derived().stage(record(partials, index), position_in(held, offset / cells), offset % cells);
    });
    mover_.drain();
  }

  /// Merges the node's partial sums for each of the task's cells.
  FERRY_DEVICE void reduce(uint32_t round, const Task& task) const {
    const uint32_t source_slot = task.index, source = source_of(source_slot);
    const Tile tile = load_tile(bitmap(kBySourceSlot, round, source_slot) + task.word);
    char* message = source_slot == 0 ? own_message(round)
                                     : wire_slot(network.connection_of(source_slot), round);
    ptx::fence_bulk_global();
    for_each_bit(tile.bits, task.part, rounds.parts[kReduce], [&](uint32_t offset, uint32_t index) {
      const auto partial_of = [&](uint32_t expert_rank) -> char* {
        if (expert_rank >= network.local_ranks() || network.call.is_local_rank_masked(expert_rank))
          return nullptr;
        // One load reads the whole list: its offset in `x` and `y`, its stride, and its bits.
        const uint4 words = __ldcg(reinterpret_cast<const uint4*>(
            &partial_sum_list(expert_rank, round, source, task.word)));
        const Tile theirs = {words.w, 0};
        if (index == 0) count_rows(network.rank_of(expert_rank), 0, __popc(theirs.bits));
        if (!goes_there(theirs, offset)) return nullptr;
        return network.window(expert_rank, uint64_t{words.y} << 32 | words.x) +
               uint64_t{position_in(theirs, offset)} * words.z;
      };
      derived().merge(returned(message, tile.before + index), partial_of);
    });
  }
};

}  // namespace ferry

#endif  // CUDA_INTERNODE_COMBINE_ROUNDS_CUH_
