"""vLLM's all-to-all managers and its modular MoE kernel, around experts of torch operations."""

import vllm_stand_ins  # isort: skip

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
from vllm import forward_context
from vllm.config import vllm as vllm_config
from vllm.distributed.device_communicators import all2all
from vllm.model_executor.layers.fused_moe import modular_kernel, topk_weight_and_reduce
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll, deepep_v2
from vllm.v1.worker import ubatching

from checks import EXPERTS
from engines import FP8_BLOCK, HIDDEN, MOST_TOKENS, TOPK, Experts, dequantize


class TorchExperts(Experts):
    """Answers the questions that vLLM asks of an expert kernel."""

    expects_unquantized_inputs = False
    moe_config = SimpleNamespace(moe_parallel_config=None)

    def __init__(self, site, rows, is_batched):
        super().__init__(site)
        self.rows, self.is_batched = rows, is_batched
        fp8 = {"quant_dtype": torch.float8_e4m3fn, "block_shape": [FP8_BLOCK, FP8_BLOCK]}
        self.quant_config = FusedMoEQuantConfig.make(**({} if rows == "bf16" else fp8))

    def router_weight_application(self):
        return None

    def output_hidden_dim(self, hidden):
        return hidden

    def supports_packed_ue8m0_act_scales(self):
        return self.rows == "ue8m0"

    def finalize_weight_and_reduce_impl(self):
        if self.is_batched:
            return topk_weight_and_reduce.TopKWeightAndReduceDelegate()
        return topk_weight_and_reduce.TopKWeightAndReduceNoOP()


class Kernel(modular_kernel.FusedMoEKernelModularImpl):
    def _fused_experts(self, a1q, a1q_scale, topk_ids, topk_weights, expert_tokens_meta, **_):
        experts, rows = self.fused_experts, dequantize(a1q, a1q_scale)
        if experts.is_batched:
            return experts.on_batched_rows(rows, expert_tokens_meta.expert_num_tokens)
        return experts.on_local_ids(rows, topk_ids - experts.first, topk_weights)


def high_throughput(site, experts):
    manager = all2all.DeepEPHTAll2AllManager(site.group)
    buffer = manager.get_handle({})
    return manager, deepep_ht.DeepEPHTPrepareAndFinalize(
        buffer, site.ranks, site.ranks, experts.first
    )


def low_latency(site, experts):
    # These belong to the class, since an engine makes only one manager.
    all2all.DeepEPLLAll2AllManager._mask = all2all.DeepEPLLAll2AllManager._last_mask = None
    manager = all2all.DeepEPLLAll2AllManager(site.group)
    shape = {
        "max_num_tokens_per_dp_rank": MOST_TOKENS,
        "token_hidden_size": HIDDEN,
        "num_ep_ranks": site.ranks,
        "num_global_experts": EXPERTS,
        "num_local_experts": experts.count,
    }
    return manager, deepep_ll.DeepEPLLPrepareAndFinalize(
        manager.get_handle(shape), MOST_TOKENS, site.ranks, experts.rows != "bf16"
    )


def v2(site, experts, **options):
    manager, is_fp8 = all2all.DeepEPV2All2AllManager(site.group), experts.rows != "bf16"
    shape = {
        "num_max_tokens_per_rank": MOST_TOKENS,
        "hidden": HIDDEN,
        "num_topk": TOPK,
        "num_experts": EXPERTS,
        "use_fp8_dispatch": is_fp8,
    }
    buffer = manager.get_handle(shape)
    return manager, deepep_v2.DeepEPV2PrepareAndFinalize(
        buffer, site.ranks, site.ranks, experts.first, EXPERTS, TOPK, is_fp8, **options
    )


BACKENDS = {"high_throughput": high_throughput, "low_latency": low_latency, "v2": v2}


def step_context(counts):
    """What vLLM tells each layer about a step, in which rank `r` has `counts[r]` tokens."""
    metadata = forward_context.DPMetadata(torch.tensor(counts))
    return forward_context.ForwardContext({}, {}, {}, dp_metadata=metadata)


class Layer:
    def __init__(self, site, backend, rows="bf16", fault_tolerance=False, timeout=None, **options):
        vllm_stand_ins.install(site)
        flags = {"enable_fault_tolerance": fault_tolerance, "all2all_timeout_seconds": timeout}
        vllm_config._current_vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(**flags))
        self.site, self.experts = site, TorchExperts(site, rows, backend == "low_latency")
        self.manager, prepare_finalize = BACKENDS[backend](site, self.experts, **options)
        prepare_finalize.post_init_setup(self.experts)
        self.kernel = Kernel(prepare_finalize, self.experts)
        self.begin_step([MOST_TOKENS] * site.ranks)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure is None:
            self.manager.destroy()

    def begin_step(self, counts):
        forward_context._forward_context = step_context(counts)

    @torch.inference_mode()
    def __call__(self, x, ids, weights):
        unused = torch.empty(self.experts.count, 0)
        return self.kernel.apply(x, unused, unused, ids, weights, global_num_experts=EXPERTS)

    def check(self, output, batch):
        self.experts.check(output, batch, self.experts.rows)


def begin_dual_batch(layer, steps, compute_stream):
    """Starts a thread for each micro-batch, as vLLM's UBatchRunner does.

    Returns a function that lets them run, and gives the outputs of `steps[i]` for each thread `i`.
    """
    ready, pool = threading.Barrier(3), ThreadPoolExecutor(2)
    step_contexts = [step_context([MOST_TOKENS] * layer.site.ranks) for _ in steps]
    contexts = ubatching.make_ubatch_contexts(
        2, compute_stream, torch.cuda.Stream(), step_contexts, ready
    )
    for context in contexts:
        context.gpu_comm_done_event = torch.cuda.Event()
        context.gpu_compute_done_event = torch.cuda.Event()

    def work(context, batches):
        torch.cuda.set_stream(compute_stream)
        with context:
            return [layer(*batch) for batch in batches]

    futures = [pool.submit(work, *job) for job in zip(contexts, steps, strict=True)]
    ready.wait()

    def finish():
        contexts[0].cpu_wait_event.set()
        outputs = [future.result(timeout=30) for future in futures]
        pool.shutdown()
        return outputs

    return finish
