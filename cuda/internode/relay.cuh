// The messages of a low-latency call across nodes.
//
// A send half writes one message for each node, and puts them without a wait. A receive half first
// *lands* those of the rank's sources: it copies them from the wire into its slot, and tells its
// node. Calls land in order, so the ranks of a node may receive them in different orders.
//
// Every rank gets a message of every rank in every call, so the slots are safe to reuse for the
// reason that `cuda/low_latency/exchange.cuh` gives. The grid takes at most half of the GPU.
#ifndef CUDA_INTERNODE_RELAY_CUH_
#define CUDA_INTERNODE_RELAY_CUH_

#include "cuda/internode/fabric.cuh"

namespace ferry {

/// The whole block calls each method, unless it only finds a place.
class Relay {
 public:
  FERRY_DEVICE Relay(const LowLatencyCall& args, const Cluster& cluster)
      : fabric(args.peers, args.terms, cluster), args_(args) {}

  FERRY_DEVICE bool runs(Half half) const { return args_.halves & half; }
  FERRY_DEVICE uint32_t slot() const { return state().slot; }
  FERRY_DEVICE const Terms& terms() const { return state().terms; }

  /// Reads the call's state. The last block to finish a step changes it, so all read the same.
  FERRY_DEVICE bool begin(Address plan_header) const {
    return __syncthreads_and(warp_index() != 0 || take_turn(plan_header));
  }

  /// This rank's message for a node.
  FERRY_DEVICE char* outgoing(uint32_t end) const {
    return end == NO_END ? lane(fabric.member(), slot(), 0) : fabric.wire(end, wire_offset(slot()));
  }

  /// For a masked source it is this rank's own.
  FERRY_DEVICE char* message_of(uint32_t source) const {
    const RankEntry entry = fabric.entry(source);
    return lane(entry.forwarder, slot(), entry.lane);
  }

  /// Where a combine's rows from this node go in the window of `member`.
  FERRY_DEVICE char* returned_rows(uint32_t member) const {
    return lane(member, slot(), fabric.cluster.lanes);
  }

  /// Finishes and puts the messages, whose sizes `bytes_for(node, end)` gives.
  template <class Bytes>
  FERRY_DEVICE void introduce(Bytes bytes_for) const {
    // NVSHMEM takes a warp's puts one by one.
    const uint32_t each = ceil_div(fabric.nodes(), CLUSTER_WARPS);
    fabric.put_each(Range{0, fabric.nodes()}.run(warp_index(), each), [&](uint32_t node) {
      const uint32_t end = fabric.node(node).end;
      const uint64_t bytes = bytes_for(node, end);
      *reinterpret_cast<Introduction*>(outgoing(end)) = {terms(), args_.tokens, 0, bytes};
      if (end == NO_END) return Put{};
      return fabric.across(end, wire_offset(slot()), bytes, SIGNAL_MESSAGE + slot());
    });
  }

  /// For the last block to finish the send half.
  FERRY_DEVICE void record_send() const {
    if (warp_index() != warp_count() - 1) return;
    const uint64_t epoch = fabric.call.epoch;
    if (lane_index() == 0) *at<Ticket>(args_.ticket) = {epoch, terms().values[TERM_REFUSALS]};
    // No data depends on it.
#pragma unroll 1
    for (uint32_t member = lane_index(); member < fabric.members(); member += kWarpSize) {
      if (fabric.call.is_member_masked(member)) continue;
      ptx::store_relaxed(&fabric.state(member).sent[fabric.member()], epoch);
    }
  }

  /// Lands the calls up to this one, and waits for the node to do the same.
  FERRY_DEVICE bool await_messages() const {
    const uint64_t epoch = fabric.call.epoch;
    const uint32_t member = threadIdx.x;
    if (member == 0) state().start = ptx::nanoseconds();
    __syncthreads();
#pragma unroll 1
    for (uint64_t earlier = state().landed + 1; earlier <= epoch; ++earlier) {
      if (!land(earlier)) return false;
    }
    const ClusterState& own = fabric.state();
    if (!__syncthreads_and(member >= fabric.members() ||
                           await_member(member, &own.landed[member], epoch))) {
      return false;
    }
    if (blockIdx.x != 0) return true;
    if (member == 0) fabric.state().received[slot()] = epoch;
    if (args_.wait_ns) report_waits();
    return true;
  }

  /// One thread checks the terms of one source.
  FERRY_DEVICE bool agrees(uint32_t source, const char* message) const {
    return fabric.call.agrees(source, terms(),
                              reinterpret_cast<const Introduction*>(message)->terms);
  }

  FERRY_DEVICE uint64_t waited() const {
    return max(ptx::nanoseconds(), state().start) - state().start;
  }

  const Fabric fabric;

 private:
  /// What every message is taken to have before its size is known.
  static constexpr uint32_t kPieceBytes = 512, kEarlyPieces = 32;

  struct State {
    uint64_t landed;
    uint64_t start;
    uint32_t slot;
    Terms terms;
  };
  static_assert(sizeof(State) <= BLOCK_STATE_BYTES / 2);

  FERRY_DEVICE static State& state() {
    __shared__ State state;
    return state;
  }

  FERRY_DEVICE uint32_t slot_of(uint64_t epoch) const {
    return __popc(args_.slots) == 1 ? epoch & (args_.slots - 1) : epoch % args_.slots;
  }

  FERRY_DEVICE uint64_t wire_offset(uint32_t slot) const {
    const Cluster& cluster = fabric.cluster;
    return 2 * cluster.entry_bytes + WIRE_SLOTS * cluster.slot_bytes + slot * cluster.message_bytes;
  }

  FERRY_DEVICE char* lane(uint32_t member, uint32_t slot, uint32_t lane) const {
    return fabric.window(
        member, args_.slots_offset + slot * args_.slot_bytes + lane * fabric.cluster.message_bytes);
  }

  FERRY_DEVICE uint64_t* lane_waits(uint32_t member, uint32_t slot) const {
    return reinterpret_cast<uint64_t*>(lane(member, slot, fabric.cluster.lanes) +
                                       fabric.cluster.returns_bytes);
  }

  /// The host enforces the order of the halves too, but cannot see what a graph replays.
  FERRY_DEVICE bool take_turn(Address plan_header) const {
    const ClusterState& own = fabric.state();
    const Ticket& ticket = *at<Ticket>(args_.ticket);
    const bool sends = runs(HALF_SEND);
    const uint64_t epoch = __ldcg(sends ? &own.sent[fabric.member()] : &ticket.epoch) + sends;
    const uint64_t landed = __ldcg(&own.landed[fabric.member()]);
    const uint64_t received = __ldcg(&own.received[lane_index() % MAX_LOW_LATENCY_SLOTS]);
    const uint32_t failed = __ldcg(&fabric.call.self()->failed);
    Terms terms = fabric.call.all_terms(plan_header);
    if (!sends) terms.values[TERM_REFUSALS] = __ldcg(&ticket.refusals);
    const uint32_t slot = slot_of(epoch), in_flight = args_.slots / 2;
    if (lane_index() == 0) {
      Fabric::epoch() = epoch;
      state() = {.landed = landed, .slot = slot, .terms = terms};
    }
    __syncwarp();
    const bool out_of_turn = sends && lane_index() == wrap(slot + in_flight, args_.slots) &&
                             received + in_flight < epoch;
    return !fabric.call.is_failure(failed) && fabric.call.may_follow(plan_header) &&
           (!out_of_turn || fabric.call.fail(FAULT_OUT_OF_TURN, fabric.rank(), in_flight));
  }

  /// A member may refuse a later call between this one's halves.
  FERRY_DEVICE bool await_member(uint32_t member, const uint64_t* signal, uint64_t epoch) const {
    return fabric.await(
        fabric.rank_of(member), [&] { return ptx::load_acquire(signal) >= epoch; },
        [&] {
          return fabric.has_refused_more(member, terms()) &&
                 ptx::load_relaxed(&fabric.state().sent[member]) < epoch;
        });
  }

  FERRY_DEVICE bool land(uint64_t epoch) const {
    const uint32_t slot = slot_of(epoch), sources = fabric.source_count();
    const bool times = args_.wait_ns && blockIdx.x == 0 && epoch == fabric.call.epoch;
    const auto has_come = [&](uint32_t index) {
      if (index < sources) {
        const bool ok =
            fabric.await_introduction(fabric.sources().begin + index, SIGNAL_MESSAGE + slot,
                                      (epoch - 1) / args_.slots + 1, terms());
        if (blockIdx.x == 0) lane_waits(fabric.member(), slot)[1 + index] = waited();
        return ok;
      }
      // Each of the node's other ranks is timed by a warp of its own, as far as they go.
      const uint32_t member = (index - sources) / kWarpSize;
      if ((index - sources) % kWarpSize != kWarpSize - 1 || member == fabric.member()) return true;
      const bool ok = await_member(member, &fabric.state().sent[member], epoch);
      add(at<uint64_t>(args_.wait_ns) + fabric.rank_of(member), waited());
      return ok;
    };
    if (!block_all_of(sources + (times ? fabric.members() * kWarpSize : 0), has_come)) return false;

    // Each message gets an equal share of the warps, and at least one.
    const uint32_t warps = gridDim.x * warp_count(), team = max(1u, warps / max(1u, sources));
#pragma unroll 1
    for (uint32_t i = warp_index() * gridDim.x + blockIdx.x; i < sources * team; i += warps) {
      copy(lane(fabric.member(), slot, 1 + i % sources),
           fabric.wire(fabric.sources().begin + i % sources, wire_offset(slot)), i / sources, team);
    }
    if (is_last_block(&fabric.state().blocks_landed[slot]) && warp_index() == 0) {
      fabric.tell_members(&ClusterState::landed, epoch);
    }
    return true;
  }

  /// Warp `index` of `team` copies its share of a message. A small one takes a single trip.
  FERRY_DEVICE void copy(char* to, const char* from, uint32_t index, uint32_t team) const {
    const uint64_t room = fabric.cluster.message_bytes;
    const uint32_t early = min(team, kEarlyPieces) * kPieceBytes;
    const uint32_t offset = index * kPieceBytes + lane_index() * sizeof(uint4);
    const bool is_early = offset < early && offset < room;
    const uint4 vector = is_early ? __ldcg(reinterpret_cast<const uint4*>(from + offset)) : uint4{};
    const uint64_t bytes = min(room, __ldcg(&reinterpret_cast<const Introduction*>(from)->bytes));
    if (is_early) *reinterpret_cast<uint4*>(to + offset) = vector;
    constexpr uint32_t kLaterBytes = 8 * kPieceBytes;
#pragma unroll 1
    for (uint64_t at = early + index * kLaterBytes; at < bytes; at += team * kLaterBytes) {
      copy_from_wire(to + at, from + at, min(bytes - at, uint64_t{kLaterBytes}));
    }
  }

  /// A rank of another node is charged what its forwarder here waited, if this rank did too.
  FERRY_DEVICE void report_waits() const {
    const uint64_t own = waited();
#pragma unroll 1
    for (uint32_t source = threadIdx.x; source < fabric.ranks(); source += blockDim.x) {
      const RankEntry entry = fabric.entry(source);
      if (entry.lane == 0) continue;
      add(at<uint64_t>(args_.wait_ns) + source,
          min(own, __ldcg(lane_waits(entry.forwarder, slot()) + entry.lane)));
    }
  }

  const LowLatencyCall& args_;
};

}  // namespace ferry

#endif  // CUDA_INTERNODE_RELAY_CUH_
