// The first kernel of every normal-mode call across nodes: an all-gather of call headers, which is
// also a barrier. It runs as one block.
//
// 1. Each rank writes an *entry message* for every node: its `CallHeader`, and for a count or a
//    plan the number of its tokens that go to each rank and expert there. It puts these to its
//    forwarders with `SIGNAL_ENTRY`, and writes the one for its own node into source slot 0.
// 2. Each rank waits for its sources' messages, copies them into its source slots, and raises
//    `entered` in every window of its node.
// 3. Once the whole node has raised `entered`, a rank can read every rank's message from the
//    forwarders' windows. It checks that all make the same call, and adds up the counts.
//
// No rank gets past this kernel before every rank has begun it, and so has finished the previous
// call. The kernel that follows may therefore overwrite all wire slots and staging. A rank can
// enter the next call while another still reads this call's messages, so calls alternate between
// two sets of buffers and signals.
#include "cuda/common/plan.cuh"
#include "cuda/internode/network.cuh"

namespace ferry {
namespace {

constexpr uint32_t kThreads = 1024;

class Entry {
 public:
  FERRY_DEVICE explicit Entry(const InternodeEntryArgs& args)
      : args_(args), plan_(args.plan), network_(args.peers, args.signature, args.internode) {}

  FERRY_DEVICE void run() const {
    __shared__ uint32_t most_tokens;
    const Call& call = network_.call;

    // Number the call, and complete its signature.
    if (threadIdx.x == 0) {
      Network::epoch() = network_.state().entered[network_.local_rank()] + 1;
      signature() = call.full_signature(has_counts() ? 0 : plan_.header);
      call.may_follow(has_counts() ? 0 : plan_.header);
      most_tokens = 0;
    }
    const uint32_t* failed = &call.self()->failed;
    if (__syncthreads_or(threadIdx.x == 0 && !call.may_begin(ptx::load_relaxed(failed)))) return;

    // Exchange entry messages with all ranks.
    if (!__syncthreads_and(send_call_header()) || !forward_headers()) return;

    // Check every rank's call, with a thread for each.
    static_assert(kThreads >= MAX_RANKS);
    bool ok = true;
    if (const uint32_t source = threadIdx.x; source < network_.ranks()) {
      const auto* theirs = reinterpret_cast<const CallHeader*>(message_of(source));
      atomicMax(&most_tokens, __ldcg(&theirs->tokens));
      ok = call.is_masked(source) ? sends_nothing_to(source)
                                  : call.agrees(source, signature(), theirs->signature);
    }
    if (!__syncthreads_and(ok)) return;

    // Prepare for the next kernel. All ranks run as many rounds as the largest batch needs.
    if (threadIdx.x == 0 && args_.round_tokens) {
      network_.state().schedule = {.rounds = ceil_div(most_tokens, args_.round_tokens),
                                   .most_tokens = most_tokens};
    }
    if (has_counts()) add_counts();
  }

 private:
  FERRY_DEVICE static CallSignature& signature() {
    __shared__ CallSignature signature;
    return signature;
  }

  FERRY_DEVICE bool has_counts() const {
    return is(args_.signature, OP_COUNT) || is(args_.signature, OP_PLAN);
  }

  FERRY_DEVICE ExpertSplit split() const { return {plan_.experts, network_.ranks()}; }
  FERRY_DEVICE uint32_t parity() const { return network_.call.epoch % 2; }
  FERRY_DEVICE uint64_t wire_offset() const { return parity() * args_.internode.entry_bytes; }

  /// The size of an entry message, with its counts, for a node of `local_ranks` ranks.
  FERRY_DEVICE uint32_t bytes_for(uint32_t local_ranks) const {
    const uint32_t words =
        has_counts() ? args_.internode.max_node_size + local_ranks * split().largest() : 0;
    return CALL_HEADER_BYTES + ceil_div(words, 4) * 16;
  }

  /// Where an entry message of this call lies in the window of `local_rank`.
  FERRY_DEVICE char* source_slot_in(uint32_t local_rank, uint32_t source_slot) const {
    const Internode& internode = args_.internode;
    return network_.window(
        local_rank, internode.entries_offset +
                        (parity() * internode.source_slots + source_slot) * internode.entry_bytes);
  }

  FERRY_DEVICE const char* message_of(uint32_t source) const {
    const RankInfo info = network_.rank_info(source);
    return source_slot_in(info.forwarder, info.source_slot);
  }

  /// Fails the call if its layout or plan sends tokens to the masked `rank`, which means that it
  /// was made before that rank was masked.
  FERRY_DEVICE bool sends_nothing_to(uint32_t rank) const {
    const TileTable tiles = {has_counts() ? args_.tiles : plan_.tiles, network_.ranks()};
    return !tiles.tiles || tiles.position(plan_.tokens, rank) == 0 ||
           network_.call.fail(FAULT_STALE, rank);
  }

  /// Writes and puts the entry messages, with a warp for each node.
  FERRY_DEVICE bool send_call_header() const {
    bool ok = true;
    for (uint32_t index = warp_index(); index < network_.nodes(); index += warp_count()) {
      const NodeInfo node = network_.node(index);
      char* to = node.connection == NO_CONNECTION ? source_slot_in(network_.local_rank(), 0)
                                                  : network_.wire(node.connection, wire_offset());
      if (has_counts()) write_counts(reinterpret_cast<uint32_t*>(to + CALL_HEADER_BYTES), node);
      ok &= network_.put_each({0, 1}, [&](uint32_t) {
        const uint32_t bytes = bytes_for(node.size);
        *reinterpret_cast<CallHeader*>(to) = {signature(), plan_.tokens, 0, bytes};
        if (node.connection == NO_CONNECTION) return Put{};
        return network_.put_over(node.connection, wire_offset(), bytes, SIGNAL_ENTRY + parity());
      });
    }
    return ok;
  }

  /// A warp writes how many of this rank's tokens go to each rank and each expert of `node`.
  FERRY_DEVICE void write_counts(uint32_t* to, const NodeInfo& node) const {
    const TileTable tiles = {args_.tiles, network_.ranks()};
    for (uint32_t local_rank = lane_index(); local_rank < node.size; local_rank += kWarpSize) {
      to[local_rank] = tiles.position(plan_.tokens, network_.rank_by_node(node.first + local_rank));
    }
    const uint32_t width = split().largest();
    for (uint32_t i = lane_index(); i < node.size * width; i += kWarpSize) {
      const Range experts = split().of(network_.rank_by_node(node.first + i / width));
      if (i % width >= experts.size()) continue;
      to[args_.internode.max_node_size + i] =
          __ldg(at<uint32_t>(args_.tokens_per_expert) + experts.begin + i % width);
    }
  }

  /// Copies the sources' messages into the window, and waits for the node's other ranks to do so.
  ///
  /// The size that is copied follows from this rank's own call. If a source makes another call, its
  /// signature shows that, and nothing after the header is used.
  FERRY_DEVICE bool forward_headers() const {
    const uint64_t epoch = network_.call.epoch;
    const uint32_t thread = threadIdx.x;
    if (!__syncthreads_and(thread >= network_.source_count() ||
                           network_.await_call_header(network_.sources().begin + thread,
                                                      SIGNAL_ENTRY + parity(), (epoch + 1) / 2,
                                                      signature()))) {
      return false;
    }
    for (uint32_t index = 1 + warp_index(); index <= network_.source_count();
         index += warp_count()) {
      copy_from_wire(source_slot_in(network_.local_rank(), index),
                     network_.wire(network_.connection_of(index), wire_offset()),
                     bytes_for(network_.local_ranks()));
    }
    __syncthreads();
    if (warp_index() == 0) network_.signal_node(&InternodeState::entered, epoch);
    const uint64_t* entered = network_.state().entered + thread;
    return __syncthreads_and(thread >= network_.local_ranks() ||
                             network_.await(
                                 network_.rank_of(thread),
                                 [&] { return ptx::load_acquire(entered) >= epoch; },
                                 [&] { return network_.has_refused_more(thread, signature()); }));
  }

  /// Adds up the rows that this rank will receive, by source rank and by local expert, and records
  /// them in the plan or, for `OP_COUNT`, in the status block.
  FERRY_DEVICE void add_counts() const {
    __shared__ uint32_t counts[MAX_EXPERTS], source_rows[MAX_RANKS];
    const uint32_t experts = split().of(network_.rank()).size();
    const auto count_of = [&](uint32_t source, uint32_t index) {
      const auto* all = reinterpret_cast<const uint32_t*>(message_of(source) + CALL_HEADER_BYTES);
      return network_.call.is_masked(source) ? 0 : __ldcg(all + index);
    };
    for (uint32_t local = threadIdx.x; local < experts; local += kThreads) counts[local] = 0;
    if (threadIdx.x < network_.ranks()) {
      source_rows[threadIdx.x] = count_of(threadIdx.x, network_.local_rank());
    }
    __syncthreads();
    const uint32_t first =
        args_.internode.max_node_size + network_.local_rank() * split().largest();
    for (uint32_t i = threadIdx.x; i < network_.ranks() * experts; i += kThreads) {
      atomicAdd(counts + i % experts, count_of(i / experts, first + i % experts));
    }
    __syncthreads();
    if (warp_index() != 0) return;

    const bool plans = is(args_.signature, OP_PLAN);
    const uint64_t rows = running_sum(
        network_.ranks(), [&](uint32_t source) { return uint64_t{source_rows[source]}; },
        [&](uint32_t source, uint64_t before) {
          if (plans) at<uint32_t>(plan_.source_end)[source] = before + source_rows[source];
        });
    if (const uint32_t room = plans ? plan_.capacity : ~0u; rows > room) {
      network_.call.fail(FAULT_OVERFLOW, network_.rank(), room, rows);
    } else {
      record_totals(network_.call, plan_, args_.expert_copies, counts, experts, rows, 0);
    }
  }

  const InternodeEntryArgs& args_;
  const PlanView& plan_;
  const Network network_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    ferry_internode_entry(const __grid_constant__ InternodeEntryArgs args) {
  Entry(args).run();
}

}  // namespace ferry
