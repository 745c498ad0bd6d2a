// The expert rank's half of planning: it turns the messages that `routes.cuh` describes into the
// plan's tables.
//
// A token's row is the rows of all earlier sources, plus those of its source's earlier channels,
// plus its number in its own channel. Every block adds up the counts of all channels for itself, so
// the blocks need no barrier between them.
#ifndef CUDA_INTRANODE_TABLES_CUH_
#define CUDA_INTRANODE_TABLES_CUH_

#include "cuda/intranode/routes.cuh"

namespace ferry {

/// What this channel knows of one source rank.
struct Source {
  /// All of its tokens.
  uint32_t tokens;
  /// The tiles that this channel takes of those.
  Range tiles;
  /// Of the tokens that this channel of it sends here, those of the present round.
  Range round;
  /// This rank's own tokens that earlier channels send to it.
  uint32_t sent_before;
};

/// A block writes the plan's tables for the tokens of its channel. Its counts in shared memory have
/// a column for the held tokens, and then one for each local expert.
class TableWriter {
 public:
  FERRY_DEVICE TableWriter(const PlanArgs& args, const Channel& channel, Source* sources,
                           SharedMemory& shared)
      : args_(args),
        plan_(args.plan),
        channel_(channel),
        sources_(sources),
        columns_(split_of(args).of(args.peers.rank).size() + 1),
        first_(shared.take<uint32_t>(args.peers.ranks * columns_)),
        from_source_(shared.take<uint32_t>(args.peers.ranks * columns_)),
        totals_(shared.take<uint32_t>(columns_)),
        expert_begin_(shared.take<uint32_t>(columns_)) {}

  /// Once the counts are added, the first warps *hold* the tokens that have arrived, while the last
  /// ones *finish* the tables.
  FERRY_DEVICE static uint32_t finishing_warps() { return warp_count() / 4; }
  FERRY_DEVICE static uint32_t holding_warps() { return warp_count() - finishing_warps(); }

  /// The block adds up the counts that have arrived. Returns false, with a fault, if the rows do
  /// not fit the plan.
  FERRY_DEVICE bool add_counts() const {
    add_channels();
    __syncthreads();
    const uint32_t warp = warp_index();
    return __syncthreads_and(warp == 0 ? place_experts() : warp != 1 || place_sources());
  }

  /// One warp of the first block writes the plan's counts, or the status block's.
  FERRY_DEVICE void record_counts() const {
    if (blockIdx.x != 0 || warp_index() != holding_warps() - 1) return;
    const uint32_t most_tokens =
        largest_over_peers(channel_, [&](uint32_t peer) { return sources_[peer].tokens; });
    record_totals(channel_.call, plan_, args_.expert_copies, totals_ + 1, experts(), held(),
                  most_tokens);
    if (!makes_plan(args_.signature)) return;
    for (uint32_t source = lane_index(); source < channel_.ranks(); source += kWarpSize) {
      // No channel comes before this one, so that is where the source's first token is held.
      const uint32_t end = first_[source * columns_] + from_source_[source * columns_];
      at<uint32_t>(plan_.source_end)[source] = end;
      if (args_.token_copies.source_end) at<uint32_t>(args_.token_copies.source_end)[source] = end;
    }
  }

  /// The block learns where the next round ends. A `__syncthreads` must follow.
  FERRY_DEVICE void begin_round() const {
    if (threadIdx.x >= channel_.ranks()) return;
    Range& round = sources_[threadIdx.x].round;
    round = {round.end, round_end(threadIdx.x)};
  }

  /// The holding warps record the tokens of a round. They divide the sources among them.
  FERRY_DEVICE void hold_round(uint32_t round) const {
    constexpr uint32_t kInFlight = 4;
    const uint32_t ranks = channel_.ranks(), sharers = max(holding_warps() / args_.ranks, 1u);
    const uint32_t step = sharers * kWarpSize;
#pragma unroll 1
    for (uint32_t part = warp_index(); part < ranks * sharers; part += holding_warps()) {
      const uint32_t source = part % args_.ranks,
                     slots = sources_[source].round.size() * plan_.topk;
      if (slots == 0) continue;
      const uint32_t first_token =
          (sources_[source].tiles.begin + round * args_.round_tiles) * TILE_TOKENS;
      const uint2* routes = reinterpret_cast<const uint2*>(own().routes(source));
#pragma unroll 1
      for (uint32_t first = part / args_.ranks * kWarpSize + lane_index(); first < slots;
           first += kInFlight * step) {
        uint2 words[kInFlight] = {};
        float weights[kInFlight] = {};
#pragma unroll
        for (uint32_t j = 0, i = first; j < kInFlight; ++j, i += step) {
          if (i < slots) words[j] = __ldcg(routes + i);
          if (i < slots && args_.weights) weights[j] = __ldcg(own().weights(source) + i);
        }
#pragma unroll 1
        for (uint32_t i = first; i < min(slots, first + kInFlight * step); i += step) {
          const SlotRoute route = {uint16_t(words[0].x), uint16_t(words[0].x >> 16), words[0].y};
          hold_slot(source, i, first_token + route.token, route, weights[0]);
#pragma unroll
          for (uint32_t j = 1; j < kInFlight; ++j)
            words[j - 1] = words[j], weights[j - 1] = weights[j];
        }
      }
    }
  }

  /// The finishing warps of the grid fill the entries of the tables that no token has.
  FERRY_DEVICE void fill_padding() const {
    const uint32_t warps = gridDim.x * finishing_warps();
    const uint32_t warp = (warp_index() - holding_warps()) * gridDim.x + blockIdx.x;
    const uint32_t thread = warp * kWarpSize + lane_index();
    fill_rest(args_, held(), thread, warps * kWarpSize);
    if (!plan_.slot_row) return;
    float* weights = at<float>(args_.row_weights);
#pragma unroll 1
    for (uint32_t expert = warp; expert < experts(); expert += warps) {
#pragma unroll 1
      for (uint32_t row = expert_begin_[expert] + totals_[1 + expert] + lane_index();
           row < expert_begin_[expert + 1]; row += kWarpSize) {
        if (weights) weights[row] = 0;
        if (makes_plan(args_.signature)) at<int32_t>(plan_.row_token)[row] = -1;
      }
    }
#pragma unroll 1
    for (uint32_t row = expert_begin_[experts()] + thread; weights && row < plan_.output_rows;
         row += warps * kWarpSize) {
      weights[row] = 0;
    }
  }

  /// The finishing warps add the tokens of earlier channels to the tiles that the block has
  /// written.
  FERRY_DEVICE void complete_tiles() const {
    const Range tiles = sources_[channel_.rank()].tiles;
    const uint32_t ranks = channel_.ranks();
#pragma unroll 1
    for (uint32_t i = threadIdx.x - holding_warps() * kWarpSize; i < tiles.size() * ranks;
         i += finishing_warps() * kWarpSize) {
      if (const uint32_t before = sources_[i % args_.ranks].sent_before) {
        atomicAdd(&at<Tile>(plan_.tiles)[tiles.begin * ranks + i].before, before);
      }
    }
  }

  /// One warp of the first block tells the host of this rank's first id that is out of range.
  FERRY_DEVICE void report_first_unrouted() const {
    if (blockIdx.x != 0 || warp_index() != holding_warps() - 2) return;
    uint32_t first = 0;
    for (uint32_t channel = lane_index(); channel < gridDim.x; channel += kWarpSize) {
      first = max(first, __ldcg(own().sent(channel) + channel_.ranks()));
    }
    first = __reduce_max_sync(kAllLanes, first);
    if (first == 0 || lane_index() != 0) return;
    report_unrouted(args_.peers.status, {args_.topk_idx, args_.id_bytes}, ~first, plan_.topk,
                    plan_.experts);
  }

 private:
  FERRY_DEVICE RouteBuffer own() const { return {args_, channel_, channel_.rank()}; }
  FERRY_DEVICE uint32_t experts() const { return columns_ - 1; }
  FERRY_DEVICE uint32_t held() const { return totals_[0]; }

  FERRY_DEVICE uint32_t round_end(uint32_t source) const {
    return channel_.call.is_masked(source) ? 0 : __ldcg(own().round_end(source));
  }

  /// Sums the `count` of each channel. Returns that of all channels, and that of the earlier ones.
  template <class Count>
  FERRY_DEVICE static uint2 over_channels(Count count) {
    constexpr uint32_t kInFlight = 16;
    uint2 sums = {};
#pragma unroll 1
    for (uint32_t first = 0; first < gridDim.x; first += kInFlight) {
      uint32_t counts[kInFlight];
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i) {
        counts[i] = first + i < gridDim.x ? __ldcg(count(first + i)) : 0;
      }
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i) {
        sums.x += counts[i];
        sums.y += first + i < blockIdx.x ? counts[i] : 0;
      }
    }
    return sums;
  }

  FERRY_DEVICE void add_channels() const {
    const uint32_t ranks = channel_.ranks();
    if (const uint32_t peer = blockDim.x - 1 - threadIdx.x; peer < ranks) {
      const uint32_t end = round_end(peer);
      sources_[peer].sent_before =
          over_channels([&](uint32_t channel) { return own().sent(channel) + peer; }).y;
      sources_[peer].round = {0, end};
    }
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < ranks * columns_; i += blockDim.x) {
      const uint32_t source = i / columns_, column = i - source * columns_;
      const auto count = [&](uint32_t channel) { return own().counts(source, channel) + column; };
      const uint2 sums = channel_.call.is_masked(source) ? uint2{} : over_channels(count);
      from_source_[i] = sums.x, first_[i] = sums.y;
    }
  }

  /// Adds the earlier sources' tokens to `first_` in one column, and returns the tokens of all.
  FERRY_DEVICE uint32_t add_sources(uint32_t column) const {
    uint32_t total = 0;
#pragma unroll 8
    for (uint32_t i = column; i < channel_.ranks() * columns_; i += columns_) {
      first_[i] += total;
      total += from_source_[i];
    }
    return totals_[column] = total;
  }

  /// A warp finds where each source's held tokens begin.
  FERRY_DEVICE bool place_sources() const {
    if (lane_index() != 0) return true;
    const uint32_t held = add_sources(0);
    return held <= plan_.capacity || is(args_.signature, OP_COUNT) ||
           channel_.call.fail(FAULT_OVERFLOW, channel_.rank(), plan_.capacity, held);
  }

  /// A warp finds where each expert's rows begin.
  FERRY_DEVICE bool place_experts() const {
    const auto clipped = [&](uint64_t row) { return min(row, uint64_t{plan_.output_rows}); };
    const uint64_t rows = running_sum(
        experts(),
        [&](uint32_t expert) { return padded(add_sources(1 + expert), plan_.alignment); },
        [&](uint32_t expert, uint64_t before) { expert_begin_[expert] = clipped(before); });
    if (lane_index() != 0) return true;
    expert_begin_[experts()] = clipped(rows);
    // If the held tokens do not fit either, `place_sources` reports those.
    return !plan_.slot_row || rows <= plan_.output_rows || held_by_all() > plan_.capacity ||
           has_room(channel_.call, plan_, rows);
  }

  FERRY_DEVICE uint32_t held_by_all() const {
    uint32_t held = 0;
#pragma unroll 1
    for (uint32_t source = 0; source < channel_.ranks(); ++source)
      held += from_source_[source * columns_];
    return held;
  }

  /// Records slot `index` of the round's message from `source`.
  FERRY_DEVICE void hold_slot(uint32_t source, uint32_t index, uint32_t token, SlotRoute route,
                              float weight) const {
    const uint32_t* first = first_ + source * columns_;
    const uint32_t in_round = index / args_.topk, slot = index - in_round * plan_.topk;
    const uint32_t held = first[0] + sources_[source].round.begin + in_round;
    const int32_t expert =
        route.expert == SlotRoute::kElsewhere ? -1 : route.expert & ~SlotRoute::kRepeats;
    hold(args_, held, slot, token, expert, weight);
    if (!plan_.slot_row) return;

    const uint32_t row =
        expert < 0 ? ~0u : expert_begin_[expert] + first[1 + expert] + route.number;
    const bool has_row = row < plan_.output_rows, repeats = route.expert & SlotRoute::kRepeats;
    if (has_row && !repeats && args_.row_weights) at<float>(args_.row_weights)[row] = weight;
    if (!makes_plan(args_.signature)) return;
    const int32_t own_row = row, entry = repeats ? -2 - own_row : own_row;
    at<int32_t>(plan_.slot_row)[uint64_t{held} * plan_.topk + slot] = has_row ? entry : -1;
    if (has_row && !repeats) at<uint32_t>(plan_.row_token)[row] = held;
  }

  const PlanArgs& args_;
  const PlanView& plan_;
  const Channel channel_;
  Source* sources_;
  uint32_t columns_;
  /// `[ranks][columns]`: the number of the first token from this channel of each source.
  uint32_t* first_;
  /// `[ranks][columns]`: the tokens from all channels of each source.
  uint32_t* from_source_;
  uint32_t* totals_;
  uint32_t* expert_begin_;
};

}  // namespace ferry

#endif  // CUDA_INTRANODE_TABLES_CUH_
