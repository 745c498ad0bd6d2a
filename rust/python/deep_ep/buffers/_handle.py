"""The handle of DeepEP V2."""

import functools

import torch
from torch import Tensor

from deep_ep._checks import version
from deep_ep._sizes import align
from ferry_ep import _native
from ferry_ep._rank import Rank


class EPHandle:
    """What a V2 dispatch delivered. It serves any number of combines and further dispatches.

    Ferry's kernels follow the plan, and the public attributes are copies. `_edits.py` deals with a
    caller who changes those.
    """

    token_metadata_at_forward = None
    channel_linked_list = None

    def __init__(
        self,
        rank: Rank,
        plan: _native.Plan,
        topk_idx: Tensor,
        source_end: Tensor,
        scaleup_end: Tensor,
        rows_per_expert: Tensor,
        expert_end: Tensor,
        num_experts: int,
        num_max_tokens_per_rank: int,
        expert_alignment: int,
        do_expand: bool,
        num_sms: int,
        owns_ids: bool,
    ) -> None:
        self._rank, self._plan, self._id_type = rank, plan, topk_idx.dtype
        self.topk_idx, self.num_experts, self.num_sms = topk_idx, num_experts, num_sms
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.expert_alignment, self.do_expand = expert_alignment, do_expand
        self.num_recv_tokens, counts = plan.held, plan.counts
        self.num_recv_tokens_per_expert_list: list[int] = []
        if counts is not None:
            self.num_recv_tokens_per_expert_list = [
                align(count, expert_alignment) for count in counts
            ]
            self.num_expanded_tokens = sum(self.num_recv_tokens_per_expert_list)
        self.psum_num_recv_tokens_per_expert = expert_end
        self.num_unaligned_recv_tokens_per_expert = rows_per_expert
        self.psum_num_recv_tokens_per_scaleup_rank = scaleup_end
        self.dst_buffer_slot_idx = source_end

        # What the dispatch left, to tell later whether the caller has changed it. Ids that
        # were not copied remain the caller's to overwrite, so they have no version here.
        self._settings = (num_experts, num_max_tokens_per_rank, do_expand, None, None)
        self._ids, self._ends = topk_idx, scaleup_end
        self._versions = (version(topk_idx) if owns_ids else None, version(scaleup_end))
        self._metadata_as_read: Tensor | None = None

    @functools.cached_property
    def num_expanded_tokens(self) -> int:
        """The rows with `do_expand`: exact if the host waited for counts, and else the most."""
        plan, experts = self._plan, len(self.num_unaligned_recv_tokens_per_expert)
        return most_expanded_rows(plan.held, plan.topk, experts, self.expert_alignment)

    @functools.cached_property
    def recv_src_metadata(self) -> Tensor:
        """For each received token: its global id, its source rank, and the row of each slot.

        A row is -1 if the slot has none here, or the dispatch had no `do_expand`. The tensor is
        made when it is first read, on the current stream. Combine follows the rows in it.
        """
        self._metadata_as_read = self._metadata()[0]
        return self._metadata_as_read.clone()

    def _metadata(self) -> tuple[Tensor, Tensor]:
        """`recv_src_metadata` as the plan has it, and the plan's own table of the slots' rows.

        That table has `-2 - row` for a slot that repeats an earlier slot's expert.
        """
        rank, plan, (_, most_tokens, expands, *_) = self._rank, self._plan, self._settings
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

    def _tensors(self) -> tuple[Tensor, ...]:
        return (
            self.topk_idx,
            self.dst_buffer_slot_idx,
            self.num_unaligned_recv_tokens_per_expert,
            self.psum_num_recv_tokens_per_expert,
            self.psum_num_recv_tokens_per_scaleup_rank,
        )


def by_scaleup_rank(source_end: Tensor, scaleup_ranks: int) -> Tensor:
    """The running sum of the received tokens by their source's index in its scale-up domain."""
    by_source = source_end.diff(prepend=source_end.new_zeros(1)).view(-1, scaleup_ranks)
    return by_source.sum(0).cumsum(0, dtype=torch.int32)


def most_expanded_rows(tokens: int, topk: int, experts: int, alignment: int) -> int:
    return max(align(tokens * min(topk, experts) + (alignment - 1) * experts, alignment), tokens)
