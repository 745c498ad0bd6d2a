"""Keeps `torch.compile` out of the code that works with raw addresses, streams and plans."""

import functools
import types
from collections.abc import Callable, Container
from typing import Any, TypeVar, cast

import torch

from ferry_ep._torch import FRAME_RULES, has, internals

Target = TypeVar("Target", bound=Callable[..., Any])

_HAS_RULES = has(FRAME_RULES)
_REASON = "Ferry's calls run outside compiled graphs"


def untraced(target: Target, *, but: Container[str] = ()) -> Target:
    """Makes a call of a function a graph break, inside which nothing is compiled.

    On a class, it does that for every method that `but` does not name, including those that the
    class inherits. It must be the outermost decorator.
    """
    if not isinstance(target, type):
        return cast(Target, _untraced_function(target))
    for owner in target.__mro__[:-1]:
        for name, member in list(vars(owner).items()):
            if name in but:
                continue
            if isinstance(member, types.FunctionType):
                setattr(owner, name, _untraced_function(member))
            elif isinstance(member, staticmethod | classmethod):
                setattr(owner, name, type(member)(_untraced_function(member.__func__)))
            elif isinstance(member, property):
                setattr(owner, name, member.getter(_untraced_function(member.fget)))
            elif isinstance(member, functools.cached_property):
                member.func = _untraced_function(member.func)
    return target


def may_be_compiled() -> bool:
    """Whether this untraced call comes from a graph break of a compiled function.

    It is false inside an operator that a compiled graph runs, since Dynamo is off there.
    """
    return not _HAS_RULES or internals.get_eval_frame_callback() is not None


def _untraced_function(function: Any) -> Any:
    """As `torch.compiler.disable`, whose import takes seconds and whose wrapper slows each call.

    The attribute stops Dynamo from inlining the function, and the strategy from compiling its frame
    or those below. `RUN_ONLY` also leaves the trace of Dynamo that `may_be_compiled` looks for.
    """
    if not _HAS_RULES:
        return torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    function._torchdynamo_disable, function._torchdynamo_disable_msg = True, _REASON
    strategy = internals._FrameExecStrategy(internals.SKIP, internals.RUN_ONLY)
    internals.set_code_exec_strategy(function.__code__, strategy)
    return function
