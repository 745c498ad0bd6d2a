"""Dispatch and combine as custom operators, each of which is the other's gradient.

An operator can take only tensors and numbers. So a group is passed as a number, and a plan as a
*handle*: a ticket, as `_tickets.py` describes.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ferry_ep import _native
from ferry_ep._rank import BY_RANK, ONCE, ZERO_ALL, ZERO_GAPS, PlanRequest, Rank, matrix, refuse
from ferry_ep._tickets import Owner, keep_for_backward, new_ticket, owner_of
from ferry_ep._torch import SIDE_EFFECTS, dense_rows, has, internals
from ferry_ep._untraced import untraced
from ferry_ep.errors import ArgumentError

Run = TypeVar("Run", bound=Callable[..., Any])


@dataclass
class _Route(Owner):
    """What a handle stands for."""

    rank: Rank
    plan: _native.Plan
    per_expert: bool
    id_type: torch.dtype
    padding: _native.Padding
    local_experts: int


_numbers = itertools.count()
_ranks: "weakref.WeakValueDictionary[int, Rank]" = weakref.WeakValueDictionary()


def register(rank: Rank) -> int:
    """Returns the number by which the operators know the group of `rank`."""
    number = next(_numbers)
    _ranks[number] = rank
    return number


def _route(handle: Tensor, group: int) -> _Route:
    route = owner_of(handle, _Route)
    if route is None:
        raise ArgumentError("the plan: it is a copy of one that has been dropped")
    if route.rank is not _ranks[group]:
        raise ArgumentError("the plan: it is another group's")
    keep_for_backward(route)
    return route


def _is_observed(x: Tensor) -> bool:
    """Whether a compiler, a mode or a subclass has to see the call as an operator."""
    return bool(
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or internals._len_torch_dispatch_stack() > 0
        or internals._are_functorch_transforms_active()
    )


def _operator(
    name: str,
    run: Run,
    fake: Callable[..., Any],
    save: Callable[..., None],
    backward: Callable[..., Any],
) -> Run:
    """Registers `run`, whose first argument is a tensor and whose last is its group's number.

    torch's dispatcher takes longer than all the rest of a call. So the function that this returns
    goes through the dispatcher only if something has to see the call as an operator.
    """

    @functools.wraps(run)
    def guarded(*inputs: Any) -> Any:
        try:
            return run(*inputs)
        except Exception as error:
            refuse(_ranks[inputs[-1]], error)
            raise

    operator = torch.library.custom_op(f"ferry::{name}", guarded, mutates_args=())
    operator.register_fake(fake)
    operator.register_autograd(backward, setup_context=save)
    # On a rank without tokens a compiler would drop the call, but the peers still need it.
    if has(SIDE_EFFECTS):
        internals.has_side_effect(getattr(torch.ops.ferry, name).default)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = guarded(*inputs)
        save(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    differentiable: Any = type(f"ferry_{name}", (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> Any:
        if _is_observed(inputs[0]):
            return operator(*inputs)
        if torch.is_grad_enabled() and internals._any_requires_grad(*inputs):
            return differentiable.apply(*inputs)
        return guarded(*inputs)

    return cast(Run, call if has(SIDE_EFFECTS) else untraced(call))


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
    rank = _ranks[group]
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
    moved = rank.with_outputs(rows, dense_rows(x), None, not alignment)
    counts, dropped = rank.vector(local_experts), rank.vector(int(drops_overflow))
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
    )
    if drops_overflow:
        plan.copy(launch, [("dropped_rows", dropped)])
    route = _Route(rank, plan, alignment > 0, topk_idx.dtype, padding, local_experts)
    handle = new_ticket(route, follows_copies=False)
    return moved[1], weights, counts, ids, handle, dropped


def _fake_dispatch(*inputs: Any) -> tuple[Tensor, ...]:
    """Empty tensors in the shapes of `_dispatch`'s results, for a compiler to trace."""
    x, topk_idx, weights, _, local_experts, alignment, max_rows, _, drops_overflow, _, _ = inputs
    rows: Any = torch.library.get_ctx().new_dynamic_size() if max_rows < 0 else max_rows
    topk = topk_idx.shape[1]
    return (
        x.new_empty(rows, x.shape[1]),
        weights.new_empty((rows,) if alignment else (rows, topk)),
        x.new_empty(local_experts, dtype=torch.int32),
        topk_idx.new_empty(0 if alignment else rows, topk),
        torch.empty((), dtype=torch.int64, device="cpu"),
        x.new_empty(int(drops_overflow), dtype=torch.int32),
    )


# The handle does not go through `save_for_backward`, since offloading it would free nothing.
def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.handle, ctx.tokens, ctx.slots = output[4], inputs[0].shape[0], inputs[2].shape
    ctx.dtype, ctx.group = inputs[0].dtype, inputs[-1]


def _dispatch_backward(ctx: Any, rows: Tensor, weights: Tensor, *_: Any) -> tuple[Any, ...]:
    # Both calls are collective, so they run even if this rank needs neither gradient.
    for_x = None
    if ctx.dtype in (torch.bfloat16, torch.float16, torch.float32):
        for_x = _sum_rows(rows, ctx.handle, ctx.tokens, ctx.group)
    elif ctx.dtype.is_floating_point:
        for_x = _sum_rows(rows.float(), ctx.handle, ctx.tokens, ctx.group).to(ctx.dtype)
    return for_x, None, move_weights(weights, ctx.handle, ctx.slots, True, ctx.group), *[None] * 8


def _sum_rows(rows: Tensor, handle: Tensor, tokens: int, group: int) -> Tensor:
    """The gradient of a dispatch of rows."""
    return combine(rows, None, handle, tokens, False, True, group)


def _combine(
    x: Tensor,
    weights: Tensor | None,
    handle: Tensor,
    tokens: int,
    rounds_once: bool,
    zeroes_tail: bool,
    group: int,
) -> Tensor:
    """`zeroes_tail` repeats the dispatch's argument, since a compiler cannot look into a handle."""
    route = _route(handle, group)
    output = route.rank.empty(tokens, matrix("x", x), x.dtype)
    weights = None if weights is None else weights.contiguous()
    order = ONCE if rounds_once else BY_RANK
    route.plan.combine((route.rank.stream(), 0), x.contiguous(), output, weights, (), order)
    return output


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
    route = _route(handle, group)
    rank, table = route.rank, "expert_begin" if route.per_expert else "source_end"
    ends = rank.vector(route.local_experts + 1 if route.per_expert else rank.ranks)
    route.plan.copy((rank.stream(), 0), [(table, ends)])
    return (torch.arange(len(weights), device=rank.device) < ends[-1]).view(weights.shape)


def _dispatch_again(x: Tensor, handle: Tensor, rows: int, group: int) -> Tensor:
    route = _route(handle, group)
    moved = route.rank.with_outputs(route.plan.rows, dense_rows(x), None, not route.per_expert)
    route.plan.dispatch((route.rank.stream(), 0), moved, route.padding)
    return moved[1]


def _move_weights(
    weights: Tensor, handle: Tensor, shape: Sequence[int], is_back: bool, group: int
) -> Tensor:
    route, weights = _route(handle, group), weights.contiguous()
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


dispatch = _operator("dispatch", _dispatch, _fake_dispatch, _save_dispatch, _dispatch_backward)
combine = _operator(
    "combine",
    _combine,
    lambda x, weights, handle, tokens, *_: x.new_empty(tokens, x.shape[1]),
    _save_combine,
    _combine_backward,
)
dispatch_again = _operator(
    "_dispatch_again",
    _dispatch_again,
    lambda x, handle, rows, group: x.new_empty(rows, x.shape[1]),
    _save_shape,
    lambda ctx, rows: (_sum_rows(rows, ctx.handle, ctx.shape[0], ctx.group), *[None] * 3),
)
move_weights = _operator(
    "_move_weights",
    _move_weights,
    lambda weights, handle, shape, is_back, group: weights.new_empty(shape),
    _save_shape,
    _move_weights_backward,
)
used_rows = _operator(
    "_used_rows",
    _used_rows,
    lambda weights, handle, group: weights.new_empty(weights.shape, dtype=torch.bool),
    lambda ctx, inputs, output: None,
    lambda ctx, _: (None, None, None),
)
