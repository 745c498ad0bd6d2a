// Low-latency combine across nodes. A token's sum is rounded only once, so no forwarder may add
// rows up: each row goes straight from its expert rank to its source rank.
//
// The send half stores the rows for a rank of its own node into that rank's low-latency slot. It
// collects those for any other rank in an outgoing buffer in wire memory, and sends them in one
// put, which raises the signal of this expert rank among `Internode::return_signals`. The messages
// of relay.cuh carry only the call header. They still order the stores within the node, and make
// the low-latency slots safe to reuse. With `ReadyCounters` there is a put for each group of local
// experts instead, so that the first groups cross the wire while the last are computed.
//
// The receive half waits for the messages, and for a put from each remote rank to which it
// dispatched a token. It then sums each token's rows with their weights.
//
// Combines alternate between two outgoing buffers, and reuse one once its puts have completed. A
// buffer holds twice the rows that a rank gets under an even load. A rank with more sends them in
// batches, and waits between those for its link, but never for a peer.
#include "cuda/internode/returns.cuh"

namespace ferry {
namespace {

class Combiner : Returns {
 public:
  FERRY_DEVICE explicit Combiner(const InternodeLowLatencyCombineArgs& args)
      : Returns(args.base, args.internode, args.plan), all_(args) {
    group_begins_ = shared_.take<uint32_t>(0);
  }

  FERRY_DEVICE void run() const {
    ptx::await_previous_kernel();
    if (!relay_.begin(args_.plan.header)) return;

    // The send half: return the rows to their source ranks.
    if (relay_.runs(HALF_SEND) && !send()) return;

    // The receive half: wait for the call headers, and then for the rows.
    const auto sender_of = [&](uint32_t rank) { return puts_rows(rank) ? rank : Put::kNobody; };
    if (!relay_.runs(HALF_RECEIVE) || !await_call_headers() || !await_puts(ranks(), sender_of)) {
      return;
    }

    // Sum each token's rows.
    ptx::admit_next_kernel();
    bool has_unmatched = false;
    sum_tokens([&](Sum& sum, uint32_t token) {
      const Choice choice = PendingChoice(args_, token).resolve(args_);
      has_unmatched |= choice.is_unmatched;
      sum.add(row_of(choice.route), choice.weight);
    });
    if (__any_sync(kAllLanes, has_unmatched)) check_ids(args_, network().call, own_runs());
  }

 private:
  FERRY_DEVICE uint32_t remote_ranks() const { return ranks() - network().local_ranks(); }

  /// Whether `expert_rank` is on another node and has rows to return to this rank.
  FERRY_DEVICE bool puts_rows(uint32_t expert_rank) const {
    const Range experts = split().of(expert_rank);
    return network().rank_info(expert_rank).node != internode_.node &&
           expert_begin(experts.end) > expert_begin(experts.begin);
  }

  /// Where row `index` of those that return to a rank lies in that rank's wire memory.
  FERRY_DEVICE uint64_t returned_offset(uint32_t index) const {
    return returns_offset() + uint64_t{index} * args_.returned_bytes;
  }

  FERRY_DEVICE bool send() const {
    InternodeState& state = network().state();
    // The first block sends the call headers, and notes which ranks owe this one a put.
    if (blockIdx.x == 0) {
      relay_.send_call_header([](uint32_t, uint32_t) { return CALL_HEADER_BYTES; });
#pragma unroll 1
      for (uint32_t expert_rank = blockDim.x - 1 - threadIdx.x; expert_rank < ranks();
           expert_rank += blockDim.x) {
        if (puts_rows(expert_rank)) expect_puts(expert_rank, all_.groups);
      }
    }

    if (all_.groups > 1) find_groups();

    // All blocks send the rows, a batch at a time, once the outgoing buffer is free.
    const uint32_t buffer = outgoing_buffer(), warp = warp_index();
    const uint32_t rows = __ldcg(&at<PlanHeader>(args_.plan.header)->rows);
    uint64_t batches = __ldcg(&state.batches);
    bool ok = threadIdx.x != 0 || await_free(buffer);
    if (all_.groups > 1 && blockIdx.x == 0 && warp == warp_count() - 1) put_empty_groups(buffer);
    Mover mover = make_mover();
    for (Range batch = {0, 0}; __syncthreads_and(ok);) {
      batch = {batch.end, batch_end(batch.end, rows)};
      if (warp < call_.movers) ok = push(mover, batch, buffer);
      if (args_.ready.counters && !__syncthreads_and(ok)) return false;
      if (batch.end == rows) return finish_send(buffer), true;
      ok = await_empty_buffer(++batches);
    }
    return false;
  }

  /// Where the batch that begins at row `begin` ends. Batches end between source ranks. The rows
  /// for this node come last and need no outgoing buffer, so they all join the last batch.
  FERRY_DEVICE uint32_t batch_end(uint32_t begin, uint32_t rows) const {
    const uint64_t limit = uint64_t{begin} + all_.batch_rows;
    if (limit >= rows) return rows;
    const uint32_t order = __ldcg(&at<Return>(args_.plan.returns)[limit - 1].origin);
    return order + 1 >= remote_ranks() ? rows : return_range(order + 1).begin;
  }

  /// Fills `group_begins_`. A source rank's `returns` are sorted by row, so each takes a bisection.
  FERRY_DEVICE void find_groups() const {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < remote_ranks() * all_.groups; i += blockDim.x) {
      const ReturnRange range = return_range(i / all_.groups);
      const uint32_t first_row = i % all_.groups * all_.group_rows.value;
      Range left = {range.begin, range.begin + range.rows};
      while (left.size() > 0) {
        const uint32_t middle = left.begin + left.size() / 2;
        const bool is_before = __ldcg(&at<Return>(args_.plan.returns)[middle].row) < first_row;
        left = is_before ? Range{middle + 1, left.end} : Range{left.begin, middle};
      }
      group_begins_[i] = left.begin;
    }
    __syncthreads();
  }

  /// The entries of `returns` that one put takes to the source rank `order`, which has `range`.
  FERRY_DEVICE Range rows_of_put(uint32_t order, const ReturnRange& range, uint32_t group) const {
    const uint32_t* begin = group_begins_ + order * all_.groups + group;
    return {group == 0 ? range.begin : begin[0],
            group + 1 == all_.groups ? range.begin + range.rows : begin[1]};
  }

  /// A warp makes the puts for which no row will be stored.
  FERRY_DEVICE void put_empty_groups(uint32_t buffer) const {
    network().put_each({0, remote_ranks() * all_.groups}, [&](uint32_t i) {
      const uint32_t order = i / all_.groups;
      const ReturnRange range = return_range(order);
      if (range.rows == 0 || rows_of_put(order, range, i % all_.groups).size() > 0) return Put{};
      return Put{at<uint32_t>(internode_.peer_order)[order], outgoing_offset(buffer),
                 returns_offset(), 0, signal_of(network().rank())};
    });
  }

  /// Copies the rows of a batch to the outgoing buffer or to this node's windows.
  FERRY_DEVICE bool push(Mover& mover, Range batch, uint32_t buffer) const {
    const Divisor& chunks = args_.chunks_per_row;
    const uint32_t movers = gridDim.x * call_.movers;
    bool ok = true;
    if (args_.ready.counters) {
      ok = for_each_ready_row(args_, network().call, {batch.begin + spread_warp_index(), batch.end},
                              movers, [&](uint32_t index, Return entry) {
                                push_chunks(mover, index, entry, {0, chunks.value}, batch, buffer);
                              });
    } else {
#pragma unroll 1
      for (uint32_t item = spread_warp_index(); item < batch.size() * chunks.value;
           item += movers) {
        const uint32_t place = item / chunks, index = batch.begin + place;
        const uint32_t chunk = item - place * chunks.value;
        const uint2 entry = __ldcg(at<uint2>(args_.plan.returns) + index);
        push_chunks(mover, index, {entry.x, entry.y}, {chunk, chunk + 1}, batch, buffer);
      }
    }
    mover.drain();
    return ok;
  }

  /// Copies some `chunks` of the row that is entry `index` of the plan's `returns`.
  FERRY_DEVICE void push_chunks(Mover& mover, uint32_t index, Return entry, Range chunks,
                                Range batch, uint32_t buffer) const {
    const uint32_t order = entry.origin, rank = at<uint32_t>(internode_.peer_order)[order];
    const ReturnRange range = return_range(order);
    const bool is_remote = order < remote_ranks();
    const auto outgoing = [&](uint32_t row) {
      return outgoing_offset(buffer) + uint64_t{row - batch.begin} * args_.returned_bytes;
    };
    const auto at_source = [&](uint32_t row) { return range.first_at_source + row - range.begin; };
#pragma unroll 1
    for (uint32_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      return_chunk(mover, args_, entry.row, chunk * call_.chunk_bytes, args_.packs, [&] {
        return is_remote ? network().wire(outgoing(index))
                         : relay_.returned_rows(network().rank_info(rank).local_rank) +
                               uint64_t{at_source(index)} * args_.returned_bytes;
      });
    }
    if (!is_remote) return;
    // The warp that stores the last chunk of a put makes that put.
    mover.drain();
    network().put_each({0, 1}, [&](uint32_t) {
      const uint32_t group = entry.row / all_.group_rows;
      const Range rows = rows_of_put(order, range, group);
      uint32_t* stored = &network().state().stored_chunks[order * all_.groups + group];
      const uint32_t last = rows.size() * args_.chunks_per_row.value - chunks.size();
      ptx::fence_device();
      if (atomicAdd(stored, chunks.size()) != last) return Put{};
      *stored = 0;
      ptx::fence_device();
      return Put{rank, outgoing(rows.begin), returned_offset(at_source(rows.begin)),
                 uint64_t{rows.size()} * args_.returned_bytes, signal_of(network().rank())};
    });
  }

  /// A barrier of the grid between batches, which also waits for the batch's puts to complete.
  FERRY_DEVICE bool await_empty_buffer(uint64_t batches) const {
    InternodeState& state = network().state();
    const bool is_last = is_last_block(&state.blocks_batched);
    if (is_last && threadIdx.x == 0 && network().await_completed(__ldcg(&state.commands))) {
      ptx::add_release_device(&state.batches, 1);
    }
    __syncwarp();
    return warp_index() != 0 || await_block(network().call, [&] {
             return ptx::load_acquire_device(&state.batches) >= batches;
           });
  }

  FERRY_DEVICE void finish_send(uint32_t buffer) const {
    if (!relay_.runs(HALF_RECEIVE)) ptx::admit_next_kernel();
    if (!is_last_block(&network().state().blocks_sent)) return;
    if (threadIdx.x == 0) release(buffer);
    relay_.record_send();
  }

  /// The row that came back for the route of a `Choice`. Null if the term is left out.
  FERRY_DEVICE const char* row_of(uint32_t route) const {
    if (route == NO_ROUTE) return nullptr;
    const uint32_t index = index_of(route);
    if (node_of(route) != internode_.node) return network().wire(returned_offset(index));
    return relay_.returned_rows(network().local_rank()) + uint64_t{index} * args_.returned_bytes;
  }

  const InternodeLowLatencyCombineArgs& all_;
  /// With several groups, `[remote ranks][groups]`: where the rows of each put begin in `returns`.
  uint32_t* group_begins_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(INTERNODE_WARPS* kWarpSize, 1)
    ferry_internode_low_latency_combine(
        const __grid_constant__ InternodeLowLatencyCombineArgs args) {
  Combiner(args).run();
}

}  // namespace ferry
