"""`HybridEPBuffer`'s handle, and the records of its sizes under DeepEP's names."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from deep_ep._checks import UsageError
from ferry_ep import _native
from ferry_ep._rank import Rank

Handle = tuple[Any, ...]

_LENGTH, _CONFIG = 11, 9


@dataclass(eq=False)
class BufferConfig:
    """The sizes that a buffer was made with. Its most tokens grow with its calls."""

    hidden_dim: int = 0
    max_num_of_tokens_per_rank: int = 0
    num_of_experts_per_rank: int = 0
    num_of_ranks_per_node: int = 0
    num_of_nodes: int = 0


@dataclass(eq=False)
class Configurer:
    """Where torchtitan looks for a buffer's sizes."""

    buffer_config: BufferConfig


@dataclass(eq=False)
class HybridEpConfigInstance(BufferConfig):
    """The sizes of one dispatch. `topk` is the number of slots that its tokens were given."""

    pad_multiple: int = 1
    topk: int = 0


class Planned(HybridEpConfigInstance):
    """The sizes in a handle, which also keep its plan, and its group open.

    The plan is here rather than on one of the handle's tensors, because callers pass those through
    autograd's hooks for saved tensors, which may return copies.
    """

    plan: _native.Plan
    rank: Rank
    # With exact sizes a rank may have no rows, and torchtitan then leaves `probs` out of combine.
    # That rank cannot know whether its peers pass them, so every combine must move them.
    always_returns_probs: bool

    def check_repeated(self, **settings: int | None) -> None:
        """Checks the arguments that a call along the handle repeats, or leaves at `None`."""
        for name, given in settings.items():
            own = self.plan.rows if name == "num_permuted_tokens" else getattr(self, name)
            if given is not None and given != own:
                raise UsageError(f"{name} is {given}, but the handle's is {own}")


def new_handle(
    planned: Planned, held_tokens: Tensor, rows_per_expert: Tensor, has_dropped: Tensor
) -> Handle:
    """DeepEP's tuple, with `None` for the tables that only its own kernels read."""
    tables = (None, None, None, held_tokens, None, None, None, rows_per_expert)
    return (*tables, planned.plan.tokens, planned, has_dropped)


def planned_of(handle: Any) -> Planned:
    is_whole = isinstance(handle, tuple | list) and len(handle) == _LENGTH
    planned = handle[_CONFIG] if is_whole else None
    if not isinstance(planned, Planned):
        raise UsageError("handle: it must be one that dispatch_with_permute has returned")
    return planned
