"""Which stream a call runs on, and what keeps its tensors valid there."""

import os
import sys
from collections.abc import Iterable
from typing import Any

import torch

from deep_ep.utils.event import EventHandle, EventOverlap
from ferry_ep._torch import current_stream, follow, high_priority_stream
from ferry_ep._untraced import may_be_compiled
from ferry_ep.errors import ArgumentError


class InOrder:
    """A call on the current stream, or on the CPU. Like `Beside`, it is a context manager."""

    def __init__(self, is_async: bool) -> None:
        self._is_async = is_async

    def __enter__(self) -> "InOrder":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        pass

    def follow_caller(self) -> None:
        """Makes the call wait for all that is on the caller's stream, whatever its event covers."""

    def finish(self, inputs: Iterable[Any], outputs: Iterable[Any]) -> EventOverlap:
        return EventOverlap(EventHandle._on(None) if self._is_async else None)


class Beside(InOrder):
    """A call on the communication stream, which is torch's current one meanwhile.

    Outputs are allocated on that stream too. A block from the caller's stream could still be in use
    by work that the event `previous` does not cover.

    Unless the call `overlaps`, the caller's stream waits for it at once. With `holds_inputs` the
    event keeps the inputs alive, instead of `record_stream`.
    """

    def __init__(
        self,
        stream: torch.cuda.Stream,
        previous: EventHandle | None,
        is_async: bool,
        overlaps: bool,
        holds_inputs: bool,
    ) -> None:
        self._stream, self._previous, self._is_async = stream, previous, is_async
        self._caller, self._overlaps = current_stream(stream.device_index), overlaps
        self._holds_inputs = holds_inputs

    def __enter__(self) -> "Beside":
        if self._previous is None or self._previous._event is None:
            follow(self._stream, self._caller)
        else:
            self._previous._event.wait(self._stream)
        torch.cuda.set_stream(self._stream)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is not None or not self._overlaps:
            follow(self._caller, self._stream)
        torch.cuda.set_stream(self._caller)

    def follow_caller(self) -> None:
        follow(self._stream, self._caller)

    def finish(self, inputs: Iterable[Any], outputs: Iterable[Any]) -> EventOverlap:
        for tensor in outputs:
            if tensor is not None:
                tensor.record_stream(self._caller)
        if not self._is_async:
            return EventOverlap()
        event = EventHandle._on(self._stream)
        if self._holds_inputs:
            event._inputs = inputs
        else:
            for tensor in inputs:
                if tensor is not None:
                    tensor.record_stream(self._stream)
        return EventOverlap(event)


class Streams:
    """Chooses the stream of each call.

    A call that nothing can overlap with stays on the current stream, which saves two waits.
    """

    def __init__(self, gpu: int | None) -> None:
        # V2 sets this from `EP_AVOID_RECORD_STREAM`.
        self.holds_inputs = False
        self._is_gpu = gpu is not None
        self._in_order = InOrder(False)
        self._overlap = os.environ.get("FERRY_OVERLAP") or "auto"
        if self._overlap not in ("auto", "on", "off"):
            raise ArgumentError(f'FERRY_OVERLAP: "{self._overlap}" is not auto, on or off')
        # torchtitan's operators may be replayed from a traced graph, where nothing shows that its
        # wait is gone. Otherwise it waits for each call at once, so it has no overlap to lose.
        if self._overlap == "auto" and "torchtitan.distributed.deepep.deepep" in sys.modules:
            self._overlap = "off"
        self.communication: Any = torch.cpu.Stream() if gpu is None else high_priority_stream(gpu)

    def may_overlap(self) -> bool:
        """Whether the caller can be trusted to wait for the event of an asynchronous call.

        Compiled code cannot: events are not traceable, so it may leave out the wait.
        """
        return not may_be_compiled() if self._overlap == "auto" else self._overlap == "on"

    def call(self, previous: EventOverlap | EventHandle | None, is_async: object) -> InOrder:
        event = previous.event if isinstance(previous, EventOverlap) else previous
        if self._is_gpu and (is_async or event is not None):
            overlaps = bool(is_async) and self.may_overlap()
            return Beside(self.communication, event, bool(is_async), overlaps, self.holds_inputs)
        return InOrder(True) if is_async else self._in_order
