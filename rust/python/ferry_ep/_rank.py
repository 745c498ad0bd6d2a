"""One rank of a group, with torch's memory and streams. `ferry_ep` and `deep_ep` both use it."""

import atexit
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeVar, cast

import torch

from ferry_ep import _native, _torch
from ferry_ep._arena import MIB, Arena, GpuArena, can_lend_on_gpu, gpu_arenas, open_arena
from ferry_ep._bootstrap import Peers
from ferry_ep.errors import ArgumentError, FerryError

Method = TypeVar("Method", bound=Callable[..., Any])

# What dispatch does with rows that hold no token.
UNTOUCHED = _native.Padding.UNTOUCHED
ZERO_GAPS = _native.Padding.ZERO_GAPS
ZERO_ALL = _native.Padding.ZERO_ALL

# How combine groups and orders its sums.
BY_RANK = _native.SumOrder.BY_RANK
BY_SLOT = _native.SumOrder.BY_SLOT
WITHOUT_NODES = _native.SumOrder.WITHOUT_NODES
ONCE = _native.SumOrder.ONCE

# A plan's tables hold rows as int32.
_MOST_ROWS = (1 << 31) - 2

_open: "weakref.WeakSet[Rank]" = weakref.WeakSet()


class Options(NamedTuple):
    """As Rust's `GroupOptions`. `low_latency` has the most tokens, hidden, experts and top-k.

    `expected_bytes` is the most that a rank is said to receive in a call. A small number makes the
    default staging smaller. `allows_mnnvl` is DeepEP's `allow_mnnvl`.
    """

    sms: int | None = None
    arena_bytes: int | None = None
    staging_bytes: int | None = None
    timeout: float | None = None
    low_latency: tuple[int, int, int, int] | None = None
    masking: bool = False
    needs_majority: bool | None = None
    expected_bytes: int | None = None
    allows_mnnvl: bool = True
    element_bytes: int = 2
    is_invariant: bool = False


class PlanRequest(NamedTuple):
    """What a fresh dispatch is planned from, with the options of Rust's `PlanOptions`.

    `alignment` is `None` for a row per token. If the routing is to follow DeepEP's layout tensors
    rather than `topk_idx`, `given` has the tokens per expert and each token's ranks.
    """

    topk_idx: torch.Tensor
    experts: int
    weights: torch.Tensor | None
    alignment: int | None
    max_rows: int | None
    max_tokens: int | None = None
    drops_overflow: bool = False
    keeps_weights: bool = False
    given: tuple[torch.Tensor, torch.Tensor] | None = None


class Rank:
    """Joins a group, and allocates the outputs of its calls.

    `options` is called once, during the rendezvous, so that an error in it reaches the peers.
    """

    def __init__(
        self,
        peers: Peers,
        options: Callable[[], Options],
        device: torch.device | str | None = None,
        lends_on_host: bool = True,
    ) -> None:
        def prepare() -> None:
            self.device, self._options = _resolve(device), options()
            for name in ("sms", "arena_bytes", "staging_bytes"):
                value = getattr(self._options, name)
                if not (value is None or (isinstance(value, int) and 0 <= value < 1 << 63)):
                    raise ArgumentError(f"{name}: {value!r} is not a number from 0 to 2^63")
            timeout = self._options.timeout
            if not (timeout is None or isinstance(timeout, Real)):
                raise ArgumentError(f"timeout: {timeout!r} is not a number of seconds")

        rendezvous = peers.rendezvous(prepare)
        self.rank, self.ranks = peers.rank, peers.size
        self.gpu: int | None = self.device.index if self.device.type == "cuda" else None
        self.allocate = _torch.allocator(self.device)
        # Returns the raw handle of torch's current stream, which is 0 on the CPU.
        self.stream: Callable[[], int] = int
        if self.gpu is not None:
            torch.cuda.init()  # type: ignore[no-untyped-call]
            self.stream = functools.partial(_torch.internals._cuda_getCurrentRawStream, self.gpu)
        gpu_and_stream = None if self.gpu is None else (self.gpu, self.stream())
        borrow = functools.partial(_allocate_in_capture, self.device)
        if self.gpu is not None and not can_lend_on_gpu():
            self._options = self._options._replace(arena_bytes=0)
        held = gpu_arenas()
        self.native = _native.join(rendezvous, self._options, gpu_and_stream, borrow)
        self.release = weakref.finalize(self, self.native.close, 0)
        self.release.atexit = False  # type: ignore[misc]
        self.arena, self._lends_on_host = Arena(), lends_on_host
        self._lent: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._follow_arena()
        del held
        _open.add(self)

    def local_experts(self, experts: int) -> range:
        each, more = divmod(experts, self.ranks)
        first = self.rank * each + min(self.rank, more)
        return range(first, first + each + (self.rank < more))

    def count_local(self, experts: int) -> int:
        """The length of `local_experts`, in arithmetic that a compiler can keep symbolic."""
        return (experts + self.ranks - 1 - self.rank) // self.ranks

    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        return self.allocate((rows, columns), (columns, 1), dtype)

    def vector(self, elements: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return self.allocate((elements,), (1,), dtype)

    def lend(
        self, rows: int, columns: int, dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> torch.Tensor | None:
        if not (rows and columns):
            return None
        strides = strides or (columns, 1)
        tensor = self.arena.take((rows - 1) * strides[0] + (columns - 1) * strides[1] + 1, dtype)
        if tensor is None:
            return None
        self._lent.add(tensor.untyped_storage())
        return tensor.as_strided_((rows, columns), strides)

    def count(
        self, launch: "_native.LaunchConfig", request: PlanRequest
    ) -> tuple[int, _native.Counted | None]:
        """The rows of a fresh dispatch's outputs, and the count that found them, if one had to."""
        rows = request.max_rows
        if rows is None:
            counted = _native.Counted(self.native, launch, request)
            return counted.rows, counted
        # The library checks these too, but only after the outputs have been allocated.
        if not 0 <= rows <= _MOST_ROWS:
            raise ArgumentError(f"the number of rows is {rows}, but must be 0 to {_MOST_ROWS}")
        if request.experts > _MOST_ROWS:
            raise ArgumentError(f"num_experts: {request.experts} is not a number of experts")
        return operator.index(rows), None

    def with_outputs(
        self,
        rows: int,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        lends: bool,
        scale_strides: Sequence[int] | None = None,
    ) -> "_native.Rows":
        """Allocates the output rows and scales of a dispatch, and pairs them with the inputs.

        `lends` allows them to be lent. Small outputs never are, since lending would take longer
        than the copy that it saves.
        """
        columns, output = matrix("x", x), None
        if lends and rows * columns * x.itemsize > MIB:
            output = self.lend(rows, columns, x.dtype)
        lends = output is not None
        if output is None:
            output = self.allocate((rows, columns), (columns, 1), x.dtype)
        if scales is None:
            return x, output, None
        columns = matrix("the scales", scales)
        strides = scale_strides or (columns, 1)
        arrived = self.lend(rows, columns, scales.dtype, strides) if lends else None
        if arrived is None:
            arrived = self.allocate((rows, columns), strides, scales.dtype)
        return x, output, (scales, arrived)

    def local_weights(
        self,
        plan: _native.Plan,
        launch: "_native.LaunchConfig",
        weights: torch.Tensor,
        id_type: torch.dtype,
    ) -> torch.Tensor:
        """For a row per token: `weights`, with 0 in the slots whose experts are elsewhere."""
        ids = self.empty(plan.held, plan.topk, id_type)
        if weights.shape != ids.shape:
            problem = f"its shape is {list(weights.shape)}, but must be {list(ids.shape)}"
            raise ArgumentError(f"topk_weights: {problem}")
        plan.copy(launch, [("topk_idx", ids)])
        return weights.detach().masked_fill(ids < 0, 0)

    def suspend(self) -> None:
        """Gives the group's memory back, with all ranks, unless one of them has a lent tensor."""
        self._await_replays()
        self._forget_resized()
        try:
            self.native.suspend((self.stream(), 0), len(self._lent))
        finally:
            self._follow_arena()

    def resume(self) -> None:
        """Allocates the memory again, with all ranks."""
        self._await_replays()
        held = gpu_arenas()
        try:
            self.native.resume((self.stream(), 0))
        finally:
            self._follow_arena()
            del held

    def close(self) -> None:
        """Waits for this rank's calls, and frees the memory that is not lent.

        It raises the group's fault only if no earlier call has raised it.
        """
        if not self.release.alive:
            return
        is_known = self.native.state().has_reported
        try:
            self.native.synchronize((self.stream(), 0))
            self._await_replays()
        except FerryError:
            if not is_known:
                raise
        finally:
            self.release()
            self._forget_resized()
            self._set_arena(Arena())

    def _forget_resized(self) -> None:
        """Megatron-LM frees a tensor by resizing its storage, which then leaves the arena."""
        for storage in list(self._lent):
            if not self.arena.holds(storage.data_ptr()):
                self._lent.discard(storage)
                vars(storage).pop("arena", None)

    def _await_replays(self) -> None:
        """Waits for the whole GPU if a graph has the group's calls: any stream may replay it."""
        if self.native.is_in_graph() and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(self.device)

    def _follow_arena(self) -> None:
        """Lends from the arena that the group has now. A suspended group has none."""
        lends = self.release.alive and (self.gpu is not None or self._lends_on_host)
        native = self.native.arena() if lends else None
        if native is None or not self.arena.holds(native.address):
            self._set_arena(open_arena(native, self.gpu, self.allocate))

    def _set_arena(self, arena: Arena) -> None:
        was_on_gpu, self.arena = isinstance(self.arena, GpuArena), arena
        if was_on_gpu:
            torch.cuda.empty_cache()


def matrix(name: str, tensor: torch.Tensor) -> int:
    """Checks that `tensor` has two dimensions, and returns its number of columns."""
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"{name}: it is a {type(tensor).__name__}, not a tensor")
    shape = tensor.shape
    if len(shape) != 2:
        raise ArgumentError(f"{name}: its shape is {list(shape)}, but must have two dimensions")
    return shape[1]


def collective(method: Method) -> Method:
    """Marks a method that all ranks call together. If it raises, the peers do not wait for it.

    The method's object must have a `Rank` as `_rank`.
    """

    @functools.wraps(method)
    def guarded(self: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(self, *arguments, **keywords)
        except Exception as error:
            refuse(self._rank, error)
            raise

    return cast(Method, guarded)


def refuse(rank: Rank, error: Exception) -> None:
    """Tells the peers that this rank will not make its call, unless they know of `error`."""
    if not getattr(error, "_peers_know", False):
        error._peers_know = True  # type: ignore[attr-defined]
        rank.native.refuse((rank.stream(), 0))


def _resolve(device: torch.device | str | None) -> torch.device:
    chosen = torch.device(("cuda" if _torch.uses_gpu() else "cpu") if device is None else device)
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda" or not torch.cuda.is_available():
        raise ArgumentError(f"the device: {chosen} is neither the CPU nor a GPU that torch can use")
    return torch.device(
        "cuda", torch.cuda.current_device() if chosen.index is None else chosen.index
    )


def _allocate_in_capture(device: torch.device, size: int) -> torch.Tensor:
    """Allocates one of Ferry's tables while a graph is captured.

    A table may be used on several streams. Recording it on a second stream stops torch from reusing
    its memory before the capture ends.
    """
    tensor = torch.empty(size, dtype=torch.uint8, device=device)
    tensor.record_stream(torch.cuda.default_stream(device))
    return tensor


@atexit.register
def _close_all() -> None:
    for rank in list(_open):
        rank.native.close(2)
