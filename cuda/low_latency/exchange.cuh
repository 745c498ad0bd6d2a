// The signals of a low-latency call on one node, which dispatch and combine have in common. In this
// file a slot is always a low-latency slot: the part of every window that one call uses.
//
// The send half writes its data into the slot. Block 0 also writes the call header, which has the
// call signature, into every rank's mailbox. Each block then publishes its writes by a release
// store of the call's epoch to its own flag in those mailboxes. In the receive half, every block
// checks every rank's header, and waits for all of that rank's flags.
//
// A send half never waits, and no signal frees a slot. Instead there are 2F slots for F calls in
// flight. A rank sends call n only after it has received call n - F. That needed every peer's send
// of n - F, which came after that peer's receive of n - 2F. So nobody still reads the slot that
// call n overwrites.
#ifndef CUDA_LOW_LATENCY_EXCHANGE_CUH_
#define CUDA_LOW_LATENCY_EXCHANGE_CUH_

#include "cuda/common/low_latency_call.cuh"

namespace ferry {

/// A peer's call header, by `HeaderWord`, as the receive half keeps it in shared memory.
struct Sender {
  uint32_t words[NUM_WORDS];

  FERRY_DEVICE uint32_t tokens() const { return words[WORD_TOKENS]; }

  FERRY_DEVICE uint64_t rows_offset() const {
    return uint64_t{words[WORD_ROWS_OFFSET_HIGH]} << 32 | words[WORD_ROWS_OFFSET_LOW];
  }
};
static_assert(sizeof(Sender) <= PEER_STATE_BYTES);

/// One block's side of a low-latency call. A kernel calls `begin`, then `finish_send` after its
/// send half, and `await_senders` before its receive half.
///
/// A call takes only a few microseconds, in which every instruction and every trip to L2 shows. So
/// the block's last warp, the *control warp*, loads the call's state while the others begin their
/// own loads, and a warp reads or writes a call header with one word in each lane.
class Exchange {
 public:
  /// `plan_header` is that of the plan that the call follows, or 0. No global memory may be touched
  /// before this.
  FERRY_DEVICE Exchange(const LowLatencyCall& args, Address plan_header)
      : call{args.peers, args.signature, state().epoch}, args_(args) {
    ptx::await_previous_kernel();
    if (is_control_warp()) ok_ = load_call_state(plan_header);
  }

  FERRY_DEVICE uint32_t rank() const { return args_.peers.rank; }
  FERRY_DEVICE uint32_t ranks() const { return args_.peers.ranks; }
  FERRY_DEVICE bool runs(Half half) const { return args_.halves & half; }

  /// Waits for the control warp to load the call's state, and returns false if the call must not
  /// run. Every thread calls it once before it uses the slot. Warps may do so from different
  /// places.
  FERRY_DEVICE bool begin() const {
    if (!ptx::block_all(ok_)) return false;
    if (is_control_warp()) record_call();
    return true;
  }

  /// This call's slot in the window of `rank`.
  FERRY_DEVICE char* slot(uint32_t rank) const {
    return at<char>(args_.peers.windows[rank]) + state().slot_offset;
  }

  /// The block ends its send half, and publishes what it wrote. `rows_offset` goes into the call
  /// header; see `WORD_ROWS_OFFSET_LOW`.
  FERRY_DEVICE void finish_send(uint64_t rows_offset) const {
    if (is_control_warp() && blockIdx.x == 0) send_call_header(rows_offset);
    if (!runs(HALF_RECEIVE)) ptx::admit_next_kernel();
    __syncthreads();
    if (!is_control_warp()) return;
#pragma unroll 1
    for (uint32_t peer = lane_index(); peer < ranks(); peer += kWarpSize) {
      if (call.is_masked(peer)) continue;
      ptx::store_release(&mailbox(peer, rank()).sent[blockIdx.x], call.epoch);
    }
  }

  /// The block waits for every block of every rank to finish its send half, and copies their call
  /// headers to `senders`. The warps take the ranks in turn.
  FERRY_DEVICE bool await_senders(Sender* senders) const {
    const bool times = args_.wait_ns && blockIdx.x == 0;
    const uint64_t start = times ? ptx::nanoseconds() : 0;
    bool ok = true;
    // Bit `i` stands for this warp's peer number `i`.
    uint32_t left =
        bits_below((ranks() + LOW_LATENCY_WARPS - 1 - warp_index()) / LOW_LATENCY_WARPS);
#pragma unroll 1
    while (ok && left) {
      const uint32_t next = times && __popc(left) > 1 ? first_to_arrive(left) : lowest_bit(left);
      const uint32_t peer = peer_of_warp(next);
      left ^= 1 << next;
      ok = __all_sync(kAllLanes, await_sender(peer, senders[peer]));
      if (times && lane_index() == 0) {
        atomicAdd(at<unsigned long long>(args_.wait_ns) + peer,
                  max(ptx::nanoseconds(), start) - start);
      }
    }
    return __syncthreads_and(ok);
  }

  const Call call;

 private:
  /// What the control warp finds out for the block.
  struct State {
    uint64_t epoch;
    uint64_t slot_offset;
    uint32_t slot;
    CallSignature signature;
  };

  FERRY_DEVICE static State& state() { return block_state<State>(); }

  FERRY_DEVICE static bool is_control_warp() { return warp_index() == warp_count() - 1; }

  FERRY_DEVICE LowLatencyMailbox& mailbox(uint32_t receiver, uint32_t sender) const {
    return call.window(receiver)->low_latency[state().slot][sender];
  }

  /// Finds the call's epoch, slot and full signature. It also checks that a send does not exceed
  /// the calls in flight, and that a receive is not repeated.
  FERRY_DEVICE bool load_call_state(Address plan_header) const {
    const WindowHeader& self = *call.self();
    const SendReceipt& receipt = *at<SendReceipt>(args_.receipt);
    const uint32_t lane = lane_index(), slots = args_.slots;
    const bool sends = runs(HALF_SEND);
    const uint64_t epoch =
        __ldcg(sends ? &self.low_latency_epochs[blockIdx.x] : &receipt.epoch) + sends;
    const uint64_t received =
        __ldcg(&self.low_latency_received[blockIdx.x][lane % MAX_LOW_LATENCY_SLOTS]);
    const uint32_t refusals = __ldcg(sends ? &self.refusals[rank()] : &receipt.refusals);
    const uint32_t plan = plan_header ? __ldcg(&at<PlanHeader>(plan_header)->id) : 0;
    const uint32_t failed = __ldcg(&self.failed);
    if (lane == 0) state().signature = args_.signature;

    const uint32_t slot = low_latency_slot(epoch, slots);
    if (lane == 0) {
      state().epoch = epoch;
      state().slot_offset = args_.slots_offset + slot * args_.slot_bytes;
      state().slot = slot;
      state().signature.values[FIELD_REFUSALS] = refusals;
      state().signature.values[FIELD_PLAN] = plan;
    }
    __syncwarp();
    const uint32_t in_flight = slots / 2;
    const bool out_of_order = is_out_of_order(sends, epoch, slot, slots, in_flight, received);
    return may_run(call, in_flight, failed, plan_header, out_of_order);
  }

  /// Records in the window that these halves have run. A send half that runs alone leaves a
  /// receipt.
  FERRY_DEVICE void record_call() const {
    WindowHeader& self = *call.self();
#pragma unroll 1
    for (uint32_t block = blockIdx.x + lane_index() * gridDim.x; block < MAX_CHANNELS;
         block += kWarpSize * gridDim.x) {
      if (runs(HALF_SEND)) self.low_latency_epochs[block] = call.epoch;
      if (runs(HALF_RECEIVE)) self.low_latency_received[block][state().slot] = call.epoch;
    }
    if (!runs(HALF_RECEIVE) && blockIdx.x == 0 && lane_index() == 0) {
      *at<SendReceipt>(args_.receipt) = {call.epoch, state().signature.values[FIELD_REFUSALS]};
    }
  }

  FERRY_DEVICE void send_call_header(uint64_t rows_offset) const {
    const uint32_t index = lane_index() % NUM_WORDS;
    const uint32_t word = index < SIGNATURE_FIELDS ? state().signature.values[index]
                          : index == WORD_TOKENS
                              ? args_.tokens
                              : rows_offset >> (index - WORD_ROWS_OFFSET_LOW) * 32;
    static_assert(kWarpSize % NUM_WORDS == 0);
#pragma unroll 1
    for (uint32_t peer = lane_index() / NUM_WORDS; peer < ranks(); peer += kWarpSize / NUM_WORDS) {
      if (call.is_masked(peer)) continue;
      ptx::store_relaxed(&mailbox(peer, rank()).call_header[index], call.epoch << 32 | word);
    }
  }

  FERRY_DEVICE static uint32_t peer_of_warp(uint32_t number) {
    return warp_index() + number * LOW_LATENCY_WARPS;
  }

  /// Returns whichever of the warp's peers in `numbers` signals first, or the lowest if none does.
  /// The warp waits for that one first, so that `wait_ns` does not charge a late peer's delay to a
  /// punctual one.
  FERRY_DEVICE uint32_t first_to_arrive(uint32_t numbers) const {
    const uint32_t peer = peer_of_warp(lane_index()), lowest = peer_of_warp(lowest_bit(numbers));
    for (SpinTimeout spin;;) {
      const bool has_arrived =
          numbers >> lane_index() & 1 &&
          (call.is_masked(peer) || ptx::load_relaxed(&mailbox(rank(), peer).sent[0]) >= call.epoch);
      if (const uint32_t arrived = __ballot_sync(kAllLanes, has_arrived))
        return lowest_bit(arrived);
      if (!__all_sync(kAllLanes, spin.waits_for_entry(call, lowest, state().signature))) {
        return lowest_bit(numbers);
      }
    }
  }

  /// The warp waits for one peer. It checks the call header before it waits for the flags, since a
  /// peer with a different signature may not have the same number of blocks.
  FERRY_DEVICE bool await_sender(uint32_t peer, Sender& sender) const {
    const LowLatencyMailbox& in = mailbox(rank(), peer);
    const CallSignature& signature = state().signature;
    const uint32_t index = lane_index() % NUM_WORDS;
    if (call.is_masked(peer)) return sender.words[index] = 0, true;
    uint64_t word, sent;
    for (SpinTimeout spin;;) {
      word = ptx::load_relaxed(&in.call_header[index]);
      sent = ptx::load_acquire(&in.sent[min(lane_index(), args_.sender_blocks - 1)]);
      if (__all_sync(kAllLanes, word >> 32 == static_cast<uint32_t>(call.epoch))) break;
      if (!__all_sync(kAllLanes, spin.waits_for_entry(call, peer, signature))) return false;
    }
    const uint32_t theirs = word,
                   ours = index < SIGNATURE_FIELDS ? signature.values[index] : theirs;
    if (const uint32_t differ = __ballot_sync(kAllLanes, ours != theirs)) [[unlikely]] {
      return lane_index() == lowest_bit(differ) && call.disagree(peer, index, ours, theirs);
    }
    sender.words[index] = theirs;
    uint32_t block = lane_index() + (sent >= call.epoch ? kWarpSize : 0);
#pragma unroll 1
    for (; block < args_.sender_blocks; block += kWarpSize) {
      if (!await_signal(call, peer, &in.sent[block], call.epoch)) return false;
    }
    return true;
  }

  const LowLatencyCall& args_;
  bool ok_ = true;
};

}  // namespace ferry

#endif  // CUDA_LOW_LATENCY_EXCHANGE_CUH_
