"""V2's two-level view of a group's nodes."""

import os
from collections.abc import Hashable, Sequence
from typing import Any

from ferry_ep import _native
from ferry_ep._bootstrap import Peers
from ferry_ep._untraced import untraced


def domain_sizes(nodes: Sequence[Hashable]) -> tuple[int, int]:
    """The number of nodes, and of ranks in each. Unequal or interleaved nodes count as one."""
    count = len(set(nodes))
    size = len(nodes) // count
    is_regular = all(node == nodes[rank - rank % size] for rank, node in enumerate(nodes))
    return (count, size) if is_regular and count * size == len(nodes) else (1, len(nodes))


@untraced
def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """The number of nodes, and of ranks in each. All ranks call it together.

    It goes by the ranks' hosts. Unlike a buffer, it does not test the GPUs' peer access.
    """
    node_id = os.environ.get("FERRY_NODE_ID") or os.environ.get("NCCL_HOSTID")
    return domain_sizes(Peers(group).gather(lambda: (_native.this_host(), node_id)))


@untraced
def get_logical_domain_size(group: Any, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    """The physical sizes, or `(1, ranks)` without `allow_hybrid_mode`."""
    return get_physical_domain_size(group) if allow_hybrid_mode else (1, Peers(group).size)
