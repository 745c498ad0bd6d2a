// A warp: 32 fibers that take turns, meet in collectives, and sleep while they poll in vain.
//
// The schedule gives a warp a turn of random length. Within it the lanes run one after another,
// each until it has to wait or is preempted, so no lane can count on another's progress without a
// collective. A lane can be preempted only in a function of runtime.h.
#ifndef CUDA_SIMULATOR_WARP_H_
#define CUDA_SIMULATOR_WARP_H_

#include <vector>

#include "cuda/simulator/bulk_copy.h"
#include "cuda/simulator/fiber.h"
#include "cuda/simulator/runtime.h"
#include "cuda/simulator/schedule.h"

namespace simulator {

class Block;
class Simulation;
class Warp;

/// A GPU thread.
struct Thread : Coordinates {
  Warp* warp;
  Fiber fiber;
  /// The place in the kernel's code from which it last called the simulator, for messages.
  const void* site;
  /// Whether it has waited for a load from another rank, which further loads overlap with.
  bool has_far_load;

  uint32_t lane() const { return thread_index.x % kLanes; }
  uint32_t lane_bit() const { return 1u << lane(); }
};

/// The calling thread. Only code that runs on a fiber may ask.
inline Thread& this_thread() { return static_cast<Thread&>(coordinates()); }

/// The aligned 8 bytes around an address. Sleeping warps are woken by the word.
inline const uint64_t* word_of(const void* address) {
  return reinterpret_cast<const uint64_t*>(reinterpret_cast<uint64_t>(address) & ~uint64_t{7});
}

class Warp {
 public:
  Warp(Block& block, uint32_t index, Pace pace);
  Warp(const Warp&) = delete;

  // For the warp's own running thread.

  const LaneValues& meet(Thread& thread, Collective kind, uint64_t value);

  /// Perhaps lets another lane or another warp run first.
  void offer_preemption(Thread& thread);

  /// Notes that `thread` is about to read the bits `mask` of `word`. If it has already found the
  /// same values a few times, with no progress of the warp in between, it sleeps until any value
  /// that the warp has polled changes. That is only a guess that it spins, so `Simulation` wakes
  /// all sleepers before it concludes that they are stuck.
  void poll(Thread& thread, const uint64_t* word, uint64_t mask);

  /// Notes that the warp has changed something, so its earlier polls were not part of a spin.
  void note_progress();

  /// Suspends `thread` until `resume` names its lane.
  void park(Thread& thread);

  /// Suspends `thread` until `time`, if that is in the future.
  void park_until(Thread& thread, uint64_t time);

  // For the rest of the simulator.

  void resume(uint32_t lanes);

  /// Whether a value that the warp has polled has changed since.
  bool has_news() const;

  /// Wakes the sleeping lanes. Each may then poll in vain `polls` times before it sleeps again.
  void wake(uint32_t polls = kUsualPolls);

  bool is_asleep() const { return is_asleep_; }

  /// The thread that best shows what a stuck warp waits for, or null if the warp has ended.
  const Thread* waiting_thread() const;

  Block& block;
  Simulation& simulation;
  BulkStores bulk_stores;

 private:
  static constexpr uint32_t kUsualPolls = 3;

  /// Some bits that the warp has polled since its last progress.
  struct Watch {
    const uint64_t* word;
    uint64_t mask;
    uint64_t value;
    uint32_t lanes;
  };

  static void run_thread();

  void queue_turn();
  void take_turn();
  void fall_asleep();
  void forget_polls();
  void complete_collective();
  uint32_t runnable_lane_after(uint32_t lane) const;

  /// Switches to the next runnable lane after `lane`, or to the scheduler if the turn is over.
  void switch_from(Thread& thread, uint32_t lane);

  Schedule& schedule_;
  const uint32_t index_;
  const Pace pace_;

  // Sets of lanes.
  uint32_t live_ = ~0u;
  uint32_t runnable_ = ~0u;
  uint32_t sleeping_ = 0;
  uint32_t meeting_ = 0;

  bool has_started_ = false;
  /// Whether the warp's turn is in the schedule or under way.
  bool has_turn_ = false;
  /// Whether no lane can run, and `Simulation` knows the words that would wake some.
  bool is_asleep_ = false;
  bool goes_upwards_ = false;
  /// How many more switches between lanes this turn has.
  int32_t switches_left_ = 0;

  Collective collective_ = {};
  /// Two, because a fast lane may enter the next collective before a slow one has read this one's.
  LaneValues lane_values_[2];
  uint32_t current_values_ = 0;

  std::vector<Watch> watches_;
  uint32_t allowed_polls_ = kUsualPolls;
  uint16_t vain_polls_[kLanes] = {};

  Thread threads_[kLanes];
};

}  // namespace simulator

#endif  // CUDA_SIMULATOR_WARP_H_
