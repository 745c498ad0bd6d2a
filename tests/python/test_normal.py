"""`deep_ep.Buffer` in normal mode."""

import weakref
from unittest import mock

import pytest
import torch

import deep_ep
from oracle import Routing, add, assert_same, generator, pick, reals
from ranks import EVERYWHERE, PAIRS, on_ranks


def hinted_buffer(site, hidden_bytes=512):
    configs = [
        get(site.ranks)
        for get in (deep_ep.Buffer.get_dispatch_config, deep_ep.Buffer.get_combine_config)
    ]
    nvl = max(config.get_nvl_buffer_size_hint(hidden_bytes, site.ranks) for config in configs)
    rdma = max(config.get_rdma_buffer_size_hint(hidden_bytes, site.ranks) for config in configs)
    buffer = deep_ep.Buffer(site.group, nvl, rdma)
    assert (buffer.group, buffer.num_nvl_bytes, buffer.num_rdma_bytes) == (site.group, nvl, rdma)
    return buffer


def layout_of(buffer, ids, experts, **options):
    names = [
        "num_tokens_per_rank",
        "num_tokens_per_rdma_rank",
        "num_tokens_per_expert",
        "is_token_in_rank",
        "previous_event",
    ]
    return dict(zip(names, buffer.get_dispatch_layout(ids, experts, **options), strict=True))


def check_combine(buffer, routing, handle, dtype=torch.bfloat16, biases=0, rows=None, **options):
    site, held = routing.site, routing.held()
    results = [routing.data(("result", rank), 24, dtype) for rank in range(site.ranks)]
    terms = [routing.data(("bias", index), 24, dtype)[site.rank] for index in range(biases)]
    x = pick(results[site.rank], held)
    x = site.put(torch.nn.functional.pad(x, (0, 0, 0, (rows or len(x)) - len(x)), value=torch.nan))
    bias = site.put(*terms) if terms else None
    if options.pop("with_event", False):
        options["previous_event"] = buffer.capture()
    output, weights, event = buffer.combine(x, handle, bias=bias, **options)
    assert (event.event is not None) == options.get("async_finish", False)
    with event:
        expected = torch.empty_like(results[0][site.rank])
    for token in range(len(expected)):
        expert_ranks = sorted(set(routing.expert_ranks(token)))
        partial_sums = [results[expert_rank][site.rank][token] for expert_rank in expert_ranks]
        if any(site.nodes):
            nodes = sorted({site.nodes[expert_rank] for expert_rank in expert_ranks})
            partial_sums = [
                add(
                    [
                        s
                        for s, h in zip(partial_sums, expert_ranks, strict=True)
                        if site.nodes[h] == node
                    ],
                    expected[0],
                )
                for node in nodes
            ]
        expected[token] = add([term[token] for term in terms] + partial_sums, expected[0])
    assert_same(output, expected)
    return weights


@on_ranks(*EVERYWHERE, "cpu_ten")
def test_a_layer_in_every_stream_mode(site):
    buffer, experts = hinted_buffer(site), 4 * site.ranks
    for seed, (dtype, id_type, is_async, has_event) in enumerate(
        [
            (torch.bfloat16, torch.int64, False, False),
            (torch.float16, torch.int32, True, False),
            (torch.float32, torch.int64, False, True),
            (torch.float8_e4m3fn, torch.int64, True, True),
        ]
    ):
        routing = Routing(site, experts=experts, seed=seed)
        (ids, weights), held, x = (
            routing.own(id_type),
            routing.held(),
            routing.data("x", 200, dtype),
        )
        scales, own = routing.data("scales", 3, torch.float32), site.put(x[site.rank])
        if dtype.itemsize == 1:
            own = (own, site.put(scales[site.rank].T.contiguous()).T)
        options = dict(async_finish=is_async, allocate_on_comm_stream=is_async and has_event)
        layout = layout_of(
            buffer, ids, experts, previous_event=buffer.capture() if has_event else None, **options
        )
        rows, local_ids, local_weights, counts, handle, event = buffer.dispatch(
            own, topk_idx=ids, topk_weights=weights, expert_alignment=4, **layout, **options
        )
        if is_async:
            event.current_stream_wait()

        goes = [
            [rank in routing.expert_ranks(token) for rank in range(site.ranks)]
            for token in range(len(ids))
        ]
        goes = torch.tensor(goes, dtype=torch.bool).view(-1, site.ranks)
        assert_same(layout["is_token_in_rank"], goes)
        assert_same(layout["num_tokens_per_rank"], goes.sum(0).int())
        assert layout["num_tokens_per_expert"].tolist() == [
            int((ids == expert).sum()) for expert in range(experts)
        ]
        ends = [sum(source <= rank for source, _ in held) for rank in range(site.ranks)]
        if site.ranks <= 8:
            assert layout["num_tokens_per_rdma_rank"] is None
            assert (len(handle), handle[0][:, site.rank].tolist()) == (6, ends)
        else:
            assert layout["num_tokens_per_rdma_rank"].tolist() == [
                int(part.any(1).sum()) for part in goes.split(8, 1)
            ]
            assert (len(handle), handle[-4].tolist()) == (10, ends)
        if dtype.itemsize == 1:
            rows, arrived = rows
            assert arrived.is_contiguous()
            assert_same(arrived, pick(scales, held))
        assert_same(rows, pick(x, held))
        assert_same(local_ids, routing.local_ids().to(id_type))
        assert_same(
            local_weights, torch.where(routing.local_ids() < 0, 0, pick(routing.weights, held))
        )
        assert counts == [-(-count // 4) * 4 for count in routing.counts()]

        summed = dtype if dtype.itemsize > 1 else torch.bfloat16
        back = check_combine(
            buffer,
            routing,
            handle,
            summed,
            seed % 3,
            topk_weights=local_weights,
            with_event=has_event,
            **options,
        )
        assert_same(back, torch.where(ids < 0, 0, weights))


@on_ranks(*EVERYWHERE)
def test_routing_follows_the_callers_own_layout(site):
    buffer, routing, other = hinted_buffer(site), Routing(site), Routing(site, seed=1)
    x, held = routing.data("x", 16), routing.held()
    layout = layout_of(buffer, routing.own()[0], 16)
    layout["num_tokens_per_expert"] = site.put(torch.arange(16, dtype=torch.int32))
    rows, ids, weights, counts, handle, _ = buffer.dispatch(site.put(x[site.rank]), **layout)
    assert_same(rows, pick(x, held))
    assert (ids, weights, counts) == (None, None, [site.ranks * expert for expert in routing.local])
    check_combine(buffer, routing, handle)

    ids, weights = other.own()
    rows, ids, *_ = buffer.dispatch(
        site.put(x[site.rank]), topk_idx=ids, topk_weights=weights, **layout
    )
    assert_same(rows, pick(x, held))
    sent = pick(other.ids, held) - routing.local[0]
    assert_same(ids, torch.where((sent >= 0) & (sent < 4), sent, -1))


@on_ranks(*EVERYWHERE)
def test_worst_case_sizes_and_kept_handles(site):
    buffer, kept = hinted_buffer(site), []
    for seed in range(3):
        routing = Routing(site, seed=seed)
        (ids, weights), x, count = routing.own(), routing.data("x", 16), len(routing.held())
        rows, local_ids, _, counts, handle, _ = buffer.dispatch(
            site.put(x[site.rank]),
            topk_idx=ids,
            topk_weights=weights,
            num_worst_tokens=120,
            **layout_of(buffer, ids, 16),
        )
        assert (len(rows), counts) == (120, [])
        assert_same(rows[:count], pick(x, routing.held()))
        assert_same(
            local_ids,
            torch.nn.functional.pad(routing.local_ids(), (0, 0, 0, 120 - count), value=-1),
        )
        # What the caller does to its results does not reach the handle.
        local_ids.untyped_storage().resize_(0)
        kept.append((routing, (*handle,)))
    # Megatron-LM replaces its buffer when a later layer needs a larger one.
    buffer = hinted_buffer(site)
    for routing, handle in reversed(kept):
        x = routing.data("later", 5, torch.float64)
        rows, *rest, _ = buffer.dispatch(
            site.put(x[site.rank]), handle=handle, config=deep_ep.Config(6)
        )
        assert rest == [None] * 4
        assert_same(rows[: len(routing.held())], pick(x, routing.held()))
        check_combine(buffer, routing, handle, rows=120)


@on_ranks("cpu_pair", "cpu_nodes", "cuda_pair")
def test_a_buffer_of_the_hinted_size_serves_any_batch(site):
    buffer = hinted_buffer(site, 2048)
    x = site.put(reals(site.rank, 20_000, 1024))
    ids = site.put(torch.arange(site.ranks).repeat(len(x), 1))
    rows, _, _, _, handle, _ = buffer.dispatch(x, **layout_of(buffer, ids, site.ranks))
    assert rows.nbytes > buffer.num_nvl_bytes
    assert_same(buffer.combine(rows, handle)[0], x * site.ranks)


class FusedDispatch(torch.autograd.Function):
    """The calls of Megatron-LM, whose backward pass runs on autograd's thread."""

    @staticmethod
    def forward(ctx, x, ids, weights, buffer):
        from deep_ep.utils import EventHandle, EventOverlap

        ctx.options = dict(async_finish=True, allocate_on_comm_stream=True)
        layout = layout_of(
            buffer, ids, 16, previous_event=EventOverlap(EventHandle()), **ctx.options
        )
        rows, _, weights, counts, ctx.handle, event = buffer.dispatch(
            x, topk_idx=ids, topk_weights=weights, **layout, **ctx.options
        )
        event.current_stream_wait()
        ctx.buffer = buffer
        return rows, weights, torch.tensor(counts), ctx.handle

    @staticmethod
    def backward(ctx, rows, weights, *_):
        x, weights, event = ctx.buffer.combine(
            rows.contiguous(),
            ctx.handle,
            topk_weights=weights.float(),
            previous_event=ctx.buffer.capture(),
            **ctx.options,
        )
        event.current_stream_wait()
        return x, None, weights, None


class FusedCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, buffer, handle):
        ctx.buffer, ctx.handle = buffer, handle
        return buffer.combine(rows, handle=handle)[0]

    @staticmethod
    def backward(ctx, gradient):
        return ctx.buffer.dispatch(gradient.contiguous(), handle=ctx.handle)[0], None, None


@pytest.mark.parametrize("among", [16, 4], ids=["spread", "all_to_rank_0"])
@on_ranks(*EVERYWHERE)
def test_training_as_megatron_does(site, among):
    buffer, routing = hinted_buffer(site), Routing(site, among=among)
    ids, weights = routing.own()
    x, gradient = site.put(*torch.randn(2, len(ids), 16, generator=generator(site.rank)))
    x.requires_grad_()
    rows, arrived, _, handle = FusedDispatch.apply(x, ids, weights.requires_grad_(), buffer)
    scale = (arrived * (site.put(routing.local_ids()) >= 0)).sum(1, keepdim=True)
    actual = FusedCombine.apply(rows * scale, buffer, handle)
    expected = x * (weights * (ids >= 0)).sum(1, keepdim=True)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (x, weights), gradient) for y in (actual, expected))
    )


@pytest.mark.parametrize("is_async", [False, True])
@on_ranks(*PAIRS)
def test_layout_waits_for_the_kernel_that_masks_its_ids(site, is_async):
    buffer, ids = hinted_buffer(site), site.put(torch.zeros(1000, 1, dtype=torch.int64))
    if site.device == "cuda":
        torch.cuda._sleep(100_000_000)
    ids[10:].fill_(-1)
    _, _, counts, _, event = buffer.get_dispatch_layout(ids, 2, async_finish=is_async)
    with event:
        pass
    assert counts.tolist() == [10, 0]


@on_ranks(*PAIRS)
def test_the_local_buffer_is_real_memory_and_the_same_in_each_call(site):
    buffer = deep_ep.Buffer(site.group, 1024, 4096, explicitly_destroy=True)
    with torch.inference_mode():
        whole = buffer.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=True)
    assert (whole.device.type, whole.stride(), whole.tolist()) == (site.device, (1,), [0] * 4096)
    for half, value in zip(whole.chunk(2), (1, 2), strict=True):
        half.fill_(value)
    other = buffer.get_local_buffer_tensor(torch.int32).fill_(-1)
    routing = Routing(site)
    ids = routing.own()[0]
    check_combine(buffer, routing, buffer.dispatch(ids, **layout_of(buffer, ids, 16))[4])

    part = buffer.get_local_buffer_tensor(torch.int16, torch.Size([2, 3]), 2042, True)
    assert part.tolist() == [[0x0101] * 3, [0x0202] * 3]
    assert part.data_ptr() == whole.data_ptr() + 2042
    assert buffer.get_local_buffer_tensor(torch.int64, offset=24).tolist() == [-1] * 125
    for arguments, words in [
        ((torch.Size([257]),), "257 elements of torch.int32, but num_nvl_bytes=1024 .* for 256"),
        ((None, 2), "offset: 2 is not a multiple of 4"),
        ((None, 1028), "offset: 1028 is not .* to 1024"),
    ]:
        with pytest.raises(AssertionError, match=words):
            buffer.get_local_buffer_tensor(torch.int32, *arguments)
    memory = weakref.ref(whole.untyped_storage())
    buffer.destroy()
    del whole, part, half
    assert memory() is None and other.tolist() == [-1] * 256


@on_ranks("cuda_pair")
def test_the_local_buffer_maps_host_memory_when_the_gpu_is_full(site):
    buffer, allocated = deep_ep.Buffer(site.group, 0, 4096), torch.cuda.memory_allocated()
    with (
        mock.patch("torch.empty", side_effect=torch.OutOfMemoryError),
        pytest.warns(RuntimeWarning, match="no room for num_rdma_bytes=4096"),
    ):
        whole = buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True)
    whole[2048:] += 3
    assert whole.is_cuda and torch.cuda.memory_allocated() <= allocated
    again = buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True)
    assert again.tolist() == [0] * 2048 + [3] * 2048
