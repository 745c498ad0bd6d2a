#include "cuda/simulator/traps.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

namespace simulator {
namespace {

/// What the signal handler leaves for the `run_catching_traps` of its host thread.
struct Trap {
  sigjmp_buf resume;
  int signal;
  const void* address;
  const char* instruction;
  /// Register r15, which has the running `Thread` if a fiber trapped.
  const Thread* thread;
};

/// Holds each host thread's `Trap`, since `thread_local` is taken: see block_memory.cc.
pthread_key_t trap_key;
struct sigaction earlier_actions[NSIG];

void handle_signal(int signal, siginfo_t* info, void* context) {
  auto* trap = static_cast<Trap*>(pthread_getspecific(trap_key));
  if (!trap) {
    // No simulation caused it. The instruction traps again, into the earlier handler.
    sigaction(signal, &earlier_actions[signal], nullptr);
    return;
  }
  const greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  trap->signal = signal;
  trap->address = info->si_addr;
  trap->instruction = reinterpret_cast<const char*>(registers[REG_RIP]);
  trap->thread = reinterpret_cast<const Thread*>(registers[REG_R15]);
  siglongjmp(trap->resume, 1);
}

void install_handlers() {
  pthread_key_create(&trap_key, nullptr);
  struct sigaction action = {};
  action.sa_sigaction = handle_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  for (int signal : {SIGSEGV, SIGBUS, SIGFPE}) sigaction(signal, &action, &earlier_actions[signal]);
}

std::string describe_trap(const Simulation& simulation, const Trap& trap) {
  if (!simulation.is_running_fibers()) return "a bulk copy or a put touches unmapped memory";
  const Block& block = trap.thread->warp->block;
  const char* problem = trap.signal == SIGFPE ? "a division by zero"
                        : block.memory.is_past_shared(trap.address)
                            ? "an access past the launch's dynamic shared memory"
                            : "an access to unmapped memory";
  return describe(block) + ", thread " + std::to_string(trap.thread->thread_index.x) + ": " +
         problem + " at " + describe_site(trap.instruction + 1) + ", after " +
         describe_site(trap.thread->site);
}

}  // namespace

Outcome run_catching_traps(Simulation& simulation, const std::function<Outcome()>& run) {
  [[maybe_unused]] static const bool is_installed = (install_handlers(), true);
  Trap trap;
  pthread_setspecific(trap_key, &trap);
  if (sigsetjmp(trap.resume, /*savemask=*/0) != 0) {
    pthread_setspecific(trap_key, nullptr);
    simulation.record_failure(describe_trap(simulation, trap));
    return Outcome::kFailed;
  }
  const Outcome outcome = run();
  pthread_setspecific(trap_key, nullptr);
  return outcome;
}

// Kernels are compiled with `-fsanitize=alignment,bounds`, whose checks call these two functions.
// The sanitizer's own library would end the process.

extern "C" void __ubsan_handle_type_mismatch_v1_abort(void*, void*) {
  this_thread().site = __builtin_return_address(0);
  fail("a misaligned access");
}

extern "C" void __ubsan_handle_out_of_bounds_abort(void*, void*) {
  this_thread().site = __builtin_return_address(0);
  fail("an index past the end of an array");
}

}  // namespace simulator
