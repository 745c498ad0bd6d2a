// Rounds that carry something from each token's owner to its holders.
//
//   pack     The owner writes a token once for each node that it goes to, and puts one message
//   each. land     The forwarder copies its sources' messages from the wire into its staging.
//   gather   Each holder in the node takes its tokens from there.
#ifndef CUDA_INTERNODE_OUTWARD_CUH_
#define CUDA_INTERNODE_OUTWARD_CUH_

#include "cuda/internode/rounds.cuh"

namespace ferry {

/// `Cargo` is the derived class. A warp calls its methods:
///
///   tiles()                          this rank's, by rank
///   describe(round)                  adds to the heads of a round's messages
///   pack(token, record)              stores a token to each lane's record, where that is not null
///   gather(message, source, round, task)
///   finish_task()                    completes its stores
///   count(peer, records)             in one thread, for each message that is put
template <class Cargo>
class Outward : public RoundBase {
 public:
  using RoundBase::RoundBase;
  static constexpr uint32_t kLag = LAND_LAG;

  FERRY_DEVICE uint32_t tasks(uint32_t stage) const {
    if (stage == kLand) return fabric.source_count() * chunks();
    return (stage == kPack ? 1 : fabric.ranks()) * rounds.words * rounds.parts[stage];
  }

  FERRY_DEVICE bool open(uint32_t stage, uint32_t round) {
    if (stage == kGather) return await_local_ranks(&InternodeState::filled, round + 1);
    if (stage == kLand) return open_land(round);
    if (round >= INTERNODE_DISPATCH_BUFFERS &&
        !await_local_ranks(&InternodeState::freed, round + 1 - INTERNODE_DISPATCH_BUFFERS)) {
      return false;
    }
    if (!await_free_slots(fabric.forwarders(), round)) return false;
    make_masks(
        fabric.nodes(),
        [&](uint32_t node, uint32_t word) {
          return sent_to_node(cargo().tiles(), tokens_of(round, word), node);
        },
        [&](uint32_t node, uint32_t word, Tile tile) {
          mask(0, round, node)[word] = reinterpret_cast<Tile*>(outgoing(node, round))[word] = tile;
        });
    cargo().describe(round);
    return true;
  }

  FERRY_DEVICE void work(uint32_t stage, uint32_t round, uint32_t task) {
    if (stage == kLand) return land(round, task);
    if (stage == kPack) {
      pack(round, split(task, 1));
    } else {
      const Task part = split(task, fabric.ranks());
      const uint32_t source = peer_at(part.index);
      if (fabric.call.is_masked(source)) return;
      const RankEntry entry = fabric.entry(source);
      cargo().gather(staged(entry.forwarder, entry.lane, round), source, round, part);
    }
    cargo().finish_task();
  }

  FERRY_DEVICE bool close(uint32_t stage, uint32_t round) {
    if (stage == kPack) {
      return fabric.put_each({0, fabric.nodes()}, [&](uint32_t node) {
        const uint32_t end = fabric.node(node).end, records = records_in(mask(0, round, node));
        if (end == NO_END) return Put{};
        cargo().count(fabric.end(end).peer, records);
        return put_of(end, round, record_offset(records));
      });
    }
    announce(stage == kLand ? &InternodeState::filled : &InternodeState::freed, round + 1);
    return stage == kGather || free_slots(fabric.sources(), round);
  }

 protected:
  FERRY_DEVICE uint64_t record_offset(uint32_t index) const {
    return rounds.head_bytes + uint64_t{index} * rounds.record_bytes;
  }

  /// This rank's message for a node.
  FERRY_DEVICE char* outgoing(uint32_t node, uint32_t round) const {
    const uint32_t end = fabric.node(node).end;
    return end == NO_END ? staged(fabric.local_rank(), 0, round) : slot(end, round);
  }

 private:
  static constexpr uint32_t kPack = 0, kLand = 1, kGather = 2;

  FERRY_DEVICE Cargo& cargo() { return static_cast<Cargo&>(*this); }
  FERRY_DEVICE uint32_t chunks() const { return (rounds.buffer_bytes - 1) / LAND_BYTES + 1; }

  FERRY_DEVICE char* staged(uint32_t local_rank, uint32_t lane, uint32_t round) const {
    const uint32_t index = round % INTERNODE_DISPATCH_BUFFERS * fabric.internode.lanes + lane;
    return fabric.window(local_rank,
                         fabric.call.peers.staging_offset + index * rounds.buffer_bytes);
  }

  FERRY_DEVICE void pack(uint32_t round, const Task& task) {
    const uint32_t first = tokens_of(round, task.word).begin;
    for (uint32_t node = lane_index(); node - lane_index() < fabric.nodes(); node += kWarpSize) {
      const bool exists = node < fabric.nodes();
      const Tile tile = exists ? load_tile(mask(0, round, node) + task.word) : Tile{};
      char* message = exists ? outgoing(node, round) : nullptr;
      for_each_bit(__reduce_or_sync(kAllLanes, tile.bits), task.part, rounds.parts[kPack],
                   [&](uint32_t offset, uint32_t) {
                     char* record = message + record_offset(position_in(tile, offset));
                     cargo().pack(first + offset, goes_there(tile, offset) ? record : nullptr);
                   });
    }
  }

  /// Packing the round has made sure that its staging is free, and has filled this rank's own lane.
  FERRY_DEVICE bool open_land(uint32_t round) const {
    if (!await_closed(kPack, round + 1) || !await_slots(fabric.sources(), round)) return false;
    return all_of({1, 1 + fabric.source_count()}, [&](uint32_t lane) {
      const auto* tiles = reinterpret_cast<const uint2*>(slot(fabric.end_of_lane(lane), round));
      const uint2 last = __ldcg(tiles + rounds.words - 1);
      mask(1, round, lane)[rounds.words - 1] = {last.x, last.y};
      return true;
    });
  }

  FERRY_DEVICE void land(uint32_t round, uint32_t task) const {
    const uint32_t chunk = task / fabric.source_count();
    const uint32_t lane = 1 + task - chunk * fabric.source_count();
    const uint64_t offset = uint64_t{chunk} * LAND_BYTES;
    const uint64_t end = record_offset(min(records_in(mask(1, round, lane)), rounds.tokens));
    if (offset >= end) return;
    copy_from_wire(staged(fabric.local_rank(), lane, round) + offset,
                   slot(fabric.end_of_lane(lane), round) + offset,
                   min(end - offset, uint64_t{LAND_BYTES}));
  }
};

}  // namespace ferry

#endif  // CUDA_INTERNODE_OUTWARD_CUH_
