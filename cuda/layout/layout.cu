// Computes a rank's layout from its top-k ids: how many tokens go to each rank, node and expert,
// and each token's position among those that go to a rank. It talks to no peer.
//
// Blocks take spans of `LAYOUT_SPAN_TOKENS` tokens. For each span a block sets a bit in shared
// memory for every token and rank that it goes to, and writes those out as `Tile::bits`. It adds
// its counts to the window's `LayoutScratch` with atomics.
//
// No block waits for another. The last to finish copies the counts to the outputs, leaves the
// scratch at zero for the next launch, and computes `Tile::before`.
#include "cuda/common/routing.cuh"

namespace ferry {
namespace {

constexpr uint32_t kSpanTiles = LAYOUT_SPAN_TOKENS / TILE_TOKENS;

/// A block's shared memory.
struct Tables {
  /// `[experts]`, for all of the block's spans.
  uint32_t* tokens_per_expert;
  /// `[kSpanTiles][ranks]` and `[kSpanTiles][nodes]`: a bit for each token of the span.
  uint32_t* rank_bits;
  uint32_t* node_bits;
};

FERRY_DEVICE bool is_masked(const LayoutArgs& args, uint32_t rank) {
  return args.masked && __ldg(at<uint8_t>(args.masked) + rank);
}

/// Records that the token at `offset` in its span goes to `rank`, and so to its node.
FERRY_DEVICE void mark(const LayoutArgs& args, const Tables& tables, uint32_t offset,
                       uint32_t rank) {
  const uint32_t node = args.nodes == 1 ? 0 : __ldg(at<uint32_t>(args.node_of_rank) + rank);
  const uint32_t tile = offset / TILE_TOKENS, bit = 1u << offset % TILE_TOKENS;
  atomicOr(&tables.rank_bits[tile * args.ranks + rank], bit);
  atomicOr(&tables.node_bits[tile * args.nodes + node], bit);
}

/// Reads a span's ids into `tables`, and writes their 16-bit copy.
FERRY_DEVICE void mark_span(const LayoutArgs& args, const Tables& tables, Range span) {
  const SlotReader reader({args.topk_idx, args.id_bytes}, args.topk, args.experts);
  const ExpertSplit split(args.experts, args.ranks);
  const uint32_t step = reader.tokens_per_warp();
  for (uint32_t token = span.begin + warp_index() * step; token < span.end;
       token += warp_count() * step) {
    const Slot slot = reader.read({token, span.end});
    const bool goes_to_masked = slot.is_routed() && is_masked(args, split.rank_of(slot.expert));
    if (slot.exists) at<uint16_t>(args.ids)[slot.index] = goes_to_masked ? NO_EXPERT : slot.expert;
    if (slot.out_of_range) {
      atomicMax(&at<LayoutScratch>(args.scratch)->first_unrouted, ~uint32_t(slot.index));
    }
    if (!slot.counts || goes_to_masked || args.given_ranks) continue;
    atomicAdd(&tables.tokens_per_expert[slot.expert], 1);
    mark(args, tables, slot.token - span.begin, split.rank_of(slot.expert));
  }
  if (!args.given_ranks) return;
  const uint8_t* given = at<uint8_t>(args.given_ranks) + uint64_t{span.begin} * args.ranks;
  for (uint32_t i = threadIdx.x; i < span.size() * args.ranks; i += blockDim.x) {
    const uint32_t rank = i % args.ranks;
    if (given[i] && !is_masked(args, rank)) mark(args, tables, i / args.ranks, rank);
  }
}

/// Writes a span's bits to the outputs, and adds its tokens per node to the scratch.
FERRY_DEVICE void store_span(const LayoutArgs& args, const Tables& tables, Range span) {
  const uint32_t first_tile = span.begin / TILE_TOKENS;
  const uint32_t tiles = min(kSpanTiles, args.tokens / TILE_TOKENS + 1 - first_tile);
  for (uint32_t i = threadIdx.x; i < tiles * args.ranks; i += blockDim.x) {
    at<Tile>(args.tiles)[first_tile * args.ranks + i].bits = tables.rank_bits[i];
  }
  uint8_t* in_rank = at<uint8_t>(args.token_in_rank) + uint64_t{span.begin} * args.ranks;
  for (uint32_t i = threadIdx.x; i < span.size() * args.ranks; i += blockDim.x) {
    const uint32_t token = i / args.ranks, rank = i % args.ranks;
    in_rank[i] =
        tables.rank_bits[token / TILE_TOKENS * args.ranks + rank] >> token % TILE_TOKENS & 1;
  }
  for (uint32_t node = threadIdx.x; node < args.nodes; node += blockDim.x) {
    uint32_t tokens = 0;
    for (uint32_t tile = 0; tile < kSpanTiles; ++tile) {
      tokens += __popc(tables.node_bits[tile * args.nodes + node]);
    }
    atomicAdd(&at<LayoutScratch>(args.scratch)->tokens_per_node[node], tokens);
  }
}

/// A warp fills in `Tile::before` for one rank. Each lane takes a run of tiles at a time.
FERRY_DEVICE void sum_tiles(const LayoutArgs& args, uint32_t rank) {
  constexpr uint32_t kRun = 8;
  const uint32_t tiles = args.tokens / TILE_TOKENS + 1;
  Tile* column = at<Tile>(args.tiles) + rank;
  uint32_t total = 0;
  for (uint32_t base = 0; base < tiles; base += kRun * kWarpSize) {
    const uint32_t first = base + lane_index() * kRun;
    uint32_t counts[kRun], sum = 0;
#pragma unroll
    for (uint32_t i = 0; i < kRun; ++i) {
      counts[i] = first + i < tiles ? __popc(__ldcg(&column[(first + i) * args.ranks].bits)) : 0;
      sum += counts[i];
    }
    uint32_t before = total + inclusive_sum(sum) - sum;
#pragma unroll
    for (uint32_t i = 0; i < kRun; ++i) {
      if (first + i < tiles) column[(first + i) * args.ranks].before = before;
      before += counts[i];
    }
    total = __shfl_sync(kAllLanes, before, kWarpSize - 1);
  }
  if (lane_index() == 0) at<uint32_t>(args.tokens_per_rank)[rank] = total;
}

/// The last block's work.
FERRY_DEVICE void finish(const LayoutArgs& args) {
  LayoutScratch& scratch = *at<LayoutScratch>(args.scratch);
  // The counts go to the last threads, since the first warps have the most tiles to sum.
  const uint32_t thread = blockDim.x - 1 - threadIdx.x;
  for (uint32_t i = thread; i <= args.experts + args.nodes; i += blockDim.x) {
    if (i < args.experts) {
      at<uint32_t>(args.tokens_per_expert)[i] = args.given_counts
                                                    ? at<uint32_t>(args.given_counts)[i]
                                                    : atomicExch(&scratch.tokens_per_expert[i], 0);
    } else if (const uint32_t node = i - args.experts; node < args.nodes) {
      at<uint32_t>(args.tokens_per_node)[node] = atomicExch(&scratch.tokens_per_node[node], 0);
    } else if (const uint32_t first = atomicExch(&scratch.first_unrouted, 0)) {
      report_unrouted(args.status, {args.topk_idx, args.id_bytes}, ~first, args.topk, args.experts);
    }
  }
  __syncwarp();
  for (uint32_t rank = warp_index(); rank < args.ranks; rank += warp_count()) sum_tiles(args, rank);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(1024, 1)
    ferry_layout(const __grid_constant__ LayoutArgs args) {
  LayoutScratch& scratch = *at<LayoutScratch>(args.scratch);
  SharedMemory shared;
  const Tables tables = {shared.take<uint32_t>(args.experts),
                         shared.take<uint32_t>(kSpanTiles * args.ranks),
                         shared.take<uint32_t>(kSpanTiles * args.nodes)};
  for (uint32_t i = threadIdx.x; i < args.experts; i += blockDim.x) tables.tokens_per_expert[i] = 0;

  // Mark and store this block's spans. A span that begins at the end has no tokens, but it has the
  // last tile.
  for (uint32_t begin = blockIdx.x * LAYOUT_SPAN_TOKENS; begin <= args.tokens;
       begin += gridDim.x * LAYOUT_SPAN_TOKENS) {
    const Range span = {begin, min(args.tokens, begin + LAYOUT_SPAN_TOKENS)};
    for (uint32_t i = threadIdx.x; i < kSpanTiles * (args.ranks + args.nodes); i += blockDim.x) {
      tables.rank_bits[i] = 0;
    }
    __syncthreads();
    mark_span(args, tables, span);
    __syncthreads();
    store_span(args, tables, span);
    __syncthreads();
  }

  // Add this block's tokens per expert to the scratch. The last block completes the outputs.
  for (uint32_t i = threadIdx.x; i < args.experts; i += blockDim.x) {
    if (const uint32_t tokens = tables.tokens_per_expert[i]) {
      atomicAdd(&scratch.tokens_per_expert[i], tokens);
    }
  }
  if (is_last_block(&scratch.finished_blocks)) finish(args);
}

}  // namespace ferry
