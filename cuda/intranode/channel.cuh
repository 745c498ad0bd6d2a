// How every normal-mode call on one node begins and ends. A *channel* is one block, which works
// with the block of the same index on every rank of the node, and with no other block of its own
// rank.
//
// 1. `enter`: the channel writes a `Descriptor` into its mailbox in each peer's window, and
//    publishes it by a release store of the call's epoch. It then waits for each peer's descriptor,
//    and checks that the call signatures agree.
// 2. The kernel moves its data. It may use `take_step`, a barrier of this channel on all ranks.
// 3. After its last access to a peer's memory, the kernel takes one more step.
//
// So between calls no peer touches this rank's staging, the contents of its mailboxes, or its lent
// tensors: those in its window, which peers access in place (zero-copy).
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
      : call{peers, signature, epoch()} {}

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

  /// The block begins the call, and returns false after a fault. Thread `peer` deals with that
  /// peer, this rank included: it calls `describe(peer, ours)` to fill in the descriptor that it
  /// sends and, if the signatures agree, `on_peer(peer, ours, theirs)`. Sending the descriptor also
  /// publishes what the block wrote before its last `__syncthreads`.
  template <class Describe, class OnPeer>
  FERRY_DEVICE bool enter(Address plan_header, Describe describe, OnPeer on_peer) const {
    uint64_t* epochs = call.self()->epochs;
    bool ok = true;
    if (const uint32_t peer = threadIdx.x; peer < ranks()) {
      const uint64_t next = __ldcg(&epochs[blockIdx.x]) + 1;
      Descriptor ours = {call.full_signature(plan_header)};
      describe(peer, ours);
      epoch() = next;
      ok = !call.has_failed() && call.may_follow(plan_header);
      const Mailbox& in = inbox(peer);
      if (call.is_masked(peer)) {
        ok = ok && (ours.sent_rows == 0 || call.fail(FAULT_STALE, peer));
      } else if (ok) {
        Mailbox& out = outbox(peer);
        out.descriptor = ours;
        out.filled = out.freed = 0;
        ptx::store_release(&out.epoch, next);
        ok = await_entry(peer, ours.signature) &&
             call.agrees(peer, ours.signature, in.descriptor.signature);
      }
      if (ok) on_peer(peer, ours, in.descriptor);
    }
    ok = __syncthreads_and(ok);
#pragma unroll 1
    for (uint32_t block = blockIdx.x + threadIdx.x * gridDim.x; block < MAX_CHANNELS;
         block += blockDim.x * gridDim.x) {
      epochs[block] = call.epoch;
    }
    // What peers wrote before their descriptors may be read by bulk copies.
    ptx::fence_bulk_global();
    return ok;
  }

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
  FERRY_DEVICE static uint64_t& epoch() {
    __shared__ uint64_t epoch;
    return epoch;
  }

  FERRY_DEVICE bool await_entry(uint32_t peer, const CallSignature& ours) const {
    for (SpinTimeout spin; ptx::load_acquire(&inbox(peer).epoch) < call.epoch;) {
      if (!spin.waits_for_entry(call, peer, ours)) return false;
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
