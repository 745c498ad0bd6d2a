"""Megatron's own modules, built alike for one of its `flex` back ends and for `alltoall`."""

import megatron_stand_ins  # isort: skip

import functools

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe import fused_a2a
from megatron.core.transformer.transformer_config import TransformerConfig

from checks import EXPERTS, seeded

BACKENDS = ["deepep", "deepepv2", "hybridep"]


@functools.cache
def join_groups(site):
    """Two ranks share out the experts. On four, each expert is also split between two ranks."""
    megatron_stand_ins.install(site.device)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=site.ranks // 2, expert_model_parallel_size=2
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def new_config(site, backend, dtype, **options):
    join_groups(site)
    if backend == "alltoall":
        dispatcher = {"moe_token_dispatcher_type": "alltoall"}
    else:
        dispatcher = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": backend}
        fused_a2a.reset_fused_a2a_buffers()
    defaults = {
        "add_bias_linear": False,
        "attention_dropout": 0.0,
        "bf16": dtype == torch.bfloat16,
        "expert_model_parallel_size": 2,
        "hidden_dropout": 0.0,
        "moe_ffn_hidden_size": 64,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "moe_router_topk": 2,
        "num_attention_heads": 4,
        "num_layers": 1,
        "num_moe_experts": EXPERTS,
        "params_dtype": dtype,
        "sequence_parallel": site.ranks > 2,
        "tensor_model_parallel_size": site.ranks // 2,
        "use_cpu_initialization": True,
    }
    return TransformerConfig(**(defaults | dispatcher | options))


def is_expert(name):
    return ".local_experts." in name


def randomize(site, module):
    """Gives every matrix values that depend on its place, and for an expert on the rank too."""
    for index, (name, weight) in enumerate(module.named_parameters()):
        if weight.dim() == 2:
            generator = seeded(index, site.rank if is_expert(name) else 0)
            weight.data.copy_(torch.randn(weight.shape, generator=generator))
            weight.data.mul_(weight.shape[1] ** -0.5)
    return module.to(site.device)


def new_layer(site, backend, dtype=torch.bfloat16, **options):
    config = new_config(site, backend, dtype, **options)
    build = get_moe_module_spec(use_te=False, num_experts=EXPERTS, moe_grouped_gemm=False)
    layer = build(config=config, pg_collection=ProcessGroupCollection.use_mpu_process_groups())
    layer.set_layer_number(1)
    return randomize(site, layer)


def new_gpt(site, backend, vocabulary, length, **options):
    config = new_config(site, backend, torch.bfloat16, **options)
    layers = get_gpt_layer_local_spec(num_experts=EXPERTS, moe_grouped_gemm=False)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    model = GPTModel(config, layers, vocabulary, length, pg_collection=groups)
    return randomize(site, model.bfloat16())


class ExpertsWithoutHostWait(torch.nn.Module):
    """Stands in for Transformer Engine's grouped experts, which read their counts on the device.

    Each expert runs on all rows, and those of the other experts are masked.
    """

    def __init__(self, experts):
        super().__init__()
        self.local_experts = experts.local_experts

    def forward(self, rows, counts, probs):
        ends, places = counts.to(rows.device).cumsum(0), torch.arange(len(rows), device=rows.device)
        owners = torch.searchsorted(ends, places, right=True)
        outputs = [
            expert(rows.where((owners == index)[:, None], 0), probs.where(owners == index, 0))[0]
            for index, expert in enumerate(self.local_experts)
        ]
        return sum(outputs), None


def new_layer_of_fixed_size(site, rank_capacity_factor, **options):
    """A `hybridep` layer with a budget of rows for each rank, which never makes the host wait."""
    layer = new_layer(
        site,
        "hybridep",
        moe_expert_rank_capacity_factor=rank_capacity_factor,
        moe_grouped_gemm=True,
        moe_use_grouped_tensor=True,
        **options,
    )
    layer.experts = ExpertsWithoutHostWait(layer.experts)
    return layer
