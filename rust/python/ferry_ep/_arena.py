"""Lends torch tensors from the arena, the memory that a rank's peers read and write in place.

The groups of a process may share an arena. It lasts for as long as one of them is neither suspended
nor closed, or a tensor that was lent from it lives.
"""

import ctypes
import functools
import threading
import weakref
from typing import Any

import torch

from ferry_ep import _native
from ferry_ep._torch import LENDING, Allocate, current_stream, has, internals

MIB = 1 << 20

# The arenas that are in use on GPUs, by address.
_on_gpus: "weakref.WeakValueDictionary[int, GpuArena]" = weakref.WeakValueDictionary()
_opening = threading.Lock()


class Arena:
    """The base of the arenas. It lends nothing, and so also serves where lending is impossible."""

    def take(self, elements: int, dtype: torch.dtype) -> torch.Tensor | None:
        """A vector of at least `elements`, or `None` if lending is impossible or unsafe now."""
        return None

    def holds(self, address: int) -> bool:
        """Whether `address` lies in the arena."""
        return False


class _Lending(Arena):
    def __init__(self, native: _native.Arena) -> None:
        self._native = native

    def holds(self, address: int) -> bool:
        return 0 <= address - self._native.address < self._native.bytes


def open_arena(native: _native.Arena | None, gpu: int | None, allocate: Allocate) -> Arena:
    """What lends from `native`. On a GPU, all groups that share `native` get the same object."""
    if native is None:
        return Arena()
    if gpu is None:
        return HostArena(native)
    with _opening:
        if not GpuArena.is_possible(native, gpu):
            return Arena()
        arena = _on_gpus.get(native.address)
        if arena is None:
            arena = _on_gpus[native.address] = GpuArena(native, gpu, allocate)
        return arena


def gpu_arenas() -> list["GpuArena"]:
    """The arenas that a group may come to share.

    Hold them while it joins or resumes. One that was dropped before `open_arena` would leave the
    group with memory that torch's retired pool still occupies.
    """
    return list(_on_gpus.values())


def can_lend_on_gpu() -> bool:
    """Whether this torch, with its present allocator, has the pools that a `GpuArena` needs."""
    # Earlier releases lack the private calls, or give them other meanings.
    return (
        tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 11)
        and has(LENDING)
        and torch.cuda.get_allocator_backend() == "native"
    )


class _Memory(ctypes.Array[ctypes.c_char]):
    """A buffer for `torch.frombuffer` that is long enough for any block, and keeps it alive."""

    _type_ = ctypes.c_char
    _length_ = 1 << 47
    block: _native.Block


class HostArena(_Lending):
    """Lends on the CPU, where each tensor is a block of its own from Ferry's allocator."""

    def take(self, elements: int, dtype: torch.dtype) -> torch.Tensor | None:
        block = self._native.take(elements * dtype.itemsize)
        if block is None or not self._native.is_safe():
            return None
        memory = _Memory.from_address(block.address)
        memory.block = block
        return torch.frombuffer(memory, dtype=dtype, count=elements)


@functools.cache
def _idle_stream(gpu: int) -> Any:
    return torch.cuda.ExternalStream(_native.private_stream(gpu), gpu)  # type: ignore[no-untyped-call]


class GpuArena(_Lending):
    """Lends on a GPU, through a private memory pool of torch's whose only segment is the arena.

    torch lets a segment serve only the stream that first allocated from it. So all allocations are
    made on an idle stream, and each tensor is then recorded on the stream that asked for it. torch
    reuses such a block only once all work on it has ended, so any stream may have it next.
    """

    # torch serves requests up to this size from separate, small segments, and never from the arena.
    SMALL = MIB
    # torch rounds a segment up to a multiple of this, and to 20 MiB for a request under 10 MiB.
    GRAIN = 2 * MIB

    def __init__(self, native: _native.Arena, gpu: int, allocate: Allocate) -> None:
        super().__init__(native)
        self._gpu, self._allocate, self._lock = gpu, allocate, threading.Lock()
        self._home = _idle_stream(gpu)
        self._allocator = internals._cuda_customAllocator(*_native.SEGMENT_FUNCTIONS)
        with torch.cuda.device(gpu):
            self._pool: Any = torch.cuda.MemPool(self._allocator)
        # The pool's destructor aborts the process if it runs inside a capture or another pool.
        # This leaks a reference, so that it never runs.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._pool, self._allocator)))
        self._id = self._pool.id
        weakref.finalize(self, _retire, native, gpu, self._id).atexit = False  # type: ignore[misc]
        # A lower bound on the size of the largest free block.
        self._room = 0
        size = native.bytes // self.GRAIN * self.GRAIN
        block = native.take(size)
        if block is not None:
            block.offer(True)
            self._in_pool(size, torch.uint8)
            block.offer(False)

    @classmethod
    def is_possible(cls, native: _native.Arena, gpu: int) -> bool:
        if not can_lend_on_gpu() or native.bytes < 10 * cls.GRAIN:
            return False
        # torch does not split a segment above this size, so one tensor would take the whole arena.
        limit = torch.cuda.memory_stats(gpu).get("max_split_size", -1)
        return not 0 < limit <= native.bytes and not torch.cuda.is_current_stream_capturing()

    def take(self, elements: int, dtype: torch.dtype) -> torch.Tensor | None:
        # A graph would go on using the block after its tensor is dropped.
        if internals._cuda_isCurrentStreamCapturing():
            return None
        elements = max(elements, 2 * self.SMALL // dtype.itemsize)
        # torch does not split off a small remainder, so the block may be larger than is asked.
        size = elements * dtype.itemsize + 2 * self.SMALL
        with self._lock:
            # Check first, since torch reports a failed allocation to its out-of-memory observers.
            if size > self._room:
                self._room = self._largest_free_block()
            if size > self._room:
                return None
            self._room -= size
            tensor = self._in_pool(elements, dtype)
        # This comes last, since the block may be the output of a call that has only just failed.
        if tensor is None or not self._native.is_safe():
            return None
        tensor.record_stream(current_stream(self._gpu))
        # The tensor keeps the pool open for later groups, which then need no second arena.
        tensor.untyped_storage().arena = self  # type: ignore[attr-defined]
        return tensor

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


def _retire(native: _native.Arena, gpu: int, pool: tuple[int, int]) -> None:
    """Lets torch give the arena back, when it next empties its cache or runs out of memory."""
    native.withdraw()
    internals._cuda_releasePool(gpu, pool)
