"""What `ferry_ep.Group` and DeepEP's buffers share: their memory, and how they are copied."""

from typing import Any, NoReturn, TypeVar

from ferry_ep._rank import Rank

Self = TypeVar("Self")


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
