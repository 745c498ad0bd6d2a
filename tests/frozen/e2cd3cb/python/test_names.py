"""The modules, classes and signatures of `ferry_ep` and `deep_ep`."""

import ast
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest
import torch

import deep_ep
import ferry_ep

SIGNATURES = Path(__file__).with_name("signatures.txt").read_text().splitlines()


@pytest.mark.parametrize("line", SIGNATURES, ids=lambda line: line.partition("(")[0])
def test_a_function_takes_its_arguments_and_any_new_ones_are_optional(line: str) -> None:
    name, _, rest = line.partition("(")
    definition = ast.parse(f"def released({rest}: ...").body[0]
    assert isinstance(definition, ast.FunctionDef)
    released = definition.args
    signature = inspect.signature(pkgutil.resolve_name(name))

    # Every argument is accepted in its place and by its name, and no other is needed.
    positional = [argument.arg for argument in released.args]
    keywords = [argument.arg for argument in released.kwonlyargs]
    assert signature.bind(*positional).arguments == {each: each for each in positional}
    by_name = {each: each for each in positional + keywords}
    assert signature.bind(**by_name).arguments == by_name
    required = len(positional) - len(released.defaults)
    signature.bind(*positional[:required])

    optional = positional[required:] + keywords
    for each, default in zip(optional, released.defaults + released.kw_defaults, strict=True):
        assert default is not None
        assert signature.parameters[each].default == ast.literal_eval(default), each
    if released.kwarg:
        signature.bind(*positional, another=None)


@pytest.mark.parametrize(
    "module, names",
    [
        ("deep_ep.buffer", "Buffer"),
        ("deep_ep.buffers.legacy", "Buffer"),
        ("deep_ep.buffers.elastic", "ElasticBuffer EPHandle"),
        ("deep_ep.buffers.ep", "EPBuffer EPHandle"),
        ("deep_ep.utils", "EventHandle EventOverlap"),
        ("deep_ep.utils.event", "EventHandle EventOverlap"),
        ("deep_ep._C", "Config EventHandle topk_idx_t"),
        ("deep_ep_cpp", "Config EventHandle topk_idx_t"),
    ],
)
def test_deep_ep_has_its_import_paths(module: str, names: str) -> None:
    for name in names.split():
        assert name in deep_ep.__all__
        assert getattr(importlib.import_module(module), name) is getattr(deep_ep, name)


def test_the_packages_have_their_constants() -> None:
    assert {"Dispatched", "Group", "Plan", "ReferenceGroup", "errors"} <= set(ferry_ep.__all__)
    assert {"get_logical_domain_size", "get_physical_domain_size"} <= set(deep_ep.__all__)
    assert isinstance(ferry_ep.__version__, str) and isinstance(deep_ep.__version__, str)
    assert (deep_ep.topk_idx_t, deep_ep.Buffer.num_sms) == (torch.int64, 20)
    assert pkgutil.resolve_name("deep_ep._C.is_sm90_compiled")()
    assert hasattr(torch.ops.ferry, "dispatch") and hasattr(torch.ops.ferry, "combine")


@pytest.mark.parametrize(
    "base, names",
    [
        ("builtins.RuntimeError", "FerryError"),
        ("builtins.NotImplementedError", "UnsupportedError"),
        ("ferry_ep.errors.FerryError", "ArgumentError SetupError DeviceError CapacityError"),
        ("ferry_ep.errors.FerryError", "LinkError MaskedError PeerError"),
        ("ferry_ep.errors.ArgumentError", "UnsupportedError"),
        ("ferry_ep.errors.PeerError", "PeerTimeoutError MismatchError"),
    ],
)
def test_errors_have_their_bases(base: str, names: str) -> None:
    for name in names.split():
        assert issubclass(getattr(ferry_ep.errors, name), pkgutil.resolve_name(base))
