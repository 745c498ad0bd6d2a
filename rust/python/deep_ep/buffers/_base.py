"""What the buffers of all generations have in common."""

import weakref
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor

from deep_ep._checks import require
from deep_ep._streams import Streams
from ferry_ep._bootstrap import Peers
from ferry_ep._member import Member
from ferry_ep._rank import Options, Rank


class Base(Member):
    # The tensor that V1's next low-latency combine with `zero_copy` reads.
    _combine_buffer: Tensor | None = None

    def _join(self, peers: Peers, options: Callable[[], Options], explicitly_destroy: bool) -> None:
        def sized() -> Options:
            return options()._replace(expected_bytes=self._declared_bytes())

        # Megatron-LM frees a tensor by resizing its storage. On the CPU a lent tensor's storage
        # cannot be resized, so nothing is lent there.
        self._rank = Rank(peers, sized, lends_on_host=False)
        self._streams = Streams(self._rank.gpu)
        self.explicitly_destroy = explicitly_destroy
        self.runtime: object = self._rank.native

    def get_comm_stream(self) -> Any:
        """The `torch.cuda.Stream` of calls that are asynchronous or have a previous event."""
        return self._streams.communication

    def suspend(self) -> None:
        """As `ferry_ep.Group.suspend`. DeepEP has no such method."""
        # The buffer's own reference to a zero-copy tensor must not be what refuses the call.
        last = self._combine_buffer
        if last is None or not self._rank.arena.holds(last.data_ptr()):
            return super().suspend()
        kept, last, self._combine_buffer = weakref.ref(last), None, None
        try:
            super().suspend()
        finally:
            self._combine_buffer = kept()

    def destroy(self) -> None:
        """Waits for this rank's calls, leaves the group, and gives its memory back.

        Its tensors stay valid, and its handles are refused.
        """
        require(self.explicitly_destroy, "destroy needs a buffer made with explicitly_destroy=True")
        self.runtime = self._combine_buffer = None
        self._rank.close()

    def _declared_bytes(self) -> int | None:
        """The size that the caller has given for normal mode, or `None` if it has given none."""
        size = getattr(self, "num_bytes", None) or getattr(self, "num_nvl_bytes", None)
        if isinstance(size, Real) and 0 < float(size) < 1 << 62:
            return int(float(size))
        return 0 if getattr(self, "low_latency_mode", False) else None
