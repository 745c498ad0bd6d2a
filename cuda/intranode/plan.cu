// Planning on one node: DeepEP's layout, its exchange of counts, and the grouping of rows by
// expert, in one kernel and one exchange. It is an eager call, as `channel.cuh` describes those.
//
// 1. Each channel numbers its tokens, and writes its counts and their routes into the eager buffers
//    of the expert ranks (`routes.cuh`).
// 2. If a dispatch follows and the batch is small, the rank also stages its rows, so that they do
//    not have to wait for the counts.
// 3. The descriptors publish all of that, and each block waits for all blocks of all ranks.
// 4. Each block adds up the counts, and writes the tables for the tokens of its channel
//    (`tables.cuh`).
//
// If a channel has more tokens than a message holds, it counts all of them first. The later rounds
// of routes then go between two steps: one that frees the message, and one that publishes the next.
#include "cuda/intranode/tables.cuh"

namespace ferry {
namespace {

class Planner {
 public:
  FERRY_DEVICE Planner(const PlanArgs& args, Source* sources)
      : args_(args),
        channel_(args.peers, args.signature),
        sources_(sources),
        router_(args, channel_, shared_),
        tables_(args, channel_, sources, shared_) {}

  FERRY_DEVICE void run() const {
    const bool counts_only = is(args_.signature, OP_COUNT), plans = makes_plan(args_.signature);
    const Range tiles = channel_tiles(args_, args_.plan.tokens);
    router_.reset();
    ptx::await_previous_kernel();
    Router::Choice choice = router_.load(tiles);
    if (!channel_.begin(is(args_.signature, OP_DISPATCH_WEIGHTS) ? &args_.plan : nullptr)) return;

    // Stage the rows of a small batch. Each block does a part, whichever tokens it routes.
    if (args_.plan.tokens < args_.rows.token_limit) {
      char* staged = eager_tokens(args_.peers, channel_.rank(), channel_.call.epoch);
      if (args_.rows.cast.format == FORMAT_PLAIN) [[likely]] {
        stage_tokens<false>(args_.rows, args_.plan.tokens, staged, gridDim.x);
      } else {
        stage_tokens<true>(args_.rows, args_.plan.tokens, staged, gridDim.x);
        // Loading it again frees its registers for the cast.
        choice = router_.load(tiles);
      }
    }

    // Number the channel's tokens, and send their counts and the first round of their routes.
    if (tiles.size() <= args_.round_tiles || counts_only) [[likely]] {
      router_.route(tiles, choice, plans, !counts_only);
      router_.send_counts();
    } else {
      router_.route(tiles, choice, plans, false);
      router_.send_counts();
      __syncthreads();
      router_.reset();
      __syncthreads();
      router_.route(tiles.run(0, args_.round_tiles), choice, false, true);
    }
    router_.end_round();

    // Wait for those of all ranks, and record the counts and the tokens that have arrived.
    uint32_t rounds = 1;
    if (!exchange(rounds)) return;
    if (rounds == 1) ptx::admit_next_kernel();
    if (!is(args_.signature, OP_DISPATCH_WEIGHTS)) tables_.record_counts();
    if (counts_only) return;
    const bool holds = warp_index() < TableWriter::holding_warps();
    if (holds) {
      if (plans && args_.topk_idx) tables_.report_first_unrouted();
      tables_.hold_round(0);
    } else {
      tables_.fill_padding();
      if (plans) tables_.complete_tiles();
    }

    // Exchange the later rounds.
    for (uint32_t round = 1; round < rounds; ++round) [[unlikely]] {
      if (!channel_.take_step(2 * round - 1)) return;
      const Range now = tiles.run(round, args_.round_tiles);
      router_.route(now, router_.load(now), false, true);
      router_.end_round();
      if (!channel_.take_step(2 * round)) return;
      tables_.begin_round();
      __syncthreads();
      if (holds) tables_.hold_round(round);
    }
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
      sources_[peer].tiles = channel_tiles(args_, theirs.tokens);
    };
    if (!channel_.exchange(describe, on_peer, gridDim.x)) return false;
    const uint32_t tiles =
        largest_over_peers(channel_, [&](uint32_t peer) { return sources_[peer].tiles.size(); });
    if (tiles > args_.round_tiles && !is(args_.signature, OP_COUNT)) {
      rounds = ceil_div(tiles, args_.round_tiles);
    }
    return tables_.add_counts();
  }

  const PlanArgs& args_;
  const Channel channel_;
  Source* sources_;
  SharedMemory shared_;
  const Router router_;
  const TableWriter tables_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(PLAN_WARPS* kWarpSize, 1)
    ferry_plan(const __grid_constant__ PlanArgs args) {
  __shared__ Source sources[MAX_NODE_RANKS];
  touch_arguments(args);
  Planner(args, sources).run();
}

}  // namespace ferry
