"""How `ferry_ep.Group` and DeepEP's buffers are copied and saved."""

from typing import Any, NoReturn, TypeVar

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
