#include "cuda/simulator/warp.h"

#include <algorithm>
#include <bit>

#include "cuda/simulator/simulation.h"

namespace simulator {

Warp::Warp(Block& block, uint32_t index, Pace pace)
    : block(block),
      simulation(block.launch.gpu.simulation),
      schedule_(simulation.schedule),
      index_(index),
      pace_(pace) {
  queue_turn();
}

// Turns.

void Warp::queue_turn() {
  if (std::exchange(has_turn_, true)) return;
  schedule_.after(pace_, [this] { take_turn(); });
}

void Warp::take_turn() {
  if (!std::exchange(has_started_, true)) {
    const Grid& grid = block.launch.grid;
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
      const uint32_t index = index_ * kLanes + lane;
      const Fiber fiber = new_fiber(block.memory.stack_top(index), run_thread, &threads_[lane]);
      threads_[lane] = {
          {{index}, {block.index}, {grid.warps * kLanes}, {grid.blocks}}, this, fiber};
    }
  }
  // The stacks have left the cache since the last turn, and fetching all at once is much faster.
  for (const Thread& thread : threads_) {
    for (uint32_t line = 0; line < 4; ++line)
      __builtin_prefetch(static_cast<char*>(thread.fiber) + 64 * line);
  }
  switches_left_ = kLanes << schedule_.below(7);
  goes_upwards_ = schedule_.one_in(2);
  simulation.run_fibers(threads_[runnable_lane_after(schedule_.below(kLanes))].fiber);
  has_turn_ = false;
  if (simulation.has_failed()) return;
  if (runnable_) return queue_turn();
  if (sleeping_) return fall_asleep();
  // This may destroy the warp.
  if (!live_) block.end_warp();
}

void Warp::run_thread() {
  constexpr uint64_t kCanary = 0x5afe57ac5afe57ac;
  Thread& thread = this_thread();
  Warp& warp = *thread.warp;
  uint64_t& canary = warp.block.memory.stack_canary(thread.thread_index.x);
  canary = kCanary;
  warp.block.launch.run_thread();
  if (canary != kCanary) fail("its stack has overflowed, so raise kStackBytes");
  warp.note_progress();
  // As on a GPU, collectives and barriers do not wait for a thread that has exited.
  warp.live_ &= ~thread.lane_bit();
  if (warp.meeting_ && warp.meeting_ == warp.live_) warp.complete_collective();
  warp.block.end_thread();
  warp.park(thread);
}

uint32_t Warp::runnable_lane_after(uint32_t lane) const {
  if (goes_upwards_) return (lane + 1 + std::countr_zero(std::rotr(runnable_, lane + 1))) % kLanes;
  return (lane - 1 - std::countl_zero(std::rotr(runnable_, lane))) % kLanes;
}

void Warp::switch_from(Thread& thread, uint32_t lane) {
  if (!runnable_ || --switches_left_ < 0) return switch_fiber(&thread.fiber, simulation.scheduler);
  const Thread& next = threads_[runnable_lane_after(lane)];
  if (&next != &thread) switch_fiber(&thread.fiber, next.fiber);
}

void Warp::offer_preemption(Thread& thread) {
  // The odds suit an instruction that one lane executes, as when it signals for its warp.
  const uint32_t choice = schedule_.below(8);
  if (choice == 0) switches_left_ = 0;
  if (choice <= 1) switch_from(thread, thread.lane());
}

void Warp::park(Thread& thread) {
  runnable_ &= ~thread.lane_bit();
  switch_from(thread, thread.lane());
}

void Warp::park_until(Thread& thread, uint64_t time) {
  if (time <= schedule_.now()) return;
  schedule_.at(time, [this, lane = thread.lane_bit()] { resume(lane); });
  park(thread);
}

void Warp::resume(uint32_t lanes) {
  runnable_ |= lanes;
  wake();
}

// Collectives.

const LaneValues& Warp::meet(Thread& thread, Collective kind, uint64_t value) {
  LaneValues& lanes = lane_values_[current_values_];
  if (!meeting_) {
    collective_ = kind;
    lanes.nonzero = 0;
  } else if (kind != collective_) {
    fail("the lanes of a warp meet in different collectives");
  }
  lanes.values[thread.lane()] = value;
  lanes.nonzero |= uint32_t{value != 0} << thread.lane();
  meeting_ |= thread.lane_bit();
  if (meeting_ != live_) {
    park(thread);
  } else {
    complete_collective();
    switch_from(thread, schedule_.below(kLanes));
  }
  return lanes;
}

void Warp::complete_collective() {
  LaneValues& lanes = lane_values_[std::exchange(current_values_, current_values_ ^ 1)];
  lanes.present = std::exchange(meeting_, 0);
  runnable_ |= lanes.present;
  // A shuffle from a lane that has exited gives an undefined value.
  for (uint32_t absent = ~lanes.present; absent; absent &= absent - 1) {
    lanes.values[std::countr_zero(absent)] = kPoison * 0x0101010101010101u;
  }
}

// Polling and sleep.

void Warp::poll(Thread& thread, const uint64_t* word, uint64_t mask) {
  // Often all lanes poll together, and then they should not end the turn every time.
  if (schedule_.one_in(16)) offer_preemption(thread);
  const uint64_t value = __atomic_load_n(word, __ATOMIC_RELAXED) & mask;
  const auto watch = std::ranges::find_if(
      watches_, [&](const Watch& watch) { return watch.word == word && watch.mask == mask; });
  if (watch == watches_.end() || watch->value != value) {
    if (watch != watches_.end()) forget_polls();
    watches_.push_back({word, mask, value, thread.lane_bit()});
  } else if (!(watch->lanes & thread.lane_bit())) {
    watch->lanes |= thread.lane_bit();
  } else if (++vain_polls_[thread.lane()] >= allowed_polls_) {
    sleeping_ |= thread.lane_bit();
    park(thread);
  }
}

void Warp::note_progress() {
  simulation.note_progress();
  allowed_polls_ = kUsualPolls;
  forget_polls();
}

void Warp::forget_polls() {
  if (watches_.empty()) return;
  watches_.clear();
  std::ranges::fill(vain_polls_, 0);
  runnable_ |= std::exchange(sleeping_, 0);
}

bool Warp::has_news() const {
  return std::ranges::any_of(watches_, [](const Watch& watch) {
    return (__atomic_load_n(watch.word, __ATOMIC_RELAXED) & watch.mask) != watch.value;
  });
}

void Warp::fall_asleep() {
  if (has_news()) return wake();
  is_asleep_ = true;
  for (const Watch& watch : watches_) simulation.add_sleeper(watch.word, *this);
}

void Warp::wake(uint32_t polls) {
  if (std::exchange(is_asleep_, false)) {
    for (const Watch& watch : watches_) simulation.remove_sleeper(watch.word, *this);
  }
  allowed_polls_ = polls;
  forget_polls();
  queue_turn();
}

const Thread* Warp::waiting_thread() const {
  if (!live_ || !has_started_) return nullptr;
  return &threads_[std::countr_zero(sleeping_ ? sleeping_ : live_)];
}

}  // namespace simulator
