// A simulated GPU: one rank's stream of launches.
#ifndef CUDA_SIMULATOR_GPU_H_
#define CUDA_SIMULATOR_GPU_H_

#include <deque>
#include <memory>
#include <vector>

#include "cuda/simulator/block.h"
#include "cuda/simulator/link.h"

namespace simulator {

class Gpu;

/// The shape of a launch.
struct Grid {
  uint32_t blocks;
  uint32_t warps;
  uint32_t shared_bytes;
};

/// One launch of a kernel. Its blocks start in any order, and each SM runs one of them at a time.
class Launch {
 public:
  Launch(Gpu& gpu, const Kernel& kernel, const void* args, Grid grid, bool overlaps);

  /// Lets its blocks start, unless it has done so already.
  void start();

  void run_thread() const { kernel.run(args_.data()); }
  void count_admitting_block();

  /// Destroys the block, and the launch too if that was its last.
  void end_block(Block& block);

  bool admits_next() const { return admitting_blocks_ == grid.blocks; }
  bool has_ended() const { return ended_blocks_ == grid.blocks; }

  Gpu& gpu;
  const Kernel& kernel;
  const Grid grid;
  /// Whether it may start before the launch ahead of it has ended (programmatic dependent launch).
  const bool overlaps;
  /// The part of the arguments that describes the link, or null.
  Internode* internode;
  /// Becomes 1 when all earlier launches have ended. `await_previous_kernel` polls it.
  uint64_t is_first = 0;
  std::vector<std::unique_ptr<Block>> running;
  /// The bulk stores of blocks that have ended. The end of the kernel completes them.
  BulkStores unfinished_stores;

 private:
  void start_another_block();

  std::vector<char> args_;
  Pace pace_;
  bool has_started_ = false;
  std::vector<uint32_t> unstarted_blocks_;
  uint32_t admitting_blocks_ = 0;
  uint32_t ended_blocks_ = 0;
};

class Gpu {
 public:
  Gpu(Simulation& simulation, uint32_t rank, uint32_t sms)
      : simulation(simulation), rank(rank), sms(sms), link(*this) {}

  /// Retires the launches that have ended, and starts those that may start.
  void advance();

  Simulation& simulation;
  const uint32_t rank;
  const uint32_t sms;
  Address window_start = 0;
  uint64_t window_bytes = 0;
  Link link;
  /// The launches that have not been retired, the oldest first.
  std::deque<std::unique_ptr<Launch>> stream;
};

}  // namespace simulator

#endif  // CUDA_SIMULATOR_GPU_H_
