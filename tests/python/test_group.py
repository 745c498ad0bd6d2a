"""`ferry_ep.Group`, and the reference that ships with it."""

import contextlib
import functools
import gc

import pytest
import torch
from torch.utils import checkpoint

import ferry_ep
from oracle import Routing, add, assert_same, generator, pick
from ranks import EVERYWHERE, PAIRS, on_ranks

HIDDEN, EXPERTS = 24, 14


def gains(site):
    """An expert multiplies each channel by a number of its own."""
    return site.put(
        torch.randn(
            EXPERTS, HIDDEN, generator=generator("gains"), device="cpu", dtype=torch.float32
        )
    )


def layer(group, x, ids, weights, table, per_expert=True, round_once=False, **options):
    own = group.local_experts(EXPERTS)
    table = table[own.start : own.stop]
    arrived = group.dispatch(x, ids, weights, EXPERTS, per_expert=per_expert, **options)
    if not per_expert:
        mixed = (table[arrived.topk_idx] * arrived.weights[..., None]).sum(1)
        return group.combine(arrived.rows.sin() * mixed, arrived.plan, round_once=round_once)
    places = torch.arange(arrived.rows.shape[0], device=x.device)
    expert = (places[:, None] >= arrived.rows_per_expert.cumsum(0)[:-1]).sum(1)
    return group.combine(
        arrived.rows.sin() * table[expert], arrived.plan, arrived.weights, round_once=round_once
    )


def kept_ids(routing, max_rows, alignment=1):
    """This rank's ids, with -1 where the expert's rank has no room for the row."""
    kept = torch.full_like(routing.ids[routing.site.rank], -1)
    for rank in range(routing.site.ranks):
        row = 0
        for expert in (each for each in range(EXPERTS) if routing.rank_of[each] == rank):
            for source, token in routing.reaching([expert]):
                if source == routing.site.rank and row < max_rows:
                    kept[token, routing.ids[source][token] == expert] = expert
                row += 1
            row += -row % alignment
    return kept


def check_gradients(site, run, twice=False, drops_from=None, **routing):
    """Against the same layer with all experts in one place. Slot 1 of token 0 repeats slot 0."""
    routes = Routing(site, experts=EXPERTS, **routing)
    for ids in routes.ids:
        ids[:1, 1] = ids[:1, 0]
    routes.lists = [ids.tolist() for ids in routes.ids]
    ids, weights = routes.own()
    kept = ids if drops_from is None else site.put(kept_ids(routes, drops_from))
    options = dict(generator=generator(site.rank, routing), device="cpu", dtype=torch.float32)
    x, gradient = site.put(*torch.randn(2, len(ids), HIDDEN, **options))
    inputs, table = (x.requires_grad_(), weights.requires_grad_()), gains(site)
    dense = x.sin() * (table[ids] * (weights * (kept >= 0))[..., None]).sum(1)
    results = []
    for output in (run(x, ids, weights, table), dense):
        first = torch.autograd.grad(output, inputs, gradient, create_graph=twice)
        second = (
            torch.autograd.grad(sum(part.square().sum() for part in first), inputs) if twice else ()
        )
        results.append((output, *first, *second))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["Group", "ReferenceGroup"])
@on_ranks(*EVERYWHERE)
def test_dispatch_gives_the_oracles_bits(site, kind):
    group, routing = getattr(ferry_ep, kind)(), Routing(site, experts=EXPERTS)
    (ids, weights), x = routing.own(torch.int32), routing.data("x", 3072, torch.float16)
    assert list(group.local_experts(EXPERTS)) == routing.local
    for max_rows in (None, 400):
        for options in (dict(per_expert=False), dict(alignment=8)):
            arrived = group.dispatch(
                site.put(x[site.rank]), ids, weights, EXPERTS, max_rows=max_rows, **options
            )
            places = routing.expanded(8) if "alignment" in options else routing.held()
            tail = [None] * ((max_rows or len(places)) - len(places))
            expected = pick(routing.weights, places + tail)
            if "alignment" not in options:
                local_ids = torch.nn.functional.pad(
                    routing.local_ids(), (0, 0, 0, len(tail)), value=-1
                )
                assert_same(arrived.topk_idx, local_ids.int())
                expected = torch.where(local_ids < 0, 0, expected)
            assert_same(arrived.rows, pick(x, [place and place[:2] for place in places] + tail))
            assert_same(arrived.weights, expected)
            assert_same(arrived.rows_per_expert, torch.tensor(routing.counts(), dtype=torch.int32))


@pytest.mark.parametrize("kind", ["Group", "ReferenceGroup"])
@on_ranks(*EVERYWHERE)
def test_first_and_second_gradients(site, kind):
    group = getattr(ferry_ep, kind)()
    for options in [{}, dict(per_expert=False), dict(max_rows=300), dict(round_once=True)]:
        check_gradients(site, functools.partial(layer, group, **options), twice=True)


@pytest.mark.parametrize("kind", ["Group", "ReferenceGroup"])
@on_ranks(*EVERYWHERE)
def test_one_rounding(site, kind):
    group, routing = getattr(ferry_ep, kind)(), Routing(site, experts=EXPERTS)
    ids, rank = routing.own()[0], site.rank
    # Powers of two make the products exact, whether or not they are fused with the sums.
    weights = (4 * routing.weights[rank]).floor().exp2()
    results = [data.unflatten(1, (4, -1)) for data in routing.data("result", 4 * HIDDEN)]
    if kind == "ReferenceGroup":
        # It sums in another order, so its terms must be near enough for float32 to be exact.
        results = [data.sign() * data.abs().clamp(0.25, 16) for data in results]
    arrived = group.dispatch(ids, ids, site.put(weights), EXPERTS, alignment=4)
    x = site.put(pick(results, routing.expanded(4)))
    for is_weighted in (False, True):
        terms = results[rank] * weights[..., None] if is_weighted else results[rank]
        expected = results[rank][:, 0].clone()
        for token, slots in enumerate(routing.ids[rank]):
            expected[token] = add(terms[token, slots >= 0], expected[0])
        given = arrived.weights if is_weighted else None
        assert_same(group.combine(x, arrived.plan, given, round_once=True), expected)


@pytest.mark.parametrize("kind", ["Group", "ReferenceGroup"])
@on_ranks(*EVERYWHERE)
def test_rows_that_overflow_are_dropped_and_counted(site, kind):
    group, routing = getattr(ferry_ep, kind)(), Routing(site, experts=EXPERTS)
    (ids, weights), x = routing.own(), routing.data("x", HIDDEN)
    options = dict(max_tokens=sum(routing.tokens), drop_overflow=True)
    for max_rows, alignment in [(61, 8), (50, 1), (400, 8), (0, 1)]:
        arrived = group.dispatch(
            site.put(x[site.rank]),
            ids,
            weights,
            EXPERTS,
            max_rows=max_rows,
            alignment=alignment,
            **options,
        )
        everything = routing.expanded(alignment)
        places = (everything + [None] * max_rows)[:max_rows]
        experts = [
            routing.lists[source][token][slot] for source, token, slot in filter(None, places)
        ]
        assert_same(arrived.rows, pick(x, [place and place[:2] for place in places]))
        assert_same(
            arrived.weights,
            pick(routing.weights, places).reshape(max_rows) if max_rows else torch.zeros(0),
        )
        assert arrived.rows_per_expert.tolist() == [experts.count(each) for each in routing.local]
        dropped = len(list(filter(None, everything[max_rows:])))
        assert_same(arrived.plan.dropped_rows, torch.tensor([dropped], dtype=torch.int32))
        kept = (kept_ids(routing, max_rows, alignment) >= 0).sum(1).tolist()
        for once in (False, True):
            sums = group.combine(torch.ones_like(arrived.rows), arrived.plan, round_once=once)
            assert sums[:, 0].tolist() == kept
    run = functools.partial(layer, group, max_rows=50, **options)
    check_gradients(site, run, twice=True, drops_from=50)
    assert group.dispatch(ids, ids, weights, EXPERTS).plan.dropped_rows is None
    with pytest.raises(ferry_ep.errors.ArgumentError, match="drop_overflow: it needs .*max_tokens"):
        group.dispatch(ids, ids, weights, EXPERTS, max_rows=9, drop_overflow=True)
    with pytest.raises(ferry_ep.errors.ArgumentError, match="max_tokens: it needs max_rows"):
        group.dispatch(ids, ids, weights, EXPERTS, max_tokens=9)


@on_ranks("cuda", "cuda_nodes")
def test_a_graph_counts_the_rows_that_it_drops(site):
    group, graph = ferry_ep.Group(), torch.cuda.CUDAGraph()
    ids, weights = Routing(site, experts=EXPERTS).own()

    def step():
        options = dict(max_rows=90, max_tokens=116, drop_overflow=True, zero_tail=False)
        arrived = group.dispatch(weights, ids, weights, EXPERTS, **options)
        return group.combine(torch.ones_like(arrived.rows), arrived.plan), arrived.plan.dropped_rows

    step()
    with torch.cuda.graph(graph):
        sums, dropped = step()
    for seed in range(3):
        routing = Routing(site, experts=EXPERTS, seed=seed)
        ids.copy_(routing.ids[site.rank])
        graph.replay()
        assert dropped.tolist() == [max(sum(routing.counts()) - 90, 0)]
        assert sums[:, 0].tolist() == (kept_ids(routing, 90) >= 0).sum(1).tolist()


@on_ranks(*EVERYWHERE)
def test_a_tail_that_is_not_zeroed_is_left_alone_in_both_passes(site):
    group, routing = ferry_ep.Group(), Routing(site, experts=EXPERTS)
    (ids, weights), x = routing.own(), routing.data("x", HIDDEN)
    for options in (dict(per_expert=False), dict(alignment=8)):
        places = routing.expanded(8) if "alignment" in options else routing.held()
        own, used = site.put(x[site.rank]), len(places)
        arrived = group.dispatch(
            own, ids, weights, EXPERTS, max_rows=400, zero_tail=False, **options
        )
        results = torch.full_like(arrived.rows, torch.nan).requires_grad_()
        (gradient,) = torch.autograd.grad(group.combine(results, arrived.plan), results, own)
        for rows in (arrived.rows, gradient):
            assert_same(rows[:used], pick(x, [place and place[:2] for place in places]))
            assert (rows[used:].view(torch.uint8) == 0xA5).all()

        factors = site.put(torch.ones(400)).requires_grad_()
        output = group.combine(results, arrived.plan, factors)
        assert not torch.autograd.grad(output, factors, own)[0][used:].any()

    # With every bit set, the tails of both passes are NaN.
    allocate = group._rank.allocate
    group._rank.allocate = lambda *shape: fill_bytes(allocate(*shape), 0xFF)
    for per_expert in (True, False):
        run = functools.partial(layer, group, max_rows=300, zero_tail=False, per_expert=per_expert)
        check_gradients(site, run, twice=True)


def fill_bytes(tensor, value):
    tensor.untyped_storage().fill_(value)
    return tensor


@on_ranks("cpu_pair", "cuda_pair")
def test_the_options_for_fixed_sizes_and_one_rounding_compile(site):
    group, rows = ferry_ep.Group(), dict(max_rows=70, max_tokens=37, drop_overflow=True)
    backend = "inductor" if site.device == "cuda" else "aot_eager_decomp_partition"
    compiled = functools.partial(torch.compile, fullgraph=True, backend=backend)
    torch._dynamo.reset()
    run = compiled(lambda *inputs: layer(group, *inputs, round_once=True, zero_tail=False, **rows))
    check_gradients(site, run, drops_from=70, tokens=(30, 7), among=10)
    routing = Routing(site, experts=EXPERTS, tokens=(30, 7), among=10)
    count = compiled(lambda ids, x: group.dispatch(x, ids, x, EXPERTS, **rows).plan.dropped_rows)
    assert count(*routing.own()).tolist() == [max(sum(routing.counts()) - 70, 0)]


@on_ranks(*PAIRS)
def test_a_rank_that_gets_nothing_stays_in_the_backward_pass(site):
    group = ferry_ep.Group()
    for per_expert in (True, False):
        check_gradients(
            site, functools.partial(layer, group, per_expert=per_expert), among=7, tokens=(5, 9)
        )


@on_ranks("cpu_pair")
def test_the_reference_takes_a_column_of_weights(site):
    group, x = ferry_ep.ReferenceGroup(), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    arrived = group.dispatch(x, torch.tensor([[0], [1]]), x[:, :1], 2, per_expert=False)
    assert group.combine(arrived.rows, arrived.plan, arrived.weights).tolist() == [[1, 2], [9, 12]]


@on_ranks("cpu_pair")
def test_a_traced_graph_has_the_number_of_local_experts(site):
    """Otherwise a compiler's cache would take the graphs of these two ranks for the same."""
    group, graphs = ferry_ep.Group(), []
    x, ids = torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int64)
    torch._dynamo.reset()
    run = torch.compile(
        lambda x: group.dispatch(x, ids, x, 7, max_rows=2).rows_per_expert,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    assert len(run(x)) == [4, 3][site.rank]
    (call,) = (node for node in graphs[0].graph.nodes if "ferry" in str(node.target))
    assert call.args[3:5] == (7, [4, 3][site.rank])


@on_ranks("cpu_pair")
def test_the_number_of_experts_may_be_symbolic(site):
    group, x, ids = ferry_ep.Group(), torch.ones(2, 2), torch.tensor([[0, 1], [1, 2]])
    torch._dynamo.reset()
    run = torch.compile(
        lambda router: group.dispatch(x, ids, x, router.shape[0]).rows_per_expert,
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    counts = [run(torch.ones(experts)).tolist() for experts in (4, 5)]
    assert counts == [[[2, 4], [2, 4, 2]], [[2, 0], [0, 0]]][site.rank]


@on_ranks("cpu_pair")
def test_gradients_with_fp8_rows_a_column_of_weights_and_nan_in_the_padding(site):
    group, ids = ferry_ep.Group(), torch.tensor([[0], [1], [1]])
    x = torch.tensor([[1.0], [2.0], [4.0]]).to(torch.float8_e4m3fn)
    weights, gain, factor = (
        torch.full(shape, 2.0, requires_grad=True) for shape in [(3, 1), (), ()]
    )
    arrived = group.dispatch(x, ids, weights, 2, per_expert=False, max_rows=5)
    rows = torch.where(arrived.topk_idx < 0, torch.nan, gain * arrived.rows.float())
    group.combine(rows, arrived.plan, factor * arrived.weights).sum().backward()
    assert weights.grad.flatten().tolist() == [4, 8, 16]
    assert gain.grad == factor.grad == [8, 48][site.rank]


def checkpointed(function, policy):
    choose = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    options = {} if policy is None else dict(context_fn=choose)
    return lambda *arguments: checkpoint.checkpoint(
        function, *arguments, use_reentrant=False, **options
    )


@on_ranks("cpu", "cuda")
def test_checkpointing_and_offloading(site):
    group = ferry_ep.Group()
    run = functools.partial(layer, group)
    for policy in (None, [], [torch.ops.ferry.dispatch.default, torch.ops.ferry.combine.default]):
        check_gradients(site, checkpointed(run, policy))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        check_gradients(site, run)


@on_ranks("cpu", "cuda")
def test_a_whole_graph_compiles_under_selective_checkpointing(site):
    group = ferry_ep.Group()
    # Inductor needs a C++ compiler on the CPU, and the same graph passes take place without it.
    backend = "inductor" if site.device == "cuda" else "aot_eager_decomp_partition"
    for options, policy in [
        ({}, [torch.ops.ferry.dispatch.default]),
        (dict(max_rows=300, per_expert=False), []),
    ]:
        torch._dynamo.reset()
        block = checkpointed(functools.partial(layer, group, **options), policy)
        # With no tokens, as on rank 1, nothing after the residual reads the layer's output.
        run = torch.compile(
            lambda x, *rest, block=block: block(x, *rest) + x - x,
            fullgraph=True,
            backend=backend,
        )
        for seed in range(2):
            check_gradients(site, run, seed=seed)


@on_ranks("cpu", "cuda")
def test_experts_write_into_lent_memory(site):
    group = ferry_ep.Group()

    def run(x, ids, weights, table):
        arrived, own = (
            group.dispatch(x, ids, weights, EXPERTS, per_expert=False),
            group.local_experts(EXPERTS),
        )
        mixed = (table[own.start : own.stop][arrived.topk_idx] * arrived.weights[..., None]).sum(1)
        results = group.lend(len(mixed), HIDDEN, torch.float32)
        results.addmm_(arrived.rows.sin() * mixed, torch.eye(HIDDEN, device=x.device), beta=0)
        assert group.is_lent(results) and not group.is_lent(mixed)
        return group.combine(results, arrived.plan)

    check_gradients(site, run)
    assert not group.is_lent(group.lend(1 << 14, 1 << 13, torch.uint8))
    kept = group.lend(3, 3, torch.int32).fill_(7)
    group.close()
    gc.collect()
    assert kept.sum() == 63


@contextlib.contextmanager
def unusual_settings(device):
    torch.set_default_dtype(torch.bfloat16)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.device(device), torch.autograd.detect_anomaly(), torch.autocast(device):
            yield
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)


@on_ranks(*PAIRS)
def test_global_settings_change_nothing(site):
    import deep_ep

    routing = Routing(site, experts=EXPERTS, tokens=(9, 5))
    (ids, weights), x = routing.own(), routing.data("x", HIDDEN)
    own, expected = site.put(x[site.rank]), pick(x, [place[:2] for place in routing.expanded(1)])
    with unusual_settings(site.device):
        group = ferry_ep.Group()
        buffer = deep_ep.ElasticBuffer(
            site.group, 2 << 20, num_max_tokens_per_rank=9, allow_multiple_reduction=False
        )
        check_gradients(site, functools.partial(layer, group))
        with torch.inference_mode(), torch.device("meta"):
            arrived = group.dispatch(own, ids, weights, EXPERTS)
            rows, _, _, handle, _ = buffer.dispatch(own, ids, num_experts=EXPERTS, do_expand=True)
            counts = buffer.combine(torch.ones_like(rows), handle)[0][:, 0]
    assert_same(arrived.rows, expected)
    assert_same(rows, expected)
    assert counts.tolist() == (ids >= 0).sum(1).tolist()


@on_ranks("cpu_pair")
def test_a_plan_is_freed_with_its_handle(site):
    group = ferry_ep.Group()
    ids, weights = Routing(site).own()
    gc.collect()
    arrived = group.dispatch(weights, ids, weights, 16)
    rows, copy = arrived.rows, ferry_ep.Plan(arrived.plan._handle.clone(), len(ids))
    assert group.combine(rows, copy).shape == weights.shape
    del arrived
    with pytest.raises(ferry_ep.errors.ArgumentError, match="a copy of one that has been dropped"):
        group.combine(rows, copy)
