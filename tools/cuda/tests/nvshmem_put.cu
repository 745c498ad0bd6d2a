// Needs NVSHMEM's headers to compile and its device library to link.

#include <nvshmem.h>

extern "C" __global__ void put(int* destination, int rank) {
  nvshmem_int_p(destination, nvshmem_my_pe(), rank);
}
