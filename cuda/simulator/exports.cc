// The C interface of the simulator's library, which rust/executor/src/simulator/library.rs mirrors.
// Each function is the method of `Simulation` with the same name, unless it says otherwise.
#include "cuda/simulator/simulation.h"

using simulator::Simulation;

#pragma GCC visibility push(default)
extern "C" {

Simulation* ferry_simulator_create(uint64_t seed, uint32_t ranks, uint32_t sms,
                                   bool counts_latencies) {
  return new Simulation(seed, ranks, sms, counts_latencies);
}

void ferry_simulator_destroy(Simulation* simulation) { delete simulation; }

void ferry_simulator_begin_lockstep(Simulation* simulation) { simulation->begin_lockstep(); }

void ferry_simulator_launch(Simulation* simulation, uint32_t rank, const simulator::Kernel* kernel,
                            const void* args, uint32_t blocks, uint32_t warps,
                            uint32_t shared_bytes, bool overlaps) {
  simulation->launch(rank, *kernel, args, {blocks, warps, shared_bytes}, overlaps);
}

void ferry_simulator_set_window(Simulation* simulation, uint32_t rank, Address start,
                                uint64_t bytes) {
  simulation->set_window(rank, start, bytes);
}

simulator::Outcome ferry_simulator_run(Simulation* simulation) { return simulation->run(); }

void ferry_simulator_pass_time(Simulation* simulation, uint64_t nanoseconds) {
  simulation->pass_time(nanoseconds);
}

void ferry_simulator_record_failure(Simulation* simulation, const char* message) {
  simulation->record_failure(message);
}

/// How many of the rank's launches have not ended.
uint64_t ferry_simulator_queued(const Simulation* simulation, uint32_t rank) {
  return simulation->gpus[rank]->stream.size();
}

/// Why the simulation has failed, or null.
const char* ferry_simulator_failure(const Simulation* simulation) {
  return simulation->has_failed() ? simulation->failure().c_str() : nullptr;
}

/// `Schedule::now`.
uint64_t ferry_simulator_now(const Simulation* simulation) { return simulation->schedule.now(); }

/// `Schedule::fingerprint`.
uint64_t ferry_simulator_fingerprint(const Simulation* simulation) {
  return simulation->schedule.fingerprint();
}

}  // extern "C"
#pragma GCC visibility pop
