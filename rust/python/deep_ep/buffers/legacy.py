"""The buffer of DeepEP V1, and its normal mode."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from deep_ep import _sizes
from deep_ep._checks import (
    Bias,
    NoGroupError,
    Rows,
    UsageError,
    all_dense,
    biases,
    require,
    split_scales,
    version,
)
from deep_ep._sizes import Config
from deep_ep.buffers._low_latency import LowLatency
from deep_ep.buffers._masks import Masks
from deep_ep.buffers._tuples import Handle, new_handle, plan_of
from deep_ep.buffers._workspace import Workspace
from deep_ep.utils.event import EventHandle, EventOverlap
from ferry_ep import _native
from ferry_ep._bootstrap import Peers
from ferry_ep._rank import BY_RANK, UNTOUCHED, Options, PlanRequest, collective, matrix
from ferry_ep._torch import dense, dense_rows
from ferry_ep._untraced import untraced

# DeepEP counts tokens by groups of this many ranks, whatever the nodes are.
_GROUP = 8


@untraced
class Buffer(LowLatency, Masks):
    """One rank's handle to a group, for normal and low-latency calls of any shape.

    `num_rdma_bytes` sizes the room for low-latency calls. `num_nvl_bytes` limits no call, but a
    small one saves staging memory. With `allow_mnnvl` or `use_fabric`, a node may span hosts.
    `num_qps_per_rank` and `allow_nvlink_for_low_latency_mode` change nothing. `absent`, and an
    invitation as the `group`, are as for `ferry_ep.Group`.
    """

    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        absent: Mapping[int, int] | None = None,
    ) -> None:
        if group is None and comm is None:
            raise NoGroupError("either group or comm must be given")
        self.group = comm if group is None else group
        peers = Peers(self.group, absent)
        self.rank, self.group_size = peers.rank, peers.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.enable_shrink = low_latency_mode, enable_shrink
        hinted = peers.gather(lambda: _sizes.hinted_shapes(peers.size, num_rdma_bytes))

        def options() -> Options:
            common = Options(
                masking=bool(enable_shrink),
                expected_bytes=_sizes.expected_bytes(num_nvl_bytes),
                allows_mnnvl=bool(allow_mnnvl or use_fabric),
            )
            if not low_latency_mode:
                return common
            require(num_rdma_bytes > 0, "low_latency_mode needs num_rdma_bytes")
            room = _sizes.low_latency_room(num_rdma_bytes, set().union(*hinted))
            # Without `num_nvl_bytes`, such a buffer is not meant for normal-mode calls.
            return common._replace(low_latency=room, expected_bytes=common.expected_bytes or 0)

        self._join(peers, options, explicitly_destroy)
        self._workspaces: tuple[Workspace, ...] = (
            Workspace("num_nvl_bytes", num_nvl_bytes, self._rank.device),
            Workspace("num_rdma_bytes", num_rdma_bytes, self._rank.device),
        )

    @staticmethod
    def is_sm90_compiled() -> bool:
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the SM budget of later normal-mode calls that have no `config`."""
        require(new_num_sms % 2 == 0, f"the number of SMs, {new_num_sms}, must be even")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        """An event for the work that is on the current stream now."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return _sizes.default_config(Buffer.num_sms, num_ranks, is_combine=False)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return _sizes.default_config(Buffer.num_sms, num_ranks, is_combine=True)

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """A view of `num_nvl_bytes` or `num_rdma_bytes` of memory, from the byte `offset` on.

        Every view is of the same memory, which starts as zeros. Unlike in DeepEP no call uses it,
        so it is allocated only when it is first asked for.
        """
        require(self.runtime is not None, "the buffer has been destroyed")
        return self._workspaces[bool(use_rdma_buffer)].view(dtype, size, offset)

    def memory(self) -> dict[str, int]:
        """As `ferry_ep.Group.memory`, and `workspace` for `get_local_buffer_tensor`."""
        return super().memory() | {"workspace": sum(each.bytes for each in self._workspaces)}

    def suspend(self) -> None:
        """As `ferry_ep.Group.suspend`. It also frees a workspace that has no live view."""
        super().suspend()
        for workspace in self._workspaces:
            workspace.release()
        if self._rank.gpu is not None:
            torch.cuda.empty_cache()

    def destroy(self) -> None:
        """Waits for this rank's calls, leaves the group, and gives its memory back."""
        if self.explicitly_destroy:
            self._workspaces, self._combine_buffer = (), None
        super().destroy()

    @collective
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Finds where this rank's tokens go, without waiting for a peer.

        Returns the tokens per rank, per group of eight ranks (`None` for up to eight) and per
        expert, then `is_token_in_rank`, and an event.
        """
        rank, ranks = self._rank, self.group_size
        matrix("topk_idx", topk_idx)
        with self._streams.call(previous_event, async_finish) as call:
            by_rank, by_expert, by_group = rank.vector(ranks), rank.vector(num_experts), None
            in_rank = rank.empty(topk_idx.shape[0], ranks, torch.bool)
            _native.Plan.count(
                rank.native, (rank.stream(), 0), dense(topk_idx), (by_rank, by_expert, in_rank)
            )
            if ranks > _sizes.MAX_TOPK:
                in_rank._counted_at = version(in_rank)  # type: ignore[attr-defined]
            if ranks > _GROUP:
                whole = (
                    in_rank
                    if ranks % _GROUP == 0
                    else torch.nn.functional.pad(in_rank, (0, -ranks % _GROUP))
                )
                by_group = (
                    whole.view(-1, whole.shape[1] // _GROUP, _GROUP)
                    .any(2)
                    .sum(0, dtype=torch.int32)
                )
            event = call.finish((topk_idx,), (by_rank, by_group, by_expert, in_rank))
        return by_rank, by_group, by_expert, in_rank, event

    @collective
    def dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        """Sends each token to the ranks that `is_token_in_rank` marks, or along a `handle`.

        Returns the rows, their local expert ids and weights, each local expert's number of tokens,
        a handle, and an event. A dispatch along a `handle` returns only the rows and the event.
        """
        rank, (data, scales) = self._rank, split_scales(x)
        ids = weights = ends = counts = made = None
        with self._streams.call(previous_event, async_finish) as call:
            launch = (rank.stream(), Buffer.num_sms if config is None else config._sms)
            if handle is not None:
                require(
                    topk_idx is None and topk_weights is None, "with a handle there is no top-k"
                )
                plan = plan_of(handle)
                moved = rank.with_outputs(plan.rows, dense_rows(data), scales, True)
                plan.dispatch(launch, moved, UNTOUCHED)
            elif is_token_in_rank is None or num_tokens_per_expert is None:
                raise UsageError(
                    "without a handle, dispatch needs the results of get_dispatch_layout"
                )
            else:
                require(expert_alignment > 0, "expert_alignment must be positive")
                require(topk_weights is None or topk_idx is not None, "topk_weights needs topk_idx")
                if rank.ranks > _sizes.MAX_TOPK:
                    _check_marks(is_token_in_rank)
                request = PlanRequest(
                    rank.empty(len(data), 1, torch.int32).fill_(-1)
                    if topk_idx is None
                    else dense(topk_idx),
                    0,
                    None if topk_weights is None else dense(topk_weights),
                    None,
                    num_worst_tokens or None,
                    given=(dense(num_tokens_per_expert), dense(is_token_in_rank)),
                )
                topk, ranks = matrix("topk_idx", request.topk_idx), rank.ranks
                # With up to eight ranks DeepEP returns a matrix, of which callers read one column.
                ends = (
                    rank.vector(ranks)
                    if ranks > _GROUP
                    else rank.allocate((ranks, ranks), (1, 0), torch.int32)
                )
                count, counted = rank.count(launch, request)
                moved = rank.with_outputs(count, dense_rows(data), scales, True)
                if topk_idx is not None:
                    ids = rank.empty(count, topk, topk_idx.dtype)
                if topk_weights is not None:
                    weights = rank.empty(count, topk, torch.float32)
                plan = _native.Plan(
                    rank.native,
                    launch,
                    request,
                    counted,
                    moved,
                    UNTOUCHED,
                    source_end=ends,
                    topk_idx=ids,
                    weights=weights,
                )
                made, counts = new_handle(plan, rank, ends, is_token_in_rank), plan.counts or []
                if expert_alignment > 1:
                    counts = [_sizes.align(count, expert_alignment) for count in counts]
            rows, arrived = moved[1], None if moved[2] is None else moved[2][1]
            inputs = (data, scales, topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert)
            event = call.finish(inputs, (rows, arrived, ids, weights, ends))
        return rows if arrived is None else (rows, arrived), ids, weights, counts, made, event

    @collective
    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns the rows to their source ranks, and sums each token's rows there.

        `topk_weights` are summed beside the rows. As in DeepEP, they multiply nothing.
        """
        rank, plan, terms, weights = self._rank, plan_of(handle), biases(bias), None
        with self._streams.call(previous_event, async_finish) as call:
            launch = (rank.stream(), Buffer.num_sms if config is None else config._sms)
            output = rank.empty(plan.tokens, matrix("x", x), x.dtype)
            plan.combine(launch, dense(x), output, None, all_dense(terms), BY_RANK)
            if topk_weights is not None:
                # The weights are combined as ordinary rows, so they may have any number of columns.
                weights = rank.empty(
                    plan.tokens, matrix("topk_weights", topk_weights), topk_weights.dtype
                )
                plan.combine(launch, dense(topk_weights), weights, None, (), BY_RANK)
            event = call.finish((x, topk_weights, *terms), (output, weights))
        return output, weights, event

    internode_dispatch = dispatch
    internode_combine = combine


def _check_marks(in_rank: Tensor) -> None:
    """Checks that no token goes to more than 32 ranks, since a kernel gives each a warp's lane.

    Top-k cannot name more, so the unedited result of `get_dispatch_layout` needs no check.
    """
    matrix("is_token_in_rank", in_rank)
    if getattr(in_rank, "_counted_at", None) == version(in_rank) or not len(in_rank):
        return
    require(
        not (in_rank.is_cuda and torch.cuda.is_current_stream_capturing()),
        f"in a graph of over {_sizes.MAX_TOPK} ranks, is_token_in_rank must be the layout's own",
    )
    most, token = map(int, in_rank.count_nonzero(1).max(0))
    require(
        most <= _sizes.MAX_TOPK,
        f"is_token_in_rank: token {token} has {most} ranks, but may have {_sizes.MAX_TOPK}",
    )
