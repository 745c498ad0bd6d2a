#include "cuda/simulator/gpu.h"

#include <numeric>

#include "cuda/simulator/simulation.h"

namespace simulator {

Launch::Launch(Gpu& gpu, const Kernel& kernel, const void* args, Grid grid, bool overlaps)
    : gpu(gpu),
      kernel(kernel),
      grid(grid),
      overlaps(overlaps),
      args_(static_cast<const char*>(args), static_cast<const char*>(args) + kernel.args_bytes) {
  internode = kernel.internode(args_.data());
}

void Launch::start() {
  if (std::exchange(has_started_, true)) return;
  gpu.simulation.note_progress();
  pace_ = gpu.simulation.schedule.launch_pace();
  unstarted_blocks_.resize(grid.blocks);
  std::iota(unstarted_blocks_.begin(), unstarted_blocks_.end(), 0);
  for (uint32_t sm = 0; sm < gpu.sms; ++sm) start_another_block();
}

void Launch::start_another_block() {
  if (unstarted_blocks_.empty()) return;
  Schedule& schedule = gpu.simulation.schedule;
  std::swap(unstarted_blocks_[schedule.below(unstarted_blocks_.size())], unstarted_blocks_.back());
  const uint32_t index = unstarted_blocks_.back();
  unstarted_blocks_.pop_back();
  schedule.after({.stall_odds = 2}, [this, index] {
    const Pace pace = gpu.simulation.schedule.pace_of_part(pace_);
    running.push_back(std::make_unique<Block>(*this, index, pace));
  });
}

void Launch::count_admitting_block() {
  // `Gpu::advance` may destroy launches, so it must not run inside one.
  Schedule& schedule = gpu.simulation.schedule;
  if (++admitting_blocks_ == grid.blocks)
    schedule.at(schedule.now(), [&gpu = gpu] { gpu.advance(); });
}

void Launch::end_block(Block& block) {
  std::erase_if(running, [&](const auto& other) { return other.get() == &block; });
  start_another_block();
  if (++ended_blocks_ == grid.blocks) gpu.advance();
}

void Gpu::advance() {
  while (!stream.empty() && stream.front()->has_ended()) {
    stream.front()->unfinished_stores.land_all();
    stream.pop_front();
    if (stream.empty()) simulation.note_idle_gpu();
  }
  if (stream.empty()) return;
  Launch& first = *stream.front();
  if (!std::exchange(first.is_first, 1)) simulation.wake_sleepers(&first.is_first);
  first.start();
  if (stream.size() > 1 && first.admits_next() && stream[1]->overlaps) stream[1]->start();
}

}  // namespace simulator
