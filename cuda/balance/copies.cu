// Fetches experts' weights into their copies, or adds the copies' gradients to the experts'. Both
// stay inside a node, and pass through its staging, so the tensors may be in any memory.
//
// The barrier before this kernel has checked the call's signature, and has left the staging free. A
// block then works with the same block of each rank of its node, on one chunk of every row in a
// round:
//
// - To fetch, the expert's rank writes the chunk into the staging of the copy's rank. After a step,
//   that rank copies it out.
// - To reduce, the copy's rank writes the chunk into its own staging. After a step, the expert's
//   rank adds it.
//
// Rounds alternate between two buffers. A rank takes the step of round `r + 1` only after it has
// read round `r`, so round `r + 2` may overwrite that. A last step frees the staging for the next
// call.
#include "cuda/common/vector.cuh"
#include "cuda/common/wait.cuh"

namespace ferry {
namespace {

constexpr uint32_t kInFlight = 4;

/// What the spare slots of the node hold.
struct SpareSlots {
  /// By local rank and spare slot: the local rank and the index there of the slot's expert, or
  /// `NO_ROUTE` for both if the slot is empty or either rank is masked.
  uint32_t expert_rank[uint32_t{MAX_NODE_RANKS} * MAX_SPARE_SLOTS];
  uint32_t expert[uint32_t{MAX_NODE_RANKS} * MAX_SPARE_SLOTS];
};

class Copier {
 public:
  FERRY_DEVICE Copier(const CopiesArgs& args, const uint64_t& epoch, SpareSlots& slots)
      : args_(args), peers_(args.peers), call_{args.peers, args.signature, epoch}, slots_(slots) {}

  FERRY_DEVICE void run() const {
    if (!__syncthreads_and(!call_.has_failed()) || !read_mapping()) return;
    const bool fetches = args_.signature.values[FIELD_OPERATION] == OP_FETCH_WEIGHTS;
    // The barrier has taken step 1.
    uint32_t step = 2;
#pragma unroll 1
    for (uint64_t offset = uint64_t{blockIdx.x} * args_.chunk_bytes; offset < args_.row_bytes;
         offset += uint64_t{gridDim.x} * args_.chunk_bytes, ++step) {
      const uint64_t rest = args_.row_bytes - offset;
      const Chunk chunk = {offset, uint32_t(min(rest, uint64_t{args_.chunk_bytes}) / kVectorBytes),
                           step % 2};
      fetches ? send_experts(chunk) : move_own_copies(chunk, false);
      if (!take_step(step)) return;
      fetches ? move_own_copies(chunk, true) : add_copies(chunk);
    }
    take_step(step);
  }

 private:
  struct Chunk {
    uint64_t offset;
    uint32_t vectors;
    uint32_t buffer;
  };

  FERRY_DEVICE uint32_t slot_count() const { return peers_.local_ranks * args_.spare; }

  FERRY_DEVICE uint32_t rank_of(uint32_t local_rank) const {
    return args_.node_ranks ? at<uint32_t>(args_.node_ranks)[local_rank] : local_rank;
  }

  FERRY_DEVICE bool read_mapping() const {
    const ExpertSplit split(args_.expert_count, peers_.ranks);
    bool ok = true;
#pragma unroll 1
    for (uint32_t slot = threadIdx.x; slot < slot_count(); slot += blockDim.x) {
      const uint32_t copy_rank = rank_of(slot / args_.spare), index = slot % args_.spare;
      const int32_t expert = at<int32_t>(args_.mapping)[copy_rank * args_.spare + index];
      slots_.expert_rank[slot] = slots_.expert[slot] = NO_ROUTE;
      if (expert < 0 || call_.is_masked(copy_rank)) continue;
      uint32_t expert_rank = 0;
      while (expert_rank < peers_.local_ranks && !split.of(rank_of(expert_rank)).contains(expert))
        ++expert_rank;
      if (expert_rank == peers_.local_ranks) {
        ok = call_.fail(FAULT_FOREIGN_EXPERT, copy_rank, index, expert);
      } else if (!call_.is_local_rank_masked(expert_rank)) {
        slots_.expert_rank[slot] = expert_rank;
        slots_.expert[slot] = expert - split.of(rank_of(expert_rank)).begin;
      }
    }
    return __syncthreads_and(ok);
  }

  /// A barrier of this block on all ranks of the node.
  FERRY_DEVICE bool take_step(uint32_t step) const {
    __syncthreads();
    const uint32_t peer = threadIdx.x;
    bool ok = true;
    if (peer < peers_.local_ranks && !call_.is_local_rank_masked(peer)) {
      const uint64_t value = call_.epoch << 24 | step;
      ptx::store_release(&call_.window(peer)->mailboxes[blockIdx.x][peers_.local_rank].step, value);
      ok = await_signal(call_, rank_of(peer), &call_.self()->mailboxes[blockIdx.x][peer].step,
                        value);
    }
    return __syncthreads_and(ok);
  }

  /// The chunk of one of the node's spare slots, in the staging of the rank that has the slot.
  FERRY_DEVICE uint4* staged(uint32_t slot, const Chunk& chunk) const {
    const uint64_t index = (blockIdx.x * 2 + chunk.buffer) * args_.spare + slot % args_.spare;
    return at<uint4>(peers_.windows[slot / args_.spare] + peers_.staging_offset +
                     index * args_.chunk_bytes);
  }

  FERRY_DEVICE uint4* row(Address rows, uint32_t index, const Chunk& chunk) const {
    return at<uint4>(rows + index * args_.row_bytes + chunk.offset);
  }

  FERRY_DEVICE static void copy(uint4* to, const uint4* from, uint32_t count) {
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < count; first += kInFlight * blockDim.x) {
      uint4 vectors[kInFlight];
#pragma unroll
      for (uint32_t i = 0, index = first; i < kInFlight; ++i, index += blockDim.x) {
        if (index < count) vectors[i] = __ldcg(from + index);
      }
#pragma unroll
      for (uint32_t i = 0, index = first; i < kInFlight; ++i, index += blockDim.x) {
        if (index < count) to[index] = vectors[i];
      }
    }
  }

  FERRY_DEVICE void send_experts(const Chunk& chunk) const {
#pragma unroll 1
    for (uint32_t order = 0; order < slot_count(); ++order) {
      // Blocks begin with different ranks, so that they do not all use one link.
      const uint32_t slot = (order + blockIdx.x * args_.spare) % slot_count();
      if (slots_.expert_rank[slot] != peers_.local_rank) continue;
      copy(staged(slot, chunk), row(args_.experts, slots_.expert[slot], chunk), chunk.vectors);
    }
  }

  /// Copies between this rank's own spare slots and its staging, in either direction.
  FERRY_DEVICE void move_own_copies(const Chunk& chunk, bool is_from_staging) const {
#pragma unroll 1
    for (uint32_t index = 0; index < args_.spare; ++index) {
      const uint32_t slot = peers_.local_rank * args_.spare + index;
      if (slots_.expert_rank[slot] == NO_ROUTE) continue;
      uint4 *own = row(args_.copies, index, chunk), *in_staging = staged(slot, chunk);
      copy(is_from_staging ? own : in_staging, is_from_staging ? in_staging : own, chunk.vectors);
    }
  }

  FERRY_DEVICE bool is_copy_of(uint32_t slot, uint32_t expert) const {
    return slots_.expert_rank[slot] == peers_.local_rank && slots_.expert[slot] == expert;
  }

  FERRY_DEVICE void add_copies(const Chunk& chunk) const {
#pragma unroll 1
    for (uint32_t slot = 0; slot < slot_count(); ++slot) {
      if (slots_.expert_rank[slot] != peers_.local_rank) continue;
      // An expert is summed once, at its first copy.
      uint32_t first = 0;
      while (!is_copy_of(first, slots_.expert[slot])) ++first;
      if (first < slot) continue;
      with_real_type(args_.element_type, [&]<class Type>(Type) { add_expert<Type>(slot, chunk); });
    }
  }

  /// Adds all copies to the expert whose first copy is in `first_slot`.
  template <class Type>
  FERRY_DEVICE void add_expert(uint32_t first_slot, const Chunk& chunk) const {
    constexpr uint32_t kVectors = 2;
    const uint32_t expert = slots_.expert[first_slot];
    uint4* own = row(args_.experts, expert, chunk);
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < chunk.vectors; first += kVectors * blockDim.x) {
      Floats<Type> sums[kVectors];
      const auto add = [&](const uint4* term) {
        uint4 vectors[kVectors] = {};
#pragma unroll
        for (uint32_t i = 0, index = first; i < kVectors; ++i, index += blockDim.x) {
          if (index < chunk.vectors) vectors[i] = __ldcg(term + index);
        }
#pragma unroll
        for (uint32_t i = 0; i < kVectors; ++i) sums[i].add(1, vectors[i]);
      };
      add(own);
#pragma unroll 1
      for (uint32_t slot = first_slot; slot < slot_count(); ++slot) {
        if (is_copy_of(slot, expert)) add(staged(slot, chunk));
      }
#pragma unroll
      for (uint32_t i = 0, index = first; i < kVectors; ++i, index += blockDim.x) {
        if (index < chunk.vectors) own[index] = sums[i].narrow();
      }
    }
  }

  const CopiesArgs& args_;
  const Peers& peers_;
  const Call call_;
  SpareSlots& slots_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(BALANCE_WARPS* kWarpSize, 1)
    ferry_copies(const __grid_constant__ CopiesArgs args) {
  __shared__ uint64_t epoch;
  if (threadIdx.x == 0) epoch = __ldcg(at<uint64_t>(args.epoch));
  Copier(args, epoch, *SharedMemory().take<SpareSlots>(1)).run();
}

}  // namespace ferry
