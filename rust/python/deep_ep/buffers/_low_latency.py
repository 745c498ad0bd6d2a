"""The low-latency methods of `Buffer`."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deep_ep._checks import Rows, UsageError, refuse_extensions
from deep_ep._sizes import low_latency_hint
from deep_ep.buffers import _forks
from deep_ep.buffers._base import Base
from deep_ep.buffers._strided import StridedOutputs, is_dense
from deep_ep.buffers._tuples import LowLatencyHandle as Handle
from deep_ep.buffers._tuples import low_latency_plan_of, new_low_latency_handle
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry_ep import _native
from ferry_ep._formats import FormatOptions, ScalesAndPayload
from ferry_ep._native import Cast, ScaleLayout
from ferry_ep._rank import collective, matrix
from ferry_ep._torch import current_stream, dense, dense_rows, follow

_COLUMNS = ScaleLayout.COLUMNS
Hook = Callable[[], None] | None


class LowLatency(Base):
    low_latency_mode: bool
    # The tensor that the next combine with `zero_copy` reads.
    _combine_buffer: Tensor | None = None

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The `num_rdma_bytes` that DeepEP would need.

        Ferry remembers the shape behind each hint. A buffer that this process makes with the hinted
        size therefore allocates only what Ferry needs for that shape.
        """
        return low_latency_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Does nothing, because Ferry needs no cleaning between normal and low-latency calls."""

    @collective
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
        use_ue8m0_for_sf: bool = False,
        **extensions: Any,
    ) -> tuple[Rows, Tensor, Handle, EventOverlap, Hook]:
        """Sends each token to each of its experts, without waiting on the host.

        Returns the rows, each local expert's number of tokens, a handle, an event and a hook. The
        rows are `[local experts, ranks * num_max_dispatch_tokens_per_rank, hidden]`, and with
        `use_fp8` are paired with their scales. With `return_recv_hook`, only the send half is
        queued, and calling the hook queues the receive half.

        With `use_nvfp4` the rows are a view `[capacity, hidden / 2, local experts]`, and their
        scales are in the swizzled tiles of FlashInfer's grouped GEMM.
        """
        if extensions:
            refuse_extensions("low_latency_dispatch", extensions)
        sizes, hidden = (num_max_dispatch_tokens_per_rank, num_experts), matrix("x", x)
        experts, rows = outer = self._packed_shape(*sizes)
        allocate, extras = self._rank.allocate, None
        received: Rows
        if use_nvfp4:
            if use_fp8:
                raise UsageError("use_nvfp4 needs use_fp8=False")
            refuse_extensions("low_latency_dispatch", {"use_ue8m0_for_sf": use_ue8m0_for_sf})
            formats = FormatOptions("nvfp4", None, _forks.one_global_scale(x_global_scale), "tiles")
            output, tiles, _ = formats.allocate(allocate, x, outer)
            assert tiles is not None
            extras = formats.with_outputs(tiles, None)
            received = output.permute(1, 2, 0), _forks.swizzled(tiles)
        elif use_fp8:
            if use_ue8m0 and not round_scale:
                raise UsageError("use_ue8m0 needs round_scale")
            # This is `FormatOptions.allocate` written out, to save host time in each decoding step.
            if use_ue8m0:
                kind, columns, scale_type = Cast.FP8_UE8M0, -(-hidden // 512), torch.int32
            else:
                kind = Cast.FP8_POWER_OF_TWO if round_scale else Cast.FP8
                columns, scale_type = -(-hidden // 128), torch.float32
            scales = allocate((experts, rows, columns), (rows * columns, 1, rows), scale_type)
            output = allocate(
                (experts, rows, hidden), (rows * hidden, hidden, 1), torch.float8_e4m3fn
            )
            extras, received = ScalesAndPayload(kind, scales, _COLUMNS), (output, scales)
        else:
            received = output = allocate(
                (experts, rows, hidden), (rows * hidden, hidden, 1), x.dtype
            )
        statistics = (cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats)
        return received, *self._dispatch_packed(
            x,
            topk_idx,
            (*sizes, hidden),
            output,
            extras,
            statistics,
            async_finish,
            return_recv_hook,
        )

    @collective
    def low_latency_dispatch_fp4(
        self,
        x: Tensor,
        x_scales: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        *,
        per_token_scale: Tensor | None = None,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        swizzle_scales: bool = False,
    ) -> tuple[tuple[Tensor, ...], Tensor, Handle, EventOverlap, Hook]:
        """As `low_latency_dispatch`, for rows that are NVFP4 already.

        `x` is `[tokens, hidden / 2]`, `x_scales` is `[tokens, hidden / 16]`, and `per_token_scale`
        is `[tokens]` of float32. Each of them arrives with `[local experts, capacity]` in place of
        `tokens`, but with `swizzle_scales` the scales arrive as they do with `use_nvfp4`.
        """
        sizes, hidden = (num_max_dispatch_tokens_per_rank, num_experts), 2 * matrix("x", x)
        formats = FormatOptions(
            scales=_forks.scale_words(x, x_scales),
            scale_layout="tiles" if swizzle_scales else "rows",
            payload=None if per_token_scale is None else per_token_scale.reshape(len(x), 1),
        )
        outer = self._packed_shape(*sizes)
        output, scales, payload = formats.allocate(self._rank.allocate, x, outer)
        assert scales is not None
        arrived = _forks.swizzled(scales) if swizzle_scales else scales.view(x_scales.dtype)
        received = (output, arrived) if payload is None else (output, arrived, payload[..., 0])
        extras = formats.with_outputs(scales, payload)
        return received, *self._dispatch_packed(
            x,
            topk_idx,
            (*sizes, hidden),
            output,
            extras,
            (None, None),
            async_finish,
            return_recv_hook,
        )

    def _packed_shape(self, tokens: int, experts: int) -> tuple[int, int]:
        """The local experts, and the rows that each has room for."""
        if not self.low_latency_mode:
            raise UsageError("the buffer was made without low_latency_mode")
        if tokens < 1 or experts < 1:
            raise UsageError(
                f"the most tokens, {tokens}, and the experts, {experts}, must be positive"
            )
        return len(self._rank.local_experts(experts)), self._rank.ranks * tokens

    def _dispatch_packed(
        self,
        x: Tensor,
        topk_idx: Tensor,
        sizes: tuple[int, int, int],
        output: Tensor,
        extras: ScalesAndPayload | None,
        statistics: tuple[Tensor | None, Tensor | None],
        async_finish: bool,
        return_recv_hook: bool,
    ) -> tuple[Tensor, Handle, EventOverlap, Hook]:
        """`sizes` are the most tokens, the experts and the hidden size."""
        rank, (tokens, num_experts, hidden), (experts, rows, _) = self._rank, sizes, output.shape
        allocate, ranks = rank.allocate, rank.ranks
        counts = allocate((experts,), (1,), torch.int32)
        sources = allocate((experts, rows), (rows, 1), torch.int32)
        ranges = allocate((experts, ranks), (ranks, 1), torch.int64)
        load, waits = statistics
        x, topk_idx, strided = dense_rows(x), dense(topk_idx), None
        if not ((load is None or is_dense(load)) and (waits is None or is_dense(waits))):
            strided = StridedOutputs()
            load = strided.stand_in("cumulative_local_expert_recv_stats", load, True)
            waits = strided.stand_in("dispatch_wait_recv_cost_stats", waits, True)

        launch = self._begin(async_finish, return_recv_hook)
        plan, in_flight = _native.low_latency_dispatch(
            rank.native,
            launch,
            x,
            topk_idx,
            max_tokens=tokens,
            experts=num_experts,
            output=output,
            extras=extras,
            rows_per_expert=counts,
            source_token=sources,
            source_range=ranges,
            expert_load=load,
            wait_ns=waits,
            is_split=bool(return_recv_hook),
        )
        handle = new_low_latency_handle(plan, rank, sources, ranges, (tokens, hidden, num_experts))
        if strided is not None:
            self._follow_with(strided, async_finish, return_recv_hook)
        event = (
            self._event((x, topk_idx, output, extras, counts, handle, load, waits, strided))
            if async_finish
            else EventOverlap()
        )
        hook = None if in_flight is None else partial(self._receive, in_flight, launch, strided)
        return counts, handle, event, hook

    @collective
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
        **extensions: Any,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        """Returns each token's weighted sum, an event, and a hook as in `low_latency_dispatch`.

        Rows are found by expert, so `topk_idx` may name a token's experts in any order, leave some
        out or repeat them. An expert that the token was not dispatched to is an error.

        `use_logfmt` is accepted, but rows still travel uncompressed.

        With `overlap`, rows are sent as the GEMM finishes them: each block of `block_m` rows once
        its entry of `comp_signal` has reached `threshold`, or each expert's once its entry of
        `src_signals` has reached `src_signal_expect_value`. The handle has `packed_recv_count`.
        """
        if extensions:
            refuse_extensions("low_latency_combine", extensions)
        plan = low_latency_plan_of(handle)
        if zero_copy:
            if self._combine_buffer is None:
                raise UsageError("zero_copy needs get_next_low_latency_combine_buffer")
            if x.shape != self._combine_buffer.shape:
                shapes = f"x is {list(x.shape)}, and that is {list(self._combine_buffer.shape)}"
                raise UsageError(f"zero_copy reads the last combine buffer, but {shapes}")
            x = self._combine_buffer
        ready = None
        if overlap:
            if not is_dense(x):
                raise UsageError("x: with overlap it must be contiguous, as it is not yet complete")
            ready = _forks.ready_counters(
                comp_signal, block_m, threshold, num_sms, src_signals, src_signal_expect_value
            )
        x, topk_idx, topk_weights = dense(x), dense(topk_idx), dense(topk_weights)
        sums, waits, strided = out, combine_wait_recv_cost_stats, None
        if not ((out is None or is_dense(out)) and (waits is None or is_dense(waits))):
            strided = StridedOutputs()
            sums = strided.stand_in("out", out, False)
            waits = strided.stand_in("combine_wait_recv_cost_stats", waits, True)
        if out is None or sums is None:
            sums = out = self._rank.empty(topk_idx.shape[0], x.shape[-1], x.dtype)

        launch = self._begin(async_finish, return_recv_hook)
        in_flight = plan.combine(
            launch,
            x,
            topk_idx,
            topk_weights,
            output=sums,
            ready=ready,
            wait_ns=waits,
            is_split=bool(return_recv_hook),
        )
        if strided is not None:
            self._follow_with(strided, async_finish, return_recv_hook)
        event = (
            self._event((x, topk_idx, topk_weights, out, waits, handle, strided, ready))
            if async_finish
            else EventOverlap()
        )
        hook = None if in_flight is None else partial(self._receive, in_flight, launch, strided)
        return out, event, hook

    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """The tensor that the next combine with `zero_copy` reads, for the experts to fill.

        If the arena has room for it, peers read it in place.
        """
        (experts, rows), hidden, self._combine_buffer = handle[0].shape, handle[3], None
        tensor = self._rank.lend(experts * rows, hidden, torch.bfloat16)
        if tensor is None:
            tensor = self._rank.empty(experts * rows, hidden, torch.bfloat16)
        self._combine_buffer = tensor.view(experts, rows, hidden)
        return self._combine_buffer

    def suspend(self) -> None:
        # The buffer's own reference to a zero-copy tensor must not be what refuses the call.
        last = self._combine_buffer
        if last is None or not self._rank.arena.holds(last.data_ptr()):
            return super().suspend()
        kept, last, self._combine_buffer = weakref.ref(last), None, None
        try:
            super().suspend()
        finally:
            self._combine_buffer = kept()

    def _receive(
        self,
        in_flight: _native.InFlight,
        launch: "_native.LaunchConfig",
        strided: StridedOutputs | None,
    ) -> None:
        """The hook. It is a method so that a hook keeps its buffer open."""
        in_flight.receive(launch)
        if strided is not None:
            strided.write_back()

    def _follow_with(self, strided: StridedOutputs, is_async: bool, is_split: bool) -> None:
        """Queues the writes to strided outputs behind the call, or leaves them to its hook."""
        gpu = self._rank.gpu
        if gpu is not None:
            strided.stream = self._streams.communication if is_async else current_stream(gpu)
        if not is_split:
            strided.write_back()

    def _begin(self, is_async: bool, is_split: bool) -> "_native.LaunchConfig":
        gpu = self._rank.gpu
        if is_async and is_split:
            raise UsageError("async_finish and return_recv_hook exclude each other")
        if not is_async or gpu is None:
            return self._rank.stream(), 0
        follow(self._streams.communication, current_stream(gpu))
        return self._streams.communication.cuda_stream, 0

    def _event(self, used: tuple[Any, ...]) -> EventOverlap:
        """An event for the call just queued, which keeps the `used` tensors alive.

        `record_stream` would do that too, but in a capture would keep them until the capture ends.
        """
        event = EventHandle._on(self._streams.communication)
        if not self._streams.may_overlap():
            event.current_stream_wait()
        return EventOverlap(event, used)
