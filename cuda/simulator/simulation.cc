#include "cuda/simulator/simulation.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "cuda/simulator/library.h"
#include "cuda/simulator/traps.h"

namespace simulator {
namespace {

/// `run` returns after this many, so that other hosts get the simulation's lock.
constexpr uint32_t kEventsPerRun = 10'000;
/// Enough polls for a warp that was wrongly taken to spin to get on.
constexpr uint32_t kFewPolls = 12;
/// Enough polls for a `SpinTimeout` to notice why it should give up, and then to do so.
constexpr uint32_t kManyPolls = 1200;

}  // namespace

Simulation::Simulation(uint64_t seed, uint32_t ranks, uint32_t sms, bool counts_latencies)
    : schedule(seed, counts_latencies), seed_(seed) {
  for (uint32_t rank = 0; rank < ranks; ++rank) {
    gpus.push_back(std::make_unique<Gpu>(*this, rank, sms));
  }
}

void Simulation::begin_lockstep() {
  schedule = Schedule(seed_, schedule.counts_latencies());
  is_lockstep_ = true;
}

void Simulation::launch(uint32_t rank, const Kernel& kernel, const void* args, Grid grid,
                        bool overlaps) {
  if (grid.blocks == 0 || grid.warps == 0 || grid.warps * kLanes > kMostThreads ||
      grid.shared_bytes > kMostSharedBytes) {
    return record_failure(std::string("no GPU could launch this grid of ") + kernel.name);
  }
  Gpu& gpu = *gpus[rank];
  gpu.stream.push_back(std::make_unique<Launch>(gpu, kernel, args, grid, overlaps));
  Internode* internode = gpu.stream.back()->internode;
  if (is_lockstep_ && internode) gpu.link.take_over(*internode);
}

void Simulation::set_window(uint32_t rank, Address start, uint64_t bytes) {
  gpus[rank]->window_start = start;
  gpus[rank]->window_bytes = bytes;
}

uint64_t Simulation::latency(const Gpu& gpu, const void* address) const {
  if (!schedule.counts_latencies()) return 0;
  const auto is_far_window = [&](const auto& other) {
    const uint64_t offset = reinterpret_cast<Address>(address) - other->window_start;
    return other.get() != &gpu && offset < other->window_bytes;
  };
  return std::ranges::any_of(gpus, is_far_window) ? schedule.latency() : 0;
}

Outcome Simulation::run() {
  if (has_failed()) return Outcome::kFailed;
  return run_catching_traps(*this, [this] { return run_events(); });
}

Outcome Simulation::run_events() {
  has_idle_gpu_ = false;
  for (const auto& gpu : gpus) {
    gpu->link.deliver_early_arrivals();
    gpu->advance();
  }
  for (uint32_t events = 0; events < kEventsPerRun && !has_idle_gpu_; ++events) {
    // A warp that sleeps by mistake must not lose a latency by it.
    if (schedule.counts_latencies() && !schedule.has_event_now()) unstick(1);
    if (!schedule.run_next() && !unstick(is_lockstep_ ? 2 : 1)) {
      if (!is_lockstep_) return Outcome::kStuck;
      record_failure(describe_deadlock());
    }
    if (has_failed()) return Outcome::kFailed;
  }
  return Outcome::kPaused;
}

void Simulation::run_fibers(Fiber first) {
  is_running_fibers_ = true;
  switch_fiber(&scheduler, first);
  is_running_fibers_ = false;
}

void Simulation::record_failure(std::string message) {
  if (!has_failed()) failure_ = std::move(message);
}

// Waking warps.

template <class Visit>
void Simulation::for_each_warp(Visit visit) const {
  for (const auto& gpu : gpus) {
    for (const auto& launch : gpu->stream) {
      for (const auto& block : launch->running) {
        for (const auto& warp : block->warps) visit(*warp);
      }
    }
  }
}

void Simulation::wake_sleepers(const void* address) {
  const auto found = sleepers_.find(word_of(address));
  if (found == sleepers_.end()) return;
  // A warp that wakes removes itself from the list.
  for (Warp* warp : std::vector(found->second)) {
    if (warp->is_asleep() && warp->has_news()) warp->wake();
  }
}

void Simulation::wake_all(uint32_t polls) {
  for_each_warp([&](Warp& warp) {
    if (warp.is_asleep()) warp.wake(polls);
  });
}

/// With no event left, tries ever harder to get a sleeping warp going. Returns false if it gives
/// up.
bool Simulation::unstick(uint32_t most_wakings) {
  // Ordinary stores, hosts and real proxies wake nobody.
  bool has_woken = false;
  for_each_warp([&](Warp& warp) {
    if (!warp.is_asleep() || !warp.has_news()) return;
    warp.wake();
    has_woken = true;
  });
  if (has_woken) return true;
  if (vain_wakings_ >= most_wakings) return false;
  wake_all(vain_wakings_++ == 0 ? kFewPolls : kManyPolls);
  return true;
}

void Simulation::pass_time(uint64_t nanoseconds) {
  schedule.pass_time(nanoseconds);
  wake_all(kManyPolls);
}

// Messages.

std::string Simulation::describe_deadlock() const {
  // Warps that wait at the same place share a line. Those that poll come first.
  struct Place {
    std::string first_warp;
    uint32_t warps = 0;
  };
  std::map<std::pair<bool, const void*>, Place> places;
  for_each_warp([&](const Warp& warp) {
    const Thread* thread = warp.waiting_thread();
    if (!thread) return;
    Place& place = places[{!warp.is_asleep(), thread->site}];
    if (place.warps++ > 0) return;
    place.first_warp = describe(warp.block) + ", thread " + std::to_string(thread->thread_index.x);
  });
  std::string message = "deadlock";
  for (const auto& [key, place] : places) {
    const auto& [is_at_barrier, site] = key;
    message += "\n  " + place.first_warp + (is_at_barrier ? " waits at " : " polls at ") +
               describe_site(site) + " (" + std::to_string(place.warps) + " such warps)";
  }
  return message;
}

std::string describe(const Block& block) {
  return "rank " + std::to_string(block.launch.gpu.rank) + ", " + block.launch.kernel.name +
         ", block " + std::to_string(block.index);
}

std::string describe_site(const void* site) {
  // A site is a return address, and the call is just before it.
  const uint64_t offset = static_cast<const char*>(site) - 1 - library_start();
  char digits[16];
  return "+0x" + std::string(digits, std::to_chars(digits, std::end(digits), offset, 16).ptr);
}

}  // namespace simulator
