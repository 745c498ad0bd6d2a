#include "cuda/simulator/block_memory.h"

#include <elf.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <span>
#include <vector>

#include "cuda/simulator/block.h"
#include "cuda/simulator/library.h"

namespace simulator {
namespace {

/// A cache line less than a page, which keeps the tops of the stacks out of each other's cache
/// sets.
constexpr uint64_t kStackBytes = (4 << 10) - 64;
constexpr uint64_t kGuardBytes = 2 << 20;
constexpr uint64_t kStacksBytes = 4 << 20;
static_assert(kMostThreads * kStackBytes <= kStacksBytes);
/// Room for the `__shared__` variables of all kernels together, and for the dynamic part.
constexpr uint64_t kSharedBytes = 1 << 20;

/// The size of the library's segment of thread-local variables.
uint64_t find_static_shared_bytes() {
  const auto* segments =
      reinterpret_cast<const Elf64_Phdr*>(library_start() + __ehdr_start.e_phoff);
  for (const Elf64_Phdr& segment : std::span(segments, __ehdr_start.e_phnum)) {
    if (segment.p_type == PT_TLS) return segment.p_memsz;
  }
  return 0;
}

const uint64_t kStaticSharedBytes = find_static_shared_bytes();

/// Mappings are never unmapped, because faulting their pages in again would cost more than most
/// kernels do. All simulations of a process share them.
std::mutex spare_lock;
std::vector<char*> spare_mappings;

char* take_mapping() {
  if (const std::lock_guard guard(spare_lock); !spare_mappings.empty()) {
    char* mapping = spare_mappings.back();
    spare_mappings.pop_back();
    return mapping;
  }
  constexpr uint64_t kUsable = kStacksBytes + kSharedBytes;
  void* start = mmap(nullptr, kUsable + 2 * kGuardBytes, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  // The stacks begin on a huge page.
  char* mapping =
      reinterpret_cast<char*>((reinterpret_cast<uint64_t>(start) / kGuardBytes + 1) * kGuardBytes);
  if (start == MAP_FAILED || mprotect(mapping, kUsable, PROT_READ | PROT_WRITE) != 0) {
    perror("the simulator cannot map the memory of a block");
    abort();
  }
  // Switching between thousands of stacks would otherwise be bound by misses in the TLB.
  madvise(mapping, kUsable, MADV_HUGEPAGE);
  return mapping;
}

}  // namespace

BlockMemory::BlockMemory(uint32_t dynamic_bytes)
    : mapping_(take_mapping()),
      dynamic_(shared_end() - (dynamic_bytes + 15) / 16 * 16),
      dynamic_bytes_(dynamic_bytes) {
  memset(static_shared(), kPoison, kStaticSharedBytes);
  memset(dynamic_, kPoison, shared_end() - dynamic_);
}

BlockMemory::~BlockMemory() {
  const std::lock_guard guard(spare_lock);
  spare_mappings.push_back(mapping_);
}

char* BlockMemory::stack_top(uint32_t thread) const {
  return mapping_ + (thread + 1) * kStackBytes;
}

uint64_t& BlockMemory::stack_canary(uint32_t thread) const {
  return *reinterpret_cast<uint64_t*>(stack_top(thread) - kStackBytes);
}

char* BlockMemory::static_shared() const { return mapping_ + kStacksBytes; }
char* BlockMemory::shared_end() const { return static_shared() + kSharedBytes; }

bool BlockMemory::is_shared(const void* start, uint32_t bytes) const {
  const auto lies_in = [&](const char* part, uint64_t size) {
    const uint64_t offset = reinterpret_cast<uint64_t>(start) - reinterpret_cast<uint64_t>(part);
    return offset <= size && bytes <= size - offset;
  };
  return lies_in(dynamic_, dynamic_bytes_) || lies_in(static_shared(), kStaticSharedBytes);
}

bool BlockMemory::is_past_shared(const void* address) const {
  return address >= shared_end() && address < shared_end() + kGuardBytes;
}

bool BlockMemory::is_padding_intact() const {
  return std::all_of(dynamic_ + dynamic_bytes_, shared_end(),
                     [](uint8_t byte) { return byte == kPoison; });
}

/// The argument of `__tls_get_addr` in the x86-64 ABI.
struct TlsIndex {
  uint64_t module;
  uint64_t offset;
};

/// Code in a shared library finds a `thread_local` variable by calling `__tls_get_addr`, and the
/// linker sends those calls here. So every block has its own copy of each `__shared__` variable,
/// although all blocks run on one host thread. The simulator itself must use no `thread_local`.
extern "C" void* __wrap___tls_get_addr(const TlsIndex* index) {
  return this_thread().warp->block.memory.static_shared() + index->offset;
}

}  // namespace simulator
