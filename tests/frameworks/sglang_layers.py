"""SGLang's DeepEP dispatchers and its two-batch schedule, around experts of torch operations."""

import sglang_stand_ins  # isort: skip

from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.batch_overlap.operations import execute_overlapped_operations
from sglang.srt.batch_overlap.operations_strategy import OperationsStrategy
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.dp_attention import set_is_extend_in_batch
from sglang.srt.layers.moe.token_dispatcher import deepep, deepep_v2
from sglang.srt.layers.moe.utils import DeepEPMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_resources

from checks import EXPERTS
from engines import HIDDEN, MOST_TOKENS, TOPK, Experts, dequantize


def new_dispatcher(site, mode, rows, hook):
    shape = {
        "router_topk": TOPK,
        "num_experts": EXPERTS,
        "num_local_experts": EXPERTS // site.ranks,
        "hidden_size": HIDDEN,
        "params_dtype": torch.bfloat16,
    }
    if mode.startswith("v2"):
        envs.SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK.set(MOST_TOKENS)
        envs.SGLANG_DEEPEP_V2_ENABLE_PREFILL_EXPAND.set(mode == "v2_expanded")
        return deepep_v2.DeepEPv2Dispatcher(site.group, use_fp8_dispatch=rows != "bf16", **shape)
    envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK.set(MOST_TOKENS)
    deep_gemm_wrapper.DEEPGEMM_BLACKWELL = rows == "ue8m0"
    dispatcher = deepep.DeepEPDispatcher(
        site.group, deepep_mode=DeepEPMode(mode), async_finish=True, return_recv_hook=hook, **shape
    )
    dispatcher.set_quant_config({"dispatcher_output_dtype": "bf16" if rows == "bf16" else "fp8"})
    return dispatcher


def routes(ids, weights):
    return SimpleNamespace(topk_ids=ids.int(), topk_weights=weights)


class Layer:
    """`mode` is a value of --deepep-mode, or "v2" or "v2_expanded" for the `deepep_v2` back end."""

    def __init__(self, site, mode, rows="bf16", hook=True):
        sglang_stand_ins.install(site.device)
        get_resources().buffers.clear()
        self.experts, self.rows = Experts(site), rows
        # With two-batch overlap each half of the batch has a dispatcher. They share the buffer.
        self.dispatchers = [new_dispatcher(site, mode, rows, hook) for _ in range(2)]
        self.dispatcher = self.dispatchers[0]

    def begin_step(self, phase):
        self.forward_mode = {"prefill": ForwardMode.EXTEND, "decode": ForwardMode.DECODE}[phase]
        set_is_extend_in_batch(phase == "prefill")

    def run_experts(self, received):
        """Returns the input of combine."""
        experts, ids, weights = self.experts, received.topk_ids, received.topk_weights
        rows = dequantize(received.hidden_states, received.hidden_states_scale)
        if received.format.is_deepep_normal():
            return experts.on_local_ids(rows, ids, weights), ids, weights
        if received.format.is_deepep_ll():
            return experts.on_batched_rows(rows, received.masked_m), ids, weights
        if not received.is_expanded:
            return deepep_v2.DeepEPv2CombineInput(experts.on_local_ids(rows, ids, weights), weights)
        ends, alignment = received.psum_num_recv_tokens_per_expert, received.expert_alignment
        places = torch.arange(len(rows), device=rows.device, dtype=ends.dtype)
        ids = torch.searchsorted(
            (ends + alignment - 1) // alignment * alignment, places, right=True
        )
        outputs = experts.on_local_ids(rows, ids[:, None], weights[:, None])
        return deepep_v2.DeepEPv2CombineInput(outputs, None)

    @torch.inference_mode()
    def __call__(self, x, ids, weights):
        received = self.dispatcher.dispatch(x, routes(ids, weights))
        return self.dispatcher.combine(self.run_experts(received))

    def check(self, output, batch):
        self.experts.check(output, batch, self.rows)


class DeepseekV2DecoderLayer:
    """The stages of a layer that communicate. SGLang finds the schedule by this class's name."""

    is_layer_sparse = True

    def __init__(self, layer, halves):
        self.layer, self.halves, self.outputs = layer, halves, [None, None]
        self.mlp = self.self_attn = self

    def __getattr__(self, stage):
        return lambda state, **inputs: inputs

    def op_dispatch_a(self, state, half, **_):
        batch = self.halves[half]
        self.layer.dispatchers[half].dispatch_a(batch.x, routes(batch.ids, batch.weights))
        return {"half": half}

    def op_dispatch_b(self, state, half):
        return {"half": half, "received": self.layer.dispatchers[half].dispatch_b()}

    def op_combine_a(self, state, half, received):
        self.layer.dispatchers[half].combine_a(self.layer.run_experts(received))
        return {"half": half}

    def op_combine_b(self, state, half):
        self.outputs[half] = self.layer.dispatchers[half].combine_b()
        return {"half": half}


@torch.inference_mode()
def run_two_batches(layer, batches):
    """Runs SGLang's schedule over several layers. `batches` has two halves for each in turn."""
    model = [DeepseekV2DecoderLayer(layer, batches[i : i + 2]) for i in range(0, len(batches), 2)]
    strategy = OperationsStrategy.init_new_tbo(model, layer.forward_mode)
    inputs = [{"half": half, "forward_batch": mock.Mock()} for half in range(2)]
    with forward_context(ForwardContext(attn_backend=None)):
        execute_overlapped_operations(
            inputs, [strategy.operations] * 2, [0, strategy.tbo_delta_stages]
        )
    return [output for part in model for output in part.outputs]
