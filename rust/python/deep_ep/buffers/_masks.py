"""The mask methods of `Buffer`. Unlike DeepEP's masks, Ferry's are the same on all ranks."""

import contextlib
import warnings

import torch
from torch import Tensor

from deep_ep._checks import require
from deep_ep.buffers._base import Base
from ferry_ep.errors import ArgumentError, DeviceError, FerryError, MaskedError


class Masks(Base):
    enable_shrink: bool

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks or unmasks a rank.

        If that changes anything, it waits for the other ranks to do the same, or to recover.
        Unmasking also admits a new process that has been invited in the rank's place and is ready.
        """
        ranks = self._rank.ranks
        require(0 <= rank_to_mask < ranks, f"rank {rank_to_mask} is not one of the {ranks}")
        if self._has_failed() or bool(mask) != (rank_to_mask in self._rank.native.state().masked):
            with contextlib.suppress(MaskedError):
                self._rank.native.set_masked((self._rank.stream(), 0), [rank_to_mask], bool(mask))

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes 1 to `mask_status` for each masked rank, and 0 for the others.

        It is queued on the current stream, and can be captured. If an earlier call has failed by
        the time that it runs, the rank at fault gets a 1 too.

        If the host knows of a failure already, and no graph is being captured, it warns, waits for
        the group to recover, and writes the new mask.
        """
        rank, shape = self._rank, list(mask_status.shape)
        require(self.enable_shrink, "the buffer was made without enable_shrink")
        require(
            mask_status.numel() == rank.ranks, f"mask_status is {shape}, for {rank.ranks} ranks"
        )
        state = rank.native.state()
        is_capturing = rank.gpu is not None and torch.cuda.is_current_stream_capturing()
        if is_capturing or not (state.has_failed or state.is_suspended):
            mask = rank.empty(rank.ranks, 1, torch.int32)
            rank.native.query_mask((rank.stream(), 0), mask)
        else:
            if self._has_failed():
                with contextlib.suppress(MaskedError):
                    rank.native.recover((rank.stream(), 0), 0)
            masked = rank.native.state().masked
            mask = torch.tensor([peer in masked for peer in range(rank.ranks)], device="cpu")
        mask_status.copy_(mask.view(shape))

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks the masked ranks that call this too, or for which a new process is ready."""
        has_failed, state = self._has_failed(), self._rank.native.state()
        if has_failed or state.masked or state.is_awaited:
            everyone = list(range(self._rank.ranks))
            self._rank.native.set_masked((self._rank.stream(), 0), everyone, False)

    def _has_failed(self) -> bool:
        """Waits for the queued calls, and says whether any rank is known to have failed."""
        require(self.enable_shrink, "the buffer was made without enable_shrink")
        try:
            self._rank.native.synchronize((self._rank.stream(), 0))
        except (ArgumentError, DeviceError):
            raise
        except FerryError as error:
            message = f"the outputs of this call and those since are void: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return self._rank.native.state().has_failed
