"""Dispatch and combine for Mixture-of-Experts layers in PyTorch."""

from ferry_ep import errors
from ferry_ep._group import Dispatched, Group, Plan
from ferry_ep._native import __version__
from ferry_ep._reference import ReferenceGroup

__all__ = ["Dispatched", "Group", "Plan", "ReferenceGroup", "__version__", "errors"]
