"""How V1's handles carry Ferry's plans.

In DeepEP's V1 API a handle is a plain tuple of a fixed length, which callers unpack, index and
rebuild. It has no place for a plan, and a subclass of tuple would not survive being rebuilt. The
tensors in it do survive, so the plan is stored as an attribute of one of them. A copy of that
tensor has no plan, and the handle is then refused.

The rank is stored beside the plan to keep the group open for as long as the handle lives:
Megatron-LM may replace its buffer between the forward pass and the backward pass.
"""

from typing import TypeVar

from torch import Tensor

from ferry_ep import _native
from ferry_ep._rank import Rank

AnyPlan = TypeVar("AnyPlan", _native.Plan, _native.LowLatencyPlan)


def attach_plan(tensor: Tensor, plan: AnyPlan, rank: Rank) -> None:
    """Makes `tensor`, an entry of a new handle, keep `plan` and `rank` alive."""
    tensor._plan, tensor._rank = plan, rank  # type: ignore[attr-defined]


def attached_plan(entry: object, kind: type[AnyPlan]) -> AnyPlan | None:
    """The plan on an entry of a handle, or `None` if the entry has no plan of this kind."""
    plan = getattr(entry, "_plan", None)
    return plan if isinstance(plan, kind) else None
