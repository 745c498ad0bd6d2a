"""Small programs on two ranks that use what is new in 0.2.0, with their results.

There are four experts, two on each rank. Both ranks route their three tokens by `IDS`. All elements
of a row are equal: 1, 2 and 3 on rank 0, and 11, 12 and 13 on rank 1.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import Tensor

import deep_ep
import ferry_ep
from ferry_ep import ExpertMap
from ferry_ep.errors import ArgumentError

OnRanks = Callable[[Callable[[int], None]], None]

HIDDEN = 256
IDS = [[0, 3], [1, 2], [3, -1]]
WEIGHTS = [[0.5, 0.25], [0.75, 0.5], [2.0, 0.0]]
WEIGHT_SUMS = [0.75, 1.25, 2.0]
# The same if expert `e` multiplies its rows by `e + 1`.
EXPERT_SUMS = [1.5, 3.0, 8.0]
ROOM = ferry_ep.LowLatency(max_tokens=4, hidden=HIDDEN, num_experts=6, topk=4)

# What arrives, by rank.
ROW_PER_EXPERT = [[1, 11, 2, 12], [2, 12, 1, 3, 11, 13]]
COUNTS = [[2, 2], [2, 4]]

# What a row of 3.0 becomes: its type, its bytes, and the bytes of its scales.
CASTS = {
    "fp8": (torch.float8_e4m3fn, [0x7E] * 256, [0xB8, 0x6D, 0xDB, 0x3B] * 2),
    "fp8_pow2": (torch.float8_e4m3fn, [0x7C] * 256, [0, 0, 0, 0x3C] * 2),
    "fp8_ue8m0": (torch.float8_e4m3fn, [0x7C] * 256, [120, 120, 0, 0]),
    "mxfp8": (torch.float8_e4m3fn, [0x7C] * 256, [120] * 8),
    "nvfp4": (torch.uint8, [0x77] * 128, [0x30] * 16),
    "mxfp4": (torch.uint8, [0x77] * 128, [126] * 8),
}

# `ferry balance` of 0.2.0 wrote the file, for experts with 60, 10, 20 and 10 rows.
PLACEMENT = Path(__file__).with_name("placement.json").read_text()
SLOTS = [[0, 1, 2], [0, 2, 3]]

each_kind = pytest.mark.parametrize("kind", ["Group", "ReferenceGroup"])


def batch(rank: int) -> tuple[Tensor, Tensor, Tensor]:
    x = (torch.arange(1, 4) + 10 * rank)[:, None].repeat(1, HIDDEN).bfloat16()
    return x, torch.tensor(IDS), torch.tensor(WEIGHTS)


def factors(rank: int) -> Tensor:
    """The weights of this rank's experts."""
    return (torch.arange(1, 3) + 2 * rank)[:, None].repeat(1, HIDDEN).bfloat16()


def times(rank: int, sums: list[float]) -> list[float]:
    return [(10 * rank + token + 1) * factor for token, factor in enumerate(sums)]


def values(rows: Tensor) -> list[float]:
    assert rows.eq(rows[:, :1]).all()
    return rows[:, 0].tolist()


def in_use(packed: Tensor, counts: Tensor) -> Tensor:
    return torch.cat([rows[:count] for rows, count in zip(packed, counts, strict=True)])


def as_bytes(row: Tensor) -> list[int]:
    return row.contiguous().view(torch.uint8).tolist()


@pytest.mark.parametrize("kind, nodes", [("Group", 1), ("Group", 2), ("ReferenceGroup", 1)])
def test_decoding(on_two_ranks: OnRanks, kind: str, nodes: int) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        group, (x, ids, weights) = getattr(ferry_ep, kind)(low_latency=ROOM), batch(rank)
        packed = group.low_latency_dispatch(x, ids, 4)
        rows, counts, no_scales, no_payload, plan = packed
        assert isinstance(packed, ferry_ep.Packed) and isinstance(plan, ferry_ep.LowLatencyPlan)
        assert (rows.shape, no_scales, no_payload) == ((2, 8, HIDDEN), None, None)
        assert values(in_use(rows, counts)) == ROW_PER_EXPERT[rank]
        y = group.low_latency_combine(rows * factors(rank)[:, None], plan, weights)
        assert values(y) == times(rank, EXPERT_SUMS)

        tags, landed = x[:, :1].long(), torch.zeros(2, dtype=torch.int32)
        sent = group.send_dispatch(x, ids, 4, max_tokens=3, payload=tags, arrived=landed)
        packed = sent.wait()
        assert isinstance(sent, ferry_ep.Pending) and sent.outputs.rows.shape == (2, 6, HIDDEN)
        assert values(in_use(packed.payload, packed.rows_per_expert)) == ROW_PER_EXPERT[rank]
        assert landed.tolist() == [7, 7]
        y = group.send_combine(packed.rows, packed.plan, weights).wait()
        assert values(y) == times(rank, WEIGHT_SUMS)

        ready = ferry_ep.Ready(torch.ones(4, dtype=torch.int32), 1, block_rows=4)
        combine = group.start(group.low_latency_combine, rows, plan, weights, fp8=True, ready=ready)
        assert values(combine.wait()) == times(rank, WEIGHT_SUMS)


@each_kind
def test_formats(on_two_ranks: OnRanks, kind: str) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        group, (x, ids, weights) = getattr(ferry_ep, kind)(low_latency=ROOM), batch(rank)
        threes = torch.full_like(x, 3)
        for cast, expected in CASTS.items():
            arrived = group.dispatch(threes, ids, weights, 4, cast=cast)
            packed = group.send_dispatch(threes, ids, 4, cast=cast).wait()
            for rows, scales in (arrived.rows, arrived.scales), (packed.rows[1], packed.scales[1]):
                assert (rows.dtype, as_bytes(rows[1]), as_bytes(scales[1])) == expected, cast
        two = torch.tensor([2.0])
        arrived = group.dispatch(threes, ids, weights, 4, cast="nvfp4", global_scale=two)
        assert as_bytes(arrived.scales[0]) == [0x38] * 16

        given, expected = x[:, :2].float(), ROW_PER_EXPERT[rank]
        arrived = group.dispatch(x, ids, weights, 4, scales=given, scale_layout="columns")
        assert (values(arrived.scales), arrived.scales.stride(0)) == (expected, 1)
        tiles = group.dispatch(x, ids, weights, 4, scales=given, scale_layout="tiles").scales
        assert tiles.shape == (128, 2)
        assert tiles.flatten()[128::4][: len(expected)].tolist() == expected

        arrived = group.dispatch(x, ids, weights, 4, payload=x[:, :1].int())
        assert values(arrived.payload) == expected
        # The first token has two rows. MXFP8 keeps rank 0's 3, and rounds rank 1's 33 to 32.
        y = group.combine(arrived.rows * 3, arrived.plan, fp8=True, round_once=True)
        assert values(y)[0] == [6, 64][rank]


@each_kind
def test_rows_that_do_not_fit_are_dropped(on_two_ranks: OnRanks, kind: str) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        group, (x, ids, weights) = getattr(ferry_ep, kind)(), batch(rank)
        room = {"max_rows": 5, "max_tokens": 6, "drop_overflow": True, "zero_tail": False}
        arrived = group.dispatch(x, ids, weights, 4, **room)
        assert arrived.plan.dropped_rows.tolist() == [rank]
        assert values(group.dispatch_along(x.float(), arrived.plan)[:4]) == ROW_PER_EXPERT[rank][:4]
        y = group.combine(arrived.rows, arrived.plan, arrived.weights)
        assert values(y) == times(rank, [0.75, 1.25, [2, 0][rank]])


def test_the_stored_placement_is_read() -> None:
    stored = ExpertMap.from_json(PLACEMENT)
    assert (stored.num_experts, stored.slots, stored.slots_per_rank) == (4, SLOTS, 3)
    assert ExpertMap.from_json(ExpertMap(4, SLOTS).to_json()).slots == SLOTS
    assert all(0 in own for own in ExpertMap.balanced([60, 10, 20, 10], [0, 0], 1).slots)


@each_kind
def test_a_layer_follows_the_stored_placement(on_two_ranks: OnRanks, kind: str) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        group, (x, ids, weights) = getattr(ferry_ep, kind)(low_latency=ROOM), batch(rank)
        new = ExpertMap.from_json(PLACEMENT)
        moved = group.move_experts(factors(rank), ExpertMap.in_order(4, 2), new)
        assert values(moved - 1) == SLOTS[rank]
        placement = group.placement(new)
        assert isinstance(placement, ferry_ep.Placement) and placement.expert_slots == 6
        slots = group.place(ids, placement)
        assert slots.tolist() == [[[0, 5], [1, 4], [5, -1]], [[3, 5], [1, 2], [5, -1]]][rank]
        packed = group.low_latency_dispatch(x, slots, placement.expert_slots)
        y = group.low_latency_combine(packed.rows * moved[:, None], packed.plan, weights)
        assert values(y) == times(rank, EXPERT_SUMS)

        placement.set(ExpertMap(4, [[3, 2, 1], [0]]))
        assert placement.map.slots == [[3, 2, 1], [0]]
        assert group.place(ids, placement).tolist() == [[3, 0], [2, 1], [0, -1]]


@each_kind
def test_a_layer_with_copies_and_its_gradients(on_two_ranks: OnRanks, kind: str) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        group, (x, ids, weights) = getattr(ferry_ep, kind)(), batch(rank)
        own = factors(rank).float().requires_grad_()
        arrived = group.dispatch(x, ids, weights, 4, spare_slots=1)
        if kind == "Group":
            assert arrived.plan.copies.tolist() == [[3], [-1]]
            assert arrived.plan.load_per_rank.tolist() == [5, 5]
        experts = torch.cat([own, group.fetch_copies(own, arrived.plan)])
        results = arrived.rows * experts.repeat_interleave(arrived.rows_per_expert, dim=0)
        y = group.combine(results, arrived.plan, arrived.weights)
        assert values(y) == times(rank, EXPERT_SUMS)
        y.sum().backward()
        assert values(own.grad) == [[6, 10.5], [7, 35]][rank]


@pytest.mark.parametrize("nodes", [1, 2])
def test_an_invariant_group_adds_in_slot_order(on_two_ranks: OnRanks, nodes: int) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        group = ferry_ep.Group(low_latency=ROOM, invariant=True)
        assert group.nodes == [0, nodes - 1]
        # In float32, 2^24 + 1 is 2^24. So only a sum in slot order gives 3.
        x, ids = torch.ones(1, HIDDEN).bfloat16(), torch.tensor([[3, 0, 1, 2]])
        weights = torch.tensor([[2.0**24, 1, -(2.0**24), 3]])
        placed = group.place(ids, group.placement(ExpertMap.from_json(PLACEMENT)))
        for choices, experts in (ids, 4), (placed, 6):
            for spare_slots in (0, 1):
                arrived = group.dispatch(x, choices, weights, experts, spare_slots=spare_slots)
                assert values(group.combine(arrived.rows, arrived.plan, arrived.weights)) == [3]
            packed = group.low_latency_dispatch(x, choices, experts)
            assert values(group.low_latency_combine(packed.rows, packed.plan, weights)) == [3]
        with pytest.raises(ArgumentError):
            group.combine(arrived.rows, arrived.plan, fp8=True)


def test_a_group_is_suspended_and_replaces_a_rank(on_two_ranks: OnRanks) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        options, (x, ids, weights) = {"masking": True, "needs_majority": True}, batch(rank)
        group = ferry_ep.Group(**options)
        parts = "signals staging eager low_latency arena heap wire pinned"
        assert set(parts.split()) <= set(group.memory()) and group.memory()["staging"] > 0
        group.suspend()
        assert group.is_suspended and group.memory()["staging"] == 0
        group.resume()
        assert len(group.waits()) == 2
        assert isinstance(group.straggler(), ferry_ep.Straggler | None)

        invitation = [group.invite(1) if rank == 0 else None]
        dist.broadcast_object_list(invitation)
        group.remove([1])
        if rank == 1:
            group.close()
            group = ferry_ep.Group(invitation[0], **options)
        deadline = time.monotonic() + 60
        while group.masked:
            assert group.admit(7) in ([], [1]) and time.monotonic() < deadline
        assert group.first_step == [0, 7][rank]
        assert values(group.dispatch(x, ids, weights, 4).rows) == ROW_PER_EXPERT[rank]

        group = ferry_ep.Group(masking=True, absent={1: 0})
        assert (group.rank, group.ranks, group.masked) == (2 * rank, 3, [1])
        os.environ["FERRY_NEEDS_MAJORITY"] = "abacus"
        with pytest.raises(ferry_ep.errors.FerryError, match="FERRY_NEEDS_MAJORITY"):
            ferry_ep.Group(masking=True)


def test_hybrid_ep(on_two_ranks: OnRanks) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        buffer = deep_ep.HybridEPBuffer(dist.group.WORLD, HIDDEN, 4, 2)
        x, ids, weights = batch(rank)
        chosen, probs = deep_ep.hybrid_ep_buffer.indices_to_map(ids, weights, 3, 4)
        room = {"pad_multiple": 4, "num_permuted_tokens": 8, "non_blocking": True}
        rows, row_probs, no_scales, counts, handle = buffer.dispatch_with_permute(
            hidden=x, routing_map=chosen, probs=probs, **room
        )
        assert values(rows) == [[1, 11, 0, 0, 2, 12, 0, 0], [2, 12, 0, 0, 1, 3, 11, 13]][rank]
        assert (no_scales, counts.tolist(), handle[7].tolist()) == (None, [4, 4], COUNTS[rank])
        assert (int(handle[3]), int(handle[-1])) == ([4, 6][rank], 0)
        y, returned = buffer.combine_with_unpermute(hidden=rows, probs=row_probs, handle=handle)
        assert values(y) == times(rank, [2, 2, 1]) and returned.equal(probs)
        assert buffer.dispatch_with_permute(hidden=x, handle=handle)[0].equal(rows)


def test_v1_with_nvfp4_and_overlap(on_two_ranks: OnRanks) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(64, HIDDEN, 2, 4)
        buffer, (x, ids, weights) = deep_ep.Buffer(dist.group.WORLD, 0, size, True), batch(rank)
        nvfp4 = {"use_fp8": False, "use_nvfp4": True, "x_global_scale": torch.ones(2)}
        cast, scales = buffer.low_latency_dispatch(torch.full_like(x, 3), ids, 64, 4, **nvfp4)[0]
        assert (cast.shape, scales.shape) == ((128, 128, 2), (32, 4, 1, 4, 4, 2))
        assert as_bytes(cast[0, :, 0]) == [0x77] * 128
        assert as_bytes(scales[0, 0, 0, :, 0, 0]) == [0x30] * 4

        given = x[:, :128].byte(), x[:, :16].byte()
        arrived, counts, *_ = buffer.low_latency_dispatch_fp4(
            *given, ids, 64, 4, per_token_scale=x[:, 0].float()
        )
        for each in arrived[0], arrived[1], arrived[2][..., None]:
            assert values(in_use(each, counts)) == ROW_PER_EXPERT[rank]

        rows, _, handle, *_ = buffer.low_latency_dispatch(x, ids, 64, 4, use_fp8=False)
        raised = torch.ones(4, dtype=torch.int32)
        for counters in (
            {"comp_signal": raised, "block_m": 64, "threshold": 1},
            {"src_signals": raised[:2], "src_signal_expect_value": 1},
        ):
            y = buffer.low_latency_combine(rows, ids, weights, handle, overlap=True, **counters)[0]
            assert values(y) == times(rank, WEIGHT_SUMS)

        for choice in ("auto", "on", "off"):
            os.environ["FERRY_OVERLAP"] = choice
            deep_ep.Buffer(dist.group.WORLD)
        os.environ["FERRY_OVERLAP"] = "abacus"
        with pytest.raises(ArgumentError, match="FERRY_OVERLAP"):
            deep_ep.Buffer(dist.group.WORLD)


def test_v2_moves_copies_and_their_gradients(on_two_ranks: OnRanks) -> None:
    @on_two_ranks
    def _(rank: int) -> None:
        world, allocator = dist.group.WORLD, deep_ep.BufferAllocator()
        copies = allocator.allocate((1, HIDDEN), torch.float32)
        buffer = deep_ep.EPBuffer(world, 2 << 20, lb_allocation_plan_or_num_bytes=allocator)
        own, mapping = factors(rank).float(), torch.tensor([[3], [0]], dtype=torch.int32)
        buffer.lb_prefetch_weights(copies, own, mapping).current_stream_wait()
        assert values(copies) == [[4], [1]][rank]
        buffer.lb_reduce_grads(copies, own, mapping).current_stream_wait()
        assert values(own) == [[2, 2], [3, 8]][rank]
