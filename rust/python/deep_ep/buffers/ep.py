"""V2.5's buffer."""

from typing import Any

from torch import Tensor

from deep_ep._checks import Bias, Rows, require
from deep_ep.buffers._handle import EPHandle
from deep_ep.buffers._v2 import V2, Routing, longer_timeout
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry_ep._rank import collective

__all__ = ["EPBuffer", "EPHandle"]


class EPBuffer(V2):
    """`ElasticBuffer` with V2.5's arguments.

    With `defer_epilogue` a call returns only its event, whose first wait returns the rest.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: Any = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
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
            balances_load=bool(lb_allocation_plan_or_num_bytes),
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
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        _check_deferral(defer_epilogue, async_with_compute_stream)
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
            results = self._dispatch(
                call,
                x,
                topk_weights,
                routing,
                num_sms,
                None,
                do_zero_padding,
                use_tma_aligned_col_major_sf,
            )
        return _deferred(results[:-1], results[-1]) if defer_epilogue else results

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
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        _check_deferral(defer_epilogue, async_with_compute_stream)
        with self._streams.call(previous_event, async_with_compute_stream) as call:
            results = self._combine(call, x, handle, topk_weights, bias, num_sms, None)
        return _deferred(results[:-1], results[-1]) if defer_epilogue else results


def _check_deferral(defers: bool, is_async: bool) -> None:
    require(is_async or not defers, "defer_epilogue needs async_with_compute_stream")


def _deferred(results: tuple[Any, ...], event: EventOverlap) -> EventOverlap:
    event.register_hook_after_wait(lambda: results)
    return event
