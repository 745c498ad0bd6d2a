"""Agrees on a rendezvous, through the torch process group or MPI communicator that a job has."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from ferry_ep import _native
from ferry_ep.errors import ArgumentError, SetupError

T = TypeVar("T")


class RendezvousArgs(NamedTuple):
    """How the ranks find each other: `place` is a name if `is_local`, and else an address."""

    rank: int
    ranks: int
    place: str
    is_local: bool
    secret: str
    absent: tuple[tuple[int, int], ...] = ()
    invitation: str | None = None


class Peers:
    """A torch process group, an MPI communicator or an invitation. Ferry uses it only in set-up.

    `absent` has the ranks that the group starts without, each with a rank of its node. The
    processes of `group` take the other ranks, in order.
    """

    def __init__(self, group: Any, absent: Mapping[int, int] | None = None) -> None:
        self._group, self._absent = group, _pairs({} if absent is None else absent)
        if isinstance(group, str):
            # The process has no peers yet, so it gathers only its own values.
            (self.rank, self.size), self._index, self._processes = _native.invited_rank(group), 0, 1
            self._present = [self.rank]
            return
        if hasattr(group, "Get_rank"):
            self._index, self._processes = group.Get_rank(), group.Get_size()
        elif hasattr(group, "rank") and hasattr(group, "size"):
            self._index, self._processes = group.rank(), group.size()
        else:
            raise ArgumentError(f"the group: {group!r} is no process group or MPI communicator")
        self.size = self._processes + len(self._absent)
        self._present = [rank for rank in range(self.size) if rank not in (absent or ())]
        self.rank = self._present[self._index]

    def gather(self, make: Callable[[], T]) -> list[T]:
        """All-gathers the results of `make`. If it raises on one rank, this raises on all."""
        try:
            value, failure = make(), None
        except Exception as error:
            value, failure = None, error
        own = (value, failure and str(failure))
        outcomes: list[Any] = [own] * self._processes
        if hasattr(self._group, "Get_rank"):
            outcomes = self._group.allgather(own)
        elif self._processes > 1:
            dist.all_gather_object(outcomes, own, self._group)
        if failure:
            raise failure
        for index, (_, cause) in enumerate(outcomes):
            if cause is not None:
                raise SetupError(f"rank {self._present[index]} could not join its group: {cause}")
        return [value for value, _ in outcomes]

    def rendezvous(self, check: Callable[[], object]) -> RendezvousArgs:
        """All ranks call this together. If `check` raises on one rank, this raises on all."""

        def propose() -> tuple[int, str, str]:
            check()
            return _native.this_host(), secrets.token_hex(8), secrets.token_hex(16)

        everyone = self.gather(propose)
        _, place, secret = everyone[0]
        is_local = len({host for host, _, _ in everyone}) == 1
        if not is_local:
            place = self.gather(lambda: _native.offer_address() if self._index == 0 else "")[0]
        invitation = self._group if isinstance(self._group, str) else None
        return RendezvousArgs(
            self.rank, self.size, place, is_local, secret, self._absent, invitation
        )


def world() -> Any:
    if not (dist.is_available() and dist.is_initialized()):
        raise ArgumentError("the group: none is given, and torch.distributed is not initialised")
    return dist.group.WORLD


def _pairs(absent: Mapping[int, int]) -> tuple[tuple[int, int], ...]:
    def is_rank(rank: object) -> bool:
        return isinstance(rank, int) and 0 <= rank < 1 << 32

    if not (isinstance(absent, Mapping) and all(map(is_rank, [*absent, *absent.values()]))):
        raise ArgumentError(f"absent: {absent!r} does not map each absent rank to a rank")
    return tuple(absent.items())
