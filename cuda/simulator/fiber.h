// Fibers: stacks between which one host thread switches. Each GPU thread is one. x86-64 only.
#ifndef CUDA_SIMULATOR_FIBER_H_
#define CUDA_SIMULATOR_FIBER_H_

namespace simulator {

/// A stack that is not running: its stack pointer, above which its registers are saved.
using Fiber = void*;

/// Returns a fiber that will call `body` with `r15` in that register. `body` must not return.
Fiber new_fiber(char* stack_top, void (*body)(), void* r15);

/// Suspends the running stack into `*from`, and resumes `to`.
extern "C" void switch_fiber(Fiber* from, Fiber to);

}  // namespace simulator

#endif  // CUDA_SIMULATOR_FIBER_H_
