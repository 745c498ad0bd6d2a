"""The parts of torch that its public API reaches too slowly for a call of a few microseconds."""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ferry_ep.errors import ArgumentError

internals: Any = torch._C

Allocate = Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]

_streams: dict[tuple[int, int], torch.cuda.Stream] = {}

# Twice a huge page, so that the tensor holds a whole one wherever it starts.
_HUGE_BYTES = 4 << 20
_MADV_HUGEPAGE = 14  # Not every build of Python has it in `mmap`.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def uses_gpu() -> bool:
    """Whether the default device is a GPU, as `FERRY_DEVICE` chooses."""
    choice = os.environ.get("FERRY_DEVICE") or "auto"
    if choice not in ("auto", "cuda", "cpu"):
        raise ArgumentError(f'FERRY_DEVICE: "{choice}" is not auto, cuda or cpu')
    return choice == "cuda" or (choice == "auto" and _has_gpu())


_has_gpu = functools.cache(torch.cuda.is_available)


def current_stream(gpu: int) -> torch.cuda.Stream:
    key = (gpu, internals._cuda_getCurrentRawStream(gpu))
    stream = _streams.get(key)
    if stream is None:
        stream = _streams[key] = torch.cuda.current_stream(gpu)
    return stream


def record(stream: torch.cuda.Stream) -> Any:
    """An event for the work that is on `stream` now."""
    event = internals._CudaEventBase()
    event.record(stream)
    return event


def _with_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Asks for huge pages, since faulting in small ones takes longer than filling the tensor."""
    if tensor.nbytes >= _HUGE_BYTES:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        whole = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        # The result is ignored: if Linux refuses, the call is only slower.
        _madvise(tensor.data_ptr() + skipped, whole, _MADV_HUGEPAGE)
    return tensor


def allocator(device: torch.device) -> Allocate:
    """`torch.empty_strided` on `device`. It uses the fast form that compiled graphs call."""

    def public(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    fast: Allocate = getattr(internals._dynamo.guards, f"_empty_strided_{device.type}", public)
    if device.type == "cpu":
        return lambda shape, strides, dtype: _with_huge_pages(fast(shape, strides, dtype))
    gpu, current = device.index, internals._cuda_getDevice

    def on_gpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return (fast if current() == gpu else public)(shape, strides, dtype)

    return on_gpu
