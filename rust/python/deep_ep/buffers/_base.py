"""What the buffers of all generations have in common."""

from collections.abc import Callable
from typing import Any

from deep_ep._checks import require
from deep_ep._streams import Streams
from ferry_ep._bootstrap import Peers
from ferry_ep._member import Member
from ferry_ep._rank import Options, Rank


class Base(Member):
    def _join(self, peers: Peers, options: Callable[[], Options], explicitly_destroy: bool) -> None:
        # Megatron-LM frees a tensor by resizing its storage. On the CPU a lent tensor's storage
        # cannot be resized, so nothing is lent there.
        self._rank = Rank(peers, options, lends_on_host=False)
        self._streams = Streams(self._rank.gpu)
        self.explicitly_destroy = explicitly_destroy
        self.runtime: object = self._rank.native

    def get_comm_stream(self) -> Any:
        """The `torch.cuda.Stream` of calls that are asynchronous or have a previous event."""
        return self._streams.communication

    def destroy(self) -> None:
        """Waits for this rank's calls, leaves the group, and gives its memory back.

        Its tensors stay valid, and its handles are refused.
        """
        require(self.explicitly_destroy, "destroy needs a buffer made with explicitly_destroy=True")
        self.runtime = None
        self._rank.close()
