"""The low-latency, split and asynchronous calls of `ferry_ep`."""

import pytest
import torch

import ferry_ep
from ferry_ep.errors import ArgumentError, FerryError
from oracle import Routing, add, assert_same, reals
from ranks import EVERYWHERE, PAIRS, on_ranks

HIDDEN, EXPERTS, TOKENS = 256, 14, (12, 0, 7, 1)
ROOM = ferry_ep.LowLatency(12, HIDDEN, EXPERTS, 4)


def batch(site, seed, dtype=torch.bfloat16):
    """The inputs, and what a layer gives whose expert `e` multiplies by `2 ** e`."""
    routing = Routing(site, tokens=TOKENS, experts=EXPERTS, seed=seed)
    x, ids = routing.data("x", HIDDEN, dtype)[site.rank], routing.ids[site.rank]
    weights = routing.weights[site.rank].log2().round().exp2()
    factors = (weights * ids.exp2()).where(ids >= 0, 0)
    return site.put(x, ids, weights), add((x * factors[:, k, None] for k in range(4)), x)


def experts(group, rows):
    own = group.local_experts(EXPERTS)
    gains = torch.arange(own.start, own.stop, device=rows.device).exp2()
    return rows * gains[:, None, None].to(rows.dtype)


def whole(group, x, ids, weights):
    arrived = group.low_latency_dispatch(x, ids, EXPERTS)
    return group.low_latency_combine(experts(group, arrived.rows), arrived.plan, weights)


def split(group, x, ids, weights):
    arrived = group.send_dispatch(x, ids, EXPERTS).wait()
    return group.send_combine(experts(group, arrived.rows), arrived.plan, weights).wait()


def beside(group, x, ids, weights):
    arrived = group.start(group.low_latency_dispatch, x + 0, ids, EXPERTS).wait()
    results = experts(group, arrived.rows)
    return group.start(group.low_latency_combine, results, arrived.plan, weights).wait()


def with_counters(group, x, ids, weights):
    """On a GPU, the combine begins before its input has been computed."""
    counters = ids.new_zeros(2, len(group.local_experts(EXPERTS)), dtype=torch.int32)
    arrived = group.low_latency_dispatch(x, ids, EXPERTS, arrived=counters[0])
    results, ready = (
        torch.full_like(arrived.rows, torch.nan),
        ferry_ep.Ready(counters[1], 12 * group.ranks + 1),
    )
    # The kernels below are loaded by now, which could otherwise wait for the combine to end.
    computed = experts(group, arrived.rows)

    def compute():
        results.copy_(computed)
        counters[1].copy_(counters[0])

    is_early = x.is_cuda and isinstance(group, ferry_ep.Group)
    if not is_early:
        compute()
    pending = group.start(group.low_latency_combine, results, arrived.plan, weights, ready=ready)
    if is_early:
        compute()
    return pending.wait()


@on_ranks(*EVERYWHERE)
def test_every_way_to_decode_gives_the_exact_sum(site):
    group, reference = ferry_ep.Group(low_latency=ROOM), ferry_ep.ReferenceGroup(low_latency=ROOM)
    for seed, layer in enumerate((whole, split, beside, with_counters)):
        inputs, expected = batch(site, seed)
        assert_same(layer(group, *inputs), expected)
        torch.testing.assert_close(layer(reference, *inputs).cpu(), expected)


@on_ranks(*PAIRS)
def test_float32_rows_and_a_compiled_step(site):
    group = ferry_ep.Group(low_latency=ROOM._replace(dtype=torch.float32))
    for layer in (whole, beside):
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        for seed in range(2):
            inputs, expected = batch(site, seed, torch.float32)
            assert_same(compiled(group, *inputs), expected)


@on_ranks("cuda_pair", "cuda_nodes")
@pytest.mark.parametrize("name", ["whole", "split", "beside", "with_counters"])
def test_a_graph_replays_a_step(site, name):
    group, layer, graph = ferry_ep.Group(low_latency=ROOM), globals()[name], torch.cuda.CUDAGraph()
    inputs, _ = batch(site, 9)
    layer(group, *inputs)
    with torch.cuda.graph(graph):
        output = layer(group, *inputs)
    for seed in range(3):
        values, expected = batch(site, seed)
        for tensor, value in zip(inputs, values, strict=True):
            tensor.copy_(value)
        graph.replay()
        group.synchronize()
        assert_same(output, expected)


@on_ranks(*PAIRS)
def test_a_batch_overlaps_in_parts_and_has_gradients(site):
    group, ((x, ids, weights), _) = ferry_ep.Group(), batch(site, 0, torch.float32)
    parts = zip(*(it.tensor_split(2) for it in (x.requires_grad_(), ids, weights)), strict=True)
    sent, returned = [group.start(group.dispatch, *it, EXPERTS, max_rows=50) for it in parts], []
    for pending in sent:
        arrived = pending.wait()
        returned.append(group.start(group.combine, 2 * arrived.rows, arrived.plan, arrived.weights))
    y = torch.cat([pending.wait() for pending in returned])
    y.sum().backward()
    factors = 2 * weights.where(ids >= 0, 0).sum(1, keepdim=True)
    torch.testing.assert_close((y, x.grad), (x * factors, factors.expand_as(x)))


@on_ranks(*PAIRS, "cpu_nodes")
def test_an_invariant_group_gives_the_same_bits_in_both_modes(site):
    group, routing = (
        ferry_ep.Group(low_latency=ROOM, invariant=True),
        Routing(site, TOKENS, EXPERTS),
    )
    x, (ids, weights) = site.put(routing.data("x", HIDDEN)[site.rank]), routing.own()
    packed, flat = (
        group.low_latency_dispatch(x, ids, EXPERTS),
        group.dispatch(x, ids, weights, EXPERTS),
    )
    assert_same(
        group.combine(flat.rows, flat.plan, flat.weights),
        group.low_latency_combine(packed.rows, packed.plan, weights),
    )
    with pytest.raises(FerryError, match="cannot return FP8"):
        group.combine(flat.rows, flat.plan, fp8=True)


@on_ranks("cpu_pair")
def test_sizes_may_be_numpy_integers(site):
    group, ((x, ids, weights), _) = ferry_ep.Group(low_latency=ROOM), batch(site, 0)
    count, most, spare = torch.tensor([EXPERTS, 12, 1]).numpy()
    packed = group.low_latency_dispatch(x, ids, count, max_tokens=most)
    assert packed.rows.shape == (7, 24, HIDDEN)
    assert_same(group.dispatch(x, ids, weights, count).rows_per_expert, packed.rows_per_expert)
    assert len(group.dispatch(x, ids, weights, count, spare_slots=spare).rows_per_expert) == 8


@on_ranks("cpu_pair")
def test_what_does_not_fit_is_refused(site):
    (x, ids, _), _ = batch(site, 0)
    for room, arguments, cause in [
        (None, {}, "made without low_latency"),
        (ROOM, dict(max_tokens=13), "max_tokens: 13 is not a number from 1 to 12"),
        (ROOM, dict(x=x.clone().requires_grad_()), "no gradient"),
    ]:
        group = ferry_ep.Group(low_latency=room)
        with pytest.raises(ArgumentError, match=cause):
            group.low_latency_dispatch(**dict(x=x, topk_idx=ids, num_experts=EXPERTS) | arguments)
    with pytest.raises(ArgumentError, match="is no LowLatency"):
        ferry_ep.Group(low_latency=ROOM._replace(hidden=-1))


@on_ranks("cuda_pair", "cuda_nodes")
def test_the_overlapped_example_layer(site):
    from examples.overlap import Layer

    group, (x, ids, weights) = ferry_ep.Group(low_latency=ROOM), batch(site, 0)[0]
    x, own = x.tanh(), group.local_experts(EXPERTS)
    gate_up, down = site.put(reals("in", EXPERTS, 256, HIDDEN), reals("out", EXPERTS, HIDDEN, 128))
    gate_up, down = gate_up.tanh() / 16, down.tanh() / 16
    layer = Layer(group, EXPERTS, gate_up[own.start : own.stop], down[own.start : own.stop])
    gate, up = torch.einsum("th,tkwh->tkw", x.float(), gate_up[ids].float()).chunk(2, 2)
    terms = torch.einsum("tkw,tkhw->tkh", gate * gate.sigmoid() * up, down[ids].float())
    expected = (terms * weights.where(ids >= 0, 0)[..., None]).sum(1)
    y = layer.in_turn(x, ids, weights)
    assert (y - expected).norm() <= 0.06 * expected.norm()
    for parts in (4, 2, 1):
        assert_same(layer.overlapped(x, ids, weights, parts), y)


@on_ranks("cpu_pair")
def test_the_reference_refuses_what_a_group_does(site):
    group = ferry_ep.ReferenceGroup(low_latency=ROOM, invariant=True)
    (x, ids, weights), _ = batch(site, 0)
    flat = group.dispatch(x, ids, weights, EXPERTS)
    with pytest.raises(FerryError, match="cannot return FP8"):
        group.combine(flat.rows, flat.plan, fp8=True)
    with pytest.raises(FerryError, match="scale_layout"):
        group.low_latency_dispatch(x, ids, EXPERTS, cast="fp8", scale_layout="column")
