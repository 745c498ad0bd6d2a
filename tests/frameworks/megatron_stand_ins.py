"""What megatron-core needs to run on Python 3.11, on gloo and on the CPU. Import this first.

None of it touches the code that calls `deep_ep`.
"""

import functools
import sys
import typing

import torch
import torch.distributed as dist
import typing_extensions

import without_gpu

if sys.version_info < (3, 12):
    typing.override = typing_extensions.override


def all_gather_unevenly(outputs, own, group):
    outputs[group.rank()].detach().copy_(own)
    for source, output in enumerate(outputs):
        dist.broadcast(output.detach(), group=group, group_src=source)


def reduce_scatter_unevenly(output, inputs, group):
    whole = torch.cat(inputs)
    dist.all_reduce(whole, group=group)
    output.copy_(whole.split([len(piece) for piece in inputs])[group.rank()])


def adapt_gloo():
    """The `alltoall` dispatcher moves pieces of unequal size, which only NCCL does as it asks."""
    all_gather, all_to_all = dist.all_gather, dist.all_to_all_single

    def gather(outputs, own, group=None, **options):
        if len({output.shape for output in outputs}) > 1:
            return all_gather_unevenly(outputs, own, group)
        return all_gather(outputs, own, group, **options)

    def exchange(output, own, output_split_sizes=None, input_split_sizes=None, **options):
        sizes = (output_split_sizes, input_split_sizes)
        return all_to_all(output, own, *(s if s is None else s.tolist() for s in sizes), **options)

    dist.all_gather, dist.all_to_all_single = gather, exchange
    dist.reduce_scatter = reduce_scatter_unevenly


@functools.cache
def install(device):
    from megatron.core.tensor_parallel import random

    torch.compiler.set_stance("force_eager")
    if device == "cpu":
        without_gpu.redirect_cuda()
        adapt_gloo()
        # Megatron saves and restores the GPU's random state. No test uses dropout.
        torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: torch.zeros(1)
        torch.cuda.manual_seed = random._set_cuda_rng_state = lambda *_, **__: None
