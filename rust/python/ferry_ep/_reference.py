"""What `Group` computes, in plain torch."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ferry_ep._group import Dispatched, Plan, world
from ferry_ep.errors import ArgumentError, CapacityError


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
    """`Group`'s dispatch and combine in plain torch, on `torch.distributed` alone.

    Put it in a `Group`'s place to learn whether a wrong result comes from Ferry. Dispatch gives the
    same bits. Sums are made in another order, and so may differ in their last bits.
    """

    def __init__(self, group: Any = None) -> None:
        self._group = world() if group is None else group
        self.rank: int = self._group.rank()
        self.ranks: int = self._group.size()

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
    ) -> Dispatched:
        """As `Group.dispatch`. The tail is zeros whatever `zero_tail` says, which that allows."""
        if max_tokens is not None and (max_rows is None or not per_expert):
            raise ArgumentError("max_tokens: it needs max_rows and a row per expert")
        if drop_overflow and max_tokens is None:
            raise ArgumentError("drop_overflow: it needs max_rows, max_tokens and a row per expert")
        expert_ranges = [self._experts_of(rank, num_experts) for rank in range(self.ranks)]
        goes = torch.stack(
            [((topk_idx >= s.start) & (topk_idx < s.stop)).any(1) for s in expert_ranges]
        )
        tokens, counts, ones = goes.nonzero()[:, 1], goes.sum(1, keepdim=True), [1] * self.ranks
        sent = counts.flatten().tolist()
        received = _exchange(counts, ones, ones, self._group).flatten().tolist()
        held, ids, weights = (
            _exchange(tensor[tokens], sent, received, self._group)
            for tensor in (x, topk_idx, topk_weights.float())
        )
        own = expert_ranges[self.rank]
        ids = torch.where((ids >= own.start) & (ids < own.stop), ids - own.start, -1)
        names = ids == torch.arange(len(own), device=x.device)[:, None, None]
        per_local, dropped = names.any(2).sum(1), None
        if max_tokens is not None and len(held) > max_tokens:
            raise CapacityError(
                f"rank {self.rank} receives {len(held)} tokens, and has room for {max_tokens}"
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
            rows = len(held)
            places = sources = torch.arange(rows, device=x.device)
            weights = torch.where(ids >= 0, weights, 0)
        if max_rows is not None and rows > max_rows:
            raise CapacityError(
                f"rank {self.rank} receives {rows} rows, and has room for {max_rows}"
            )

        def place(values: Tensor, fill: int = 0) -> Tensor:
            shape = (rows if max_rows is None else max_rows, *values.shape[1:])
            return values.new_full(shape, fill).index_put((places,), values)

        plan = Plan(_Route(tokens, sent, received, places, sources), len(x), dropped)
        local_ids = None if per_expert else place(ids, -1)
        return Dispatched(place(held[sources]), place(weights), per_local.int(), local_ids, plan)

    def combine(
        self, x: Tensor, plan: Plan, weights: Tensor | None = None, *, round_once: bool = False
    ) -> Tensor:
        """As `Group.combine`."""
        route: _Route = plan._handle

        def sum_into(rows: int, index: Tensor, terms: Tensor) -> Tensor:
            sums = x.new_zeros((rows, x.shape[1]), dtype=torch.float32)
            return sums.index_add(0, index, terms.float())

        terms = x[route.places].float()
        if weights is not None:
            terms = terms * weights.reshape(-1, 1)[route.places]
        partial_sums = sum_into(sum(route.received), route.sources, terms)
        if not round_once:
            partial_sums = partial_sums.to(x.dtype)
        returned = _exchange(partial_sums, route.received, route.sent, self._group)
        return sum_into(plan._tokens, route.tokens, returned).to(x.dtype)

    def _experts_of(self, rank: int, experts: int) -> range:
        each, more = divmod(experts, self.ranks)
        return range(rank * each + min(rank, more), (rank + 1) * each + min(rank + 1, more))
