"""What `ElasticBuffer` and `EPBuffer` share: all but the signatures of three methods."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deep_ep import _sizes
from deep_ep._checks import Bias, Rows, UsageError, biases, require, split_scales
from deep_ep._domains import domain_sizes
from deep_ep._streams import InOrder
from deep_ep.buffers import _single_rounding
from deep_ep.buffers._base import Base
from deep_ep.buffers._handle import EPHandle, most_expanded_rows
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry_ep import _native
from ferry_ep._meeting import Peers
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
    def _set_up(
        self,
        group: Any,
        num_bytes: int | None,
        shape: tuple[int, int, int, bool],
        *,
        deterministic: bool,
        allow_hybrid_mode: bool,
        allow_multiple_reduction: bool,
        prefer_overlap_with_compute: bool,
        num_allocated_qps: int,
        timeout: float | None,
        explicitly_destroy: bool,
        balances_load: bool = False,
    ) -> None:
        peers = Peers(group)

        def options() -> Options:
            if balances_load:
                raise UnsupportedError("Ferry does not support lb_allocation_plan_or_num_bytes")
            self.num_bytes = num_bytes or _sizes.elastic_hint(peers.size, *shape)
            return Options(timeout=timeout)

        self._join(peers, options, explicitly_destroy)
        self.group, self.rank_idx, self.num_ranks = group, peers.rank, peers.size
        self.num_max_tokens_per_rank, self.deterministic = shape[0], deterministic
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
        """What `num_bytes` would be. Ferry's memory does not depend on it."""
        return _sizes.elastic_hint(
            Peers(group).size, num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch
        )

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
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
        """Ferry's default budget, which fills the link. Without overlap it is at least 64."""
        return _sizes.align(
            max(self._rank.native.sms, 4 if self.prefer_overlap_with_compute else 64), 2
        )

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return min(
            16 * num_sms + 1 if self.allow_hybrid_mode else min(num_sms, 9), self.num_allocated_qps
        )

    @collective
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Ends on no rank's stream before it has begun on all."""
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

    def _dispatch(
        self,
        call: InOrder,
        x: Rows,
        topk_weights: Tensor | None,
        routing: Routing,
        num_sms: int,
        before_rows: EventHandle | None,
        zeroes: bool,
        column_major: bool,
    ) -> Received:
        rank, (data, scales), handle = self._rank, split_scales(x), routing.handle
        site = (
            rank.stream(),
            num_sms or (handle.num_sms if handle else self.get_theoretical_num_sms(0, 0)),
        )
        if handle is None:
            handle = self._new_handle(site, routing, topk_weights)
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
                plan.move_weights(site, topk_weights, weights, False)
        if tables:
            plan.copy(site, tables)
        if before_rows is not None:
            before_rows.current_stream_wait()
        rows, arrived = rank.dispatch(
            plan,
            site,
            data,
            scales,
            lends=not handle.do_expand,
            padding=(ZERO_GAPS if handle.do_expand else ZERO_ALL) if zeroes else UNTOUCHED,
            scale_strides=(1, _sizes.align(plan.rows, 4)) if column_major else None,
        )
        inputs = (data, scales, routing.topk_idx, topk_weights, routing.statistics)
        event = call.finish(inputs, (rows, arrived, ids, weights, *handle._tensors()))
        return rows if arrived is None else (rows, arrived), ids, weights, handle, event

    def _new_handle(
        self, site: "_native.Site", routing: Routing, weights: Tensor | None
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
            site,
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
            num_sms=site[1],
            num_scaleup_ranks=self.num_scaleup_ranks,
        )
        if routing.statistics is not None:
            routing.statistics.add_(handle.num_unaligned_recv_tokens_per_expert)
        return handle

    def _combine(
        self,
        call: InOrder,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None,
        bias: Bias,
        num_sms: int,
        before_sum: EventHandle | None,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        require(isinstance(handle, EPHandle), "handle: it is not an EPHandle")
        rank, plan, terms, weights = self._rank, handle._plan, biases(bias), None
        site = (rank.stream(), num_sms or handle.num_sms)
        if before_sum is not None:
            before_sum.current_stream_wait()
        # Ferry's combine rounds on each rank with several rows of a token, and on each node.
        if (handle.do_expand and not self.allow_multiple_reduction) or (
            self._has_nodes and not (self.allow_multiple_reduction and self.allow_hybrid_mode)
        ):
            output = _single_rounding.combine(handle, site, x, terms, self.allow_multiple_reduction)
        else:
            output = rank.empty(plan.tokens, matrix("x", x), x.dtype)
            plan.combine(site, x, output, None, terms, True)
        if topk_weights is not None:
            weights = rank.empty(plan.tokens, plan.topk, torch.float32)
            own = (
                topk_weights
                if handle.do_expand
                else rank.local_weights(plan, site, topk_weights, handle._id_type)
            )
            plan.move_weights(site, own, weights, True)
        return output, weights, call.finish((x, topk_weights, *terms), (output, weights))


def longer_timeout(on_host: float, on_gpu: float) -> float | None:
    """Ferry has one timeout. DeepEP's defaults leave it to `FERRY_TIMEOUT`."""
    return None if (on_host, on_gpu) == (300, 100) else max(on_host, on_gpu)


class _NoSuchMethod(UnsupportedError, AttributeError):
    """So that `hasattr` says no."""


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
