"""A handle works after torch has copied its tensors, and its plan goes with the last copy."""

import copy
import functools
import gc
import inspect
import io

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

import deep_ep
import ferry_ep
import test_elastic
import test_low_latency
from ferry_ep import _tickets
from ferry_ep.errors import ArgumentError
from oracle import Routing, assert_same, generator, pick
from ranks import PAIRS, on_ranks
from test_normal import check_combine, layout_of

EXPERTS = 16
FIELDS = list(inspect.signature(deep_ep.EPHandle).parameters)


def baseline():
    """Only what earlier tests have left needs the collector. A plan must go without it."""
    gc.collect()
    return plans_alive()


def plans_alive():
    return len(_tickets._owners)


def through_a_file(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def through_a_pool(tensor):
    pool = torch.zeros(tensor.numel() + 9, dtype=tensor.dtype, device="cpu")
    return pool[9:].view(tensor.shape).copy_(tensor).to(tensor.device, copy=True)


def ways_to_copy(site):
    return [
        torch.clone,
        copy.deepcopy,
        through_a_pool,
        lambda tensor: tensor.detach().to("cpu", copy=True).to(site.device, copy=True),
        lambda tensor: torch.cat([tensor.flatten()] * 2).chunk(2)[-1].reshape(tensor.shape),
    ]


def offloading_hooks(site):
    """Each gives back copies, and keeps no original."""
    return [
        saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda packed: packed),
        saved_tensors_hooks(through_a_pool, torch.clone),
        saved_tensors_hooks(through_a_file, lambda packed: packed),
        save_on_cpu(pin_memory=site.device == "cuda"),
    ]


def taken_apart(handle):
    return list(handle) if isinstance(handle, tuple) else [getattr(handle, n) for n in FIELDS]


def put_together(entries):
    return deep_ep.EPHandle(*entries) if len(entries) == len(FIELDS) else tuple(entries)


def copied(handle, way):
    return put_together([way(e) if torch.is_tensor(e) else e for e in taken_apart(handle)])


@on_ranks(*PAIRS, "cpu_ten")
def test_a_normal_mode_handle_outlives_its_original(site):
    buffer, before, kept = deep_ep.Buffer(site.group), baseline(), []
    for seed, way in enumerate(ways_to_copy(site)):
        routing = Routing(site, experts=2 * site.ranks, tokens=(9, 0, 5), seed=seed)
        ids = routing.own()[0]
        handle = buffer.dispatch(ids, **layout_of(buffer, ids, routing.experts))[4]
        handle[-1].record_stream(torch.Stream(device=site.device))
        kept.append((routing, tuple(way(way(tensor)) for tensor in handle)))
    del handle
    assert plans_alive() == before + len(kept)
    for routing, handle in kept:
        rows = buffer.dispatch(routing.own()[0], handle)[0]
        assert_same(rows, pick(routing.ids, routing.held()))
        check_combine(buffer, routing, handle)
    del kept, handle
    assert plans_alive() == before


@on_ranks(*PAIRS)
def test_a_v2_handle_is_put_together_from_copies(site):
    buffer, before = test_elastic.new_buffer(site), baseline()
    ways = [functools.partial(copied, way=way) for way in ways_to_copy(site)]
    for seed, way in enumerate([*ways, copy.copy, copy.deepcopy]):
        routing = Routing(site, topk=test_elastic.TOPK, tokens=(9, 20), seed=seed)
        ids, expands = routing.own()[0], seed % 2 == 0
        rows, _, _, handle, _ = buffer.dispatch(ids, ids, num_experts=EXPERTS, do_expand=expands)
        handle = way(handle)
        test_elastic.check_combine(buffer, routing, handle, len(rows))
        options = dict(handle=handle, do_expand=expands, async_with_compute_stream=True)
        again, *_, event = buffer.dispatch(ids, **options)
        event.current_stream_wait()
        assert_same(again, rows)
    del handle, options, _
    assert plans_alive() == before


@on_ranks(*PAIRS)
def test_a_low_latency_handle_outlives_its_original(site):
    buffer = test_low_latency.new_buffer(site)
    for seed, way in enumerate([*ways_to_copy(site), through_a_file]):
        step = test_low_latency.Step(site, seed)
        step.dispatch(buffer)
        step.handle = copy.deepcopy(copied(step.handle, way))
        step.combine(buffer, zero_copy=seed == 0)
        step.check()
    sources, ranges, _, *sizes = earlier = step.handle
    step = test_low_latency.Step(site, 99)
    step.dispatch(buffer)
    for handle, words in [
        ((sources, ranges, test_low_latency.MOST, *sizes), "keep its own third entry"),
        ((sources - 1, *earlier[1:]), "src_info is not from the same dispatch"),
        ((sources, ranges, *step.handle[2:]), "layout_range is not from the same dispatch"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            buffer.low_latency_combine(step.results, step.ids, step.weights, handle)


class Layer(torch.autograd.Function):
    """Multiplies each token by the number of its ranks. It keeps only what it saves of a handle."""

    @staticmethod
    def forward(ctx, x, ids, buffer):
        if isinstance(buffer, deep_ep.Buffer):
            rows, *_, handle, _ = buffer.dispatch(x, **layout_of(buffer, ids, EXPERTS))
        else:
            rows, *_, handle, _ = buffer.dispatch(x, ids, num_experts=EXPERTS)
        entries = taken_apart(handle)
        ctx.save_for_backward(*(entry if torch.is_tensor(entry) else None for entry in entries))
        ctx.buffer, ctx.rest = buffer, [None if torch.is_tensor(e) else e for e in entries]
        return buffer.combine(rows, handle)[0]

    @staticmethod
    def backward(ctx, gradient):
        pairs = zip(ctx.saved_tensors, ctx.rest, strict=True)
        handle = put_together([other if tensor is None else tensor for tensor, other in pairs])
        rows = ctx.buffer.dispatch(gradient, handle=handle)[0]
        return ctx.buffer.combine(rows, handle)[0], None, None


@on_ranks(*PAIRS)
def test_a_handle_is_saved_for_backward_under_an_offloading_hook(site):
    before = baseline()
    for buffer in (deep_ep.Buffer(site.group), test_elastic.new_buffer(site)):
        for hooks in offloading_hooks(site):
            routings = [Routing(site, tokens=(9,), seed=seed) for seed in range(2)]
            y = x = site.put(torch.ones(9, 8)).requires_grad_()
            gradient = torch.randint(-9, 9, (9, 8), generator=generator(site.rank)).float()
            expected = gradient.clone()
            with hooks:
                for routing in routings:
                    y = Layer.apply(y, routing.own()[0], buffer)
                    expected *= torch.tensor(
                        [[len(set(routing.expert_ranks(t)))] for t in range(9)]
                    )
            assert plans_alive() == before + 2
            y.backward(site.put(gradient))
            assert torch.equal(x.grad.cpu(), expected)
            del y
            assert plans_alive() == before


@on_ranks("cpu_pair")
def test_a_copy_that_torch_did_not_make_needs_its_original(site):
    buffer, routing = deep_ep.Buffer(site.group), Routing(site)
    ids = routing.own()[0]
    handle = buffer.dispatch(ids, **layout_of(buffer, ids, EXPERTS))[4]
    loaded = copied(handle, through_a_file)
    check_combine(buffer, routing, loaded)
    del handle
    with pytest.raises(ArgumentError, match="its plan has been dropped; .* keep the original"):
        buffer.dispatch(ids, loaded)


@on_ranks("cpu_pair")
def test_a_handle_may_be_copied_in_a_compiled_function(site):
    buffer, routing = deep_ep.Buffer(site.group), Routing(site)
    ids = routing.own()[0]
    handle = buffer.dispatch(ids, **layout_of(buffer, ids, EXPERTS))[4]
    handle = torch.compile(lambda old: tuple(t.clone() for t in old), backend="eager")(handle)
    check_combine(buffer, routing, handle)


@on_ranks("cpu_pair")
def test_a_plan_survives_a_deep_copy_and_the_offloading_of_a_compiled_graph(site):
    group, routing = ferry_ep.Group(), Routing(site, tokens=(9, 20))
    ids, weights = routing.own()
    copies, before = (ids >= 0).sum(1, keepdim=True).float(), baseline()

    def dispatch(x):
        return group.dispatch(x, ids, weights, EXPERTS, max_rows=128)

    def combine(arrived):
        return group.combine(2 * arrived.rows, arrived.plan)

    arrived = dispatch(torch.ones(len(ids), 1))
    arrived = arrived._replace(plan=copy.deepcopy(arrived.plan))
    assert torch.equal(combine(arrived), 2 * copies)
    del arrived

    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    whole = compiled(lambda x: combine(dispatch(x)))
    for layer in (whole, lambda x: compiled(combine)(compiled(dispatch)(x))):
        for hooks in offloading_hooks(site):
            x = torch.ones(len(ids), 8, requires_grad=True)
            with hooks:
                y = layer(x)
            y.sum().backward()
            assert torch.equal(x.grad, 2 * copies.expand_as(x))
    del y
    assert baseline() == before
