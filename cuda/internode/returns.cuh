// What the two low-latency combines across nodes share: the plan's tables, the two outgoing buffers
// in wire memory, and the signals of the puts that return rows.
#ifndef CUDA_INTERNODE_RETURNS_CUH_
#define CUDA_INTERNODE_RETURNS_CUH_

#include "cuda/common/low_latency_choice.cuh"
#include "cuda/common/ready.cuh"
#include "cuda/common/sum.cuh"
#include "cuda/internode/relay.cuh"

namespace ferry {

class Returns {
 protected:
  FERRY_DEVICE Returns(const LowLatencyCombineArgs& args, const Internode& internode,
                       const InternodePlanView& plan)
      : args_(args),
        call_(args.call),
        internode_(internode),
        plan_(plan),
        relay_(call_, internode) {
    buffers_ = shared_.take<char>(call_.movers * call_.chunk_bytes);
    loaded_ = shared_.take<uint64_t>(call_.movers);
    terms_ = shared_.take<Sum::Terms>(INTERNODE_WARPS);
  }

  FERRY_DEVICE const Network& network() const { return relay_.network; }
  FERRY_DEVICE uint32_t ranks() const { return call_.peers.ranks; }
  FERRY_DEVICE ExpertSplit split() const { return {call_.experts, ranks()}; }

  FERRY_DEVICE ReturnRange return_range(uint32_t order) const {
    const uint32_t* words =
        reinterpret_cast<uint32_t*>(at<ReturnRange>(plan_.return_ranges) + order);
    return {__ldcg(words), __ldcg(words + 1), __ldcg(words + 2)};
  }

  FERRY_DEVICE uint32_t expert_begin(uint32_t expert) const {
    return __ldcg(at<uint32_t>(plan_.expert_begin) + expert);
  }

  /// The index of the row for the route of a `Choice`, among all that this rank has dispatched.
  FERRY_DEVICE uint32_t index_of(uint32_t route) const {
    return expert_begin(route >> 16) + (route & 0xffff);
  }

  FERRY_DEVICE uint32_t node_of(uint32_t route) const {
    return network().rank_info(split().rank_of(route >> 16)).node;
  }

  /// A warp's mover. Only the first `movers` warps may use theirs.
  FERRY_DEVICE Mover make_mover() const {
    const uint32_t warp = warp_index();
    if (warp < call_.movers) Mover::prepare(loaded_ + warp);
    return {network().call, buffers_ + warp * call_.chunk_bytes, call_.chunk_bytes, loaded_ + warp};
  }

  /// Where the rows that return in this call begin in a rank's wire memory.
  FERRY_DEVICE uint64_t returns_offset() const {
    return internode_.returns_offset + relay_.slot() * internode_.returns_bytes;
  }

  /// The signal that `sender` raises with the rows that it returns.
  FERRY_DEVICE uint32_t signal_of(uint32_t sender) const {
    return internode_.return_signals + relay_.slot() * ranks() + sender;
  }

  /// The outgoing buffer of this call, until `release` has been called.
  FERRY_DEVICE uint32_t outgoing_buffer() const { return __ldcg(&network().state().combines) % 2; }

  FERRY_DEVICE uint64_t outgoing_offset(uint32_t buffer) const {
    return internode_.outgoing_offset + buffer * internode_.outgoing_bytes;
  }

  /// One thread waits until the last puts from an outgoing buffer have completed.
  ///
  /// With NVSHMEM that takes a flush, which visits each of its queues. With two calls in flight it
  /// is seldom needed: when a call's low-latency slot comes round again, all ranks have received
  /// it.
  FERRY_DEVICE bool await_free(uint32_t buffer) const {
    const uint64_t until = __ldcg(&network().state().outgoing_until[buffer]);
    return (nvshmem::kIsTheLink && until <= network().call.epoch) ||
           network().await_completed(until);
  }

  /// Once the call has posted all its puts, one thread records when the buffer will be free.
  FERRY_DEVICE void release(uint32_t buffer) const {
    InternodeState& state = network().state();
    state.outgoing_until[buffer] =
        nvshmem::kIsTheLink ? network().call.epoch + call_.slots : __ldcg(&state.commands);
    add(&state.combines, 1);
  }

  /// In the send half, one thread notes that `sender` owes this rank so many puts.
  FERRY_DEVICE void expect_puts(uint32_t sender, uint32_t puts) const {
    add(&network().state().returns_due[relay_.slot()][sender], puts);
  }

  /// The block waits for the messages, and checks that all ranks make the same call. That must come
  /// before any wait for rows, since a rank with another plan may never send its rows.
  FERRY_DEVICE bool await_call_headers() const {
    return relay_.await_messages() && block_all_of(ranks(), [&](uint32_t rank) {
             return relay_.agrees(rank, relay_.message_of(rank));
           });
  }

  /// The grid waits for the put of `sender_of(index)` for each index below `count`, unless that is
  /// `Put::kNobody`.
  template <class Sender>
  FERRY_DEVICE bool await_puts(uint32_t count, Sender sender_of) const {
    InternodeState& state = network().state();
    const auto has_arrived = [&](uint32_t index) {
      const uint32_t sender = sender_of(index);
      if (sender == Put::kNobody) return true;
      const uint64_t due = __ldcg(&state.returns_due[relay_.slot()][sender]);
      const uint64_t before = relay_.waited();
      const bool ok =
          network().await(sender, [&] { return network().has_arrived(signal_of(sender), due); });
      if (call_.wait_ns) {
        add(at<uint64_t>(call_.wait_ns) + sender, max(relay_.waited(), before) - before);
      }
      return ok;
    };
    return relay_.await_link(&state.rows_arrived[relay_.slot()], network().call.epoch, count,
                             has_arrived);
  }

  /// This warp's consecutive runs of `kWarpBytes` of the output.
  FERRY_DEVICE Range own_runs() const {
    return Range{0, call_.tokens * call_.runs_per_row.value}.run(spread_warp_index(),
                                                                 call_.runs_per_warp);
  }

  /// Sums the warp's runs. `add_terms(sum, token)` adds a token's rows, which it seldom has to look
  /// up more than once.
  template <class AddTerms>
  FERRY_DEVICE void sum_tokens(AddTerms add_terms) const {
    const uint32_t runs = call_.runs_per_row.value;
#pragma unroll 1
    for (Range own = own_runs(); own.size() > 0;) {
      const uint32_t token = own.begin / call_.runs_per_row, first = own.begin - token * runs;
      const uint32_t end = min(runs, first + own.size());
      Sum sum(terms_[warp_index()]);
      add_terms(sum, token);
      char* to = at<char>(args_.output) + uint64_t{token} * args_.row_bytes;
      const Range bytes = {first * kWarpBytes, min(end * kWarpBytes, args_.row_bytes)};
      if (args_.packs) {
        sum.store_unpacked<2, 8>(to, bytes, args_.element_type);
      } else {
        sum.store<1, 8>(to, bytes, args_.element_type);
      }
      own.begin += end - first;
    }
  }

  const LowLatencyCombineArgs& args_;
  const LowLatencyCall& call_;
  const Internode& internode_;
  const InternodePlanView& plan_;
  const Relay relay_;
  /// What is left of the block's shared memory.
  SharedMemory shared_;
  char* buffers_;
  uint64_t* loaded_;
  Sum::Terms* terms_;
};

}  // namespace ferry

#endif  // CUDA_INTERNODE_RETURNS_CUH_
