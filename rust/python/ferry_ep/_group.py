"""Ferry's own API for torch."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ferry_ep import _balancing, _ops
from ferry_ep._balancing import MOST_SPARE_SLOTS, Balancing
from ferry_ep._bootstrap import Peers, world
from ferry_ep._decoding import Decoding
from ferry_ep._formats import Format, FormatOptions, Layout
from ferry_ep._operator import is_count
from ferry_ep._rank import Options, Rank
from ferry_ep._results import Dispatched, LowLatency, Pending, Plan
from ferry_ep._torch import current_stream, follow, high_priority_stream, record
from ferry_ep.errors import ArgumentError

T = TypeVar("T")
Arguments = ParamSpec("Arguments")


class Group(Decoding, Balancing):
    """This process's handle to an expert-parallel group.

    As with NCCL, all ranks must make the same calls in the same order.

    Args:
        group: A torch process group or an mpi4py communicator, which is used only during set-up.
            By default it is torch's world. A new process passes the text from `invite` instead.
        device: By default the current GPU, or the CPU if there is none or `FERRY_DEVICE` says so.
        sms: The most SMs that a call takes. By default just enough to reach full bandwidth.
        arena_bytes: Gives the group an arena of its own with this size, the memory for zero-copy
            tensors (see `lend`). By default the groups of a process on one device share an arena of
            `FERRY_ARENA_BYTES`, or 1 GiB.
        staging_bytes: The size of the buffer through which other tensors are copied. It serves any
            number of tokens, and the default suits rows of up to 300 kB.
        timeout: Seconds to wait for a peer. By default `FERRY_TIMEOUT`, or 600.
        masking: Lets the group carry on without a rank that it loses. See `recover`.
        needs_majority: With masking, lets only the larger side go on when the network splits. By
            default `FERRY_NEEDS_MAJORITY`, or off.
        absent: With masking, ranks that are masked until a process is admitted in their place. It
            maps each to another rank of its node, or the first of an absent node to itself. The
            processes of `group` take the other ranks, in order.
        low_latency: Makes room for low-latency calls up to this size.
        invariant: Makes a token's result depend only on its own rows and weights: not on where the
            experts are, the ranks and nodes, the link, the mode, or the rest of the batch. Every
            combine then rounds once, and one without `per_expert` or with `fp8` is refused.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        device: torch.device | str | None = None,
        sms: int | None = None,
        arena_bytes: int | None = None,
        staging_bytes: int | None = None,
        timeout: float | None = None,
        masking: bool = False,
        needs_majority: bool | None = None,
        absent: Mapping[int, int] | None = None,
        low_latency: LowLatency | None = None,
        invariant: bool = False,
    ) -> None:
        def options() -> Options:
            majority = None if needs_majority is None else bool(needs_majority)
            common = Options(
                sms, arena_bytes, staging_bytes, timeout, None, bool(masking), majority
            )
            return _with_room(common._replace(is_invariant=bool(invariant)), low_latency)

        self._register(Rank(Peers(world() if group is None else group, absent), options, device))
        self.device, self._room = self._rank.device, low_latency

    def local_experts(self, num_experts: int) -> range:
        """This rank's experts, out of `num_experts` in the whole group.

        Experts are divided among the ranks evenly and in order. If they do not divide, the first
        ranks have one more each.
        """
        return self._rank.local_experts(num_experts)

    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        num_experts: int,
        *,
        per_expert: bool = True,
        alignment: int = 1,
        max_rows: int | None = None,
        max_tokens: int | None = None,
        drop_overflow: bool = False,
        zero_tail: bool = True,
        cast: Format | None = None,
        scales: Tensor | None = None,
        global_scale: Tensor | None = None,
        scale_layout: Layout = "rows",
        payload: Tensor | None = None,
        spare_slots: int = 0,
    ) -> Dispatched:
        """Sends each token to its experts' ranks. Gradients flow to `x` and the weights.

        Args:
            x: `[tokens, hidden]` of any type.
            topk_idx: `[tokens, topk]` of int32 or int64. Each entry is a slot with the id of an
                expert, or -1 if it is unused.
            topk_weights: `[tokens, topk]`. They travel as float32.
            num_experts: The number of experts in the whole group.
            per_expert: Gives a row for each token and local expert, grouped by expert. Otherwise a
                token has one row on each of its ranks.
            alignment: Each expert's rows begin on a multiple of it.
            max_rows: Makes room for this many rows. The host then does not wait to learn how many
                arrive, so a CUDA graph can capture the call.
            max_tokens: A bound on the tokens that reach this rank, such as the tokens of all ranks
                together. It makes the plan smaller, and needs `max_rows` and `per_expert`.
            drop_overflow: Drops the last rows if more than `max_rows` arrive, instead of ending the
                group. A dropped row adds nothing in `combine`, and `Plan.dropped_rows` counts them.
                It needs `max_tokens`.
            zero_tail: Whether to zero the rows from the last one in use up to `max_rows`. If not,
                they may hold anything, and so may those of the gradient of `combine`'s `x`.
            cast: Casts the rows on their way, as docs/formats.md describes. They then have no
                gradient. FP4 values are packed two to a uint8, and scales of one byte four to an
                int32.
            scales: Instead of a cast, the scales of rows that are cast already: `[tokens, n]` of
                float32 or int32.
            global_scale: One float32 on the group's device, the factor of NVFP4 for this rank's
                tokens. By default it is 1.
            scale_layout: Whether the scales arrive row-major, column-major, or in the swizzled
                tiles of Blackwell's GEMMs, whose rows are rounded up to a multiple of 128.
            payload: `[tokens, n]` with elements of 4 or 8 bytes, and at most 64 bytes for a token,
                such as an adapter's id. It travels beside the row, and has no gradient.
            spare_slots: Evens out each node's load with up to this many copies of busy experts on
                each rank, which follow its own as further local experts. See `fetch_copies`.
        """
        if not is_count(num_experts, 1):
            self._refuse(f"num_experts: {num_experts!r} is not a number of experts")
        if not (isinstance(alignment, int) and is_count(alignment, 1)):
            self._refuse(f"alignment: {alignment!r} is not a positive number")
        if not per_expert and alignment != 1:
            self._refuse(f"alignment: it is {alignment}, but rows are not per expert")
        if max_rows is not None and not is_count(max_rows):
            self._refuse(f"max_rows: {max_rows!r} is not a number of rows")
        if max_tokens is not None and not is_count(max_tokens):
            self._refuse(f"max_tokens: {max_tokens!r} is not a number of tokens")
        if not (is_count(spare_slots) and spare_slots <= MOST_SPARE_SLOTS):
            self._refuse(
                f"spare_slots: {spare_slots!r} is not a number from 0 to {MOST_SPARE_SLOTS}"
            )
        if not (
            isinstance(x, Tensor)
            and isinstance(topk_idx, Tensor)
            and isinstance(topk_weights, Tensor)
        ):
            self._refuse("x, topk_idx and topk_weights must be tensors")
        is_quantised, formats = cast is not None or scales is not None, None
        if (
            is_quantised
            or payload is not None
            or global_scale is not None
            or scale_layout != "rows"
        ):
            formats = FormatOptions(cast, scales, global_scale, scale_layout, payload)
            problem = formats.problem(x)
            if problem is not None:
                self._refuse(problem)

        slots, copies, load = num_experts, None, None
        if spare_slots:
            topk_idx, copies, load = _balancing.balance(
                topk_idx, num_experts, spare_slots, self.ranks, self._number
            )
            slots = self.ranks * ((num_experts + self.ranks - 1) // self.ranks + spare_slots)
        inputs = (
            x,
            topk_idx,
            topk_weights.float(),
            slots,
            self._rank.count_local(slots),
            alignment if per_expert else 0,
            -1 if max_rows is None else max_rows,
            -1 if max_tokens is None else max_tokens,
            bool(drop_overflow),
            bool(zero_tail),
        )
        rows, weights, counts, ids, handle, dropped, *beside = (
            _ops.dispatch(*inputs, self._number)
            if formats is None
            else _ops.dispatch_with(*inputs, *formats, self._number)
        )
        plan = Plan(handle, x.shape[0], dropped if drop_overflow else None, bool(zero_tail))
        plan.copies, plan.load_per_rank = copies, load
        plan._rows, plan._experts = rows.shape[0], num_experts
        if formats is not None:
            plan._scales = beside[0] if is_quantised else None
            plan._payload = None if payload is None else beside[1]
        if spare_slots:
            own = self._rank.count_local(num_experts)
            # A rank with fewer experts than others has an empty slot before its spare ones.
            if own + spare_slots < slots // self.ranks:
                counts = torch.cat([counts[:own], counts[own + 1 :]])
                ids = ids - (ids > own).to(ids.dtype)
        return Dispatched(rows, weights, counts, None if per_expert else ids, plan)

    def dispatch_along(self, x: Tensor, plan: Plan) -> Tensor:
        """Sends a second tensor, `[tokens, n]`, to the rows of `plan`. Gradients flow to it."""
        if not (isinstance(x, Tensor) and isinstance(plan, Plan)):
            self._refuse("dispatch_along takes a tensor, and the plan of a dispatch")
        return _ops.dispatch_again(x, plan._handle, plan._rows, self._number)

    def combine(
        self,
        x: Tensor,
        plan: Plan,
        weights: Tensor | None = None,
        *,
        round_once: bool = False,
        fp8: bool = False,
    ) -> Tensor:
        """Returns the sum of each token's rows, `[tokens, hidden]`. Gradients flow to both tensors.

        Args:
            x: `[rows, hidden]` of bfloat16, float16 or float32, in the order of `Dispatched.rows`.
                Rows that hold no token are ignored.
            plan: The plan of that dispatch. It serves any number of combines.
            weights: `[rows]`, to multiply each row by. If one rank gives them, all must.
            round_once: Sums all of a token's rows in float32 on the token's own rank, and rounds
                only the result. More rows cross the links. If one rank asks for it, all must.
            fp8: Returns rows of bfloat16 or float16 as MXFP8, which is 53% of the bytes. The hidden
                size must be a multiple of 32, from 256. If one rank asks for it, all must.
        """
        if not (
            isinstance(x, Tensor)
            and isinstance(plan, Plan)
            and (weights is None or isinstance(weights, Tensor))
        ):
            self._refuse("combine takes a tensor, the plan of a dispatch, and a tensor or None")
        weights = None if weights is None else weights.float()
        return (_ops.combine_fp8 if fp8 else _ops.combine)(
            x,
            weights,
            plan._handle,
            plan._tokens,
            bool(round_once),
            plan._zeroes_tail,
            self._number,
        )

    def start(
        self, call: Callable[Arguments, T], *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Pending[T]:
        """Makes one of the group's calls on its own stream, beside what the current one does next.

        The call follows all that is on the current stream now. On the CPU, and in compiled code,
        it is made in place.
        """
        if self._rank.gpu is None or torch.compiler.is_compiling():
            return Pending(call(*arguments, **keywords))
        stream, caller = self._stream, current_stream(self._rank.gpu)
        follow(stream, caller)
        with torch.cuda.stream(stream):
            outputs = call(*arguments, **keywords)
        for tensor in _gpu_tensors((*arguments, *keywords.values())):
            tensor.record_stream(stream)
        for tensor in _gpu_tensors(outputs):
            tensor.record_stream(caller)
        return Pending(outputs, functools.partial(_wait, record(stream), self._rank.gpu))

    @functools.cached_property
    def _stream(self) -> Any:
        return high_priority_stream(self.device.index)

    def lend(self, rows: int, hidden: int, dtype: torch.dtype) -> Tensor:
        """Returns an uninitialised zero-copy ("lent") tensor for the experts' output.

        It lies in the arena, where peers can read it in place. That saves a copy in a combine
        without weights that follows a dispatch with `per_expert=False`. Fill it with `out=`, or
        under autograd with an in-place operation such as `addmm_(a, b, beta=0)`.

        If the arena is full, or a graph is being captured or compiled, it is an ordinary tensor.
        """
        tensor = None if torch.compiler.is_compiling() else self._rank.lend(rows, hidden, dtype)
        return (
            torch.empty(rows, hidden, dtype=dtype, device=self.device) if tensor is None else tensor
        )

    def is_lent(self, tensor: Tensor) -> bool:
        """Whether a tensor, which may be any view, lies in the arena."""
        if isinstance(tensor, Tensor):
            tensor = tensor.detach().as_strided((min(tensor.numel(), 1),), (1,))
        return self._rank.native.is_lent(tensor)

    def synchronize(self) -> None:
        """Waits for the current stream, and raises the fault of any call so far."""
        self._rank.native.synchronize((self._rank.stream(), 0))

    def check(self) -> None:
        """Raises the fault of any call or graph replay that has ended, without waiting."""
        self._rank.native.check()

    def recover(self, step: int = 0) -> int:
        """With `masking`, makes the group usable after an error, and returns the least `step`.

        It waits for the other ranks to do the same, and masks those that are lost: they send
        nothing, and a slot that names one of their experts counts as unused. Plans from before the
        recovery are void, and CUDA graphs stay valid.

        The first call after an error recovers by itself. Call this instead if the ranks may have
        failed in different steps of their work: each passes its own `step`, and all repeat from the
        one that is returned.
        """
        if not _is_step(step):
            raise ArgumentError(f"step: {step!r} is not a number from 0 to 2^64")
        return self._rank.native.recover((self._rank.stream(), 0), step)

    def admit(self, step: int = 0) -> list[int]:
        """Admits the processes that were invited and are ready, and returns their ranks.

        All ranks call it together, with the `step` of their work that comes next. The newcomers get
        that as their `first_step`. It never waits for a process to start, and if none is ready it
        changes nothing. Otherwise plans are void as after `recover`, and CUDA graphs stay valid.
        """
        if not _is_step(step):
            self._refuse(f"step: {step!r} is not a number from 0 to 2^64")
        return self._rank.native.admit((self._rank.stream(), 0), step)

    @property
    def first_step(self) -> int:
        """The step at which this process was admitted, or 0 if it has formed the group."""
        return self._rank.native.first_step

    def remove(self, ranks: Iterable[int]) -> None:
        """Lets `ranks` leave in good order. All ranks call it together, those included.

        They are masked as by `recover`, but no call fails. They can then close their groups.
        """
        leaving: list[Any] = list(ranks) if isinstance(ranks, Iterable) else [None]
        if not all(isinstance(rank, int) and 0 <= rank < self.ranks for rank in leaving):
            self._refuse(f"ranks: {ranks!r} is not a list of some of the {self.ranks} ranks")
        self._rank.native.remove((self._rank.stream(), 0), leaving)

    @property
    def masked(self) -> list[int]:
        """The ranks that the group goes on without."""
        return self._rank.native.state().masked

    def close(self) -> None:
        """Waits for this rank's calls, leaves the group, and gives its memory back.

        Lent tensors stay valid, and plans are refused. Garbage collection does not wait.
        """
        self._rank.close()


def _with_room(options: Options, room: LowLatency | None) -> Options:
    if room is None:
        return options
    if not (
        isinstance(room, LowLatency)
        and all(is_count(size, 1) for size in room[:4])
        and isinstance(room.dtype, torch.dtype)
    ):
        raise ArgumentError(
            f"low_latency: {room!r} is no LowLatency with positive sizes and a dtype"
        )
    return options._replace(low_latency=room[:4], element_bytes=max(room.dtype.itemsize, 2))


def _gpu_tensors(value: object) -> Iterator[Tensor]:
    """Those in the arguments or the results of a call."""
    if isinstance(value, Tensor) and value.is_cuda:
        yield value
    elif isinstance(value, tuple | list | Plan):
        for each in vars(value).values() if isinstance(value, Plan) else value:
            yield from _gpu_tensors(each)


def _wait(event: Any, gpu: int) -> None:
    event.wait(current_stream(gpu))


def _is_step(step: object) -> bool:
    return isinstance(step, int) and 0 <= step < 1 << 64
