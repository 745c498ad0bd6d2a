// Where the simulator's shared library lies in memory.
#ifndef CUDA_SIMULATOR_LIBRARY_H_
#define CUDA_SIMULATOR_LIBRARY_H_

#include <elf.h>

/// The library's own ELF header, which the linker defines.
extern "C" [[gnu::visibility("hidden")]] const Elf64_Ehdr __ehdr_start;

namespace simulator {

inline const char* library_start() { return reinterpret_cast<const char*>(&__ehdr_start); }

}  // namespace simulator

#endif  // CUDA_SIMULATOR_LIBRARY_H_
