"""DeepEP's V2 API, which `ElasticBuffer` and `EPBuffer` offer with different signatures."""

import os
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from deep_ep import _sizes
from deep_ep._checks import Bias, Rows, UsageError, all_dense, biases, require, split_scales
from deep_ep._domains import domain_sizes
from deep_ep.buffers import _edits
from deep_ep.buffers._base import Base
from deep_ep.buffers._handle import EPHandle, Made, by_scaleup_rank, most_expanded_rows
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry_ep import _native
from ferry_ep._bootstrap import Peers
from ferry_ep._rank import (
    BY_SLOT,
    ONCE,
    UNTOUCHED,
    WITHOUT_NODES,
    ZERO_ALL,
    ZERO_GAPS,
    Options,
    PlanRequest,
    Rank,
    collective,
    matrix,
)
from ferry_ep._torch import dense, dense_rows, internals
from ferry_ep.errors import UnsupportedError

T = TypeVar("T")

Received = tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]

# The positional arguments of `_native.Plan`, after the group.
_FreshDispatch = tuple[
    "_native.LaunchConfig", PlanRequest, _native.Counted | None, "_native.Rows", _native.Padding
]

_NOTHING: tuple[Tensor | None, ...] = ()
_UNSUPPORTED = ("engram_", "pp_", "all_gather", "resize")


class _Default(int):
    """A default that can be told from the same number given by the caller."""


CPU_TIMEOUT, GPU_TIMEOUT = _Default(300), _Default(100)
_SERVICE_LEVEL = _Default(3)


class V2(Base):
    """All that `ElasticBuffer` and `EPBuffer` do, with the arguments in `ElasticBuffer`'s order.

    Each of them makes `dispatch` and `combine` `collective` itself, so that a call is wrapped once.
    """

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
        sl_idx: int | None = _SERVICE_LEVEL,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = CPU_TIMEOUT,
        num_gpu_timeout_secs: float = GPU_TIMEOUT,
        explicitly_destroy: bool = False,
    ) -> None:
        peers = Peers(group)
        shape = (num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch)

        def options() -> Options:
            self.num_bytes = num_bytes or _sizes.elastic_hint(peers.size, *shape)
            timeout = _timeout(num_cpu_timeout_secs, num_gpu_timeout_secs)
            return Options(timeout=timeout, expected_bytes=_sizes.expected_bytes(self.num_bytes))

        self._join(peers, options, explicitly_destroy)
        self._streams.holds_inputs = os.environ.get("EP_AVOID_RECORD_STREAM", "") not in ("", "0")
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
        if self._has_nodes:
            _check_service_level(sl_idx)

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
        """The default of `num_bytes`. It limits no call, but a small one saves staging memory."""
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
        """The SMs of a call without `num_sms`, rounded up to an even number of at least 4.

        It is Ferry's default, or without `prefer_overlap_with_compute` the group's largest.
        """
        native = self._rank.native
        sms = native.sms if self.prefer_overlap_with_compute else native.most_sms
        return max(sms + sms % 2, 4)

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
        with self._streams.call(previous_event, async_with_compute_stream) as call:
            rank, (data, scales) = self._rank, split_scales(x)
            statistics, checked = cumulative_local_expert_recv_stats, _NOTHING
            own: tuple[Tensor, ...] = ()
            if handle is None:
                launch = (rank.stream(), num_sms or self.get_theoretical_num_sms(0, 0))
                tokens = num_max_tokens_per_rank or self.num_max_tokens_per_rank
                alignment = expert_alignment or 1
                request = self._request(
                    topk_idx, topk_weights, num_experts, tokens, alignment, do_expand, do_cpu_sync
                )
                count, counted = rank.count(launch, request)
                topk, id_type = request.topk_idx.shape[1], request.topk_idx.dtype
            else:
                if _edits.may_be_edited(handle):
                    call.follow_caller()
                    _edits.check_unedited(handle, self.num_scaleup_ranks)
                    checked = _edits.tensors(handle)
                require(
                    topk_idx is None and not do_cpu_sync,
                    "with a handle there is no topk_idx or do_cpu_sync",
                )
                settings = (num_experts, num_max_tokens_per_rank, expert_alignment, do_expand)
                _edits.check_sizes(handle)
                _check_repeated(handle, settings)
                launch, do_expand = (rank.stream(), num_sms or handle.num_sms), handle.do_expand
                plan = handle._made.plan
                count, topk, id_type = plan.rows, plan.topk, handle._made.ids.dtype

            strides = (1, _sizes.align(count, 4)) if use_tma_aligned_col_major_sf else None
            moved = rank.with_outputs(count, dense_rows(data), scales, not do_expand, strides)
            ids, weights = None if do_expand else rank.empty(count, topk, id_type), None
            if topk_weights is not None:
                weights = (
                    rank.vector(count, torch.float32)
                    if do_expand
                    else rank.empty(count, topk, torch.float32)
                )
            padding = (ZERO_GAPS if do_expand else ZERO_ALL) if do_zero_padding else UNTOUCHED
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()

            if handle is None:
                handle, own = self._plan_and_dispatch(
                    (launch, request, counted, moved, padding),
                    (ids, weights, statistics),
                    tokens,
                    alignment,
                    None if do_handle_copy else topk_idx,
                )
            else:
                if topk_weights is not None and weights is not None:
                    plan.move_weights(launch, dense(topk_weights), weights, False)
                if ids is not None:
                    plan.copy(launch, [("topk_idx", ids)])
                plan.dispatch(launch, moved, padding)
            rows, arrived = moved[1], None if moved[2] is None else moved[2][1]
            inputs = (data, scales, topk_idx, topk_weights, statistics, *checked)
            event = call.finish(inputs, (rows, arrived, ids, weights, *own))
            return rows if arrived is None else (rows, arrived), ids, weights, handle, event

    def _request(
        self,
        ids: Tensor | None,
        weights: Tensor | None,
        experts: int | None,
        tokens: int,
        alignment: int,
        expands: bool,
        syncs: bool | None,
    ) -> PlanRequest:
        if ids is None or experts is None:
            raise UsageError("without a handle, dispatch needs topk_idx and num_experts")
        rank, topk = self._rank, matrix("topk_idx", ids)
        if alignment < 1:
            raise UsageError(f"expert_alignment: {alignment} is not a positive number")
        held = None if syncs is None or syncs else rank.ranks * tokens
        if held is not None and ids.shape[0] > tokens:
            raise UsageError(
                f"there are {len(ids)} tokens, but num_max_tokens_per_rank is {tokens}, "
                "and without do_cpu_sync that sizes the outputs of all ranks"
            )
        ids, weights = ids.contiguous(), None if weights is None else dense(weights)
        if not expands:
            return PlanRequest(ids, experts, weights, None, held, None, False, True)
        rows = held and most_expanded_rows(held, topk, len(rank.local_experts(experts)), alignment)
        return PlanRequest(ids, experts, weights, alignment, rows, held)

    def _plan_and_dispatch(
        self,
        call: _FreshDispatch,
        outputs: tuple[Tensor | None, Tensor | None, Tensor | None],
        tokens: int,
        alignment: int,
        callers_ids: Tensor | None,
    ) -> tuple[EPHandle, tuple[Tensor, ...]]:
        """Queues a fresh dispatch, which fills the handle's tensors and `outputs` as it plans.

        Those are the received ids and weights, and the statistics. The handle refers to
        `callers_ids`, or without them has a copy. It is returned with the tensors made for it.
        """
        rank, (launch, request, *_), (ids, weights, statistics) = self._rank, call, outputs
        experts, sent = len(rank.local_experts(request.experts)), request.topk_idx
        counts, expert_end = rank.vector(experts), rank.vector(experts)
        source_end, copy = _with_versions(_own_tables, rank, sent if callers_ids is None else None)
        # The planning kernel adds to statistics of DeepEP's type. torch adds to any others.
        is_native = (
            statistics is not None
            and (statistics.dtype, statistics.shape) == (torch.int32, (experts,))
            and statistics.is_contiguous()
        )
        plan = _native.Plan(
            rank.native,
            *call,
            source_end=source_end,
            topk_idx=ids,
            rows_per_expert=counts,
            weights=weights,
            expert_end=(expert_end, alignment),
            expert_load=statistics if is_native else None,
            sent_idx=copy,
        )
        if statistics is not None and not is_native:
            statistics.add_(counts)
        scaleup_end = source_end
        if self.num_scaleup_ranks < rank.ranks:
            scaleup_end = _with_versions(by_scaleup_rank, source_end, self.num_scaleup_ranks)
        kept = cast(Tensor, callers_ids) if copy is None else copy
        settings = (request.experts, tokens, request.alignment is not None, None, None)
        made = Made(rank, plan, kept, copy is not None, scaleup_end, settings, alignment)
        handle = EPHandle._of_dispatch(made, counts, expert_end, launch[1])
        return handle, (kept, counts, expert_end, scaleup_end)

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

        `topk_weights` are brought back beside the rows. As in DeepEP, they multiply nothing. With
        `do_expand`, a token's rows and weights are those that `handle.recv_src_metadata` names.
        """
        with self._streams.call(previous_event, async_with_compute_stream) as call:
            may_be_edited, hidden = _edits.may_be_edited(handle), matrix("x", x)
            rank, plan, terms, weights = self._rank, handle._made.plan, biases(bias), None
            launch, order = (rank.stream(), num_sms or handle.num_sms), self._sum_order(handle)
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            edited, checked = None, _NOTHING
            if may_be_edited:
                # The metadata is made when it is read, which may have been after `previous_event`.
                call.follow_caller()
                edited = _edits.slot_rows(handle, self.num_scaleup_ranks, len(x), order is ONCE)
                checked = _edits.tensors(handle)
            output = rank.empty(plan.tokens, hidden, x.dtype)
            slot_rows = edited and edited.given
            plan.combine(launch, dense(x), output, None, all_dense(terms), order, slot_rows)
            if topk_weights is not None:
                weights, own = rank.empty(plan.tokens, plan.topk, torch.float32), topk_weights
                if not handle.do_expand:
                    own = rank.local_weights(plan, launch, own, handle._made.ids.dtype)
                elif edited is not None:
                    if own.shape not in ((len(x),), (len(x), 1)):
                        problem = f"its shape is {list(own.shape)}, but x has {len(x)} rows"
                        raise UsageError(f"topk_weights: {problem}")
                    own = edited.planned_weights(own.flatten(), plan.rows)
                plan.move_weights(launch, dense(own), weights, True)
            event = call.finish((x, topk_weights, *terms, *checked), (output, weights))
            return output, weights, event

    def _sum_order(self, handle: EPHandle) -> _native.SumOrder:
        """The order that rounds where DeepEP does, given the buffer's options."""
        if handle.do_expand and not self.allow_multiple_reduction:
            return ONCE
        if self._has_nodes and not (self.allow_multiple_reduction and self.allow_hybrid_mode):
            return WITHOUT_NODES
        return BY_SLOT


def _own_tables(rank: Rank, ids: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Room for the sources' ends, and for a copy of `ids` if they are given."""
    copy = None if ids is None else rank.empty(ids.shape[0], ids.shape[1], ids.dtype)
    return rank.vector(rank.ranks), copy


def _with_versions(make: Callable[..., T], *arguments: Any) -> T:
    """Makes tensors outside inference mode, so that torch counts their writes for `_edits`."""
    if not torch.is_inference_mode_enabled():
        return make(*arguments)
    with internals._InferenceMode(False):
        return make(*arguments)


def _timeout(on_host: float, on_gpu: float) -> float | None:
    """Ferry's one timeout: the first to expire of those given. `None` leaves it to the library."""
    given = {"num_cpu_timeout_secs": on_host, "num_gpu_timeout_secs": on_gpu}
    for name, value in given.items():
        require(isinstance(value, Real) and value > 0, f"{name}: {value!r} is no positive number")
    return min((value for value in given.values() if type(value) is not _Default), default=None)


def _check_service_level(given: int | None) -> None:
    """Warns if the caller has chosen an RDMA service level, since the link reads only variables."""
    level = os.environ.get("EP_OVERRIDE_RDMA_SL") or (None if given is _SERVICE_LEVEL else given)
    is_set = any(os.environ.get(f"{prefix}_IB_SL") for prefix in ("FERRY", "NCCL", "NVSHMEM"))
    if level not in (None, 0, "0") and not is_set:
        message = f"Ferry uses the RDMA service level 0, not {level}. Set NCCL_IB_SL={level}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


class _NoSuchMethod(UnsupportedError, AttributeError):
    """An unsupported method. It is an `AttributeError` too, so that `hasattr` returns false."""


def _check_repeated(handle: EPHandle, settings: tuple[int | None, ...]) -> None:
    """Checks the arguments that a dispatch along `handle` repeats, or leaves at `None`."""
    names = ("num_experts", "num_max_tokens_per_rank", "expert_alignment", "do_expand")
    for name, given in zip(names, settings, strict=True):
        if given is not None and given != getattr(handle, name):
            raise UsageError(f"{name} is {given}, but the handle's is {getattr(handle, name)}")
