"""What `Group` computes, in plain torch."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ferry_ep import _reference_casts as casts
from ferry_ep._balancing import Placement, as_rows
from ferry_ep._bootstrap import world
from ferry_ep._formats import FormatOptions
from ferry_ep._native import ExpertMap
from ferry_ep._results import Dispatched, LowLatency, LowLatencyPlan, Packed, Pending, Plan, Ready
from ferry_ep.errors import ArgumentError, CapacityError

T = TypeVar("T")


class _Route(NamedTuple):
    # The token of each row that this rank sends, and the rows to and from each rank.
    tokens: Tensor
    sent: list[int]
    received: list[int]
    # For each row of the result that holds a token: its place, and which received row it is.
    places: Tensor
    sources: Tensor


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reverse = (received, sent, group)
        device = "cpu" if dist.get_backend(group) == "gloo" else rows.device
        output = rows.new_empty((sum(received), rows.shape[1]), device=device)
        as_bytes = rows.to(device).contiguous().view(torch.uint8)
        dist.all_to_all_single(output.view(torch.uint8), as_bytes, received, sent, group)
        return output.to(rows.device)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return _exchange(gradients[0], *ctx.reverse), None, None, None


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    output: Tensor = _Exchange.apply(rows, sent, received, group)  # type: ignore[no-untyped-call]
    return output


class ReferenceGroup:
    """`Group`'s calls in plain torch, on `torch.distributed` alone.

    Put it in a `Group`'s place to learn whether a wrong result comes from Ferry. Dispatch gives the
    same bits. Sums are made in another order, and so may differ in their last bits, even with
    `invariant`. All its ranks are one node, its spare slots stay empty, and nothing overlaps.
    """

    def __init__(
        self, group: Any = None, *, low_latency: LowLatency | None = None, invariant: bool = False
    ) -> None:
        self._group = world() if group is None else group
        self.rank: int = self._group.rank()
        self.ranks: int = self._group.size()
        self.nodes, self._room, self._is_invariant = [0] * self.ranks, low_latency, invariant

    def local_experts(self, num_experts: int) -> range:
        """As `Group.local_experts`."""
        return self._experts_of(self.rank, num_experts)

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
        spare_slots: int = 0,
        **options: Any,
    ) -> Dispatched:
        """As `Group.dispatch`. The tail is zeros whatever `zero_tail` says, which that allows."""
        if max_tokens is not None and (max_rows is None or not per_expert):
            raise ArgumentError("max_tokens: it needs max_rows and a row per expert")
        if drop_overflow and max_tokens is None:
            raise ArgumentError("drop_overflow: it needs max_rows, max_tokens and a row per expert")
        cast, scales, global_scale, scale_layout, payload = formats = FormatOptions(**options)
        if problem := formats.problem(x):
            raise ArgumentError(problem)
        if cast is not None:
            x, scales = casts.cast(x, cast, global_scale)
        expert_ranges = [self._experts_of(rank, num_experts) for rank in range(self.ranks)]
        goes = torch.stack(
            [((topk_idx >= s.start) & (topk_idx < s.stop)).any(1) for s in expert_ranges]
        )
        tokens, counts, ones = goes.nonzero()[:, 1], goes.sum(1, keepdim=True), [1] * self.ranks
        sent = counts.flatten().tolist()
        received = _exchange(counts, ones, ones, self._group).flatten().tolist()
        ids, weights = (
            _exchange(tensor[tokens], sent, received, self._group)
            for tensor in (topk_idx, topk_weights.float())
        )
        own = expert_ranges[self.rank]
        ids = torch.where((ids >= own.start) & (ids < own.stop), ids - own.start, -1)
        names = ids == torch.arange(len(own), device=x.device)[:, None, None]
        per_local, dropped = names.any(2).sum(1), None
        if max_tokens is not None and len(ids) > max_tokens:
            raise CapacityError(
                f"rank {self.rank} receives {len(ids)} tokens, and has room for {max_tokens}"
            )

        if per_expert:
            experts, sources = names.any(2).nonzero().unbind(1)
            gaps = -per_local % alignment
            places = torch.arange(len(sources), device=x.device) + (gaps.cumsum(0) - gaps)[experts]
            rows = int((per_local + gaps).sum())
            weights = torch.where(names[experts, sources], weights[sources], 0).sum(1)
            if drop_overflow and max_rows is not None:
                fits, rows = places < max_rows, min(rows, max_rows)
                dropped = (~fits).sum(0, keepdim=True, dtype=torch.int32)
                per_local = torch.bincount(experts[fits], minlength=len(own))
                places, sources, weights = places[fits], sources[fits], weights[fits]
        else:
            rows = len(ids)
            places = sources = torch.arange(rows, device=x.device)
            weights = torch.where(ids >= 0, weights, 0)
        if max_rows is not None and rows > max_rows:
            raise CapacityError(
                f"rank {self.rank} receives {rows} rows, and has room for {max_rows}"
            )

        room = rows if max_rows is None else max_rows
        plan = Plan(_Route(tokens, sent, received, places, sources), len(x), dropped)
        plan._rows = room
        if scales is not None:
            plan._scales = casts.laid_out(self.dispatch_along(scales.detach(), plan), scale_layout)
        if payload is not None:
            plan._payload = self.dispatch_along(payload.detach(), plan)
        counts = torch.nn.functional.pad(per_local.int(), (0, spare_slots))
        if spare_slots:
            plan.copies = counts.new_full((self.ranks, spare_slots), -1)
            load = counts.sum(dtype=torch.int32).expand(self.ranks, 1)
            plan.load_per_rank = _exchange(load, ones, ones, self._group).flatten()
        local_ids = None if per_expert else _spread(ids, places, room, -1)
        weights = _spread(weights, places, room)
        return Dispatched(self.dispatch_along(x, plan), weights, counts, local_ids, plan)

    def dispatch_along(self, x: Tensor, plan: Plan) -> Tensor:
        """As `Group.dispatch_along`."""
        route: _Route = plan._handle
        held = _exchange(x[route.tokens], route.sent, route.received, self._group)
        return _spread(held[route.sources], route.places, plan._rows)

    def combine(
        self,
        x: Tensor,
        plan: Plan,
        weights: Tensor | None = None,
        *,
        round_once: bool = False,
        fp8: bool = False,
    ) -> Tensor:
        """As `Group.combine`."""
        route: _Route = plan._handle
        if fp8 and self._is_invariant:
            raise ArgumentError("a group with invariant results: its combines cannot return FP8")
        round_once = round_once or self._is_invariant

        def sum_into(rows: int, index: Tensor, terms: Tensor) -> Tensor:
            sums = x.new_zeros((rows, x.shape[1]), dtype=torch.float32)
            return sums.index_add(0, index, terms.float())

        terms = x[route.places].float()
        if fp8 and round_once:
            terms = casts.through_mxfp8(terms)
        if weights is not None:
            terms = terms * weights.reshape(-1, 1)[route.places]
        partial_sums = sum_into(sum(route.received), route.sources, terms)
        if not round_once:
            partial_sums = partial_sums.to(x.dtype)
            partial_sums = casts.through_mxfp8(partial_sums) if fp8 else partial_sums
        returned = _exchange(partial_sums, route.received, route.sent, self._group)
        return sum_into(plan._tokens, route.tokens, returned).to(x.dtype)

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_experts: int,
        *,
        max_tokens: int | None = None,
        scale_layout: str = "rows",
        arrived: Tensor | None = None,
        **options: Any,
    ) -> Packed:
        """As `Group.low_latency_dispatch`. Rows that hold no token are zeros."""
        if self._room is None:
            raise ArgumentError("the group: it was made without low_latency")
        capacity = self.ranks * (max_tokens or self._room.max_tokens)
        flat = self.dispatch(x, topk_idx, torch.ones_like(topk_idx), num_experts, **options)
        counts = flat.rows_per_expert
        is_used = torch.arange(capacity, device=x.device) < counts[:, None]

        def pack(rows: Tensor) -> Tensor:
            places = is_used.flatten().nonzero()[:, 0]
            return torch.unflatten(_spread(rows, places, is_used.numel()), 0, is_used.shape)

        if arrived is not None:
            arrived += capacity + 1
        scales = None if flat.scales is None else casts.laid_out(pack(flat.scales), scale_layout)
        payload = None if flat.payload is None else pack(flat.payload)
        plan = LowLatencyPlan((topk_idx.clone(), num_experts, is_used))
        return Packed(pack(flat.rows), counts, scales, payload, plan)

    def low_latency_combine(
        self,
        x: Tensor,
        plan: LowLatencyPlan,
        topk_weights: Tensor,
        *,
        fp8: bool = False,
        ready: Ready | None = None,
    ) -> Tensor:
        """As `Group.low_latency_combine`. The rows must be ready when it is called."""
        topk_idx, experts, is_used = plan._handle
        flat = self.dispatch(topk_idx, topk_idx, topk_weights, experts)
        rows = x.reshape(*is_used.shape, x.shape[-1])[is_used]
        return self.combine(rows, flat.plan, flat.weights, round_once=True, fp8=fp8)

    def start(self, call: Callable[..., T], *arguments: Any, **keywords: Any) -> Pending[T]:
        """As `Group.start` on the CPU."""
        return Pending(call(*arguments, **keywords))

    def send_dispatch(self, *arguments: Any, **keywords: Any) -> Pending[Packed]:
        """As `Group.send_dispatch`."""
        return self.start(self.low_latency_dispatch, *arguments, **keywords)

    def send_combine(self, *arguments: Any, **keywords: Any) -> Pending[Tensor]:
        """As `Group.send_combine`."""
        return self.start(self.low_latency_combine, *arguments, **keywords)

    def placement(self, map: ExpertMap) -> Placement:
        """As `Group.placement`."""
        return Placement(map)

    def place(self, topk_idx: Tensor, placement: Placement) -> Tensor:
        """As `Group.place`."""
        ids = torch.full_like(topk_idx, -1)
        turns = torch.arange(len(ids), device=ids.device)[:, None] + self.rank
        for expert, slots in enumerate(_slots_by_expert(placement.map)):
            ids = ids.new_tensor(slots)[turns % len(slots)].where(topk_idx == expert, ids)
        return ids

    def move_experts(self, weights: Tensor, old: ExpertMap, new: ExpertMap) -> Tensor:
        """As `Group.move_experts`."""
        rows, held = as_rows(weights.detach()), [old.slots_per_rank] * self.ranks
        rows = _spread(rows, torch.arange(len(rows), device=rows.device), old.slots_per_rank)
        everyone = _exchange(rows.repeat(self.ranks, 1), held, held, self._group)
        slots = _slots_by_expert(old)
        own = everyone[[slots[expert][0] for expert in new.slots[self.rank]]]
        moved = _spread(own, torch.arange(len(own), device=rows.device), new.slots_per_rank)
        return moved.view(len(moved), *weights.shape[1:])

    def fetch_copies(self, weights: Tensor, plan: Plan) -> Tensor:
        """As `Group.fetch_copies`."""
        if plan.copies is None:
            raise ArgumentError("fetch_copies takes the plan of a dispatch with spare_slots")
        return weights.new_zeros(plan.copies.shape[1], *weights.shape[1:])

    def _experts_of(self, rank: int, experts: int) -> range:
        each, more = divmod(experts, self.ranks)
        return range(rank * each + min(rank, more), (rank + 1) * each + min(rank + 1, more))


def _spread(values: Tensor, places: Tensor, rows: int, fill: int = 0) -> Tensor:
    return values.new_full((rows, *values.shape[1:]), fill).index_put((places,), values)


def _slots_by_expert(map: ExpertMap) -> list[list[int]]:
    slots: list[list[int]] = [[] for _ in range(map.num_experts)]
    for rank, experts in enumerate(map.slots):
        for index, expert in enumerate(experts):
            slots[expert].append(rank * map.slots_per_rank + index)
    return slots
