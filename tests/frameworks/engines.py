"""What the tests of vLLM and SGLang share: experts made of torch operations, and their reference.

The engines' own expert and quantisation kernels are compiled for another torch, and need a GPU.
"""

import torch

from checks import EXPERTS, assert_close, random_batch, seeded

HIDDEN, TOPK, MOST_TOKENS = 2048, 3, 32
FP8_BLOCK, FP8_LARGEST = 128, 448


def quantize(x, ue8m0=False):
    """FP8 rows, and an FP32 scale for each block of columns. UE8M0 scales are powers of two."""
    blocks = x.float().unflatten(1, (-1, FP8_BLOCK))
    largest = blocks.abs().amax(2).clamp(min=1e-4)
    # DeepEP multiplies by this factor. Dividing by the scale would round some ties the other way.
    scales, factors = largest / FP8_LARGEST, torch.full_like(largest, FP8_LARGEST) / largest
    if ue8m0:
        scales = scales.log2().ceil().exp2()
        factors = 1 / scales
    return (blocks * factors[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def dequantize(rows, scales):
    if scales is None:
        return rows.float()
    if scales.dtype == torch.int32:
        scales = (scales.contiguous().view(torch.uint8).float() - 127).exp2()
    return rows.float() * scales.repeat_interleave(FP8_BLOCK, -1)


class Experts:
    """Each expert multiplies a row by a random vector of its own."""

    def __init__(self, site):
        self.site, self.count = site, EXPERTS // site.ranks
        self.first = site.rank * self.count
        self.gains = site.put(torch.randn(EXPERTS, HIDDEN, generator=seeded(0)))

    def weighted(self, rows, ids, weights):
        """For each row, the weighted sum over its experts. An id of -1 names none."""
        terms = self.gains[ids.clamp(min=0)] * weights[..., None]
        return (rows * terms.where(ids[..., None] >= 0, 0).sum(1)).bfloat16()

    def on_local_ids(self, rows, ids, weights):
        is_local = (ids >= 0) & (ids < self.count)
        return self.weighted(rows, (ids + self.first).where(is_local, -1), weights)

    def on_batched_rows(self, rows, counts):
        """For low-latency mode, where the rows past an expert's count must never be combined."""
        outputs = rows * self.gains[self.first : self.first + self.count, None]
        is_used = torch.arange(rows.shape[1], device=rows.device) < counts[:, None]
        return outputs.where(is_used[..., None], torch.nan).bfloat16()

    def batch(self, seed, tokens=MOST_TOKENS):
        return random_batch(self.site, seed, tokens, HIDDEN, TOPK)

    def check(self, output, batch, rows="bf16"):
        """Compares with the same layer on one rank. `rows` is "bf16", "fp8" or "ue8m0"."""
        x = batch.x if rows == "bf16" else dequantize(*quantize(batch.x, rows == "ue8m0"))
        assert_close(output, self.weighted(x, batch.ids, batch.weights), 1e-2)


def token_counts(site):
    """Each rank's tokens in a full step, an uneven one, and one in which some ranks are idle."""
    ranks = range(site.ranks)
    return [[MOST_TOKENS for _ in ranks], [5 + 7 * r for r in ranks], [r % 2 for r in ranks]]
