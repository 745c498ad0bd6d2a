"""Lets a low-latency call write to a caller's tensor that is not contiguous."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from deep_ep._checks import UsageError


class StridedOutputs:
    """The outputs of a call that are views with gaps, which kernels cannot write.

    Kernels write a contiguous stand-in for each, and `write_back` follows them on their stream.
    """

    def __init__(self) -> None:
        self.writes: list[tuple[Callable[[Tensor], object], Tensor]] = []
        self.stream: torch.cuda.Stream | None = None

    def stand_in(self, name: str, tensor: Any, is_added_to: bool) -> Any:
        if is_dense(tensor):
            return tensor
        if any(
            size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise UsageError(f"{name}: its strides are {tensor.stride()}, so its elements overlap")
        stand_in = tensor.new_zeros(tensor.shape)
        self.writes.append((tensor.add_ if is_added_to else tensor.copy_, stand_in))
        return stand_in

    def write_back(self) -> None:
        on_stream = nullcontext() if self.stream is None else torch.cuda.stream(self.stream)
        with on_stream:
            for write, stand_in in self.writes:
                write(stand_in)


def is_dense(tensor: object) -> bool:
    return not isinstance(tensor, Tensor) or tensor.is_contiguous()
