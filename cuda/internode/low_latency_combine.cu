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
#include "cuda/common/low_latency_choice.cuh"
#include "cuda/common/mover.cuh"
#include "cuda/common/sum.cuh"
#include "cuda/internode/relay.cuh"

namespace ferry {
namespace {

class Combiner {
 public:
  FERRY_DEVICE explicit Combiner(const InternodeLowLatencyCombineArgs& args)
      : all_(args), args_(args.base), call_(args.base.call), relay_(call_, args.internode) {
    SharedMemory shared;
    buffers_ = shared.take<char>(call_.movers * call_.chunk_bytes);
    loaded_ = shared.take<uint64_t>(call_.movers);
    terms_ = shared.take<Sum::Terms>(INTERNODE_WARPS);
  }

  FERRY_DEVICE void run() const {
    ptx::await_previous_kernel();
    if (!relay_.begin(args_.plan.header)) return;

    // The send half: return the rows to their source ranks.
    if (relay_.runs(HALF_SEND) && !send()) return;

    // The receive half: wait for the call headers, and then for the rows.
    if (!relay_.runs(HALF_RECEIVE) || !relay_.await_messages()) return;
    const auto agrees = [&](uint32_t rank) { return relay_.agrees(rank, relay_.message_of(rank)); };
    // The signatures are checked first, since a rank with another plan may never send its rows.
    if (!block_all_of(ranks(), agrees) ||
        !block_all_of(ranks(), [&](uint32_t expert_rank) { return await_rows(expert_rank); })) {
      return;
    }

    // Sum each token's rows.
    ptx::admit_next_kernel();
    sum_tokens();
  }

 private:
  FERRY_DEVICE const Network& network() const { return relay_.network; }
  FERRY_DEVICE uint32_t ranks() const { return call_.peers.ranks; }
  FERRY_DEVICE ExpertSplit split() const { return {call_.experts, ranks()}; }
  FERRY_DEVICE uint32_t remote_ranks() const { return ranks() - network().local_ranks(); }

  FERRY_DEVICE ReturnRange return_range(uint32_t order) const {
    const uint32_t* words =
        reinterpret_cast<uint32_t*>(at<ReturnRange>(all_.plan.return_ranges) + order);
    return {__ldcg(words), __ldcg(words + 1), __ldcg(words + 2)};
  }

  FERRY_DEVICE uint32_t expert_begin(uint32_t expert) const {
    return __ldcg(at<uint32_t>(all_.plan.expert_begin) + expert);
  }

  /// Whether `expert_rank` is on another node and has rows to return to this rank.
  FERRY_DEVICE bool puts_rows(uint32_t expert_rank) const {
    const Range experts = split().of(expert_rank);
    return network().rank_info(expert_rank).node != all_.internode.node &&
           expert_begin(experts.end) > expert_begin(experts.begin);
  }

  /// Where row `index` of those that return to a rank lies in that rank's wire memory.
  FERRY_DEVICE uint64_t returned_offset(uint32_t index) const {
    return all_.internode.returns_offset + relay_.slot() * all_.internode.returns_bytes +
           uint64_t{index} * args_.staged_bytes;
  }

  FERRY_DEVICE uint32_t signal_of(uint32_t expert_rank) const {
    return all_.internode.return_signals + relay_.slot() * ranks() + expert_rank;
  }

  FERRY_DEVICE bool send() const {
    InternodeState& state = network().state();
    // The first block sends the call headers, and notes which ranks owe this one a put.
    if (blockIdx.x == 0) {
      relay_.send_call_header([](uint32_t, uint32_t) { return CALL_HEADER_BYTES; });
#pragma unroll 1
      for (uint32_t expert_rank = blockDim.x - 1 - threadIdx.x; expert_rank < ranks();
           expert_rank += blockDim.x) {
        if (puts_rows(expert_rank)) add(&state.returns_due[relay_.slot()][expert_rank], 1);
      }
    }

    // All blocks send the rows, a batch at a time, once the outgoing buffer is free.
    const uint32_t buffer = __ldcg(&state.combines) % 2, warp = warp_index();
    const uint32_t rows = __ldcg(&at<PlanHeader>(args_.plan.header)->rows);
    uint64_t batches = __ldcg(&state.batches);
    bool ok = threadIdx.x != 0 || await_free(buffer);
    if (warp < call_.movers) Mover::prepare(loaded_ + warp);
    Mover mover(network().call, buffers_ + warp * call_.chunk_bytes, call_.chunk_bytes,
                loaded_ + warp);
    for (Range batch = {0, 0}; __syncthreads_and(ok);) {
      batch = {batch.end, batch_end(batch.end, rows)};
      if (warp < call_.movers) push(mover, batch, buffer);
      if (batch.end == rows) return finish_send(buffer), true;
      ok = await_empty_buffer(++batches);
    }
    return false;
  }

  /// Waits until the last puts from an outgoing buffer have completed.
  ///
  /// With NVSHMEM that takes a flush, which visits each of its queues. It is seldom needed: by the
  /// time that a call's low-latency slot comes round again, all ranks have received that call.
  FERRY_DEVICE bool await_free(uint32_t buffer) const {
    const uint64_t until = __ldcg(&network().state().outgoing_until[buffer]);
    return (nvshmem::kIsTheLink && until <= network().call.epoch) ||
           network().await_completed(until);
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
    for (uint32_t item = warp_index() * gridDim.x + blockIdx.x; item < batch.size() * chunks.value;
         item += gridDim.x * call_.movers) {
      const uint32_t place = item / chunks, index = batch.begin + place;
      const uint32_t offset = (item - place * chunks.value) * call_.chunk_bytes;
      const uint32_t bytes = min(call_.chunk_bytes, args_.row_bytes - offset);
      const uint2 entry = __ldcg(at<uint2>(args_.plan.returns) + index);
      mover.load(at<char>(args_.input) + uint64_t{entry.x} * args_.row_bytes + offset, bytes,
                 ptx::evict_first());
      const uint32_t order = entry.y, rank = at<uint32_t>(all_.internode.peer_order)[order];
      const ReturnRange range = return_range(order);
      const uint64_t first = all_.internode.outgoing_offset +
                             buffer * all_.internode.outgoing_bytes +
                             uint64_t{range.begin - batch.begin} * args_.staged_bytes;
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

  /// The last block to get here records when the outgoing buffer will be free.
  FERRY_DEVICE void finish_send(uint32_t buffer) const {
    InternodeState& state = network().state();
    if (!relay_.runs(HALF_RECEIVE)) ptx::admit_next_kernel();
    if (!is_last_block(&state.blocks_sent)) return;
    if (threadIdx.x == 0) {
      state.outgoing_until[buffer] =
          nvshmem::kIsTheLink ? network().call.epoch + call_.slots : __ldcg(&state.commands);
      add(&state.combines, 1);
    }
    relay_.record_send();
  }

  /// One thread waits for the put of `expert_rank`, if one is due.
  FERRY_DEVICE bool await_rows(uint32_t expert_rank) const {
    if (!puts_rows(expert_rank)) return true;
    const uint64_t due = __ldcg(&network().state().returns_due[relay_.slot()][expert_rank]);
    const uint64_t before = relay_.waited();
    const bool ok = network().await(
        expert_rank, [&] { return network().has_arrived(signal_of(expert_rank), due); });
    if (call_.wait_ns && blockIdx.x == 0) {
      add(at<uint64_t>(call_.wait_ns) + expert_rank, max(relay_.waited(), before) - before);
    }
    return ok;
  }

  /// Each warp sums consecutive runs of `kWarpBytes` of the output, so that it seldom has to look
  /// up another token's rows.
  FERRY_DEVICE void sum_tokens() const {
    const uint32_t runs = call_.runs_per_row.value;
    const Range all = Range{0, call_.tokens * runs}.run(warp_index() * gridDim.x + blockIdx.x,
                                                        call_.runs_per_warp);
    bool has_unmatched = false;
#pragma unroll 1
    for (Range own = all; own.size() > 0;) {
      const uint32_t token = own.begin / call_.runs_per_row, first = own.begin - token * runs;
      const uint32_t end = min(runs, first + own.size());
      const Choice choice = PendingChoice(args_, token).resolve(args_);
      has_unmatched |= choice.is_unmatched;
      Sum sum(terms_[warp_index()]);
      sum.add(row_of(choice.route), choice.weight);
      sum.store<1, 8>(at<char>(args_.output) + uint64_t{token} * args_.row_bytes,
                      {first * kWarpBytes, min(end * kWarpBytes, args_.row_bytes)},
                      args_.element_type);
      own.begin += end - first;
    }
    if (__any_sync(kAllLanes, has_unmatched)) check_ids(args_, network().call, all);
  }

  /// The row that came back for the route of a `Choice`. Null if the term is left out.
  FERRY_DEVICE const char* row_of(uint32_t route) const {
    if (route == NO_ROUTE) return nullptr;
    const uint32_t expert = route >> 16, index = expert_begin(expert) + (route & 0xffff);
    if (network().rank_info(split().rank_of(expert)).node != all_.internode.node) {
      return network().wire(returned_offset(index));
    }
    return relay_.returned_rows(network().local_rank()) + uint64_t{index} * args_.staged_bytes;
  }

  const InternodeLowLatencyCombineArgs& all_;
  const LowLatencyCombineArgs& args_;
  const LowLatencyCall& call_;
  const Relay relay_;
  char* buffers_;
  uint64_t* loaded_;
  Sum::Terms* terms_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(INTERNODE_WARPS* kWarpSize, 1)
    ferry_internode_low_latency_combine(
        const __grid_constant__ InternodeLowLatencyCombineArgs args) {
  Combiner(args).run();
}

}  // namespace ferry
