"""Ferry's own API for torch."""

from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ferry_ep import _ops
from ferry_ep._meeting import Peers
from ferry_ep._rank import Options, Rank, refuse
from ferry_ep.errors import ArgumentError

# A tuple, since the compiler of torch 2.8 cannot trace a union.
_COUNTS = (int, Integral, torch.SymInt)
_LIMIT = 1 << 62


class Plan:
    """Where a dispatch has sent each row. Only `dispatch` makes one."""

    def __init__(self, handle: Any, tokens: int) -> None:
        self._handle, self._tokens = handle, tokens


class Dispatched(NamedTuple):
    """What has come to this rank. Tokens are in the order of their ranks, then in their own.

    Attributes:
        rows: `[rows, hidden]`. Rows that hold no token are zeros.
        weights: `[rows]`, or with a row per rank `[rows, topk]`, and 0 for other ranks' experts.
        rows_per_expert: `[local experts]` of int32, without padding.
        topk_idx: With a row per rank, `[rows, topk]`: each slot's local expert, or -1.
        plan: For `combine`.
    """

    rows: Tensor
    weights: Tensor
    rows_per_expert: Tensor
    topk_idx: Tensor | None
    plan: Plan


class Group:
    """This process's part in an expert-parallel group. All ranks make the same calls in order.

    Args:
        group: A torch process group or an mpi4py communicator, which is used only here. By
            default it is torch's world.
        device: By default the current GPU, or the CPU if there is none or `FERRY_DEVICE` says so.
        sms: The most SMs that a call takes. By default just enough to fill the link.
        arena_bytes: The memory that can be lent. By default `FERRY_ARENA_BYTES`, or 1 GiB.
        staging_bytes: It serves any number of tokens. The default suits rows of up to 300 kB.
        timeout: Seconds to wait for a peer. By default `FERRY_TIMEOUT`, or 600.
        masking: Lets the group carry on without a rank that it loses. See `recover`.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        device: torch.device | str | None = None,
        sms: int | None = None,
        arena_bytes: int | None = None,
        staging_bytes: int | None = None,
        timeout: float | None = None,
        masking: bool = False,
    ) -> None:
        options = Options(sms, arena_bytes, staging_bytes, timeout, masking=bool(masking))
        self._rank = Rank(Peers(world() if group is None else group), lambda: options, device)
        self._number = _ops.register(self._rank)
        self.rank, self.ranks, self.device = self._rank.rank, self._rank.ranks, self._rank.device

    def local_experts(self, num_experts: int) -> range:
        """This rank's. Experts go to ranks evenly and in order, the first taking the remainder."""
        return self._rank.local_experts(num_experts)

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
    ) -> Dispatched:
        """Sends each token to its experts' ranks. Gradients flow to `x` and the weights.

        Args:
            x: `[tokens, hidden]` of any type.
            topk_idx: `[tokens, topk]` of int32 or int64. -1 is an unused slot.
            topk_weights: `[tokens, topk]`. They travel as float32.
            num_experts: Of all ranks together.
            per_expert: Gives a row for each token and local expert, grouped by expert. Otherwise a
                token has one row on each of its ranks.
            alignment: Each expert's rows begin on a multiple of it.
            max_rows: Makes room for so many rows. The host then does not wait to learn how many
                come, so a CUDA graph can capture the call.
        """
        # torch refuses what does not fit an operator's schema, and would not tell the peers.
        if not (isinstance(num_experts, _COUNTS) and 0 < num_experts < _LIMIT):
            self._refuse(f"num_experts: {num_experts!r} is not a number of experts")
        if not (isinstance(alignment, int) and 0 < alignment < _LIMIT):
            self._refuse(f"alignment: {alignment!r} is not a positive number")
        if not per_expert and alignment != 1:
            self._refuse(f"alignment: it is {alignment}, but rows are not per expert")
        if max_rows is not None and not (isinstance(max_rows, _COUNTS) and 0 <= max_rows < _LIMIT):
            self._refuse(f"max_rows: {max_rows!r} is not a number of rows")
        if not (
            isinstance(x, Tensor)
            and isinstance(topk_idx, Tensor)
            and isinstance(topk_weights, Tensor)
        ):
            self._refuse("x, topk_idx and topk_weights must be tensors")
        rows, weights, counts, ids, handle = _ops.dispatch(
            x,
            topk_idx,
            topk_weights.float(),
            num_experts,
            (num_experts + self.ranks - 1 - self.rank) // self.ranks,
            alignment if per_expert else 0,
            -1 if max_rows is None else max_rows,
            self._number,
        )
        return Dispatched(
            rows, weights, counts, None if per_expert else ids, Plan(handle, x.shape[0])
        )

    def combine(self, x: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
        """Returns the sum of each token's rows, `[tokens, hidden]`. Gradients flow to both tensors.

        Args:
            x: `[rows, hidden]` of bfloat16, float16 or float32, in the order of `Dispatched.rows`.
                Rows that hold no token are ignored.
            plan: Of that dispatch. It serves any number of combines.
            weights: `[rows]`, to multiply each row by. Either all ranks give them or none.
        """
        if not (
            isinstance(x, Tensor)
            and isinstance(plan, Plan)
            and (weights is None or isinstance(weights, Tensor))
        ):
            self._refuse("combine takes a tensor, the plan of a dispatch, and a tensor or None")
        weights = None if weights is None else weights.float()
        return _ops.combine(x, weights, plan._handle, plan._tokens, self._number)

    def lend(self, rows: int, hidden: int, dtype: torch.dtype) -> Tensor:
        """An uninitialised tensor for the experts to write, which peers can read where it lies.

        That spares a copy in a combine that has a row per rank and no weights. Fill it with `out=`,
        or under autograd in place, as with `addmm_(a, b, beta=0)`. If the arena is full, or a graph
        is being captured or compiled, it is an ordinary tensor.
        """
        tensor = None if torch.compiler.is_compiling() else self._rank.lend(rows, hidden, dtype)
        return (
            torch.empty(rows, hidden, dtype=dtype, device=self.device) if tensor is None else tensor
        )

    def is_lent(self, tensor: Tensor) -> bool:
        """Whether a matrix lies in the arena."""
        return self._rank.native.is_lent(tensor)

    def synchronize(self) -> None:
        """Waits for the current stream, and raises the fault of any call so far."""
        self._rank.native.synchronize((self._rank.stream(), 0))

    def check(self) -> None:
        """The same without waiting, for the calls and replays that have ended."""
        self._rank.native.check()

    def recover(self, step: int = 0) -> int:
        """With `masking`, makes the group usable after an error, and returns the least `step`.

        It waits for the other ranks to do the same, and masks those that are lost: they send
        nothing, and a slot that names one of their experts counts as unused. The first call after
        an error recovers by itself. But ranks may have failed in different steps of their work, and
        this tells them which to repeat. Plans from before are void, and graphs stay valid.
        """
        if not (isinstance(step, int) and 0 <= step < 1 << 64):
            raise ArgumentError(f"step: {step!r} is not a number from 0 to 2^64")
        return self._rank.native.recover((self._rank.stream(), 0), step)

    @property
    def masked(self) -> list[int]:
        """The ranks that the group goes on without."""
        return self._rank.native.state().masked

    def close(self) -> None:
        """Waits for this rank's calls, and leaves the group. Dropping it does not wait."""
        self._rank.close()

    def _refuse(self, problem: str) -> None:
        error = ArgumentError(problem)
        refuse(self._rank, error)
        raise error


def world() -> Any:
    if not (dist.is_available() and dist.is_initialized()):
        raise ArgumentError("the group: none is given, and torch.distributed is not initialised")
    return dist.group.WORLD
