"""A whole GPT with MoE layers learns alike on Ferry and on Megatron's own `alltoall`."""

from megatron_models import BACKENDS, is_expert, new_gpt  # isort: skip

import functools

import pytest
import torch
import torch.distributed as dist

from checks import seeded
from ranks import PAIRS, on_ranks

STEPS, VOCABULARY, SEQUENCES, LENGTH = 50, 16, 4, 16


def random_text(site, step):
    """Each word is followed by one of two, so a perfect model has a loss of about log 2."""
    followers = torch.randint(VOCABULARY, (VOCABULARY, 2), generator=seeded(0))
    generator = seeded(step, site.rank)
    words = [torch.randint(VOCABULARY, (SEQUENCES,), generator=generator)]
    for choices in torch.randint(2, (LENGTH, SEQUENCES), generator=generator):
        words.append(followers[words[-1], choices])
    return site.put(torch.stack(words, dim=1))


def average_gradients(site, model):
    """An expert's gradient already has the terms of all ranks' tokens."""
    for name, weight in model.named_parameters():
        gradient = weight.grad.float()
        if not is_expert(name):
            dist.all_reduce(gradient)
        yield gradient / site.ranks


@functools.cache
def train(site, backend):
    """Returns this rank's loss at each step. The model is BF16, and Adam has an FP32 copy."""
    model = new_gpt(site, backend, VOCABULARY, LENGTH, hidden_size=64, num_layers=2)
    copies = [weight.detach().float() for weight in model.parameters()]
    optimizer, losses = torch.optim.Adam(copies, lr=2e-3), []
    positions = site.put(torch.arange(LENGTH).expand(SEQUENCES, -1))
    is_future = site.put(torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1))
    for step in range(STEPS):
        text = random_text(site, step)
        model.zero_grad()
        loss = model(text[:, :-1], positions, is_future, labels=text[:, 1:]).mean()
        loss.backward()
        for copy, gradient in zip(copies, average_gradients(site, model), strict=True):
            copy.grad = gradient
        optimizer.step()
        for weight, copy in zip(model.parameters(), copies, strict=True):
            weight.data.copy_(copy)
        losses.append(loss.item())
    return torch.tensor(losses)


@on_ranks(*PAIRS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_loss_falls_and_stays_within_1_percent_of_alltoalls(site, backend):
    ours, theirs = train(site, backend), train(site, "alltoall")
    gap = (ours / theirs - 1).abs().max()
    print(f"{backend}: the loss went from {ours[0]:.3f} to {ours[-1]:.3f}, within {gap:.2%}")
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0)
    assert ours[-5:].mean() < 0.6 * ours[0], f"the losses are {ours}"
