"""Inputs, comparisons and CUDA graphs, for the tests of all four frameworks."""

import contextlib
from typing import NamedTuple

import torch

EXPERTS = 8


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def seeded(*numbers):
    return torch.Generator().manual_seed(hash(numbers) % 2**63)


def random_batch(site, seed, tokens, hidden, topk, experts=EXPERTS):
    """This rank's BF16 tokens, each routed to `topk` of the first `experts` experts."""
    generator = seeded(seed, site.rank)
    x = torch.randn(tokens, hidden, generator=generator).bfloat16()
    weights, ids = torch.rand(tokens, experts, generator=generator).softmax(1).topk(topk)
    return Batch(*site.put(x, ids, weights))


def assert_close(got, want, tolerance, name="the output"):
    """Compares row by row, so that one wrong token cannot hide among many right ones."""
    assert got.shape == want.shape, f"{name} is {list(got.shape)}, not {list(want.shape)}"
    assert got.dtype == want.dtype, f"{name} is {got.dtype}, not {want.dtype}"
    if want.numel() == 0:
        return
    got, want = (tensor.detach().float().reshape(-1, want.shape[-1]) for tensor in (got, want))
    errors, sizes = (got - want).norm(dim=1), want.norm(dim=1)
    # A row whose terms nearly cancel still has the rounding error of a typical row.
    sizes = torch.maximum(sizes, sizes.mean())
    wrong = (~(errors <= tolerance * sizes)).nonzero().flatten().tolist()
    assert not wrong, (
        f"{name} has {len(wrong)} wrong rows of {len(want)}, starting with {wrong[:5]}; "
        f"the largest relative error is {(errors / sizes).max():.3g}"
    )


def assert_all_close(got, want, tolerance):
    assert got.keys() == want.keys()
    for name in want:
        assert_close(got[name], want[name], tolerance, name)


def gradients(module):
    """Each parameter's gradient by name, as one row, or a row for each expert of a stack."""
    named = {}
    for name, weight in module.named_parameters():
        # An expert that got no token may have no gradient.
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        named[f"the gradient of {name}"] = gradient.flatten(1 if weight.dim() > 2 else 0)
    return named


def replayer(site, step, *inputs):
    """Returns a function that runs `step` on other inputs of the same shapes.

    On a GPU it replays a CUDA graph, whose capture fails if `step` makes the host wait. On the CPU
    it calls `step`.
    """
    if site.device == "cpu":
        return step
    inputs, graph, stream = [x.clone() for x in inputs], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*inputs)
    with torch.cuda.graph(graph, stream=stream):
        outputs = step(*inputs)

    def replay(*values):
        for tensor, value in zip(inputs, values, strict=True):
            tensor.copy_(value)
        graph.replay()
        return outputs

    return replay


def interleave(site, *batches):
    """Advances generators in turn, each on a stream of its own, and returns their last values."""
    device = torch.get_device_module(site.device)
    caller, streams = device.current_stream(), [device.Stream() for _ in batches]
    for stream in streams:
        stream.wait_stream(caller)
    results = [None] * len(batches)
    with contextlib.suppress(StopIteration):
        while True:
            for index, batch in enumerate(batches):
                with device.stream(streams[index]):
                    results[index] = next(batch)
    for stream in streams:
        caller.wait_stream(stream)
    return results


def compiled(function, backend="aot_eager", **options):
    """`function` under torch.compile, which the stand-ins otherwise turn off for speed.

    AOTAutograd traces both passes. Inductor is left out, as its C++ compiler would take minutes.
    """
    torch.compiler.reset()
    statistics = torch._dynamo.utils.counters["stats"]
    before, traced = statistics["unique_graphs"], torch.compile(function, **options)

    def call(*inputs):
        with torch.compiler.set_stance("default", force_backend=backend):
            outputs = traced(*inputs)
        assert statistics["unique_graphs"] > before, "nothing was compiled"
        return outputs

    return call
