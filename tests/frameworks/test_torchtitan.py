"""torchtitan's experts give the same output and gradients on Ferry as on its own all-to-all."""

from torchtitan_models import HIDDEN, TOKENS, TOPK, Model  # isort: skip

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torchtitan.distributed import activation_remat
from torchtitan.distributed.deepep import deepep, hybridep

from checks import (
    EXPERTS,
    assert_all_close,
    assert_close,
    compiled,
    gradients,
    interleave,
    random_batch,
    replayer,
)
from ranks import PAIRS, on_ranks
from torchtitan_stand_ins import TRACES_HANDLES

TOLERANCE = 2e-2

BACKENDS = {
    "deepep": {"dispatcher": "deepep"},
    "hybridep": {"dispatcher": "hybridep"},
    "hybridep_non_blocking": {"dispatcher": "hybridep", "non_blocking_capacity_factor": 1.0},
    "hybridep_padded": {"dispatcher": "hybridep", "pad_multiple": 32},
}
REMATS = {
    "full": activation_remat.FullActivationRematConfig,
    "saving_the_communication": functools.partial(
        activation_remat.ActivationRematConfig, save_regions=["*ep_communication*"]
    ),
}

each_backend = pytest.mark.parametrize("backend", BACKENDS)


def both_models(site, backend, **options):
    return Model(site, **BACKENDS[backend], **options), Model(site, "alltoall")


def random_inputs(site, seed, experts=EXPERTS):
    """The tokens, their experts, and the gradient of the output."""
    shape = TOKENS[site.device], HIDDEN[site.device], TOPK
    x, ids, _ = random_batch(site, seed, *shape, experts)
    return x, ids, random_batch(site, seed + 100, *shape).x


def step(model, x, ids, gradient, forward=None):
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = (forward or model)(x, ids)
    y.backward(gradient)
    return {"the output": y.detach(), "the gradient of the input": x.grad} | gradients(model)


def compare(site, ours, theirs, experts=EXPERTS, run=step):
    for seed in range(2):
        inputs = random_inputs(site, seed, experts)
        assert_all_close(run(ours, *inputs), step(theirs, *inputs), TOLERANCE)
    assert not deepep._handle_cache, "torchtitan could not free a handle"


@on_ranks(*PAIRS, "cpu_nodes")
@each_backend
def test_training_matches_alltoall(site, backend):
    compare(site, *both_models(site, backend))


@on_ranks(*PAIRS)
@each_backend
def test_a_rank_may_receive_nothing(site, backend):
    compare(site, *both_models(site, backend), experts=EXPERTS // 2)


@on_ranks(*PAIRS)
@each_backend
@pytest.mark.parametrize("remat", REMATS)
def test_activations_may_be_rematerialized(site, backend, remat):
    compare(site, *both_models(site, backend, remat=REMATS[remat]()))


@on_ranks(*PAIRS)
@each_backend
def test_torch_may_checkpoint_the_model(site, backend):
    ours, theirs = both_models(site, backend)
    forward = functools.partial(checkpoint, ours, use_reentrant=False)
    compare(site, ours, theirs, run=functools.partial(step, forward=forward))


@on_ranks(*PAIRS)
@pytest.mark.parametrize("backend", ["deepep", "hybridep_non_blocking"])
def test_a_compiled_model_matches_alltoall(site, backend):
    """Compiled, torchtitan never waits for its asynchronous `deepep` combine, so Ferry has to.

    Only the non-blocking `hybridep` has shapes that torchtitan can trace, and so a single graph.
    """
    ours, theirs = both_models(site, backend)
    # On torch 2.11, AOTAutograd cannot save the handle of `hybridep`, so only Dynamo runs there.
    compiler = "aot_eager" if backend == "deepep" or TRACES_HANDLES else "eager"
    forward = compiled(ours, compiler, fullgraph=backend != "deepep")
    compare(site, ours, theirs, run=functools.partial(step, forward=forward))


@on_ranks(*PAIRS)
@each_backend
def test_two_batches_may_overlap(site, backend):
    def stages(block, x, ids):
        experts, dispatcher = block.experts, block.experts.token_dispatcher
        rows, counts, metadata = dispatcher.dispatch(*block.route(x, ids))
        yield
        ends = counts.cumsum(0, dtype=torch.int32)
        rows = experts.w2(experts.activation_fn(experts.w13(rows, ends), offsets=ends), ends)
        yield
        yield dispatcher.combine(rows, metadata, x)

    ours, theirs = both_models(site, backend)
    xs, ids, output_gradients = zip(*(random_inputs(site, seed) for seed in range(2)), strict=True)
    xs = [x.requires_grad_() for x in xs]
    ys = interleave(site, *map(stages, ours.layers, xs, ids))
    torch.autograd.backward(ys, output_gradients)
    for i, (x, y) in enumerate(zip(xs, ys, strict=True)):
        got = {"the output": y, "the gradient of the input": x.grad} | gradients(ours.layers[i])
        assert_all_close(got, step(theirs.layers[i], x, ids[i], output_gradients[i]), TOLERANCE)


@on_ranks(*PAIRS)
def test_deepep_replays_inference_in_its_expanded_layout(site):
    ours, theirs = both_models(site, "deepep", cuda_graph_compatible=True)
    replay = replayer(site, torch.no_grad()(ours), *random_inputs(site, 9)[:2])
    for seed, experts in enumerate([EXPERTS, EXPERTS // 2, EXPERTS]):
        x, ids, _ = random_inputs(site, seed, experts)
        assert_close(replay(x, ids), theirs(x, ids), TOLERANCE)


@on_ranks(*PAIRS)
def test_hybridep_replays_both_passes(site):
    ours, theirs = both_models(site, "hybridep_non_blocking")
    hybridep.reset_hybridep_over_budget()
    replay = replayer(site, functools.partial(step, ours), *random_inputs(site, 9))
    compare(site, ours, theirs, run=lambda _, *inputs: replay(*inputs))
    assert not hybridep.check_hybridep_over_budget()


@on_ranks(*PAIRS)
def test_hybridep_drops_the_rows_over_its_budget_and_says_so(site):
    """All tokens go to the four experts of rank 0, which has room for the rows of the first two."""
    ours, theirs = both_models(site, "hybridep", non_blocking_capacity_factor=0.5)
    for block in theirs.layers:
        block.heard_experts = 2
    hybridep.reset_hybridep_over_budget()
    compare(site, ours, theirs, experts=EXPERTS // 2)
    assert hybridep.check_hybridep_over_budget() == (site.rank == 0)
