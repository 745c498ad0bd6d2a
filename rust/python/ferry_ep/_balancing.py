"""The calls of a `Group` that even out the ranks' load, and their operators."""

import itertools
import math
import weakref
from operator import index
from typing import Any

import torch
from torch import Tensor

from ferry_ep import _native
from ferry_ep._member import Connected
from ferry_ep._native import ExpertMap
from ferry_ep._operator import RANKS, Caller, new_operator
from ferry_ep._rank import Rank, collective, matrix
from ferry_ep._results import Plan
from ferry_ep._untraced import untraced
from ferry_ep.errors import ArgumentError

MOST_SPARE_SLOTS = 16

_numbers = itertools.count()
_placements: "weakref.WeakValueDictionary[int, Placement]" = weakref.WeakValueDictionary()


class Placement(Connected):
    """An `ExpertMap` on a group's device. `Group.placement` makes one.

    Keep it for as long as a CUDA graph or compiled code uses it.

    Attributes:
        map: The map that it has now.
        expert_slots: The expert slots of the whole group. A dispatch of ids from `Group.place`
            takes this as its `num_experts`.
    """

    def __init__(self, map: ExpertMap, rank: Rank | None = None) -> None:
        self.map, self.expert_slots = _checked(map), len(map.slots) * map.slots_per_rank
        self._rank, self._number = rank, next(_numbers)
        if rank is not None:
            self._native = _native.Placement(rank.native, (rank.stream(), 0), map)
        _placements[self._number] = self

    @untraced
    def set(self, map: ExpertMap) -> None:
        """Waits for the stream, and takes a map with as many experts, ranks and slots as the old.

        All ranks must do so between the same two steps. CUDA graphs and compiled code follow it.
        """
        if self._rank is not None:
            self._native.set((self._rank.stream(), 0), _checked(map))
        self.map = map


def _checked(map: ExpertMap) -> ExpertMap:
    if not isinstance(map, ExpertMap):
        raise ArgumentError(f"the map: it is a {type(map).__name__}, not an ExpertMap")
    return map


def as_rows(weights: Tensor) -> Tensor:
    """One row for each expert."""
    return weights.reshape(len(weights), math.prod(weights.shape[1:]))


def _place(topk_idx: Tensor, placement: int, group: int) -> Tensor:
    rank, own = RANKS[group], _placements[placement]
    if own._rank is not rank:
        raise ArgumentError("the placement: it is another group's")
    ids = rank.empty(len(topk_idx), matrix("topk_idx", topk_idx), topk_idx.dtype)
    own._native.place((rank.stream(), 0), topk_idx.contiguous(), ids)
    return ids


def _balance(
    topk_idx: Tensor, experts: int, spare: int, ranks: int, group: int
) -> tuple[Tensor, Tensor, Tensor]:
    rank = RANKS[group]
    ids = rank.empty(len(topk_idx), matrix("topk_idx", topk_idx), topk_idx.dtype)
    outputs = ids, rank.empty(ranks, index(spare), torch.int32), rank.vector(ranks)
    _native.balance(rank.native, (rank.stream(), 0), topk_idx.contiguous(), experts, outputs)
    return outputs


def _fake_balance(topk_idx: Tensor, experts: int, spare: int, ranks: int, group: int) -> Any:
    tables = (topk_idx.new_empty(shape, dtype=torch.int32) for shape in ((ranks, spare), (ranks,)))
    return topk_idx.new_empty(topk_idx.shape), *tables


def _fetch(weights: Tensor, mapping: Tensor, experts: int, group: int) -> Tensor:
    rank, copies = RANKS[group], weights.new_zeros(mapping.shape[1], *weights.shape[1:])
    rows = as_rows(weights.contiguous()), as_rows(copies)
    _native.move_copies(rank.native, (rank.stream(), 0), mapping, experts, *rows, False)
    return copies


def _reduce(copies: Tensor, mapping: Tensor, experts: int, local: int, group: int) -> Tensor:
    rank, sums = RANKS[group], copies.new_zeros(local, *copies.shape[1:])
    rows = as_rows(sums), as_rows(copies.contiguous())
    _native.move_copies(rank.native, (rank.stream(), 0), mapping, experts, *rows, True)
    return sums


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rows, ctx.experts, ctx.group = inputs[0].shape[0], inputs[2], inputs[-1]


def _fetch_backward(ctx: Any, copies: Tensor) -> tuple[Any, ...]:
    return reduce(copies, *ctx.saved_tensors, ctx.experts, ctx.rows, ctx.group), *[None] * 3


def _reduce_backward(ctx: Any, sums: Tensor) -> tuple[Any, ...]:
    return fetch(sums, *ctx.saved_tensors, ctx.experts, ctx.group), *[None] * 4


place = new_operator("_place", _place, lambda ids, *_: ids.new_empty(ids.shape))
balance = new_operator("_balance", _balance, _fake_balance)
fetch: Any = new_operator(
    "_fetch",
    _fetch,
    lambda weights, mapping, *_: weights.new_empty(mapping.shape[1], *weights.shape[1:]),
    _save,
    _fetch_backward,
)
reduce: Any = new_operator(
    "_reduce",
    _reduce,
    lambda copies, mapping, experts, local, group: copies.new_empty(local, *copies.shape[1:]),
    _save,
    _reduce_backward,
)


class Balancing(Caller):
    """The methods of `Group` for placements and for copies of experts."""

    @property
    def nodes(self) -> list[int]:
        """The node of each rank, as `ExpertMap.balanced` takes them."""
        return self._rank.native.nodes

    def placement(self, map: ExpertMap) -> Placement:
        """Copies `map` to this rank's device, for `place`."""
        return Placement(map, self._rank)

    def place(self, topk_idx: Tensor, placement: Placement) -> Tensor:
        """Sends each of the router's choices to one copy of its expert, and returns ids of slots.

        Dispatch those in either mode, with `placement.expert_slots` as the number of experts. This
        rank's local experts are then `placement.map.slots[rank]`, followed by any empty slots.

        An expert's candidates are its copies in this rank's node, or all if that has none. Those on
        masked ranks are left out. Of `n` candidates, token `t` takes number `(t + rank) % n`.
        """
        if not (isinstance(topk_idx, Tensor) and isinstance(placement, Placement)):
            self._refuse("place takes a tensor, and the result of Group.placement")
        return place(topk_idx, placement._number, self._number)

    @collective
    def move_experts(self, weights: Tensor, old: ExpertMap, new: ExpertMap) -> Tensor:
        """Turns this rank's weights under `old` into those under `new`, one for each slot.

        All ranks call it with the same maps, and the host waits meanwhile. `weights` has an entry
        of any shape and type for each of this rank's experts. An empty slot gets zeros.
        """
        if not (isinstance(weights, Tensor) and weights.dim() > 0):
            raise ArgumentError("weights: it must be a tensor with an entry for each local expert")
        rank, rows = self._rank, as_rows(weights.detach()).contiguous()
        if len(rows) == len(_checked(old).slots[self.rank]) < old.slots_per_rank:
            rows = torch.cat([rows, rows.new_zeros(old.slots_per_rank - len(rows), rows.shape[1])])
        moved = weights.new_zeros(_checked(new).slots_per_rank, *weights.shape[1:])
        _native.move_experts(rank.native, (rank.stream(), 0), old, new, rows, as_rows(moved))
        return moved

    def fetch_copies(self, weights: Tensor, plan: Plan) -> Tensor:
        """The weights of the experts in this rank's spare slots, `[spare_slots, ...]`.

        All ranks call it together. The copies' gradients flow to the originals in a fixed order, so
        every rank must use the result, even for no rows. An empty slot gets zeros.

        Args:
            weights: `[local experts, ...]`. An expert's bytes must be a multiple of 16.
            plan: The plan of a dispatch with `spare_slots`.
        """
        if not (isinstance(weights, Tensor) and isinstance(plan, Plan) and plan.copies is not None):
            self._refuse("fetch_copies takes a tensor, and the plan of a dispatch with spare_slots")
        copies: Tensor = fetch(weights, plan.copies, plan._experts, self._number)
        return copies
