"""Dispatch and combine as custom operators, each of which is the other's gradient.

A plan travels as a *handle*: a tensor on the CPU that holds its number, and keeps it alive.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ferry_ep import _native
from ferry_ep._rank import ZERO_ALL, Rank, matrix, refuse
from ferry_ep.errors import ArgumentError


@dataclass
class _Route:
    rank: Rank
    plan: _native.Plan
    per_expert: bool
    id_type: torch.dtype


_numbers = itertools.count()
_ranks: "weakref.WeakValueDictionary[int, Rank]" = weakref.WeakValueDictionary()
_routes: "weakref.WeakValueDictionary[int, _Route]" = weakref.WeakValueDictionary()


def register(rank: Rank) -> int:
    number = next(_numbers)
    _ranks[number] = rank
    return number


def _new_handle(route: _Route) -> Tensor:
    number = next(_numbers)
    _routes[number] = route
    handle = torch.scalar_tensor(number, dtype=torch.int64, device="cpu")
    handle.untyped_storage().route = route  # type: ignore[attr-defined]
    return handle


def _route(handle: Tensor) -> _Route:
    route = _routes.get(int(handle.item()))
    if route is None:
        raise ArgumentError("the plan: it is a copy of one that has been dropped")
    return route


@contextlib.contextmanager
def _following(handle: Tensor) -> Iterator[tuple[_Route, "_native.Site"]]:
    route = _route(handle)
    try:
        yield route, (route.rank.stream(), 0)
    except Exception as error:
        refuse(route.rank, error)
        raise


def run_dispatch(
    x: Tensor,
    topk_idx: Tensor,
    weights: Tensor,
    group: int,
    experts: int,
    alignment: int,
    max_rows: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """An `alignment` of 0 gives a row per rank, and `max_rows` of -1 exact sizes."""
    rank = _ranks[group]
    site = (rank.stream(), 0)
    try:
        plan = _native.Plan(
            rank.member,
            site,
            topk_idx.contiguous(),
            experts,
            weights=weights.contiguous(),
            alignment=alignment or None,
            max_rows=None if max_rows < 0 else max_rows,
        )
        rows, _ = rank.dispatch(plan, site, x.contiguous(), lends=not alignment, padding=ZERO_ALL)
        counts = rank.vector(len(rank.local_experts(experts)))
        ids = rank.empty(0 if alignment else plan.rows, plan.topk, topk_idx.dtype)
        if alignment:
            weights = rank.vector(plan.rows, torch.float32)
            plan.copy(site, [("weights", weights), ("rows_per_expert", counts)])
        else:
            weights = rank.empty(plan.rows, plan.topk, torch.float32)
            plan.copy(site, [("weights", weights), ("rows_per_expert", counts), ("topk_idx", ids)])
    except Exception as error:
        refuse(rank, error)
        raise
    handle = _new_handle(_Route(rank, plan, alignment > 0, topk_idx.dtype))
    return rows, weights, counts, ids, handle


def run_combine(x: Tensor, weights: Tensor | None, handle: Tensor, tokens: int) -> Tensor:
    route = _route(handle)
    rank = route.rank
    try:
        output = rank.empty(tokens, matrix("x", x), x.dtype)
        weights = None if weights is None else weights.contiguous()
        route.plan.combine((rank.stream(), 0), x.contiguous(), output, weights, (), False)
    except Exception as error:
        refuse(rank, error)
        raise
    return output


dispatch = torch.library.custom_op("ferry::dispatch", run_dispatch, mutates_args=())
combine = torch.library.custom_op("ferry::combine", run_combine, mutates_args=())


@torch.library.custom_op("ferry::dispatch_again", mutates_args=())
def dispatch_again(x: Tensor, handle: Tensor, rows: int) -> Tensor:
    with _following(handle) as (route, site):
        lends = not route.per_expert
        return route.rank.dispatch(route.plan, site, x.contiguous(), lends=lends, padding=ZERO_ALL)[
            0
        ]


@torch.library.custom_op("ferry::move_weights", mutates_args=())
def move_weights(weights: Tensor, handle: Tensor, shape: Sequence[int], is_back: bool) -> Tensor:
    with _following(handle) as (route, site):
        weights = weights.contiguous()
        if is_back and not route.per_expert:
            weights = route.rank.local_weights(route.plan, site, weights, route.id_type)
        output = weights.new_empty(tuple(shape))
        route.plan.move_weights(site, weights, output, is_back)
        return output


# A compiler would drop them on a rank without tokens, whose peers still need it.
for _name in ("dispatch", "combine", "dispatch_again", "move_weights"):
    torch.fx.node.has_side_effect(getattr(torch.ops.ferry, _name).default)


@dispatch.register_fake
def _(
    x: Tensor,
    topk_idx: Tensor,
    weights: Tensor,
    group: int,
    experts: int,
    alignment: int,
    max_rows: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    rows: Any = torch.library.get_ctx().new_dynamic_size() if max_rows < 0 else max_rows
    topk = topk_idx.shape[1]
    return (
        x.new_empty(rows, x.shape[1]),
        weights.new_empty((rows,) if alignment else (rows, topk)),
        x.new_empty(len(_ranks[group].local_experts(int(experts))), dtype=torch.int32),
        topk_idx.new_empty(0 if alignment else rows, topk),
        torch.empty((), dtype=torch.int64, device="cpu"),
    )


combine.register_fake(lambda x, weights, handle, tokens: x.new_empty(tokens, x.shape[1]))
dispatch_again.register_fake(lambda x, handle, rows: x.new_empty(rows, x.shape[1]))
move_weights.register_fake(lambda weights, handle, shape, is_back: weights.new_empty(shape))


# A handle is kept as it is, since a hook that offloads saved tensors would keep only a copy.
def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.handle, ctx.tokens, ctx.slots = output[4], inputs[0].shape[0], inputs[2].shape
    ctx.dtype = inputs[0].dtype


def _dispatch_backward(ctx: Any, rows: Tensor, weights: Tensor, *_: Any) -> tuple[Any, ...]:
    # Both run whatever this rank needs, since its peers may need them.
    for_x = None
    if ctx.dtype in (torch.bfloat16, torch.float16, torch.float32):
        for_x = combine(rows, None, ctx.handle, ctx.tokens)
    elif ctx.dtype.is_floating_point:
        for_x = combine(rows.float(), None, ctx.handle, ctx.tokens).to(ctx.dtype)
    return for_x, None, move_weights(weights, ctx.handle, ctx.slots, True), *[None] * 4


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, ctx.handle, _ = inputs
    ctx.rows = x.shape[0]
    ctx.save_for_backward(x if weights is not None and weights.requires_grad else None, weights)


def _combine_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    (x, weights), rows = ctx.saved_tensors, dispatch_again(gradient, ctx.handle, ctx.rows)
    if weights is None:
        return rows, None, None, None
    for_weights = None
    if x is not None:
        # Rows that hold no token get zeros here, and may have NaN in `x`.
        x = torch.where((rows != 0) | x.isfinite(), x, 0)
        for_weights = (rows.float() * x.float()).sum(1).view_as(weights)
    return (rows * weights.reshape(-1, 1)).to(rows.dtype), for_weights, None, None


def _save_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.handle, ctx.shape, ctx.is_back = inputs[1], inputs[0].shape, inputs[-1]


dispatch.register_autograd(_dispatch_backward, setup_context=_save_dispatch)
combine.register_autograd(_combine_backward, setup_context=_save_combine)
dispatch_again.register_autograd(
    lambda ctx, rows: (combine(rows, None, ctx.handle, ctx.shape[0]), None, None),
    setup_context=_save_shape,
)
move_weights.register_autograd(
    lambda ctx, weights: (
        move_weights(weights, ctx.handle, ctx.shape, not ctx.is_back),
        *[None] * 3,
    ),
    setup_context=_save_shape,
)
