"""Lends torch tensors from the arena, the memory that a rank's peers read and write in place."""

import ctypes
import functools
import threading
from typing import Any

import torch

from ferry_ep import _native
from ferry_ep._torch import LENDING, Allocate, current_stream, has, internals

MIB = 1 << 20


class Arena:
    """The base of the arenas. It lends nothing, and so also serves where lending is impossible."""

    def take(self, elements: int, dtype: torch.dtype) -> torch.Tensor | None:
        """A vector of at least `elements`, or `None` if lending is impossible or unsafe now."""
        return None

    def retire(self) -> None:
        """Stops lending. The tensors that are lent already stay valid."""


class _Memory(ctypes.Array[ctypes.c_char]):
    """A buffer for `torch.frombuffer` that is long enough for any block, and keeps it alive."""

    _type_ = ctypes.c_char
    _length_ = 1 << 47
    block: _native.Block


class HostArena(Arena):
    """Lends on the CPU, where each tensor is a block of its own from Ferry's allocator."""

    def __init__(self, native: _native.NativeGroup) -> None:
        self._native_group = native

    def take(self, elements: int, dtype: torch.dtype) -> torch.Tensor | None:
        block = self._native_group.lend(elements * dtype.itemsize)
        if block is None:
            return None
        memory = _Memory.from_address(block.address)
        memory.block = block
        return torch.frombuffer(memory, dtype=dtype, count=elements)


@functools.cache
def _idle_stream(gpu: int) -> Any:
    return torch.cuda.ExternalStream(_native.private_stream(gpu), gpu)  # type: ignore[no-untyped-call]


class GpuArena(Arena):
    """Lends on a GPU, through a private memory pool of torch's whose only segment is the arena.

    torch lets a segment serve only the stream that first allocated from it. So all allocations are
    made on an idle stream, and each tensor is then recorded on the stream that asked for it. torch
    reuses such a block only once all work on it has ended, so any stream may have it next.
    """

    # torch serves requests up to this size from separate, small segments, and never from the arena.
    SMALL = MIB
    # torch rounds a segment up to a multiple of this, and to 20 MiB for a request under 10 MiB.
    GRAIN = 2 * MIB

    def __init__(self, native: _native.NativeGroup, gpu: int, allocate: Allocate) -> None:
        self._gpu, self._allocate, self._lock = gpu, allocate, threading.Lock()
        self._home = _idle_stream(gpu)
        self._allocator = internals._cuda_customAllocator(*_native.SEGMENT_FUNCTIONS)
        with torch.cuda.device(gpu):
            self._pool: Any = torch.cuda.MemPool(self._allocator)
        # The pool's destructor aborts the process if it runs inside a capture or another pool.
        # This leaks a reference, so that it never runs.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._pool, self._allocator)))
        self._id = self._pool.id
        # A lower bound on the size of the largest free block.
        self._room = 0
        size = native.arena_bytes // self.GRAIN * self.GRAIN
        block = native.lend(size)
        if block is not None:
            block.offer(True)
            self._in_pool(size, torch.uint8)
            block.offer(False)

    @classmethod
    def is_possible(cls, native: _native.NativeGroup, gpu: int) -> bool:
        # Pools are reached through private calls, which earlier releases lack or spell otherwise.
        if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11) or not has(LENDING):
            return False
        if torch.cuda.get_allocator_backend() != "native" or native.arena_bytes < 10 * cls.GRAIN:
            return False
        # torch does not split a segment above this size, so one tensor would take the whole arena.
        limit = torch.cuda.memory_stats(gpu).get("max_split_size", -1)
        return not 0 < limit <= native.arena_bytes and not torch.cuda.is_current_stream_capturing()

    def take(self, elements: int, dtype: torch.dtype) -> torch.Tensor | None:
        # A graph would go on using the block after its tensor is dropped.
        if internals._cuda_isCurrentStreamCapturing():
            return None
        elements = max(elements, 2 * self.SMALL // dtype.itemsize)
        # torch does not split off a small remainder, so the block may be larger than is asked.
        size = elements * dtype.itemsize + 2 * self.SMALL
        with self._lock:
            if self._pool is None:
                return None
            # Check first, since torch reports a failed allocation to its out-of-memory observers.
            if size > self._room:
                self._room = self._largest_free_block()
            if size > self._room:
                return None
            self._room -= size
            tensor = self._in_pool(elements, dtype)
        if tensor is not None:
            tensor.record_stream(current_stream(self._gpu))
        return tensor

    def retire(self) -> None:
        with self._lock:
            if self._pool is not None:
                self._pool = None
                internals._cuda_releasePool(self._gpu, self._id)

    def _largest_free_block(self) -> int:
        # torch looks at which recorded work has ended only when it allocates outside a pool.
        self._allocate((1,), (1,), torch.uint8)
        segments = self._pool.snapshot(include_traces=False)
        blocks = (block for segment in segments for block in segment["blocks"])
        return max((block["size"] for block in blocks if block["state"] == "inactive"), default=0)

    def _in_pool(self, elements: int, dtype: torch.dtype) -> torch.Tensor | None:
        gpu, caller = self._gpu, current_stream(self._gpu)
        if internals._cuda_getDevice() != gpu:
            with torch.cuda.device(gpu):
                return self._in_pool(elements, dtype)
        torch.cuda.set_stream(self._home)
        internals._cuda_beginAllocateCurrentThreadToPool(gpu, self._id)
        try:
            return self._allocate((elements,), (1,), dtype)
        except torch.OutOfMemoryError:
            # One of the allocator's settings has rounded the size up, beyond what is free.
            return None
        finally:
            internals._cuda_endAllocateToPool(gpu, self._id)
            internals._cuda_releasePool(gpu, self._id)
            torch.cuda.set_stream(caller)
