"""Converts between `HybridEPBuffer`'s dense routing and the top-k ids that a plan is made from."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from deep_ep._checks import UsageError, require, version
from deep_ep._sizes import MAX_TOPK
from ferry_ep import _native
from ferry_ep._rank import Rank, matrix
from ferry_ep._torch import dense
from ferry_ep._untraced import untraced


@untraced
def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """Returns a routing's bool map and its float32 probabilities, both `[tokens, experts]`.

    An id of -1 is an unused slot, and an expert that a token names twice gets both weights.
    """
    topk, shape = matrix("topk_idx", topk_idx), (num_of_tokens, num_of_experts)
    require(
        len(topk_idx) == num_of_tokens,
        f"topk_idx has {len(topk_idx)} tokens, but num_of_tokens is {num_of_tokens}",
    )
    is_used = topk_idx != -1
    columns = topk_idx.long() * is_used
    slots = topk_idx.new_zeros(shape, dtype=torch.int32).scatter_add_(1, columns, is_used.int())
    routing_map = slots != 0
    # A dispatch then needs no more slots than these ids have; see `_slots_for`.
    routing_map._topk = (topk, version(routing_map))  # type: ignore[attr-defined]
    if topk_weights is None:
        return routing_map, None
    require(
        topk_weights.shape == topk_idx.shape,
        f"topk_weights: its shape is {list(topk_weights.shape)}, "
        f"but that of topk_idx is {list(topk_idx.shape)}",
    )
    weights = torch.where(is_used, topk_weights.float(), 0)
    return routing_map, weights.new_zeros(shape).scatter_add_(1, columns, weights)


class Routing(NamedTuple):
    """The arguments of a dispatch that say where its tokens go, and with what probabilities."""

    routing_map: Tensor | None
    probs: Tensor | None
    topk_idx: Tensor | None
    topk_weights: Tensor | None
    num_of_experts: int | None

    def to_topk(
        self, rank: Rank, launch: "_native.LaunchConfig", tokens: int, experts: int
    ) -> tuple[Tensor, Tensor | None]:
        """Queues the kernel that finds the ids and weights. A map takes precedence over ids."""
        if self.routing_map is not None:
            name, choices, given = "routing_map", self.routing_map, None
            columns = matrix(name, choices)
            require(choices.dtype == torch.bool, f"{name}: its dtype is {choices.dtype}, not bool")
            require(
                columns == experts,
                f"{name} has {columns} experts, but {_division(rank, experts)}",
            )
            topk = _slots_for(choices)
        elif self.topk_idx is not None:
            name, choices, given = "topk_idx", self.topk_idx, experts
            topk = matrix(name, choices)
        else:
            raise UsageError("without a handle, dispatch needs routing_map or topk_idx")
        require(
            len(choices) == tokens, f"{name} has {len(choices)} tokens, but hidden has {tokens}"
        )
        self._check_experts(rank, experts)
        ids, weights, arguments = rank.empty(tokens, topk, torch.int32), None, None
        probs = self.topk_weights if self.probs is None else self.probs
        if probs is not None:
            weights = rank.empty(tokens, topk, torch.float32)
            arguments = (dense(probs), self.probs is None, weights)
        _native.gather_routing(rank.native, launch, choices.contiguous(), given, ids, arguments)
        return ids, weights

    def dense_probs(self, rank: Rank, tokens: int, experts: int) -> Tensor | None:
        """The probabilities for a dispatch along a handle, whose own routing picks among them."""
        self._check_experts(rank, experts)
        if self.probs is not None:
            return cast(Tensor, dense(self.probs))
        if self.topk_weights is None:
            return None
        if self.topk_idx is None:
            raise UsageError("topk_weights: they need topk_idx")
        return indices_to_map(self.topk_idx, self.topk_weights.detach(), tokens, experts)[1]

    def _check_experts(self, rank: Rank, experts: int) -> None:
        if self.num_of_experts not in (None, experts):
            problem = f"num_of_experts is {self.num_of_experts}, but {_division(rank, experts)}"
            raise UsageError(problem)


def _division(rank: Rank, experts: int) -> str:
    return f"{rank.ranks} ranks with {experts // rank.ranks} each have {experts}"


def _slots_for(routing_map: Tensor) -> int:
    """How many top-k slots each token of a map gets. A plan's time and memory grow with that.

    The host cannot count a map's entries without waiting, so it is the most that Ferry allows,
    unless the map is still as `indices_to_map` made it.
    """
    topk, made_at = getattr(routing_map, "_topk", (None, None))
    most = min(routing_map.shape[1], MAX_TOPK)
    return min(topk, most) if topk and made_at == version(routing_map) else most
