// Planning on one node: DeepEP's layout, its exchange of counts, and the grouping of rows by
// expert, in one kernel and one exchange. It is an eager call, as `channel.cuh` describes those.
//
// 1. Each channel numbers its tokens, and writes its counts and their routes into the eager buffers
//    of the expert ranks (`routes.cuh`).
// 2. If a dispatch follows and the batch is small, the rank also stages its rows, so that they do
// not
//    have to wait for the counts.
// 3. The descriptors publish all of that, and each block waits for all blocks of all ranks.
// 4. Each block adds up the counts, and writes the tables for the tokens of its channel
//    (`placement.cuh`).
//
// If a channel has more tokens than a message holds, it counts all of them first. The later rounds
// of routes then go between two steps: one that frees the message, and one that publishes the next.
#include "cuda/intranode/placement.cuh"

namespace ferry {
namespace {

class Planner {
 public:
  FERRY_DEVICE Planner(const PlanArgs& args, Source* sources)
      : args_(args),
        channel_(args.peers, args.signature),
        sources_(sources),
        router_(args, channel_, shared_),
        placement_(args, channel_, sources, shared_) {}

  FERRY_DEVICE void run() const {
    const bool counts_only = is(args_.signature, OP_COUNT), plans = makes_plan(args_.signature);
    const Range tiles = channel_tiles(args_.plan.tokens);
    router_.reset();
    ptx::await_previous_kernel();
    Router::Choice choice = router_.load(tiles);
    if (!channel_.begin(is(args_.signature, OP_DISPATCH_WEIGHTS) ? &args_.plan : nullptr)) return;

    // Stage the rows of a small batch. Each block does a part, whichever tokens it routes.
    if (args_.plan.tokens < args_.rows.token_limit) {
      stage_tokens(args_.rows, args_.plan.tokens,
                   eager_tokens(args_.peers, channel_.rank(), channel_.call.epoch), gridDim.x);
    }

    // Pass 0 counts all of the channel's tokens, and sends their routes too if they are one round.
    // Pass `r + 1` sends round `r` unless that is done, and records the tokens that arrive in it.
    const bool is_one_round = tiles.size() <= args_.round_tiles;
    for (uint32_t pass = 0, rounds = 1; pass <= rounds; ++pass) {
      const uint32_t round = pass - 1;
      if (pass > 1 && !channel_.take_step(2 * round - 1)) return;
      const Range now = pass == 0                     ? tiles
                        : is_one_round || counts_only ? Range{}
                                                      : tiles.run(round, args_.round_tiles);
      if (pass > 0) choice = router_.load(now);
      router_.route(now, choice, pass == 0 && plans, !counts_only && (pass > 0 || is_one_round));
      if (pass == 0) {
        router_.send_counts();
        if (!is_one_round) __syncthreads(), router_.reset(), __syncthreads();
        continue;
      }
      router_.end_round();
      if (!(round == 0 ? exchange(rounds) : next_round(round))) return;
      if (round + 1 == rounds) ptx::admit_next_kernel();
      if (round == 0 && !is(args_.signature, OP_DISPATCH_WEIGHTS)) placement_.record_counts();
      if (counts_only) return;
      placement_.hold_round(round);
    }

    // Complete the tables.
    placement_.fill_padding();
    if (plans) placement_.complete_tiles();
    if (plans && args_.topk_idx) placement_.report_first_unrouted();
  }

 private:
  /// Publishes the first round, waits for that of all ranks, and adds up the counts. Sets `rounds`
  /// to the most that any rank needs for this channel.
  FERRY_DEVICE bool exchange(uint32_t& rounds) const {
    __syncthreads();
    // Routing may have found that the layout is older than the membership.
    const Call& call = channel_.call;
    if (call.is_masking() && __syncthreads_or(threadIdx.x == 0 && call.has_failed())) return false;
    const auto describe = [&](uint32_t, Descriptor& ours) { ours.tokens = args_.plan.tokens; };
    const auto on_peer = [&](uint32_t peer, const Descriptor&, const Descriptor& theirs) {
      sources_[peer].tokens = theirs.tokens;
    };
    if (!channel_.exchange(describe, on_peer, gridDim.x)) return false;
    const uint32_t tiles = largest_over_peers(
        channel_, [&](uint32_t peer) { return channel_tiles(sources_[peer].tokens).size(); });
    if (tiles > args_.round_tiles && !is(args_.signature, OP_COUNT)) {
      rounds = ceil_div(tiles, args_.round_tiles);
    }
    return placement_.add_counts();
  }

  /// Publishes a later round, and waits for that of this channel on all ranks.
  FERRY_DEVICE bool next_round(uint32_t round) const {
    if (!channel_.take_step(2 * round)) return false;
    placement_.begin_round();
    __syncthreads();
    return true;
  }

  const PlanArgs& args_;
  const Channel channel_;
  Source* sources_;
  SharedMemory shared_;
  const Router router_;
  const Placement placement_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(PLAN_WARPS* kWarpSize, 1)
    ferry_plan(const __grid_constant__ PlanArgs args) {
  __shared__ Source sources[MAX_NODE_RANKS];
  Planner(args, sources).run();
}

}  // namespace ferry
