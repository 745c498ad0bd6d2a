// The signals of a low-latency call. A send half writes into a slot and raises a flag for each
// block on every rank; a receive half waits for all of them.
//
// A send half never waits. With F calls in flight there are 2F slots: call n is sent only after
// call n - F was received here, which took every peer's send of n - F, which followed that peer's
// receive of n - 2F. So nobody still reads the slot that call n overwrites.
#ifndef CUDA_LOW_LATENCY_EXCHANGE_CUH_
#define CUDA_LOW_LATENCY_EXCHANGE_CUH_

#include "cuda/common/wait.cuh"

namespace ferry {

constexpr uint32_t kLowLatencyThreads = 1024;

/// What a receive half learns of a peer.
struct Sender {
  uint64_t rows_offset;
  unsigned long long waited_ns;
  uint32_t tokens;
};
static_assert(sizeof(Sender) <= PEER_STATE_BYTES);

class Exchange {
 public:
  FERRY_DEVICE explicit Exchange(const LowLatencyCall& args)
      : call{args.peers, args.terms, state().epoch}, args_(args) {}

  FERRY_DEVICE uint32_t rank() const { return args_.peers.rank; }
  FERRY_DEVICE uint32_t ranks() const { return args_.peers.ranks; }
  FERRY_DEVICE bool runs(Half half) const { return args_.halves & half; }

  /// This call's slot in the window of `owner`.
  FERRY_DEVICE char* slot(uint32_t owner) const {
    return at<char>(args_.peers.windows[owner]) + state().slot_offset;
  }

  /// The block finds out which call this is. `plan_header` is that of the plan that it follows.
  FERRY_DEVICE bool begin(Address plan_header) const {
    bool ok = true;
    if (warp_index() == 0) ok = take_turn(plan_header);
    return ptx::block_all(ok);
  }

  /// The block ends its send half, and publishes what it wrote.
  FERRY_DEVICE void finish_send(uint64_t rows_offset) const {
    __syncthreads();
    if (threadIdx.x >= ranks()) return;
    LowLatencyMailbox& out = mailbox(threadIdx.x, rank());
    if (blockIdx.x == 0) {
      out.terms = state().terms;
      out.tokens = args_.tokens;
      out.rows_offset = rows_offset;
    }
    ptx::store_release(&out.sent[blockIdx.x], call.epoch);
  }

  /// The block waits for every block of every rank to finish its send half.
  FERRY_DEVICE bool await_senders(Sender* senders) const {
    const bool times = args_.wait_ns && blockIdx.x == 0;
    if (times) {
      if (threadIdx.x < ranks()) senders[threadIdx.x].waited_ns = 0;
      __syncthreads();
    }
    const uint64_t start = times ? ptx::nanoseconds() : 0;
    bool ok = true;
    // Block 0's flags come first. Its terms say whether a peer has the other blocks at all.
    for (uint32_t i = threadIdx.x; ok && i < gridDim.x * ranks(); i += blockDim.x) {
      const uint32_t block = i / ranks(), peer = i - block * ranks();
      const LowLatencyMailbox& in = mailbox(rank(), peer);
      ok = await_entry(call, peer, &in.sent[block], state().terms);
      if (ok && block == 0) {
        senders[peer].tokens = __ldcg(&in.tokens);
        senders[peer].rows_offset = __ldcg(&in.rows_offset);
        ok = call.agrees(state().terms, peer, in.terms);
      }
      if (times) atomicMax(&senders[peer].waited_ns, max(ptx::nanoseconds(), start) - start);
    }
    if (!__syncthreads_and(ok)) return false;
    if (times && threadIdx.x < ranks()) {
      at<uint64_t>(args_.wait_ns)[threadIdx.x] += senders[threadIdx.x].waited_ns;
    }
    return true;
  }

  const Call call;

 private:
  struct State {
    uint64_t epoch;
    uint64_t slot_offset;
    uint32_t slot;
    Terms terms;
  };
  static_assert(sizeof(State) <= BLOCK_STATE_BYTES / 2);

  FERRY_DEVICE static State& state() {
    __shared__ State state;
    return state;
  }

  FERRY_DEVICE LowLatencyMailbox& mailbox(uint32_t owner, uint32_t sender) const {
    return call.window(owner)->low_latency[state().slot][sender];
  }

  /// The host enforces the order of the halves too, but cannot see what a graph replays.
  FERRY_DEVICE bool take_turn(Address plan_header) const {
    WindowHeader& self = *call.self();
    const uint32_t lane = lane_index(), in_flight = args_.slots / 2;
    const Ticket* ticket = at<Ticket>(args_.ticket);
    const uint64_t epoch =
        __ldcg(runs(HALF_SEND) ? &self.low_latency_epochs[blockIdx.x] : &ticket->epoch) +
        runs(HALF_SEND);
    const uint64_t received =
        __ldcg(&self.low_latency_received[blockIdx.x][lane % MAX_LOW_LATENCY_SLOTS]);
    Terms terms = call.all_terms(plan_header);
    if (!runs(HALF_SEND)) terms.values[TERM_REFUSALS] = __ldcg(&ticket->refusals);
    if (call.has_failed()) return false;
    const uint32_t slot = epoch % args_.slots;
    if (lane == 0) state() = {epoch, args_.slots_offset + slot * args_.slot_bytes, slot, terms};
    __syncwarp();

    const uint64_t earlier = __shfl_sync(kAllLanes, received, wrap(slot + in_flight, args_.slots));
    const uint64_t last = __shfl_sync(kAllLanes, received, slot);
    if (runs(HALF_SEND) ? earlier + in_flight < epoch : last >= epoch) {
      return call.fail(FAULT_OUT_OF_TURN, rank(), in_flight);
    }
    for (uint32_t block = blockIdx.x + lane * gridDim.x; block < MAX_CHANNELS;
         block += kWarpSize * gridDim.x) {
      if (runs(HALF_SEND)) self.low_latency_epochs[block] = epoch;
      if (runs(HALF_RECEIVE)) self.low_latency_received[block][slot] = epoch;
    }
    if (!runs(HALF_RECEIVE) && blockIdx.x == 0 && lane == 0) {
      *at<Ticket>(args_.ticket) = {epoch, terms.values[TERM_REFUSALS]};
    }
    return true;
  }

  const LowLatencyCall& args_;
};

/// This warp's index in the grid, when consecutive indices lie in different
/// blocks. Little work then spreads over all SMs.
FERRY_DEVICE uint32_t spread_warp_index() { return warp_index() * gridDim.x + blockIdx.x; }

}  // namespace ferry

#endif  // CUDA_LOW_LATENCY_EXCHANGE_CUH_
