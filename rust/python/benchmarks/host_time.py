"""Times what Python adds on the host to each call, with one rank and so no peer to wait for.

    python host_time.py

The extension counts the time that it spends in the Rust library. The rest of a call is Python's.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import deep_ep
import ferry_ep
from ferry_ep._rank import Rank

HIDDEN, EXPERTS, TOPK, TOKENS = 7168, 8, 4, 16


def report(name: str, rank: Rank, call: Callable[[], object]) -> None:
    whole, added = [], []
    for _ in range(500):
        rank.native.synchronize((rank.stream(), 0))
        before, start = rank.native.library_ns, time.perf_counter_ns()
        result = call()
        taken = time.perf_counter_ns() - start
        del result
        whole.append(taken / 1e3)
        added.append((taken - (rank.native.library_ns - before)) / 1e3)
    print(f"{name:44}{statistics.median(whole):8.1f}{statistics.median(added):8.1f}")


def main() -> None:
    dist.init_process_group("gloo", init_method="tcp://127.0.0.1:0", rank=0, world_size=1)
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, 1, EXPERTS)
    v1: Any = deep_ep.Buffer(dist.group.WORLD, 0, hint, low_latency_mode=True)
    v2: Any = deep_ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=TOKENS, hidden=HIDDEN)
    group = ferry_ep.Group()
    many = torch.randn(128, HIDDEN, device=group.device).bfloat16()
    all_weights, all_ids = torch.rand(128, EXPERTS, device=group.device).topk(TOPK)
    x, ids, weights = many[:TOKENS], all_ids[:TOKENS], all_weights[:TOKENS]

    def routing(ids: torch.Tensor, weights: torch.Tensor) -> dict[str, torch.Tensor]:
        _, _, counts, ranks, _ = v1.get_dispatch_layout(ids, EXPERTS)
        return dict(
            is_token_in_rank=ranks, num_tokens_per_expert=counts, topk_idx=ids, topk_weights=weights
        )

    small, large = routing(ids, weights), routing(all_ids, all_weights)
    rows, _, _, _, handle, _ = v1.dispatch(x, **small)
    packed, _, step, _, _ = v1.low_latency_dispatch(x, ids, TOKENS, EXPERTS, use_fp8=False)
    elastic = v2.dispatch(x, ids, weights, num_experts=EXPERTS)[3]
    arrived = group.dispatch(x, ids, weights, EXPERTS)

    print(f"{'µs on ' + str(group.device):44}{'whole':>8}{'added':>8}")
    calls: dict[str, Callable[[], object]] = {
        "get_dispatch_layout": lambda: v1.get_dispatch_layout(ids, EXPERTS),
        "dispatch": lambda: v1.dispatch(x, **small),
        "dispatch, large enough to lend": lambda: v1.dispatch(many, **large),
        "dispatch, asynchronous": lambda: v1.dispatch(x, **small, async_finish=True),
        "dispatch, with a handle": lambda: v1.dispatch(x, handle),
        "combine": lambda: v1.combine(rows, handle),
        "combine, asynchronous": lambda: v1.combine(rows, handle, async_finish=True),
        "low_latency_dispatch": lambda: v1.low_latency_dispatch(x, ids, TOKENS, EXPERTS),
        "low_latency_dispatch, and its hook": lambda: v1.low_latency_dispatch(
            x, ids, TOKENS, EXPERTS, return_recv_hook=True
        )[4](),
        "low_latency_combine": lambda: v1.low_latency_combine(packed, ids, weights, step),
    }
    for name, call in calls.items():
        report(f"Buffer.{name}", v1._rank, call)
    report(
        "ElasticBuffer.dispatch",
        v2._rank,
        lambda: v2.dispatch(x, ids, weights, num_experts=EXPERTS, do_cpu_sync=False),
    )
    fp8 = (x.to(torch.float8_e4m3fn), torch.ones(TOKENS, HIDDEN // 128, device=group.device))
    serving = dict(do_cpu_sync=False, do_expand=True, use_tma_aligned_col_major_sf=True)
    report(
        "ElasticBuffer.dispatch, expanded FP8",
        v2._rank,
        lambda: v2.dispatch(fp8, ids, weights, num_experts=EXPERTS, **serving),
    )
    report("ElasticBuffer.combine", v2._rank, lambda: v2.combine(rows, elastic))
    report("Group.dispatch", group._rank, lambda: group.dispatch(x, ids, weights, EXPERTS))
    leaf = x.clone().requires_grad_()
    report(
        "Group.dispatch, with gradients",
        group._rank,
        lambda: group.dispatch(leaf, ids, weights, EXPERTS),
    )
    report(
        "Group.combine",
        group._rank,
        lambda: group.combine(arrived.rows, arrived.plan, arrived.weights),
    )


if __name__ == "__main__":
    main()
