"""Turns a group's calls into custom operators.

An operator can take only tensors, numbers and text. So a group is passed as a number, and a plan as
a *handle*: a ticket, as `_tickets.py` describes.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from ferry_ep._member import Member
from ferry_ep._rank import Rank, refuse
from ferry_ep._tickets import Owner, keep_for_backward, owner_of
from ferry_ep._torch import SIDE_EFFECTS, Allocate, has, internals
from ferry_ep._untraced import untraced
from ferry_ep.errors import ArgumentError

Run = TypeVar("Run", bound=Callable[..., Any])
Kind = TypeVar("Kind", bound="PlanOwner")

_numbers = itertools.count()
RANKS: "weakref.WeakValueDictionary[int, Rank]" = weakref.WeakValueDictionary()

# The types of a count. This is a tuple because the compiler of torch 2.8 cannot trace a union.
_COUNTS: Any = (int, Integral, torch.SymInt)


def is_count(value: Any, least: int = 0) -> bool:
    """torch would refuse any other value for an operator's `int`, without telling the peers."""
    return isinstance(value, _COUNTS) and least <= value < 1 << 62


class Caller(Member):
    """A member whose calls are operators."""

    rank: int
    ranks: int

    def _register(self, rank: Rank) -> None:
        self._rank, self._number = rank, next(_numbers)
        self.rank, self.ranks = rank.rank, rank.ranks
        RANKS[self._number] = rank

    def _refuse(self, problem: str) -> NoReturn:
        error = ArgumentError(problem)
        refuse(self._rank, error)
        raise error


@dataclass
class PlanOwner(Owner):
    """What a handle stands for: a plan, which a subclass adds, and the rank that made it."""

    rank: Rank


def owner_in_group(handle: Tensor, kind: type[Kind], group: int) -> Kind:
    owner = owner_of(handle, kind)
    if owner is None:
        raise ArgumentError("the plan: it is a copy of one that has been dropped")
    if owner.rank is not RANKS[group]:
        raise ArgumentError("the plan: it is another group's")
    keep_for_backward(owner)
    return owner


def fake_handle() -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


def fake_allocator(like: Tensor) -> Allocate:
    return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)


def or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    """An operator cannot return `None`."""
    return like.new_empty(0, dtype=torch.int32) if tensor is None else tensor


def _is_observed(x: Tensor) -> bool:
    """Whether a compiler, a mode or a subclass has to see the call as an operator."""
    return bool(
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or internals._len_torch_dispatch_stack() > 0
        or internals._are_functorch_transforms_active()
    )


def new_operator(
    name: str,
    run: Run,
    fake: Callable[..., Any],
    save: Callable[..., None] = lambda ctx, inputs, output: None,
    backward: Callable[..., Any] | None = None,
) -> Run:
    """Registers `run`, whose first argument is a tensor and whose last is its group's number.

    torch's dispatcher takes longer than all the rest of a call. So the function that this returns
    goes through the dispatcher only if something has to see the call as an operator.
    Without `backward`, no input may need a gradient.
    """

    @functools.wraps(run)
    def guarded(*inputs: Any) -> Any:
        try:
            return run(*inputs)
        except Exception as error:
            refuse(RANKS[inputs[-1]], error)
            raise

    operator = torch.library.custom_op(f"ferry::{name}", guarded, mutates_args=())
    operator.register_fake(fake)
    if backward is not None:
        operator.register_autograd(backward, setup_context=save)
    # On a rank without tokens a compiler would drop the call, but the peers still need it.
    if has(SIDE_EFFECTS):
        internals.has_side_effect(getattr(torch.ops.ferry, name).default)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = guarded(*inputs)
        save(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": backward and staticmethod(backward)}
    differentiable: Any = type(f"ferry_{name}", (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> Any:
        if _is_observed(inputs[0]):
            return operator(*inputs)
        if torch.is_grad_enabled() and internals._any_requires_grad(*inputs):
            return differentiable.apply(*inputs)
        return guarded(*inputs)

    return cast(Run, call if has(SIDE_EFFECTS) else untraced(call))
