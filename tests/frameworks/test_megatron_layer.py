"""Megatron's MoELayer gives the same output and gradients on Ferry as on its own `alltoall`."""

from megatron_models import BACKENDS, new_layer, new_layer_of_fixed_size  # isort: skip

import functools

import pytest
import torch

from checks import assert_all_close, compiled, gradients, interleave, replayer, seeded
from ranks import PAIRS, on_ranks

TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 1e-5}
TOKENS = {"cpu": 32, "cuda": 512}
HIDDEN = {"cpu": 128, "cuda": 1024}

SETTINGS = {
    "bf16": {},
    "fp32": {"dtype": torch.float32},
    "top_6_and_a_shared_expert": {"moe_router_topk": 6, "moe_shared_expert_intermediate_size": 64},
    "dropped_tokens": {"moe_expert_capacity_factor": 0.75},
    "recomputation": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    "few_sms": {"moe_flex_dispatcher_num_sms": 4},
}
PADDED_TO_CAPACITY = {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}

each_backend = pytest.mark.parametrize("backend", BACKENDS)


def both_layers(site, backend, **options):
    options["hidden_size"] = HIDDEN[site.device]
    return new_layer(site, backend, **options), new_layer(site, "alltoall", **options)


def random_inputs(site, seed, tokens=None, dtype=torch.bfloat16):
    """The layer's input, and the gradient of its output."""
    shape = (2, tokens or TOKENS[site.device], 1, HIDDEN[site.device])
    return site.put(*torch.randn(shape, generator=seeded(seed, site.rank)).to(dtype))


def step(layer, x, gradient, forward=None):
    layer.zero_grad()
    x = x.detach().requires_grad_()
    y, _ = (forward or layer)(x)
    y.backward(gradient)
    return {"the output": y.detach(), "the gradient of the input": x.grad} | gradients(layer)


def compare(site, ours, theirs, sizes=(None, None), run=step):
    dtype = theirs.config.params_dtype
    for seed, tokens in enumerate(sizes):
        inputs = random_inputs(site, seed, tokens, dtype)
        assert_all_close(run(ours, *inputs), step(theirs, *inputs), TOLERANCES[dtype])


def favour_two_experts(*layers):
    """Sends every token whose values are positive to experts 0 and 1, which rank 0 holds."""
    for layer in layers:
        weight = layer.router.weight.data
        weight.fill_(-1 / weight.shape[1])
        weight[0], weight[1] = 1 / weight.shape[1], 2 / weight.shape[1]


@on_ranks(*PAIRS)
@each_backend
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_layer_matches_alltoall(site, backend, setting):
    compare(site, *both_layers(site, backend, **SETTINGS[setting]))


@on_ranks(*PAIRS)
@each_backend
def test_a_rank_may_receive_nothing(site, backend):
    ours, theirs = both_layers(site, backend)
    favour_two_experts(ours, theirs)
    x, gradient = random_inputs(site, 0)
    assert_all_close(step(ours, x.abs(), gradient), step(theirs, x.abs(), gradient), 2e-2)
    assert ours.token_dispatcher._comm_manager.tokens_per_expert.any() == (site.rank == 0)


@on_ranks(*PAIRS)
@each_backend
def test_batches_may_grow_and_shrink(site, backend):
    tokens = TOKENS[site.device]
    compare(site, *both_layers(site, backend), sizes=(tokens, 4 * tokens, tokens // 2))


@on_ranks(*PAIRS)
@each_backend
def test_ranks_may_have_unequal_batches(site, backend):
    tokens = TOKENS[site.device]
    layers = both_layers(site, backend, moe_hybridep_pad_uneven_dispatch_inputs=True)
    compare(site, *layers, sizes=(tokens + 8 * site.rank, tokens // 2 - site.rank))


@on_ranks(*PAIRS)
@pytest.mark.parametrize("backend", ["deepep", "hybridep"])
def test_the_batch_of_one_rank_may_grow(site, backend):
    """Not with `deepepv2`, for which Megatron would make a new buffer on that rank alone."""
    tokens = TOKENS[site.device]
    layers = both_layers(site, backend, moe_hybridep_pad_uneven_dispatch_inputs=True)
    compare(site, *layers, sizes=(tokens, tokens + 100 * site.rank))


@on_ranks(*PAIRS)
@each_backend
def test_a_compiled_layer_matches_alltoall(site, backend):
    ours, theirs = both_layers(site, backend)
    compare(site, ours, theirs, run=functools.partial(step, forward=compiled(ours)))


@on_ranks(*PAIRS)
@each_backend
def test_two_batches_may_overlap(site, backend):
    """One batch communicates while the other computes, as with Megatron's combined 1F1B."""

    def stages(layer, x):
        rows, probs = layer.preprocess(x, *layer.route(x))
        rows, probs = layer.dispatch(rows, probs)
        yield
        rows, _ = layer.routed_experts_compute(rows, probs)
        yield
        yield layer.postprocess(layer.combine(rows), None)

    pairs = [both_layers(site, backend) for _ in range(2)]
    inputs = [random_inputs(site, seed) for seed in range(2)]
    xs = [x.detach().requires_grad_() for x, _ in inputs]
    ys = interleave(site, *(stages(ours, x) for (ours, _), x in zip(pairs, xs, strict=True)))
    torch.autograd.backward(ys, [gradient for _, gradient in inputs])
    for (ours, theirs), batch, x, y in zip(pairs, inputs, xs, ys, strict=True):
        got = {"the output": y, "the gradient of the input": x.grad} | gradients(ours)
        assert_all_close(got, step(theirs, *batch), 2e-2)


@on_ranks(*PAIRS)
def test_hybridep_pads_experts_to_their_capacity(site):
    compare(site, *both_layers(site, "hybridep", **PADDED_TO_CAPACITY))


@on_ranks(*PAIRS)
def test_hybridep_replays_both_passes_within_a_budget(site):
    # Each of a rank's four experts is padded to a multiple of 256 rows.
    factor = 2 + 4 * 256 / (2 * TOKENS[site.device])
    ours = new_layer_of_fixed_size(site, factor, hidden_size=HIDDEN[site.device])
    theirs = new_layer(site, "alltoall", hidden_size=HIDDEN[site.device])
    replay = replayer(site, functools.partial(step, ours), *random_inputs(site, 9))
    compare(site, ours, theirs, run=lambda _, *inputs: replay(*inputs))
    assert not ours.token_dispatcher._comm_manager.over_budget


@on_ranks(*PAIRS)
def test_hybridep_drops_the_rows_over_its_budget_and_says_so(site):
    """Expert 0 fills the budget of 256 rows, so the result is that of a silent expert 1."""
    ours = new_layer_of_fixed_size(site, 2.0, hidden_size=HIDDEN[site.device])
    theirs = new_layer(site, "alltoall", hidden_size=HIDDEN[site.device])
    favour_two_experts(ours, theirs)
    if site.rank == 0:
        theirs.experts.local_experts[1].linear_fc2.weight.requires_grad_(False).zero_()
    x, gradient = random_inputs(site, 0, tokens=64)
    assert_all_close(step(ours, x.abs(), gradient), step(theirs, x.abs(), gradient), 2e-2)
    assert ours.token_dispatcher._comm_manager.over_budget == (site.rank == 0)


@on_ranks("cpu_nodes")
@each_backend
def test_experts_may_be_split_by_tensor_parallelism_across_nodes(site, backend):
    compare(site, *both_layers(site, backend))
