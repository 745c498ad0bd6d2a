"""Dispatch and combine for Mixture-of-Experts layers in PyTorch."""

from ferry_ep import _rank, _untraced, errors
from ferry_ep._group import Dispatched, Group, Plan
from ferry_ep._member import Straggler
from ferry_ep._native import __version__
from ferry_ep._reference import ReferenceGroup

# `torch.compile` follows a group as far as its custom operators. All else is a graph break.
_untraced.untraced(Group, but=("dispatch", "combine", "lend", "local_experts", "_refuse"))
_untraced.untraced(_rank.Rank, but=("local_experts",))

__all__ = ["Dispatched", "Group", "Plan", "ReferenceGroup", "Straggler", "__version__", "errors"]
