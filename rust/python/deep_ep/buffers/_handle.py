"""The handle of DeepEP V2."""

import functools

import torch
from torch import Tensor

from deep_ep._sizes import align
from ferry_ep import _native
from ferry_ep._rank import Rank


class EPHandle:
    """What a V2 dispatch delivered. It serves any number of combines and further dispatches."""

    token_metadata_at_forward = None
    channel_linked_list = None

    def __init__(
        self,
        rank: Rank,
        plan: _native.Plan,
        topk_idx: Tensor,
        *,
        num_experts: int,
        num_max_tokens_per_rank: int,
        expert_alignment: int,
        do_expand: bool,
        num_sms: int,
        num_scaleup_ranks: int,
    ) -> None:
        self._rank, self._plan, self._id_type = rank, plan, topk_idx.dtype
        self.topk_idx, self.num_experts, self.num_sms = topk_idx, num_experts, num_sms
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.expert_alignment, self.do_expand = expert_alignment, do_expand
        experts, counts = len(rank.local_experts(num_experts)), plan.counts
        if counts is None:
            self.num_recv_tokens_per_expert_list: list[int] = []
            self.num_recv_tokens = rank.ranks * num_max_tokens_per_rank
            self.num_expanded_tokens = most_expanded_rows(
                self.num_recv_tokens, plan.topk, experts, expert_alignment
            )
        else:
            self.num_recv_tokens_per_expert_list = [
                align(count, expert_alignment) for count in counts
            ]
            self.num_recv_tokens = plan.held
            self.num_expanded_tokens = sum(self.num_recv_tokens_per_expert_list)

        self._ends, rows = rank.vector(rank.ranks), rank.vector(experts)
        launch, tables = (rank.stream(), 0), [("source_end", self._ends), ("rows_per_expert", rows)]
        if expert_alignment == 1:
            ends = rank.vector(experts)
            plan.copy(launch, [*tables, ("expert_end", ends)])
        elif do_expand:
            ends = rank.vector(experts)
            plan.copy(launch, [*tables, ("expert_begin", ends)])
            ends += rows
        else:
            plan.copy(launch, tables)
            ends = (rows + -rows % expert_alignment).cumsum(0, dtype=torch.int32)
        self.psum_num_recv_tokens_per_expert = ends
        self.num_unaligned_recv_tokens_per_expert = rows
        self.psum_num_recv_tokens_per_scaleup_rank = self.dst_buffer_slot_idx = self._ends
        if num_scaleup_ranks < rank.ranks:
            by_source = self._ends.diff(prepend=self._ends.new_zeros(1)).view(-1, num_scaleup_ranks)
            self.psum_num_recv_tokens_per_scaleup_rank = by_source.sum(0).cumsum(
                0, dtype=torch.int32
            )

    @functools.cached_property
    def recv_src_metadata(self) -> Tensor:
        """For each received token: its global id, its source rank, and the row of each slot.

        A row is -1 if the slot has none here, or the dispatch had no `do_expand`. The tensor is
        made when it is first read, on the current stream.
        """
        sources, tokens, _, rows = self._held()
        ids = torch.where(tokens < 0, -1, sources * self.num_max_tokens_per_rank + tokens)
        return torch.cat([ids[:, None], sources[:, None], rows], dim=1)

    def _held(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each received token: its source rank, its index there, its experts and their rows."""
        rank, plan, count = self._rank, self._plan, self.num_recv_tokens
        tokens, ids = rank.vector(plan.held), rank.empty(plan.held, plan.topk, self._id_type)
        ends, rows = rank.vector(rank.ranks), rank.empty(plan.held, plan.topk, torch.int32)
        tables = [("source_token", tokens), ("topk_idx", ids), ("source_end", ends)]
        plan.copy((rank.stream(), 0), [*tables, ("slot_row", rows)] if self.do_expand else tables)
        tokens, ids, rows = tokens[:count], ids[:count], rows[:count]
        # The plan has `-2 - row` for a slot that repeats an earlier slot's expert.
        rows = torch.where(ids < 0, -1, rows.clamp(min=-1)) if self.do_expand else rows.fill_(-1)
        places = torch.arange(count, dtype=torch.int32, device=rank.device)
        sources = torch.searchsorted(ends, places, right=True, out_int32=True)
        return torch.where(tokens < 0, -1, sources), tokens, ids, rows

    def _tensors(self) -> tuple[Tensor, ...]:
        return (
            self.topk_idx,
            self._ends,
            self.num_unaligned_recv_tokens_per_expert,
            self.psum_num_recv_tokens_per_expert,
            self.psum_num_recv_tokens_per_scaleup_rank,
        )


def most_expanded_rows(tokens: int, topk: int, experts: int, alignment: int) -> int:
    return max(align(tokens * min(topk, experts) + (alignment - 1) * experts, alignment), tokens)
