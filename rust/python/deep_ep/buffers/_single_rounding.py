"""V2's combine, for the options with which Ferry's own would round more often than DeepEP's.

The rows go back to their source ranks as the tokens of a dispatch, and are summed there in torch.
Each row carries a tag in place of a weight: the bits of `1 + token * topk + slot`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_ep.buffers._handle import EPHandle
from ferry_ep import _native
from ferry_ep._rank import ZERO_ALL, matrix
from ferry_ep.errors import ArgumentError


def combine(
    handle: EPHandle,
    launch: "_native.LaunchConfig",
    x: Tensor,
    biases: Sequence[Tensor],
    by_rank: bool,
) -> Tensor:
    """With `by_rank`, a rank first sums its own rows of a token."""
    rank, tokens, topk = handle._rank, handle._plan.tokens, handle._plan.topk
    hidden = matrix("x", x)
    if len(x) != handle._plan.rows or any(bias.shape != (tokens, hidden) for bias in biases):
        raise ArgumentError(
            f"x must have {handle._plan.rows} rows, and a bias the shape [{tokens}, {hidden}]"
        )
    sources, places, ids, slot_rows = handle._held()
    tags = 1 + places[:, None] * topk + torch.arange(topk, dtype=torch.int32, device=rank.device)
    if handle.do_expand and not by_rank:
        # Slots without a row have the index -1, and so write to an extra column that is dropped.
        by_row = tags.new_full((2, len(x) + 1), -1)
        by_row[0, slot_rows], by_row[1, slot_rows] = sources[:, None].expand_as(tags), tags
        destinations, tags = by_row[:, :-1]
    else:
        destinations, tags = sources, torch.where(ids < 0, 0, tags).amax(1)
        if handle.do_expand:
            x = _sum(torch.nn.functional.pad(x.detach(), (0, 0, 0, 1)), slot_rows, ())

    # The last row stays zero, and is what the index -1 adds for a slot without a row.
    most = tokens * topk + 1
    plan = _native.Plan(
        rank.native,
        launch,
        destinations,
        rank.ranks,
        weights=tags.view(torch.float32),
        max_rows=most,
    )
    rows, _ = rank.dispatch(plan, launch, x, lends=False, padding=ZERO_ALL)
    arrived = rank.empty(most, 1, torch.float32)
    plan.copy(launch, [("weights", arrived)])
    found = torch.full((most,), -1, device=rank.device)
    found[arrived.view(torch.int32)[:, 0]] = torch.arange(most, device=rank.device)
    return _sum(rows, found[1:].view(tokens, topk), biases)


def _sum(rows: Tensor, index: Tensor, biases: Sequence[Tensor]) -> Tensor:
    """Adds the rows that each line of `index` names, in order and in float32."""
    sums = rows.new_zeros((len(index), rows.shape[1]), dtype=torch.float32)
    for bias in biases:
        sums += bias.detach()
    for slot in index.unbind(1):
        sums += rows[slot]
    return sums.to(rows.dtype)
