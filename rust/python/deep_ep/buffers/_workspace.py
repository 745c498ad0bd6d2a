"""The memory that stands in for DeepEP's two communication buffers."""

import math
import warnings
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from deep_ep._checks import require


class Workspace:
    """One buffer's bytes, which no call uses. They are allocated when they are first asked for."""

    def __init__(self, name: str, size: int, device: torch.device) -> None:
        self._name, self._size, self._device = name, size, device
        self._memory: Tensor | None = None

    def view(self, dtype: torch.dtype, shape: Sequence[int] | None, offset: int) -> Tensor:
        """The elements from the byte `offset` on: all that fit, or as many as `shape` has."""
        require(
            0 <= offset <= self._size and offset % dtype.itemsize == 0,
            f"offset: {offset} is not a multiple of {dtype.itemsize} from 0 to {self._size}",
        )
        room = (self._size - offset) // dtype.itemsize
        count = room if shape is None else math.prod(shape)
        require(
            0 <= count <= room,
            f"size: it has {count} elements of {dtype}, but {self._name}={self._size} "
            f"leaves room for {room} after the offset",
        )
        # A tensor from inference mode could not be written outside it.
        with torch.inference_mode(False):
            if self._memory is None:
                self._memory = self._allocate()
            elements = self._memory[offset : offset + count * dtype.itemsize].view(dtype)
            return elements if shape is None else elements.view(tuple(shape))

    def release(self) -> None:
        """Frees the memory, unless the caller has a view of it. Later views must then share it."""
        if self._memory is not None:
            storage, self._memory = weakref.ref(self._memory.untyped_storage()), None
            if (kept := storage()) is not None:
                with torch.inference_mode(False):
                    self._memory = torch.empty(0, dtype=torch.uint8, device=kept.device).set_(kept)

    @property
    def bytes(self) -> int:
        """The bytes that are allocated now."""
        return 0 if self._memory is None else self._size

    def _allocate(self) -> Tensor:
        try:
            memory = torch.empty(self._size, dtype=torch.uint8, device=self._device)
        except torch.OutOfMemoryError:
            # vLLM first asks for these gigabytes when it recovers from a fault, on a full GPU.
            problem = f"{self._device} has no room for {self._name}={self._size}"
            message = f"get_local_buffer_tensor: {problem}, so the tensor maps host memory"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            with torch.cuda.device(self._device):
                return torch.as_tensor(_MappedHostMemory(self._size), device=self._device)
        # A graph would repeat the zeroing in each replay.
        is_captured = memory.is_cuda and torch.cuda.is_current_stream_capturing()
        return memory if is_captured else memory.zero_()


class _MappedHostMemory:
    """Zeroed pinned memory, which has the same address on the GPU."""

    def __init__(self, size: int) -> None:
        self._pinned = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        data = (self._pinned.data_ptr(), False)
        self.__cuda_array_interface__ = dict(shape=(size,), typestr="|u1", data=data, version=2)
