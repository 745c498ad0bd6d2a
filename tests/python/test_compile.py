"""`deep_ep` under `torch.compile`."""

import sys
from unittest import mock

import pytest
import torch

import deep_ep
import ferry_ep
from deep_ep import _streams
from ferry_ep.errors import ArgumentError
from oracle import Routing, assert_same, generator
from ranks import PAIRS, on_ranks

MOST, HIDDEN, EXPERTS = 24, 128, 16


def new_buffer(site, kind):
    if kind in ("normal", "low_latency"):
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(MOST, HIDDEN, site.ranks, EXPERTS)
        return deep_ep.Buffer(site.group, 0, size, True)
    return getattr(deep_ep, kind)(site.group, num_max_tokens_per_rank=MOST, hidden=HIDDEN)


def batch(site, seed, tokens=(9, 20)):
    """Small integers, whose sums are exact, and what a layer that doubles each row must give."""
    ids = Routing(site, tokens=tokens, seed=seed).own()[0]
    x = torch.randint(-8, 8, (len(ids), HIDDEN), generator=generator(seed, site.rank))
    x = site.put(x.bfloat16())
    return x, ids, (2 * x * (ids >= 0).sum(1, keepdim=True) + 1).bfloat16()


def normal(buffer, x, ids, wait):
    previous = deep_ep.EventOverlap(deep_ep.EventHandle())
    *layout, event = buffer.get_dispatch_layout(ids, EXPERTS, previous, async_finish=True)
    per_rank, _, per_expert, in_rank = layout
    rows, local, _, _, handle, event = buffer.dispatch(
        2 * x, None, per_rank, None, in_rank, per_expert, ids, previous_event=event
    )
    rows = rows * (local >= 0).sum(1, keepdim=True)
    config = deep_ep.Buffer.get_combine_config(buffer.group_size)
    y, _, event = buffer.combine(rows, handle, config=config, async_finish=True)
    wait(event)
    return y + 1


def low_latency(buffer, x, ids, wait):
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, MOST, EXPERTS, use_fp8=False, return_recv_hook=True
    )
    hook()
    buffer.get_next_low_latency_combine_buffer(handle).copy_(2 * rows)
    weights = torch.ones_like(ids, dtype=torch.float32)
    y, event, _ = buffer.low_latency_combine(
        rows, ids, weights, handle, zero_copy=True, async_finish=True
    )
    wait(event)
    return y + 1


def elastic(buffer, x, ids, wait):
    rows, _, _, handle, _ = buffer.dispatch(
        x, ids, num_experts=EXPERTS, do_expand=True, previous_event=buffer.capture()
    )
    y, _, event = buffer.combine(2 * rows, handle, async_with_compute_stream=True)
    wait(event)
    return y + 1


def deferred(buffer, x, ids, wait):
    options = dict(num_experts=EXPERTS, async_with_compute_stream=True, defer_epilogue=True)
    rows, _, _, handle = buffer.dispatch(x, ids, do_expand=True, **options).wait()
    y, _, event = buffer.combine(2 * rows, handle, bias=0 * x, async_with_compute_stream=True)
    with event:
        assert handle.recv_src_metadata.shape[0] == handle.num_recv_tokens
        buffer.barrier()
    return y + 1


LAYERS = dict(normal=normal, low_latency=low_latency, ElasticBuffer=elastic, EPBuffer=deferred)


def always_wait(event):
    event.current_stream_wait()


def wait_unless_compiled(event):
    """As torchtitan's `sync_combine`."""
    if not torch.compiler.is_compiling():
        event.current_stream_wait()


@pytest.mark.parametrize("kind", LAYERS)
@on_ranks(*PAIRS)
def test_each_call_is_a_graph_break_and_nothing_of_ferry_is_traced(site, kind):
    torch.compiler.reset()
    buffer, traces = new_buffer(site, kind), []

    def backend(graph, _):
        traces.extend(node.stack_trace or "" for node in graph.graph.nodes)
        return graph

    layer = torch.compile(LAYERS[kind], backend=backend)
    for seed, tokens in enumerate([(9, 20), (MOST, 0)]):
        x, ids, expected = batch(site, seed, tokens)
        assert_same(layer(buffer, x, ids, always_wait), expected)
    assert any("2 * " in trace for trace in traces)
    frames = [code.co_filename for code in map(lambda it: it(), seen_frames()) if code]
    assert [name for name in traces + frames if "deep_ep/" in name or "ferry_ep/" in name] == []


def seen_frames():
    return torch._dynamo.convert_frame.input_codes.seen


@on_ranks("cpu_pair")
def test_a_buffer_may_be_made_inside_a_compiled_function(site):
    def layer(x, ids):
        return elastic(new_buffer(site, "ElasticBuffer"), x + 0, ids, always_wait)

    x, ids, expected = batch(site, 0)
    assert_same(torch.compile(layer, backend="eager")(x, ids), expected)


@pytest.mark.parametrize("kind", ["normal", "low_latency", "ElasticBuffer"])
@on_ranks("cuda_pair")
def test_compiled_code_that_never_waits_still_gets_its_sums(site, kind):
    torch.compiler.reset()
    buffer, layer = new_buffer(site, kind), torch.compile(LAYERS[kind], backend="eager")
    begin = _streams.follow

    def late(stream, other):
        begin(stream, other)
        if stream is buffer.get_comm_stream():
            with torch.cuda.stream(stream):
                torch.cuda._sleep(50_000_000)

    for seed in range(2):
        x, ids, expected = batch(site, seed)
        with (
            mock.patch("deep_ep._streams.follow", late),
            mock.patch("deep_ep.buffers._low_latency.follow", late),
        ):
            assert_same(layer(buffer, x, ids, wait_unless_compiled), expected)


@on_ranks("cpu_pair")
def test_which_asynchronous_calls_overlap(site):
    """The CPU has no streams, so this asks for the decision that a GPU's calls would follow."""

    def decisions(**variables):
        torch.compiler.reset()
        with mock.patch.dict("os.environ", variables):
            buffer = new_buffer(site, "ElasticBuffer")
        call, seen, (x, ids, _) = buffer._streams.call, [], batch(site, 0)

        def spy(previous, is_async):
            seen.extend([buffer._streams.may_overlap()] if is_async else [])
            return call(previous, is_async)

        buffer._streams.call = spy
        for layer in (elastic, torch.compile(elastic, backend="eager"), elastic):
            layer(buffer, x, ids, wait_unless_compiled)
        return seen

    assert decisions() == [True, False, True]
    assert decisions(FERRY_OVERLAP="on") == [True] * 3
    assert decisions(FERRY_OVERLAP="off") == [False] * 3
    with mock.patch.dict(sys.modules, {"torchtitan.distributed.deepep.deepep": torch}):
        assert decisions() == [False] * 3
    with pytest.raises(ArgumentError, match='FERRY_OVERLAP: "1" is not auto, on or off'):
        decisions(FERRY_OVERLAP="1")


@on_ranks("cpu_pair")
def test_every_method_of_a_group_may_be_called_in_a_compiled_function(site):
    def layer(x, ids):
        group = ferry_ep.Group()
        arrived = group.dispatch(2 * x, ids, torch.ones_like(ids), EXPERTS, max_rows=128)
        results = group.lend(128, HIDDEN, x.dtype).copy_(arrived.rows)
        y = group.combine(results, arrived.plan)
        group.is_lent(results), group.synchronize(), group.check(), group.masked, group.close()
        return y + 1

    x, ids, expected = batch(site, 0)
    assert_same(torch.compile(layer, backend="eager")(x, ids), expected)
