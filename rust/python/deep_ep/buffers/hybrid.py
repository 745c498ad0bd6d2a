"""`HybridEPBuffer`, from DeepEP's hybrid-ep branch. docs/hybrid-ep.md describes it."""

import operator
import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor

from deep_ep._checks import UsageError, require
from deep_ep._domains import domain_sizes
from deep_ep._sizes import align
from deep_ep.buffers._base import Base
from deep_ep.buffers._dense import Routing
from deep_ep.buffers._hybrid_handle import (
    BufferConfig,
    Configurer,
    Handle,
    Planned,
    new_handle,
    planned_of,
)
from ferry_ep import _native
from ferry_ep._bootstrap import Peers
from ferry_ep._rank import BY_RANK, ZERO_GAPS, Options, PlanRequest, collective, matrix
from ferry_ep._untraced import untraced
from ferry_ep.errors import UnsupportedError

__all__ = ["HybridEPBuffer"]

Permuted = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Handle]

# DeepEP raises a buffer's most tokens to these, and torchtitan checks its batches against that.
_LEAST_TOKENS, _TOKEN_ALIGNMENT = 512, 64
# DeepEP's default for `num_sms_preprocessing_api`.
_PREPROCESSING_SMS = 108


@untraced
class HybridEPBuffer(Base):
    """One rank's handle to a group, for dispatches that group their rows by expert.

    Its calls run on the current stream. A call of any size fits, whatever sizes it is made with.
    The last five arguments choose among parts of DeepEP that Ferry does not have, and change no
    result there.
    """

    def __init__(
        self,
        group: Any,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
    ) -> None:
        def check() -> int:
            _number("hidden_dim", hidden_dim, 1)
            _number("num_local_experts", num_local_experts, 1)
            self._dispatch_sms = _optional("num_sms_dispatch_api", num_sms_dispatch_api, 1)
            self._combine_sms = _optional("num_sms_combine_api", num_sms_combine_api, 1)
            self._local_sms = _optional("num_sms_preprocessing_api", num_sms_preprocessing_api, 1)
            self._permute_sms = _optional("num_blocks_permute", num_blocks_permute, 0)
            self._unpermute_sms = _optional("num_blocks_unpermute", num_blocks_unpermute, 0)
            return _number("max_num_of_tokens_per_rank", max_num_of_tokens_per_rank, 0)

        peers = Peers(group)
        # Megatron-LM passes each rank's own first batch, and a rank must have room for its peers'.
        tokens = align(max(_LEAST_TOKENS, *peers.gather(check)), _TOKEN_ALIGNMENT)
        # With a row per expert nothing is lent, so the group needs no arena.
        self._join(peers, lambda: Options(arena_bytes=0), True)
        self.group, self.rank, self.group_size = group, peers.rank, peers.size
        self.use_fp8 = use_fp8
        self.num_of_nodes, in_node = domain_sizes(self._rank.native.nodes)
        self.num_of_hybrid_ep_ranks_per_nvlink_domain = in_node
        self.node_rank, self.local_rank = divmod(peers.rank, in_node)
        self.configurer = Configurer(
            BufferConfig(hidden_dim, tokens, num_local_experts, in_node, self.num_of_nodes)
        )

    def empty_jit_cache(self) -> None:
        """Does nothing, since Ferry compiles no kernel at run time."""

    def dispatch(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Not supported. `ElasticBuffer.dispatch` gives a row per token."""
        raise UnsupportedError(
            "Ferry's HybridEPBuffer has only dispatch_with_permute, not dispatch"
        )

    def combine(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Not supported, like `dispatch`."""
        raise UnsupportedError(
            "Ferry's HybridEPBuffer has only combine_with_unpermute, not combine"
        )

    @collective
    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: int | None = None,
        pad_multiple: int | None = None,
        handle: Handle | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: int | None = None,
        use_host_meta: bool | None = None,
    ) -> Permuted:
        """Gives each token a row with each of its experts, and groups the rows by expert.

        The routing is that of `handle`, or else `routing_map`, or else `topk_idx`. Each expert's
        rows are padded with zeros to `pad_multiple`. Rows beyond `num_permuted_tokens` are dropped,
        which sets `handle[-1]`. With `non_blocking` or a handle, the host does not wait.

        Returns the rows, their probabilities and scales, each expert's number of rows with their
        padding (`None` along a handle), and a handle.
        """
        _warn_if_given(num_dispatched_tokens=num_dispatched_tokens, use_host_meta=use_host_meta)
        non_blocking = non_blocking if use_host_meta is None else not use_host_meta
        routing = Routing(routing_map, probs, topk_idx, topk_weights, num_of_experts)
        rows, alignment = num_permuted_tokens, _alignment(pad_multiple)
        rows = None if rows is None else _number("num_permuted_tokens", rows, 0)
        matrix("hidden", hidden)
        if use_fp8 or (use_fp8 is None and handle is None and self.use_fp8):
            require(hidden.itemsize == 1, f"with use_fp8, hidden cannot be {hidden.dtype}")
            require(scaling_factor is not None, "with use_fp8, dispatch needs scaling_factor")
        sms = self._sms(self._dispatch_sms, fuse_permute_dispatch and self._permute_sms)
        data = (hidden.contiguous(), scaling_factor)
        if handle is not None:
            planned = planned_of(handle)
            planned.check_repeated(
                num_permuted_tokens=rows,
                pad_multiple=alignment,
                num_of_experts_per_rank=num_of_experts_per_rank,
            )
            return (*_dispatch_again(planned, sms, data, routing), None, tuple(handle))

        planned = self._sizes(hidden, num_of_experts_per_rank, alignment or 1)
        if non_blocking:
            if rows is None:
                raise UsageError("with non_blocking, dispatch needs num_permuted_tokens")
            require(
                rows % planned.pad_multiple == 0,
                f"num_permuted_tokens is {rows}, which is no multiple of pad_multiple, {alignment}",
            )
        elif self._rank.gpu is not None and torch.cuda.is_current_stream_capturing():
            raise UsageError("a graph can capture a dispatch only with non_blocking or a handle")
        outputs = self._plan_and_dispatch(planned, sms, data, routing, rows)
        counts, handle = self._summarize(planned)
        return (*outputs, counts if non_blocking else self._on_host(planned, counts), handle)

    @collective
    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: Handle | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        num_dispatched_tokens: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the rows to their source ranks, and sums each token's rows there.

        `probs` has a value for each row, and comes back as `[tokens, experts]`. As in DeepEP, it
        multiplies nothing. A row that the dispatch dropped counts as zeros in both results.
        """
        _warn_if_given(num_dispatched_tokens=num_dispatched_tokens)
        planned, columns = planned_of(handle), matrix("hidden", hidden)
        planned.check_repeated(pad_multiple=_alignment(pad_multiple))
        rank, plan = planned.rank, planned.plan
        _check_rows("hidden", hidden, (plan.rows, columns))
        if probs is not None:
            _check_rows("probs", probs, (plan.rows,))
            require(probs.dtype == torch.float32, f"probs: its dtype is {probs.dtype}, not float32")
        sms = self._sms(self._combine_sms, fuse_unpermute_combine and self._unpermute_sms)
        launch, output = (rank.stream(), sms), rank.empty(plan.tokens, columns, hidden.dtype)
        plan.combine(launch, hidden.contiguous(), output, None, (), BY_RANK)
        if probs is None and not planned.always_returns_probs:
            return output, None
        by_row = rank.vector(plan.rows, torch.float32).zero_() if probs is None else probs
        dense = rank.empty(plan.tokens, planned.num_of_experts_per_rank * rank.ranks, torch.float32)
        _native.combine_probs(plan, launch, by_row.contiguous(), dense)
        return output, None if probs is None and plan.rows else dense

    def _sms(self, moving: int, permuting: int) -> int:
        """A call's SM limit. Ferry permutes in the kernel that moves the rows, on the same SMs."""
        return (moving or self._rank.native.sms) + permuting

    def _sizes(self, hidden: Tensor, local_experts: int | None, alignment: int) -> Planned:
        """The sizes of a fresh dispatch. As in DeepEP, a larger batch raises the buffer's."""
        config, (tokens, columns) = self.configurer.buffer_config, hidden.shape
        most = max(config.max_num_of_tokens_per_rank, align(tokens, _TOKEN_ALIGNMENT))
        config.max_num_of_tokens_per_rank = most
        local_experts = _optional("num_of_experts_per_rank", local_experts, 1)
        local_experts = local_experts or config.num_of_experts_per_rank
        nodes = (config.num_of_ranks_per_node, config.num_of_nodes)
        return Planned(columns, most, local_experts, *nodes, alignment)

    def _plan_and_dispatch(
        self,
        planned: Planned,
        sms: int,
        data: tuple[Tensor, Tensor | None],
        routing: Routing,
        rows: int | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Queues a fresh dispatch, and puts its plan in `planned`. Without `rows` it counts."""
        rank, stream = self._rank, self._rank.stream()
        launch, experts = (stream, sms), planned.num_of_experts_per_rank * rank.ranks
        local = (stream, self._local_sms or _PREPROCESSING_SMS)
        ids, weights = routing.to_topk(rank, local, len(data[0]), experts)
        request = PlanRequest(ids, experts, weights, planned.pad_multiple, rows)
        if rows is not None:
            held = rank.ranks * planned.max_num_of_tokens_per_rank
            request = request._replace(max_tokens=held, drops_overflow=True)
        rows, counted = rank.count(launch, request)
        moved = rank.with_outputs(rows, *data, False)
        probs = None if weights is None else rank.vector(rows, torch.float32)
        plan = _native.Plan(rank.native, launch, request, counted, moved, ZERO_GAPS, weights=probs)
        planned.plan, planned.rank, planned.topk = plan, rank, plan.topk
        planned.always_returns_probs = counted is not None and probs is not None
        return moved[1], probs, moved[2] and moved[2][1]

    def _summarize(self, planned: Planned) -> tuple[Tensor, Handle]:
        """Queues the kernel that writes the padded counts, and the tensors of the handle."""
        rank, experts = self._rank, planned.num_of_experts_per_rank
        padded, counts = rank.vector(experts, torch.int64), rank.vector(experts)
        held, has_dropped = rank.vector(1), rank.vector(1)
        _native.summarize_plan(
            planned.plan, (rank.stream(), 0), (padded, counts, held, has_dropped)
        )
        return padded, new_handle(planned, held, counts, has_dropped)

    def _on_host(self, planned: Planned, padded: Tensor) -> Tensor:
        """The padded counts in pinned memory. It waits only if the plan has not counted already."""
        rank, counts = self._rank, planned.plan.counts
        if rank.gpu is None:
            return padded
        if counts is None:
            rank.native.synchronize((rank.stream(), 0))
            return padded.cpu().pin_memory()
        counts = [align(count, planned.pad_multiple) for count in counts]
        return torch.tensor(counts, dtype=torch.int64, device="cpu", pin_memory=True)


def _dispatch_again(
    planned: Planned, sms: int, data: tuple[Tensor, Tensor | None], routing: Routing
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Queues a dispatch along a handle. Returns the rows, their probabilities and their scales."""
    rank, plan, probs = planned.rank, planned.plan, None
    launch, tokens = (rank.stream(), sms), len(data[0])
    require(tokens == plan.tokens, f"hidden has {tokens} tokens, but the handle has {plan.tokens}")
    dense = routing.dense_probs(rank, tokens, planned.num_of_experts_per_rank * rank.ranks)
    moved = rank.with_outputs(plan.rows, *data, False)
    if dense is not None:
        probs = rank.vector(plan.rows, torch.float32)
        _native.dispatch_probs(plan, launch, dense, probs)
    plan.dispatch(launch, moved, ZERO_GAPS)
    return moved[1], probs, moved[2] and moved[2][1]


def _number(name: str, value: Any, least: int) -> int:
    """`value` as an integer. Megatron-LM passes some as tensors on the host."""
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name}: {value!r} is not an integer") from None
    if not least <= number < 1 << 31:
        raise UsageError(f"{name} is {number}, but must be from {least} to 2^31 - 1")
    return number


def _optional(name: str, value: Any, least: int) -> int:
    """Like `_number`, with 0 for `None`."""
    return 0 if value is None else _number(name, value, least)


def _alignment(pad_multiple: int | None) -> int | None:
    """`None` and 0 both mean that no padding is asked for."""
    return _optional("pad_multiple", pad_multiple, 0) or None


def _check_rows(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    """Checks that an argument of a combine has the rows that its dispatch returned."""
    if not isinstance(tensor, Tensor):
        raise UsageError(f"{name}: it is a {type(tensor).__name__}, not a tensor")
    if tensor.shape not in (shape, (*shape, 1)):
        problem = f"its shape is {list(tensor.shape)}, but the handle's rows need {list(shape)}"
        raise UsageError(f"{name}: {problem}")


def _warn_if_given(**deprecated: object) -> None:
    for name, value in deprecated.items():
        if value is not None:
            warnings.warn(f"{name} is deprecated in DeepEP", DeprecationWarning, stacklevel=4)
