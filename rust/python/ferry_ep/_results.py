"""What the calls of a `Group` return, and the small types that they take."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class LowLatency(NamedTuple):
    """The largest low-latency call that a group has room for.

    Attributes:
        max_tokens: The tokens of one rank.
        hidden: The elements of a row.
        num_experts: The experts of the whole group, or with a placement its `expert_slots`.
        topk: The experts of a token.
        dtype: The widest type of any row.
    """

    max_tokens: int
    hidden: int
    num_experts: int
    topk: int
    dtype: torch.dtype = torch.bfloat16


class Ready(NamedTuple):
    """Counters that tell a low-latency combine which rows the experts have finished.

    The caller zeroes them first. The GEMM raises each with a release, after it has stored the rows.

    Attributes:
        counters: A vector of int32, with one for each local expert.
        threshold: An expert's rows are ready once its counter has reached this.
        block_rows: Gives each block of this many rows a counter. An expert then has
            `ceil(capacity / block_rows)` consecutive ones.
        sms: The most SMs that send, 4 by default. The GEMM must be able to finish without them.
    """

    counters: Tensor
    threshold: int
    block_rows: int | None = None
    sms: int | None = None


class Pending(Generic[T]):
    """A call that has begun.

    Attributes:
        outputs: Its result, whose tensors may be read only after `wait`, or as a counter allows.
    """

    def __init__(self, outputs: T, finish: Callable[[], None] | None = None) -> None:
        self.outputs, self._finish = outputs, finish

    def wait(self) -> T:
        """Returns the result, for work on the current stream. The host does not wait.

        Only the first call orders a stream. Later ones just return the result.
        """
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()
        return self.outputs


class Plan:
    """Where a dispatch has sent each row, which `combine` needs. Only `dispatch` makes one.

    Attributes:
        dropped_rows: With `drop_overflow`, `[1]` of int32 on the group's device: how many rows this
            rank had no room for. Otherwise `None`.
        copies: With `spare_slots`, `[ranks, spare_slots]` of int32: the expert in each spare slot,
            or -1. With a placement too, that is the index of one of the group's expert slots.
        load_per_rank: With `spare_slots`, `[ranks]` of int32: the rows that each rank computes.
    """

    def __init__(
        self,
        handle: Any,
        tokens: int,
        dropped_rows: Tensor | None = None,
        zeroes_tail: bool = True,
    ) -> None:
        self._handle, self._tokens, self._zeroes_tail = handle, tokens, zeroes_tail
        self.dropped_rows = dropped_rows
        self.copies: Tensor | None = None
        self.load_per_rank: Tensor | None = None
        # The dispatched rows, and the experts that `copies` refers to.
        self._rows = self._experts = 0
        # `Dispatched` is unpacked as a tuple of five, so what else it has is kept here.
        self._scales: Tensor | None = None
        self._payload: Tensor | None = None


class Dispatched(NamedTuple):
    """What a dispatch has delivered to this rank.

    Tokens are ordered by source rank, and then by their index on that rank. With `per_expert`, that
    order holds within each expert's rows.

    Attributes:
        rows: `[rows, hidden]`. Rows that hold no token are zeros, but see `zero_tail`.
        weights: With `per_expert`, `[rows]`. Otherwise `[rows, topk]`, with 0 for the experts of
            other ranks.
        rows_per_expert: `[local experts]` of int32: each expert's tokens, not counting padding.
        topk_idx: `None` with `per_expert`. Otherwise `[rows, topk]`: the local index of each expert
            that the token chose, or -1 for an expert of another rank.
        plan: What `combine` needs to send the results back.
    """

    rows: Tensor
    weights: Tensor
    rows_per_expert: Tensor
    topk_idx: Tensor | None
    plan: Plan

    @property
    def scales(self) -> Tensor | None:
        """With `cast` or `scales`, the rows' scales in the chosen layout."""
        return self.plan._scales

    @property
    def payload(self) -> Tensor | None:
        """With `payload`, that of each row's token."""
        return self.plan._payload


class LowLatencyPlan:
    """Where a low-latency dispatch has sent each row, which `low_latency_combine` needs."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle


class Packed(NamedTuple):
    """What a low-latency dispatch has delivered to this rank.

    Each local expert has room for `capacity = ranks * max_tokens` rows. Its tokens fill the first
    of them, by source rank and then by their index on that rank. The rest may hold anything.

    Attributes:
        rows: `[local experts, capacity, hidden]`.
        rows_per_expert: `[local experts]` of int32.
        scales: With `cast` or `scales`, `[local experts, capacity, n]` in the chosen layout.
        payload: With `payload`, `[local experts, capacity, n]`.
        plan: What `low_latency_combine` needs to send the results back.
    """

    rows: Tensor
    rows_per_expert: Tensor
    scales: Tensor | None
    payload: Tensor | None
    plan: LowLatencyPlan
