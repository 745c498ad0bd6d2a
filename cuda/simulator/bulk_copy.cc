#include "cuda/simulator/bulk_copy.h"

#include <algorithm>
#include <cstring>

#include "cuda/simulator/simulation.h"

namespace simulator {
namespace {

/// The simulator's use of the 8 opaque bytes of an mbarrier.
struct Mbarrier {
  static constexpr uint64_t kPhaseBit = 1;
  static constexpr uint32_t kInitialized = 0x5a;

  uint32_t phase : 1;
  /// `kInitialized`, which poison is not.
  uint32_t mark : 7;
  /// The arrivals that each phase needs, and those that the current one still does.
  uint32_t arrivals : 12;
  uint32_t pending : 12;
  /// The bytes of bulk loads that the current phase still waits for.
  uint32_t bytes;
};
static_assert(sizeof(Mbarrier) == sizeof(uint64_t));

Mbarrier& barrier_in(const Block& block, uint64_t* word) {
  if (!block.memory.is_shared(word, sizeof(*word)) || word_of(word) != word) {
    fail("a barrier is misaligned, or outside the block's shared memory");
  }
  return *reinterpret_cast<Mbarrier*>(word);
}

Mbarrier& initialized_barrier_in(const Block& block, uint64_t* word) {
  Mbarrier& barrier = barrier_in(block, word);
  if (barrier.mark != Mbarrier::kInitialized) fail("a barrier is used before it is initialized");
  return barrier;
}

void end_phase_if_complete(Simulation& simulation, Mbarrier& barrier) {
  if (barrier.pending > 0 || barrier.bytes > 0) return;
  barrier.pending = barrier.arrivals;
  barrier.phase ^= 1;
  simulation.wake_sleepers(&barrier);
}

void count_arrival(Simulation& simulation, Mbarrier& barrier) {
  if (barrier.pending == 0) fail("a barrier gets more arrivals than its phase expects");
  --barrier.pending;
  end_phase_if_complete(simulation, barrier);
}

void check_copy(const Block& block, const void* shared, const void* global, uint32_t bytes) {
  if ((reinterpret_cast<uint64_t>(shared) | reinterpret_cast<uint64_t>(global) | bytes) % 16 != 0) {
    fail("the addresses and the size of a bulk copy are not all multiples of 16");
  }
  if (!block.memory.is_shared(shared, bytes)) {
    fail("a bulk copy reaches outside the block's shared memory");
  }
  // A wild address should trap now, while the thread that gave it is known.
  if (bytes > 0) {
    static_cast<const volatile char*>(global)[0];
    static_cast<const volatile char*>(global)[bytes - 1];
  }
}

}  // namespace

void init_barrier(Thread& thread, uint64_t* barrier, uint32_t arrivals) {
  barrier_in(thread.warp->block, barrier) = {0, Mbarrier::kInitialized, arrivals, arrivals, 0};
}

void arrive_at_barrier(Thread& thread, uint64_t* barrier) {
  count_arrival(thread.warp->simulation, initialized_barrier_in(thread.warp->block, barrier));
}

bool has_barrier_passed(Thread& thread, uint64_t* barrier, uint32_t parity) {
  const Mbarrier& state = initialized_barrier_in(thread.warp->block, barrier);
  thread.warp->poll(thread, barrier, Mbarrier::kPhaseBit);
  return state.phase != parity;
}

void start_bulk_load(Thread& thread, void* shared, const void* global, uint32_t bytes,
                     uint64_t* barrier, bool arrives) {
  Block& block = thread.warp->block;
  Simulation& simulation = thread.warp->simulation;
  check_copy(block, shared, global, bytes);
  Mbarrier& state = initialized_barrier_in(block, barrier);
  memset(shared, kPoison, bytes);
  state.bytes += bytes;
  if (arrives) count_arrival(simulation, state);
  ++block.loads_in_flight;
  Schedule& schedule = simulation.schedule;
  const uint64_t delay =
      schedule.delay(block.copy_pace) + simulation.latency(block.launch.gpu, global);
  schedule.at(schedule.now() + delay, [=, &block, &simulation, &state] {
    memcpy(shared, global, bytes);
    --block.loads_in_flight;
    state.bytes -= bytes;
    end_phase_if_complete(simulation, state);
  });
}

/// The schedule reads and lands a store at random times. Its thread's waits may do so earlier.
struct BulkStores::Store {
  void* global;
  const char* shared;
  uint32_t bytes;
  uint32_t lane;
  /// When it has crossed to another rank, if latencies are being counted.
  uint64_t crossed_at;
  /// How far the thread has taken the store, whatever the schedule has done with it.
  enum { kStarted, kCommitted, kKnownRead, kKnownComplete } stage = kStarted;
  bool is_read = false;
  bool has_landed = false;
  std::vector<char> data = {};

  void read() {
    if (!std::exchange(is_read, true)) data.assign(shared, shared + bytes);
  }

  void land() {
    read();
    if (!std::exchange(has_landed, true)) memcpy(global, data.data(), bytes);
    data = std::vector<char>();
  }
};

void BulkStores::start(Thread& thread, void* global, const void* shared, uint32_t bytes) {
  const Block& block = thread.warp->block;
  check_copy(block, shared, global, bytes);
  std::erase_if(stores_, [](const auto& store) { return store->has_landed; });
  Simulation& simulation = thread.warp->simulation;
  Schedule& schedule = simulation.schedule;
  const uint64_t latency = simulation.latency(block.launch.gpu, global);
  const auto store = std::make_shared<Store>(global, static_cast<const char*>(shared), bytes,
                                             thread.lane(), schedule.now() + latency);
  stores_.push_back(store);
  const uint64_t read_at = schedule.now() + schedule.delay(block.copy_pace);
  schedule.at(read_at, [store] { store->read(); });
  schedule.at(read_at + schedule.delay(block.copy_pace) + latency, [store] { store->land(); });
}

template <class Visit>
void BulkStores::for_each_own(const Thread& thread, Visit visit) {
  for (const auto& store : stores_) {
    if (store->lane == thread.lane()) visit(*store);
  }
}

void BulkStores::commit(const Thread& thread) {
  for_each_own(thread,
               [](Store& store) { store.stage = std::max(store.stage, Store::kCommitted); });
}

void BulkStores::wait_until_read(const Thread& thread) {
  for_each_own(thread, [](Store& store) {
    if (store.stage != Store::kCommitted) return;
    store.read();
    store.stage = Store::kKnownRead;
  });
}

void BulkStores::wait_until_complete(Thread& thread) {
  wait_until_read(thread);
  uint64_t crossed_at = 0;
  for_each_own(thread, [&](Store& store) {
    if (store.stage != Store::kKnownRead) return;
    store.stage = Store::kKnownComplete;
    crossed_at = std::max(crossed_at, store.crossed_at);
  });
  thread.warp->park_until(thread, crossed_at);
}

void BulkStores::fence(const Thread& thread) {
  for_each_own(thread, [](Store& store) {
    if (store.stage == Store::kKnownComplete) store.land();
  });
}

bool BulkStores::has_unread() const {
  return std::ranges::any_of(stores_, [](const auto& store) { return !store->is_read; });
}

void BulkStores::adopt(BulkStores& other) {
  stores_.insert(stores_.end(), other.stores_.begin(), other.stores_.end());
  other.stores_.clear();
}

void BulkStores::land_all() {
  for (const auto& store : stores_) store->land();
  stores_.clear();
}

}  // namespace simulator
