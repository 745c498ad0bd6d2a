// One rank's proxy and its link to other nodes, played by the schedule.
//
// The real proxy is a thread, whose timing no seed could replay. So in lockstep a kernel is given a
// `ProxyQueue` of the simulator's, and the real proxy finds its own queue empty. A put is then
// read, reported as sent, written and signalled at four separate times, and in no order with other
// puts but what `TAG_IN_ORDER` demands. This serves one group, which must not recover from a
// failure.
#ifndef CUDA_SIMULATOR_LINK_H_
#define CUDA_SIMULATOR_LINK_H_

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "cuda/common/abi.h"
#include "cuda/simulator/schedule.h"

namespace simulator {

class Gpu;

class Link {
 public:
  explicit Link(Gpu& gpu) : gpu_(gpu) {}

  /// Learns the rank's memory from a kernel's arguments, and makes that kernel post its puts here.
  void take_over(Internode& internode);

  /// Follows each store of a signal by a kernel that has `internode` in its arguments. If the store
  /// has posted a command, this starts the put, or wakes the real proxy.
  void notice_store(const Internode& internode, const void* address);

  /// Delivers what came before the rank's first launch had said where its memory is.
  void deliver_early_arrivals();

 private:
  void start_put(const Command& command);
  void deliver_at(uint64_t time, std::function<void()> delivery);

  Gpu& gpu_;
  std::unique_ptr<ProxyQueue> queue_;
  char* wire_ = nullptr;
  uint64_t* signals_ = nullptr;
  std::vector<std::function<void()>> early_arrivals_;

  Pace pace_;
  uint64_t started_puts_ = 0;
  /// When the last put with `TAG_IN_ORDER` began. The proxy takes no later command before that.
  uint64_t resumes_at_ = 0;
  /// When all puts so far will have been reported as sent, and will have arrived at each peer.
  uint64_t all_sent_at_ = 0;
  std::map<uint32_t, uint64_t> all_arrived_at_;
};

}  // namespace simulator

#endif  // CUDA_SIMULATOR_LINK_H_
