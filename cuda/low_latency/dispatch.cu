// Low-latency dispatch on one node. `exchange.cuh` has the signals that order the two halves, and
// says when a low-latency slot may be reused. `slot.cuh` has the slot's layout.
//
// Send half (`send.cuh`): the source rank stages each token once in its own low-latency slot, cast
// if asked. Into every rank's slot it writes how many rows it has for each of that rank's
// experts, and a route for each top-k slot: the expert, and the position among those rows.
//
// Receive half: once all ranks have sent, the expert rank has every count, and so knows the final
// row of every token. It reads each token once from its source rank's slot, and stores it for each
// local expert that it goes to, behind the rows of the lower source ranks. For each row it records
// a `Return`, which tells combine where the row came from.
#include "cuda/low_latency/send.cuh"

namespace ferry {
namespace {

class Dispatcher {
 public:
  FERRY_DEVICE explicit Dispatcher(const LowLatencyDispatchArgs& args)
      : args_(args), call_(args.call), exchange_(args.call, 0) {
    SharedMemory shared;
    buffers_ = shared.take<char>(call_.movers * call_.chunk_bytes);
    loaded_ = shared.take<uint64_t>(call_.movers);
    senders_ = shared.take<Sender>(ranks());
    tallies_ = shared.take<uint32_t>(0);
  }

  FERRY_DEVICE void run() const {
    // Send: stage the rows, write the routes, and signal every rank.
    if (!(exchange_.runs(HALF_SEND) ? send() : exchange_.begin())) return;
    if (!exchange_.runs(HALF_RECEIVE)) return;

    // Wait until every rank has sent.
    const uint32_t warp = warp_index(), warps = gridDim.x * warp_count();
    if (warp < call_.movers) Mover::prepare(loaded_ + warp);
    if (!exchange_.await_senders(senders_)) return;
    ptx::admit_next_kernel();

    // Write the counts. The last warps do that, since the first have the most rows to move.
    write_counts(warps - 1 - spread_warp_index(), warps);

    // Copy the rows from their source ranks to the output.
    if (warp < call_.movers) {
      gather();
    } else if (moves_scales_apart(most_tokens())) {
      gather_scales();
    }
  }

 private:
  /// `record_row` has the counts of this many peers in flight.
  static constexpr uint32_t kPeersAtOnce = 4;
  /// `copy_scales` has this many of a row's scales in flight.
  static constexpr uint32_t kScalesAtOnce = 16;

  FERRY_DEVICE uint32_t ranks() const { return exchange_.ranks(); }
  FERRY_DEVICE DispatchSlot slot(uint32_t rank) const { return {args_, exchange_, rank}; }

  FERRY_DEVICE bool send() const {
    // The first blocks have the most to stage, so the last ones route.
    uint32_t peer = gridDim.x - 1 - blockIdx.x;
    if (warp_index() >= args_.routers) {
      Stager stager(args_, spread_warp_index() - args_.routers * gridDim.x,
                    (warp_count() - args_.routers) * gridDim.x);
      if (!exchange_.begin()) return false;
      stager.stage(slot(exchange_.rank()));
    } else if (peer < ranks()) {
      Router router(args_, tallies_);
      if (!exchange_.begin()) return false;
#pragma unroll 1
      for (; peer < ranks(); peer += gridDim.x) router.route(exchange_, peer);
    } else if (!exchange_.begin()) {
      return false;
    }
    exchange_.finish_send(0);
    return true;
  }

  /// How many rows come from all sources together.
  FERRY_DEVICE uint32_t total_rows() const {
    uint32_t rows = 0;
#pragma unroll 1
    for (uint32_t source = lane_index(); source < ranks(); source += kWarpSize) {
      rows += slot(exchange_.rank()).totals()[source];
    }
    return __reduce_add_sync(kAllLanes, rows);
  }

  /// The source ranks in the order in which this rank takes them: from the next rank round to
  /// itself.
  FERRY_DEVICE uint32_t source_at(uint32_t order) const {
    return wrap(exchange_.rank() + 1 + order, ranks());
  }

  /// Warp `index` of `count` writes its part of the counts that the caller sees, and of the plan's
  /// header.
  FERRY_DEVICE void write_counts(uint32_t index, uint32_t count) const {
    const uint32_t experts = split_of(args_).of(exchange_.rank()).size();
#pragma unroll 1
    for (uint32_t expert = index; expert <= experts; expert += count) {
      if (expert == experts) {
        const PlanHeader header = exchange_.call.new_plan(total_rows());
        if (lane_index() == 0) *at<PlanHeader>(args_.plan.header) = header;
        return;
      }
      const uint32_t* counts = slot(exchange_.rank()).counts(expert);
      const uint32_t rows = running_sum(
          ranks(), [&](uint32_t source) { return counts[source]; },
          [&](uint32_t source, uint32_t before) {
            at<uint64_t>(args_.source_range)[expert * ranks() + source] =
                uint64_t{before} << 32 | counts[source];
          });
      if (lane_index() == 0) report_rows(args_, expert, rows);
    }
  }

  /// A mover's unit of work: one token of the source rank `source_at(order)`. Consecutive items are
  /// the same token of different sources.
  struct Item {
    uint32_t token;
    uint32_t order;
    /// In lane `k`, the route of top-k slot `k`.
    SlotRoute route;
  };

  FERRY_DEVICE Item load_item(uint32_t index) const {
    Item item = {index / args_.ranks, index % args_.ranks};
    const uint32_t source = source_at(item.order);
    if (item.token < senders_[source].tokens() && lane_index() < call_.topk) {
      item.route = slot(exchange_.rank()).routes(source)[item.token * call_.topk + lane_index()];
    }
    return item;
  }

  FERRY_DEVICE uint32_t most_tokens() const {
    uint32_t tokens = 0;
#pragma unroll 1
    for (uint32_t peer = lane_index(); peer < ranks(); peer += kWarpSize) {
      tokens = max(tokens, senders_[peer].tokens());
    }
    return __reduce_max_sync(kAllLanes, tokens);
  }

  /// Whether the warps that are not movers copy the scales. Unless the output's scales are
  /// row-major, a mover stores each scale of its row to a different sector. With many tokens it is
  /// faster to give neighbouring rows to the lanes of a warp, whose stores then coalesce.
  /// But scales that land apart from their rows could not be counted as arrived with them.
  FERRY_DEVICE bool moves_scales_apart(uint32_t tokens) const {
    const bool is_strided = args_.output_scales.column_stride > 1 && !args_.arrived;
    return args_.lists_offset && is_strided && tokens >= LISTED_TOKENS;
  }

  /// The main loop of a mover.
  FERRY_DEVICE void gather() const {
    if (spread_warp_index() >= call_.max_tokens * ranks()) return;
    const uint32_t tokens = most_tokens(), end = tokens * ranks();
    const uint32_t scale_columns = moves_scales_apart(tokens) ? 0 : args_.scale_columns;
    const uint32_t warp = warp_index(), movers = gridDim.x * call_.movers;
    uint32_t index = spread_warp_index();
    if (index >= end) return;
    Item next = load_item(index);
    Mover mover(exchange_.call, buffers_ + warp * call_.chunk_bytes, call_.chunk_bytes,
                loaded_ + warp);
    ptx::fence_bulk_global();
    if (kIsFull && args_.arrived) [[unlikely]]
      return gather_in_passes(mover, end);
    for (; index < end; index += movers) {
      const Item item = next;
      if (index + movers < end) next = load_item(index + movers);
      if (__any_sync(kAllLanes, item.route.row != NO_ROUTE)) take(mover, item, scale_columns);
    }
    // The end of the kernel completes the stores, but they must have left shared memory.
    ptx::bulk_wait_read();
  }

  /// The same if the caller counts the rows that have arrived.
  FERRY_DEVICE void gather_in_passes(Mover& mover, uint32_t end) const {
#pragma unroll 1
    for (uint32_t pass = 0; pass < ARRIVAL_PASSES; ++pass) {
#pragma unroll 1
      for (uint32_t index = spread_warp_index(); index < end; index += gridDim.x * call_.movers) {
        const Item item = load_item(index);
        const uint32_t first = __reduce_min_sync(kAllLanes, item.route.row);
        if (first == NO_ROUTE || arrival_pass(args_, first >> 16) != pass) continue;
        take(mover, item, args_.scale_columns);
        mover.drain();
        if (item.route.row != NO_ROUTE) count_arrival(args_, item.route.row >> 16, 1);
      }
    }
  }

  FERRY_DEVICE RowPlace staged(const Item& item) const {
    return slot(source_at(item.order)).staged(item.token);
  }

  FERRY_DEVICE void take(Mover& mover, const Item& item, uint32_t scale_columns) const {
    move_token(mover, args_, staged(item), scale_columns, [&] { return record_row(item); });
  }

  /// If this lane's top-k slot has a row here, records its source and returns where it goes.
  ///
  /// Combine pushes rows in the order of the `Return`s, so those take the peers in turn: the first
  /// row of each, then the second of each that has one, and so on. The rows in flight then always
  /// spread over all links. This rank's own rows come last, since combine may have no need to copy
  /// them, and would otherwise leave some blocks with less to do than others.
  FERRY_DEVICE RowPlace record_row(const Item& item) const {
    if (item.route.row == NO_ROUTE) return {};
    const DispatchSlot own = slot(exchange_.rank());
    const uint32_t source = source_at(item.order), expert = item.route.row >> 16;
    const bool is_own = source == exchange_.rank();
    const uint32_t turn = is_own ? MAX_LOW_LATENCY_TOKENS * MAX_TOPK : item.route.index;
    uint32_t position = item.route.row & 0xffff, index = is_own ? item.route.index : 0;
#pragma unroll 1
    for (uint32_t first = 0; first < ranks(); first += kPeersAtOnce) {
      uint32_t counts[kPeersAtOnce] = {}, totals[kPeersAtOnce] = {};
#pragma unroll
      for (uint32_t i = 0, peer = first; i < kPeersAtOnce; ++i, ++peer) {
        if (peer < source) counts[i] = own.counts(expert)[peer];
        if (peer < ranks() && peer != exchange_.rank()) totals[i] = own.totals()[peer];
      }
#pragma unroll
      for (uint32_t i = 0; i < kPeersAtOnce; ++i) {
        position += counts[i];
        index += min(totals[i], turn + (first + i < source));
      }
    }

    const uint32_t row = expert * capacity() + position;
    describe_row(args_, row, item.token, staged(item).row);
    at<Return>(args_.plan.returns)[index] = {
        row, source << ORIGIN_RANK_SHIFT | (item.token * call_.topk + lane_index())};
    return expert_row(args_, expert, position);
  }

  FERRY_DEVICE uint32_t capacity() const { return ranks() * call_.max_tokens; }

  /// Copies the scales apart from the rows. A task is `kScalesAtOnce` columns of one expert, so
  /// that a row's loads from its source rank do not follow one another. The warps that work on one
  /// task take its rows round-robin, one in each lane.
  FERRY_DEVICE void gather_scales() const {
    const uint32_t experts = split_of(args_).of(exchange_.rank()).size();
    const uint32_t warps = gridDim.x * (warp_count() - call_.movers);
    const uint32_t tasks = experts * ceil_div(args_.scale_columns, kScalesAtOnce);
    const uint32_t warps_per_task = max(warps / max(tasks, 1u), 1u);
    const DispatchSlot own = slot(exchange_.rank());
#pragma unroll 1
    for (uint32_t i = spread_warp_index() - gridDim.x * call_.movers; i < tasks * warps_per_task;
         i += warps) {
      const uint32_t expert = i % tasks % experts, column = i % tasks / experts * kScalesAtOnce;
#pragma unroll 1
      for (uint32_t row = i / tasks * kWarpSize + lane_index();;
           row += warps_per_task * kWarpSize) {
        uint32_t source = 0, position = row;
#pragma unroll 4
        for (uint32_t peer = 0, end = 0; peer < ranks(); ++peer) {
          end += own.counts(expert)[peer];
          if (row >= end) source = peer + 1, position = row - end;
        }
        if (source == ranks()) break;
        copy_scales(expert_row(args_, expert, row).scales,
                    slot(source).staged(own.list(expert, source)[position]).scales, column);
      }
      __syncwarp();
    }
  }

  /// One thread copies one row's scales from column `first`, up to `kScalesAtOnce` of them. It can
  /// load whole vectors, since staged scales are padded.
  FERRY_DEVICE void copy_scales(uint32_t* to, const uint32_t* from, uint32_t first) const {
    uint4 vectors[kScalesAtOnce / 4] = {};
#pragma unroll
    for (uint32_t i = 0, column = first; i < kScalesAtOnce / 4; ++i, column += 4) {
      if (column < args_.scale_columns)
        vectors[i] = __ldcg(reinterpret_cast<const uint4*>(from + column));
    }
    const uint32_t stride = args_.output_scales.column_stride;
    to += uint64_t{first} * stride;
#pragma unroll
    for (uint32_t i = 0; i < kScalesAtOnce; ++i, to += stride) {
      const uint4& vector = vectors[i / 4];
      const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
      if (first + i < args_.scale_columns) __stcg(to, words[i % 4]);
    }
  }

  const LowLatencyDispatchArgs& args_;
  const LowLatencyCall& call_;
  const Exchange exchange_;
  char* buffers_;
  uint64_t* loaded_;
  Sender* senders_;
  uint32_t* tallies_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(LOW_LATENCY_WARPS* kWarpSize, 1)
    ferry_low_latency_dispatch(const __grid_constant__ LowLatencyDispatchArgs args) {
  touch_arguments(args);
  Dispatcher(args).run();
}

}  // namespace ferry
