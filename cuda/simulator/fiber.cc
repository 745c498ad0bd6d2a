#include "cuda/simulator/fiber.h"

namespace simulator {

// `swapcontext` would make a system call for every switch. This saves only the registers that the
// System V ABI makes a function preserve.
asm(R"(
  .pushsection .text
  .globl switch_fiber
  .hidden switch_fiber
  .type switch_fiber, @function
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .size switch_fiber, . - switch_fiber
  .popsection
)");

Fiber new_fiber(char* stack_top, void (*body)(), void* r15) {
  // What `switch_fiber` pops, and then the place of the return address of `body`.
  struct Frame {
    void *r15, *r14, *r13, *r12, *rbx, *rbp;
    void (*body)();
    void* return_address;
  };
  Frame* frame = reinterpret_cast<Frame*>(stack_top) - 1;
  *frame = {.r15 = r15, .body = body};
  return frame;
}

}  // namespace simulator
