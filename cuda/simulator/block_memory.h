// The memory of one running block: its shared memory, and a stack for each thread.
#ifndef CUDA_SIMULATOR_BLOCK_MEMORY_H_
#define CUDA_SIMULATOR_BLOCK_MEMORY_H_

#include <stdint.h>

namespace simulator {

constexpr uint32_t kMostThreads = 1024;
/// The most shared memory that a block of an H100 can have.
constexpr uint32_t kMostSharedBytes = 227 << 10;

/// One mapping, which is reused for later blocks:
///
///   guard | stacks | static shared memory | unused | dynamic shared memory | guard
///
/// Shared memory starts as poison. Dynamic shared memory ends at the guard, to within 15 bytes, so
/// an access past the size that the launch asked for is a segmentation fault.
class BlockMemory {
 public:
  explicit BlockMemory(uint32_t dynamic_bytes);
  BlockMemory(const BlockMemory&) = delete;
  ~BlockMemory();

  char* stack_top(uint32_t thread) const;
  /// The lowest word of a stack, which changes if the stack overflows.
  uint64_t& stack_canary(uint32_t thread) const;

  char* static_shared() const;
  char* dynamic_shared() const { return dynamic_; }

  /// Whether the range lies in the static or in the dynamic shared memory.
  bool is_shared(const void* start, uint32_t bytes) const;

  /// Whether `address` is in the guard behind the dynamic shared memory.
  bool is_past_shared(const void* address) const;

  /// Whether the few bytes between the dynamic shared memory and the guard are still poison.
  bool is_padding_intact() const;

 private:
  char* shared_end() const;

  char* mapping_;
  char* dynamic_;
  uint32_t dynamic_bytes_;
};

}  // namespace simulator

#endif  // CUDA_SIMULATOR_BLOCK_MEMORY_H_
