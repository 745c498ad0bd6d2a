"""What `ferry_ep.Group` and DeepEP's buffers share: memory, invitations and counts of waits."""

from typing import Any, NamedTuple, NoReturn, TypeVar

from ferry_ep._rank import Rank
from ferry_ep.errors import ArgumentError

Self = TypeVar("Self")


class Straggler(NamedTuple):
    """The rank that has kept the others waiting.

    Attributes:
        rank: That rank.
        delay: By how many seconds some rank has waited longer for it than it has for any other.
    """

    rank: int
    delay: float


class Connected:
    """An object that stands for this process's connections to its peers.

    Copying it returns the object itself, so a copy of a model uses the same group as the model.
    """

    def __copy__(self: Self) -> Self:
        return self

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        name = type(self).__name__
        raise TypeError(
            f"cannot pickle a {name}, because its connections to the other ranks exist only in "
            "this process. Save the model's state_dict(), or set the attribute that holds the "
            f"{name} to None while you save the model, and assign a new one after you load it"
        )


class Member(Connected):
    """An object that owns one rank of a group."""

    _rank: Rank

    def memory(self) -> dict[str, int]:
        """The bytes that this rank holds for the group now, by part.

        The parts on the group's device are `signals`, `staging`, `eager`, `low_latency`, `arena`,
        `wire` and `heap`. `pinned` is on the host. Each group reports all of a shared arena.
        """
        return dict(self._rank.native.memory())

    def suspend(self) -> None:
        """Gives the group's device memory back, until `resume`. All ranks call it together.

        Meanwhile every call raises `ArgumentError`. A CUDA graph's replay moves nothing, and the
        next `resume` or `synchronize` raises that error for it.

        If any rank has a zero-copy tensor of this group's, or a low-latency call whose hook has not
        run, all ranks raise `ArgumentError`, and the group goes on.
        """
        self._rank.suspend()

    def resume(self) -> None:
        """Undoes `suspend`. CUDA graphs, plans and handles stay valid. All ranks call it together.

        If a rank has too little memory, all raise `DeviceError` and stay suspended.
        """
        self._rank.resume()

    @property
    def is_suspended(self) -> bool:
        """Whether the group has given its memory back."""
        return self._rank.native.state().is_suspended

    def invite(self, rank: int) -> str:
        """With masking, an invitation for a new process to take the place of `rank`.

        Any one rank makes it. The process passes it in place of a process group, with the group's
        other arguments, and waits until `rank` is masked and the members admit it. The text has the
        group's secret, and is valid for as long as this rank's group lives.
        """
        if not (isinstance(rank, int) and 0 <= rank < self._rank.ranks):
            raise ArgumentError(f"rank: {rank!r} is not one of the {self._rank.ranks} ranks")
        return self._rank.native.invite(rank)

    def waits(self) -> list[float]:
        """By peer, the seconds that this rank has waited for it. It waits for the stream."""
        return self._rank.native.waits((self._rank.stream(), 0))

    def straggler(self) -> Straggler | None:
        """The rank that has kept the others waiting since the last call of this, if one stands out.

        All ranks call it together, and get the same answer. It waits for the calls of all ranks.
        """
        found = self._rank.native.straggler((self._rank.stream(), 0))
        return found and Straggler(*found)
