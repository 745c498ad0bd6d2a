// Low-latency dispatch. The send half stages each token once, cast to FP8 if asked, and tells every
// rank which of its experts want which tokens, in what order. The receive half adds up the counts
// of the sources, fetches each token once, and stores it to each of its experts.
#include "cuda/common/fp8.cuh"
#include "cuda/common/mover.cuh"
#include "cuda/common/routing.cuh"
#include "cuda/low_latency/exchange.cuh"

namespace ferry {
namespace {

class Dispatcher {
 public:
  FERRY_DEVICE explicit Dispatcher(const LowLatencyDispatchArgs& args)
      : args_(args), call_(args.call), exchange_(args.call) {}

  FERRY_DEVICE void run() const {
    if (!exchange_.begin(0)) return;
    if (exchange_.runs(HALF_SEND)) {
      // The last blocks route, since the first ones have the most to stage.
      for (uint32_t peer = gridDim.x - 1 - blockIdx.x; peer < ranks(); peer += gridDim.x)
        route(peer);
      if (args_.cast == CAST_NONE) {
        stage_as_is();
      } else {
        with_real_type(args_.input_type, [&]<class Type>(Type) { stage_cast<Type>(); });
      }
      // The receive half's bulk copies overwrite the counters.
      ptx::fence_bulk_shared();
      exchange_.finish_send(0);
    }
    if (exchange_.runs(HALF_RECEIVE)) receive();
  }

 private:
  FERRY_DEVICE uint32_t ranks() const { return exchange_.ranks(); }
  FERRY_DEVICE ExpertSplit split() const { return {call_.experts, ranks()}; }

  FERRY_DEVICE uint32_t* counts(uint32_t owner) const {
    return reinterpret_cast<uint32_t*>(exchange_.slot(owner));
  }

  FERRY_DEVICE uint32_t* routes(uint32_t owner, uint32_t source) const {
    return reinterpret_cast<uint32_t*>(exchange_.slot(owner) + args_.routes_offset) +
           source * call_.max_tokens * call_.topk;
  }

  FERRY_DEVICE RowPlace staged(uint32_t owner, uint32_t token) const {
    return staged_row(
        exchange_.slot(owner) + args_.staged_offset + uint64_t{token} * args_.staged_bytes,
        args_.row_bytes);
  }

  /// The block writes this rank's counts and routes for `peer`.
  FERRY_DEVICE void route(uint32_t peer) const {
    __shared__ uint32_t first_unrouted;
    if (threadIdx.x == 0) first_unrouted = ~0u;
    const IdTable ids = {args_.topk_idx, args_.id_bytes};
    const SlotReader reader(ids, call_.topk, call_.experts);
    const ExpertSplit split = this->split();
    const Range experts = split.of(peer);
    const Ranking ranking(reader, {0, call_.tokens}, experts, args_.ranking_warps,
                          SharedMemory().take<uint32_t>(args_.ranking_warps * experts.size()));
    ranking.count([&](uint32_t expert, uint32_t tokens) {
      counts(peer)[exchange_.rank() * split.largest() + expert] = tokens;
      return 0u;
    });
    ranking.number([&](const Slot& slot, int32_t position) {
      routes(peer, exchange_.rank())[slot.index] =
          slot.counts && position >= 0 ? (slot.expert - experts.begin) << 16 | position : NO_ROUTE;
      if (peer != exchange_.rank()) return;
      at<uint32_t>(args_.plan.slot_source)[slot.index] =
          slot.is_routed() ? split.rank_of(slot.expert) << 8 | slot.first_slot : NO_ROUTE;
      if (slot.out_of_range) atomicMin(&first_unrouted, slot.index);
    });
    __syncthreads();
    if (threadIdx.x == 0 && first_unrouted != ~0u) {
      report_unrouted(call_.peers.status, ids, first_unrouted, call_.topk, call_.experts);
    }
  }

  /// Each warp loads a few runs of `kWarpBytes` of the input, and then calls `use(token, offset,
  /// vector)` for each, in every lane. A vector is zeros past the end of the row.
  template <class Unit, class Use>
  FERRY_DEVICE void for_each_vector(uint32_t row_bytes, Use use) const {
    constexpr uint32_t kInFlight = 4;
    const uint32_t runs = ceil_div(row_bytes, kWarpBytes), end = call_.tokens * runs;
    const uint32_t warps = gridDim.x * warp_count();
    const bool aligned = (args_.input | row_bytes) % kVectorBytes == 0;
    for (uint32_t first = spread_warp_index(); first < end; first += kInFlight * warps) {
      uint4 vectors[kInFlight] = {};
      uint32_t tokens[kInFlight], offsets[kInFlight];
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i) {
        const uint32_t run = first + i * warps;
        if (run >= end) break;
        tokens[i] = run / runs;
        offsets[i] = (run - tokens[i] * runs) * kWarpBytes + lane_index() * kVectorBytes;
        const char* from = at<char>(args_.input) + uint64_t{tokens[i]} * row_bytes + offsets[i];
        if (offsets[i] >= row_bytes) continue;
        vectors[i] = aligned ? __ldcs(reinterpret_cast<const uint4*>(from))
                             : load_ragged<Unit>(from, row_bytes - offsets[i]);
      }
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i) {
        if (first + i * warps < end) use(tokens[i], offsets[i], vectors[i]);
      }
    }
  }

  FERRY_DEVICE void stage_as_is() const {
    for_each_vector<uint8_t>(args_.row_bytes, [&](uint32_t token, uint32_t offset, uint4 vector) {
      char* to = staged(exchange_.rank(), token).row + offset;
      if (offset < args_.row_bytes) *reinterpret_cast<uint4*>(to) = vector;
    });
    for (uint32_t token = spread_warp_index(); args_.scale_columns > 0 && token < call_.tokens;
         token += gridDim.x * warp_count()) {
      const RowPlace from = row_of(0, 0, args_.input_scales, token);
      for (uint32_t column = lane_index(); column < args_.scale_columns; column += kWarpSize) {
        staged(exchange_.rank(), token).scales[column] =
            __ldg(from.scales + uint64_t{column} * from.scale_stride);
      }
    }
  }

  template <class Type>
  FERRY_DEVICE void stage_cast() const {
    constexpr uint32_t kElementBytes = 4 / Type::kPerWord;
    const auto use = [&](uint32_t token, uint32_t offset, uint4 vector) {
      const Quantized<Type> cast(vector, args_.cast != CAST_FP8);
      const uint32_t channel = offset / kElementBytes, block = channel / SCALE_BLOCK;
      if (channel >= args_.hidden) return;
      const RowPlace to = staged(exchange_.rank(), token);
      cast.store(to.row + channel);
      if (channel % SCALE_BLOCK != 0) return;
      if (args_.cast != CAST_FP8_UE8M0) {
        to.scales[block] = __float_as_uint(cast.scale);
        return;
      }
      uint8_t* exponents = reinterpret_cast<uint8_t*>(to.scales);
      exponents[block] = __float_as_uint(cast.scale) >> 23;
      if (channel + SCALE_BLOCK < args_.hidden) return;
#pragma unroll 1
      for (uint32_t spare = block + 1; spare % 4 != 0; ++spare) exponents[spare] = 0;
    };
    for_each_vector<uint16_t>(args_.hidden * kElementBytes, use);
  }

  /// Tables of the receive half, in shared memory.
  struct Tables {
    /// `[ranks][local experts]`: where each source's rows begin among an expert's.
    uint32_t* first_row;
    /// `[local experts]`: the rows of all earlier experts.
    uint32_t* first_return;
    uint32_t experts;
  };

  FERRY_DEVICE void receive() const {
    SharedMemory shared;
    char* buffers = shared.take<char>(call_.movers * call_.piece_bytes);
    uint64_t* loaded = shared.take<uint64_t>(call_.movers);
    Sender* senders = shared.take<Sender>(ranks());
    const uint32_t experts = split().of(exchange_.rank()).size();
    const Tables tables = {shared.take<uint32_t>(ranks() * experts), shared.take<uint32_t>(experts),
                           experts};
    if (!exchange_.await_senders(senders)) return;

    // Consecutive items are the same token of different sources.
    const uint32_t warp = warp_index(), movers = gridDim.x * call_.movers;
    const auto source_of = [&](uint32_t item) {
      return wrap(exchange_.rank() + 1 + item % ranks(), ranks());
    };
    const auto route_of = [&](uint32_t item) -> uint32_t {
      const uint32_t source = source_of(item), token = item / ranks();
      if (token >= senders[source].tokens || lane_index() >= call_.topk) return NO_ROUTE;
      return __ldcg(routes(exchange_.rank(), source) + token * call_.topk + lane_index());
    };
    uint32_t item = spread_warp_index(), next_route = route_of(item);
    place_sources(tables);
    if (warp >= call_.movers) return;

    uint32_t tokens = 0;
    for (uint32_t peer = lane_index(); peer < ranks(); peer += kWarpSize) {
      tokens = max(tokens, senders[peer].tokens);
    }
    Mover mover(exchange_.call, buffers + warp * call_.piece_bytes, call_.piece_bytes,
                loaded + warp);
    for (const uint32_t end = __reduce_max_sync(kAllLanes, tokens) * ranks(); item < end;
         item += movers) {
      const uint32_t route = next_route;
      next_route = route_of(item + movers);
      if (__all_sync(kAllLanes, route == NO_ROUTE)) continue;
      const uint32_t source = source_of(item), token = item / ranks();
      const RowPlace to = route == NO_ROUTE ? RowPlace{} : accept(tables, source, token, route);
      mover.move(staged(source, token), to, args_.row_bytes, args_.scale_columns,
                 ptx::evict_normal(), ptx::evict_first());
    }
    ptx::bulk_wait();
  }

  /// The block fills in its tables. The last one, which has the fewest rows to move, also writes
  /// the counts that the caller sees.
  FERRY_DEVICE void place_sources(const Tables& tables) const {
    const bool reports = blockIdx.x == gridDim.x - 1;
    const uint32_t stride = split().largest();
    for (uint32_t expert = warp_index(); expert < tables.experts; expert += warp_count()) {
      uint32_t count = 0;
      const uint32_t rows = running_sum(
          ranks(),
          [&](uint32_t source) {
            return count = __ldcg(counts(exchange_.rank()) + source * stride + expert);
          },
          [&](uint32_t source, uint32_t before) {
            tables.first_row[source * tables.experts + expert] = before;
            if (!reports) return;
            at<uint64_t>(args_.source_range)[expert * ranks() + source] =
                uint64_t{before} << 32 | count;
          });
      if (lane_index() != 0) continue;
      tables.first_return[expert] = rows;
      if (reports) at<uint32_t>(args_.rows_per_expert)[expert] = rows;
      if (reports && args_.expert_load) atomicAdd(at<uint32_t>(args_.expert_load) + expert, rows);
    }
    __syncthreads();
    if (warp_index() == 0) {
      const uint32_t rows = running_sum(
          tables.experts, [&](uint32_t expert) { return tables.first_return[expert]; },
          [&](uint32_t expert, uint32_t before) { tables.first_return[expert] = before; });
      if (reports && lane_index() == 0) {
        *at<PlanHeader>(args_.plan.header) = {static_cast<uint32_t>(exchange_.call.epoch), rows};
      }
    }
    __syncthreads();
  }

  /// Records the row of this lane's slot, and returns where it goes.
  FERRY_DEVICE RowPlace accept(const Tables& tables, uint32_t source, uint32_t token,
                               uint32_t route) const {
    const uint32_t expert = route >> 16, capacity = ranks() * call_.max_tokens;
    const uint32_t position = tables.first_row[source * tables.experts + expert] + (route & 0xffff);
    const uint32_t row = expert * capacity + position;
    at<uint32_t>(args_.source_token)[row] = token;
    at<Return>(args_.plan.returns)[tables.first_return[expert] + position] = {
        row, source << 26 | (token * call_.topk + lane_index())};
    return {at<char>(args_.output) + uint64_t{row} * args_.row_bytes,
            at<uint32_t>(args_.output_scales) + uint64_t{expert} * args_.scale_columns * capacity +
                position,
            capacity};
  }

  const LowLatencyDispatchArgs& args_;
  const LowLatencyCall& call_;
  const Exchange exchange_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kLowLatencyThreads, 1)
    ferry_low_latency_dispatch(const __grid_constant__ LowLatencyDispatchArgs args) {
  Dispatcher(args).run();
}

}  // namespace ferry
