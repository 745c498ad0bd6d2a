"""DeepEP's configurations and size hints, and what Ferry allocates for them."""

from numbers import Real

from deep_ep._checks import require

MAX_TOPK = 32

# By ranks: the chunk sizes of dispatch, and of combine. Only the size hints read them.
_CHUNKS = {
    2: ((24, 256, 6, 128), (10, 256, 6, 128)),
    4: ((6, 256, 6, 128), (9, 256, 6, 128)),
    8: ((6, 256, 6, 128), (4, 256, 6, 128)),
    16: ((36, 288, 20, 128), (4, 288, 12, 128)),
    64: ((32, 288, 8, 128), (1, 288, 8, 128)),
    96: ((20, 480, 12, 128), (1, 480, 8, 128)),
    128: ((20, 560, 12, 128), (1, 560, 8, 128)),
    144: ((32, 720, 12, 128), (2, 720, 8, 128)),
    160: ((28, 720, 12, 128), (2, 720, 8, 128)),
}

# By ranks and bytes: the hidden size and the experts that a low-latency hint was given for.
_hinted: dict[tuple[int, int], set[tuple[int, int]]] = {}


def align(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Config:
    """`num_sms` is a call's SM budget. The chunk sizes change only the size hints."""

    def __init__(
        self,
        num_sms: int = 20,
        num_max_nvl_chunked_send_tokens: int = 6,
        num_max_nvl_chunked_recv_tokens: int = 256,
        num_max_rdma_chunked_send_tokens: int = 6,
        num_max_rdma_chunked_recv_tokens: int = 256,
    ) -> None:
        nvl = (num_max_nvl_chunked_send_tokens, num_max_nvl_chunked_recv_tokens)
        rdma = (num_max_rdma_chunked_send_tokens, num_max_rdma_chunked_recv_tokens)
        require(num_sms >= 0, f"num_sms: {num_sms} is negative")
        require(0 < nvl[0] < nvl[1], f"the NVLink chunks {nvl} must be positive and rising")
        require(
            0 < rdma[0] <= rdma[1] // 2,
            f"of the RDMA chunks {rdma}, the second must be at least twice the first",
        )
        self._sms, self._nvl_tokens, self._rdma_tokens = num_sms, nvl[1], align(rdma[1], rdma[0])

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        queue = (2 * max(num_ranks // 8, 1) + 3) * 4 + self._nvl_tokens * (hidden_bytes + 2056)
        return align(self._sms // 2 * min(num_ranks, 8) * queue, 128)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        queue = 144 + 2 * self._rdma_tokens * (hidden_bytes + 2072)
        return 0 if num_ranks <= 8 else align(self._sms // 2 * (num_ranks // 8) * queue, 128)


def default_config(sms: int, ranks: int, is_combine: bool) -> Config:
    """DeepEP's default. A number of ranks that its table lacks gets the next larger row."""
    row = min((row for row in _CHUNKS if row >= ranks), default=max(_CHUNKS))
    return Config(sms, *_CHUNKS[row][is_combine])


def expected_bytes(size: object) -> int | None:
    """A buffer's `num_bytes` or `num_nvl_bytes` as `Options.expected_bytes`, if it gives a size."""
    return int(float(size)) if isinstance(size, Real) and 0 < float(size) < 1 << 62 else None


def low_latency_hint(tokens: int, hidden: int, ranks: int, experts: int) -> int:
    dispatched, combined = 16 + 2 * hidden, 2 * hidden + 4 * (hidden // 128)
    size = 2 * experts * tokens * (combined + max(dispatched, combined)) + 2 * align(
        4 * experts, 128
    )
    size = size // 128 * 128 + 128
    _hinted.setdefault((ranks, size), set()).add((hidden, experts))
    return size


def hinted_shapes(ranks: int, size: int) -> set[tuple[int, int]]:
    """The shapes behind this process's hints that a buffer of `size` is large enough for."""
    fits = (shapes for key, shapes in _hinted.items() if key[0] == ranks and key[1] <= size)
    return set().union(*fits)


def low_latency_room(size: int, shapes: set[tuple[int, int]]) -> tuple[int, int, int, int]:
    """The tokens, hidden size, experts and top-k of the largest call that `size` is for.

    DeepEP stages four rows for each token and expert, and Ferry four for each token and top-k slot.
    So Ferry needs far less memory if a hint has told it the number of experts. Without one it must
    assume the worst: that there are only as many experts as top-k's limit.
    """
    hidden = min((hidden for hidden, _ in shapes), default=1024)
    experts = min((experts for _, experts in shapes), default=MAX_TOPK)
    elements = max(size // (8 * experts), 1)
    hidden = max(hidden, -(-elements // (1 << 16)))
    return -(-elements // hidden), align(hidden, 128), 4096, min(experts, MAX_TOPK)


def elastic_hint(ranks: int, tokens: int, hidden: int, topk: int, is_fp8: bool) -> int:
    require(tokens > 0 and hidden > 0, "num_max_tokens_per_rank and hidden must be positive")
    topk = topk or MAX_TOPK
    dispatched = (hidden + 4 * -(-hidden // 128) if is_fp8 else 2 * hidden) + 12 * topk
    return align(tokens * max(ranks * dispatched, min(ranks, topk) * 2 * hidden), 2 << 20)
