"""Ferry's private names of torch: all are in one table, and each one's loss costs only its row."""

import ast
import importlib
import json
import multiprocessing
import operator
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

HIDDEN, EXPERTS = 128, 4


def test_this_torch_has_every_name():
    from ferry_ep import _torch

    built_for = ("cpu", "cuda") if torch.backends.cuda.is_built() else ("cpu",)
    assert [row.path for row in _torch._missing if row.device in (None, *built_for)] == []


def test_no_private_name_is_used_outside_the_table():
    import deep_ep
    import ferry_ep

    listed, used = set(vars(ferry_ep._torch.internals)), set()
    for package in (deep_ep, ferry_ep):
        for path in Path(package.__file__).parent.rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom):
                    text = ast.unparse(node)
                    assert not re.search(r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]", text), path
                    used.update(re.findall(r"\binternals\.(\w+)", text))
    assert used and used <= listed


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_name_may_be_missing(device):
    from ferry_ep import _torch

    rows = [row for row in _torch.PRIVATE if row.device in (None, device)]
    losses = [[row.path] for row in rows]
    if device == "cuda":
        # A GPU takes seconds to start, so all its own names go at once.
        losses = [[row.path for row in rows if row.device == "cuda"]]
    variables = dict(FERRY_DEVICE=device, PYTHONPATH=os.pathsep.join(sys.path), OMP_NUM_THREADS="1")
    done = subprocess.run(
        [sys.executable, __file__, json.dumps(losses)],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        check=True,
    )
    for paths, line in zip(losses, done.stdout.splitlines(), strict=True):
        lost, warned = json.loads(line)
        assert lost == sorted({row.loss for row in rows if row.path in paths}), paths
        assert len(warned) == len(lost)
        for row in (row for row in rows if row.path in paths):
            assert any(f"torch.{row.path}" in text and row.loss in text for text in warned)


class Alone:
    """An mpi4py communicator of one rank."""

    Get_rank, Get_size, allgather = (lambda _: 0), (lambda _: 1), (lambda _, value: [value])


def import_without(paths):
    """Hides the names only from Ferry, since torch's public functions may need them too."""
    attrgetter = operator.attrgetter

    def hiding(*names):
        return attrgetter("no_such_name") if names[0] in paths else attrgetter(*names)

    with mock.patch("operator.attrgetter", hiding):
        import deep_ep
        import ferry_ep
    return deep_ep, ferry_ep


def run_every_api(deep_ep, ferry_ep, compiles):
    group = ferry_ep.Group(Alone(), arena_bytes=32 << 20)
    x = torch.arange(3 * HIDDEN, device=group.device).view(3, HIDDEN).remainder(16).bfloat16()
    ids = torch.tensor([[0, 3], [1, -1], [2, 1]], device=group.device)
    weights, expected = torch.ones_like(ids).float(), x * (ids >= 0).sum(1, keepdim=True)
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(4, HIDDEN, 1, EXPERTS)
    v1 = deep_ep.Buffer(None, 0, size, True, comm=Alone())
    v2 = deep_ep.ElasticBuffer(Alone(), num_max_tokens_per_rank=4, hidden=HIDDEN)

    def own(x):
        arrived = group.dispatch(x, ids, weights, EXPERTS, max_rows=8)
        return group.combine(arrived.rows, arrived.plan, arrived.weights)

    def elastic(x):
        rows, _, _, handle, _ = v2.dispatch(x, ids, num_experts=EXPERTS, do_expand=True)
        y, _, event = v2.combine(rows + 0, handle, async_with_compute_stream=True)
        event.current_stream_wait()
        return y

    for layer in (own, elastic):
        with torch.inference_mode():
            assert torch.equal(layer(x), expected)
        if compiles:
            assert torch.equal(torch.compile(layer, backend="eager")(x), expected)
    own(leaf := x.clone().requires_grad_()).sum().backward()
    assert leaf.grad[:, 0].tolist() == [2, 1, 2]

    rows, _, handle, _, _ = v1.low_latency_dispatch(x, ids, 4, EXPERTS, use_fp8=False)
    assert torch.equal(v1.low_latency_combine(rows, ids, weights, handle)[0], expected)
    by_rank, _, by_expert, in_rank, _ = v1.get_dispatch_layout(ids, EXPERTS)
    rows, *_, handle, _ = v1.dispatch(x, None, by_rank, None, in_rank, by_expert)
    assert torch.equal(v1.combine(rows, tuple(map(torch.clone, handle)))[0], x)

    rows, _, _, handle, _ = v2.dispatch(x, ids, num_experts=EXPERTS)
    handle.topk_idx[0, 0] = 1
    with pytest.raises(AssertionError, match=r"topk_idx\[0, 0\] is 1"):
        v2.combine(rows, handle)

    has = ferry_ep._torch.has
    assert v2._streams.may_overlap() == has(ferry_ep._torch.FRAME_RULES)
    can_lend = group.device.type == "cpu" or has(ferry_ep._torch.LENDING)
    assert group.is_lent(group.lend(1024, 1024, torch.float32)) == can_lend


def report_without(paths):
    deep_ep, ferry_ep = import_without(paths)
    module = ferry_ep._torch
    lost = sorted({row.loss for row in module.PRIVATE if not module.has(row.loss)})
    # Compiling takes seconds, so only one name of each feature that concerns it gets that too.
    compiles = any(path.endswith(("callback", "side_effect")) for path in paths)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_every_api(deep_ep, ferry_ep, compiles)
    warned = [str(each.message) for each in caught if "in Ferry" in str(each.message)]
    print(json.dumps([lost, warned]), flush=True)


if __name__ == "__main__":
    # Each case but the last is a fork, so that torch is imported once. A GPU allows no fork.
    *cases, last = json.loads(sys.argv[1])
    importlib.import_module("torch._dynamo")
    for paths in cases:
        process = multiprocessing.get_context("fork").Process(target=report_without, args=[paths])
        process.start()
        process.join()
        assert process.exitcode == 0, paths
    report_without(last)
