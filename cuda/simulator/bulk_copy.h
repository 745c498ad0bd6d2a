// Bulk copies (TMA), and the barriers in shared memory (mbarrier) on which loads complete.
//
// A copy is as late as PTX lets it be. A load poisons its destination at once, and copies at some
// later time. A store reads its source at some time before `bulk_wait_read` returns. It becomes
// visible at some time before a proxy fence that follows `bulk_wait`, or before the kernel's end.
#ifndef CUDA_SIMULATOR_BULK_COPY_H_
#define CUDA_SIMULATOR_BULK_COPY_H_

#include <stdint.h>

#include <memory>
#include <vector>

namespace simulator {

struct Thread;

void init_barrier(Thread& thread, uint64_t* barrier, uint32_t arrivals);
void arrive_at_barrier(Thread& thread, uint64_t* barrier);
bool has_barrier_passed(Thread& thread, uint64_t* barrier, uint32_t parity);

/// Starts a load that the current phase of `barrier` waits for. It also arrives there if `arrives`.
void start_bulk_load(Thread& thread, void* shared, const void* global, uint32_t bytes,
                     uint64_t* barrier, bool arrives);

/// The bulk stores of a warp that may not have landed. A thread's calls affect only its own.
class BulkStores {
 public:
  void start(Thread& thread, void* global, const void* shared, uint32_t bytes);
  void commit(const Thread& thread);
  void wait_until_read(const Thread& thread);
  void wait_until_complete(Thread& thread);
  void fence(const Thread& thread);

  /// Whether any still needs the block's shared memory.
  bool has_unread() const;

  /// Takes over the stores of a warp that has ended.
  void adopt(BulkStores& other);

  void land_all();

 private:
  struct Store;

  template <class Visit>
  void for_each_own(const Thread& thread, Visit visit);

  std::vector<std::shared_ptr<Store>> stores_;
};

}  // namespace simulator

#endif  // CUDA_SIMULATOR_BULK_COPY_H_
