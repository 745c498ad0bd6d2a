#include "cuda/simulator/block.h"

#include "cuda/simulator/simulation.h"

namespace simulator {

Block::Block(Launch& launch, uint32_t index, Pace pace)
    : launch(launch),
      index(index),
      memory(launch.grid.shared_bytes),
      copy_pace(launch.gpu.simulation.schedule.transfer_pace()),
      live_threads_(launch.grid.warps * kLanes),
      live_warps_(launch.grid.warps) {
  Schedule& schedule = launch.gpu.simulation.schedule;
  for (uint32_t warp = 0; warp < live_warps_; ++warp) {
    warps.push_back(std::make_unique<Warp>(*this, warp, schedule.pace_of_part(pace)));
  }
}

bool Block::meet_all(Thread& thread, bool holds) {
  any_holds_ |= holds;
  wait_at(all_, thread, live_threads_);
  return any_held_;
}

void Block::meet_some(Thread& thread, uint32_t threads) { wait_at(some_, thread, threads); }

void Block::wait_at(Barrier& barrier, Thread& thread, uint32_t threads) {
  thread.warp->note_progress();
  if (++barrier.arrived == threads) {
    open(barrier);
    return thread.warp->offer_preemption(thread);
  }
  barrier.lanes[thread.thread_index.x / kLanes] |= thread.lane_bit();
  thread.warp->park(thread);
}

void Block::open(Barrier& barrier) {
  if (&barrier == &all_) any_held_ = std::exchange(any_holds_, false);
  for (uint32_t warp = 0; warp < warps.size(); ++warp) {
    if (barrier.lanes[warp]) warps[warp]->resume(barrier.lanes[warp]);
  }
  barrier = {};
}

void Block::admit_next_kernel() {
  if (!std::exchange(has_admitted_, true)) launch.count_admitting_block();
}

void Block::end_thread() {
  if (--live_threads_ > 0 && all_.arrived == live_threads_) open(all_);
}

void Block::end_warp() {
  if (--live_warps_ > 0) return;
  const auto fail = [&](const char* problem) {
    launch.gpu.simulation.record_failure(describe(*this) + ": " + problem);
  };
  if (!memory.is_padding_intact()) return fail("it wrote past its dynamic shared memory");
  if (loads_in_flight > 0) return fail("it ended before a bulk load had landed");
  for (const auto& warp : warps) {
    if (warp->bulk_stores.has_unread()) return fail("it ended before a bulk store had been read");
    launch.unfinished_stores.adopt(warp->bulk_stores);
  }
  admit_next_kernel();
  launch.end_block(*this);
}

}  // namespace simulator
