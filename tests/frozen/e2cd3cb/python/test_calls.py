"""Small calls of `ferry_ep` and `deep_ep` on two ranks, with their results.

There are four experts, two on each rank. Both ranks route their three tokens by `IDS`. All elements
of a row are equal: 1, 2 and 3 on rank 0, and 11, 12 and 13 on rank 1.
"""

from collections.abc import Callable

import pytest
import torch
import torch.distributed as dist
from torch import Tensor

import deep_ep
import ferry_ep

OnRanks = Callable[[Callable[[int], None]], None]

HIDDEN = 128
IDS = [[0, 3], [1, 2], [3, -1]]
WEIGHTS = [[0.5, 0.25], [0.75, 0.5], [2.0, 0.0]]
WEIGHT_SUMS = [0.75, 1.25, 2.0]

# What arrives, by rank.
ROW_PER_RANK = [[1, 2, 11, 12], [1, 2, 3, 11, 12, 13]]
ROW_PER_EXPERT = [[1, 11, 2, 12], [2, 12, 1, 3, 11, 13]]
LOCAL_IDS = [[[0, -1], [1, -1]] * 2, [[-1, 1], [-1, 0], [1, -1]] * 2]
COUNTS = [[2, 2], [2, 4]]


def batch(rank: int) -> tuple[Tensor, Tensor, Tensor]:
    x = (torch.arange(1, 4) + 10 * rank)[:, None].repeat(1, HIDDEN).bfloat16()
    return x, torch.tensor(IDS), torch.tensor(WEIGHTS)


def times(rank: int, factors: list[float]) -> list[float]:
    return [(10 * rank + token + 1) * factor for token, factor in enumerate(factors)]


def values(rows: Tensor) -> list[float]:
    assert rows.shape[1] == HIDDEN and rows.eq(rows[:, :1]).all()
    return rows[:, 0].tolist()


@pytest.mark.parametrize("kind, nodes", [("Group", 1), ("Group", 2), ("ReferenceGroup", 1)])
def test_a_layer_and_its_gradients(on_two_ranks: OnRanks, kind: str, nodes: int) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        group, (x, ids, weights) = getattr(ferry_ep, kind)(), batch(rank)
        assert (group.rank, group.ranks) == (rank, 2)
        assert group.local_experts(4) == range(2 * rank, 2 * rank + 2)

        arrived = group.dispatch(x.requires_grad_(), ids, weights.requires_grad_(), 4)
        rows, row_weights, counts, no_ids, plan = arrived
        assert isinstance(arrived, ferry_ep.Dispatched) and isinstance(plan, ferry_ep.Plan)
        assert (values(rows), counts.tolist(), no_ids) == (ROW_PER_EXPERT[rank], COUNTS[rank], None)
        y = group.combine(rows, plan, row_weights)
        assert (values(y), y.dtype) == (times(rank, WEIGHT_SUMS), torch.bfloat16)
        y.sum().backward()
        assert values(x.grad) == WEIGHT_SUMS
        assert weights.grad[:, 0].tolist() == times(rank, [HIDDEN] * 3)

        arrived = group.dispatch(x, ids, weights, 4, per_expert=False)
        assert values(arrived.rows) == ROW_PER_RANK[rank]
        assert arrived.topk_idx.tolist() == LOCAL_IDS[rank]
        assert arrived.weights[0].tolist() == [[0.5, 0], [0, 0.25]][rank]
        assert arrived.rows_per_expert.dtype == torch.int32
        assert values(group.combine(arrived.rows, arrived.plan)) == times(rank, [2, 2, 1])

        padded = group.dispatch(x, ids, weights, 4, alignment=4, max_rows=9).rows
        expected = [[1, 11, 0, 0, 2, 12, 0, 0, 0], [2, 12, 0, 0, 1, 3, 11, 13, 0]]
        assert values(padded) == expected[rank]


def test_a_group_lends_refuses_and_recovers(on_two_ranks: OnRanks) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        group, (x, ids, weights) = ferry_ep.Group(dist.group.WORLD, device="cpu"), batch(rank)
        assert group.device == torch.device("cpu")
        assert group.is_lent(group.lend(1024, 1024, torch.float32)) and not group.is_lent(x)
        with pytest.raises(ferry_ep.errors.ArgumentError):
            group.dispatch(x, weights, weights, 4)
        group.synchronize()
        group.check()

        group = ferry_ep.Group(masking=True, timeout=60, staging_bytes=1 << 20)
        if rank == 0:
            with pytest.raises(ferry_ep.errors.PeerError) as raised:
                group.dispatch(x, ids, weights, 4)
            assert (raised.value.peer, group.recover(5), group.masked) == (1, 5, [1])
            assert values(group.dispatch(x, ids, weights, 4).rows) == [1, 2]
        group.close()


def test_v1_in_normal_mode(on_two_ranks: OnRanks) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        buffer = deep_ep.Buffer(dist.group.WORLD, 1 << 20, explicitly_destroy=True)
        assert (buffer.rank, buffer.group_size, buffer.group) == (rank, 2, dist.group.WORLD)
        assert (buffer.num_nvl_bytes, buffer.num_rdma_bytes) == (1 << 20, 0)
        assert not (buffer.low_latency_mode or buffer.enable_shrink) and buffer.explicitly_destroy
        x, ids, weights = batch(rank)
        per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(ids, 4)
        assert (per_rank.tolist(), per_node, per_expert.tolist()) == ([2, 3], None, [1, 1, 1, 2])
        assert in_rank.tolist() == [[True, True], [True, True], [False, True]]
        assert isinstance(event, deep_ep.EventOverlap) and event.event is None

        rows, local_ids, row_weights, counts, handle, event = buffer.dispatch(
            x, None, per_rank, None, in_rank, per_expert, ids, weights, async_finish=True
        )
        event.current_stream_wait()
        assert (values(rows), local_ids.tolist()) == (ROW_PER_RANK[rank], LOCAL_IDS[rank])
        assert (counts, len(handle)) == (COUNTS[rank], 6)
        again, scales = buffer.dispatch((x.to(torch.float8_e4m3fn), x[:, :1].float()), handle)[0]
        assert values(again.float()) == scales.flatten().tolist() == ROW_PER_RANK[rank]

        config = deep_ep.Buffer.get_combine_config(2)
        y, returned, _ = buffer.combine(rows, handle, row_weights, bias=x, config=config)
        assert (values(y), returned.tolist()) == (times(rank, [3, 3, 2]), WEIGHTS)
        buffer.destroy()
        assert buffer.runtime is None


@pytest.mark.parametrize("nodes", [1, 2])
def test_v1_in_low_latency_mode(on_two_ranks: OnRanks, nodes: int) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(4, HIDDEN, 2, 4)
        buffer = deep_ep.Buffer(dist.group.WORLD, 0, size, True, enable_shrink=True)
        x, ids, weights = batch(rank)
        rows, counts, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, 4, 4, use_fp8=False, return_recv_hook=True
        )
        hook()
        assert (rows.shape, counts.tolist()) == ((2, 8, HIDDEN), COUNTS[rank])
        assert values(torch.cat([rows[0, :2], rows[1, : counts[1]]])) == ROW_PER_EXPERT[rank]
        assert handle[2:5] == (4, HIDDEN, 4)
        buffer.get_next_low_latency_combine_buffer(handle).copy_(rows)
        y, _, hook = buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True)
        assert (values(y), hook) == (times(rank, WEIGHT_SUMS), None)

        cast, scales = buffer.low_latency_dispatch(x, ids, 4, 4, round_scale=True)[0]
        assert (cast.dtype, scales.shape, scales.stride(1)) == (torch.float8_e4m3fn, (2, 8, 1), 1)
        assert values(cast[0, :2].float() * scales[0, :2]) == ROW_PER_EXPERT[rank][:2]

        mask = torch.ones(2, dtype=torch.int32)
        buffer.low_latency_query_mask_buffer(mask)
        assert mask.tolist() == [0, 0]


@pytest.mark.parametrize("kind, nodes", [("ElasticBuffer", 1), ("EPBuffer", 2)])
def test_v2(on_two_ranks: OnRanks, kind: str, nodes: int) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        world, domains, (x, ids, weights) = dist.group.WORLD, (nodes, 2 // nodes), batch(rank)
        buffer = getattr(deep_ep, kind)(world, num_max_tokens_per_rank=4, hidden=HIDDEN, num_topk=2)
        assert (buffer.rank_idx, buffer.num_ranks, buffer.num_max_tokens_per_rank) == (rank, 2, 4)
        assert buffer.num_bytes == buffer.get_buffer_size_hint(world, 4, HIDDEN, 2)
        assert (buffer.num_rdma_ranks, buffer.num_nvlink_ranks) == domains
        assert (buffer.num_scaleout_ranks, buffer.num_scaleup_ranks) == domains
        assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == divmod(rank, domains[1])
        assert (
            buffer.get_logical_domain_size() == deep_ep.get_physical_domain_size(world) == domains
        )
        assert buffer.allow_hybrid_mode and buffer.allow_multiple_reduction
        assert buffer.prefer_overlap_with_compute and not buffer.deterministic
        assert (buffer.group, buffer.num_allocated_qps) == (world, 129)

        rows, local_ids, row_weights, handle, _ = buffer.dispatch(x, ids, weights, num_experts=4)
        assert (values(rows), local_ids.tolist()) == (ROW_PER_RANK[rank], LOCAL_IDS[rank])
        assert isinstance(handle, deep_ep.EPHandle) and handle.topk_idx.tolist() == IDS
        assert (handle.num_experts, handle.expert_alignment, handle.do_expand) == (4, 1, False)
        assert (handle.num_recv_tokens, handle.num_max_tokens_per_rank) == (len(rows), 4)
        assert handle.num_recv_tokens_per_expert_list == COUNTS[rank]
        assert handle.num_unaligned_recv_tokens_per_expert.tolist() == COUNTS[rank]
        assert handle.psum_num_recv_tokens_per_expert.tolist() == [2, len(rows)]
        assert handle.psum_num_recv_tokens_per_scaleup_rank[-1] == len(rows)
        assert handle.recv_src_metadata[:, 0].tolist() == [[0, 1, 4, 5], [0, 1, 2, 4, 5, 6]][rank]
        for name in ("dst_buffer_slot_idx", "token_metadata_at_forward", "channel_linked_list"):
            assert hasattr(handle, name)
        y, returned, _ = buffer.combine(rows, handle, row_weights, num_sms=handle.num_sms)
        assert (values(y), returned.tolist()) == (times(rank, [2, 2, 1]), WEIGHTS)

        rows, no_ids, _, handle, _ = buffer.dispatch(x, ids, num_experts=4, do_expand=True)
        assert (values(rows), no_ids) == (ROW_PER_EXPERT[rank], None)
        assert handle.num_expanded_tokens == len(rows)
        assert values(buffer.combine(rows, handle)[0]) == times(rank, [2, 2, 1])
        buffer.barrier(with_cpu_sync=True)


def test_the_size_hints_are_deep_eps() -> None:
    config = deep_ep.Buffer.get_dispatch_config(16)
    assert config.get_nvl_buffer_size_hint(14336, 16) == 377_673_984
    assert config.get_rdma_buffer_size_hint(14336, 16) == 91_887_744
    assert deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256) == 1_908_410_496


def test_an_event_is_a_context_that_runs_its_hook() -> None:
    event, calls = deep_ep.EventOverlap(deep_ep.EventHandle(), ("kept",)), []
    event.register_hook_after_wait(lambda: calls.append("hook"))
    with event(release_handle=True):
        calls.append("body")
    assert (calls, event.event, event.extra_tensors) == (["body", "hook"], None, ("kept",))
