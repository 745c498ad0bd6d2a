// Makes a plan across nodes (`OP_PLAN`), or sends top-k weights along one (`OP_DISPATCH_WEIGHTS`).
//
// This is a dispatch in which a token's record is its routing, its weights and expert ids, instead
// of its row. dispatch_rounds.cuh has the protocol. The entry kernel has already told each rank how
// many rows it gets from each source rank.
//
// A receiver has no plan yet that says which tokens are its own. So the head of a message also has
// a bitmap for each rank of the node, with the tokens that go to that rank and their positions
// among all that the source rank sends it.
#include "cuda/internode/dispatch_rounds.cuh"

namespace ferry {
namespace {

class Planner : public DispatchRounds<Planner> {
 public:
  FERRY_DEVICE Planner(const InternodePlanArgs& args, const Rounds& rounds)
      : DispatchRounds(args.base.peers, args.base.signature, args.internode, rounds,
                       args.base.plan),
        args_(args.base) {}

  FERRY_DEVICE void run() {
    if (!begin()) return;

    // Copy the layout's tiles into the plan, and mark the rows past the last received one as empty.
    const uint32_t tiles = (plan.tokens / TILE_TOKENS + 1) * network.ranks();
    for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; plans() && i < tiles;
         i += gridDim.x * blockDim.x) {
      at<Tile>(plan.tiles)[i] = load_tile(at<Tile>(args_.tiles) + i);
    }
    fill_rest(args_, at<PlanHeader>(plan.header)->rows, blockIdx.x * blockDim.x + threadIdx.x,
              gridDim.x * blockDim.x);

    // Exchange the routing.
    run_rounds(*this);
  }

  FERRY_DEVICE Address tiles() const { return args_.tiles; }

  /// Writes each rank's bitmap into the head of the message for its node.
  FERRY_DEVICE void describe(uint32_t round) const {
#pragma unroll 2
    for (uint32_t i = lane_index(); i < network.ranks() * rounds.words; i += kWarpSize) {
      const uint32_t rank = i / rounds.words, word = i % rounds.words;
      const RankInfo info = network.rank_info(rank);
      reinterpret_cast<Tile*>(outgoing(info.node, round))[tile_index(info.local_rank, word)] =
          sent_to(args_.tiles, tokens_of(round, word), rank);
    }
  }

  /// Stores the token's weights and ids to each record, with a lane for each top-k slot.
  FERRY_DEVICE void write(uint32_t token, char* record) const {
    const uint32_t slot = lane_index(), index = token * plan.topk + slot;
    const bool exists = slot < plan.topk;
    const float weight = exists && args_.weights ? __ldg(at<float>(args_.weights) + index) : 0;
    const uint16_t id = exists && plans() ? __ldg(at<uint16_t>(args_.ids) + index) : 0;
    for (uint32_t lanes = __ballot_sync(kAllLanes, record != nullptr); lanes; lanes &= lanes - 1) {
      float* weights = reinterpret_cast<float*>(from_lane(record, lowest_bit(lanes)));
      if (!exists) continue;
      weights[slot] = weight;
      reinterpret_cast<uint16_t*>(weights + plan.topk)[slot] = id;
    }
  }

  /// Fills the plan's tables for this rank's tokens in one word of a message.
  FERRY_DEVICE void gather(const char* message, uint32_t source, uint32_t round,
                           const Task& task) const {
    const Tile* tiles = reinterpret_cast<const Tile*>(message);
    const Tile records = load_tile(tiles + task.word);
    const Tile held = load_tile(tiles + tile_index(network.local_rank(), task.word));
    const uint32_t first_row = held_begin(plan, source);
    const Range tokens = tokens_of(round, task.word);
    const Range experts = ExpertSplit(plan.experts, network.ranks()).of(network.rank());
    if (held.bits == 0) return;
    for (uint32_t i = task.part * kWarpSize + lane_index(); i < tokens.size() * plan.topk;
         i += rounds.parts[STAGES - 1] * kWarpSize) {
      const uint32_t offset = i / plan.topk, slot = i - offset * plan.topk;
      if (!goes_there(held, offset)) continue;
      const auto* weights =
          reinterpret_cast<const float*>(message + record_offset(position_in(records, offset)));
      const uint32_t id = __ldcg(reinterpret_cast<const uint16_t*>(weights + plan.topk) + slot);
      hold(args_, first_row + position_in(held, offset), slot, tokens.begin + offset,
           experts.contains(id) ? int32_t(id - experts.begin) : -1, __ldcg(weights + slot));
    }
  }

  FERRY_DEVICE void finish_task() const {}
  FERRY_DEVICE void count(uint32_t, uint32_t) const {}

 private:
  FERRY_DEVICE bool plans() const { return is(args_.signature, OP_PLAN); }

  /// Where a word of the bitmap of `local_rank` is in a message's head. The node's bitmap is first.
  FERRY_DEVICE uint32_t tile_index(uint32_t local_rank, uint32_t word) const {
    return (1 + local_rank) * rounds.words + word;
  }

  const PlanArgs& args_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(INTERNODE_WARPS* kWarpSize, 1)
    ferry_internode_plan(const __grid_constant__ InternodePlanArgs args) {
  // A round has room for many tokens, since their records are small. If no rank has that many, it
  // shrinks, so that a decoding step runs no tasks for empty words.
  __shared__ Rounds rounds;
  if (threadIdx.x == 0) {
    const Peers& peers = args.base.peers;
    const Schedule& schedule =
        at<WindowHeader>(peers.windows[peers.local_rank])->internode.schedule;
    rounds = args.rounds;
    while (rounds.words > 1 && rounds.tokens / 2 >= schedule.most_tokens) {
      rounds.words /= 2, rounds.tokens /= 2;
    }
  }
  Planner(args, rounds).run();
}

}  // namespace ferry
