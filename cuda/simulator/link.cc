#include "cuda/simulator/link.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "cuda/simulator/simulation.h"

namespace simulator {

void Link::take_over(Internode& internode) {
  if (!queue_) queue_ = std::make_unique<ProxyQueue>();
  wire_ = reinterpret_cast<char*>(internode.wire);
  signals_ = reinterpret_cast<uint64_t*>(internode.signals);
  internode.proxy_queue = reinterpret_cast<Address>(queue_.get());
}

void Link::notice_store(const Internode& internode, const void* address) {
  if (reinterpret_cast<Address>(address) - internode.proxy_queue >= sizeof(ProxyQueue)) return;
  if (internode.proxy_queue != reinterpret_cast<Address>(queue_.get())) {
    eventfd_write(internode.doorbell, 1);
    return;
  }
  // Threads may fill in their commands out of order, and the proxy takes them in order.
  while (true) {
    const Command& command = queue_->commands[started_puts_ % RING_COMMANDS];
    const uint16_t lap = started_puts_ / RING_COMMANDS + 1;
    if (command.tag >> TAG_LAP_SHIFT != lap) return;
    start_put(command);
  }
}

void Link::start_put(const Command& command) {
  Simulation& simulation = gpu_.simulation;
  Schedule& schedule = simulation.schedule;
  const uint32_t peer = command.tag % TAG_IN_ORDER;
  if (peer >= simulation.gpus.size()) fail("a put names a rank that does not exist");
  Link& far = simulation.gpus[peer]->link;
  constexpr uint64_t kPutsPerPace = 16;
  if (started_puts_ % kPutsPerPace == 0) pace_ = schedule.transfer_pace();

  // Choose the four times.
  const bool is_in_order = command.tag & TAG_IN_ORDER;
  if (is_in_order) resumes_at_ = all_sent_at_;
  const uint64_t read_at = std::max(schedule.now(), resumes_at_) + schedule.delay(pace_);
  all_sent_at_ = std::max(all_sent_at_, read_at + schedule.delay(pace_));
  const uint64_t written_at = read_at + schedule.delay(pace_) + schedule.latency();
  uint64_t signalled_at = written_at + schedule.delay(pace_);
  uint64_t& all_arrived_at = all_arrived_at_[peer];
  if (is_in_order) signalled_at = std::max(signalled_at, all_arrived_at);
  all_arrived_at = std::max(all_arrived_at, signalled_at);

  // Schedule what happens at each.
  const auto data = std::make_shared<std::vector<char>>();
  schedule.at(read_at, [this, command, data] {
    data->assign(wire_ + command.from, wire_ + command.from + command.bytes);
  });
  schedule.at(all_sent_at_, [this, &simulation, count = ++started_puts_] {
    queue_->completed = count;
    simulation.wake_sleepers(&queue_->completed);
  });
  far.deliver_at(written_at,
                 [&far, to = command.to, data] { std::ranges::copy(*data, far.wire_ + to); });
  far.deliver_at(signalled_at, [&far, &simulation, signal = command.signal] {
    ++far.signals_[signal];
    simulation.wake_sleepers(&far.signals_[signal]);
  });
}

void Link::deliver_at(uint64_t time, std::function<void()> delivery) {
  gpu_.simulation.schedule.at(time, [this, delivery = std::move(delivery)] {
    if (queue_) return delivery();
    early_arrivals_.push_back(delivery);
  });
}

void Link::deliver_early_arrivals() {
  if (!queue_) return;
  for (const auto& delivery : std::exchange(early_arrivals_, {})) delivery();
}

}  // namespace simulator
