// Virtual time, and every choice that a simulation makes.
//
// Whatever can happen later (a warp's next turn, the start of a block, a step of a bulk copy or of
// a put) is an event with a random delay. The delays span many orders of magnitude, so that one
// party often stands still until all others have gone as far as they can without it. One generator
// draws all of them, and no choice depends on an address or on real time, so a seed replays a run.
//
// A schedule can instead count link latencies. Time then passes only while something crosses from
// one rank to another, one unit for each crossing, so a call lasts as long as its longest chain of
// them. A crossing is a put, or one of these on another rank's window: a signal, an atomic
// operation, a bulk copy, or a run of loads by `__ldg` and its like with only shuffles between
// them. Ordinary stores are free, as they travel ahead of their signal, and plain loads cannot be
// seen.
#ifndef CUDA_SIMULATOR_SCHEDULE_H_
#define CUDA_SIMULATOR_SCHEDULE_H_

#include <stdint.h>

#include <functional>
#include <vector>

namespace simulator {

/// How slow a source of events is for as long as it lives.
struct Pace {
  /// Its usual delays are multiplied by two to this power.
  uint32_t slowness = 0;
  /// One of this many delays is a stall of any length instead.
  uint32_t stall_odds = 1;
};

class Schedule {
 public:
  Schedule(uint64_t seed, bool counts_latencies)
      : state_(seed), counts_latencies_(counts_latencies) {}

  bool counts_latencies() const { return counts_latencies_; }

  /// A random number below `limit`.
  uint32_t below(uint32_t limit) {
    // SplitMix64's counter, and one of its rounds of mixing.
    const uint64_t count = state_ += 0x9e3779b97f4a7c15;
    return ((count ^ count >> 30) * 0xbf58476d1ce4e5b9 >> 32) * limit >> 32;
  }

  bool one_in(uint32_t odds) { return below(odds) == 0; }

  /// The pace of a launch.
  Pace launch_pace();
  /// The pace of a block of a launch, or of a warp of a block. It is usually that of the whole.
  Pace pace_of_part(Pace whole);
  /// The pace of a block's bulk copies, or of a rank's puts.
  Pace transfer_pace();

  /// Nanoseconds until the next event of something with this pace.
  uint64_t delay(Pace pace);

  /// The time that a crossing to another rank adds to that.
  uint64_t latency() const { return counts_latencies_; }

  uint64_t now() const { return now_; }
  void pass_time(uint64_t nanoseconds) { now_ += nanoseconds; }

  /// Events with the same time happen in the order in which they were added.
  void at(uint64_t time, std::function<void()> action);
  void after(Pace pace, std::function<void()> action) { at(now_ + delay(pace), std::move(action)); }

  /// Runs the earliest event. Returns false if there is none.
  bool run_next();

  bool has_event_now() const { return !events_.empty() && events_.front().time <= now_; }

  uint64_t events_run() const { return events_run_; }

  /// A hash of the order and the times of all events so far.
  uint64_t fingerprint() const { return fingerprint_; }

 private:
  struct Event {
    uint64_t time;
    uint64_t number;
    std::function<void()> action;
  };

  static bool is_later(const Event& one, const Event& other) {
    return one.time != other.time ? one.time > other.time : one.number > other.number;
  }

  uint64_t state_;
  bool counts_latencies_;
  uint64_t now_ = 0;
  uint64_t events_added_ = 0;
  uint64_t events_run_ = 0;
  uint64_t fingerprint_ = 0;
  /// A heap, with the earliest on top.
  std::vector<Event> events_;
};

}  // namespace simulator

#endif  // CUDA_SIMULATOR_SCHEDULE_H_
