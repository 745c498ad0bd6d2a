// Turns a kernel's crash into a failure of its simulation, so that the test can report the seed.
#ifndef CUDA_SIMULATOR_TRAPS_H_
#define CUDA_SIMULATOR_TRAPS_H_

#include <functional>

#include "cuda/simulator/simulation.h"

namespace simulator {

/// Returns what `run` does. If that raises a signal such as SIGSEGV, it fails `simulation` instead.
Outcome run_catching_traps(Simulation& simulation, const std::function<Outcome()>& run);

}  // namespace simulator

#endif  // CUDA_SIMULATOR_TRAPS_H_
