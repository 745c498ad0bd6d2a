// Low-latency combine across nodes, in which rows return through the forwarders, so that a rank
// needs only its own rail. cuda/common/abi/internode.h draws the tables.
//
// With node sums, a token has one *record* for each node, and so crosses the wire once for each, as
// in dispatch. The price is a second rounding. Without them it has a record for each row.
//
// 1. In the send half, the source rank writes the records, and sends them as the messages of
//    relay.cuh. Meanwhile the expert rank copies its rows into its window, unless they are lent,
//    and tells the forwarders of its node where each row is.
// 2. Once the messages have been forwarded, each forwarder makes a row for each record of its
//    sources: a sum, or else a copy. It packs that row if rows return as FP8. It puts a source's
//    rows as soon as they are complete, and at the end raises `summed` in its node.
// 3. The source rank waits for its forwarders' puts, and adds up each token's rows.
//
// A rank's rows are read until its whole node has raised `summed`, so the kernel waits for that
// too. One buffer for the rows therefore serves all calls, but one launch must run both halves.
// With `ReadyCounters`, a small launch before that one waits for all rows.
#include "cuda/internode/returns.cuh"

namespace ferry {
namespace {

/// The runs that a warp makes at a time. Short parts let the first source's put leave early.
constexpr uint32_t kPartRuns = 4;

class RailCombiner : Returns {
 public:
  FERRY_DEVICE explicit RailCombiner(const InternodeRailCombineArgs& args)
      : Returns(args.base, args.internode, args.plan), all_(args) {
    sources_ = shared_.take<Source>(ranks());
  }

  FERRY_DEVICE void run() const {
    ptx::await_previous_kernel();
    if (!relay_.begin(args_.plan.header)) return;
    if (relay_.runs(HALF_READY)) {
      const uint32_t rows = __ldcg(&at<PlanHeader>(args_.plan.header)->rows);
      for_each_ready_row(args_, network().call, {warp_index(), rows}, warp_count(),
                         [](uint32_t, Return) {});
      return;
    }
    send();

    // Return this node's rows to the rank's sources, and wait for the other nodes to do the same.
    const uint32_t buffer = outgoing_buffer();
    // The other blocks get their messages only through the first, and so wait for its check too.
    const bool is_free = blockIdx.x != 0 || threadIdx.x != 0 || await_free(buffer);
    if (!__syncthreads_and(is_free) || !await_call_headers() || !serve_sources(buffer)) return;
    const auto forwarder = [&](uint32_t index) { return network().connection(index).peer; };
    if (!await_node() || !await_puts(network().forwarders().size(), forwarder)) return;

    // Add up what has returned.
    ptx::admit_next_kernel();
    sum_tokens([&](Sum& sum, uint32_t token) { add_returned(sum, token); });
    if (args_.topk_idx && own_runs().size() > 0) check_ids(args_, network().call, own_runs());
  }

 private:
  /// What the receive half knows of one source, in shared memory.
  struct Source {
    uint32_t slot;
    uint32_t terms;
    uint32_t records;
    /// The records of the sources that are served before it.
    uint32_t before;
  };
  static_assert(sizeof(Source) <= PEER_STATE_BYTES);

  /// In the window of `forwarder`: the place of each row of the source in `source_slot`.
  FERRY_DEVICE uint64_t* row_places(uint32_t forwarder, uint32_t source_slot) const {
    return reinterpret_cast<uint64_t*>(relay_.returned_rows(forwarder)) +
           uint64_t{source_slot} * call_.max_tokens * call_.topk;
  }

  FERRY_DEVICE uint32_t* records_of(uint32_t token) const {
    char* table = relay_.returned_rows(network().local_rank()) + all_.records_offset;
    return reinterpret_cast<uint32_t*>(table) + token * args_.terms;
  }

  /// The rows for the rank's records on its own node, which need no put.
  FERRY_DEVICE char* own_rows() const {
    return relay_.returned_rows(network().local_rank()) + all_.own_sums_offset;
  }

  /// The terms of a record. Their number is even, so that a message is a multiple of 16 bytes.
  FERRY_DEVICE uint32_t record_terms() const {
    return all_.has_node_sums ? args_.terms + args_.terms % 2 : 2;
  }

  FERRY_DEVICE static NodeTerm* terms_in(char* message) {
    return reinterpret_cast<NodeTerm*>(message + CALL_HEADER_BYTES);
  }

  FERRY_DEVICE void send() const {
    InternodeState& state = network().state();
    // The messages go first, so that they travel while the rows are copied.
#pragma unroll 1
    for (uint32_t token = spread_warp_index(); token < call_.tokens;
         token += gridDim.x * warp_count()) {
      write_records(token);
    }
    if (is_last_block(&state.blocks_batched)) {
      const auto bytes_for = [&](uint32_t node, uint32_t connection) {
        if (connection != NO_CONNECTION) expect_puts(network().connection(connection).peer, 1);
        const uint32_t records = atomicExch(&state.node_records[node], 0);
        return CALL_HEADER_BYTES + records * record_terms() * sizeof(NodeTerm);
      };
      relay_.send_call_header(bytes_for, record_terms());
    }

    const uint32_t rows = __ldcg(&at<PlanHeader>(args_.plan.header)->rows);
#pragma unroll 1
    for (uint32_t index = (blockDim.x - 1 - threadIdx.x) * gridDim.x + blockIdx.x; index < rows;
         index += gridDim.x * blockDim.x) {
      announce_row(index);
    }
    if (!args_.input_offset && warp_index() < call_.movers) copy_rows(rows);
    if (is_last_block(&state.blocks_sent)) relay_.record_send();
  }

  /// A warp writes the token's records into the messages. Terms share a record if they have the
  /// same node, or without node sums the same row.
  FERRY_DEVICE void write_records(uint32_t token) const {
    const Choice choice = PendingChoice(args_, token).resolve(args_);
    const bool exists = choice.route != NO_ROUTE;
    const uint32_t index = exists ? index_of(choice.route) : NO_ROUTE;
    const uint32_t node = exists ? node_of(choice.route) : NO_ROUTE;
    const uint32_t leader =
        lowest_bit(__match_any_sync(kAllLanes, all_.has_node_sums ? node : index));
    const bool leads = leader == lane_index() && exists;
    const uint32_t record = leads ? atomicAdd(&network().state().node_records[node], 1) : 0;
    NodeTerm* terms = nullptr;
    if (leads) {
      terms = terms_in(relay_.outgoing(network().node(node).connection)) + record * record_terms();
    }
    const uint32_t entry = __shfl_sync(kAllLanes, node << RECORD_NODE_SHIFT | record, leader);
    if (lane_index() < args_.terms) {
      records_of(token)[lane_index()] = (all_.has_node_sums ? leads : exists) ? entry : NO_ROUTE;
    }
    if (!all_.has_node_sums) {
      if (leads) terms[0] = {index, 1}, terms[1] = {NO_ROUTE, 0};
      return;
    }
#pragma unroll 1
    for (uint32_t lanes = __ballot_sync(kAllLanes, leads); lanes; lanes &= lanes - 1) {
      const bool is_there = leader == lowest_bit(lanes);
      NodeTerm* to = from_lane(terms, lowest_bit(lanes));
      if (lane_index() < record_terms())
        to[lane_index()] = {is_there ? index : NO_ROUTE, choice.weight};
    }
  }

  /// One thread tells a source's forwarder where entry `index` of the plan's `returns` is.
  FERRY_DEVICE void announce_row(uint32_t index) const {
    const uint2 entry = __ldcg(at<uint2>(args_.plan.returns) + index);
    const RankInfo source = network().rank_info(at<uint32_t>(internode_.peer_order)[entry.y]);
    const ReturnRange range = return_range(entry.y);
    const uint64_t offset = args_.input_offset
                                ? args_.input_offset + uint64_t{entry.x} * args_.row_bytes
                                : all_.rows_offset + uint64_t{index} * args_.staged_bytes;
    row_places(source.forwarder, source.source_slot)[range.first_at_source + index - range.begin] =
        uint64_t{network().local_rank()} << ROW_PLACE_SHIFT | offset;
  }

  /// Copies the rows into the window, a chunk at a time.
  FERRY_DEVICE void copy_rows(uint32_t rows) const {
    const Divisor& chunks = args_.chunks_per_row;
    char* staged = network().window(network().local_rank(), all_.rows_offset);
    Mover mover = make_mover();
#pragma unroll 1
    for (uint32_t item = spread_warp_index(); item < rows * chunks.value;
         item += gridDim.x * call_.movers) {
      const uint32_t index = item / chunks,
                     offset = (item - index * chunks.value) * call_.chunk_bytes;
      const uint32_t row = __ldcg(&at<Return>(args_.plan.returns)[index].row);
      return_chunk(mover, args_, row, offset, false,
                   [&] { return staged + uint64_t{index} * args_.staged_bytes; });
    }
    mover.drain();
  }

  /// Fills `sources_` in the order in which they are served, and returns how many there are. Each
  /// node begins with another, so that their puts do not meet at one port. The rank itself comes
  /// last.
  FERRY_DEVICE uint32_t list_sources() const {
    const uint32_t remote = network().source_count();
    if (warp_index() == 0) {
      const auto describe = [&](uint32_t order) {
        const uint32_t slot = order == remote ? 0 : 1 + (order + internode_.node) % remote;
        const auto* header = reinterpret_cast<const CallHeader*>(relay_.message_in(slot));
        const uint32_t terms = __ldcg(&header->terms);
        const uint32_t bytes = __ldcg(&header->bytes) - CALL_HEADER_BYTES;
        sources_[order] = {slot, terms, bytes / uint32_t{sizeof(NodeTerm)} / terms};
        return sources_[order].records;
      };
      running_sum(remote + 1, describe,
                  [&](uint32_t order, uint32_t before) { sources_[order].before = before; });
    }
    __syncthreads();
    return remote + 1;
  }

  /// The grid makes a row for each record of the sources, and puts each source's rows. An item is
  /// one part of one row.
  FERRY_DEVICE bool serve_sources(uint32_t buffer) const {
    const uint32_t count = list_sources(), parts = ceil_div(call_.runs_per_row.value, kPartRuns);
    const uint32_t warps = gridDim.x * warp_count();
    bool ok = true;
#pragma unroll 1
    for (uint32_t order = warps - 1 - spread_warp_index(); order < count; order += warps) {
      if (sources_[order].records == 0) ok &= finish_source(sources_[order], buffer);
    }
    const Source* source = sources_;
    const uint32_t items = (sources_[count - 1].before + sources_[count - 1].records) * parts;
#pragma unroll 1
    for (uint32_t item = spread_warp_index(); ok && item < items; item += warps) {
      const uint32_t number = item / parts;
      while (number >= source->before + source->records) ++source;
      make_part(*source, number - source->before, item - number * parts, buffer);
      __syncwarp();
      const uint32_t last = source->records * parts - 1;
      bool is_last = false;
      if (lane_index() == 0) {
        ptx::fence_device();
        is_last = atomicInc(&network().state().stored_chunks[source->slot], last) == last;
        if (is_last) ptx::fence_device();
      }
      if (__any_sync(kAllLanes, is_last)) ok = finish_source(*source, buffer);
    }
    if (!__syncthreads_and(ok)) return false;
    if (is_last_block(&network().state().blocks_batched) && warp_index() == 0) {
      if (lane_index() == 0) release(buffer);
      network().signal_node(&InternodeState::summed, network().call.epoch);
    }
    return true;
  }

  /// Where the rows for `source` begin in wire memory.
  FERRY_DEVICE uint64_t outgoing_for(const Source& source, uint32_t buffer) const {
    return outgoing_offset(buffer) + (source.slot - 1) * all_.sums_bytes;
  }

  /// A warp stores one part of a record's row: the sum of its terms, or a copy of its only one.
  FERRY_DEVICE void make_part(const Source& source, uint32_t record, uint32_t part,
                              uint32_t buffer) const {
    uint2 term = {NO_ROUTE, 0};
    if (lane_index() < source.terms) {
      const NodeTerm* terms = terms_in(relay_.message_in(source.slot)) + record * source.terms;
      term = __ldcg(reinterpret_cast<const uint2*>(terms + lane_index()));
    }
    const char* row = nullptr;
    if (term.x != NO_ROUTE) {
      const uint64_t place = __ldcg(row_places(network().local_rank(), source.slot) + term.x);
      row = network().window(place >> ROW_PLACE_SHIFT, place % (uint64_t{1} << ROW_PLACE_SHIFT));
    }
    char* to = source.slot == 0 ? own_rows() : network().wire(outgoing_for(source, buffer));
    to += uint64_t{record} * args_.returned_bytes;
    const Range bytes = Range{0, args_.row_bytes}.run(part, kPartRuns * kWarpBytes);
    // A single row is copied, since even a sum of one term turns -0 into 0.
    if (!all_.has_node_sums && !args_.packs)
      return copy_in(to + bytes.begin, from_lane(row, 0) + bytes.begin, bytes.size());
    Sum sum(terms_[warp_index()]);
    sum.add(row, __uint_as_float(term.y));
    if (args_.packs) return sum.store_packed<kPartRuns, 2>(to, bytes, args_.element_type);
    sum.store<kPartRuns, 2>(to, bytes, args_.element_type);
  }

  /// A warp puts a source's rows, once all are stored.
  FERRY_DEVICE bool finish_source(const Source& source, uint32_t buffer) const {
    if (!network().node_is_waiting()) return false;
    if (source.slot == 0) return true;
    return network().put_each({0, 1}, [&](uint32_t) {
      const Connection to = network().connection(network().connection_of(source.slot));
      return Put{to.peer, outgoing_for(source, buffer),
                 returns_offset() + to.index_on_peer * all_.sums_bytes,
                 uint64_t{source.records} * args_.returned_bytes, signal_of(network().rank())};
    });
  }

  FERRY_DEVICE bool await_node() const {
    return block_all_of(network().local_ranks(), [&](uint32_t local_rank) {
      return await_signal(network().call, network().rank_of(local_rank),
                          &network().state().summed[local_rank], network().call.epoch);
    });
  }

  /// Adds the rows that have returned for the token's records, with a lane for each term.
  FERRY_DEVICE void add_returned(Sum& sum, uint32_t token) const {
    const uint32_t term = token * args_.terms + lane_index();
    const uint32_t entry = lane_index() < args_.terms ? __ldcg(records_of(0) + term) : NO_ROUTE;
    const char* row = nullptr;
    float weight = 1;
    if (entry != NO_ROUTE) {
      if (!all_.has_node_sums) weight = __ldcg(at<float>(args_.weights) + term);
      const uint32_t connection = network().node(entry >> RECORD_NODE_SHIFT).connection;
      row = connection == NO_CONNECTION
                ? own_rows()
                : network().wire(returns_offset() + connection * all_.sums_bytes);
      row += uint64_t{entry % (1 << RECORD_NODE_SHIFT)} * args_.returned_bytes;
    }
    sum.add(row, weight);
  }

  const InternodeRailCombineArgs& all_;
  Source* sources_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(INTERNODE_WARPS* kWarpSize, 1)
    ferry_internode_rail_combine(const __grid_constant__ InternodeRailCombineArgs args) {
  RailCombiner(args).run();
}

}  // namespace ferry
