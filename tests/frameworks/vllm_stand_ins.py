"""What vLLM needs to run without its compiled extension, and on the CPU. Import this first.

None of it touches the code that calls `deep_ep`.
"""

import functools
import os
from types import SimpleNamespace

import triton
import triton.language

import empty_packages
import engines
import without_gpu

os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
empty_packages.provide("llguidance", "xgrammar")

import vllm.platforms  # noqa: E402

# The CUDA platform loads the extension. Without a platform, vLLM would also turn off Triton.
vllm.platforms.builtin_platform_plugins.clear()

import vllm.triton_utils  # noqa: E402

vllm.triton_utils.triton, vllm.triton_utils.tl = triton, triton.language


def quantize_input(x, *_, quant_dtype, **__):
    return engines.quantize(x) if quant_dtype else (x, None)


@functools.cache
def install(site):
    from triton.runtime.interpreter import InterpretedFunction
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.fused_moe import modular_kernel
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_v2
    from vllm.utils import import_utils, torch_utils

    parallel_state._DP = SimpleNamespace(rank_in_group=site.rank, world_size=site.ranks)
    parallel_state._TP = SimpleNamespace(rank_in_group=0, world_size=1)
    deepep_ht.moe_kernel_quantize_input = deepep_v2.moe_kernel_quantize_input = quantize_input
    # vLLM demands these of NCCL for `deepep_v2`, although Ferry does not use NCCL.
    import_utils._get_runtime_nccl_version = lambda: import_utils.DEEPEP_V2_MIN_NCCL_VERSION_RAW
    os.environ["EP_DISABLE_GIN"] = "1"
    if site.device == "cpu":
        without_gpu.redirect_cuda()
        modular_kernel.PIN_MEMORY = False
        torch_utils.prev_set_stream = lambda stream: None
        deepep_ht._dbo_record_stream = lambda *tensors: None
        kernel = deepep_v2._globalize_recv_topk_idx_kernel
        deepep_v2._globalize_recv_topk_idx_kernel = InterpretedFunction(kernel.fn)
