"""What torchtitan needs to run on torch 2.11, on gloo and on the CPU. Import this first.

None of it touches the code that calls `deep_ep`.
"""

import functools
import importlib.util
import sys
from types import SimpleNamespace

import torch
from torch._library import infer_schema, opaque_object


def skip_init(package):
    """Makes a package's modules importable without running its `__init__`."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


# These bring in attention kernels, data loaders and checkpoints, which need a nightly torch.
skip_init("torchtitan.models.common")
sys.modules["torchtitan.components.optim"] = SimpleNamespace(OptimizersContainer=object)

# `hybridep` returns its handle from an operator, which torch 2.11 allows only in eager mode.
TRACES_HANDLES = hasattr(opaque_object, "CustomClassBase")
if not TRACES_HANDLES:
    register = opaque_object.register_opaque_type

    def register_as_result(kind, **options):
        register(kind, **options)
        infer_schema.SUPPORTED_RETURN_TYPES[kind] = opaque_object.get_opaque_type_name(kind)

    opaque_object.CustomClassBase = opaque_object.OpaqueBase
    opaque_object.register_opaque_type = register_as_result


class TorchThatSeemsToCompile:
    """Makes torchtitan's all-to-all take its path for compiled code, the one that gloo supports."""

    compiler = SimpleNamespace(is_compiling=lambda: True)

    def __getattr__(self, name):
        return getattr(torch, name)


@functools.cache
def install(device):
    from torchtitan.distributed.deepep import deepep, hybridep
    from torchtitan.models.common.moe import token_dispatcher

    torch.compiler.set_stance("force_eager")
    token_dispatcher.torch = TorchThatSeemsToCompile()
    if device == "cpu":
        # torchtitan registers its operators for CUDA alone.
        deepep._lib.impl("dispatch", deepep._dispatch_op_impl, "CPU")
        deepep._lib.impl("combine", deepep._combine_op_impl, "CPU")
        for name in ("dispatch", "combine", "dispatch_bwd", "combine_bwd"):
            operator = getattr(hybridep, f"_{name}_impl")
            operator.register_kernel("cpu")(operator._init_fn)
