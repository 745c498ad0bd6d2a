"""V2's buffer."""

from typing import Any

from torch import Tensor

from deep_ep._checks import Bias, Rows
from deep_ep.buffers._handle import EPHandle
from deep_ep.buffers._v2 import V2, Received, Routing, longer_timeout
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry_ep._rank import collective

__all__ = ["EPHandle", "ElasticBuffer"]


class ElasticBuffer(V2):
    """A rank's membership of a group. Any call fits, whatever the sizes given here."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        self._set_up(
            group,
            num_bytes,
            (num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch),
            deterministic=deterministic,
            allow_hybrid_mode=allow_hybrid_mode,
            allow_multiple_reduction=allow_multiple_reduction,
            prefer_overlap_with_compute=prefer_overlap_with_compute,
            num_allocated_qps=num_allocated_qps,
            timeout=longer_timeout(num_cpu_timeout_secs, num_gpu_timeout_secs),
            explicitly_destroy=explicitly_destroy,
        )

    @collective
    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> Received:
        """Gives a token a row on each of its ranks, or with `do_expand` for each of its experts.

        Without `do_expand`, `do_zero_padding` zeroes the rows past the last token.
        """
        routing = Routing(
            handle,
            topk_idx,
            num_experts,
            num_max_tokens_per_rank,
            expert_alignment,
            do_expand,
            do_cpu_sync,
            do_handle_copy,
            cumulative_local_expert_recv_stats,
        )
        with self._streams.call(previous_event, async_with_compute_stream) as call:
            return self._dispatch(
                call,
                x,
                topk_weights,
                routing,
                num_sms,
                previous_event_before_epilogue,
                do_zero_padding,
                use_tma_aligned_col_major_sf,
            )

    @collective
    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sums each token's rows, and brings back its `topk_weights`, which multiply nothing."""
        with self._streams.call(previous_event, async_with_compute_stream) as call:
            return self._combine(
                call, x, handle, topk_weights, bias, num_sms, previous_event_before_epilogue
            )
