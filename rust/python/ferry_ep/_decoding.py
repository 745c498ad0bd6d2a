"""The low-latency calls of a `Group`, and their operators."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import index
from typing import Any

import torch
from torch import Tensor

from ferry_ep import _native
from ferry_ep._formats import Format, FormatOptions, Layout
from ferry_ep._operator import (
    RANKS,
    Caller,
    PlanOwner,
    fake_allocator,
    fake_handle,
    is_count,
    new_operator,
    or_empty,
    owner_in_group,
)
from ferry_ep._rank import Rank, collective, matrix
from ferry_ep._results import LowLatency, LowLatencyPlan, Packed, Pending, Ready
from ferry_ep._tickets import new_ticket
from ferry_ep._torch import dense_rows

_NO_GRADIENT = "low-latency calls have no gradient, so detach the inputs or use torch.no_grad()"


@dataclass
class _Step(PlanOwner):
    plan: _native.LowLatencyPlan


def _queue_dispatch(
    rank: Rank,
    x: Tensor,
    topk_idx: Tensor,
    experts: int,
    max_tokens: int,
    formats: FormatOptions,
    arrived: Tensor | None = None,
    is_split: bool = False,
) -> tuple[Packed, _native.InFlight | None]:
    matrix("x", x)
    local, capacity = index(rank.count_local(experts)), index(rank.ranks * max_tokens)
    rows, scales, payload = formats.allocate(rank.allocate, x, (local, capacity))
    counts = rank.vector(local)
    plan, in_flight = _native.low_latency_dispatch(
        rank.native,
        (rank.stream(), 0),
        dense_rows(x),
        topk_idx.contiguous(),
        max_tokens=max_tokens,
        experts=experts,
        output=rows,
        extras=formats.with_outputs(scales, payload),
        rows_per_expert=counts,
        source_token=rank.empty(local, capacity, torch.int32),
        source_range=rank.empty(local, rank.ranks, torch.int64),
        expert_load=None,
        wait_ns=None,
        is_split=is_split,
        arrived=arrived,
    )
    handle = new_ticket(_Step(rank, plan), follows_copies=False)
    return Packed(rows, counts, scales, payload, LowLatencyPlan(handle)), in_flight


def _dispatch(
    x: Tensor,
    topk_idx: Tensor,
    experts: int,
    max_tokens: int,
    local_experts: int,
    capacity: int,
    cast: str | None,
    scales: Tensor | None,
    global_scale: Tensor | None,
    scale_layout: str,
    payload: Tensor | None,
    group: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`local_experts` and `capacity` are for a compiler, which needs shapes without the group."""
    formats = FormatOptions(cast, scales, global_scale, scale_layout, payload)
    (rows, counts, scales, payload, plan), _ = _queue_dispatch(
        RANKS[group], x, topk_idx, experts, max_tokens, formats
    )
    return rows, counts, or_empty(scales, x), or_empty(payload, x), plan._handle


def _fake_dispatch(x: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    outer = inputs[3:5]
    rows, scales, payload = FormatOptions(*inputs[5:-1]).allocate(fake_allocator(x), x, outer)
    counts = x.new_empty(outer[0], dtype=torch.int32)
    return rows, counts, or_empty(scales, x), or_empty(payload, x), fake_handle()


def _queue_combine(
    step: _Step,
    x: Tensor,
    weights: Tensor,
    is_fp8: bool,
    ready: Ready | None = None,
    is_split: bool = False,
) -> tuple[Tensor, _native.InFlight | None]:
    output = step.rank.empty(len(weights), x.shape[-1], x.dtype)
    return output, step.plan.combine(
        (step.rank.stream(), 0),
        # A copy would read the rows before they are ready, so gaps are refused instead.
        x.contiguous() if ready is None else x,
        None,
        weights.contiguous(),
        output=output,
        wait_ns=None,
        is_split=is_split,
        is_fp8=is_fp8,
        ready=ready,
    )


def _combine(x: Tensor, weights: Tensor, handle: Tensor, is_fp8: bool, group: int) -> Tensor:
    return _queue_combine(owner_in_group(handle, _Step, group), x, weights, is_fp8)[0]


_dispatch_operator = new_operator("_low_latency_dispatch", _dispatch, _fake_dispatch)
_combine_operator = new_operator(
    "_low_latency_combine",
    _combine,
    lambda x, weights, *_: x.new_empty(weights.shape[0], x.shape[-1]),
)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in tensors)


class Decoding(Caller):
    """The methods of `Group` that need `low_latency`."""

    _room: LowLatency | None

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_experts: int,
        *,
        max_tokens: int | None = None,
        cast: Format | None = None,
        scales: Tensor | None = None,
        global_scale: Tensor | None = None,
        scale_layout: Layout = "rows",
        payload: Tensor | None = None,
        arrived: Tensor | None = None,
    ) -> Packed:
        """A dispatch for decoding. It has fixed shapes, so a CUDA graph can capture it.

        Args:
            x: As in `dispatch`, like all arguments that are not listed here.
            max_tokens: The most tokens that any rank has in this call. All ranks must give the same
                number. By default it is that of the group's `low_latency`.
            arrived: `[local experts]` of int32, which the caller zeroes. An expert's counter
                reaches `capacity + 1` once its rows and their count can be read after an acquire.
                A call that fails may never raise it, so a wait for it needs a deadline.
        """
        formats = FormatOptions(cast, scales, global_scale, scale_layout, payload)
        tokens = self._check_dispatch(x, topk_idx, num_experts, max_tokens, formats)
        if arrived is not None:
            pending = self._dispatch_now(x, topk_idx, num_experts, tokens, formats, arrived, False)
            return pending.wait()
        shape = (self._rank.count_local(num_experts), self.ranks * tokens)
        rows, counts, its_scales, its_payload, handle = _dispatch_operator(
            x,
            topk_idx,
            num_experts,
            tokens,
            *shape,
            cast,
            scales,
            global_scale,
            scale_layout,
            payload,
            self._number,
        )
        return Packed(
            rows,
            counts,
            None if cast is None and scales is None else its_scales,
            None if payload is None else its_payload,
            LowLatencyPlan(handle),
        )

    def low_latency_combine(
        self,
        x: Tensor,
        plan: LowLatencyPlan,
        topk_weights: Tensor,
        *,
        fp8: bool = False,
        ready: Ready | None = None,
    ) -> Tensor:
        """Returns each token's weighted sum, `[tokens, hidden]`, which is rounded once.

        Args:
            x: The experts' results in the shape of `Packed.rows`, of any hidden size.
            plan: The plan of that dispatch.
            topk_weights: `[tokens, topk]`.
            fp8: As in `combine`.
            ready: Sends each row as soon as these counters say that it has been computed. If one
                rank gives them, all must. See `start`.
        """
        weights = self._check_combine(x, plan, topk_weights)
        if ready is not None:
            return self._combine_now(x, plan, weights, fp8, ready, False).wait()
        return _combine_operator(x, weights, plan._handle, bool(fp8), self._number)

    @collective
    def send_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_experts: int,
        *,
        max_tokens: int | None = None,
        cast: Format | None = None,
        scales: Tensor | None = None,
        global_scale: Tensor | None = None,
        scale_layout: Layout = "rows",
        payload: Tensor | None = None,
        arrived: Tensor | None = None,
    ) -> Pending[Packed]:
        """The send half of `low_latency_dispatch`, with all its arguments. `wait` queues the rest.

        Between the halves the rows travel without any SM. Two calls may be between their halves.
        """
        formats = FormatOptions(cast, scales, global_scale, scale_layout, payload)
        tokens = self._check_dispatch(x, topk_idx, num_experts, max_tokens, formats)
        return self._dispatch_now(x, topk_idx, num_experts, tokens, formats, arrived, True)

    def send_combine(
        self,
        x: Tensor,
        plan: LowLatencyPlan,
        topk_weights: Tensor,
        *,
        fp8: bool = False,
        ready: Ready | None = None,
    ) -> Pending[Tensor]:
        """The send half of `low_latency_combine`, as in `send_dispatch`."""
        weights = self._check_combine(x, plan, topk_weights)
        return self._combine_now(x, plan, weights, fp8, ready, True)

    def _check_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        experts: int,
        max_tokens: int | None,
        formats: FormatOptions,
    ) -> int:
        """Returns the most tokens of a rank."""
        if self._room is None:
            self._refuse("the group: it was made without low_latency")
        if not (isinstance(x, Tensor) and isinstance(topk_idx, Tensor)):
            self._refuse("x and topk_idx must be tensors")
        if not is_count(experts, 1) or experts > self._room.num_experts * self.ranks:
            self._refuse(f"num_experts: {experts!r} does not fit {self._room}")
        tokens = self._room.max_tokens if max_tokens is None else max_tokens
        if not is_count(tokens, 1) or tokens > self._room.max_tokens:
            self._refuse(
                f"max_tokens: {tokens!r} is not a number from 1 to {self._room.max_tokens}"
            )
        problem = formats.problem(x)
        if problem is not None:
            self._refuse(problem)
        if _needs_gradient(x, formats.scales, formats.global_scale, formats.payload):
            self._refuse(_NO_GRADIENT)
        return tokens

    def _check_combine(self, x: Tensor, plan: LowLatencyPlan, weights: Tensor) -> Tensor:
        """Returns the weights in float32."""
        if not (
            isinstance(x, Tensor)
            and isinstance(plan, LowLatencyPlan)
            and isinstance(weights, Tensor)
        ):
            self._refuse(
                "a low-latency combine takes a tensor, the plan of its dispatch, and a tensor"
            )
        if _needs_gradient(x, weights):
            self._refuse(_NO_GRADIENT)
        return weights.float()

    @collective
    def _dispatch_now(self, *arguments: Any) -> Pending[Packed]:
        """For what an operator cannot express. It takes the arguments of `_queue_dispatch`."""
        packed, in_flight = _queue_dispatch(self._rank, *arguments)
        return Pending(packed, self._receiver(in_flight))

    @collective
    def _combine_now(
        self,
        x: Tensor,
        plan: LowLatencyPlan,
        weights: Tensor,
        fp8: bool,
        ready: Ready | None,
        is_split: bool,
    ) -> Pending[Tensor]:
        step = owner_in_group(plan._handle, _Step, self._number)
        output, in_flight = _queue_combine(step, x, weights, bool(fp8), ready, is_split)
        return Pending(output, self._receiver(in_flight))

    def _receiver(self, in_flight: _native.InFlight | None) -> Callable[[], None] | None:
        return None if in_flight is None else partial(self._receive, in_flight)

    def _receive(self, in_flight: _native.InFlight) -> None:
        in_flight.receive((self._rank.stream(), 0))
