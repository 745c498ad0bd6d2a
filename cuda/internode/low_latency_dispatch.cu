// Low-latency dispatch across nodes. relay.cuh says how the messages travel, which signals order
// them, and when their memory is reused.
//
// The send half writes one message for each node: the rank's counts and routes, and each token that
// goes there, once. The counts travel with the tokens, so no data waits for a count. The last block
// to finish puts the messages.
//
// The receive half forwards its sources' messages, and then reads every rank's counts. They say
// where each source rank's rows begin in each local expert's output. It loads each of its tokens
// once from the forwarder's window, and stores it to each local expert that the token names. It
// also records in the plan where a combine must return each row.
#include "cuda/internode/message.cuh"

namespace ferry {
namespace {

/// What a receive half knows of one source rank, in shared memory.
struct Source {
  char* message;
  uint32_t tokens;
  /// The rank's index in `Internode::peer_order`.
  uint32_t order;
  /// As in `ReturnRange`.
  uint32_t first_at_source;
  uint32_t rows;
  /// Where the rank's rows begin in `LowLatencyPlanView::returns`.
  uint32_t returns_begin;
};
static_assert(sizeof(Source) + sizeof(uint32_t) <= PEER_STATE_BYTES);

class Dispatcher {
 public:
  FERRY_DEVICE explicit Dispatcher(const InternodeLowLatencyDispatchArgs& args)
      : all_(args), args_(args.base), call_(args.base.call), relay_(call_, args.internode) {
    SharedMemory shared;
    buffers_ = shared.take<char>(call_.movers * call_.chunk_bytes);
    loaded_ = shared.take<uint64_t>(call_.movers);
    records_ = shared.take<char*>(RecordWriter::kWarps * kWarpSize);
    sources_ = shared.take<Source>(ranks());
    peer_order_ = shared.take<uint32_t>(ranks());
    table_ = shared.take<uint32_t>(0);
  }

  FERRY_DEVICE void run() const {
    ptx::await_previous_kernel();
    if (!relay_.begin(0)) return;

    // The send half: write and put the messages.
    if (relay_.runs(HALF_SEND)) send();
    if (!relay_.runs(HALF_RECEIVE)) return;

    // The receive half: prepare while the messages travel, and then wait for them.
#pragma unroll 1
    for (uint32_t source = threadIdx.x; source < ranks(); source += blockDim.x) {
      sources_[source] = {.message = relay_.message_of(source),
                          .order = network().rank_info(source).order};
      peer_order_[sources_[source].order] = source;
    }
    if (warp_index() < call_.movers) Mover::prepare(loaded_ + warp_index());
    if (!relay_.await_messages()) return;
    ptx::admit_next_kernel();

    // Work out from the counts where each source rank's rows go.
    if (!read_counts()) return;
    place_rows();

    // Copy the rows to the output.
    if (warp_index() < call_.movers) gather();
  }

 private:
  FERRY_DEVICE const Network& network() const { return relay_.network; }
  FERRY_DEVICE uint32_t ranks() const { return call_.peers.ranks; }
  FERRY_DEVICE MessageLayout layout() const { return MessageLayout(args_); }
  FERRY_DEVICE Range experts() const { return layout().split().of(network().rank()); }

  FERRY_DEVICE const uint32_t* expert_begin(const Source& source) const {
    return layout().expert_begin(source.message, network().local_rank());
  }

  FERRY_DEVICE void send() const {
    RouteWriter(all_, relay_, table_).run();
    if (warp_index() < RecordWriter::kWarps) RecordWriter(args_, relay_, records_).run();
    if (!relay_.runs(HALF_RECEIVE)) ptx::admit_next_kernel();

    // The last block to get here knows the messages' sizes, and puts them.
    if (!is_last_block(&network().state().blocks_sent)) return;
    relay_.send_call_header([&](uint32_t node, uint32_t connection) {
      const uint32_t records = atomicExch(&network().state().node_records[node], 0);
      if (connection != NO_CONNECTION) add(&network().call.self()->traffic.wire_rows, records);
      return layout().record_offset(call_.tokens, records);
    });
    relay_.record_send();
  }

  /// Fills `table_` with the number of rows that each local expert gets from each source rank, and
  /// checks that all ranks make the same call.
  FERRY_DEVICE bool read_counts() const {
    const uint32_t count = experts().size();
    // The first threads check the signatures below, so this loop begins with the last ones.
#pragma unroll 1
    for (uint32_t i = blockDim.x - 1 - threadIdx.x; i < count * ranks(); i += blockDim.x) {
      const uint32_t expert = i / args_.ranks, source = i - expert * ranks();
      const uint32_t* begin = expert_begin(sources_[source]) + expert;
      table_[i] = network().call.is_masked(source) ? 0 : __ldcg(begin + 1) - __ldcg(begin);
    }
    return block_all_of(ranks(), [&](uint32_t rank) {
      Source& source = sources_[rank];
      const uint32_t tokens = __ldcg(&reinterpret_cast<CallHeader*>(source.message)->tokens);
      const uint32_t first = __ldcg(expert_begin(source));
      const uint32_t end = __ldcg(expert_begin(source) + count);
      const bool ok = relay_.agrees(rank, source.message);
      source.tokens = tokens, source.first_at_source = first;
      source.rows = network().call.is_masked(rank) ? 0 : end - first;
      return ok;
    });
  }

  /// Turns the counts in `table_` into each source rank's first row, by a prefix sum for each
  /// expert. The first block also writes the caller's counts, and the plan's `ReturnRange`s.
  FERRY_DEVICE void place_rows() const {
    const uint32_t count = experts().size();
    const bool reports = blockIdx.x == 0;
#pragma unroll 1
    for (uint32_t expert = warp_index(); expert < count; expert += warp_count()) {
      uint32_t* counts = table_ + expert * ranks();
      const uint32_t rows = running_sum(
          ranks(), [&](uint32_t source) { return counts[source]; },
          [&](uint32_t source, uint32_t before) {
            uint64_t* range = at<uint64_t>(args_.source_range) + expert * ranks() + source;
            if (reports) *range = uint64_t{before} << 32 | counts[source];
            counts[source] = before;
          });
      if (reports && lane_index() == 0) report_rows(args_, expert, rows);
    }
    if (warp_index() == warp_count() - 1) {
      const uint32_t rows = running_sum(
          ranks(), [&](uint32_t order) { return sources_[peer_order_[order]].rows; },
          [&](uint32_t order, uint32_t before) {
            Source& source = sources_[peer_order_[order]];
            source.returns_begin = before;
            if (reports) {
              at<ReturnRange>(all_.plan.return_ranges)[order] = {before, source.rows,
                                                                 source.first_at_source};
            }
          });
      if (reports && lane_index() == 0) {
        *at<PlanHeader>(args_.plan.header) = network().call.new_plan(rows);
      }
    }
    __syncthreads();
  }

  /// Copies this rank's tokens from the messages to the output. An item is one token of one source
  /// rank. The rank varies fastest, so that the loads spread over the forwarders.
  FERRY_DEVICE void gather() const {
    uint32_t tokens = 0;
#pragma unroll 1
    for (uint32_t peer = lane_index(); peer < ranks(); peer += kWarpSize) {
      if (sources_[peer].rows > 0) tokens = max(tokens, sources_[peer].tokens);
    }
    const uint32_t end = __reduce_max_sync(kAllLanes, tokens) * ranks(), warp = warp_index();
    Mover mover(network().call, buffers_ + warp * call_.chunk_bytes, call_.chunk_bytes,
                loaded_ + warp);
    ptx::fence_bulk_global();
    // In a large group few tokens come to this rank, so the lanes first look at an item each.
    const uint32_t stride = gridDim.x * call_.movers;
#pragma unroll 1
    for (uint32_t pass = 0; pass < arrival_passes(args_); ++pass) {
#pragma unroll 1
      for (uint32_t first = warp * gridDim.x + blockIdx.x; first < end;
           first += kWarpSize * stride) {
        const uint32_t item = first + lane_index() * stride;
        const uint32_t record = item < end ? record_for_this_rank(item, pass) : NO_ROUTE;
#pragma unroll 1
        for (uint32_t lanes = __ballot_sync(kAllLanes, record != NO_ROUTE); lanes;
             lanes &= lanes - 1) {
          const uint32_t lane = lowest_bit(lanes);
          take(mover, first + lane * stride, __shfl_sync(kAllLanes, record, lane));
        }
      }
    }
    // The end of the kernel completes the bulk stores, but they must have read shared memory by
    // then.
    ptx::bulk_wait_read();
  }

  /// In one thread: the index of the item's record if its token names a local expert and
  /// belongs to `pass`, else `NO_ROUTE`.
  FERRY_DEVICE uint32_t record_for_this_rank(uint32_t item, uint32_t pass) const {
    const uint32_t token = item / args_.ranks;
    const Source& source = sources_[peer_order_[item - token * ranks()]];
    if (token >= source.tokens || source.rows == 0) return NO_ROUTE;
    const uint32_t* routes = layout().routes(source.message, token);
    const uint32_t record = __ldcg(routes + call_.topk);
    uint32_t first = NO_ROUTE;
#pragma unroll 8
    for (uint32_t slot = 0; slot < call_.topk; ++slot) {
      first = min(first, (__ldcg(routes + slot) >> 16) - experts().begin);
    }
    const bool is_due =
        first < experts().size() && (!args_.arrived || arrival_pass(args_, first) == pass);
    return is_due ? record : NO_ROUTE;
  }

  /// Copies an item's token to each local expert that it names.
  FERRY_DEVICE void take(Mover& mover, uint32_t item, uint32_t record) const {
    const uint32_t token = item / args_.ranks, rank = peer_order_[item - token * ranks()];
    const Source& source = sources_[rank];
    const uint32_t* routes = layout().routes(source.message, token);
    const uint32_t route = lane_index() < call_.topk ? __ldcg(routes + lane_index()) : NO_ROUTE;
    char* staged = source.message + layout().record_offset(source.tokens, record);
    move_token(mover, args_, staged_row(staged, args_.row_bytes), args_.scale_columns,
               [&] { return accept(rank, token, route, staged); });
    if (!args_.arrived) return;
    mover.drain();
    if (experts().contains(route >> 16)) count_arrival(args_, (route >> 16) - experts().begin, 1);
  }

  /// If this lane's top-k slot names a local expert, records its row in `source_token` and in the
  /// plan, and returns where the row goes.
  FERRY_DEVICE RowPlace accept(uint32_t rank, uint32_t token, uint32_t route,
                               const char* staged) const {
    if (!experts().contains(route >> 16)) return {};
    const Source& source = sources_[rank];
    const uint32_t expert = (route >> 16) - experts().begin, number = route & 0xffff;
    const uint32_t position = table_[expert * ranks() + rank] + number;
    const uint32_t row = expert * ranks() * call_.max_tokens + position;
    describe_row(args_, row, token, staged);
    const uint32_t index = __ldcg(expert_begin(source) + expert) - source.first_at_source + number;
    at<Return>(args_.plan.returns)[source.returns_begin + index] = {row, source.order};
    return expert_row(args_, expert, position);
  }

  const InternodeLowLatencyDispatchArgs& all_;
  const LowLatencyDispatchArgs& args_;
  const LowLatencyCall& call_;
  const Relay relay_;
  char* buffers_;
  uint64_t* loaded_;
  char** records_;
  Source* sources_;
  uint32_t* peer_order_;
  /// In the send half, the tables of `RouteWriter`. In the receive half, a count or a first row for
  /// each of `[local experts][ranks]`.
  uint32_t* table_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(INTERNODE_WARPS* kWarpSize, 1)
    ferry_internode_low_latency_dispatch(
        const __grid_constant__ InternodeLowLatencyDispatchArgs args) {
  Dispatcher(args).run();
}

}  // namespace ferry
