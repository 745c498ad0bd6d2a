"""V1's handles: plain tuples, which callers unpack, copy, offload and put together again.

A tuple has no place for Ferry's plan, so two of its entries carry it. One is a tensor of DeepEP's,
with the plan as an attribute. The other serves when that tensor has been copied: a ticket in normal
mode, and in low-latency mode the number of tokens, since a copy of tensors leaves numbers alone.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from deep_ep._checks import UsageError, require
from ferry_ep import _native
from ferry_ep._rank import Rank
from ferry_ep._tickets import DROPPED, Owner, new_ticket, owner_of
from ferry_ep._torch import WRITE_COUNTS, has

Handle = tuple[Tensor, ...]
LowLatencyHandle = tuple[Tensor, Tensor, int, int, int]

_COUNTS_WRITES = has(WRITE_COUNTS)


class _Normal(Owner):
    """The rank keeps the group open: Megatron-LM may replace its buffer before a backward pass."""

    def __init__(self, plan: _native.Plan, rank: Rank) -> None:
        self.plan, self.rank = plan, rank


class _LowLatency(Owner):
    def __init__(
        self, plan: _native.LowLatencyPlan, rank: Rank, ranges: Tensor, tokens: int, experts: int
    ) -> None:
        self.plan, self.rank, self.ranges = plan, rank, ranges
        self.tokens, self.experts = tokens, experts


class _Tokens(int):
    """`num_max_dispatch_tokens_per_rank`, with the `src_info` of its dispatch."""

    sources: Tensor

    def __deepcopy__(self, memo: object) -> "_Tokens":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def new_handle(plan: _native.Plan, rank: Rank, ends: Tensor, in_rank: Tensor) -> Handle:
    """A normal-mode handle. The ticket fills every entry that describes DeepEP's queues."""
    ends._owner = owner = _Normal(plan, rank)  # type: ignore[attr-defined]
    ticket = new_ticket(owner)
    if ends.ndim == 2:
        return ends, ticket, ticket, ticket, in_rank, ticket
    return in_rank, ticket, ticket, ticket, ticket, ticket, ends, ticket, ticket, ticket


def plan_of(handle: Handle) -> _native.Plan:
    if not (isinstance(handle, (tuple, list)) and len(handle) in (6, 10)):
        raise UsageError("handle: it is not from a normal-mode dispatch")
    owner = getattr(handle[0 if len(handle) == 6 else 6], "_owner", None)
    if not isinstance(owner, _Normal):
        # Every call of DeepEP's reads the last entry.
        owner = owner_of(handle[-1], _Normal)
        if owner is None:
            problem = "it is not from a normal-mode dispatch, or its plan has been dropped"
            raise UsageError(f"handle: {problem}; {DROPPED}")
    return owner.plan


def new_low_latency_handle(
    plan: _native.LowLatencyPlan,
    rank: Rank,
    sources: Tensor,
    ranges: Tensor,
    sizes: tuple[int, int, int],
) -> LowLatencyHandle:
    tokens, hidden, experts = sizes
    sources._owner = _LowLatency(plan, rank, ranges, tokens, experts)  # type: ignore[attr-defined]
    carrier = _Tokens(tokens)
    carrier.sources = sources
    return sources, ranges, carrier, hidden, experts


def low_latency_plan_of(handle: LowLatencyHandle) -> _native.LowLatencyPlan:
    """The plan, if the handle still describes it. DeepEP would follow the handle's entries."""
    if not (isinstance(handle, (tuple, list)) and len(handle) == 5):
        raise UsageError("handle: it is not from low_latency_dispatch")
    sources, ranges, tokens, _, experts = handle
    own_sources, owner = sources, getattr(sources, "_owner", None)
    if not isinstance(owner, _LowLatency):
        if not (isinstance(tokens, _Tokens) and isinstance(sources, Tensor)):
            raise UsageError(
                "handle: it is not from low_latency_dispatch; "
                "beside copies of a handle's tensors, keep its own third entry"
            )
        own_sources = tokens.sources
        owner = own_sources._owner  # type: ignore[attr-defined]
    if tokens != owner.tokens or experts != owner.experts:
        raise UsageError(
            f"handle: it has {tokens} tokens a rank and {experts} experts, "
            f"but its dispatch had {owner.tokens} and {owner.experts}"
        )
    # Torch counts no writes to a tensor that was made in inference mode. A write that it has
    # counted may only have restored the same values, so it is no error.
    is_counted = _COUNTS_WRITES and not own_sources.is_inference()
    if is_counted and (own_sources._version or owner.ranges._version):
        warnings.warn(
            "handle: its src_info or layout_range has been written since the dispatch, "
            "but Ferry follows the dispatch",
            stacklevel=4,
        )
    if ranges is not owner.ranges and ranges is not None:
        _check_copy("layout_range", ranges, owner.ranges, "its src_info")
    if sources is not own_sources:
        _check_copy("src_info", sources, own_sources, "its third entry")
    return owner.plan


def _check_copy(name: str, copy: Tensor, original: Tensor, witness: str) -> None:
    # A graph cannot wait for the comparison, and the original's memory may have been freed.
    is_captured = original.is_cuda and torch.cuda.is_current_stream_capturing()
    if not is_captured and original.untyped_storage().nbytes():
        is_same = torch.equal(copy.to(original.device), original)
        require(is_same, f"handle: its {name} is not from the same dispatch as {witness}")
