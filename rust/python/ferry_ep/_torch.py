"""The parts of torch that its public API does not reach, or too slowly for a call of microseconds.

`PRIVATE` lists every private name of torch's that Ferry uses, and all other code gets them from
`internals`. A release of torch that lacks one loses only what that name's row says.
"""

import ctypes
import functools
import mmap
import operator
import os
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ferry_ep.errors import ArgumentError

Allocate = Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]


class Private(NamedTuple):
    """A private name below `torch`, what is lost without it, and what then takes its place.

    `device` is the one type of device that needs the name, if the other does not.
    """

    path: str
    loss: str
    stand_in: Any = None
    device: str | None = None


_SLOWER = "calls take more time on the host"
LENDING = "no tensor is zero-copy"
FRAME_RULES = "asynchronous calls do not overlap with other work, unless FERRY_OVERLAP=on"
WRITE_COUNTS = "each use of an EPHandle compares its tensors, for which the host waits"
DEVICE_ASSERTS = "a graph cannot capture a call along an edited EPHandle"
COPIES = "a copy of a handle works only while the original lives"
SIDE_EFFECTS = "torch.compile breaks its graph at each call of a Group"


def _raw_stream(gpu: int) -> int:
    return int(torch.cuda.current_stream(gpu).cuda_stream)


def _any_requires_grad(*values: object) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


PRIVATE = (
    Private("_C._cuda_getCurrentRawStream", _SLOWER, _raw_stream, "cuda"),
    Private("_C._cuda_getDevice", _SLOWER, torch.cuda.current_device, "cuda"),
    Private(
        "_C._cuda_isCurrentStreamCapturing", _SLOWER, torch.cuda.is_current_stream_capturing, "cuda"
    ),
    Private("_C._CudaEventBase", _SLOWER, torch.cuda.Event, "cuda"),
    Private("_C._dynamo.guards._empty_strided_cpu", _SLOWER, None, "cpu"),
    Private("_C._dynamo.guards._empty_strided_cuda", _SLOWER, None, "cuda"),
    Private("_C._InferenceMode", _SLOWER, torch.inference_mode),
    Private("_C._any_requires_grad", _SLOWER, _any_requires_grad),
    # Without either of these two, every call of a `Group` goes through torch's dispatcher.
    Private("_C._len_torch_dispatch_stack", _SLOWER, lambda: 1),
    Private("_C._are_functorch_transforms_active", _SLOWER, lambda: True),
    # The extension looks for this one itself.
    Private("Tensor.__dlpack_c_exchange_api__", _SLOWER),
    Private("_C._cuda_customAllocator", LENDING, None, "cuda"),
    Private("_C._cuda_beginAllocateCurrentThreadToPool", LENDING, None, "cuda"),
    Private("_C._cuda_endAllocateToPool", LENDING, None, "cuda"),
    Private("_C._cuda_releasePool", LENDING, None, "cuda"),
    Private("_C._dynamo.eval_frame.set_code_exec_strategy", FRAME_RULES),
    Private("_C._dynamo.eval_frame._FrameExecStrategy", FRAME_RULES),
    Private("_C._dynamo.eval_frame._FrameAction.SKIP", FRAME_RULES),
    Private("_C._dynamo.eval_frame._FrameAction.RUN_ONLY", FRAME_RULES),
    Private("_C._dynamo.eval_frame.get_eval_frame_callback", FRAME_RULES),
    Private("_C.DisableTorchFunctionSubclass", COPIES),
    Private("_C._autograd._top_saved_tensors_default_hooks", _SLOWER, lambda _: True),
    Private("_C.TensorBase._version", WRITE_COUNTS),
    Private("_assert_async", DEVICE_ASSERTS, None, "cuda"),
    Private("fx.node.has_side_effect", SIDE_EFFECTS),
)

# Each row's object or its stand-in, under the last part of its path. Without either, it is absent.
internals: Any = types.SimpleNamespace()
_missing: list[Private] = []

for _row in PRIVATE:
    try:
        _found = operator.attrgetter(_row.path)(torch)
    except AttributeError:
        _found = _row.stand_in
        _missing.append(_row)
    if _found is not None:
        setattr(internals, _row.path.rpartition(".")[2], _found)


def has(feature: str) -> bool:
    """Whether torch has every name that a feature, such as `LENDING`, needs."""
    return all(row.loss != feature for row in _missing)


@functools.cache
def _warn_of_losses(device: str) -> None:
    rows = [row for row in _missing if row.device in (None, device)]
    for loss in dict.fromkeys(row.loss for row in rows):
        names = ", ".join(f"torch.{row.path}" for row in rows if row.loss == loss)
        message = f"torch {torch.__version__} lacks {names}, so in Ferry {loss}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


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


def dense(tensor: Any) -> Any:
    """`tensor` in the row-major form that kernels read. The extension refuses what is no tensor."""
    try:
        return tensor.contiguous()
    except AttributeError:
        return tensor


def dense_rows(rows: Any) -> Any:
    """As `dense`, for rows of any type: a view of complex numbers may only be marked conjugate."""
    try:
        return (rows.resolve_conj() if rows.is_conj() else rows).contiguous()
    except AttributeError:
        return rows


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


def follow(stream: torch.cuda.Stream, other: torch.cuda.Stream) -> None:
    """Makes `stream` wait for what is on `other` now."""
    record(other).wait(stream)


def high_priority_stream(gpu: int) -> Any:
    """A stream for communication, whose kernels get free SMs before those of other streams."""
    # The driver clamps a priority to its range.
    return torch.cuda.Stream(gpu, priority=-100)  # type: ignore[no-untyped-call]


def _with_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Asks for huge pages, since faulting in small ones takes longer than filling the tensor."""
    if tensor.nbytes >= _HUGE_BYTES:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        whole = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        # The result is ignored: if Linux refuses, the call is only slower.
        _madvise(tensor.data_ptr() + skipped, whole, _MADV_HUGEPAGE)
    return tensor


def allocator(device: torch.device) -> Allocate:
    """What allocates a group's outputs on `device`.

    Every group asks for one at set-up, so this also warns of what torch lacks for the device.
    """
    _warn_of_losses(device.type)
    plain = plain_allocator(device)
    if device.type == "cpu":
        return lambda shape, strides, dtype: _with_huge_pages(plain(shape, strides, dtype))
    return plain


def plain_allocator(device: torch.device) -> Allocate:
    """`torch.empty_strided` on `device`. It uses the fast form that compiled graphs call.

    That takes only Python's own `int`, so pass a caller's sizes through `operator.index`.
    """

    def public(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    fast: Allocate = getattr(internals, f"_empty_strided_{device.type}", public)
    if device.type == "cpu":
        return fast
    gpu, current = device.index, internals._cuda_getDevice

    def on_gpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return (fast if current() == gpu else public)(shape, strides, dtype)

    return on_gpu
