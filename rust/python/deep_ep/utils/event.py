"""Points in a stream, for calls that run beside the caller's own kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from deep_ep._checks import require
from ferry_ep._torch import current_stream, internals, record, uses_gpu
from ferry_ep._untraced import untraced


@untraced
class EventHandle:
    """An event for the work on the current stream now. On the CPU, that work has ended already."""

    _inputs: object = None

    def __init__(self) -> None:
        self._event = record(current_stream(torch.cuda.current_device())) if uses_gpu() else None

    @classmethod
    def _on(cls, stream: Any) -> "EventHandle":
        handle = cls.__new__(cls)
        handle._event = record(stream) if isinstance(stream, torch.cuda.Stream) else None
        return handle

    def current_stream_wait(self) -> None:
        """Makes the current stream wait for the event. The host does not wait."""
        if self._event is not None:
            self._event.wait(current_stream(internals._cuda_getDevice()))


@untraced
class EventOverlap:
    """What every call returns. `event` is `None` unless the call was asynchronous.

    Leaving `with overlap:` waits for the event, if there is one. `extra_tensors` are kept alive.
    """

    hook_after_wait: Callable[[], Any] | None = None
    _releases_at_exit = False

    def __init__(
        self, event: EventHandle | None = None, extra_tensors: Sequence[Any] | None = None
    ) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Makes the current stream wait, and then runs the hook once and returns its result."""
        require(self.event is not None, "there is no event, as the call was not asynchronous")
        if self.event is not None:
            self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if release_handle:
            self.event = None
        return None if hook is None else hook()

    def wait(self, release_handle: bool = False) -> Any:
        return self.current_stream_wait(release_handle)

    def register_hook_after_wait(self, hook_after_wait: Callable[[], Any]) -> None:
        require(self.hook_after_wait is None, "a hook is registered already")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._releases_at_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        releases, self._releases_at_exit = self._releases_at_exit, False
        if self.event is not None:
            self.current_stream_wait(releases)
