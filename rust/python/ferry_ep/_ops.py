"""Dispatch and combine as custom operators, each of which is the other's gradient.

An operator can take only tensors and numbers. So a group is passed as a number, and a plan as a
*handle*: a tensor on the CPU that holds the plan's number and keeps the plan alive.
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
from ferry_ep._rank import ZERO_ALL, Rank, matrix, refuse
from ferry_ep._torch import internals
from ferry_ep.errors import ArgumentError

Run = TypeVar("Run", bound=Callable[..., Any])


@dataclass
class _Route:
    """What a handle stands for."""

    rank: Rank
    plan: _native.Plan
    per_expert: bool
    id_type: torch.dtype


_numbers = itertools.count()
_ranks: "weakref.WeakValueDictionary[int, Rank]" = weakref.WeakValueDictionary()
_routes: "weakref.WeakValueDictionary[int, _Route]" = weakref.WeakValueDictionary()


def register(rank: Rank) -> int:
    """Returns the number by which the operators know the group of `rank`."""
    number = next(_numbers)
    _ranks[number] = rank
    return number


def _new_handle(route: _Route) -> Tensor:
    number = next(_numbers)
    _routes[number] = route
    handle = torch.scalar_tensor(number, dtype=torch.int64, device="cpu")
    handle.untyped_storage().route = route  # type: ignore[attr-defined]
    return handle


def _route(handle: Tensor, group: int) -> _Route:
    route = _routes.get(int(handle.item()))
    if route is None:
        raise ArgumentError("the plan: it is a copy of one that has been dropped")
    if route.rank is not _ranks[group]:
        raise ArgumentError("the plan: it is another group's")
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
    torch.fx.node.has_side_effect(getattr(torch.ops.ferry, name).default)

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

    return cast(Run, call)


def _dispatch(
    x: Tensor,
    topk_idx: Tensor,
    weights: Tensor,
    experts: int,
    local_experts: int,
    alignment: int,
    max_rows: int,
    group: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """An `alignment` of 0 gives a row per token, and `max_rows` of -1 exact sizes.

    A compiler's cache outlives the group, so every shape must follow from the arguments alone.
    That is why `local_experts` is one of them.
    """
    rank = _ranks[group]
    launch = (rank.stream(), 0)
    plan = _native.Plan(
        rank.native,
        launch,
        topk_idx.contiguous(),
        experts,
        weights=weights.contiguous(),
        alignment=alignment or None,
        max_rows=None if max_rows < 0 else max_rows,
    )
    rows, _ = rank.dispatch(plan, launch, x.contiguous(), lends=not alignment, padding=ZERO_ALL)
    counts = rank.vector(local_experts)
    ids = rank.empty(0 if alignment else plan.rows, plan.topk, topk_idx.dtype)
    if alignment:
        weights = rank.vector(plan.rows, torch.float32)
        plan.copy(launch, [("weights", weights), ("rows_per_expert", counts)])
    else:
        weights = rank.empty(plan.rows, plan.topk, torch.float32)
        plan.copy(launch, [("weights", weights), ("rows_per_expert", counts), ("topk_idx", ids)])
    handle = _new_handle(_Route(rank, plan, alignment > 0, topk_idx.dtype))
    return rows, weights, counts, ids, handle


def _fake_dispatch(*inputs: Any) -> tuple[Tensor, ...]:
    """Empty tensors in the shapes of `_dispatch`'s results, for a compiler to trace."""
    x, topk_idx, weights, _, local_experts, alignment, max_rows, _ = inputs
    rows: Any = torch.library.get_ctx().new_dynamic_size() if max_rows < 0 else max_rows
    topk = topk_idx.shape[1]
    return (
        x.new_empty(rows, x.shape[1]),
        weights.new_empty((rows,) if alignment else (rows, topk)),
        x.new_empty(local_experts, dtype=torch.int32),
        topk_idx.new_empty(0 if alignment else rows, topk),
        torch.empty((), dtype=torch.int64, device="cpu"),
    )


# The handle does not go through `save_for_backward`. A hook that offloads saved tensors would keep
# only a copy of it, and a copy does not keep the plan alive.
def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.handle, ctx.tokens, ctx.slots = output[4], inputs[0].shape[0], inputs[2].shape
    ctx.dtype, ctx.group = inputs[0].dtype, inputs[-1]


def _dispatch_backward(ctx: Any, rows: Tensor, weights: Tensor, *_: Any) -> tuple[Any, ...]:
    # Both calls are collective, so they run even if this rank needs neither gradient.
    for_x = None
    if ctx.dtype in (torch.bfloat16, torch.float16, torch.float32):
        for_x = combine(rows, None, ctx.handle, ctx.tokens, ctx.group)
    elif ctx.dtype.is_floating_point:
        for_x = combine(rows.float(), None, ctx.handle, ctx.tokens, ctx.group).to(ctx.dtype)
    return for_x, None, move_weights(weights, ctx.handle, ctx.slots, True, ctx.group), *[None] * 5


def _combine(x: Tensor, weights: Tensor | None, handle: Tensor, tokens: int, group: int) -> Tensor:
    route = _route(handle, group)
    output = route.rank.empty(tokens, matrix("x", x), x.dtype)
    weights = None if weights is None else weights.contiguous()
    route.plan.combine((route.rank.stream(), 0), x.contiguous(), output, weights, (), False)
    return output


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, ctx.handle, _, ctx.group = inputs
    ctx.rows = x.shape[0]
    ctx.save_for_backward(x if weights is not None and weights.requires_grad else None, weights)


def _combine_backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    x, weights = ctx.saved_tensors
    rows, for_weights = dispatch_again(gradient, ctx.handle, ctx.rows, ctx.group), None
    if weights is None:
        return rows, *[None] * 4
    if x is not None:
        # Rows that hold no token get zeros here, and may have NaN in `x`.
        x = torch.where((rows != 0) | x.isfinite(), x, 0)
        for_weights = (rows.float() * x.float()).sum(1).view_as(weights)
    return (rows * weights.reshape(-1, 1)).to(rows.dtype), for_weights, *[None] * 3


def _dispatch_again(x: Tensor, handle: Tensor, rows: int, group: int) -> Tensor:
    route = _route(handle, group)
    launch, lends = (route.rank.stream(), 0), not route.per_expert
    return route.rank.dispatch(route.plan, launch, x.contiguous(), lends=lends, padding=ZERO_ALL)[0]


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
    lambda x, weights, handle, tokens, group: x.new_empty(tokens, x.shape[1]),
    _save_combine,
    _combine_backward,
)
dispatch_again = _operator(
    "_dispatch_again",
    _dispatch_again,
    lambda x, handle, rows, group: x.new_empty(rows, x.shape[1]),
    _save_shape,
    lambda ctx, rows: (combine(rows, None, ctx.handle, ctx.shape[0], ctx.group), *[None] * 3),
)
move_weights = _operator(
    "_move_weights",
    _move_weights,
    lambda weights, handle, shape, is_back, group: weights.new_empty(shape),
    _save_shape,
    _move_weights_backward,
)
