"""Dispatch and combine for Mixture-of-Experts layers in PyTorch."""

from ferry_ep import _rank, _untraced, errors
from ferry_ep._balancing import Placement
from ferry_ep._group import Group
from ferry_ep._member import Straggler
from ferry_ep._native import ExpertMap, __version__
from ferry_ep._reference import ReferenceGroup
from ferry_ep._results import Dispatched, LowLatency, LowLatencyPlan, Packed, Pending, Plan, Ready

# `torch.compile` follows a group as far as its custom operators. All else is a graph break.
_TRACED = (
    *("dispatch", "dispatch_along", "combine", "low_latency_dispatch", "low_latency_combine"),
    *("place", "fetch_copies", "start", "lend", "local_experts"),
    *("_refuse", "_check_dispatch", "_check_combine"),
)
_untraced.untraced(Group, but=_TRACED)
_untraced.untraced(_rank.Rank, but=("local_experts", "count_local"))

__all__ = [
    "Dispatched",
    "ExpertMap",
    "Group",
    "LowLatency",
    "LowLatencyPlan",
    "Packed",
    "Pending",
    "Placement",
    "Plan",
    "Ready",
    "ReferenceGroup",
    "Straggler",
    "__version__",
    "errors",
]
