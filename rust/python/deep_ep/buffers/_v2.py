"""DeepEP's V2 API, which `ElasticBuffer` and `EPBuffer` offer with different signatures."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_ep import _sizes
from deep_ep._checks import Bias, Rows, UsageError, biases, require, split_scales
from deep_ep._domains import domain_sizes
from deep_ep.buffers import _single_rounding
from deep_ep.buffers._base import Base
from deep_ep.buffers._handle import EPHandle, most_expanded_rows
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry_ep import _native
from ferry_ep._bootstrap import Peers
from ferry_ep._rank import UNTOUCHED, ZERO_ALL, ZERO_GAPS, Options, collective, matrix
from ferry_ep.errors import UnsupportedError

Received = tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]

_UNSUPPORTED = ("engram_", "pp_", "lb_", "all_gather", "resize")


class Routing(NamedTuple):
    """The arguments of a dispatch that a handle may stand in for."""

    handle: EPHandle | None
    topk_idx: Tensor | None
    num_experts: int | None
    num_max_tokens_per_rank: int | None
    expert_alignment: int | None
    do_expand: bool
    do_cpu_sync: bool | None
    do_handle_copy: bool
    statistics: Tensor | None


class V2(Base):
    """All that `ElasticBuffer` and `EPBuffer` do, with the arguments in `ElasticBuffer`'s order.

    Each of them makes `dispatch` and `combine` `collective` itself, so that a call is wrapped once.
    """

    # Whether the caller has asked for V2.5's load balancing, which Ferry refuses.
    _balances_load = False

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
        peers = Peers(group)
        shape = (num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch)

        def options() -> Options:
            if self._balances_load:
                raise UnsupportedError("Ferry does not support lb_allocation_plan_or_num_bytes")
            self.num_bytes = num_bytes or _sizes.elastic_hint(peers.size, *shape)
            return Options(timeout=_longer_timeout(num_cpu_timeout_secs, num_gpu_timeout_secs))

        self._join(peers, options, explicitly_destroy)
        self.group, self.rank_idx, self.num_ranks = group, peers.rank, peers.size
        self.num_max_tokens_per_rank, self.deterministic = num_max_tokens_per_rank, deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or (129 if allow_hybrid_mode else 17)
        nodes = self._rank.native.nodes
        self.num_rdma_ranks, self.num_nvlink_ranks = physical = domain_sizes(nodes)
        self.num_scaleout_ranks, self.num_scaleup_ranks = (
            physical if allow_hybrid_mode else (1, peers.size)
        )
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(peers.rank, self.num_scaleup_ranks)
        self._has_nodes = max(nodes) > 0

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """The default of `num_bytes`. The memory that Ferry allocates does not depend on it."""
        return _sizes.elastic_hint(
            Peers(group).size, num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch
        )

    @staticmethod
    def capture() -> EventHandle:
        """An event for the work that is on the current stream now."""
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The number of nodes, and the number of ranks in each."""
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        """The physical sizes, or `(1, ranks)` without `allow_hybrid_mode`."""
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """Ferry's default SM budget, or at least 64 without `prefer_overlap_with_compute`."""
        return _sizes.align(
            max(self._rank.native.sms, 4 if self.prefer_overlap_with_compute else 64), 2
        )

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """A value for `num_qps`, which Ferry accepts and ignores."""
        return min(
            16 * num_sms + 1 if self.allow_hybrid_mode else min(num_sms, 9), self.num_allocated_qps
        )

    @collective
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Makes the current stream wait until every rank's stream has reached its barrier."""
        rank = self._rank
        if with_cpu_sync and rank.gpu is not None:
            rank.native.synchronize((rank.stream(), 0))
            torch.cuda.synchronize(rank.gpu)
        rank.native.barrier((rank.stream(), 0))
        if with_cpu_sync:
            rank.native.synchronize((rank.stream(), 0))

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_UNSUPPORTED) or "agrs" in name:
            raise _NoSuchMethod(f"Ferry does not support {name}, only dispatch and combine")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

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
        """Sends each token to its experts' ranks, by `topk_idx` or along an earlier `handle`.

        A token gets one row on each of those ranks, or with `do_expand` one row for each of its
        experts. `do_zero_padding` zeroes the rows that align the experts, or without `do_expand`
        the rows past the last token.

        Returns the rows, their local expert ids and weights, a handle, and an event.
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
            rank, (data, scales) = self._rank, split_scales(x)
            launch = (
                rank.stream(),
                num_sms or (handle.num_sms if handle else self.get_theoretical_num_sms(0, 0)),
            )
            if handle is None:
                handle = self._new_handle(launch, routing, topk_weights)
            else:
                _check_cached(routing, handle)
            plan, ids, weights, tables = handle._plan, None, None, []
            if not handle.do_expand:
                ids = rank.empty(plan.rows, plan.topk, handle._id_type)
                tables.append(("topk_idx", ids))
            if topk_weights is not None:
                weights = (
                    rank.vector(plan.rows, torch.float32)
                    if handle.do_expand
                    else rank.empty(plan.rows, plan.topk, torch.float32)
                )
                if routing.handle is None:
                    tables.append(("weights", weights))
                else:
                    plan.move_weights(launch, topk_weights, weights, False)
            if tables:
                plan.copy(launch, tables)
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            zeroed = ZERO_GAPS if handle.do_expand else ZERO_ALL
            column_major = use_tma_aligned_col_major_sf
            rows, arrived = rank.dispatch(
                plan,
                launch,
                data,
                scales,
                lends=not handle.do_expand,
                padding=zeroed if do_zero_padding else UNTOUCHED,
                scale_strides=(1, _sizes.align(plan.rows, 4)) if column_major else None,
            )
            inputs = (data, scales, routing.topk_idx, topk_weights, routing.statistics)
            event = call.finish(inputs, (rows, arrived, ids, weights, *handle._tensors()))
            return rows if arrived is None else (rows, arrived), ids, weights, handle, event

    def _new_handle(
        self, launch: "_native.LaunchConfig", routing: Routing, weights: Tensor | None
    ) -> EPHandle:
        rank, ids, experts = self._rank, routing.topk_idx, routing.num_experts
        if ids is None or experts is None:
            raise UsageError("without a handle, dispatch needs topk_idx and num_experts")
        topk, alignment = matrix("topk_idx", ids), routing.expert_alignment or 1
        tokens = routing.num_max_tokens_per_rank or self.num_max_tokens_per_rank
        if ids.shape[0] > tokens or alignment < 1:
            raise UsageError(
                f"there are {len(ids)} tokens, num_max_tokens_per_rank is {tokens}, "
                f"and expert_alignment is {alignment}"
            )
        most = None
        if routing.do_cpu_sync is not None and not routing.do_cpu_sync:
            most = rank.ranks * tokens
            if routing.do_expand:
                most = most_expanded_rows(most, topk, len(rank.local_experts(experts)), alignment)
        plan = _native.Plan(
            rank.native,
            launch,
            ids,
            experts,
            weights=weights,
            alignment=alignment if routing.do_expand else None,
            max_rows=most,
            keeps_weights=True,
        )
        handle = EPHandle(
            rank,
            plan,
            ids.clone() if routing.do_handle_copy else ids,
            num_experts=experts,
            num_max_tokens_per_rank=tokens,
            expert_alignment=alignment,
            do_expand=bool(routing.do_expand),
            num_sms=launch[1],
            num_scaleup_ranks=self.num_scaleup_ranks,
        )
        if routing.statistics is not None:
            routing.statistics.add_(handle.num_unaligned_recv_tokens_per_expert)
        return handle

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
        """Returns the rows to their source ranks, and sums each token's rows there.

        `topk_weights` are brought back beside the rows. As in DeepEP, they multiply nothing.
        """
        with self._streams.call(previous_event, async_with_compute_stream) as call:
            require(isinstance(handle, EPHandle), "handle: it is not an EPHandle")
            rank, plan, terms, weights = self._rank, handle._plan, biases(bias), None
            launch = (rank.stream(), num_sms or handle.num_sms)
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            # Ferry's combine rounds a partial sum on each rank that has several rows of a token,
            # and on each node. Where the options rule that out, the sum is made in another way.
            if (handle.do_expand and not self.allow_multiple_reduction) or (
                self._has_nodes and not (self.allow_multiple_reduction and self.allow_hybrid_mode)
            ):
                output = _single_rounding.combine(
                    handle, launch, x, terms, self.allow_multiple_reduction
                )
            else:
                output = rank.empty(plan.tokens, matrix("x", x), x.dtype)
                plan.combine(launch, x, output, None, terms, True)
            if topk_weights is not None:
                weights = rank.empty(plan.tokens, plan.topk, torch.float32)
                own = (
                    topk_weights
                    if handle.do_expand
                    else rank.local_weights(plan, launch, topk_weights, handle._id_type)
                )
                plan.move_weights(launch, own, weights, True)
            return output, weights, call.finish((x, topk_weights, *terms), (output, weights))


def _longer_timeout(on_host: float, on_gpu: float) -> float | None:
    """Ferry has one timeout for DeepEP's two. If both are the defaults, `FERRY_TIMEOUT` decides."""
    return None if (on_host, on_gpu) == (300, 100) else max(on_host, on_gpu)


class _NoSuchMethod(UnsupportedError, AttributeError):
    """An unsupported method. It is an `AttributeError` too, so that `hasattr` returns false."""


def _check_cached(routing: Routing, handle: EPHandle) -> None:
    require(isinstance(handle, EPHandle), "handle: it is not an EPHandle")
    require(
        routing.topk_idx is None and not routing.do_cpu_sync,
        "with a handle there is no topk_idx or do_cpu_sync",
    )
    for name in ("num_experts", "num_max_tokens_per_rank", "expert_alignment", "do_expand"):
        given, kept = getattr(routing, name), getattr(handle, name)
        if given is not None and given != kept:
            raise UsageError(f"{name} is {given}, but the handle's is {kept}")
