"""The handle of DeepEP V2."""

import functools
from typing import NoReturn

import torch
from torch import Tensor

from deep_ep._checks import UsageError, version
from deep_ep._sizes import align
from ferry_ep import _native
from ferry_ep._rank import Rank
from ferry_ep._tickets import DROPPED, Owner, new_ticket, owner_of
from ferry_ep._untraced import untraced


class Made(Owner):
    """The plan of a handle and its copies, and what tells whether the caller has changed them."""

    def __init__(
        self,
        rank: Rank,
        plan: _native.Plan,
        ids: Tensor,
        owns_ids: bool,
        ends: Tensor,
        settings: tuple[int, int, bool, None, None],
        alignment: int,
    ) -> None:
        self.rank, self.plan, self.ids, self.ends = rank, plan, ids, ends
        self.settings, self.alignment = settings, alignment
        # Ids that were not copied remain the caller's to overwrite, so they have no version here.
        self.versions = (version(ids) if owns_ids else None, version(ends))
        self.metadata_as_read: Tensor | None = None

    def __reduce__(self) -> NoReturn:
        raise UsageError("an EPHandle cannot be pickled, since its plan is in the group's memory")

    def metadata(self) -> tuple[Tensor, Tensor]:
        """`recv_src_metadata` as the plan has it, and the plan's own table of the slots' rows.

        That table has `-2 - row` for a slot that repeats an earlier slot's expert.
        """
        rank, plan, (_, most_tokens, expands, *_) = self.rank, self.plan, self.settings
        tokens, ends = rank.vector(plan.held), rank.vector(rank.ranks)
        rows = rank.empty(plan.held, plan.topk, torch.int32)
        tables = [("source_token", tokens), ("source_end", ends)]
        plan.copy((rank.stream(), 0), [*tables, ("slot_row", rows)] if expands else tables)
        is_unused = tokens[:, None] < 0
        rows = rows.masked_fill_(is_unused, -1) if expands else rows.fill_(-1)
        places = torch.arange(plan.held, dtype=torch.int32, device=rank.device)
        sources = torch.searchsorted(ends, places, right=True, out_int32=True)
        origins = torch.stack([sources * most_tokens + tokens, sources], dim=1)
        return torch.cat([origins.masked_fill_(is_unused, -1), rows.clamp(min=-1)], dim=1), rows


@untraced
class EPHandle:
    """What a V2 dispatch delivered. It serves any number of combines and further dispatches.

    Ferry's kernels follow the plan, and the public attributes are copies. `_edits.py` deals with a
    caller who changes those. The constructor puts a handle together again from the attributes of
    one that a dispatch returned, or from copies of them.
    """

    token_metadata_at_forward: Tensor | None = None
    channel_linked_list: Tensor | None = None

    def __init__(
        self,
        do_expand: bool,
        num_experts: int,
        expert_alignment: int,
        num_max_tokens_per_rank: int,
        num_sms: int,
        topk_idx: Tensor,
        num_recv_tokens: int,
        num_expanded_tokens: int,
        num_recv_tokens_per_expert_list: list[int],
        psum_num_recv_tokens_per_scaleup_rank: Tensor,
        psum_num_recv_tokens_per_expert: Tensor,
        num_unaligned_recv_tokens_per_expert: Tensor,
        recv_src_metadata: Tensor,
        dst_buffer_slot_idx: Tensor,
        token_metadata_at_forward: Tensor | None,
        channel_linked_list: Tensor | None,
    ) -> None:
        made = owner_of(dst_buffer_slot_idx, Made)
        if made is None:
            problem = "it is not from a dispatch, or its plan has been dropped"
            raise UsageError(f"dst_buffer_slot_idx: {problem}; {DROPPED}")
        self._made, self.do_expand, self.num_experts = made, do_expand, num_experts
        self.expert_alignment, self.num_sms, self.topk_idx = expert_alignment, num_sms, topk_idx
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_recv_tokens, self.num_expanded_tokens = num_recv_tokens, num_expanded_tokens
        self.num_recv_tokens_per_expert_list = num_recv_tokens_per_expert_list
        self.psum_num_recv_tokens_per_scaleup_rank = psum_num_recv_tokens_per_scaleup_rank
        self.psum_num_recv_tokens_per_expert = psum_num_recv_tokens_per_expert
        self.num_unaligned_recv_tokens_per_expert = num_unaligned_recv_tokens_per_expert
        self.recv_src_metadata, self.dst_buffer_slot_idx = recv_src_metadata, dst_buffer_slot_idx
        self.token_metadata_at_forward = token_metadata_at_forward
        self.channel_linked_list = channel_linked_list

    @classmethod
    def _of_dispatch(
        cls, made: Made, rows_per_expert: Tensor, expert_end: Tensor, num_sms: int
    ) -> "EPHandle":
        self, alignment, counts = cls.__new__(cls), made.alignment, made.plan.counts
        self._made, self.topk_idx, self.num_sms = made, made.ids, num_sms
        self.num_experts, self.num_max_tokens_per_rank, self.do_expand, _, _ = made.settings
        self.expert_alignment, self.num_recv_tokens = alignment, made.plan.held
        self.num_recv_tokens_per_expert_list = []
        if counts is not None:
            self.num_recv_tokens_per_expert_list = [align(count, alignment) for count in counts]
            self.num_expanded_tokens = sum(self.num_recv_tokens_per_expert_list)
        self.psum_num_recv_tokens_per_expert = expert_end
        self.num_unaligned_recv_tokens_per_expert = rows_per_expert
        self.psum_num_recv_tokens_per_scaleup_rank = made.ends
        return self

    @functools.cached_property
    def num_expanded_tokens(self) -> int:
        """The rows with `do_expand`: exact if the host waited for counts, and else the most."""
        made = self._made
        experts = len(made.rank.local_experts(made.settings[0]))
        return most_expanded_rows(made.plan.held, made.plan.topk, experts, made.alignment)

    @functools.cached_property
    def recv_src_metadata(self) -> Tensor:
        """For each received token: its global id, its source rank, and the row of each slot.

        A row is -1 if the slot has none here, or the dispatch had no `do_expand`. The tensor is
        made when it is first read, on the current stream. Combine follows the rows in it.
        """
        self._made.metadata_as_read = metadata = self._made.metadata()[0]
        return metadata.clone()

    @functools.cached_property
    def dst_buffer_slot_idx(self) -> Tensor:
        """Private in DeepEP. Here it is the ticket by which the constructor finds the plan."""
        return new_ticket(self._made)


def by_scaleup_rank(source_end: Tensor, scaleup_ranks: int) -> Tensor:
    """The running sum of the received tokens by their source's index in its scale-up domain."""
    by_source = source_end.diff(prepend=source_end.new_zeros(1)).view(-1, scaleup_ranks)
    return by_source.sum(0).cumsum(0, dtype=torch.int32)


def most_expanded_rows(tokens: int, topk: int, experts: int, alignment: int) -> int:
    return max(align(tokens * min(topk, experts) + (alignment - 1) * experts, alignment), tokens)
