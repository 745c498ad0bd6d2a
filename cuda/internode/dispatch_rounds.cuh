// The protocol that carries a record for each token from its source rank to its expert ranks.
// dispatch.cu sends rows with it, and plan.cu the routing. rounds.cuh schedules its three stages:
//
// 1. Send. The source rank writes one message for each node, with a bitmap of the round's tokens
//    that go there and a record for each. It writes those for other nodes into wire slots, and puts
//    them to its forwarders with `SIGNAL_ROUND`. The one for its own node goes into source slot 0
//    of its staging.
// 2. Forward. A rank waits for its sources' messages, and copies them from the wire slots into the
//    other source slots of its staging. It then raises `filled` in its node.
// 3. Gather. Once the whole node has raised `filled`, each rank reads its own tokens from the
//    forwarders' staging, and then raises `freed` in its node.
//
// A wire slot is reused once the forwarder has acknowledged it with an empty put, at the end of
// stage 2. A staging buffer is reused once the whole node has raised `freed` for its last round.
#ifndef CUDA_INTERNODE_DISPATCH_ROUNDS_CUH_
#define CUDA_INTERNODE_DISPATCH_ROUNDS_CUH_

#include "cuda/internode/rounds.cuh"

namespace ferry {

/// The `Flow` of `run_rounds` for that protocol. `Derived` knows what a record holds. A warp calls
/// its methods:
///
///   tiles()                the table of which of this rank's tokens go to each rank
///   describe(round)        writes whatever else the heads of the round's messages have
///   write(token, record)   stores the token to each lane's `record`, unless that is null
///   gather(message, source, round, task)   reads this rank's tokens from a staged message
///   finish_task()          waits for the stores of `write` or `gather` to complete
///   count(peer, records)   in one thread: accounts for a message that is put
template <class Derived>
class DispatchRounds : public RoundBase {
 public:
  using RoundBase::RoundBase;
  static constexpr uint32_t kLag = FORWARD_LAG;

  FERRY_DEVICE uint32_t tasks(uint32_t stage) const {
    if (stage == kForward) return network.source_count() * chunks();
    return (stage == kSend ? 1 : network.ranks()) * rounds.words * rounds.parts[stage];
  }

  FERRY_DEVICE bool open(uint32_t stage, uint32_t round) {
    if (stage == kGather) return await_local_ranks(&InternodeState::filled, round + 1);
    if (stage == kForward) return open_forward(round);

    // Send: wait for the staging buffer and the wire slots, and write the heads of the messages.
    if (round >= INTERNODE_DISPATCH_BUFFERS &&
        !await_local_ranks(&InternodeState::freed, round + 1 - INTERNODE_DISPATCH_BUFFERS)) {
      return false;
    }
    if (!await_free_wire_slots(network.forwarders(), round)) return false;
    make_bitmaps(
        network.nodes(),
        [&](uint32_t node, uint32_t word) {
          return sent_to_node(derived().tiles(), tokens_of(round, word), node);
        },
        [&](uint32_t node, uint32_t word, Tile tile) {
          bitmap(kByNode, round, node)[word] =
              reinterpret_cast<Tile*>(outgoing(node, round))[word] = tile;
        });
    derived().describe(round);
    return true;
  }

  FERRY_DEVICE void work(uint32_t stage, uint32_t round, uint32_t task) {
    if (stage == kForward) return forward(round, task);
    if (stage == kSend) {
      write_records(round, split(task, 1));
    } else {
      const Task part = split(task, network.ranks());
      const uint32_t source = peer_at(part.index);
      if (network.call.is_masked(source)) return;
      const RankInfo info = network.rank_info(source);
      derived().gather(staged(info.forwarder, info.source_slot, round), source, round, part);
    }
    derived().finish_task();
  }

  FERRY_DEVICE bool close(uint32_t stage, uint32_t round) {
    // Put the messages to the forwarders.
    if (stage == kSend) {
      return network.put_each({0, network.nodes()}, [&](uint32_t node) {
        const uint32_t connection = network.node(node).connection,
                       records = records_in(bitmap(kByNode, round, node));
        if (connection == NO_CONNECTION) return Put{};
        derived().count(network.connection(connection).peer, records);
        return put_of(connection, round, record_offset(records));
      });
    }

    // Tell the node. After forwarding, also let the sources reuse their wire slots.
    announce(stage == kForward ? &InternodeState::filled : &InternodeState::freed, round + 1);
    return stage == kGather || free_wire_slots(network.sources(), round);
  }

 protected:
  FERRY_DEVICE uint64_t record_offset(uint32_t index) const {
    return rounds.head_bytes + uint64_t{index} * rounds.record_bytes;
  }

  /// Where this rank writes its message for `node`.
  FERRY_DEVICE char* outgoing(uint32_t node, uint32_t round) const {
    const uint32_t connection = network.node(node).connection;
    return connection == NO_CONNECTION ? staged(network.local_rank(), 0, round)
                                       : wire_slot(connection, round);
  }

 private:
  static constexpr uint32_t kSend = 0, kForward = 1, kGather = 2;

  FERRY_DEVICE Derived& derived() { return static_cast<Derived&>(*this); }
  /// The work tasks that forward one message, if it is full.
  FERRY_DEVICE uint32_t chunks() const {
    return (rounds.buffer_bytes - 1) / FORWARD_CHUNK_BYTES + 1;
  }

  /// The round's message in a source slot of the staging of `local_rank`.
  FERRY_DEVICE char* staged(uint32_t local_rank, uint32_t source_slot, uint32_t round) const {
    const uint32_t index =
        round % INTERNODE_DISPATCH_BUFFERS * network.internode.source_slots + source_slot;
    return network.window(local_rank,
                          network.call.peers.staging_offset + index * rounds.buffer_bytes);
  }

  /// Stores each of the task's tokens into the messages that have it, with a lane for each node.
  FERRY_DEVICE void write_records(uint32_t round, const Task& task) {
    const uint32_t first = tokens_of(round, task.word).begin;
    for (uint32_t node = lane_index(); node - lane_index() < network.nodes(); node += kWarpSize) {
      const bool exists = node < network.nodes();
      const Tile tile = exists ? load_tile(bitmap(kByNode, round, node) + task.word) : Tile{};
      char* message = exists ? outgoing(node, round) : nullptr;
      for_each_bit(__reduce_or_sync(kAllLanes, tile.bits), task.part, rounds.parts[kSend],
                   [&](uint32_t offset, uint32_t) {
                     char* record = message + record_offset(position_in(tile, offset));
                     derived().write(first + offset, goes_there(tile, offset) ? record : nullptr);
                   });
    }
  }

  /// Waits for the sources' messages, and keeps the last tile of each, which gives its size.
  ///
  /// It also waits for this rank's own first stage of the round. That has made sure that the
  /// staging buffer is free, and has filled source slot 0, which `filled` also announces.
  FERRY_DEVICE bool open_forward(uint32_t round) const {
    if (!await_closed(kSend, round + 1) || !await_wire_slots(network.sources(), round))
      return false;
    return all_of({1, 1 + network.source_count()}, [&](uint32_t source_slot) {
      const auto* tiles =
          reinterpret_cast<const uint2*>(wire_slot(network.connection_of(source_slot), round));
      const uint2 last = __ldcg(tiles + rounds.words - 1);
      bitmap(kBySourceSlot, round, source_slot)[rounds.words - 1] = {last.x, last.y};
      return true;
    });
  }

  /// Copies one chunk of one source's message from its wire slot into staging.
  FERRY_DEVICE void forward(uint32_t round, uint32_t task) const {
    const uint32_t chunk = task / network.source_count();
    const uint32_t source_slot = 1 + task - chunk * network.source_count();
    const uint64_t offset = uint64_t{chunk} * FORWARD_CHUNK_BYTES;
    const uint64_t bytes =
        record_offset(min(records_in(bitmap(kBySourceSlot, round, source_slot)), rounds.tokens));
    if (offset >= bytes) return;
    copy_from_wire(staged(network.local_rank(), source_slot, round) + offset,
                   wire_slot(network.connection_of(source_slot), round) + offset,
                   min(bytes - offset, uint64_t{FORWARD_CHUNK_BYTES}));
  }
};

}  // namespace ferry

#endif  // CUDA_INTERNODE_DISPATCH_ROUNDS_CUH_
