"""Every tensor that a call takes may be a view of any strides."""

import itertools

import pytest
import torch

import deep_ep
import ferry_ep
import test_elastic
import test_low_latency
from oracle import Routing, assert_same, pick, reals
from ranks import PAIRS, on_ranks
from test_normal import layout_of

EXPERTS = 16


def with_gaps(tensor):
    """The same values, at every second element of each dimension of a larger tensor."""
    larger = tensor.new_ones([2 * size + 1 for size in tensor.shape])
    return larger[(slice(1, None, 2),) * tensor.ndim].copy_(tensor)


def transposed(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


def unaligned(tensor):
    return tensor.new_ones(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


VIEWS = (with_gaps, transposed, unaligned)
# With one token or one slot, torch calls a view contiguous whatever that dimension's stride is.
SHAPES = (dict(tokens=(9, 20)), dict(tokens=(1, 0)), dict(tokens=(1, 5), topk=1))


def wait(results):
    with results[-1]:
        return results[:-1]


def ranks_reached(routing):
    counts = [len(set(routing.expert_ranks(t))) for t in range(routing.tokens[routing.site.rank])]
    return routing.site.put(torch.tensor(counts).view(-1, 1))


def integers(routing, name):
    return [rows.float().clamp(-9, 9).round().bfloat16() for rows in routing.data(name, 24)]


@on_ranks(*PAIRS)
def test_normal_mode(site):
    buffer = deep_ep.Buffer(site.group)
    for seed, (view, shape) in enumerate(itertools.product(VIEWS, SHAPES)):
        routing, way = Routing(site, seed=seed, **shape), dict(async_finish=seed % 2)
        (ids, weights), held, x = routing.own(), routing.held(), integers(routing, "x")
        own, scales = site.put(x[site.rank]), routing.data("scales", 3, torch.float32)
        by_rank, _, by_expert, in_rank = wait(buffer.get_dispatch_layout(view(ids), 16, **way))
        layout = (view(by_rank), None, view(in_rank), view(by_expert))
        (rows, arrived), local, local_weights, counts, handle = wait(
            buffer.dispatch(
                (view(own), view(site.put(scales[site.rank]))),
                None,
                *layout,
                view(ids),
                view(weights),
                **way,
            )
        )
        assert_same(rows, pick(x, held))
        assert_same(arrived, pick(scales, held))
        assert_same(local, routing.local_ids())
        assert counts == routing.counts()
        assert_same(wait(buffer.dispatch(view(own), handle, **way))[0], rows)
        y, back = wait(
            buffer.combine(view(rows), handle, view(local_weights), (view(own), view(own)), **way)
        )
        assert torch.equal(y, own * (ranks_reached(routing) + 2))
        assert_same(back, torch.where(ids < 0, 0, weights))


@pytest.mark.parametrize("expands", [False, True])
@on_ranks(*PAIRS)
def test_v2(site, expands):
    buffers = [test_elastic.new_buffer(site, k) for k in (deep_ep.ElasticBuffer, deep_ep.EPBuffer)]
    for seed, (view, shape) in enumerate(itertools.product(VIEWS, SHAPES)):
        routing, way = Routing(site, seed=seed, **shape), dict(async_with_compute_stream=seed > 4)
        (ids, weights), x, buffer = routing.own(), integers(routing, "x"), buffers[seed % 2]
        own, given = site.put(x[site.rank]), view(ids)
        options = dict(topk_weights=view(weights), do_expand=expands, **way)
        first = wait(buffer.dispatch(view(own), given, num_experts=EXPERTS, **options))
        handle, places = first[3], routing.expanded(1) if expands else routing.held()
        assert torch.equal(handle.topk_idx, ids) and (handle.topk_idx is given) == seed % 2
        for rows, _, arrived, _ in (
            first,
            wait(buffer.dispatch(view(own), handle=handle, **options)),
        ):
            assert_same(rows, pick(x, [place[:2] for place in places]))
            assert arrived.flatten().tolist() == pick(routing.weights, places).flatten().tolist()
        y, back = wait(buffer.combine(view(rows), handle, view(arrived), view(own), **way))
        copies = (ids >= 0).sum(1, keepdim=True) if expands else ranks_reached(routing)
        assert torch.equal(y, own * (copies + 1))
        assert_same(back, torch.where(ids < 0, 0, weights))


@on_ranks(*PAIRS)
def test_low_latency_mode_also_writes_to_views(site):
    buffer = test_low_latency.new_buffer(site)
    ways = [{}, dict(async_finish=True), dict(return_recv_hook=True)]
    for seed, (view, way) in enumerate(itertools.product(VIEWS, ways)):
        step = test_low_latency.Step(site, seed)
        step.x, step.ids, step.weights, step.results = (
            view(tensor) for tensor in (step.x, step.ids, step.weights, step.results)
        )
        load, waits = map(view, site.put(torch.full((8,), 5).int(), torch.full((2,), 7)))
        options = dict(cumulative_local_expert_recv_stats=load, dispatch_wait_recv_cost_stats=waits)
        test_low_latency.finish(*step.dispatch(buffer, **way, **options))
        out = view(torch.full_like(step.x, torch.nan))
        options = dict(out=out, combine_wait_recv_cost_stats=waits)
        test_low_latency.finish(*step.combine(buffer, **way, **options))
        step.check()
        assert step.output is out and torch.equal(load, step.counts + 5) and waits.min() >= 7
    with pytest.raises(ferry_ep.errors.ArgumentError, match=r"out: its strides are \(0, 1\)"):
        step.combine(buffer, out=step.results[0, 0].contiguous().expand(2, -1))


@on_ranks(*PAIRS)
def test_ferry_ep(site):
    groups = (ferry_ep.Group(), ferry_ep.ReferenceGroup())
    for seed, (view, shape, group) in enumerate(itertools.product(VIEWS, SHAPES, groups)):
        routing = Routing(site, seed=seed, **shape)
        (ids, weights), x = routing.own(), integers(routing, "x")
        own, weights = site.put(x[site.rank]), (4 * weights).round()
        arrived = group.dispatch(view(own), view(ids), view(weights), EXPERTS)
        assert_same(arrived.rows, pick(x, [place[:2] for place in routing.expanded(1)]))
        y = group.combine(view(arrived.rows), arrived.plan, view(arrived.weights))
        assert torch.equal(y, own * (weights * (ids >= 0)).sum(1, keepdim=True))


@on_ranks("cpu_pair")
def test_a_conjugate_view_travels_with_its_values(site):
    routing = Routing(site, tokens=(9, 20))
    (ids, weights), buffer = routing.own(), deep_ep.Buffer(site.group)
    x = [torch.view_as_complex(reals(r, 20, 4, 2, dtype=torch.float32)) for r in range(2)]
    own, expected = x[site.rank][: len(ids)].conj(), pick(x, routing.held()).conj().resolve_conj()
    assert_same(buffer.dispatch(own, **layout_of(buffer, ids, EXPERTS))[0], expected)
    arrived = ferry_ep.Group().dispatch(own, ids, weights, EXPERTS, per_expert=False)
    assert_same(arrived.rows, expected)


class Exchange(torch.autograd.Function):
    """A dispatch and its combine, whose gradient is the same. Nothing is made contiguous."""

    @staticmethod
    def forward(ctx, x, buffer, handle):
        ctx.others = buffer, handle
        return buffer.combine(buffer.dispatch(x, handle=handle)[0], handle)[0]

    @staticmethod
    def backward(ctx, gradient):
        assert 0 in gradient.stride()
        return Exchange.apply(gradient, *ctx.others), None, None


@on_ranks(*PAIRS)
def test_the_gradient_of_a_sum(site):
    v1, v2 = deep_ep.Buffer(site.group), test_elastic.new_buffer(site)
    for shape, columns in itertools.product(SHAPES, (1, 24)):
        routing = Routing(site, **shape)
        ids = routing.own()[0]
        for buffer, handle in [
            (v1, v1.dispatch(ids, **layout_of(v1, ids, EXPERTS))[4]),
            (v2, v2.dispatch(ids, ids, num_experts=EXPERTS)[3]),
        ]:
            x = site.put(torch.ones(len(ids), columns)).requires_grad_()
            Exchange.apply(x, buffer, handle).sum().backward()
            assert torch.equal(x.grad, ranks_reached(routing).expand_as(x).float())
