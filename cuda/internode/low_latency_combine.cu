// Low-latency combine across nodes. A token's sum is rounded only once, so no forwarder may add
// rows up: each row goes straight from its expert rank to its source rank.
//
// The send half stores the rows for a rank of its own node into that rank's low-latency slot. It
// collects those for any other rank in an outgoing buffer in wire memory, and sends them in one
// put, which raises the signal of this expert rank among `Internode::return_signals`. The messages
// of relay.cuh carry only the call header. They still order the stores within the node, and make
// the low-latency slots safe to reuse.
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
      : Returns(args.base, args.internode, args.plan), all_(args) {}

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
    return returns_offset() + uint64_t{index} * args_.staged_bytes;
  }

  FERRY_DEVICE bool send() const {
    InternodeState& state = network().state();
    // The first block sends the call headers, and notes which ranks owe this one a put.
    if (blockIdx.x == 0) {
      relay_.send_call_header([](uint32_t, uint32_t) { return CALL_HEADER_BYTES; });
#pragma unroll 1
      for (uint32_t expert_rank = blockDim.x - 1 - threadIdx.x; expert_rank < ranks();
           expert_rank += blockDim.x) {
        if (puts_rows(expert_rank)) expect_put(expert_rank);
      }
    }

    // All blocks send the rows, a batch at a time, once the outgoing buffer is free.
    const uint32_t buffer = outgoing_buffer(), warp = warp_index();
    const uint32_t rows = __ldcg(&at<PlanHeader>(args_.plan.header)->rows);
    uint64_t batches = __ldcg(&state.batches);
    bool ok = threadIdx.x != 0 || await_free(buffer);
    Mover mover = make_mover();
    for (Range batch = {0, 0}; __syncthreads_and(ok);) {
      batch = {batch.end, batch_end(batch.end, rows)};
      if (warp < call_.movers) push(mover, batch, buffer);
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

  /// Copies the rows of a batch to the outgoing buffer or to this node's windows, a chunk at a
  /// time.
  FERRY_DEVICE void push(Mover& mover, Range batch, uint32_t buffer) const {
    const Divisor& chunks = args_.chunks_per_row;
#pragma unroll 1
    for (uint32_t item = grid_warp(); item < batch.size() * chunks.value;
         item += gridDim.x * call_.movers) {
      const uint32_t place = item / chunks, index = batch.begin + place;
      const uint32_t offset = (item - place * chunks.value) * call_.chunk_bytes;
      const uint32_t bytes = min(call_.chunk_bytes, args_.row_bytes - offset);
      const uint2 entry = __ldcg(at<uint2>(args_.plan.returns) + index);
      mover.load(at<char>(args_.input) + uint64_t{entry.x} * args_.row_bytes + offset, bytes,
                 ptx::evict_first());
      const uint32_t order = entry.y, rank = at<uint32_t>(internode_.peer_order)[order];
      const ReturnRange range = return_range(order);
      const uint64_t first =
          outgoing_offset(buffer) + uint64_t{range.begin - batch.begin} * args_.staged_bytes;
      const bool is_remote = order < remote_ranks();
      char* to = is_remote ? network().wire(first)
                           : relay_.returned_rows(network().rank_info(rank).local_rank) +
                                 uint64_t{range.first_at_source} * args_.staged_bytes;
      to += uint64_t{index - range.begin} * args_.staged_bytes + offset;
      mover.await_load();
      mover.store(lane_index() == 0 ? to : nullptr, bytes, ptx::evict_normal());
      if (!is_remote) continue;
      // The warp that stores the last chunk for a source rank puts all of that rank's rows.
      mover.drain();
      network().put_each({0, 1}, [&](uint32_t) {
        const uint32_t last = range.rows * chunks.value - 1;
        ptx::fence_device();
        if (atomicInc(&network().state().stored_chunks[order], last) != last) return Put{};
        ptx::fence_device();
        return Put{rank, first, returned_offset(range.first_at_source),
                   uint64_t{range.rows} * args_.staged_bytes, signal_of(network().rank())};
      });
    }
    mover.drain();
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
    return relay_.returned_rows(network().local_rank()) + uint64_t{index} * args_.staged_bytes;
  }

  const InternodeLowLatencyCombineArgs& all_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(INTERNODE_WARPS* kWarpSize, 1)
    ferry_internode_low_latency_combine(
        const __grid_constant__ InternodeLowLatencyCombineArgs args) {
  Combiner(args).run();
}

}  // namespace ferry
