"""Ferry's own API for torch."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ferry_ep import _ops
from ferry_ep._bootstrap import Peers
from ferry_ep._member import Member
from ferry_ep._rank import Options, Rank, refuse
from ferry_ep.errors import ArgumentError

# The types of a count. This is a tuple because the compiler of torch 2.8 cannot trace a union.
_COUNTS = (int, Integral, torch.SymInt)
_LIMIT = 1 << 62


class Plan:
    """Where a dispatch has sent each row, which `combine` needs. Only `dispatch` makes one.

    Attributes:
        dropped_rows: With `drop_overflow`, `[1]` of int32 on the group's device: how many rows this
            rank had no room for. Otherwise `None`.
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


class Group(Member):
    """This process's handle to an expert-parallel group.

    As with NCCL, all ranks must make the same calls in the same order.

    Args:
        group: A torch process group or an mpi4py communicator, which is used only during set-up.
            By default it is torch's world. A new process passes the text from `invite` instead.
        device: By default the current GPU, or the CPU if there is none or `FERRY_DEVICE` says so.
        sms: The most SMs that a call takes. By default just enough to reach full bandwidth.
        arena_bytes: Gives the group an arena of its own with this size, the memory for zero-copy
            tensors (see `lend`). By default the groups of a process on one device share an arena of
            `FERRY_ARENA_BYTES`, or 1 GiB.
        staging_bytes: The size of the buffer through which other tensors are copied. It serves any
            number of tokens, and the default suits rows of up to 300 kB.
        timeout: Seconds to wait for a peer. By default `FERRY_TIMEOUT`, or 600.
        masking: Lets the group carry on without a rank that it loses. See `recover`.
        needs_majority: With masking, lets only the larger side go on when the network splits. By
            default `FERRY_NEEDS_MAJORITY`, or off.
        absent: With masking, ranks that are masked until a process is admitted in their place. It
            maps each to another rank of its node, or the first of an absent node to itself. The
            processes of `group` take the other ranks, in order.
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
        needs_majority: bool | None = None,
        absent: Mapping[int, int] | None = None,
    ) -> None:
        majority = None if needs_majority is None else bool(needs_majority)
        options = Options(
            sms, arena_bytes, staging_bytes, timeout, masking=bool(masking), needs_majority=majority
        )
        self._rank = Rank(
            Peers(world() if group is None else group, absent), lambda: options, device
        )
        self._number = _ops.register(self._rank)
        self.rank, self.ranks, self.device = self._rank.rank, self._rank.ranks, self._rank.device

    def local_experts(self, num_experts: int) -> range:
        """This rank's experts, out of `num_experts` in the whole group.

        Experts are divided among the ranks evenly and in order. If they do not divide, the first
        ranks have one more each.
        """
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
        max_tokens: int | None = None,
        drop_overflow: bool = False,
        zero_tail: bool = True,
    ) -> Dispatched:
        """Sends each token to its experts' ranks. Gradients flow to `x` and the weights.

        Args:
            x: `[tokens, hidden]` of any type.
            topk_idx: `[tokens, topk]` of int32 or int64. Each entry is a slot with the id of an
                expert, or -1 if it is unused.
            topk_weights: `[tokens, topk]`. They travel as float32.
            num_experts: The number of experts in the whole group.
            per_expert: Gives a row for each token and local expert, grouped by expert. Otherwise a
                token has one row on each of its ranks.
            alignment: Each expert's rows begin on a multiple of it.
            max_rows: Makes room for this many rows. The host then does not wait to learn how many
                arrive, so a CUDA graph can capture the call.
            max_tokens: A bound on the tokens that reach this rank, such as the tokens of all ranks
                together. It makes the plan smaller, and needs `max_rows` and `per_expert`.
            drop_overflow: Drops the last rows if more than `max_rows` arrive, instead of ending the
                group. A dropped row adds nothing in `combine`, and `Plan.dropped_rows` counts them.
                It needs `max_tokens`.
            zero_tail: Whether to zero the rows from the last one in use up to `max_rows`. If not,
                they may hold anything, and so may those of the gradient of `combine`'s `x`.
        """
        # torch would refuse arguments that do not fit the operator's schema without telling the
        # peers, so they are checked here first.
        if not (isinstance(num_experts, _COUNTS) and 0 < num_experts < _LIMIT):
            self._refuse(f"num_experts: {num_experts!r} is not a number of experts")
        if not (isinstance(alignment, int) and 0 < alignment < _LIMIT):
            self._refuse(f"alignment: {alignment!r} is not a positive number")
        if not per_expert and alignment != 1:
            self._refuse(f"alignment: it is {alignment}, but rows are not per expert")
        if max_rows is not None and not (isinstance(max_rows, _COUNTS) and 0 <= max_rows < _LIMIT):
            self._refuse(f"max_rows: {max_rows!r} is not a number of rows")
        if max_tokens is not None and not (
            isinstance(max_tokens, _COUNTS) and 0 <= max_tokens < _LIMIT
        ):
            self._refuse(f"max_tokens: {max_tokens!r} is not a number of tokens")
        if not (
            isinstance(x, Tensor)
            and isinstance(topk_idx, Tensor)
            and isinstance(topk_weights, Tensor)
        ):
            self._refuse("x, topk_idx and topk_weights must be tensors")
        rows, weights, counts, ids, handle, dropped = _ops.dispatch(
            x,
            topk_idx,
            topk_weights.float(),
            num_experts,
            (num_experts + self.ranks - 1 - self.rank) // self.ranks,
            alignment if per_expert else 0,
            -1 if max_rows is None else max_rows,
            -1 if max_tokens is None else max_tokens,
            bool(drop_overflow),
            bool(zero_tail),
            self._number,
        )
        plan = Plan(handle, x.shape[0], dropped if drop_overflow else None, bool(zero_tail))
        return Dispatched(rows, weights, counts, None if per_expert else ids, plan)

    def combine(
        self, x: Tensor, plan: Plan, weights: Tensor | None = None, *, round_once: bool = False
    ) -> Tensor:
        """Returns the sum of each token's rows, `[tokens, hidden]`. Gradients flow to both tensors.

        Args:
            x: `[rows, hidden]` of bfloat16, float16 or float32, in the order of `Dispatched.rows`.
                Rows that hold no token are ignored.
            plan: The plan of that dispatch. It serves any number of combines.
            weights: `[rows]`, to multiply each row by. If one rank gives them, all must.
            round_once: Sums all of a token's rows in float32 on the token's own rank, and rounds
                only the result. More rows cross the links. If one rank asks for it, all must.
        """
        if not (
            isinstance(x, Tensor)
            and isinstance(plan, Plan)
            and (weights is None or isinstance(weights, Tensor))
        ):
            self._refuse("combine takes a tensor, the plan of a dispatch, and a tensor or None")
        weights = None if weights is None else weights.float()
        return _ops.combine(
            x,
            weights,
            plan._handle,
            plan._tokens,
            bool(round_once),
            plan._zeroes_tail,
            self._number,
        )

    def lend(self, rows: int, hidden: int, dtype: torch.dtype) -> Tensor:
        """Returns an uninitialised zero-copy ("lent") tensor for the experts' output.

        It lies in the arena, where peers can read it in place. That saves a copy in a combine
        without weights that follows a dispatch with `per_expert=False`. Fill it with `out=`, or
        under autograd with an in-place operation such as `addmm_(a, b, beta=0)`.

        If the arena is full, or a graph is being captured or compiled, it is an ordinary tensor.
        """
        tensor = None if torch.compiler.is_compiling() else self._rank.lend(rows, hidden, dtype)
        return (
            torch.empty(rows, hidden, dtype=dtype, device=self.device) if tensor is None else tensor
        )

    def is_lent(self, tensor: Tensor) -> bool:
        """Whether a tensor, which may be any view, lies in the arena."""
        if isinstance(tensor, Tensor):
            tensor = tensor.detach().as_strided((min(tensor.numel(), 1),), (1,))
        return self._rank.native.is_lent(tensor)

    def synchronize(self) -> None:
        """Waits for the current stream, and raises the fault of any call so far."""
        self._rank.native.synchronize((self._rank.stream(), 0))

    def check(self) -> None:
        """Raises the fault of any call or graph replay that has ended, without waiting."""
        self._rank.native.check()

    def recover(self, step: int = 0) -> int:
        """With `masking`, makes the group usable after an error, and returns the least `step`.

        It waits for the other ranks to do the same, and masks those that are lost: they send
        nothing, and a slot that names one of their experts counts as unused. Plans from before the
        recovery are void, and CUDA graphs stay valid.

        The first call after an error recovers by itself. Call this instead if the ranks may have
        failed in different steps of their work: each passes its own `step`, and all repeat from the
        one that is returned.
        """
        if not _is_step(step):
            raise ArgumentError(f"step: {step!r} is not a number from 0 to 2^64")
        return self._rank.native.recover((self._rank.stream(), 0), step)

    def admit(self, step: int = 0) -> list[int]:
        """Admits the processes that were invited and are ready, and returns their ranks.

        All ranks call it together, with the `step` of their work that comes next. The newcomers get
        that as their `first_step`. It never waits for a process to start, and if none is ready it
        changes nothing. Otherwise plans are void as after `recover`, and CUDA graphs stay valid.
        """
        if not _is_step(step):
            self._refuse(f"step: {step!r} is not a number from 0 to 2^64")
        return self._rank.native.admit((self._rank.stream(), 0), step)

    @property
    def first_step(self) -> int:
        """The step at which this process was admitted, or 0 if it has formed the group."""
        return self._rank.native.first_step

    def remove(self, ranks: Iterable[int]) -> None:
        """Lets `ranks` leave in good order. All ranks call it together, those included.

        They are masked as by `recover`, but no call fails. They can then close their groups.
        """
        leaving: list[Any] = list(ranks) if isinstance(ranks, Iterable) else [None]
        if not all(isinstance(rank, int) and 0 <= rank < self.ranks for rank in leaving):
            self._refuse(f"ranks: {ranks!r} is not a list of some of the {self.ranks} ranks")
        self._rank.native.remove((self._rank.stream(), 0), leaving)

    @property
    def masked(self) -> list[int]:
        """The ranks that the group goes on without."""
        return self._rank.native.state().masked

    def close(self) -> None:
        """Waits for this rank's calls, leaves the group, and gives its memory back.

        Lent tensors stay valid, and plans are refused. Garbage collection does not wait.
        """
        self._rank.close()

    def _refuse(self, problem: str) -> None:
        error = ArgumentError(problem)
        refuse(self._rank, error)
        raise error


def _is_step(step: object) -> bool:
    return isinstance(step, int) and 0 <= step < 1 << 64


def world() -> Any:
    if not (dist.is_available() and dist.is_initialized()):
        raise ArgumentError("the group: none is given, and torch.distributed is not initialised")
    return dist.group.WORLD
