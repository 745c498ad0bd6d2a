"""The classes and signatures that 0.2.0 has added to `ferry_ep` and `deep_ep`, or extended."""

import ast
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
    required = len(positional) - len(released.defaults)
    optional = positional[required:] + keywords
    defaults = dict(zip(optional, released.defaults + released.kw_defaults, strict=True))
    needed = {each: each for each, default in defaults.items() if default is None}
    in_place = signature.bind(*positional, **needed).arguments
    assert in_place == {each: each for each in positional} | needed
    by_name = {each: each for each in positional + keywords}
    assert signature.bind(**by_name).arguments == by_name
    signature.bind(*positional[:required], **needed)

    for each, default in defaults.items():
        if default is not None:
            assert signature.parameters[each].default == ast.literal_eval(default), each


def test_the_packages_have_their_classes() -> None:
    names = "ExpertMap LowLatency LowLatencyPlan Packed Pending Placement Ready Straggler"
    assert set(names.split()) <= set(ferry_ep.__all__)
    assert {"BufferAllocator", "HybridEPBuffer", "HybridEpConfigInstance"} <= set(deep_ep.__all__)
    # Megatron-LM looks for this attribute.
    assert hasattr(pkgutil.resolve_name("hybrid_ep_cpp.HybridEpConfigInstance")(), "topk")

    room = ferry_ep.LowLatency(max_tokens=1, hidden=2, num_experts=3, topk=4)
    assert room == ferry_ep.LowLatency(1, 2, 3, 4, torch.bfloat16) and room.dtype == torch.bfloat16
    assert hasattr(ferry_ep.Straggler, "rank") and hasattr(ferry_ep.Straggler, "delay")
