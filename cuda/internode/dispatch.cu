// Normal-mode dispatch across nodes. dispatch_rounds.cuh has the protocol.
//
// A token's record is a staged token. The source rank loads the row once, casts it if asked, and
// stores it into the message for each node that it goes to. An expert rank looks up in its plan
// which tokens of a message are its own, loads each once from the forwarder's window, and stores it
// to its output row, or to one for each of its experts. Only the rank itself writes its output,
// lent or not.
#include "cuda/common/tokens.cuh"
#include "cuda/internode/dispatch_rounds.cuh"

namespace ferry {
namespace {

class Dispatcher : public DispatchRounds<Dispatcher> {
 public:
  FERRY_DEVICE Dispatcher(const InternodeDispatchArgs& args, Mover& mover)
      : DispatchRounds(args.base.peers, args.base.signature, args.internode, args.rounds,
                       args.base.plan),
        args_(args.base),
        mover_(mover) {}

  FERRY_DEVICE void run() {
    if (!begin()) return;

    // Zero the output rows that no token will fill.
    zero_padding(args_, warp_count(), gridDim.x);

    // Move the rows.
    run_rounds(*this);
  }

  FERRY_DEVICE Address tiles() const { return plan.tiles; }
  FERRY_DEVICE void describe(uint32_t) const {}

  FERRY_DEVICE void write(uint32_t token, char* record) {
    const RowPlace to = record ? staged_row(record, args_.row_bytes) : RowPlace{};
    send_token(mover_, args_, token, [&] { return to; }, ptx::evict_normal());
    if (record) stage_payload(args_.payload, token, record);
  }

  /// Copies this task's part of the rank's tokens in one word of a message to the output.
  FERRY_DEVICE void gather(char* message, uint32_t source, uint32_t round, const Task& task) {
    const Tile records = load_tile(reinterpret_cast<const Tile*>(message) + task.word);
    // The rank's tokens are among the node's, so a part past those has no work and skips the
    // search.
    if (task.part >= __popc(records.bits)) return;
    const Tile held = held_from(source, tokens_of(round, task.word));
    if (task.part == 0 && lane_index() == 0) {
      const uint32_t forwarder = network.rank_of(network.rank_info(source).forwarder);
      network.call.count_traffic(forwarder, 0, __popc(held.bits) * token_bytes(args_));
    }
    ptx::fence_bulk_global();
    const auto take = [&](uint32_t offset, uint32_t index) {
      const int32_t row = output_index(plan, held.before + index);
      char* record = message + record_offset(position_in(records, offset));
      mover_.move(
          staged_row(record, args_.row_bytes),
          [&] {
            return row < 0 ? RowPlace{}
                           : output_row(args_.output, args_.row_bytes, args_.output_scales, row);
          },
          args_.row_bytes, args_.scale_columns, ptx::evict_normal(), ptx::evict_first());
      if (row >= 0) deliver_payload(args_.payload, record, row);
    };
    for_each_bit(held.bits, task.part, rounds.parts[STAGES - 1], take);
  }

  FERRY_DEVICE void finish_task() { mover_.drain(); }

  FERRY_DEVICE void count(uint32_t peer, uint32_t records) const {
    network.call.count_traffic(peer, records * token_bytes(args_), 0);
    add(&network.call.self()->traffic.wire_rows, records);
  }

 private:
  const DispatchArgs& args_;
  Mover& mover_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(INTERNODE_WARPS* kWarpSize, 1)
    ferry_internode_dispatch(const __grid_constant__ InternodeDispatchArgs args) {
  // Each warp moves rows through a buffer of its own in shared memory.
  SharedMemory shared;
  char* buffers = shared.take<char>(warp_count() * args.base.chunk_bytes);
  uint64_t* loaded = shared.take<uint64_t>(warp_count()) + warp_index();
  Mover::prepare(loaded);
  const Call call = {args.base.peers, args.base.signature, Network::epoch()};
  Mover mover(call, buffers + warp_index() * args.base.chunk_bytes, args.base.chunk_bytes, loaded);
  Dispatcher(args, mover).run();
}

}  // namespace ferry
