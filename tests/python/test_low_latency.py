"""`deep_ep.Buffer` in low-latency mode."""

import gc
import threading

import pytest
import torch

import deep_ep
from ferry_ep import _native
from ferry_ep._formats import ScalesAndPayload
from ferry_ep.errors import FerryError
from oracle import Routing, assert_same, pick
from ranks import EVERYWHERE, PAIRS, on_ranks
from test_normal import layout_of

MOST, HIDDEN, EXPERTS = 12, 512, 16


def new_buffer(site, **options):
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=MOST,
        hidden=HIDDEN,
        num_ranks=site.ranks,
        num_experts=EXPERTS,
    )
    return deep_ep.Buffer(group=site.group, num_rdma_bytes=size, low_latency_mode=True, **options)


def quantise(x, round_scale):
    blocks = x.float().unflatten(1, (-1, 128))
    amax = blocks.abs().amax(2).clamp(min=1e-4)
    scales, factors = amax * torch.tensor(1 / 448), torch.tensor(448.0) / amax
    if round_scale:
        mantissa, exponent = scales.frexp()
        scales = (exponent - (mantissa == 0.5).int()).float().exp2()
        factors = 1 / scales
    return (blocks * factors[..., None]).clamp(-448, 448).flatten(1).to(torch.float8_e4m3fn), scales


class Step:
    """One dispatch and its combine. Its inputs keep their addresses when `fill` changes them."""

    def __init__(self, site, seed=0):
        self.site = site
        self.x, self.ids, self.weights, self.results = site.put(*self.describe(seed))

    def describe(self, seed, masked=()):
        site, routing = self.site, Routing(self.site, tokens=(12, 0, 7, 1), seed=seed)
        self.masked = masked
        routing.mask(masked)
        self.routing, self.inputs = routing, routing.data("x", HIDDEN)
        # Powers of two make each product exact, so that a fused add gives the bits of a plain one.
        self.factors = routing.weights[site.rank].log2().round().exp2()
        self.outputs = [routing.data(("result", expert), HIDDEN) for expert in range(EXPERTS)]
        results = torch.full((len(routing.local), site.ranks * MOST, HIDDEN), torch.nan).bfloat16()
        for rows, expert in zip(results, routing.local, strict=True):
            places = routing.reaching([expert])
            rows[: len(places)] = pick(self.outputs[expert], places)
        return self.inputs[site.rank], routing.ids[site.rank], self.factors, results

    def fill(self, seed, masked=()):
        for tensor, values in zip(
            (self.x, self.ids, self.weights, self.results), self.describe(seed, masked), strict=True
        ):
            tensor.copy_(values)

    def dispatch(self, buffer, **options):
        self.options = options
        self.rows, self.counts, self.handle, event, hook = buffer.low_latency_dispatch(
            self.x, self.ids, MOST, EXPERTS, **options
        )
        return event, hook

    def combine(self, buffer, **options):
        if options.get("zero_copy"):
            buffer.get_next_low_latency_combine_buffer(self.handle).copy_(self.results)
        x = torch.zeros_like(self.results) if options.get("zero_copy") else self.results
        self.output, event, hook = buffer.low_latency_combine(
            x=x, topk_idx=self.ids, topk_weights=self.weights, handle=self.handle, **options
        )
        return event, hook

    def check(self):
        site, routing, options = self.site, self.routing, self.options
        assert self.handle[2:] == (MOST, HIDDEN, EXPERTS)
        assert_same(self.counts, torch.tensor(routing.counts(), dtype=torch.int32))
        for index, expert in enumerate(routing.local):
            places = routing.reaching([expert])
            count, expected = len(places), pick(self.inputs, places)
            assert self.handle[0][index, :count].tolist() == [token for _, token in places]
            for source, packed in enumerate(self.handle[1][index].tolist()):
                assert divmod(packed, 1 << 32) == (
                    sum(at[0] < source for at in places),
                    sum(at[0] == source for at in places),
                )
            if not options.get("use_fp8", True):
                assert_same(self.rows[index, :count], expected)
                continue
            expected, scales = quantise(expected, options.get("round_scale"))
            if options.get("use_ue8m0"):
                scales = (scales.view(torch.int32) >> 23).to(torch.uint8).view(torch.int32)
            assert self.rows[1].stride() == (
                site.ranks * MOST * scales.shape[1],
                1,
                site.ranks * MOST,
            )
            assert_same(self.rows[0][index, :count], expected)
            assert_same(self.rows[1][index, :count], scales)
        expected = torch.zeros(len(self.ids), HIDDEN)
        for token, slots in enumerate(self.ids.tolist()):
            for slot, expert in enumerate(slots):
                if expert >= 0 and routing.rank_of[expert] not in self.masked:
                    expected[token] += (
                        self.factors[token, slot] * self.outputs[expert][site.rank][token].float()
                    )
        assert_same(self.output, expected.bfloat16())


def finish(event, hook):
    assert hook is None or event.event is None
    with event:
        assert hook is None or hook() is None


@on_ranks(*EVERYWHERE)
def test_a_step_with_each_cast_and_each_way_to_finish(site):
    buffer = new_buffer(site)
    casts = [
        dict(use_fp8=False),
        {},
        dict(round_scale=True),
        dict(round_scale=True, use_ue8m0=True),
    ]
    ways = [{}, dict(async_finish=True), dict(return_recv_hook=True)]
    load, waits = site.put(torch.ones(4, dtype=torch.int32), torch.zeros(4, dtype=torch.int64))
    expected = torch.ones(4, dtype=torch.int32)
    for seed in range(12):
        step, way = Step(site, seed), ways[seed % 3]
        finish(
            *step.dispatch(
                buffer,
                **casts[seed % 4],
                **way,
                cumulative_local_expert_recv_stats=load,
                dispatch_wait_recv_cost_stats=waits,
            )
        )
        step.ids[:, seed % 4] = -1
        out = torch.empty_like(step.x) if seed < 6 else None
        finish(*step.combine(buffer, **way, out=out, zero_copy=seed % 2, use_logfmt=seed == 4))
        assert out is None or step.output is out
        step.check()
        expected += step.counts.cpu()
    assert_same(load, expected)


@on_ranks(*EVERYWHERE)
def test_combine_finds_rows_by_expert(site):
    buffer = new_buffer(site)
    for seed, (tokens, slots) in enumerate(
        [(MOST, [3, 2, 1, 0]), (MOST, [2, 0]), (5, [1, 1, 3, 0, 1, 2])]
    ):
        step = Step(site, seed)
        step.dispatch(buffer)
        step.ids, step.weights, step.factors = (
            table[:tokens, slots].contiguous() for table in (step.ids, step.weights, step.factors)
        )
        finish(*step.combine(buffer, zero_copy=seed == 0, return_recv_hook=seed == 1))
        step.check()


@on_ranks(*PAIRS)
def test_an_id_that_was_not_dispatched_is_an_error(site):
    buffer, step = new_buffer(site), Step(site)
    step.dispatch(buffer)
    if site.rank == 0:
        step.ids[3, 2] = 9
    with pytest.raises(FerryError, match="on rank 0, token 3, slot 2 names expert 9 in low-lat"):
        step.combine(buffer)
        step.output.cpu()
        step.dispatch(buffer)
        step.counts.cpu()
        step.dispatch(buffer)


@on_ranks("cpu")
def test_a_handle_that_no_longer_describes_its_dispatch_is_refused(site):
    buffer, step = new_buffer(site), Step(site)
    step.dispatch(buffer)
    sources, ranges, *sizes = step.handle

    def refuse(handle, message):
        with pytest.raises(FerryError, match=message):
            buffer.low_latency_combine(step.results, step.ids, step.weights, handle)

    refuse((sources, ranges + 1, *sizes), "layout_range is not from the same dispatch")
    refuse((sources, ranges, 6, HIDDEN, EXPERTS), "6 tokens a rank and 16 experts, but .* 12 and")
    refuse((sources, ranges, MOST, HIDDEN, 32), "and 32 experts, but its dispatch had 12 and 16")
    step.handle = (sources, ranges.clone(), *sizes)
    step.combine(buffer)
    step.check()
    step.dispatch(buffer)
    sources, ranges, *sizes = step.handle
    step.handle = (sources.copy_(sources.clone()), None, *sizes)
    with pytest.warns(UserWarning, match="has been written since the dispatch"):
        step.combine(buffer)
    step.handle = (sources, ranges, *sizes)
    step.check()
    with torch.inference_mode():
        step.dispatch(buffer)
        step.combine(buffer)
    step.check()


@on_ranks(*EVERYWHERE)
def test_two_micro_batches_overlap_from_two_threads(site):
    buffer, steps, hooks = new_buffer(site), [Step(site, seed) for seed in (1, 2)], [None, None]

    def advance(index, call):
        if hooks[index]:
            hooks[index]()
        hooks[index] = call and call(steps[index], buffer, return_recv_hook=True)[1]

    for call in (Step.dispatch, Step.combine, None):
        for index in range(2):
            thread = threading.Thread(target=advance, args=(index, call))
            thread.start()
            thread.join()
    for step in steps:
        step.check()


@on_ranks(*EVERYWHERE)
def test_the_modes_mix_as_in_sglang_and_survive_the_recovery_of_vllm(site):
    buffer, step = (
        new_buffer(site, enable_shrink=True, explicitly_destroy=True, use_fabric=True),
        Step(site),
    )
    for _ in range(2):
        rows = buffer.dispatch(step.x, **layout_of(buffer, step.ids, EXPERTS))[0]
        assert_same(rows, pick(step.inputs, step.routing.held()))
        buffer.clean_low_latency_buffer(MOST, HIDDEN, EXPERTS)
        step.dispatch(buffer)
        step.combine(buffer)
        step.check()
        region, mask = (
            buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True),
            site.put(torch.ones(4).int()),
        )
        assert len(region.zero_()) == buffer.num_rdma_bytes
        buffer.low_latency_clean_mask_buffer()
        buffer.low_latency_query_mask_buffer(mask)
        assert mask.tolist() == [0] * 4
    buffer.destroy()
    assert buffer.runtime is None
    step.check()


@on_ranks("cpu", "cuda")
def test_a_hook_and_a_handle_keep_a_dropped_buffer_open(site):
    step = Step(site)
    hook = step.dispatch(new_buffer(site), return_recv_hook=True)[1]
    gc.collect()
    hook()
    del hook
    gc.collect()
    step.combine(new_buffer(site))
    step.check()


@on_ranks("cpu", "cpu_nodes")
def test_a_size_that_no_hint_has_given_serves_what_it_would_in_deep_ep(site):
    deep_ep._sizes._hinted.clear()
    buffer = deep_ep.Buffer(site.group, 0, 8 * 32 * MOST * HIDDEN + (1 << 15), True)
    x, ids = torch.ones(MOST, HIDDEN).bfloat16(), torch.arange(32).repeat(MOST, 1)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, MOST, 32, use_fp8=False)
    assert_same(buffer.low_latency_combine(rows, ids, torch.ones(MOST, 32), handle)[0], 32 * x)


@on_ranks(*PAIRS)
def test_a_hook_that_is_dropped_still_serves_the_peers(site):
    buffer, step = new_buffer(site), Step(site)
    for _ in range(5):
        step.dispatch(buffer, return_recv_hook=True)
    step.dispatch(buffer)
    step.combine(buffer)
    step.check()


@pytest.mark.parametrize("way", ["in_order", "async_finish", "return_recv_hook", "zero_copy"])
@on_ranks("cuda", "cuda_nodes")
def test_graphs_replay_on_new_data(site, way):
    buffer, steps, pool = new_buffer(site), [Step(site), Step(site)], torch.cuda.graph_pool_handle()
    options, graphs = (
        {} if way == "in_order" else {way: True},
        [torch.cuda.CUDAGraph() for _ in steps],
    )
    for graph, step in zip(graphs, steps, strict=True):
        with torch.cuda.graph(graph, pool):
            finish(*step.dispatch(buffer, **({} if way == "zero_copy" else options)))
            finish(*step.combine(buffer, **options))
    for seed, index in enumerate([1, 0, 0, 1]):
        steps[index].fill(seed + 5)
        graphs[index].replay()
        steps[index].check()


@on_ranks("cuda_pair")
def test_the_halves_may_lie_in_different_graphs(site):
    buffer, step, graphs = new_buffer(site), Step(site), [torch.cuda.CUDAGraph() for _ in range(2)]
    with torch.cuda.graph(graphs[0]):
        _, hook = step.dispatch(buffer, return_recv_hook=True)
    with torch.cuda.graph(graphs[1], graphs[0].pool()):
        hook()
        step.combine(buffer)
    for seed in range(3):
        step.fill(seed)
        for graph in graphs:
            graph.replay()
        step.check()


@on_ranks(*PAIRS)
def test_the_output_of_combine_may_lie_in_its_input(site):
    buffer, step = new_buffer(site), Step(site)
    step.dispatch(buffer)
    step.combine(buffer, out=step.results[0, : len(step.ids)])
    step.check()


@on_ranks("cpu")
def test_the_binding_refuses_a_cast_that_it_does_not_know(site):
    group, tensor = new_buffer(site)._rank.native, torch.empty(0)
    tables = dict.fromkeys(("output", "rows_per_expert", "source_token", "source_range"), tensor)
    others = dict(max_tokens=MOST, experts=EXPERTS, expert_load=None, wait_ns=None, is_split=False)
    with pytest.raises(TypeError, match="ScalesAndPayloadArgs.cast"):
        _native.low_latency_dispatch(
            group,
            (0, 0),
            tensor,
            tensor,
            extras=ScalesAndPayload(3, tensor, _native.ScaleLayout.ROWS),
            **tables,
            **others,
        )


@on_ranks("cpu_pair")
def test_the_keywords_of_forks_are_accepted_while_their_switch_is_off(site):
    buffer, signals = new_buffer(site), torch.zeros(8, dtype=torch.int32)
    blackwell = dict(src_signals=None, src_signal_expect_value=0)
    hopper = dict(packed_recv_count=signals, comp_signal=signals, block_m=64, num_sms=3)
    for seed, keywords in enumerate([blackwell, dict(blackwell, src_signals=signals), hopper]):
        step = Step(site, seed)
        step.dispatch(buffer, use_nvfp4=0, x_global_scale=torch.ones(1))
        step.combine(buffer, overlap=False, **keywords)
        step.check()
    for name in ("use_mxfp4", "block_m", "unheard_of"):
        with pytest.raises(NotImplementedError, match=f"does not support the argument {name}"):
            step.dispatch(buffer, **{name: 1})


@on_ranks(*EVERYWHERE)
@pytest.mark.parametrize("by_block", [False, True])
def test_a_combine_waits_for_the_signals_of_a_gemm(site, by_block):
    buffer, step = new_buffer(site), Step(site)
    step.dispatch(buffer)
    counts = step.counts.cpu()[:, None]
    # Only the counters of rows that hold a token are ever raised.
    raised = 7 * (torch.arange(0, site.ranks * MOST, 5 if by_block else 999) < counts)
    raised, results = site.put(raised.flatten().int()), step.results.clone()
    signals = raised.clone()
    keywords = dict(src_signals=signals.view(torch.uint32), src_signal_expect_value=7)
    if by_block:
        keywords = dict(packed_recv_count=step.counts, comp_signal=signals, block_m=5, threshold=7)
    if site.device == "cuda":
        step.results.fill_(torch.nan), signals.zero_()
    event, _ = step.combine(buffer, overlap=True, async_finish=True, **keywords)
    step.results.copy_(results), signals.copy_(raised)
    event.current_stream_wait()
    step.check()
    with pytest.raises(AssertionError, match="either comp_signal or src_signals"):
        step.combine(buffer, overlap=True)
