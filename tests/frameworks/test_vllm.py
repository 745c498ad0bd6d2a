"""vLLM's three DeepEP back ends give the output of the same layer on one rank."""

from vllm_layers import BACKENDS, Layer, begin_dual_batch  # isort: skip

import pytest
import torch

from checks import replayer
from engines import token_counts
from ranks import PAIRS, on_ranks

EXPANDED = {"do_expand": True, "expert_alignment": 128}
MODES = {
    "high_throughput": {"backend": "high_throughput"},
    "low_latency": {"backend": "low_latency"},
    "v2": {"backend": "v2"},
    "v2_expanded": {"backend": "v2", **EXPANDED},
    "v2_with_cpu_sync": {"backend": "v2", "do_cpu_sync": True},
    "v2_expanded_with_cpu_sync": {"backend": "v2", "do_cpu_sync": True, **EXPANDED},
}
EACH_FORMAT = [(mode, rows) for mode in MODES for rows in ("bf16", "fp8")] + [
    ("low_latency", "ue8m0")
]
CAPTURABLE = ("low_latency", "v2", "v2_expanded")


@on_ranks(*PAIRS, "cpu_nodes")
@pytest.mark.parametrize(("mode", "rows"), EACH_FORMAT)
def test_full_uneven_and_empty_batches(site, mode, rows):
    with Layer(site, rows=rows, **MODES[mode]) as layer:
        for seed, counts in enumerate(token_counts(site)):
            layer.begin_step(counts)
            batch = layer.experts.batch(seed, counts[site.rank])
            layer.check(layer(*batch), batch)


@on_ranks("cuda_pair")
@pytest.mark.parametrize(("mode", "rows"), [case for case in EACH_FORMAT if case[0] in CAPTURABLE])
def test_a_graph_replays_other_routes(site, mode, rows):
    with Layer(site, rows=rows, **MODES[mode]) as layer:
        replay = replayer(site, layer, *layer.experts.batch(9))
        for batch in map(layer.experts.batch, range(3)):
            layer.check(replay(*batch), batch)


def micro_batches(layer, seed):
    """For each of two threads, the inputs of three layers."""
    return [[layer.experts.batch(seed + 10 * i + 100 * n) for n in range(3)] for i in range(2)]


def check_all(layer, outputs, steps):
    for output, batch in zip(sum(outputs, []), sum(steps, []), strict=True):
        layer.check(output, batch)


def run_dual_batch(layer, steps, stream):
    stream.wait_stream(torch.cuda.current_stream())
    outputs = begin_dual_batch(layer, steps, stream)()
    torch.cuda.current_stream().wait_stream(stream)
    check_all(layer, outputs, steps)


@on_ranks(*PAIRS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_dual_batch_overlap(site, backend):
    with Layer(site, backend) as layer:
        run_dual_batch(layer, micro_batches(layer, 0), torch.cuda.Stream())


@on_ranks("cuda_pair")
@pytest.mark.parametrize("backend", ["low_latency", "v2"])
def test_a_graph_replays_dual_batch_overlap(site, backend):
    with Layer(site, backend) as layer:
        steps, stream, graph = micro_batches(layer, 0), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        run_dual_batch(layer, steps, stream)
        finish = begin_dual_batch(layer, steps, stream)
        with torch.cuda.graph(graph, stream=stream):
            outputs = finish()
        for seed in (1, 2):
            for old, new in zip(sum(steps, []), sum(micro_batches(layer, seed), []), strict=True):
                for tensor, value in zip(old, new, strict=True):
                    tensor.copy_(value)
            graph.replay()
            check_all(layer, outputs, steps)
