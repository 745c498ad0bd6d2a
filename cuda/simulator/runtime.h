// What a simulated kernel can ask of the simulator. The headers in replacements/ build CUDA's
// built-ins and Ferry's PTX wrappers from these functions, and simulation.h describes the whole.
//
// Every function acts for the calling GPU thread, and may let other threads run before it returns.
#ifndef CUDA_SIMULATOR_RUNTIME_H_
#define CUDA_SIMULATOR_RUNTIME_H_

#include <stdint.h>

#include "cuda/common/abi.h"

namespace simulator {

constexpr uint32_t kLanes = 32;
/// Fills memory whose contents a kernel must not rely on.
constexpr uint8_t kPoison = 0xcd;

/// One build of one kernel. kernel.cc exports one, and the Rust backend finds it by its name.
struct Kernel {
  const char* name;
  /// Runs the calling thread of the kernel to its end.
  void (*run)(const void* args);
  uint32_t args_bytes;
  /// Returns the part of the arguments that describes the link, or null if there is none.
  Internode* (*internode)(void* args);
};

/// The values behind `threadIdx` and its like. Ferry's grids have one dimension.
struct Coordinates {
  struct Dimension {
    uint32_t x;
  };
  Dimension thread_index, block_index, block_size, grid_size;
};

/// Those of the calling thread. All code is compiled with `-ffixed-r15`, and each fiber keeps the
/// address of its `Thread` in that register, because `thread_local` stands for `__shared__` here.
inline Coordinates& coordinates() {
  Coordinates* own;
  asm("mov %%r15, %0" : "=r"(own));
  return *own;
}

/// Ends the simulation with a message, to which it adds the place of the calling thread.
[[noreturn]] void fail(const char* problem);

/// The virtual time.
uint64_t nanoseconds();

// Warps and blocks.

/// The instructions that make a warp's lanes meet. Lanes that meet must execute the same one.
enum class Collective : uint8_t { kSync, kVote, kShuffle, kMatch, kReduce };

/// What the lanes brought to a collective.
struct LaneValues {
  uint64_t values[kLanes];
  /// The lanes that took part, and those of them whose value is not 0.
  uint32_t present;
  uint32_t nonzero;
};

/// Waits for the warp's other lanes. The result stays valid until this lane's next collective.
const LaneValues& meet_warp(Collective kind, uint32_t mask, uint64_t value);

/// Waits at barrier 0 for the whole block, and returns whether `holds` was true in any thread.
bool meet_block(bool holds);

/// Waits at barrier 1 until `threads` threads have come to it.
void meet_threads(uint32_t threads);

void await_previous_kernel();
void admit_next_kernel();

// Memory.

char* dynamic_shared_memory();

/// Converts between a pointer into the block's shared memory and a small offset.
uint32_t shared_offset(const void* pointer);
void* shared_pointer(uint32_t offset);

/// Precedes an ordinary load from global memory.
void begin_load(const void* address);

/// Loads a signal of 4 or 8 bytes. A thread that keeps finding the same values sleeps until one of
/// them changes.
uint64_t load_signal(const void* signal, uint32_t bytes);

/// Stores a signal of 4 or 8 bytes.
void store_signal(void* signal, uint32_t bytes, uint64_t value);

/// These two enclose an atomic operation. No other thread runs between them.
void begin_atomic(const void* word);
void end_atomic(const void* word, bool has_changed);

// Barriers in shared memory (mbarrier) and bulk copies (TMA).

void barrier_init(uint64_t* barrier, uint32_t arrivals);
void barrier_arrive(uint64_t* barrier);
bool barrier_passed(uint64_t* barrier, uint32_t parity);

void bulk_load(void* shared, const void* global, uint32_t bytes, uint64_t* barrier, bool arrives);
void bulk_store(void* global, const void* shared, uint32_t bytes);
void bulk_commit();
void bulk_wait_read();
void bulk_wait();
void fence_bulk_global();

}  // namespace simulator

#endif  // CUDA_SIMULATOR_RUNTIME_H_
