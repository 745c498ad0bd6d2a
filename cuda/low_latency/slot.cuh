// The tables and staged tokens that a low-latency dispatch keeps in its low-latency slot.
#ifndef CUDA_LOW_LATENCY_SLOT_CUH_
#define CUDA_LOW_LATENCY_SLOT_CUH_

#include "cuda/common/mover.cuh"
#include "cuda/low_latency/exchange.cuh"

namespace ferry {

/// What a source rank tells an expert rank about one top-k slot of one token.
struct alignas(8) SlotRoute {
  /// `local expert << 16 | position among the source's rows for that expert`, or `NO_ROUTE`.
  uint32_t row = NO_ROUTE;
  /// The row's position among all of the source's rows for that expert rank.
  uint32_t index = 0;
};

/// This call's low-latency slot in the window of `rank`. Source ranks write the tables, and `rank`
/// itself writes the staged tokens.
class DispatchSlot {
 public:
  FERRY_DEVICE DispatchSlot(const LowLatencyDispatchArgs& args, const Exchange& exchange,
                            uint32_t rank)
      : args_(args), start_(exchange.slot(rank)) {}

  /// By source rank: how many rows it has for this rank.
  FERRY_DEVICE uint32_t* totals() const { return reinterpret_cast<uint32_t*>(start_); }

  /// By source rank: how many rows it has for one local expert.
  FERRY_DEVICE uint32_t* counts(uint32_t expert) const {
    return totals() + (expert + 1) * args_.call.peers.ranks;
  }

  /// `[tokens][topk]`.
  FERRY_DEVICE SlotRoute* routes(uint32_t source) const {
    return reinterpret_cast<SlotRoute*>(start_ + args_.routes_offset) +
           source * args_.call.max_tokens * args_.call.topk;
  }

  /// The token of each of the source's rows for one local expert.
  FERRY_DEVICE uint16_t* list(uint32_t expert, uint32_t source) const {
    return reinterpret_cast<uint16_t*>(start_ + args_.lists_offset) +
           (expert * args_.call.peers.ranks + source) * args_.call.max_tokens;
  }

  /// One of this rank's own tokens.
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
