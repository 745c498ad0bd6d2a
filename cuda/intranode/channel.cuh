// How every normal-mode call on one node begins and ends. A *channel* is one block, which works
// with the block of the same index on every rank of the node.
//
// 1. `begin`: the block reads the call's epoch and its plan's header.
// 2. `exchange`: the channel writes a `Descriptor` into its mailbox in each peer's window, and
//    publishes it by a release store of the call's epoch. It then waits for each peer's descriptor,
//    and checks that the call signatures agree.
// 3. The kernel moves its data. It may use `take_step`, a barrier of this channel on all ranks.
// 4. If it has used a peer's staging or lent tensors, the kernel takes one more step.
//
// So between calls no peer touches this rank's staging or its lent tensors: those in its window,
// which peers access in place (zero-copy).
//
// An *eager* call, as in MPI, sends its data before it has heard from the receiver. It writes to
// the eager buffers between steps 1 and 2, so that the descriptor publishes the data too, and it
// needs no closing step. That is safe because calls alternate between two buffers, and between two
// descriptors. A rank begins call `n + 2` only after it has seen every peer's descriptor of call
// `n + 1`, which that peer sent only after its call `n` had ended.
#ifndef CUDA_INTRANODE_CHANNEL_CUH_
#define CUDA_INTRANODE_CHANNEL_CUH_

#include "cuda/common/plan.cuh"

namespace ferry {

/// The tokens that this channel takes, of a rank that has `tokens`.
FERRY_DEVICE Range channel_tokens(uint32_t tokens) {
  return Range{0, tokens}.part(blockIdx.x, gridDim.x);
}

/// Fills in what this channel sends to `peer`.
FERRY_DEVICE void describe_sent(Descriptor& ours, const TileTable& tiles, uint32_t tokens,
                                uint32_t peer) {
  const Range own = channel_tokens(tokens);
  ours.tokens = tokens;
  ours.sent_rows = tiles.position(tokens, peer);
  ours.sent_begin = tiles.position(own.begin, peer);
  ours.sent_end = tiles.position(own.end, peer);
}

class Channel {
 public:
  FERRY_DEVICE Channel(const Peers& peers, const CallSignature& signature)
      : call{peers, signature, state().epoch} {}

  FERRY_DEVICE uint32_t rank() const { return call.peers.rank; }
  FERRY_DEVICE uint32_t ranks() const { return call.peers.ranks; }

  /// The peer that this rank serves at position `order`. Each rank starts with the one after it and
  /// ends with itself, so that the ranks do not all use the NVLink of the same peer at once.
  FERRY_DEVICE uint32_t peer_at(uint32_t order) const { return wrap(rank() + 1 + order, ranks()); }

  /// The mailbox that `peer` writes in this rank's window.
  FERRY_DEVICE Mailbox& inbox(uint32_t peer) const {
    return call.self()->mailboxes[blockIdx.x][peer];
  }

  /// The mailbox that this rank writes in the window of `peer`.
  FERRY_DEVICE Mailbox& outbox(uint32_t peer) const {
    return call.window(peer)->mailboxes[blockIdx.x][rank()];
  }

  /// Entry `index` of this channel's `count` entries of `bytes` in the staging of `rank`.
  FERRY_DEVICE char* staging(uint32_t rank, uint32_t index, uint32_t count, uint32_t bytes) const {
    return at<char>(call.peers.windows[rank]) + call.peers.staging_offset +
           (uint64_t{blockIdx.x} * count + index) * bytes;
  }

  /// The block begins the call, and returns false after a fault. `plan` is the one that it follows,
  /// or null.
  FERRY_DEVICE bool begin(const PlanView* plan) const {
    bool ok = true;
    if (plan && threadIdx.x < ranks()) {
      state().source_end[threadIdx.x] = __ldcg(at<uint32_t>(plan->source_end) + threadIdx.x);
    }
    if (threadIdx.x == blockDim.x - 1) {
      const WindowHeader& self = *call.self();
      const uint64_t epoch = __ldcg(&self.epochs[blockIdx.x]) + 1;
      const uint32_t refusals = __ldcg(&self.refusals[rank()]), failed = __ldcg(&self.failed);
      const uint4 header = plan ? __ldcg(at<uint4>(plan->header)) : uint4{};
      state().signature = call.signature;
      state().signature.values[FIELD_REFUSALS] = refusals;
      state().signature.values[FIELD_PLAN] = header.x;
      state().epoch = epoch;
      state().plan = {header.x, header.y, header.z, header.w};
      ok = call.may_begin(failed) && call.may_follow(plan ? plan->header : 0);
    }
    return __syncthreads_and(ok);
  }

  /// The header of the plan that the call follows.
  FERRY_DEVICE const PlanHeader& plan() const { return state().plan; }

  /// The tokens that this rank holds from `source` in that plan.
  FERRY_DEVICE Range held_from(uint32_t source) const {
    return {source == 0 ? 0 : state().source_end[source - 1], state().source_end[source]};
  }

  /// The source rank of a held token.
  FERRY_DEVICE uint32_t source_of(uint32_t held) const {
    uint32_t source = 0;
    static_assert(MAX_NODE_RANKS <= 128);
#pragma unroll
    for (uint32_t step = 64; step > 0; step /= 2) {
      if (source + step < ranks() && state().source_end[source + step - 1] <= held) source += step;
    }
    return source;
  }

  /// The block exchanges descriptors with the peers, and returns false after a fault. Thread `peer`
  /// deals with that peer, this rank included: it calls `describe(peer, ours)` to fill in the
  /// descriptor that it sends and, if the signatures agree, `on_peer(peer, ours, theirs)`. Sending
  /// the descriptor also publishes what the block wrote before its last `__syncthreads`.
  ///
  /// In an eager call any block may read what any other has written, so the block also waits for
  /// the first `eager_blocks` blocks of every rank. Each warp calls `meanwhile()` before it waits.
  template <class Describe, class OnPeer, class Meanwhile>
  FERRY_DEVICE bool exchange(Describe describe, OnPeer on_peer, uint32_t eager_blocks,
                             Meanwhile meanwhile) const {
    const uint32_t peer = threadIdx.x, parity = call.epoch % 2;
    Descriptor ours = {};
    bool ok = true;
    if (peer < ranks()) {
      ours.signature = state().signature;
      describe(peer, ours);
      if (call.is_masked(peer)) {
        ok = ours.sent_rows == 0 || call.fail(FAULT_STALE, peer);
      } else {
        Mailbox& out = outbox(peer);
        out.descriptors[parity] = ours;
        out.filled = out.freed = 0;
        ptx::store_release(&out.epoch, call.epoch);
      }
    }
    __syncwarp();
    meanwhile();
    if (peer < ranks()) {
      const bool is_masked = call.is_masked(peer);
      ok = ok && (is_masked || await_entry(peer, blockIdx.x));
      const Descriptor& received = inbox(peer).descriptors[parity];
      const Descriptor theirs = load_after_signature(received);
      ok = ok && (is_masked || call.agrees(peer, state().signature, received.signature));
      if (ok) on_peer(peer, ours, theirs);
    } else if (threadIdx.x >= PEER_WARPS * kWarpSize) {
#pragma unroll 1
      for (uint32_t i = blockDim.x - 1 - threadIdx.x; ok && i < eager_blocks * ranks();
           i += blockDim.x - PEER_WARPS * kWarpSize) {
        ok = call.is_masked(i % ranks()) || await_entry(i % ranks(), i / ranks());
      }
    }
    ok = __syncthreads_and(ok);
    record_epoch();
    // What peers wrote before their descriptors may be read by bulk copies.
    ptx::fence_bulk_global();
    return ok;
  }

  template <class Describe, class OnPeer>
  FERRY_DEVICE bool exchange(Describe describe, OnPeer on_peer, uint32_t eager_blocks = 0) const {
    return exchange(describe, on_peer, eager_blocks, [] {});
  }

  /// In place of `exchange`, for a block that takes no part in an eager call. Returns false.
  FERRY_DEVICE bool sit_out() const { return record_epoch(), false; }

  /// Tells `peer` that this channel has reached `step`, and publishes what it wrote before.
  FERRY_DEVICE void announce(uint32_t peer, uint32_t step) const {
    if (!call.is_masked(peer)) ptx::store_release(&outbox(peer).step, signal(step));
  }

  FERRY_DEVICE bool await_step(uint32_t peer, uint32_t step) const {
    return await_signal(call, peer, &inbox(peer).step, signal(step));
  }

  /// A barrier of this channel on all ranks. Steps count from 1 in each call. If any thread is not
  /// `ok`, the block signals nothing and returns false.
  FERRY_DEVICE bool take_step(uint32_t step, bool ok = true) const {
    if (!__syncthreads_and(ok)) return false;
    if (threadIdx.x < ranks()) {
      announce(threadIdx.x, step);
      ok = await_step(threadIdx.x, step);
    }
    return __syncthreads_and(ok);
  }

  /// The block waits until every block of this rank has announced `step`, and so sees what they
  /// wrote before. At most `resident_blocks` blocks may do so.
  FERRY_DEVICE bool await_own_blocks(uint32_t step) const {
    bool ok = true;
    for (uint32_t block = threadIdx.x; ok && block < gridDim.x; block += blockDim.x) {
      const uint64_t* reached = &call.self()->mailboxes[block][rank()].step;
      for (SpinTimeout spin; ok && ptx::load_acquire(reached) < signal(step);) {
        ok = spin.waits_for_block(call);
      }
    }
    return __syncthreads_and(ok);
  }

  /// Whether every thread is `ok` and no peer has given up the call. A peer that has may have
  /// reused its lent tensors, so the block must check this before it writes to them, and after it
  /// has read from them.
  FERRY_DEVICE bool peers_are_waiting(bool ok = true) const {
    if (!__syncthreads_and(ok)) return false;
    const uint32_t peer = threadIdx.x;
    return __syncthreads_and(peer >= ranks() || call.is_masked(peer) || !call.has_failed(peer) ||
                             call.fail(FAULT_PEER_GONE, peer));
  }

  const Call call;

 private:
  /// What `begin` has read.
  struct State {
    uint64_t epoch;
    CallSignature signature;
    PlanHeader plan;
    uint32_t source_end[MAX_NODE_RANKS];
  };
  static_assert(sizeof(State) <= BLOCK_STATE_BYTES - 128);

  FERRY_DEVICE static State& state() {
    __shared__ State state;
    return state;
  }

  /// Starts to load the fields of a descriptor that follow its signature, so that they take the
  /// same trip to L2 as the signature does.
  FERRY_DEVICE static Descriptor load_after_signature(const Descriptor& received) {
    return {.tokens = __ldcg(&received.tokens),
            .sent_rows = __ldcg(&received.sent_rows),
            .sent_begin = __ldcg(&received.sent_begin),
            .sent_end = __ldcg(&received.sent_end),
            .held_begin = __ldcg(&received.held_begin),
            .scale_row_stride = __ldcg(&received.scale_row_stride),
            .scale_column_stride = __ldcg(&received.scale_column_stride),
            .rows_offset = __ldcg(&received.rows_offset),
            .scales_offset = __ldcg(&received.scales_offset)};
  }

  FERRY_DEVICE void record_epoch() const {
#pragma unroll 1
    for (uint32_t block = blockIdx.x + threadIdx.x * gridDim.x; block < MAX_CHANNELS;
         block += blockDim.x * gridDim.x) {
      call.self()->epochs[block] = call.epoch;
    }
  }

  /// Waits until `block` of `peer` has sent its descriptor.
  FERRY_DEVICE bool await_entry(uint32_t peer, uint32_t block) const {
    const uint64_t* epoch = &call.self()->mailboxes[block][peer].epoch;
    for (SpinTimeout spin; ptx::load_acquire(epoch) < call.epoch;) {
      if (!spin.waits_for_entry(call, peer, state().signature)) return false;
    }
    return true;
  }

  FERRY_DEVICE uint64_t signal(uint32_t step) const { return call.epoch << 24 | step; }
};

/// The largest `value_of(peer)`, in every lane of the warp.
template <class Value>
FERRY_DEVICE uint32_t largest_over_peers(const Channel& channel, Value value_of) {
  uint32_t largest = 0;
  for (uint32_t peer = lane_index(); peer < channel.ranks(); peer += kWarpSize) {
    largest = max(largest, value_of(peer));
  }
  return __reduce_max_sync(kAllLanes, largest);
}

}  // namespace ferry

#endif  // CUDA_INTRANODE_CHANNEL_CUH_
