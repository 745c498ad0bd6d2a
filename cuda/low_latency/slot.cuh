// What a low-latency dispatch keeps in its slot.
#ifndef CUDA_LOW_LATENCY_SLOT_CUH_
#define CUDA_LOW_LATENCY_SLOT_CUH_

#include "cuda/common/mover.cuh"
#include "cuda/low_latency/exchange.cuh"

namespace ferry {

/// What a source tells a rank of one slot of one token.
struct alignas(8) SlotRoute {
  /// `local expert << 16 | position among the source's rows for that expert`, or `NO_ROUTE`.
  uint32_t row = NO_ROUTE;
  /// Its position among all of the source's rows for the rank.
  uint32_t index = 0;
};

/// The slot in one rank's window.
class DispatchSlot {
 public:
  FERRY_DEVICE DispatchSlot(const LowLatencyDispatchArgs& args, const Exchange& exchange,
                            uint32_t owner)
      : args_(args), start_(exchange.slot(owner)) {}

  /// By source: its rows for the owner.
  FERRY_DEVICE uint32_t* totals() const { return reinterpret_cast<uint32_t*>(start_); }

  /// By source: its rows for one of the owner's experts.
  FERRY_DEVICE uint32_t* counts(uint32_t expert) const {
    return totals() + (expert + 1) * args_.call.peers.ranks;
  }

  /// `[tokens][topk]`.
  FERRY_DEVICE SlotRoute* routes(uint32_t source) const {
    return reinterpret_cast<SlotRoute*>(start_ + args_.routes_offset) +
           source * args_.call.max_tokens * args_.call.topk;
  }

  /// The tokens of the source's rows for one of the owner's experts.
  FERRY_DEVICE uint16_t* list(uint32_t expert, uint32_t source) const {
    return reinterpret_cast<uint16_t*>(start_ + args_.lists_offset) +
           (expert * args_.call.peers.ranks + source) * args_.call.max_tokens;
  }

  /// One of the owner's own tokens.
  FERRY_DEVICE RowPlace staged(uint32_t token) const {
    return staged_row(start_ + args_.staged_offset + uint64_t{token} * args_.staged_bytes,
                      args_.row_bytes);
  }

 private:
  const LowLatencyDispatchArgs& args_;
  char* start_;
};

}  // namespace ferry

#endif  // CUDA_LOW_LATENCY_SLOT_CUH_
