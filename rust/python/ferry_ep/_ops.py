"""Normal dispatch and combine as custom operators, each of which is the other's gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import index
from typing import Any

import torch
from torch import Tensor

from ferry_ep import _native
from ferry_ep._formats import FormatOptions
from ferry_ep._operator import (
    RANKS,
    PlanOwner,
    fake_allocator,
    fake_handle,
    new_operator,
    or_empty,
    owner_in_group,
)
from ferry_ep._rank import BY_RANK, ONCE, ZERO_ALL, ZERO_GAPS, PlanRequest, matrix
from ferry_ep._tickets import new_ticket
from ferry_ep._torch import dense_rows


@dataclass
class _Route(PlanOwner):
    """What a handle stands for."""

    plan: _native.Plan
    per_expert: bool
    id_type: torch.dtype
    padding: _native.Padding
    local_experts: int


def _dispatch(
    x: Tensor,
    topk_idx: Tensor,
    weights: Tensor,
    experts: int,
    local_experts: int,
    alignment: int,
    max_rows: int,
    max_tokens: int,
    drops_overflow: bool,
    zeroes_tail: bool,
    group: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """An `alignment` of 0 gives a row per token. `max_rows` and `max_tokens` are -1 if not given.

    A compiler's cache outlives the group, so every shape must follow from the arguments alone.
    That is why `local_experts` is one of them.
    """
    sizes = (experts, local_experts, alignment, max_rows, max_tokens, drops_overflow, zeroes_tail)
    return _plan_and_dispatch(x, topk_idx, weights, sizes, None, group)[:6]


def _dispatch_with(
    x: Tensor,
    topk_idx: Tensor,
    weights: Tensor,
    experts: int,
    local_experts: int,
    alignment: int,
    max_rows: int,
    max_tokens: int,
    drops_overflow: bool,
    zeroes_tail: bool,
    cast: str | None,
    scales: Tensor | None,
    global_scale: Tensor | None,
    scale_layout: str,
    payload: Tensor | None,
    group: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`_dispatch` with the fields of `FormatOptions`. It also returns the scales and payload."""
    sizes = (experts, local_experts, alignment, max_rows, max_tokens, drops_overflow, zeroes_tail)
    formats = FormatOptions(cast, scales, global_scale, scale_layout, payload)
    results = _plan_and_dispatch(x, topk_idx, weights, sizes, formats, group)
    return *results[:6], or_empty(results[6], x), or_empty(results[7], x)


def _plan_and_dispatch(
    x: Tensor,
    topk_idx: Tensor,
    weights: Tensor,
    sizes: tuple[int, int, int, int, int, bool, bool],
    formats: FormatOptions | None,
    group: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    experts, local_experts, alignment, max_rows, max_tokens, drops_overflow, zeroes_tail = sizes
    rank, scales, payload, extras = RANKS[group], None, None, None
    launch = (rank.stream(), 0)
    request = PlanRequest(
        topk_idx.contiguous(),
        experts,
        weights.contiguous(),
        alignment or None,
        None if max_rows < 0 else max_rows,
        None if max_tokens < 0 else max_tokens,
        drops_overflow,
    )
    topk, padding = matrix("topk_idx", topk_idx), ZERO_ALL if zeroes_tail else ZERO_GAPS
    rows, counted = rank.count(launch, request)
    if formats is None:
        moved = rank.with_outputs(rows, dense_rows(x), None, not alignment)
    else:
        matrix("x", x)
        output, scales, payload = formats.allocate(rank.allocate, x, (rows,))
        moved, extras = (dense_rows(x), output, None), formats.with_outputs(scales, payload)
    counts, dropped = rank.vector(index(local_experts)), rank.vector(int(drops_overflow))
    ids = rank.empty(0 if alignment else rows, topk, topk_idx.dtype)
    weights = (
        rank.vector(rows, torch.float32) if alignment else rank.empty(rows, topk, torch.float32)
    )
    plan = _native.Plan(
        rank.native,
        launch,
        request,
        counted,
        moved,
        padding,
        topk_idx=None if alignment else ids,
        rows_per_expert=counts,
        weights=weights,
        extras=extras,
    )
    if drops_overflow:
        plan.copy(launch, [("dropped_rows", dropped)])
    route = _Route(rank, plan, alignment > 0, topk_idx.dtype, padding, local_experts)
    handle = new_ticket(route, follows_copies=False)
    return moved[1], weights, counts, ids, handle, dropped, scales, payload


def _fake_dispatch(*inputs: Any) -> tuple[Tensor, ...]:
    """Empty tensors in the shapes of `_dispatch`'s results, for a compiler to trace."""
    x, topk_idx, weights, _, local_experts, alignment, max_rows, _, drops_overflow = inputs[:9]
    rows: Any = torch.library.get_ctx().new_dynamic_size() if max_rows < 0 else max_rows
    topk, formats = topk_idx.shape[1], inputs[10:-1]
    output, scales, payload = FormatOptions(*formats).allocate(fake_allocator(x), x, (rows,))
    return (
        output,
        weights.new_empty((rows,) if alignment else (rows, topk)),
        x.new_empty(local_experts, dtype=torch.int32),
        topk_idx.new_empty(0 if alignment else rows, topk),
        fake_handle(),
        x.new_empty(int(drops_overflow), dtype=torch.int32),
        *((or_empty(scales, x), or_empty(payload, x)) if formats else ()),
    )


# The handle does not go through `save_for_backward`, since offloading it would free nothing.
def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.handle, ctx.tokens, ctx.slots = output[4], inputs[0].shape[0], inputs[2].shape
    ctx.dtype, ctx.group, ctx.inputs = inputs[0].dtype, inputs[-1], len(inputs)
    if len(output) > 6:
        formats = FormatOptions(*inputs[10:-1])
        is_quantised = formats.cast is not None or formats.scales is not None
        ctx.dtype = torch.uint8 if is_quantised else ctx.dtype
        ctx.mark_non_differentiable(*output[6:], *output[: int(is_quantised)])


def _dispatch_backward(ctx: Any, rows: Tensor, weights: Tensor, *_: Any) -> tuple[Any, ...]:
    # Both calls are collective, so they run even if this rank needs neither gradient.
    for_x = None
    if ctx.dtype in (torch.bfloat16, torch.float16, torch.float32):
        for_x = _sum_rows(rows, ctx.handle, ctx.tokens, ctx.group)
    elif ctx.dtype.is_floating_point:
        for_x = _sum_rows(rows.float(), ctx.handle, ctx.tokens, ctx.group).to(ctx.dtype)
    for_weights = move_weights(weights, ctx.handle, ctx.slots, True, ctx.group)
    return for_x, None, for_weights, *[None] * (ctx.inputs - 3)


def _sum_rows(rows: Tensor, handle: Tensor, tokens: int, group: int) -> Tensor:
    """The gradient of a dispatch of rows."""
    return combine(rows, None, handle, tokens, False, True, group)


def _combine_operator(name: str, is_fp8: bool) -> Callable[..., Tensor]:
    """An FP8 combine has the gradient of an exact one."""

    def run(
        x: Tensor,
        weights: Tensor | None,
        handle: Tensor,
        tokens: int,
        rounds_once: bool,
        zeroes_tail: bool,
        group: int,
    ) -> Tensor:
        """`zeroes_tail` repeats the dispatch's, since a compiler cannot look into a handle."""
        route = owner_in_group(handle, _Route, group)
        output = route.rank.empty(tokens, matrix("x", x), x.dtype)
        weights = None if weights is None else weights.contiguous()
        launch, order = (route.rank.stream(), 0), ONCE if rounds_once else BY_RANK
        route.plan.combine(launch, x.contiguous(), output, weights, (), order, None, is_fp8)
        return output

    def fake(x: Tensor, weights: Tensor | None, handle: Tensor, tokens: int, *_: Any) -> Tensor:
        return x.new_empty(tokens, x.shape[1])

    return new_operator(name, run, fake, _save_combine, _combine_backward)


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, ctx.handle, _, _, ctx.zeroes_tail, ctx.group = inputs
    ctx.rows = x.shape[0]
    ctx.save_for_backward(x if weights is not None and weights.requires_grad else None, weights)


def _combine_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    x, weights = ctx.saved_tensors
    rows, for_weights = dispatch_again(gradient, ctx.handle, ctx.rows, ctx.group), None
    if weights is None:
        return rows, *[None] * 6
    # A tail that is not zeroed may hold anything, and none of it may reach a weight's gradient.
    is_used = None
    if not ctx.zeroes_tail:
        is_used = used_rows(weights.detach(), ctx.handle, ctx.group)
        weights = torch.where(is_used, weights, 0)
    if x is not None:
        # Rows that hold no token get zeros here, and may have NaN in `x`.
        x = torch.where((rows != 0) | x.isfinite(), x, 0)
        for_weights = (rows.float() * x.float()).sum(1).view_as(weights)
        if is_used is not None:
            for_weights = torch.where(is_used, for_weights, 0)
    return (rows * weights.reshape(-1, 1)).to(rows.dtype), for_weights, *[None] * 5


def _used_rows(weights: Tensor, handle: Tensor, group: int) -> Tensor:
    """Whether each row comes before the tail, in the shape of `weights`."""
    route = owner_in_group(handle, _Route, group)
    rank, table = route.rank, "expert_begin" if route.per_expert else "source_end"
    ends = rank.vector(route.local_experts + 1 if route.per_expert else rank.ranks)
    route.plan.copy((rank.stream(), 0), [(table, ends)])
    return (torch.arange(len(weights), device=rank.device) < ends[-1]).view(weights.shape)


def _dispatch_again(x: Tensor, handle: Tensor, rows: int, group: int) -> Tensor:
    route = owner_in_group(handle, _Route, group)
    moved = route.rank.with_outputs(route.plan.rows, dense_rows(x), None, not route.per_expert)
    route.plan.dispatch((route.rank.stream(), 0), moved, route.padding)
    return moved[1]


def _move_weights(
    weights: Tensor, handle: Tensor, shape: Sequence[int], is_back: bool, group: int
) -> Tensor:
    route, weights = owner_in_group(handle, _Route, group), weights.contiguous()
    launch = (route.rank.stream(), 0)
    if is_back and not route.per_expert:
        weights = route.rank.local_weights(route.plan, launch, weights, route.id_type)
    output = weights.new_empty(tuple(shape))
    route.plan.move_weights(launch, weights, output, is_back)
    return output


def _move_weights_backward(ctx: Any, weights: Tensor) -> tuple[Any, ...]:
    return move_weights(weights, ctx.handle, ctx.shape, not ctx.is_back, ctx.group), *[None] * 4


def _save_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.handle, ctx.shape = inputs[1], inputs[0].shape
    ctx.is_back, ctx.group = inputs[-2:]


dispatch = new_operator("dispatch", _dispatch, _fake_dispatch, _save_dispatch, _dispatch_backward)
dispatch_with = new_operator(
    "_dispatch_with", _dispatch_with, _fake_dispatch, _save_dispatch, _dispatch_backward
)
combine, combine_fp8 = _combine_operator("combine", False), _combine_operator("_combine_fp8", True)
dispatch_again = new_operator(
    "_dispatch_again",
    _dispatch_again,
    lambda x, handle, rows, group: x.new_empty(rows, x.shape[1]),
    _save_shape,
    lambda ctx, rows: (_sum_rows(rows, ctx.handle, ctx.shape[0], ctx.group), *[None] * 3),
)
move_weights = new_operator(
    "_move_weights",
    _move_weights,
    lambda weights, handle, shape, is_back, group: weights.new_empty(shape),
    _save_shape,
    _move_weights_backward,
)
used_rows = new_operator(
    "_used_rows",
    _used_rows,
    lambda weights, handle, group: weights.new_empty(weights.shape, dtype=torch.bool),
)
