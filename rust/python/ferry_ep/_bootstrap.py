"""Agrees on a rendezvous, through the torch process group or MPI communicator that a job has."""

import secrets
from collections.abc import Callable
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


class Peers:
    """A torch process group or an MPI communicator. Ferry uses it only during set-up."""

    def __init__(self, group: Any) -> None:
        self._group = group
        if hasattr(group, "Get_rank"):
            self.rank: int = group.Get_rank()
            self.size: int = group.Get_size()
        elif hasattr(group, "rank") and hasattr(group, "size"):
            self.rank, self.size = group.rank(), group.size()
        else:
            raise ArgumentError(f"the group: {group!r} is no process group or MPI communicator")

    def gather(self, make: Callable[[], T]) -> list[T]:
        """All-gathers the results of `make`. If it raises on one rank, this raises on all."""
        try:
            value, failure = make(), None
        except Exception as error:
            value, failure = None, error
        own = (value, failure and str(failure))
        outcomes: list[Any] = [own] * self.size
        if hasattr(self._group, "Get_rank"):
            outcomes = self._group.allgather(own)
        elif self.size > 1:
            dist.all_gather_object(outcomes, own, self._group)
        if failure:
            raise failure
        for rank, (_, cause) in enumerate(outcomes):
            if cause is not None:
                raise SetupError(f"rank {rank} could not join its group: {cause}")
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
            place = self.gather(lambda: _native.offer_address() if self.rank == 0 else "")[0]
        return RendezvousArgs(self.rank, self.size, place, is_local, secret)
