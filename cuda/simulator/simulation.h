// The simulator runs the source of Ferry's kernels on the host, for tests.
//
// Each kernel is compiled unchanged by the host compiler (kernel.cc), against stand-ins for CUDA's
// built-ins and for ptx.cuh (replacements/), which call the functions of runtime.h. A `Simulation`
// has a `Gpu` for each rank, which runs `Launch`es of `Block`s of `Warp`s of fibers, all on the
// host thread that calls `run`. The `Schedule` decides from a seed what happens when. The Rust
// backend in rust/executor/src/simulator drives it through exports.cc.
//
// A simulation fails if a kernel deadlocks, traps, misaligns an access, overruns its shared memory
// or misuses a barrier. Races show as wrong outputs, which the tests compare with the reference.
//
// What it cannot see:
// - A missing acquire, release or fence between ordinary accesses, which are sequentially
//   consistent.
// - A missing proxy fence between an ordinary access and a later bulk copy.
// - A missing `__syncwarp` where a shuffle or a vote makes the lanes meet anyway.
// - A race that needs a thread to be preempted between two ordinary accesses.
// - The PTX text, the code for GPUs without TMA or for NVSHMEM, and speed.
#ifndef CUDA_SIMULATOR_SIMULATION_H_
#define CUDA_SIMULATOR_SIMULATION_H_

#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cuda/simulator/gpu.h"

namespace simulator {

/// Why `Simulation::run` has returned. The Rust backend has the same numbers.
enum class Outcome : uint32_t {
  /// A GPU has finished all its launches, or the call has run its share of events.
  kPaused = 0,
  /// Nothing can happen until a host or a real proxy acts, or time passes.
  kStuck = 1,
  kFailed = 2,
};

/// Only one host thread at a time may use it.
class Simulation {
 public:
  Simulation(uint64_t seed, uint32_t ranks, uint32_t sms, bool counts_latencies);

  // For the host.

  /// Starts the schedule afresh for a run that the seed replays. All GPUs must be idle. From then
  /// on the caller lets no host act during `run`, so a simulation that is stuck has deadlocked.
  void begin_lockstep();

  /// Queues a launch. It draws nothing from the schedule, so hosts may call it in any order.
  void launch(uint32_t rank, const Kernel& kernel, const void* args, Grid grid, bool overlaps);

  /// Says where the rank's window is, so that accesses to it by other ranks count as crossings.
  void set_window(uint32_t rank, Address start, uint64_t bytes);

  Outcome run();

  /// Moves the clock on, and lets every waiting thread look at it and at its status block.
  void pass_time(uint64_t nanoseconds);

  bool has_failed() const { return !failure_.empty(); }
  const std::string& failure() const { return failure_; }

  // For the rest of the simulator.

  /// Switches to a fiber, and returns when that or another switches to `scheduler`.
  void run_fibers(Fiber first);
  bool is_running_fibers() const { return is_running_fibers_; }

  /// Keeps the first failure. Nothing runs after it.
  void record_failure(std::string message);

  void add_sleeper(const uint64_t* word, Warp& warp) { sleepers_[word].push_back(&warp); }
  void remove_sleeper(const uint64_t* word, Warp& warp) { std::erase(sleepers_[word], &warp); }

  /// Follows a change at `address`, and wakes the warps that wait for it.
  void wake_sleepers(const void* address);

  /// The time that an access by `gpu` to `address` adds for crossing to another rank.
  uint64_t latency(const Gpu& gpu, const void* address) const;

  void note_progress() { vain_wakings_ = 0; }
  void note_idle_gpu() { has_idle_gpu_ = true; }

  Schedule schedule;
  std::vector<std::unique_ptr<Gpu>> gpus;
  /// The host thread's own stack, while fibers run.
  Fiber scheduler = nullptr;

 private:
  template <class Visit>
  void for_each_warp(Visit visit) const;

  Outcome run_events();
  bool unstick(uint32_t most_wakings);
  void wake_all(uint32_t polls);
  std::string describe_deadlock() const;

  const uint64_t seed_;
  bool is_lockstep_ = false;
  bool is_running_fibers_ = false;
  bool has_idle_gpu_ = false;
  /// How often all sleepers have been woken since a warp last made progress.
  uint32_t vain_wakings_ = 0;
  std::unordered_map<const uint64_t*, std::vector<Warp*>> sleepers_;
  std::string failure_;
};

/// For messages: the rank, the kernel and the block.
std::string describe(const Block& block);

/// For messages: an offset in the library, which `addr2line -i` turns into lines of source.
std::string describe_site(const void* site);

}  // namespace simulator

#endif  // CUDA_SIMULATOR_SIMULATION_H_
