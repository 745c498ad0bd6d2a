#include "cuda/simulator/runtime.h"

#include "cuda/simulator/simulation.h"

namespace simulator {
namespace {

/// Returns the calling thread, and notes from where in its kernel it has called.
[[gnu::always_inline]] inline Thread& enter(bool continues_loads = false) {
  Thread& thread = this_thread();
  thread.site = __builtin_return_address(0);
  thread.has_far_load &= continues_loads;
  return thread;
}

/// Waits while an access crosses to another rank, if it does and latencies are being counted.
bool cross_to(Thread& thread, const void* address) {
  Warp& warp = *thread.warp;
  const Schedule& schedule = warp.simulation.schedule;
  if (!schedule.counts_latencies()) return false;
  const uint64_t latency = warp.simulation.latency(warp.block.launch.gpu, address);
  warp.park_until(thread, schedule.now() + latency);
  return latency > 0;
}

/// Makes a change that other threads can see. They may run just before it, and just after it.
template <class Change>
void visibly(Thread& thread, Change change) {
  thread.warp->offer_preemption(thread);
  change();
  thread.warp->note_progress();
  thread.warp->offer_preemption(thread);
}

void check_signal(const void* signal, uint32_t bytes) {
  if (reinterpret_cast<uint64_t>(signal) % bytes != 0) fail("a signal is misaligned");
}

}  // namespace

void fail(const char* problem) {
  Thread& thread = this_thread();
  if (!thread.site) thread.site = __builtin_return_address(0);
  Simulation& simulation = thread.warp->simulation;
  simulation.record_failure(describe(thread.warp->block) + ", thread " +
                            std::to_string(thread.thread_index.x) + ": " + problem + " at " +
                            describe_site(thread.site));
  switch_fiber(&thread.fiber, simulation.scheduler);
  __builtin_unreachable();
}

uint64_t nanoseconds() {
  // Each event adds to the clock, so that the kernels' own timeouts end a busy loop as well.
  constexpr uint64_t kNanosecondsPerEvent = 1000;
  const Schedule& schedule = this_thread().warp->simulation.schedule;
  return schedule.now() + schedule.events_run() * kNanosecondsPerEvent;
}

// Warps and blocks.

const LaneValues& meet_warp(Collective kind, uint32_t mask, uint64_t value) {
  Thread& thread = enter(/*continues_loads=*/kind == Collective::kShuffle);
  if (mask != ~0u) fail("the simulator has only collectives of whole warps");
  return thread.warp->meet(thread, kind, value);
}

bool meet_block(bool holds) {
  Thread& thread = enter();
  return thread.warp->block.meet_all(thread, holds);
}

void meet_threads(uint32_t threads) {
  Thread& thread = enter();
  thread.warp->block.meet_some(thread, threads);
}

void await_previous_kernel() {
  Thread& thread = enter();
  const uint64_t& is_first = thread.warp->block.launch.is_first;
  while (!is_first) thread.warp->poll(thread, &is_first, 1);
}

void admit_next_kernel() { enter().warp->block.admit_next_kernel(); }

// Memory.

char* dynamic_shared_memory() { return enter().warp->block.memory.dynamic_shared(); }

uint32_t shared_offset(const void* pointer) {
  const BlockMemory& memory = enter().warp->block.memory;
  if (!memory.is_shared(pointer, 1)) fail("a pointer is outside the block's shared memory");
  return static_cast<const char*>(pointer) - memory.static_shared();
}

void* shared_pointer(uint32_t offset) {
  return enter().warp->block.memory.static_shared() + offset;
}

void begin_load(const void* address) {
  Thread& thread = enter(/*continues_loads=*/true);
  if (!thread.has_far_load) thread.has_far_load = cross_to(thread, address);
}

// Hosts and real proxies use some signals at the same time, so these accesses are atomic.

uint64_t load_signal(const void* signal, uint32_t bytes) {
  Thread& thread = enter();
  check_signal(signal, bytes);
  cross_to(thread, signal);
  const uint32_t shift = reinterpret_cast<uint64_t>(signal) % 8 * 8;
  const uint64_t mask = ~uint64_t{0} >> (64 - 8 * bytes) << shift;
  thread.warp->poll(thread, word_of(signal), mask);
  return (__atomic_load_n(word_of(signal), __ATOMIC_ACQUIRE) & mask) >> shift;
}

void store_signal(void* signal, uint32_t bytes, uint64_t value) {
  Thread& thread = enter();
  check_signal(signal, bytes);
  cross_to(thread, signal);
  Warp& warp = *thread.warp;
  warp.offer_preemption(thread);
  const bool has_changed =
      bytes == 8
          ? __atomic_exchange_n(static_cast<uint64_t*>(signal), value, __ATOMIC_RELEASE) != value
          : __atomic_exchange_n(static_cast<uint32_t*>(signal), value, __ATOMIC_RELEASE) != value;
  const Launch& launch = warp.block.launch;
  if (launch.internode) launch.gpu.link.notice_store(*launch.internode, signal);
  end_atomic(signal, has_changed);
}

void begin_atomic(const void* word) {
  Thread& thread = enter();
  cross_to(thread, word);
  thread.warp->offer_preemption(thread);
}

void end_atomic(const void* word, bool has_changed) {
  Thread& thread = this_thread();
  if (has_changed) {
    thread.warp->note_progress();
    thread.warp->simulation.wake_sleepers(word);
  }
  thread.warp->offer_preemption(thread);
}

// Barriers in shared memory, and bulk copies.

void barrier_init(uint64_t* barrier, uint32_t arrivals) {
  Thread& thread = enter();
  visibly(thread, [&] { init_barrier(thread, barrier, arrivals); });
}

void barrier_arrive(uint64_t* barrier) {
  Thread& thread = enter();
  visibly(thread, [&] { arrive_at_barrier(thread, barrier); });
}

bool barrier_passed(uint64_t* barrier, uint32_t parity) {
  return has_barrier_passed(enter(), barrier, parity);
}

void bulk_load(void* shared, const void* global, uint32_t bytes, uint64_t* barrier, bool arrives) {
  Thread& thread = enter();
  visibly(thread, [&] { start_bulk_load(thread, shared, global, bytes, barrier, arrives); });
}

void bulk_store(void* global, const void* shared, uint32_t bytes) {
  Thread& thread = enter();
  visibly(thread, [&] { thread.warp->bulk_stores.start(thread, global, shared, bytes); });
}

void bulk_commit() {
  Thread& thread = enter();
  thread.warp->bulk_stores.commit(thread);
}

void bulk_wait_read() {
  Thread& thread = enter();
  thread.warp->bulk_stores.wait_until_read(thread);
}

void bulk_wait() {
  Thread& thread = enter();
  thread.warp->bulk_stores.wait_until_complete(thread);
}

void fence_bulk_global() {
  Thread& thread = enter();
  thread.warp->bulk_stores.fence(thread);
}

}  // namespace simulator
