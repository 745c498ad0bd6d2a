// Combines one float for each top-k slot on one node; see `CombineWeightsArgs`.
//
// It goes in rounds. Each expert rank writes its values into the source rank's staging, which is
// `[expert rank][token][top-k slot]` for each channel. A step publishes them, and the source rank
// sums them. Another step, before the next round, keeps them from being overwritten too early.
#include "cuda/intranode/channel.cuh"

namespace ferry {
namespace {

constexpr uint32_t kThreads = 1024;

/// What this channel knows of one source rank.
struct Source {
  /// This channel's tokens on the source rank.
  Range tokens;
  /// Where the held rows for those tokens end, and those of the current round.
  uint32_t rows_end;
  Range round_rows;
};

/// Where `expert_rank` writes its values in the staging of `source`.
FERRY_DEVICE float* inbox(const CombineWeightsArgs& args, const Channel& channel, uint32_t source,
                          uint32_t expert_rank) {
  return reinterpret_cast<float*>(channel.staging(
      source, expert_rank, channel.ranks(), args.round_tokens * args.plan.topk * sizeof(float)));
}

/// The first of `rows` whose token is not below `token`.
FERRY_DEVICE uint32_t first_row_from(const PlanView& plan, Range rows, uint32_t token) {
  while (rows.size() > 0) {
    const uint32_t middle = rows.begin + rows.size() / 2;
    if (__ldg(at<uint32_t>(plan.source_token) + middle) < token) {
      rows.begin = middle + 1;
    } else {
      rows.end = middle;
    }
  }
  return rows.begin;
}

/// Finds the held rows that belong to `round`, and writes their values to their source ranks.
FERRY_DEVICE void send(const CombineWeightsArgs& args, const Channel& channel, Source* sources,
                       uint32_t round) {
  const uint32_t topk = args.plan.topk;
  if (threadIdx.x < channel.ranks()) {
    Source& source = sources[threadIdx.x];
    const uint32_t end = source.tokens.run(round, args.round_tokens).end;
    Range rows = {source.round_rows.end, source.rows_end};
    if (end < source.tokens.end) rows.end = first_row_from(args.plan, rows, end);
    source.round_rows = rows;
  }
  __syncthreads();
  for (uint32_t order = 0; order < channel.ranks(); ++order) {
    const uint32_t peer = channel.peer_at(order);
    const Range rows = sources[peer].round_rows;
    const uint32_t first = sources[peer].tokens.begin + round * args.round_tokens;
    float* to = inbox(args, channel, peer, channel.rank());
    for (uint32_t i = threadIdx.x; i < rows.size() * topk; i += kThreads) {
      const uint32_t token = __ldg(at<uint32_t>(args.plan.source_token) + rows.begin + i / topk);
      to[(token - first) * topk + i % topk] = slot_value(
          args.plan, args.input, {args.held_ids, args.id_bytes}, uint64_t{rows.begin} * topk + i);
    }
  }
}

FERRY_DEVICE void sum(const CombineWeightsArgs& args, const Channel& channel, uint32_t round) {
  const uint32_t topk = args.plan.topk;
  const Range tokens = channel_tokens(args.plan.tokens).run(round, args.round_tokens);
  const TileTable tiles = {args.plan.tiles, channel.ranks()};
  for (uint32_t i = threadIdx.x; i < tokens.size() * topk; i += kThreads) {
    const uint32_t token = tokens.begin + i / topk;
    float total = 0;
#pragma unroll 4
    for (uint32_t expert_rank = 0; expert_rank < channel.ranks(); ++expert_rank) {
      const float value = __ldcg(inbox(args, channel, channel.rank(), expert_rank) + i);
      if (goes_there(tiles.tile(token, expert_rank), token)) total += value;
    }
    at<float>(args.output)[tokens.begin * topk + i] = total;
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    ferry_combine_weights(const __grid_constant__ CombineWeightsArgs args) {
  __shared__ Source sources[MAX_NODE_RANKS];
  const Channel channel(args.peers, args.signature);

  // Exchange descriptors, which say which held rows belong to this channel.
  const auto describe = [&](uint32_t peer, Descriptor& ours) {
    describe_sent(ours, {args.plan.tiles, channel.ranks()}, args.plan.tokens, peer);
    ours.held_begin = channel.held_from(peer).begin;
  };
  const auto on_peer = [&](uint32_t peer, const Descriptor& ours, const Descriptor& theirs) {
    sources[peer] = {channel_tokens(theirs.tokens),
                     ours.held_begin + theirs.sent_end,
                     {0, ours.held_begin + theirs.sent_begin}};
  };
  if (!channel.begin(&args.plan) || !channel.exchange(describe, on_peer)) return;

  // Send and sum, round by round.
  const uint32_t tokens =
      largest_over_peers(channel, [&](uint32_t peer) { return sources[peer].tokens.size(); });
  // The last round's sum reads only this rank's own staging, so no step need follow it.
  for (uint32_t round = 0; round == 0 || round * args.round_tokens < tokens; ++round) {
    if (round > 0 && !channel.take_step(2 * round)) return;
    send(args, channel, sources, round);
    if (!channel.take_step(2 * round + 1)) return;
    sum(args, channel, round);
  }
}

}  // namespace ferry
