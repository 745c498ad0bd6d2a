// A running block: its warps, its memory and its hardware barriers.
#ifndef CUDA_SIMULATOR_BLOCK_H_
#define CUDA_SIMULATOR_BLOCK_H_

#include <memory>
#include <vector>

#include "cuda/simulator/block_memory.h"
#include "cuda/simulator/warp.h"

namespace simulator {

class Launch;

class Block {
 public:
  /// Starts the block's warps.
  Block(Launch& launch, uint32_t index, Pace pace);

  /// Waits at barrier 0 for all threads, and returns whether `holds` was true in any.
  bool meet_all(Thread& thread, bool holds);

  /// Waits at barrier 1 until `threads` threads have come to it.
  void meet_some(Thread& thread, uint32_t threads);

  /// Counts this block among those that let the next kernel start, unless it is counted already.
  void admit_next_kernel();

  void end_thread();
  /// The last warp's call destroys the block.
  void end_warp();

  Launch& launch;
  const uint32_t index;
  const BlockMemory memory;
  const Pace copy_pace;
  std::vector<std::unique_ptr<Warp>> warps;
  /// Bulk loads that have yet to write to the block's shared memory.
  uint32_t loads_in_flight = 0;

 private:
  struct Barrier {
    uint32_t arrived = 0;
    /// By warp: the lanes that wait.
    uint32_t lanes[kMostThreads / kLanes] = {};
  };

  void wait_at(Barrier& barrier, Thread& thread, uint32_t threads);
  void open(Barrier& barrier);

  Barrier all_, some_;
  /// Whether `holds` is true in any thread at barrier 0 so far, and was when that last opened.
  bool any_holds_ = false;
  bool any_held_ = false;
  uint32_t live_threads_;
  uint32_t live_warps_;
  bool has_admitted_ = false;
};

}  // namespace simulator

#endif  // CUDA_SIMULATOR_BLOCK_H_
