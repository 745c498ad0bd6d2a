// The exchange of messages in a low-latency call across nodes, which dispatch and combine share. In
// this file a plain "slot" is a low-latency slot: call `epoch` uses number `epoch % slots`.
//
// 1. The send half writes one message for each node, and waits for no peer. It puts those for other
//    nodes to its forwarders with `SIGNAL_MESSAGE`, and writes the one for its own node into source
//    slot 0 of its window.
// 2. The receive half first forwards: it waits for its sources' messages, copies them from wire
//    memory into its source slots, and raises `forwarded` in its node. That signal also publishes
//    what the send half wrote into the node's windows.
// 3. Once the whole node has raised `forwarded`, a rank can read every rank's message from the
//    forwarders' windows.
//
// The ranks of a node may receive their calls in flight in different orders. So a receive half
// first forwards any earlier call that has not been forwarded, for which a neighbour may be
// waiting.
//
// Every rank gets a message from every rank in every call, so a slot is safe to reuse for the same
// reason as on one node, which cuda/low_latency/exchange.cuh gives. The blocks wait for each other,
// so all must be resident at once. The grid takes at most half of the GPU.
#ifndef CUDA_INTERNODE_RELAY_CUH_
#define CUDA_INTERNODE_RELAY_CUH_

#include "cuda/common/low_latency_call.cuh"
#include "cuda/internode/network.cuh"

namespace ferry {

/// One block's part in that exchange. All of its threads call each method, but for those that only
/// compute an address, and those that say otherwise.
class Relay {
 public:
  FERRY_DEVICE Relay(const LowLatencyCall& args, const Internode& internode)
      : network(args.peers, args.signature, internode), args_(args) {}

  FERRY_DEVICE bool runs(Half half) const { return args_.halves & half; }
  FERRY_DEVICE uint32_t slot() const { return state().slot; }
  FERRY_DEVICE const CallSignature& signature() const { return state().signature; }

  /// Finds the call's epoch and slot, and returns whether the call may go on. The counters that it
  /// reads are the block's own, or change only after every block has come this far, so all blocks
  /// find the same.
  FERRY_DEVICE bool begin(Address plan_header) const {
    if (!__syncthreads_and(warp_index() != 0 || load_call_state(plan_header))) return false;
    if (runs(HALF_RECEIVE) && warp_index() == warp_count() - 1) record_receive();
    return true;
  }

  /// Where this rank writes its message for the node that `connection` leads to.
  FERRY_DEVICE char* outgoing(uint32_t connection) const {
    return connection == NO_CONNECTION ? source_slot_in(network.local_rank(), slot(), 0)
                                       : network.wire(connection, wire_offset(slot()));
  }

  /// The message in one of this rank's own source slots.
  FERRY_DEVICE char* message_in(uint32_t source_slot) const {
    return source_slot_in(network.local_rank(), slot(), source_slot);
  }

  /// Where the forwarded message of `source` is. For a masked rank it is this rank's own message.
  FERRY_DEVICE char* message_of(uint32_t source) const {
    const RankInfo info = network.rank_info(source);
    return source_slot_in(info.forwarder, slot(), info.source_slot);
  }

  /// Where the ranks of this node store the rows that a combine returns to `local_rank`.
  FERRY_DEVICE char* returned_rows(uint32_t local_rank) const {
    return source_slot_in(local_rank, slot(), network.internode.source_slots);
  }

  /// Writes the header of each node's message, and puts the message. One thread calls
  /// `bytes_for(node, connection)` for its size.
  template <class Bytes>
  FERRY_DEVICE void send_call_header(Bytes bytes_for, uint32_t terms = 0) const {
    // NVSHMEM posts a warp's puts one after another, so the nodes are spread over the warps.
    const uint32_t each = ceil_div(network.nodes(), INTERNODE_WARPS);
    network.put_each(Range{0, network.nodes()}.run(warp_index(), each), [&](uint32_t node) {
      const uint32_t connection = network.node(node).connection;
      const uint64_t bytes = bytes_for(node, connection);
      *reinterpret_cast<CallHeader*>(outgoing(connection)) = {signature(), args_.tokens, terms,
                                                              bytes};
      if (connection == NO_CONNECTION) return Put{};
      return network.put_over(connection, wire_offset(slot()), bytes, SIGNAL_MESSAGE + slot());
    });
  }

  /// Records that the call has been sent. Only the last block to finish the send half calls it.
  FERRY_DEVICE void record_send() const {
    if (warp_index() != warp_count() - 1) return;
    const uint64_t epoch = network.call.epoch;
    if (lane_index() == 0)
      *at<SendReceipt>(args_.receipt) = {epoch, signature().values[FIELD_REFUSALS]};
    // `sent` publishes no data, so a relaxed store will do. Peers only time their waits by it, and
    // tell by it which call was refused.
#pragma unroll 1
    for (uint32_t local_rank = lane_index(); local_rank < network.local_ranks();
         local_rank += kWarpSize) {
      if (network.call.is_local_rank_masked(local_rank)) continue;
      ptx::store_relaxed(&network.state(local_rank).sent[network.local_rank()], epoch);
    }
  }

  /// Forwards all calls up to this one, and waits for the node's other ranks to do the same.
  FERRY_DEVICE bool await_messages() const {
    const uint64_t epoch = network.call.epoch;
    const uint32_t local_rank = threadIdx.x;
    if (local_rank == 0) state().start = ptx::nanoseconds();
    __syncthreads();
#pragma unroll 1
    for (uint64_t earlier = state().forwarded + 1; earlier <= epoch; ++earlier) {
      if (!forward(earlier)) return false;
    }
    const InternodeState& own = network.state();
    if (!__syncthreads_and(local_rank >= network.local_ranks() ||
                           await_local_rank(local_rank, &own.forwarded[local_rank], epoch))) {
      return false;
    }
    if (blockIdx.x == 0 && args_.wait_ns) report_waits();
    return true;
  }

  /// The first block waits until `has_arrived(index)` holds for every index below `count`, and then
  /// raises `arrived` to `epoch`, for which the other blocks wait. The link's signals may be in
  /// host memory, where the polls of all blocks would queue up on PCIe.
  template <class HasArrived>
  FERRY_DEVICE bool await_link(uint64_t* arrived, uint64_t epoch, uint32_t count,
                               HasArrived has_arrived) const {
    if (blockIdx.x == 0) {
      if (!block_all_of(count, has_arrived)) return false;
      if (threadIdx.x == 0 && gridDim.x > 1) ptx::store_release_device(arrived, epoch);
      return true;
    }
    return __syncthreads_and(warp_index() != 0 || await_block(network.call, [&] {
                               return ptx::load_acquire_device(arrived) >= epoch;
                             }));
  }

  /// One thread checks that `source` makes the same call as this rank.
  FERRY_DEVICE bool agrees(uint32_t source, const char* message) const {
    return network.call.agrees(source, signature(),
                               reinterpret_cast<const CallHeader*>(message)->signature);
  }

  /// The nanoseconds since the block began to wait for messages.
  FERRY_DEVICE uint64_t waited() const {
    return max(ptx::nanoseconds(), state().start) - state().start;
  }

  const Network network;

 private:
  /// `copy` fetches up to `kEarlyChunks` chunks of a message before it knows the message's size.
  static constexpr uint32_t kChunkBytes = 512, kEarlyChunks = 32;

  /// What the block knows of the call, in shared memory.
  struct State {
    /// The last call that this rank had forwarded when the kernel began.
    uint64_t forwarded;
    /// When the block began to wait for messages, in nanoseconds.
    uint64_t start;
    uint32_t slot;
    CallSignature signature;
  };

  FERRY_DEVICE static State& state() { return block_state<State>(); }

  FERRY_DEVICE uint64_t wire_offset(uint32_t slot) const {
    const Internode& internode = network.internode;
    return 2 * internode.entry_bytes + WIRE_SLOTS * internode.wire_slot_bytes +
           slot * internode.message_bytes;
  }

  FERRY_DEVICE char* source_slot_in(uint32_t local_rank, uint32_t slot,
                                    uint32_t source_slot) const {
    return network.window(local_rank, args_.slots_offset + slot * args_.slot_bytes +
                                          source_slot * network.internode.message_bytes);
  }

  /// By source slot: the nanoseconds that `local_rank` waited for that source's message.
  FERRY_DEVICE uint64_t* source_waits(uint32_t local_rank, uint32_t slot) const {
    return reinterpret_cast<uint64_t*>(
        source_slot_in(local_rank, slot, network.internode.source_slots) +
        network.internode.returns_bytes);
  }

  FERRY_DEVICE uint64_t& last_received(uint32_t block, uint32_t slot) const {
    return network.call.self()->low_latency_received[block][slot];
  }

  /// A warp records that the receive half has begun, for its block and for some that the grid
  /// lacks.
  FERRY_DEVICE void record_receive() const {
#pragma unroll 1
    for (uint32_t block = blockIdx.x + lane_index() * gridDim.x; block < MAX_CHANNELS;
         block += kWarpSize * gridDim.x) {
      last_received(block, slot()) = network.call.epoch;
    }
  }

  /// One warp finds the call's epoch, slot and full signature. It also checks that a send does not
  /// exceed the calls in flight, and that a receive is not repeated.
  FERRY_DEVICE bool load_call_state(Address plan_header) const {
    const InternodeState& own = network.state();
    const SendReceipt& receipt = *at<SendReceipt>(args_.receipt);
    const bool sends = runs(HALF_SEND);
    const uint64_t epoch = __ldcg(sends ? &own.sent[network.local_rank()] : &receipt.epoch) + sends;
    const uint64_t forwarded = __ldcg(&own.forwarded[network.local_rank()]);
    const uint64_t received =
        __ldcg(&last_received(blockIdx.x, lane_index() % MAX_LOW_LATENCY_SLOTS));
    const uint32_t failed = __ldcg(&network.call.self()->failed);
    CallSignature signature = network.call.full_signature(plan_header);
    if (!sends) signature.values[FIELD_REFUSALS] = __ldcg(&receipt.refusals);
    const uint32_t slot = low_latency_slot(epoch, args_.slots), in_flight = args_.slots / 2;
    if (lane_index() == 0) {
      Network::epoch() = epoch;
      state() = {.forwarded = forwarded, .slot = slot, .signature = signature};
    }
    __syncwarp();
    const bool out_of_order = is_out_of_order(sends, epoch, slot, args_.slots, in_flight, received);
    return may_run(network.call, in_flight, failed, plan_header, out_of_order);
  }

  /// Waits for a signal from a rank of this node. That rank may refuse a later call between the
  /// halves of this one, so a refusal counts only if it has not sent this call.
  FERRY_DEVICE bool await_local_rank(uint32_t local_rank, const uint64_t* signal,
                                     uint64_t epoch) const {
    return network.await(
        network.rank_of(local_rank), [&] { return ptx::load_acquire(signal) >= epoch; },
        [&] {
          return network.has_refused_more(local_rank, signature()) &&
                 ptx::load_relaxed(&network.state().sent[local_rank]) < epoch;
        });
  }

  /// Copies the sources' messages of call `epoch` into the window. The last block to finish tells
  /// the node.
  FERRY_DEVICE bool forward(uint64_t epoch) const {
    const uint32_t slot = low_latency_slot(epoch, args_.slots), sources = network.source_count();
    const bool times = args_.wait_ns && blockIdx.x == 0 && epoch == network.call.epoch;

    // Wait for the messages, with a thread for each source.
    const auto has_come = [&](uint32_t index) {
      if (index < sources) {
        const bool ok =
            network.await_call_header(network.sources().begin + index, SIGNAL_MESSAGE + slot,
                                      (epoch - 1) / args_.slots + 1, signature());
        source_waits(network.local_rank(), slot)[1 + index] = waited();
        return ok;
      }
      // For `wait_ns`, time the send half of each other rank of the node. Each gets a warp of its
      // own while there are enough, so that the wait for one does not hold up another.
      const uint32_t local_rank = (index - sources) / kWarpSize;
      if ((index - sources) % kWarpSize != kWarpSize - 1 || local_rank == network.local_rank())
        return true;
      const bool ok = await_local_rank(local_rank, &network.state().sent[local_rank], epoch);
      add(at<uint64_t>(args_.wait_ns) + network.rank_of(local_rank), waited());
      return ok;
    };
    const uint32_t threads = sources + (times ? network.local_ranks() * kWarpSize : 0);
    if (!await_link(&network.state().messages_arrived, epoch, threads, has_come)) return false;

    // Copy them. Each message gets an equal team of the grid's warps, and at least one.
    const uint32_t warps = gridDim.x * warp_count(), team = max(1u, warps / max(1u, sources));
#pragma unroll 1
    for (uint32_t i = spread_warp_index(); i < sources * team; i += warps) {
      copy(source_slot_in(network.local_rank(), slot, 1 + i % sources),
           network.wire(network.sources().begin + i % sources, wire_offset(slot)), i / sources,
           team);
    }
    if (is_last_block(&network.state().blocks_forwarded[slot]) && warp_index() == 0) {
      network.signal_node(&InternodeState::forwarded, epoch);
    }
    return true;
  }

  /// Warp `index` of `team` copies its part of a message. It loads its first chunk together with
  /// the message's size, so that a small message takes a single round trip to memory.
  FERRY_DEVICE void copy(char* to, const char* from, uint32_t index, uint32_t team) const {
    const uint64_t room = network.internode.message_bytes;
    const uint32_t early = min(team, kEarlyChunks) * kChunkBytes;
    const uint32_t offset = index * kChunkBytes + lane_index() * sizeof(uint4);
    const bool is_early = offset < early && offset < room;
    const uint4 vector = is_early ? __ldcg(reinterpret_cast<const uint4*>(from + offset)) : uint4{};
    const uint64_t bytes = min(room, __ldcg(&reinterpret_cast<const CallHeader*>(from)->bytes));
    if (is_early) *reinterpret_cast<uint4*>(to + offset) = vector;
    constexpr uint32_t kLaterBytes = 8 * kChunkBytes;
#pragma unroll 1
    for (uint64_t at = early + index * kLaterBytes; at < bytes; at += team * kLaterBytes) {
      copy_from_wire(to + at, from + at, min(bytes - at, uint64_t{kLaterBytes}));
    }
  }

  /// Adds to `wait_ns` for each rank of another node: the time that its forwarder in this node
  /// waited for it, but no more than this rank itself waited.
  FERRY_DEVICE void report_waits() const {
    const uint64_t own = waited();
#pragma unroll 1
    for (uint32_t source = threadIdx.x; source < network.ranks(); source += blockDim.x) {
      const RankInfo info = network.rank_info(source);
      if (info.source_slot == 0) continue;
      add(at<uint64_t>(args_.wait_ns) + source,
          min(own, __ldcg(source_waits(info.forwarder, slot()) + info.source_slot)));
    }
  }

  const LowLatencyCall& args_;
};

}  // namespace ferry

#endif  // CUDA_INTERNODE_RELAY_CUH_
