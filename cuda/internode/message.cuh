// The message of a low-latency dispatch across nodes, and the warps of the send half that write it.
// cuda/common/abi/internode.h draws the message.
#ifndef CUDA_INTERNODE_MESSAGE_CUH_
#define CUDA_INTERNODE_MESSAGE_CUH_

#include "cuda/common/quantize.cuh"
#include "cuda/common/routing.cuh"
#include "cuda/internode/relay.cuh"

namespace ferry {

/// Computes the addresses within any message of one call.
class MessageLayout {
 public:
  FERRY_DEVICE explicit MessageLayout(const LowLatencyDispatchArgs& args) : args_(args) {}

  FERRY_DEVICE ExpertSplit split() const { return split_of(args_); }

  /// The part of the sender's `expert_begin` for the experts of `local_rank`, with one more entry
  /// for the end of the last.
  FERRY_DEVICE uint32_t* expert_begin(char* message, uint32_t local_rank) const {
    return reinterpret_cast<uint32_t*>(message + CALL_HEADER_BYTES) +
           local_rank * (split().largest() + 1);
  }

  /// The token's route for each top-k slot, followed by the index of its record.
  FERRY_DEVICE uint32_t* routes(char* message, uint32_t token) const {
    return reinterpret_cast<uint32_t*>(message + args_.routes_offset) +
           token * (args_.call.topk + 1);
  }

  /// Where a record begins in a message whose sender has `tokens` tokens.
  FERRY_DEVICE uint64_t record_offset(uint32_t tokens, uint32_t record) const {
    return args_.routes_offset + ceil_div(tokens * (args_.call.topk + 1), 32) * 128 +
           uint64_t{record} * args_.staged_bytes;
  }

  /// `id`, or -1 if it names an expert of a masked rank.
  FERRY_DEVICE int64_t unmasked(const Call& call, int64_t id) const {
    const bool may_be = call.is_masking() && static_cast<uint64_t>(id) < args_.call.experts;
    return may_be && call.is_masked(split().rank_of(id)) ? -1 : id;
  }

 private:
  const LowLatencyDispatchArgs& args_;
};

/// Writes the routes and `expert_begin` into the messages for some of the nodes. Each block that
/// has a node reads the whole routing, so that none waits for another. The one that has node 0 also
/// fills the plan's tables.
///
/// The first `routers` warps each take a run of tokens. They count them by expert, and then number
/// them, beginning where the runs before theirs end.
class RouteWriter {
 public:
  /// `tables` is shared memory for `[routers + 1][experts + 1]` words.
  FERRY_DEVICE RouteWriter(const InternodeLowLatencyDispatchArgs& all, const Relay& relay,
                           uint32_t* tables)
      : all_(all),
        args_(all.base),
        call_(all.base.call),
        relay_(relay),
        tables_(tables),
        reader_({args_.topk_idx, args_.id_bytes}, call_.topk, call_.experts) {}

  /// The whole block calls it.
  FERRY_DEVICE void run() const {
    if (first_node() >= relay_.network.nodes()) return;
    const uint32_t warp = warp_index();
    const Range tokens = Range{0, call_.tokens}.run(warp, args_.router_tokens);
    const int64_t id = reader_.id(tokens);
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < (args_.routers + 1) * (call_.experts + 1); i += blockDim.x) {
      tables_[i] = 0;
    }
    __syncthreads();
    for_each(tokens, id, [&](const Slot& slot) {
      if (slot.counts) atomicAdd(table(warp) + slot.expert, 1);
      if (slot.out_of_range) atomicMax(&first_unrouted(), ~static_cast<uint32_t>(slot.index));
    });
    __syncthreads();
#pragma unroll 1
    for (uint32_t expert = threadIdx.x; expert < call_.experts; expert += blockDim.x) {
      uint32_t before = 0;
#pragma unroll 4
      for (uint32_t router = 0; router <= args_.routers; ++router) {
        const uint32_t count = table(router)[expert];
        table(router)[expert] = before, before += count;
      }
    }
    __syncthreads();
    for_each(tokens, id, [&](const Slot& slot) { write_route(slot); });
    if (warp_index() == warp_count() - 1) write_expert_begin();
  }

 private:
  /// The first blocks have the most records to write, so the last blocks take the first nodes.
  FERRY_DEVICE static uint32_t first_node() { return gridDim.x - 1 - blockIdx.x; }

  /// A word for each expert. The table after those of the routers has the totals.
  FERRY_DEVICE uint32_t* table(uint32_t router) const {
    return tables_ + router * (call_.experts + 1);
  }

  /// The complement of the index of the first id that is out of range, or 0.
  FERRY_DEVICE uint32_t& first_unrouted() const { return table(0)[call_.experts]; }

  /// Visits the slots of `tokens`, whose first ids are loaded already, and loads one step ahead.
  template <class Visit>
  FERRY_DEVICE void for_each(Range tokens, int64_t id, Visit visit) const {
#pragma unroll 1
    while (tokens.begin < tokens.end) {
      const Range now = tokens;
      tokens.begin += reader_.tokens_per_warp();
      const int64_t next = reader_.id(tokens);
      visit(reader_.match(now, MessageLayout(args_).unmasked(relay_.network.call, id),
                          {0, call_.experts}));
      id = next;
    }
  }

  FERRY_DEVICE void write_route(const Slot& slot) const {
    const uint32_t position = take_number(slot, table(warp_index()) + slot.expert);
    if (!slot.exists) return;
    const uint32_t route = slot.is_routed() ? slot.expert << 16 | position : NO_ROUTE;
    if (first_node() == 0) {
      at<uint32_t>(args_.plan.slot_source)[slot.index] =
          slot.out_of_range ? ROUTE_OUT_OF_RANGE : route;
    }
#pragma unroll 1
    for (uint32_t node = first_node(); node < relay_.network.nodes(); node += gridDim.x) {
      char* message = relay_.outgoing(relay_.network.node(node).connection);
      MessageLayout(args_).routes(message, 0)[slot.index + slot.token] =
          slot.counts ? route : NO_ROUTE;
    }
  }

  /// A warp turns the totals into `expert_begin`, and gives each node the entries for its experts.
  FERRY_DEVICE void write_expert_begin() const {
    const Network& network = relay_.network;
    const MessageLayout layout(args_);
    if (first_node() == 0 && lane_index() == 0 && first_unrouted()) [[unlikely]] {
      report_unrouted(call_.peers.status, {args_.topk_idx, args_.id_bytes}, ~first_unrouted(),
                      call_.topk, call_.experts);
    }

    // In the prefix sum, each lane has a run of experts.
    uint32_t* totals = table(args_.routers);
    const Range own = Range{0, call_.experts + 1}.run(lane_index(), call_.experts / kWarpSize + 1);
    uint32_t rows = 0;
    for (uint32_t expert = own.begin; expert < own.end; ++expert) rows += totals[expert];
    rows = inclusive_sum(rows) - rows;
    for (uint32_t expert = own.begin; expert < own.end; ++expert) {
      const uint32_t count = totals[expert];
      totals[expert] = rows;
      if (first_node() == 0) at<uint32_t>(all_.plan.expert_begin)[expert] = rows;
      rows += count;
    }
    __syncwarp();

    const uint32_t width = layout.split().largest() + 1;
#pragma unroll 1
    for (uint32_t index = first_node(); index < network.nodes(); index += gridDim.x) {
      const NodeInfo node = network.node(index);
      uint32_t* to = layout.expert_begin(relay_.outgoing(node.connection), 0);
#pragma unroll 4
      for (uint32_t i = lane_index(); i < node.size * width; i += kWarpSize) {
        const Range experts = layout.split().of(network.rank_by_node(node.first + i / width));
        to[i] = totals[min(experts.begin + i % width, experts.end)];
      }
    }
  }

  const InternodeLowLatencyDispatchArgs& all_;
  const LowLatencyDispatchArgs& args_;
  const LowLatencyCall& call_;
  const Relay& relay_;
  uint32_t* tables_;
  const SlotReader reader_;
};

/// All warps of a block but the last, which may still be writing `expert_begin`. They load each of
/// the block's tokens once, cast it if asked, and store it into the message for each node that it
/// goes to.
class RecordWriter {
 public:
  static constexpr uint32_t kWarps = INTERNODE_WARPS - 1;

  /// `records` is shared memory for `[kWarps][kWarpSize]` pointers to the tokens' records.
  FERRY_DEVICE RecordWriter(const LowLatencyDispatchArgs& args, const Relay& relay, char** records)
      : args_(args),
        call_(args.call),
        relay_(relay),
        records_(records),
        global_scale_(global_scale_of(args.cast)) {}

  /// Takes `kWarps` tokens at a time. First a warp for each token allocates its records. Then all
  /// warps divide the *items*, each `kWarpBytes` of one row, and load one item ahead.
  FERRY_DEVICE void run() const {
    const Range own = Range{0, call_.tokens}.run(blockIdx.x, ceil_div(call_.tokens, gridDim.x));
    const uint32_t runs = call_.runs_per_row.value;
#pragma unroll 1
    for (uint32_t first = own.begin; first < own.end; first += kWarps) {
      const uint32_t tokens = min(kWarps, own.end - first), items = tokens * runs;
      uint4 next = load(first, warp_index(), items);
      if (first != own.begin) ptx::sync_first_warps(kWarps);
      if (warp_index() < tokens) allocate(first + warp_index());
      ptx::sync_first_warps(kWarps);
#pragma unroll 1
      for (uint32_t item = warp_index(); item < items; item += kWarps) {
        const uint4 vector = next;
        next = load(first, item + kWarps, items);
        const uint32_t token = item / call_.runs_per_row;
        store(records_[token * kWarpSize + lane_index()], offset_of(item, token), vector);
      }
      if (args_.input_scales.data && warp_index() < tokens) copy_scales(first + warp_index());
    }
  }

 private:
  FERRY_DEVICE uint32_t offset_of(uint32_t item, uint32_t token) const {
    return (item - token * call_.runs_per_row.value) * kWarpBytes + lane_index() * kVectorBytes;
  }

  /// Loads this lane's vector of an item. Whatever lies past the end of the row reads as zeros.
  FERRY_DEVICE uint4 load(uint32_t first, uint32_t item, uint32_t items) const {
    const uint32_t bytes = call_.vector_bytes;
    const uint32_t token = item / call_.runs_per_row, offset = offset_of(item, token);
    if (item >= items || offset >= bytes) return {};
    const char* from = at<char>(args_.input) + uint64_t{first + token} * bytes + offset;
    return (args_.input | bytes) % kVectorBytes == 0 ? __ldcs(reinterpret_cast<const uint4*>(from))
                                                     : load_ragged<uint8_t>(from, bytes - offset);
  }

  /// Allocates a record in the message for each node that `token` goes to. A lane stands for a
  /// top-k slot, and the first lane that names a node keeps that node's record in `records_`.
  FERRY_DEVICE void allocate(uint32_t token) const {
    const Network& network = relay_.network;
    const MessageLayout layout(args_);
    const IdTable ids = {args_.topk_idx, args_.id_bytes};
    const uint64_t id = layout.unmasked(
        network.call, lane_index() < call_.topk ? ids[token * call_.topk + lane_index()] : -1);
    const uint32_t node =
        id < call_.experts ? network.rank_info(layout.split().rank_of(id)).node : ~0u;
    char* record = nullptr;
    if (lowest_bit(__match_any_sync(kAllLanes, node)) == lane_index() && node != ~0u) {
      const uint32_t index = atomicAdd(&network.state().node_records[node], 1);
      char* message = relay_.outgoing(network.node(node).connection);
      layout.routes(message, token)[call_.topk] = index;
      record = message + layout.record_offset(call_.tokens, index);
      stage_payload(args_.payload, token, record);
    }
    records_[warp_index() * kWarpSize + lane_index()] = record;
  }

  /// The whole warp calls `use(place)` once for each lane whose `record` is not null.
  template <class Use>
  FERRY_DEVICE void for_each(char* record, Use use) const {
#pragma unroll 1
    for (uint32_t lanes = __ballot_sync(kAllLanes, record != nullptr); lanes; lanes &= lanes - 1) {
      use(staged_row(from_lane(record, lowest_bit(lanes)), args_.row_bytes));
    }
  }

  FERRY_DEVICE void store(char* record, uint32_t offset, uint4 vector) const {
    if (args_.cast.format == FORMAT_PLAIN) {
      return for_each(record, [&](const RowPlace& to) {
        if (offset < args_.row_bytes) *reinterpret_cast<uint4*>(to.row + offset) = vector;
      });
    }
    const Cast& cast = args_.cast;
    with_quantizer(cast, [&]<class Quantized>() {
      const Quantized quantized(vector, cast.format, global_scale_);
      for_each(record,
               [&](const RowPlace& to) { quantized.store(to, offset, cast.hidden, cast.format); });
    });
  }

  /// Copies the scales of a token that the caller has already quantised.
  FERRY_DEVICE void copy_scales(uint32_t token) const {
    const RowPlace from = row_of(0, 0, args_.input_scales, token);
    char* record = records_[threadIdx.x];
    const RowPlace to = record ? staged_row(record, args_.row_bytes) : RowPlace{};
    for (ScaleRun scales(from, {0, args_.scale_columns}); scales.store(to);) {
      scales = ScaleRun(from, scales.rest());
    }
  }

  const LowLatencyDispatchArgs& args_;
  const LowLatencyCall& call_;
  const Relay& relay_;
  char** records_;
  float global_scale_;
};

}  // namespace ferry

#endif  // CUDA_INTERNODE_MESSAGE_CUH_
