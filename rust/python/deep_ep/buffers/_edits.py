"""What V2's calls do with a handle that the caller may have changed.

DeepEP's kernels read the handle's own tensors, so there an edit takes effect. Ferry's combine
follows an edit of the slots' rows, `recv_src_metadata[:, 2:]`. Every other edit is refused.
It is no edit to move a tensor to another device or type, to drop it by assigning `None`, or to
overwrite ids that the dispatch did not copy.

A kernel of the caller's can write the metadata without torch's knowledge, so metadata that has been
read at all counts as edited. Frameworks read the other tensors in every step, and so for those
only a replacement, or a write that torch has counted, leads to a comparison.
"""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep._checks import UsageError, require, version
from deep_ep.buffers._handle import EPHandle, by_scaleup_rank
from ferry_ep._torch import DEVICE_ASSERTS, has, internals

_SETTINGS = (
    "num_experts",
    "num_max_tokens_per_rank",
    "do_expand",
    "token_metadata_at_forward",
    "channel_linked_list",
)
_settings_of = operator.attrgetter(*_SETTINGS)
_ENDS = "psum_num_recv_tokens_per_scaleup_rank"
_METADATA = "recv_src_metadata"
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNCHANGED = "Ferry cannot follow a change to it"


class _Rule(NamedTuple):
    """An attribute of the handle, its value, the entries of it that are wrong, and why they are."""

    name: str
    tensor: Tensor
    is_wrong: Tensor
    reason: str


class SlotRows(NamedTuple):
    """The row of each slot of each received token: in the caller's `x`, and in the plan."""

    given: Tensor
    planned: Tensor

    def planned_weights(self, weights: Tensor, rows: int) -> Tensor:
        """Moves a weight for each row of `x` to the plan's `rows`, from which weights return."""
        # The index -1 reads a zero, and writes an entry that is then cut off.
        by_slot = torch.nn.functional.pad(weights.detach(), (0, 1))[self.given.clamp(min=-1)]
        by_row = weights.new_zeros(rows + 1)
        by_row[self.planned.clamp(min=-1)] = by_slot
        return by_row[:-1]


def may_be_edited(handle: EPHandle) -> bool:
    """Whether the handle's tensors need a check. It refuses a change to anything else at once."""
    if not isinstance(handle, EPHandle):
        raise UsageError("handle: it is not an EPHandle")
    if _settings_of(handle) != handle._made.settings:
        for name, value, made in zip(
            _SETTINGS, _settings_of(handle), handle._made.settings, strict=True
        ):
            if value != made:
                raise UsageError(f"handle.{name} was {made}, and is now {value}: {_UNCHANGED}")
    return _has_metadata(handle) or _has_new_ids(handle) or _has_new_ends(handle)


def check_sizes(handle: EPHandle) -> None:
    """Refuses a change to the numbers from which DeepEP sizes a dispatch along the handle."""
    made = handle._made
    rows = "num_expanded_tokens" if handle.do_expand else "num_recv_tokens"
    for name, planned in ((rows, made.plan.rows), ("expert_alignment", made.alignment)):
        value = handle.__dict__.get(name, planned)
        if value != planned:
            raise UsageError(f"handle.{name} was {planned}, and is now {value}: {_UNCHANGED}")


def tensors(handle: EPHandle) -> tuple[Tensor | None, ...]:
    """The tensors that the checks read, of a handle that has passed them."""
    metadata = handle.__dict__.get(_METADATA)
    read = (handle.topk_idx, getattr(handle, _ENDS), metadata, handle._made.metadata_as_read)
    device = handle._made.rank.device
    return tuple(each for each in read if each is not None and each.device == device)


def check_unedited(handle: EPHandle, scaleup_ranks: int) -> None:
    """Refuses any edit, for a dispatch along the handle or a combine without `do_expand`."""
    rules = list(_rules_of_tables(handle, scaleup_ranks))
    if _has_metadata(handle):
        metadata, made, _ = _metadata(handle)
        is_wrong = (metadata != made) & (made[:, :1] >= 0)
        if not handle.do_expand:
            is_wrong[:, 2:] = False
        reason = "only a combine with do_expand follows an edit, and only of columns 2 and up"
        rules.append(_Rule(_METADATA, metadata, is_wrong, reason))
    _enforce(rules)


def slot_rows(handle: EPHandle, scaleup_ranks: int, rows: int, is_once: bool) -> SlotRows | None:
    """The table for a combine of `rows` rows, or `None` if the plan's own serves."""
    if not (handle.do_expand and _has_metadata(handle)):
        check_unedited(handle, scaleup_ranks)
        return None
    metadata, made, planned = _metadata(handle)
    # As in DeepEP, the lines past the last received token are not read.
    is_held, given = made[:, :1] >= 0, metadata[:, 2:]
    is_moved = (metadata != made) & is_held
    is_moved[:, 2:] = False
    is_outside = (metadata >= rows) & is_held
    is_outside[:, :2] = False
    rules = [
        *_rules_of_tables(handle, scaleup_ranks),
        _Rule(_METADATA, metadata, is_moved, "Ferry follows an edit only of columns 2 and up"),
        _Rule(_METADATA, metadata, is_outside, f"x has {rows} rows"),
    ]
    table = torch.where(is_held & (given >= 0) & (given < rows), given, -1)
    if is_once:
        # The source rank expects a row for each distinct expert of the token, and no other.
        is_extra = torch.nn.functional.pad((table >= 0) & (planned < 0), (2, 0))
        reason = "without allow_multiple_reduction, only a slot that had a row may have one"
        rules.append(_Rule(_METADATA, metadata, is_extra, reason))
        table = torch.where(planned < 0, planned, table)
    _enforce(rules)
    return SlotRows(table.int().contiguous(), planned)


def _has_new_ids(handle: EPHandle) -> bool:
    ids, made = handle.topk_idx, handle._made.versions[0]
    if ids is not handle._made.ids:
        return ids is not None
    return made is not None and version(ids) != made


def _has_new_ends(handle: EPHandle) -> bool:
    ends = handle.psum_num_recv_tokens_per_scaleup_rank
    if ends is not handle._made.ends:
        return ends is not None
    return version(ends) != handle._made.versions[1]


def _has_metadata(handle: EPHandle) -> bool:
    return handle.__dict__.get(_METADATA) is not None


def _rules_of_tables(handle: EPHandle, scaleup_ranks: int) -> Iterator[_Rule]:
    rank, plan = handle._made.rank, handle._made.plan
    if _has_new_ids(handle):
        made = rank.empty(plan.tokens, plan.topk, torch.int16)
        plan.copy((rank.stream(), 0), [("sent_idx", made)])
        ids = _like(handle, "topk_idx", made)
        routed = torch.where((ids >= 0) & (ids < handle.num_experts), ids, -1)
        yield _Rule("topk_idx", ids, routed != made, _UNCHANGED)
    if _has_new_ends(handle):
        made = rank.vector(rank.ranks)
        plan.copy((rank.stream(), 0), [("source_end", made)])
        made = by_scaleup_rank(made, scaleup_ranks)
        ends = _like(handle, _ENDS, made)
        yield _Rule(_ENDS, ends, ends != made, _UNCHANGED)


def _metadata(handle: EPHandle) -> tuple[Tensor, Tensor, Tensor]:
    """The caller's metadata, and the two results of `Made.metadata`."""
    made, planned = handle._made.metadata()
    metadata = _like(handle, _METADATA, made)
    if handle._made.metadata_as_read is not None:
        # If a graph has made the plan anew since the metadata was read, that is not an edit.
        metadata = torch.where((metadata == handle._made.metadata_as_read).all(), made, metadata)
    return metadata, made, planned


def _like(handle: EPHandle, name: str, made: Tensor) -> Tensor:
    """The attribute `name`, moved to `made`'s device. It must be integers in `made`'s shape."""
    tensor = getattr(handle, name)
    if not isinstance(tensor, Tensor):
        raise UsageError(f"handle.{name}: it is a {type(tensor).__name__}, not a tensor")
    if tensor.shape != made.shape or tensor.dtype not in _INTEGERS:
        raise UsageError(
            f"handle.{name}: it is {list(tensor.shape)} of {tensor.dtype}, "
            f"but must be {list(made.shape)} of signed integers"
        )
    return tensor.to(made.device)


def _enforce(rules: list[_Rule]) -> None:
    """Raises for the first wrong entry. A graph cannot wait, so there the device asserts."""
    if not rules:
        return
    are_broken = torch.stack([rule.is_wrong.any() for rule in rules])
    if are_broken.is_cuda and torch.cuda.is_current_stream_capturing():
        require(has(DEVICE_ASSERTS), f"with this release of torch, {DEVICE_ASSERTS}")
        for rule, holds in zip(rules, ~are_broken, strict=True):
            internals._assert_async(holds, f"handle.{rule.name} has a wrong entry: {rule.reason}")
        return
    for rule, is_broken in zip(rules, are_broken.tolist(), strict=True):
        if is_broken:
            place = rule.is_wrong.nonzero()[0].tolist()
            value = rule.tensor[tuple(place)].item()
            raise UsageError(f"handle.{rule.name}{place} is {value}, but {rule.reason}")
