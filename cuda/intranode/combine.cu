// Normal-mode combine on one node. `channel.cuh` describes how a call begins and ends. If every
// rank has only a few tokens, `eager_combine.cuh` takes the place of the protocol below.
//
// A token's source rank adds one partial sum from each of the token's expert ranks, in the order
// that `CombineArgs` defines. A partial sum gets there in one of two ways:
//
// - If the expert rank's rows are lent (in its window, so zero-copy) and need no sum or weight, the
//   source rank reads them in place. The expert rank's descriptor publishes them, and the closing
//   step keeps it from changing them too early. A rank also reads its own such rows in place, lent
//   or not.
// - Otherwise the expert rank writes the partial sum, a chunk at a time, into a ring in the source
//   rank's staging. `rings.cuh` has the signals that publish a chunk and free its ring slot.
//
// If the result is to be rounded only once, an expert rank makes no partial sums, and pushes each
// of its rows by itself. If rows return as FP8, all go through the rings, and the pushers pack
// them.
//
// Every rank plays both parts at once, so the warps of a block have roles:
//
//   reducers            add the partial sums of this rank's tokens, and store the results
//   pushers             make this rank's partial sums, and copy them into their source ranks' rings
//   signalling warps    two warps that send and poll the rings' counts
//
// `rust/intranode/src/roles.rs` chooses how many warps each role gets.
#include <type_traits>

#include "cuda/intranode/eager_combine.cuh"
#include "cuda/intranode/rings.cuh"
#include "cuda/intranode/summing_mover.cuh"

namespace ferry {
namespace {

class Combiner {
 public:
  FERRY_DEVICE explicit Combiner(const CombineArgs& args)
      : args_(args), plan_(args.plan), channel_(args.peers, args.signature) {
    SharedMemory shared;
    const uint32_t padding =
        args.adders == 0 ? SINGLE_WARP_BYTES : args.adders * ADDER_BYTES - args.stage_bytes;
    buffers_ = shared.take<char>(pusher_offset(args.pushers) + padding);
    stages_ = shared.take<Stage>(reducer_stages() + args.pushers);
    states_ = shared.take<PeerRings>(channel_.ranks());
  }

  FERRY_DEVICE void run() const {
    ptx::await_previous_kernel();
    if (!channel_.begin(&plan_)) return;
    if (channel_.plan().most_tokens < args_.token_limit)
      return EagerCombiner(args_, channel_).run();

    // Initialise the reducers' mbarriers. The barrier in the exchange publishes them.
    for (uint32_t stage = blockDim.x - 1 - threadIdx.x; stage < reducer_stages();
         stage += blockDim.x) {
      Pipeline::prepare(stages_[stage], max(args_.adders, 1u));
    }

    // Exchange descriptors, which say whose rows are lent. Then each warp runs its role. Check that
    // no peer gave up while its rows were read, and wait until none still reads this rank's.
    if (exchange() && channel_.peers_are_waiting(run_role())) channel_.take_step(1);
  }

 private:
  FERRY_DEVICE uint32_t reducer_stages() const { return args_.reducers * args_.stages; }

  /// Where a pusher's buffers begin, after those of the reducers.
  FERRY_DEVICE uint32_t pusher_offset(uint32_t pusher) const {
    return reducer_stages() * args_.stage_bytes + pusher * args_.pusher_bytes;
  }

  FERRY_DEVICE const Divisor& chunks() const { return args_.chunks_per_row; }
  FERRY_DEVICE Rings rings() const { return Rings(channel_, args_, states_); }

  FERRY_DEVICE uint32_t bytes_from(uint32_t offset) const {
    return min(args_.chunk_bytes, args_.row_bytes - offset);
  }

  FERRY_DEVICE char* place(Address rows, uint32_t row, uint32_t offset) const {
    return at<char>(rows) + uint64_t{row} * args_.row_bytes + offset;
  }

  FERRY_DEVICE bool exchange() const {
    const auto describe = [&](uint32_t peer, Descriptor& ours) {
      describe_sent(ours, {plan_.tiles, channel_.ranks()}, plan_.tokens, peer);
      ours.held_begin = channel_.held_from(peer).begin;
      ours.rows_offset = args_.input_offset;
    };
    const auto on_peer = [&](uint32_t peer, const Descriptor& ours, const Descriptor& theirs) {
      const bool own_rows = peer == channel_.rank() && returns_rows_as_they_are(args_);
      const bool reads = own_rows || theirs.rows_offset, pushes = !own_rows && !ours.rows_offset;
      const uint32_t rows_in = ours.sent_end - ours.sent_begin;
      const uint32_t rows_out = pushes ? theirs.sent_end - theirs.sent_begin : 0;
      const Address input = own_rows ? args_.input : args_.peers.windows[peer] + theirs.rows_offset;
      states_[peer] = {.rows = reads ? place(input, theirs.held_begin, 0) : nullptr,
                       .first_position = ours.sent_begin,
                       .expected = reads ? 0 : rows_in * chunks().value,
                       .first_row = ours.held_begin + theirs.sent_begin,
                       .first_token = channel_tokens(theirs.tokens).begin,
                       .to_send = rows_out * chunks().value};
      if (returns_singly(args_)) return;
      states_[peer].allowed = min(rows_out * chunks().value, rings().depth());
      channel_.call.count_traffic(peer,
                                  uint64_t{rows_out} * returned_bytes(args_.packs, args_.row_bytes),
                                  reads ? uint64_t{rows_in} * args_.row_bytes : 0);
    };
    return channel_.exchange(describe, on_peer);
  }

  /// Runs this warp's role to its end. Returns false if a wait gave up.
  FERRY_DEVICE bool run_role() const {
    const uint32_t warp = warp_index(), reducer_warps = 1 + args_.adders;
    const bool has_rings =
        returns_singly(args_) || largest_over_peers(channel_, [&](uint32_t peer) {
          return states_[peer].expected | states_[peer].to_send;
        });
    if (has_rings && warp == COMBINE_WARPS - 1) return rings().watch_peers();
    // If this rank's rows are lent, the host may have put every warp in a reducer. Should a peer's
    // not be lent, the last reducer is dropped to free the warp that watches the rings.
    const uint32_t reducers = min(args_.reducers, (COMBINE_WARPS - has_rings) / reducer_warps);

    if (warp < reducers * reducer_warps) {
      // Neighbouring warps run on different schedulers, so this spreads the adders evenly.
      const uint32_t index = warp % reducers, role = warp / reducers, first = index * args_.stages;
      char* buffers = buffers_ + first * args_.stage_bytes;
      if (args_.adders == 0) {
        return with_real_type(args_.element_type, [&]<class Type>(Type) {
          SingleWarpReducer<Type> reducer(channel_.call, &stages_[first].full, buffers,
                                          args_.stages, args_.stage_bytes);
          return load_tokens(reducer, index, reducers, has_rings);
        });
      }
      Pipeline pipeline(channel_.call, stages_ + first, buffers, args_.stages, args_.stage_bytes);
      if (role > 0 && args_.packs) {
        return with_half_type(args_.element_type, [&]<class Type>(Type) {
          return pipeline.add<Type, true>(role - 1, args_.adders);
        });
      }
      if (role > 0) {
        return with_real_type(args_.element_type, [&]<class Type>(Type) {
          return pipeline.add<Type, false>(role - 1, args_.adders);
        });
      }
      const bool ok = load_tokens(pipeline, index, reducers, has_rings);
      pipeline.close();
      return ok;
    }
    if (const uint32_t pusher = warp - reducers * reducer_warps; pusher < args_.pushers) {
      if (returns_rows_as_they_are(args_)) return push_rows(pusher);
      return returns_singly(args_) ? push_single_rows(pusher) : push_partial_sums(pusher);
    }
    return warp != COMBINE_WARPS - 2 || rings().announce_stores();
  }

  /// The main loop of the loader of reducer `index`. The reducers take the chunks of this
  /// channel's tokens round-robin.
  template <class Reducer>
  FERRY_DEVICE bool load_tokens(Reducer& reducer, uint32_t index, uint32_t reducers,
                                bool has_rings) const {
    // Pushers store with `evict_last`, so their chunks would linger in L2 unless they are loaded
    // with `evict_first`, which also keeps other rows from displacing them. Without pushers, that
    // policy only slows the loads down.
    const ptx::Policy policy = has_rings ? ptx::evict_first() : ptx::evict_normal();
    const uint32_t lane = lane_index(), chunks = this->chunks().value;
    const uint32_t units = channel_tokens(plan_.tokens).size() * chunks;
    TermFinder finder(args_);
    for (uint32_t unit = index; unit < units; unit += reducers) {
      const uint32_t token = states_[channel_.rank()].first_token + unit / this->chunks();
      const uint32_t chunk = unit % this->chunks(), offset = chunk * args_.chunk_bytes;
      Summand summand = {.bytes = static_cast<uint16_t>(bytes_from(offset)), .has_row = true};
      if (std::is_same_v<Reducer, Pipeline> && (args_.bias[0] | args_.bias[1])) {
        const Address bias = lane == 0 ? args_.bias[0] : lane == 1 ? args_.bias[1] : 0;
        const char* row = place(bias, token, offset);
        if (!reducer.push(bias, summand, row, ptx::evict_first(), [] { return true; }))
          return false;
      }

      // Give each lane one term.
      const Term term = finder.find(token);
      const uint32_t expert_rank = term.expert_rank, position = term.position;
      summand.weight = term.weight;
      summand.is_packed = std::is_same_v<Reducer, Pipeline> && args_.packs;
      summand.has_row = expert_rank != NO_ROUTE;
      // A token that went nowhere has one term, of zeros.
      const uint32_t terms = max(__ballot_sync(kAllLanes, summand.has_row), 1u);
      if (terms >> lane == 1) summand.output = place(args_.output, token, offset);

      // Queue the terms, from the expert rank's ring or from its rows in place.
      PeerRings& state = states_[summand.has_row ? expert_rank : 0];
      const uint32_t sequence = (position - state.first_position) * chunks + chunk;
      const bool in_ring = summand.has_row && !state.rows;
      const char* row = place(reinterpret_cast<Address>(state.rows), position, offset);
      if (returns_singly(args_)) {
        if (!rings().await_entry(unit)) return false;
        if (summand.output) summand.loaded = rings().entry_flag(unit);
        row = rings().single_slot(channel_.rank(), unit, lane);
      } else if (in_ring) {
        summand.loaded = state.consumed.flag(sequence);
        row = rings().slot(channel_.rank(), expert_rank, sequence);
      }
      if (!reducer.push(terms >> lane & 1, summand, row, policy,
                        [&] { return !in_ring || rings().has_arrived(expert_rank, sequence); })) {
        return false;
      }
    }
    return true;
  }

  /// The main loop of a pusher that makes partial sums. Finding a token's rows takes a trip to L2,
  /// so it claims several chunks, and finds the rows of all their tokens at once.
  FERRY_DEVICE bool push_partial_sums(uint32_t pusher) const {
    uint64_t* loaded = &stages_[reducer_stages() + pusher].full;
    Mover::prepare(loaded);
    SummingMover mover(channel_.call, buffers_ + pusher_offset(pusher), args_.pusher_bytes, loaded,
                       args_.element_type, args_.packs);
    bool ok = true;
    uint32_t first = channel_.peer_at(pusher % channel_.ranks());
    Claim sent;
    const auto finish_sent = [&] {
      if (!sent) return;
      mover.drain();
      if (lane_index() == 0) states_[sent.source].stored.finish(sent.chunk, 1);
      sent = {};
    };
    while (true) {
      const uint32_t most = args_.claimed_chunks;
      const bool is_early = pusher < args_.early_pushers;
      const Claim claim = sent ? rings().try_claim(first, most, is_early)
                               : rings().await_claim(first, most, ok, is_early);
      if (!claim && !sent) return ok;
      if (!claim) {
        finish_sent();
        continue;
      }
      first = wrap(claim.source + 1, channel_.ranks());

      // Each token of the claim has a lane for each row that it may have.
      const uint32_t first_token = claim.chunk / chunks(), end = claim.chunk + claim.count;
      const uint32_t token =
          first_token + (plan_.slot_row ? lane_index() / args_.topk : lane_index());
      const uint32_t first_row = states_[claim.source].first_row;
      int32_t row = -1;
      if (token <= (end - 1) / chunks()) {
        const uint64_t slots = uint64_t{first_row + first_token} * plan_.topk;
        row =
            plan_.slot_row ? at<int32_t>(plan_.slot_row)[slots + lane_index()] : first_row + token;
      }
      const float weight = row >= 0 && args_.weights ? at<float>(args_.weights)[row] : 1;

#pragma unroll 1
      for (uint32_t chunk = claim.chunk; chunk < end; ++chunk) {
        const uint32_t offset = chunk % chunks() * args_.chunk_bytes;
        const bool has_row = row >= 0 && token == chunk / chunks();
        if (!mover.sum(rings().slot(claim.source, channel_.rank(), chunk),
                       has_row ? place(args_.input, row, offset) : nullptr, weight, args_.weights,
                       bytes_from(offset), finish_sent,
                       [&] { return rings().await_slot(claim.source, chunk); })) {
          return false;
        }
        sent = {claim.source, chunk, 1};
      }
    }
  }

  /// The main loop of a pusher if rows return singly. A claim is one chunk of all of a held token's
  /// rows. The pusher looks those up before it waits for the stores of its last claim.
  FERRY_DEVICE bool push_single_rows(uint32_t pusher) const {
    uint64_t* loaded = &stages_[reducer_stages() + pusher].full;
    Mover::prepare(loaded);
    Mover mover(channel_.call, buffers_ + pusher_offset(pusher), args_.chunk_bytes, loaded);
    bool ok = true;
    uint32_t first = channel_.peer_at(pusher % channel_.ranks());
    for (Claim sent;;) {
      const Claim claim = sent ? rings().try_claim(first, 1) : rings().await_claim(first, 1, ok);
      if (!claim && !sent) return ok;
      const PeerRings& state = states_[claim ? claim.source : 0];
      const uint32_t held = state.first_row + claim.chunk / chunks();
      const uint32_t token = claim ? __ldcg(at<uint32_t>(plan_.source_token) + held) : 0;
      const SingleRow single = claim ? single_row(args_, held) : SingleRow{};
      if (sent) {
        mover.drain();
        if (lane_index() == 0) states_[sent.source].stored.finish(sent.chunk, 1);
      }
      if (!(sent = claim)) continue;

      const uint32_t chunk = claim.chunk % chunks(), offset = chunk * args_.chunk_bytes;
      const uint32_t unit = (token - state.first_token) * chunks().value + chunk;
      const uint32_t bytes = bytes_from(offset);
      uint32_t slots = __ballot_sync(kAllLanes, single.is_returned);
      if (chunk == 0 && lane_index() == 0) {
        channel_.call.count_traffic(
            claim.source, uint64_t{returned_bytes(args_.packs, args_.row_bytes)} * __popc(slots),
            0);
      }
#pragma unroll 1
      for (; slots; slots &= slots - 1) {
        char* slot = rings().single_slot(claim.source, unit, lowest_bit(slots));
        const int32_t row = __shfl_sync(kAllLanes, single.row, lowest_bit(slots));
        if (row < 0) {
          zero_bytes(slot, returned_bytes(args_.packs, bytes));
          continue;
        }
        mover.load(place(args_.input, row, offset), bytes, ptx::evict_first());
        mover.await_load();
        const uint32_t size = args_.packs ? pack_loaded(mover, bytes, args_.element_type) : bytes;
        mover.store(lane_index() == 0 ? slot : nullptr, size, ptx::evict_last());
      }
      first = wrap(claim.source + 1, channel_.ranks());
    }
  }

  /// The main loop of a pusher that only copies. It starts to load its next chunks, if it can claim
  /// any, before it waits for the store of the last ones.
  FERRY_DEVICE bool push_rows(uint32_t pusher) const {
    const uint32_t most = args_.claimed_chunks;
    uint64_t* loaded = &stages_[reducer_stages() + pusher].full;
    Mover::prepare(loaded);
    Mover mover(channel_.call, buffers_ + pusher_offset(pusher), most * args_.chunk_bytes, loaded);
    bool ok = true;
    uint32_t first = channel_.peer_at(pusher % channel_.ranks());
    for (Claim sent;;) {
      const Claim claim =
          sent ? rings().try_claim(first, most) : rings().await_claim(first, most, ok);
      const uint32_t offset = claim.chunk % chunks() * args_.chunk_bytes;
      const uint32_t bytes = claim.count * bytes_from(offset);
      if (claim) {
        const uint32_t row = states_[claim.source].first_row + claim.chunk / chunks();
        mover.load(place(args_.input, row, offset), bytes, ptx::evict_first());
      }
      if (sent) {
        mover.drain();
        if (lane_index() == 0) states_[sent.source].stored.finish(sent.chunk, sent.count);
      } else if (!claim) {
        return ok;
      }
      if ((sent = claim)) {
        char* slot = rings().slot(claim.source, channel_.rank(), claim.chunk);
        mover.await_load();
        mover.store(lane_index() == 0 ? slot : nullptr, bytes, ptx::evict_last());
        first = wrap(claim.source + 1, channel_.ranks());
      }
    }
  }

  const CombineArgs& args_;
  const PlanView& plan_;
  const Channel channel_;
  char* buffers_;
  Stage* stages_;
  PeerRings* states_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(COMBINE_WARPS* kWarpSize, 1)
    ferry_combine(const __grid_constant__ CombineArgs args) {
  touch_arguments(args);
  Combiner(args).run();
}

}  // namespace ferry
