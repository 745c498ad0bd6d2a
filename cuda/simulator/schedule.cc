#include "cuda/simulator/schedule.h"

#include <algorithm>

namespace simulator {
namespace {

// The longest delay is about a millisecond, so that no chain of them reaches a test's timeout.
constexpr uint32_t kUsualDelay = 16;
constexpr uint32_t kSlowestWarp = 10;
constexpr uint32_t kSlowestTransfer = 14;
constexpr uint32_t kLongestStall = 20;

}  // namespace

Pace Schedule::launch_pace() { return pace_of_part({.stall_odds = 4u << 2 * below(5)}); }

Pace Schedule::pace_of_part(Pace whole) {
  if (one_in(4)) whole.slowness = std::min(whole.slowness + below(kSlowestWarp), kSlowestWarp);
  return whole;
}

Pace Schedule::transfer_pace() {
  return {.slowness = below(kSlowestTransfer + 1), .stall_odds = 2u << below(5)};
}

uint64_t Schedule::delay(Pace pace) {
  if (counts_latencies_) return 0;
  if (one_in(pace.stall_odds)) return below(2u << below(kLongestStall));
  return below(kUsualDelay << pace.slowness);
}

void Schedule::at(uint64_t time, std::function<void()> action) {
  events_.push_back({time, events_added_++, std::move(action)});
  std::ranges::push_heap(events_, is_later);
}

bool Schedule::run_next() {
  if (events_.empty()) return false;
  std::ranges::pop_heap(events_, is_later);
  const Event event = std::move(events_.back());
  events_.pop_back();
  now_ = std::max(now_, event.time);
  ++events_run_;
  fingerprint_ = (fingerprint_ ^ event.number ^ event.time << 32) * 0x100000001b3;
  event.action();
  return true;
}

}  // namespace simulator
