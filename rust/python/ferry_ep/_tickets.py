"""Tensors that stand for a plan, and go on doing so when torch copies or moves them.

A plan's tables stay in Ferry's memory, since kernels trust them. A *ticket* is a scalar on the CPU
whose value is the number of the plan's `Owner`, so any copy of it finds the plan again. The owner
must also live for as long as a copy may be used, and no longer. Two things see to that:

- The subclass `Ticket` passes its owner on to each tensor that an operation makes from it.
- While a hook may offload saved tensors, to anywhere, the autograd node that is being made keeps
  the owner.
"""

import collections
import ctypes
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ferry_ep._torch import COPIES, has, internals, plain_allocator
from ferry_ep._untraced import untraced

Kind = TypeVar("Kind", bound="Owner")

# Small numbers are left out, so that a tensor of zeros or counts is not taken for a ticket.
_numbers = itertools.count(1 << 30)
# Each dispatch adds an entry, for which a `WeakValueDictionary` would take twice as long.
_owners: "dict[int, weakref.ref[Owner]]" = {}
_allocate = plain_allocator(torch.device("cpu"))
_int64_at = ctypes.c_int64.from_address
_FOLLOWS_COPIES = has(COPIES)

DROPPED = (
    "a copy keeps its plan alive only if torch made it, so keep the original too if the copy "
    "passes through a file, NumPy or a kernel of your own"
)


class Owner:
    """The base of the objects that hold a plan. A tensor may have one as an attribute."""

    def __deepcopy__(self: Kind, memo: object) -> Kind:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # `torch.save` stores a tensor's attributes, and `torch.load` admits few types.
        return collections.OrderedDict, ()


class Ticket(Tensor):
    """A ticket, or a tensor that was made from tickets and keeps their owners alive."""

    _owners: tuple[Owner, ...] = ()

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        kinds: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with internals.DisableTorchFunctionSubclass():
            # A caller may record all of a handle's tensors, which in DeepEP are all on the GPU.
            if func is Tensor.record_stream and args[0].is_cpu:
                return None
            result = func(*args, **(kwargs or {}))
            if isinstance(result, (Tensor, list, tuple)):
                # The old contents of a copy's destination are gone.
                sources = args[1:] if func is Tensor.copy_ else args
                _pass_on([*sources, *(kwargs or {}).values()], result)
        return result

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def new_ticket(owner: Owner, follows_copies: bool = True) -> Tensor:
    """Without `follows_copies` it is a plain tensor, as an operator in a compiled graph needs."""
    keep_for_backward(owner)
    number = next(_numbers)
    _owners[number] = weakref.ref(owner, functools.partial(_owners.pop, number))
    ticket: Any = _allocate((), (), torch.int64)
    _int64_at(ticket.data_ptr()).value = number
    # Autograd hands back a new tensor on the same storage, so the storage needs the owner too.
    ticket._owners = ticket.untyped_storage()._owners = (owner,)
    if follows_copies and _FOLLOWS_COPIES:
        ticket.__class__ = Ticket
    return ticket  # type: ignore[no-any-return]


def owner_of(ticket: object, kind: type[Kind]) -> Kind | None:
    """The owner that a ticket or its copy names. The host waits for a copy that is on a GPU."""
    if not isinstance(ticket, Tensor) or ticket.numel() != 1:
        return None
    owner: Owner | None = None
    if ticket.is_cuda and torch.cuda.is_current_stream_capturing():
        owners: Sequence[Owner] = getattr(ticket, "_owners", ())
        owner = owners[0] if len(owners) == 1 else None
    elif reference := _owners.get(int(ticket.item())):
        owner = reference()
    return owner if isinstance(owner, kind) else None


def keep_for_backward(owner: Owner) -> None:
    """Under a hook for saved tensors, gives `owner` to the `autograd.Function` that is running.

    That may be the caller's own, or that of a compiled graph. Only the stack leads to its context.
    """
    if internals._top_saved_tensors_default_hooks(False) is None:
        return
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        first = next(iter(frame.f_code.co_varnames), "self")
        if frame.f_code.co_name == "forward" and first != "self":
            context = frame.f_locals.get(first)
            if isinstance(context, FunctionCtx):
                vars(context).setdefault("_ferry_owners", []).append(owner)
                return
        frame = frame.f_back


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    nested = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [each for each in itertools.chain(*nested) if isinstance(each, Tensor)]


@untraced
def _pass_on(sources: Sequence[Any], results: Any) -> None:
    tickets = (source for source in _tensors(sources) if isinstance(source, Ticket))
    owners = tuple({id(owner): owner for each in tickets for owner in each._owners}.values())
    result: Any
    for result in _tensors([results]):
        if type(result) not in (Tensor, Ticket) or result.is_floating_point():
            continue
        result.__class__, result._owners = Ticket, owners
        # A storage that has room for more is a pool, which outlives what it holds.
        if result.untyped_storage().nbytes() == result.nbytes:
            result.untyped_storage()._owners = owners
