"""Generates text with a Granite MoE model whose experts are sharded over the ranks.

    torchrun --standalone --nproc-per-node 2 granite.py --check

It needs `transformers`. Each rank answers a prompt of its own.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import ferry_ep

PROMPTS = ["Why do ferries have flat bottoms?", "Name three prime numbers above 50."]


class ShardedExperts(nn.Module):
    """Takes the place of a layer's experts, and keeps only this rank's."""

    def __init__(self, experts: Any, group: ferry_ep.Group | ferry_ep.ReferenceGroup) -> None:
        super().__init__()
        self.group, self.num_experts, self.act_fn = group, experts.num_experts, experts.act_fn
        own = group.local_experts(self.num_experts)
        self.gate_up_proj = nn.Parameter(
            experts.gate_up_proj.detach()[own.start : own.stop].clone()
        )
        self.down_proj = nn.Parameter(experts.down_proj.detach()[own.start : own.stop].clone())

    def forward(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> Tensor:
        arrived = self.group.dispatch(x, topk_idx, topk_weights, self.num_experts)
        # An expert without rows runs too. A rank that skipped all would leave the autograd graph,
        # and its peers would miss it in the backward pass.
        results = []
        for expert, rows in enumerate(arrived.rows.split(arrived.rows_per_expert.tolist())):  # type: ignore[no-untyped-call]
            gate, up = (rows @ self.gate_up_proj[expert].T).chunk(2, dim=1)
            results.append((self.act_fn(gate) * up) @ self.down_proj[expert].T)
        return self.group.combine(torch.cat(results), arrived.plan, arrived.weights)


def shard(model: Any, group: ferry_ep.Group | ferry_ep.ReferenceGroup) -> None:
    for layer in model.model.layers:
        layer.block_sparse_moe.experts = ShardedExperts(layer.block_sparse_moe.experts, group)


def generate(model: Any, prompt: Tensor, tokens: int) -> list[int]:
    """A rank that has finished goes on with the layers' calls until all have."""
    output = model.generate(
        prompt.to(model.device),
        attention_mask=torch.ones_like(prompt, device=model.device),
        max_new_tokens=tokens,
        do_sample=False,
        synced_gpus=True,
    )
    return list(output[0, prompt.shape[1] :].tolist())


class Recorder:
    """Collects one layer's routing, for `ferry run --routing`."""

    def __init__(self, model: Any, layer: int) -> None:
        self._config, self._steps = model.config, list[tuple[Tensor, Tensor]]()
        router = model.model.layers[layer].block_sparse_moe.router
        router.register_forward_hook(lambda _, __, output: self._steps.append(output[:2]))

    def save(self, path: str) -> None:
        """All ranks call it, and the first writes the tokens of all."""
        steps: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(steps, [(ids.cpu(), weights.cpu()) for ids, weights in self._steps])
        if dist.get_rank() == 0:
            ids, weights = map(torch.cat, zip(*sum(steps, []), strict=True))
            sizes = {
                "num_experts": self._config.num_local_experts,
                "hidden": self._config.hidden_size,
            }
            tensors = {"topk_idx": ids.int(), "topk_weights": weights.float()}
            save_file(tensors, path, {name: str(size) for name, size in sizes.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="ranks go round them")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--check", action="store_true", help="compare with the unsharded model")
    parser.add_argument("--record", metavar="FILE", help="write a layer's routing as safetensors")
    parser.add_argument("--layer", type=int, default=0, help="the layer to record")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    message = {"role": "user", "content": options.prompts[dist.get_rank() % len(options.prompts)]}
    prompt = tokenizer.apply_chat_template(
        [message], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]

    group = ferry_ep.Group()
    expected = generate(model.to(group.device), prompt, options.tokens) if options.check else None
    shard(model, group)
    recorder = Recorder(model, options.layer) if options.record else None
    answer = generate(model.to(group.device), prompt, options.tokens)
    print(f"rank {group.rank}: {tokenizer.decode(answer, skip_special_tokens=True)}")
    if recorder:
        recorder.save(options.record)
    group.close()
    dist.destroy_process_group()
    if expected is not None:
        if answer != expected:
            raise SystemExit(
                f"rank {group.rank}: the unsharded model gives {expected}, not {answer}"
            )
        print(f"rank {group.rank}: all {len(answer)} tokens equal the unsharded model's")


if __name__ == "__main__":
    main()
