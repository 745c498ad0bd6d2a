// What the host, the kernels and the ranks of a group agree on: limits, the layout of a window, and
// each kernel's arguments. Rust reads this file through bindgen, and the CPU executor takes the
// same arguments as the GPU does.
//
// It is plain C, and no struct has hidden padding. An address of 0 means "absent". Tensors are
// row-major and dense unless strides are given.
//
// These headers and the kernels use a few words in a fixed sense:
//
// - A token's *source rank* is the rank that it belongs to. Its *expert ranks* are those that have
//   at least one of its top-k experts. Dispatch goes from the first to the second, combine back.
// - A *window* is the memory of a rank that all ranks of its node map. See `abi/window.h`.
// - A tensor is *lent* if it lies in a window, where peers read or write it in place (zero-copy).
//   Any other tensor is *staged*: its rows pass through a buffer in a window.
// - A *staged token* is a token as it travels: its row, its scales and its *payload*, which is a
//   few words of the caller's. See `abi/rows.h`.
// - A *run* of a row is 512 bytes of it: 16 for each lane of a warp.
// - A *packed* row is one that an FP8 combine has cast, run by run. See `PACKED_RUN_BYTES`.
// - A *tile* says which of 32 consecutive tokens go to one rank or node. A *scale tile* is
//   something else: a layout of scales that a GEMM wants. See `Tile` and `Scales::is_tiled`.
// - A rank's *held* tokens or rows are those that it receives in a dispatch.
// - A *channel* is one block of a kernel, which works with the same block of every peer.
// - An *epoch* is the number of a call, from 1. Signals carry it, so they need no reset.
// - A *masked* rank has been dropped from the group, which goes on without it.
// - A *step* is a barrier among the same channel of all ranks of a node, within one call.
// - A kernel's *lean build* leaves out masking and the rarer options, which slow a small call even
//   if they are skipped. Its *full build* has them all. See `kIsFull` in `wait.cuh`.
// - There are six kinds of slot. A *top-k slot* is one of a token's `topk` choices of expert. A
//   *ring slot* holds one chunk of a row in a normal-mode combine. A *low-latency slot* holds the
//   data of one low-latency call. Across nodes, a *wire slot* holds one round's message on one
//   connection, and a *source slot* holds one rank's message in its forwarder's window. An *expert
//   slot* holds one copy of an expert, and is a *spare slot* if it is filled anew for each batch.
#ifndef CUDA_COMMON_ABI_H_
#define CUDA_COMMON_ABI_H_

#include "cuda/common/abi/balance.h"
#include "cuda/common/abi/dense.h"
#include "cuda/common/abi/internode.h"
#include "cuda/common/abi/low_latency.h"
#include "cuda/common/abi/memory.h"
#include "cuda/common/abi/nodes.h"
#include "cuda/common/abi/normal.h"
#include "cuda/common/abi/nvshmem.h"
#include "cuda/common/abi/plan.h"
#include "cuda/common/abi/rows.h"
#include "cuda/common/abi/signature.h"
#include "cuda/common/abi/status.h"
#include "cuda/common/abi/window.h"

#endif  // CUDA_COMMON_ABI_H_
