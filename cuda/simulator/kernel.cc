// Compiles one build of one kernel for the host, and exports its `simulator::Kernel`.
//
// defs.bzl defines these macros for each row of the table of kernels:
//
//   FERRY_SOURCE        the path of the kernel's .cu file, in quotes
//   FERRY_NAME          the kernel's name, in quotes
//   FERRY_EXPORT        the name under which the library exports this build
//   ferry               a namespace of this build's own, because builds differ in inline functions
//   ferry_<name>(...)   FERRY_ENTRY_POINT(...)
#include <cuda_runtime.h>

#define FERRY_JOIN_EXPANDED(first, second) first##second
#define FERRY_JOIN(first, second) FERRY_JOIN_EXPANDED(first, second)
#define FERRY_ENTRY FERRY_JOIN(FERRY_EXPORT, _entry)

// A `__grid_constant__` parameter exists once for the whole grid. Passed by value, it would be
// copied to the stack of every thread, so the entry point is made to take a reference.
#define FERRY_ENTRY_POINT(parameter) FERRY_ENTRY(const ::ParameterOf<void(parameter)>::Type& args)

template <class Function>
struct ParameterOf;

template <class Parameter>
struct ParameterOf<void(Parameter)> {
  using Type = std::remove_cvref_t<Parameter>;
};

// This turns `extern __shared__ char dynamic_shared[]` into the declaration of a pointer, which is
// itself in the block's static shared memory.
#define dynamic_shared (*dynamic_shared_pointer)

namespace ferry {
__shared__ __align__(128) char dynamic_shared[];
}

#include FERRY_SOURCE

namespace {

using Args = ParameterOf<decltype(ferry::FERRY_ENTRY)>::Type;

void run(const void* args) {
  ferry::dynamic_shared_pointer = reinterpret_cast<char (*)[]>(simulator::dynamic_shared_memory());
  ferry::FERRY_ENTRY(*static_cast<const Args*>(args));
}

template <class Args>
Internode* internode_of(void* args) {
  if constexpr (requires { &Args::internode; }) return &static_cast<Args*>(args)->internode;
  return nullptr;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const simulator::Kernel FERRY_EXPORT = {
    FERRY_NAME, run, sizeof(Args), internode_of<Args>};
