// What a kernel needs to reach other nodes: the directory of ranks, puts, and waits for signals.
// cuda/common/abi/nodes.h defines the names and draws the memory.
//
// A put copies bytes from this rank's wire memory to a peer's, and then adds one to a signal there.
// Only a put with `TAG_IN_ORDER` is ordered: it does not overtake earlier ones to its peer. All
// others arrive in any order. Each kernel is compiled twice: one build writes its puts into the
// `ProxyQueue` for a host thread to post, and the other posts them itself through NVSHMEM.
#ifndef CUDA_INTERNODE_NETWORK_CUH_
#define CUDA_INTERNODE_NETWORK_CUH_

#include "cuda/common/wait.cuh"
#include "cuda/nvshmem/calls.cuh"

namespace ferry {

/// A warp copies a multiple of 16 bytes from memory that a link has written.
FERRY_DEVICE void copy_from_wire(char* to, const char* from, uint32_t bytes) {
  constexpr uint32_t kInFlight = 8;
  const uint32_t count = bytes / sizeof(uint4);
#pragma unroll 1
  for (uint32_t first = lane_index(); first < count; first += kInFlight * kWarpSize) {
    uint4 vectors[kInFlight] = {};
#pragma unroll
    for (uint32_t i = 0, index = first; i < kInFlight; ++i, index += kWarpSize) {
      if (index < count) vectors[i] = __ldcg(reinterpret_cast<const uint4*>(from) + index);
    }
#pragma unroll
    for (uint32_t i = 0, index = first; i < kInFlight; ++i, index += kWarpSize) {
      if (index < count) reinterpret_cast<uint4*>(to)[index] = vectors[i];
    }
  }
}

/// Whether `holds(index)` is true for every index of `range`. The lanes of a warp divide the
/// indices, and each stops at its first failure. Afterwards every lane sees what the others
/// acquired.
template <class Holds>
FERRY_DEVICE bool all_of(Range range, Holds holds) {
  bool ok = true;
  __syncwarp();
#pragma unroll 1
  for (uint32_t i = range.begin + lane_index(); ok && i < range.end; i += kWarpSize) ok = holds(i);
  __syncwarp();
  return __all_sync(kAllLanes, ok);
}

/// Like `all_of`, but the threads of a block divide the indices below `count`.
template <class Holds>
FERRY_DEVICE bool block_all_of(uint32_t count, Holds holds) {
  bool ok = true;
#pragma unroll 1
  for (uint32_t i = threadIdx.x; ok && i < count; i += blockDim.x) ok = holds(i);
  return __syncthreads_and(ok);
}

/// A `Command` that has not been posted yet. `Put{}` stands for no put at all.
struct Put {
  static constexpr uint32_t kNobody = ~0u;

  /// The receiver's rank, which may be combined with `TAG_IN_ORDER`.
  uint32_t peer = kNobody;
  uint64_t from, to, bytes;
  uint32_t signal;
};

/// A kernel's access to the other nodes. One thread calls each method, unless it says otherwise. A
/// method that waits returns false if the call has failed.
class Network {
 public:
  FERRY_DEVICE Network(const Peers& peers, const CallSignature& signature,
                       const Internode& internode)
      : call{peers, signature, epoch()}, internode(internode) {}

  /// The call's epoch, in shared memory. One thread of each block sets it as the kernel begins.
  FERRY_DEVICE static uint64_t& epoch() {
    __shared__ uint64_t epoch;
    return epoch;
  }

  FERRY_DEVICE uint32_t rank() const { return call.peers.rank; }
  FERRY_DEVICE uint32_t ranks() const { return call.peers.ranks; }
  FERRY_DEVICE uint32_t local_rank() const { return call.peers.local_rank; }
  FERRY_DEVICE uint32_t local_ranks() const { return call.peers.local_ranks; }
  FERRY_DEVICE uint32_t nodes() const { return internode.node_count; }

  FERRY_DEVICE RankInfo rank_info(uint32_t rank) const {
    return at<RankInfo>(internode.ranks)[rank];
  }
  FERRY_DEVICE NodeInfo node(uint32_t node) const { return at<NodeInfo>(internode.nodes)[node]; }
  FERRY_DEVICE Connection connection(uint32_t connection) const {
    return at<Connection>(internode.connections)[connection];
  }
  FERRY_DEVICE uint32_t rank_by_node(uint32_t index) const {
    return at<uint32_t>(internode.ranks_by_node)[index];
  }
  FERRY_DEVICE uint32_t rank_of(uint32_t local_rank) const {
    return rank_by_node(internode.node_begin + local_rank);
  }

  /// How many sources this rank forwards for. Masking a rank can change that.
  FERRY_DEVICE uint32_t source_count() const {
    return call.is_masking() ? __ldg(&call.self()->membership.sources) : internode.sources;
  }

  /// The connections to this rank's forwarders, and those to its sources.
  FERRY_DEVICE Range forwarders() const { return {0, nodes() - 1}; }
  FERRY_DEVICE Range sources() const { return {nodes() - 1, nodes() - 1 + source_count()}; }
  /// The connection to the source that has `source_slot`, which must not be 0.
  FERRY_DEVICE uint32_t connection_of(uint32_t source_slot) const {
    return nodes() - 2 + source_slot;
  }

  FERRY_DEVICE InternodeState& state() const { return call.self()->internode; }
  FERRY_DEVICE InternodeState& state(uint32_t local_rank) const {
    return call.window(local_rank)->internode;
  }

  FERRY_DEVICE char* window(uint32_t local_rank, uint64_t offset) const {
    return at<char>(call.peers.windows[local_rank]) + offset;
  }

  FERRY_DEVICE char* wire(uint64_t offset) const { return at<char>(internode.wire) + offset; }

  /// `offset` is relative to the connection's part of wire memory.
  FERRY_DEVICE char* wire(uint32_t connection, uint64_t offset) const {
    return wire(connection * internode.connection_bytes + offset);
  }

  /// A warp posts `put_of(index)` for every index of `range`, which its lanes divide. A put
  /// publishes what its lane has written or acquired.
  template <class Describe>
  FERRY_DEVICE bool put_each(Range range, Describe put_of) const {
    if constexpr (nvshmem::kIsTheLink) {
      __syncwarp();
#pragma unroll 1
      for (uint32_t i = range.begin + lane_index(); i - lane_index() < range.end; i += kWarpSize) {
        post_to_nvshmem(i < range.end ? put_of(i) : Put{});
      }
      return true;
    } else {
      return all_of(range, [&](uint32_t index) { return post_to_proxy(put_of(index)); });
    }
  }

  /// Describes a put of `bytes` at `offset` of connection `index` to the same offset on the peer.
  /// `signal` is a `ConnectionSignal`. Nothing is put to a masked peer.
  FERRY_DEVICE Put put_over(uint32_t index, uint64_t offset, uint64_t bytes, uint32_t signal,
                            uint32_t tags = 0) const {
    const Connection target = connection(index);
    if (call.is_masked(target.peer)) return {};
    return {target.peer | tags, index * internode.connection_bytes + offset,
            target.index_on_peer * internode.connection_bytes + offset, bytes,
            target.index_on_peer * CONNECTION_SIGNALS + signal};
  }

  /// Waits until the first `count` commands have completed, so that their bytes may be overwritten.
  /// NVSHMEM does not count puts, so there this waits for all of them.
  FERRY_DEVICE bool await_completed(uint64_t count) const {
    if constexpr (nvshmem::kIsTheLink) return nvshmem::flush(), true;
    uint64_t completed = ptx::load_acquire_device(&state().completed);
    if (completed >= count) return true;
    const bool ok = await(
        rank(), [&] { return (completed = ptx::load_acquire(&proxy_queue().completed)) >= count; });
    // A release to the whole system would take a microsecond for each block that gets here.
    ptx::store_release_device(&state().completed, completed);
    return ok;
  }

  /// Whether `count` puts have arrived for `signal`. If so, their bytes can be read.
  FERRY_DEVICE bool has_arrived(uint32_t signal, uint64_t count) const {
    uint64_t* word = at<uint64_t>(internode.signals) + signal;
    return ptx::load_acquire(word) >= count &&
           (!nvshmem::kIsTheLink || nvshmem::has_arrived(word, count));
  }

  /// Waits for `peer` to make `ready()` true. Fails if `has_refused()` shows that it never will.
  template <class Ready, class Refused>
  FERRY_DEVICE bool await(uint32_t peer, Ready ready, Refused has_refused) const {
    constexpr uint32_t kPollsPerCheck = 256;
    if (call.is_masked(peer)) return true;
    bool refused = false;
    uint32_t polls = 0;
    for (SpinTimeout spin; !ready();) {
      // The peer may have signalled this call and then refused its next one. So a refusal counts
      // only if the signal is still missing in the poll after it.
      if (refused) return call.fail(FAULT_PEER_REFUSED, peer);
      if (!spin.waits_for_peer(call, peer)) return false;
      refused = ++polls % kPollsPerCheck == 0 && has_refused();
    }
    return true;
  }

  template <class Ready>
  FERRY_DEVICE bool await(uint32_t peer, Ready ready) const {
    return await(peer, ready, [] { return false; });
  }

  /// Waits for a source's first put of a call, which never comes if the source refused the call.
  FERRY_DEVICE bool await_call_header(uint32_t connection, uint32_t signal, uint64_t count,
                                      const CallSignature& ours) const {
    const uint32_t first = connection * CONNECTION_SIGNALS;
    return await(
        this->connection(connection).peer, [&] { return has_arrived(first + signal, count); },
        [&] { return has_arrived(first + SIGNAL_REFUSAL, ours.values[FIELD_REFUSALS] + 1ull); });
  }

  /// Whether a rank of this node has refused more calls than this rank had when it began the call.
  FERRY_DEVICE bool has_refused_more(uint32_t local_rank, const CallSignature& ours) const {
    return ptx::load_acquire(&call.self()->refusals[local_rank]) > ours.values[FIELD_REFUSALS];
  }

  /// A warp checks that no rank of the node has failed. One that has no longer waits for its
  /// readers, and may have overwritten its lent input, so sums of the node's rows must not leave
  /// before this.
  FERRY_DEVICE bool node_is_waiting() const {
    return all_of({0, local_ranks()}, [&](uint32_t local_rank) {
      return call.is_local_rank_masked(local_rank) || !call.has_failed(local_rank) ||
             call.fail(FAULT_PEER_GONE, rank_of(local_rank));
    });
  }

  /// A warp sets this rank's entry of a table of `InternodeState` in every window of the node, and
  /// so publishes what the warp has written or acquired.
  FERRY_DEVICE void signal_node(uint64_t (InternodeState::*table)[MAX_NODE_RANKS],
                                uint64_t value) const {
    __syncwarp();
#pragma unroll 1
    for (uint32_t other = lane_index(); other < local_ranks(); other += kWarpSize) {
      if (call.is_local_rank_masked(other)) continue;
      ptx::store_release(&(state(other).*table)[local_rank()], value);
    }
  }

  const Call call;
  const Internode& internode;

 private:
  FERRY_DEVICE ProxyQueue& proxy_queue() const { return *at<ProxyQueue>(internode.proxy_queue); }

  /// Claims the ring's next entry, waits until it is free, and writes the command with its tag
  /// last.
  FERRY_DEVICE bool post_to_proxy(const Put& put) const {
    if (put.peer == Put::kNobody) return true;
    const uint64_t completed = ptx::load_relaxed(&state().completed);
    const uint64_t number = add(&state().commands, 1);
    if (number >= completed + RING_COMMANDS && !await_completed(number + 1 - RING_COMMANDS)) {
      return false;
    }
    Command& command = proxy_queue().commands[number % RING_COMMANDS];
    command.from = put.from, command.to = put.to, command.bytes = put.bytes;
    command.signal = put.signal;
    const uint32_t lap = number / RING_COMMANDS + 1;
    ptx::store_release(&command.tag, lap << TAG_LAP_SHIFT | put.peer);
    return true;
  }

  /// The whole warp calls this, each lane with its own put or none.
  FERRY_DEVICE void post_to_nvshmem(const Put& put) const {
    const bool exists = put.peer != Put::kNobody;
    if (!__any_sync(kAllLanes, exists)) return;
    if (__any_sync(kAllLanes, exists && put.peer & TAG_IN_ORDER) && lane_index() == 0) {
      nvshmem::flush();
    }
    nvshmem::put(exists ? at<int>(internode.pes)[put.peer % TAG_IN_ORDER] : nvshmem::kNoPe,
                 wire(put.to), wire(put.from), put.bytes,
                 at<uint64_t>(internode.signals) + put.signal);
  }
};

}  // namespace ferry

#endif  // CUDA_INTERNODE_NETWORK_CUH_
