// Makes a plan on one node: each rank learns which tokens it will receive, and in which rows. The
// same kernel serves `OP_COUNT` and `OP_DISPATCH_WEIGHTS`, which skip parts of it; see `PlanArgs`.
//
// Each rank writes only its own memory, apart from signals. It copies its routing (tiles, top-k ids
// and weights) into its staging, and its tokens per expert into its window's header. Its
// descriptors publish both, and tell each peer how many tokens to expect. Each rank then reads
// every peer's staging, and picks out the tokens that come to it.
//
// Routing that does not fit the staging goes in rounds, with two steps between them: after the
// first nobody reads the old round, and the second publishes the new one. A closing step keeps the
// next call from overwriting what a peer still reads.
#include "cuda/intranode/channel.cuh"

namespace ferry {
namespace {

constexpr uint32_t kWarps = 32, kThreads = kWarps * kWarpSize;

/// What this channel knows of one source rank.
struct Source {
  /// This channel's tokens on the source.
  Range tokens;
  /// How many of all its tokens come to this rank, and where they begin among the held rows.
  uint32_t rows;
  uint32_t held_begin;
};

/// One round of one channel's routing in a window. `plan` in `rust/intranode/src/geometry.rs` must
/// agree on its size.
struct Staged {
  Tile* tiles;
  float* weights;
  uint16_t* ids;
};

class Planner {
 public:
  FERRY_DEVICE Planner(const PlanArgs& args, Source* sources)
      : args_(args), plan_(args.plan), channel_(args.peers, args.signature), sources_(sources) {}

  FERRY_DEVICE void run() const {
    ptx::await_previous_kernel();
    if (__syncthreads_or(threadIdx.x == 0 && channel_.call.has_failed())) return;

    // Stage the first round and the experts' counts, and publish them with the descriptors.
    if (!is(OP_COUNT)) stage(0);
    if (!is(OP_DISPATCH_WEIGHTS) && blockIdx.x == 0) publish_expert_counts();
    __syncthreads();
    if (!enter()) return;

    // Add up what this rank receives, by source rank and by local expert.
    __shared__ uint32_t counts[MAX_EXPERTS];
    const bool has_totals = !is(OP_DISPATCH_WEIGHTS) && blockIdx.x == 0;
    if (has_totals) sum_experts(counts);
    const uint32_t rows = place_sources();
    if (is(OP_PLAN) && rows > plan_.capacity) {
      channel_.call.fail(FAULT_OVERFLOW, channel_.rank(), plan_.capacity, rows);
      return;
    }
    const bool ok = !has_totals || warp_index() != kWarps - 1 ||
                    record_totals(channel_.call, plan_, counts, experts().size(), rows);

    // Round by round, record the tokens that come to this rank.
    uint32_t step = 0;
    if (!is(OP_COUNT)) {
      const uint32_t tokens =
          largest_over_peers(channel_, [&](uint32_t peer) { return sources_[peer].tokens.size(); });
      for (uint32_t round = 0; round * args_.round_tokens < tokens; ++round) {
        if (round > 0) {
          if (!channel_.take_step(++step, ok)) return;
          stage(round);
          if (!channel_.take_step(++step)) return;
        }
        pick(round, min(args_.round_tokens, tokens - round * args_.round_tokens));
      }
      fill_rest(args_, rows);
    }

    // Wait until every peer has finished reading this rank's window.
    channel_.take_step(++step, ok);
  }

 private:
  FERRY_DEVICE bool is(Operation operation) const {
    return args_.signature.values[FIELD_OPERATION] == operation;
  }

  FERRY_DEVICE Range experts() const {
    return ExpertSplit(plan_.experts, channel_.ranks()).of(channel_.rank());
  }

  FERRY_DEVICE Staged staged(uint32_t rank) const {
    const uint32_t tiles = (args_.round_tokens / TILE_TOKENS + 2) * channel_.ranks();
    const uint32_t slots = args_.round_tokens * plan_.topk;
    const uint32_t bytes = ceil_div(tiles * sizeof(Tile) + slots * 6, 128) * 128;
    Tile* first = reinterpret_cast<Tile*>(channel_.staging(rank, 0, 1, bytes));
    float* weights = reinterpret_cast<float*>(first + tiles);
    return {first, weights, reinterpret_cast<uint16_t*>(weights + slots)};
  }

  /// Copies one round of this channel's routing into this rank's staging. `OP_PLAN` also keeps the
  /// tiles in the plan.
  FERRY_DEVICE void stage(uint32_t round) const {
    const Range tokens = channel_tokens(plan_.tokens).run(round, args_.round_tokens);
    const Staged to = staged(channel_.rank());
    const uint32_t first_tile = tokens.begin / TILE_TOKENS * channel_.ranks();
    const uint32_t tiles = (tokens.end / TILE_TOKENS + 1) * channel_.ranks() - first_tile;
    for (uint32_t i = kThreads - 1 - threadIdx.x; i < tiles; i += kThreads) {
      const Tile tile = load_tile(at<Tile>(args_.tiles) + first_tile + i);
      to.tiles[i] = tile;
      if (is(OP_PLAN)) at<Tile>(plan_.tiles)[first_tile + i] = tile;
    }
    constexpr uint32_t kInFlight = 4;
    const uint32_t first_slot = tokens.begin * plan_.topk, slots = tokens.size() * plan_.topk;
    for (uint32_t first = threadIdx.x; first < slots; first += kInFlight * kThreads) {
      uint16_t ids[kInFlight] = {};
      float weights[kInFlight] = {};
#pragma unroll
      for (uint32_t j = 0, i = first; j < kInFlight; ++j, i += kThreads) {
        if (i < slots && args_.ids) ids[j] = at<uint16_t>(args_.ids)[first_slot + i];
        if (i < slots && args_.weights) weights[j] = at<float>(args_.weights)[first_slot + i];
      }
#pragma unroll
      for (uint32_t j = 0, i = first; j < kInFlight; ++j, i += kThreads) {
        if (i < slots && args_.ids) to.ids[i] = ids[j];
        if (i < slots && args_.weights) to.weights[i] = weights[j];
      }
    }
  }

  FERRY_DEVICE void publish_expert_counts() const {
    for (uint32_t expert = threadIdx.x; expert < plan_.experts; expert += kThreads) {
      channel_.call.self()->tokens_per_expert[expert] =
          at<uint32_t>(args_.tokens_per_expert)[expert];
    }
  }

  FERRY_DEVICE bool enter() const {
    return channel_.enter(
        is(OP_DISPATCH_WEIGHTS) ? plan_.header : 0,
        [&](uint32_t peer, Descriptor& ours) {
          describe_sent(ours, {args_.tiles, channel_.ranks()}, plan_.tokens, peer);
        },
        [&](uint32_t peer, const Descriptor&, const Descriptor& theirs) {
          sources_[peer] = {channel_tokens(theirs.tokens), theirs.sent_rows};
        });
  }

  /// Finds where each source's rows begin, and returns the rows of all.
  FERRY_DEVICE uint32_t place_sources() const {
    if (warp_index() == 0) {
      running_sum(
          channel_.ranks(), [&](uint32_t peer) { return sources_[peer].rows; },
          [&](uint32_t peer, uint32_t before) {
            sources_[peer].held_begin = before;
            if (is(OP_PLAN) && blockIdx.x == 0) {
              at<uint32_t>(plan_.source_end)[peer] = before + sources_[peer].rows;
            }
          });
    }
    __syncthreads();
    const Source& last = sources_[channel_.ranks() - 1];
    return last.held_begin + last.rows;
  }

  /// Adds up the peers' counts for the local experts. The first warp places the sources meanwhile.
  FERRY_DEVICE void sum_experts(uint32_t* counts) const {
    const Range experts = this->experts();
    for (uint32_t local = kThreads - 1 - threadIdx.x; local < experts.size(); local += kThreads) {
      uint32_t count = 0;
#pragma unroll 8
      for (uint32_t peer = 0; peer < channel_.ranks(); ++peer) {
        if (channel_.call.is_masked(peer)) continue;
        count += __ldcg(&channel_.call.window(peer)->tokens_per_expert[experts.begin + local]);
      }
      counts[local] = count;
    }
  }

  /// Reads one round from every source rank's staging, and records the tokens that come to this
  /// rank. A warp takes a run of one source's top-k slots at a time.
  FERRY_DEVICE void pick(uint32_t round, uint32_t most_tokens) const {
    constexpr uint32_t kInFlight = 4, kRun = kInFlight * kWarpSize;
    const Range experts = this->experts();
    const uint32_t ranks = channel_.ranks(),
                   items = ceil_div(most_tokens * plan_.topk, kRun) * ranks;
    for (uint32_t item = warp_index(); item < items; item += kWarps) {
      const uint32_t rank = channel_.peer_at(item % args_.ranks);
      const Source source = sources_[rank];
      const Range tokens = source.tokens.run(round, args_.round_tokens);
      const Staged from = staged(rank);
      const uint32_t first = item / args_.ranks * kRun + lane_index();
      Tile tiles[kInFlight] = {};
      uint32_t ids[kInFlight] = {}, offsets[kInFlight];
      float weights[kInFlight] = {};
#pragma unroll
      for (uint32_t j = 0, i = first; j < kInFlight; ++j, i += kWarpSize) {
        offsets[j] = i / args_.topk;
        if (offsets[j] >= tokens.size()) continue;
        const uint32_t tile = (tokens.begin % TILE_TOKENS + offsets[j]) / TILE_TOKENS;
        tiles[j] = load_tile(from.tiles + tile * ranks + channel_.rank());
        if (is(OP_PLAN)) ids[j] = __ldcg(from.ids + i);
        if (args_.held_weights) weights[j] = __ldcg(from.weights + i);
      }
#pragma unroll
      for (uint32_t j = 0, i = first; j < kInFlight; ++j, i += kWarpSize) {
        const uint32_t token = tokens.begin + offsets[j];
        if (!goes_there(tiles[j], token)) continue;
        const int32_t local = ids[j] - experts.begin;
        hold(args_, source.held_begin + position_in(tiles[j], token), i - offsets[j] * plan_.topk,
             token, experts.contains(ids[j]) ? local : -1, weights[j]);
      }
    }
  }

  const PlanArgs& args_;
  const PlanView& plan_;
  const Channel channel_;
  Source* sources_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    ferry_plan(const __grid_constant__ PlanArgs args) {
  __shared__ Source sources[MAX_NODE_RANKS];
  Planner(args, sources).run();
}

}  // namespace ferry
