"""Two blocks of torchtitan's RoutedExperts, built alike for each of its dispatchers."""

import torchtitan_stand_ins  # isort: skip

import functools

import torch
from torch.distributed import DeviceMesh
from torchtitan.distributed import spmd_types
from torchtitan.distributed.deepep import deepep, hybridep
from torchtitan.models.base.module import Module
from torchtitan.models.common.linear.linear import GroupedLinear
from torchtitan.models.common.moe import token_dispatcher
from torchtitan.models.common.moe.moe import RoutedExperts

from checks import EXPERTS, seeded

TOPK, INNER = 4, 64
TOKENS = {"cpu": 32, "cuda": 512}
HIDDEN = {"cpu": 128, "cuda": 1024}

DISPATCHERS = {
    "alltoall": token_dispatcher.AllToAllTokenDispatcher,
    "deepep": token_dispatcher.DeepEPTokenDispatcher,
    "hybridep": token_dispatcher.HybridEPTokenDispatcher,
}


@functools.cache
def join_mesh(site):
    torchtitan_stand_ins.install(site.device)
    # The mesh is thread-local, and recomputation needs it.
    torch.autograd.set_multithreading_enabled(False)
    mesh = DeviceMesh.from_group(site.group, site.device, mesh_dim_names=("ep",))
    spmd_types.set_spmd_meshes(dense_mesh=mesh, sparse_mesh=mesh, dense_sp_enabled=False)


class Block(Module):
    """The caller picks the experts, so that a rounding error cannot change a token's route."""

    def __init__(self, site, dispatcher, seed):
        super().__init__()
        hidden, generator = HIDDEN[site.device], seeded(seed)
        linear = functools.partial(GroupedLinear.Config, group_size=EXPERTS)
        self.experts = RoutedExperts.Config(
            w13=linear(in_features=hidden, out_features=INNER, num_linears=2),
            w2=linear(in_features=INNER, out_features=hidden),
            token_dispatcher=dispatcher,
        ).build()
        gate = torch.randn(EXPERTS, hidden, generator=generator)
        self.gate = torch.nn.Parameter(gate * hidden**-0.5)
        for part in (self.experts.w13, self.experts.w2):
            whole = torch.randn(part.weight.shape, generator=generator) * part.in_features**-0.5
            part.weight = torch.nn.Parameter(whole.chunk(site.ranks)[site.rank].bfloat16())
        self.heard_experts = EXPERTS

    def route(self, x, ids):
        scores = (x.float() @ self.gate.T).softmax(1).gather(1, ids) * (ids < self.heard_experts)
        counts = (ids.reshape(-1, 1) == torch.arange(EXPERTS, device=ids.device)).sum(0)
        return x, scores, ids, counts

    def forward(self, x, ids):
        return self.experts(*self.route(x, ids))


class Model(torch.nn.Module):
    def __init__(self, site, dispatcher, remat=None, **options):
        super().__init__()
        join_mesh(site)
        if dispatcher != "alltoall":
            deepep._buffer = hybridep._buffer = None
            options["num_max_tokens_per_rank"] = TOKENS[site.device]
            options["hidden_dim"] = HIDDEN[site.device]
        config = DISPATCHERS[dispatcher].Config(num_experts=EXPERTS, top_k=TOPK, **options)
        self.layers = torch.nn.ModuleList(Block(site, config, seed) for seed in range(2))
        self.to(site.device)
        if remat:
            remat.apply(self)
        for block in self.layers:
            block.experts.token_dispatcher.init_buffer()

    def forward(self, x, ids):
        """The blocks are side by side, so that neither magnifies the other's rounding errors."""
        first, second = self.layers
        return first(x, ids) + second(x, ids.roll(1, 0))
