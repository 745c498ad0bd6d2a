"""Times dispatch plus combine on the CPU, beside the same job on gloo's `all_to_all_single`.

torchrun --standalone --nproc-per-node 2 against_gloo.py
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

import deep_ep
import ferry_ep


def with_gloo(x: Tensor, ids: Tensor, weights: Tensor, experts: int) -> Tensor:
    """As in Ferry, a token crosses to a rank once, with its ids and weights."""
    ranks = dist.get_world_size()
    goes = torch.zeros(len(x), ranks, dtype=torch.bool).scatter_(1, ids // (experts // ranks), True)
    tokens, counts = goes.T.nonzero()[:, 1], torch.empty(ranks, dtype=torch.int64)
    dist.all_to_all_single(counts, goes.sum(0))
    sent, received = goes.sum(0).tolist(), counts.tolist()

    def exchange(rows: Tensor, to_each: list[int], from_each: list[int]) -> Tensor:
        output = rows.new_empty(sum(from_each), rows.shape[1])
        dist.all_to_all_single(output, rows, from_each, to_each)
        return output

    rows, _, _ = (
        exchange(tensor.index_select(0, tokens), sent, received) for tensor in (x, ids, weights)
    )
    return torch.zeros_like(x).index_add_(0, tokens, exchange(rows, received, sent))


def milliseconds(job: Callable[[], Tensor]) -> float:
    """On the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    job()
    taken = torch.tensor(1e3 * (time.perf_counter() - start))
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return float(taken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in [("tokens", 2048), ("hidden", 7168), ("experts", 256), ("topk", 8)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    shape = parser.parse_args()
    os.environ["FERRY_DEVICE"] = "cpu"
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    x = torch.randn(shape.tokens, shape.hidden).bfloat16()
    weights, ids = torch.rand(shape.tokens, shape.experts).topk(shape.topk)
    group, buffer = ferry_ep.Group(), deep_ep.Buffer(dist.group.WORLD)

    def with_ferry_ep() -> Tensor:
        arrived = group.dispatch(x, ids, weights, shape.experts, per_expert=False)
        return group.combine(arrived.rows, arrived.plan)

    def with_deep_ep() -> Tensor:
        *layout, _ = buffer.get_dispatch_layout(ids, shape.experts)
        rows, _, _, _, handle, _ = buffer.dispatch(
            x,
            is_token_in_rank=layout[3],
            num_tokens_per_expert=layout[2],
            topk_idx=ids,
            topk_weights=weights,
        )
        assert isinstance(rows, Tensor) and handle is not None
        return buffer.combine(rows, handle)[0]

    jobs = {
        "gloo": lambda: with_gloo(x, ids, weights, shape.experts),
        "ferry_ep": with_ferry_ep,
        "deep_ep": with_deep_ep,
    }
    for job in jobs.values():
        torch.testing.assert_close(job(), jobs["gloo"]())
    samples = [[milliseconds(job) for job in jobs.values()] for _ in range(9)]
    medians = [statistics.median(column) for column in zip(*samples, strict=True)]
    for name, median in zip(jobs, medians, strict=True):
        if dist.get_rank() == 0:
            print(f"{name:10}{median:8.1f} ms{medians[0] / median:6.1f} times as fast")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
