"""Times `deep_ep.ElasticBuffer` as frameworks serve with it: without the host's wait for counts.

    python elastic.py [--rows REGEX] [--hidden N] [--routing FILE.safetensors]

The ranks are threads, which share one GPU or go round several. Times are taken as `ferry bench`
takes them. Each rank captures a CUDA graph of many calls, and all ranks replay theirs at once. A
sample is the time of one call on the slowest rank, and a row is the median of 7 samples, in µs. The
outputs of the last call are then checked. On the CPU there are no graphs.

Ranks that share a GPU deadlock if one thread waits for the whole GPU while a peer's kernel spins.
Freeing memory does that, and so does loading a kernel. So the main thread does all but the
collective calls, while the GPU is idle, and that includes the captures.
"""

import os

# With fewer queues than streams, one rank's kernel may be queued behind a peer's that waits for it.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
# If a small tensor took a part of a freed output, the next call would need gigabytes more.
os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:256")
# Nothing is lent in a graph.
os.environ.setdefault("FERRY_ARENA_BYTES", "0")
os.environ.setdefault("FERRY_TIMEOUT", "10")

import argparse
import contextlib
import functools
import gc
import json
import re
import statistics
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import deep_ep

T = TypeVar("T")

SAMPLES = 7
DECODE_TOKENS = (1, 8, 32, 128)
# A graph moves about this much, in at most `MOST_CALLS` calls.
GRAPH_BYTES, MOST_CALLS = 30 << 30, 100
MOST_FAILURES = 3


class Row(NamedTuple):
    """One line of the report. With `sms` of 0 the buffer chooses."""

    name: str
    tokens: int
    sms: int
    # The type of the rows that the timed call dispatches, if it does.
    dispatches: torch.dtype | None = None
    combines: bool = False
    returns_weights: bool = False
    expands: bool = True
    overlaps: bool = True
    rounds_twice: bool = True

    @property
    def label(self) -> str:
        return f"{self.name}, {self.tokens} tokens, {self.sms or 'all'} SMs"


def all_rows(large: int) -> Iterator[Row]:
    fp8 = torch.float8_e4m3fn
    for tokens in DECODE_TOKENS:
        yield Row("decode step", tokens, 16, fp8, combines=True)
    for sms in (16, 4):
        yield Row("FP8 dispatch", large, sms, fp8)
        yield Row("BF16 dispatch", large, sms, torch.bfloat16)
        yield Row("combine", large, sms, combines=True)
        yield Row("combine with weights", large, sms, combines=True, returns_weights=True)
        yield Row("combine with one rounding", large, sms, combines=True, rounds_twice=False)
    for expands in (True, False):
        name = "vLLM expanded" if expands else "vLLM unexpanded"
        row = functools.partial(Row, sms=0, expands=expands, overlaps=False, rounds_twice=False)
        for tokens in DECODE_TOKENS:
            yield row(f"{name} decode step", tokens, dispatches=fp8, combines=True)
        yield row(f"{name} FP8 dispatch", large, dispatches=fp8)
        yield row(f"{name} combine", large, combines=True)


class Ranks:
    """A device, a stream and a thread for each rank."""

    def __init__(self, count: int) -> None:
        self.count, self._threads = count, ThreadPoolExecutor(count)
        self.gpus = 0 if os.environ.get("FERRY_DEVICE") == "cpu" else torch.cuda.device_count()
        self.devices = [
            torch.device("cuda", rank % self.gpus) if self.gpus else torch.device("cpu")
            for rank in range(count)
        ]
        stream: Any = torch.cuda.Stream
        self._streams = [stream(device) for device in self.devices if self.gpus]

    @contextlib.contextmanager
    def acting_as(self, rank: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.gpus:
                stack.enter_context(torch.cuda.device(self.devices[rank]))
                stack.enter_context(torch.cuda.stream(self._streams[rank]))
            yield

    def together(self, work: Callable[[int], T]) -> list[T]:
        """Runs `work` for all ranks at once. The GPUs are idle before and after."""
        start = threading.Barrier(self.count, timeout=60)

        def run(rank: int) -> T:
            with self.acting_as(rank):
                start.wait()
                return work(rank)

        self.synchronize()
        futures = [self._threads.submit(run, rank) for rank in range(self.count)]
        for future in futures:
            future.exception()
        self.synchronize()
        return [future.result() for future in futures]

    def synchronize(self) -> None:
        for gpu in range(min(self.gpus, self.count)):
            torch.cuda.synchronize(gpu)

    def join(self, **options: Any) -> list[Any]:
        """A buffer for each rank. They meet through a stand-in for an MPI communicator."""
        values: list[Any] = [None] * self.count
        barrier = threading.Barrier(self.count, timeout=60)

        def new_buffer(rank: int) -> Any:
            def allgather(value: Any) -> list[Any]:
                values[rank] = value
                barrier.wait()
                gathered = list(values)
                barrier.wait()
                return gathered

            group = SimpleNamespace(
                Get_rank=lambda: rank, Get_size=lambda: self.count, allgather=allgather
            )
            return deep_ep.ElasticBuffer(group, **options)

        return self.together(new_buffer)


class Batch:
    """The tokens of all ranks, on one device.

    An expert multiplies by 1, 2 or 3, and `x` has small integers, so that every sum is exact.
    """

    def __init__(self, ids: Tensor, experts: int, hidden: int, device: torch.device) -> None:
        self.ids, self.experts = ids.to(device), experts
        (tokens, topk), generator = ids.shape, torch.Generator(device).manual_seed(1)
        like: dict[str, Any] = dict(generator=generator, device=device)
        most = max(256 // (3 * topk), 1)
        self.x = torch.randint(-most, most + 1, (tokens, hidden), dtype=torch.int8, **like)
        self.x = self.x.bfloat16()
        self.fp8 = torch.randint(127, (tokens, hidden), dtype=torch.uint8, **like)
        self.scales = torch.rand(tokens, -(-hidden // 128), **like)
        self.weights = torch.rand(tokens, topk, **like)
        self.gains = torch.where(self.ids < 0, 0, 1 + self.ids % 3)


class Case:
    """One rank's part of a row: its inputs, its call, and what that must return."""

    def __init__(self, row: Row, batch: Batch, buffer: Any) -> None:
        self.row, self.batch, self.buffer = row, batch, buffer
        rank, ranks = buffer.rank_idx, buffer.num_ranks
        self.own = slice(rank * row.tokens, (rank + 1) * row.tokens)
        each = batch.experts // ranks
        is_local = (batch.ids >= rank * each) & (batch.ids < (rank + 1) * each)
        # For each received row: its token, its weights, and what the experts multiply it by.
        if row.expands:
            slots = is_local.flatten().nonzero()[:, 0]
            slots = slots[batch.ids.flatten()[slots].argsort(stable=True)]
            self.tokens = slots // batch.ids.shape[1]
            self.weights, gains = batch.weights.flatten()[slots], batch.gains.flatten()[slots]
        else:
            self.tokens = is_local.any(1).nonzero()[:, 0]
            self.weights = batch.weights[self.tokens]
            gains = (batch.gains * is_local).sum(1)[self.tokens]
        self.gains = gains.bfloat16()
        self.outputs: dict[str, Tensor] = {}

    def dispatch(self, x: Any) -> Any:
        return self.buffer.dispatch(
            x,
            topk_idx=self.batch.ids[self.own],
            topk_weights=self.batch.weights[self.own],
            num_experts=self.batch.experts,
            num_max_tokens_per_rank=self.row.tokens,
            num_sms=self.row.sms,
            do_expand=self.row.expands,
            do_cpu_sync=False,
            use_tma_aligned_col_major_sf=isinstance(x, tuple),
        )

    def plan(self) -> None:
        """Makes the handle of a combine that is timed alone, with a dispatch of short rows."""
        _, _, self.arrived_weights, self.handle, _ = self.dispatch(self.batch.weights[self.own])

    def run_experts(self) -> None:
        """Makes the input of combine. The rows that hold no token stay uninitialised."""
        x = self.batch.x
        self.results = x.new_empty(len(self.arrived_weights), x.shape[1])
        used = self.results[: len(self.tokens)]
        torch.index_select(x, 0, self.tokens, out=used).mul_(self.gains[:, None])

    def call(self) -> None:
        # The outputs of the last call go first, so that this one gets their memory.
        self.outputs = outputs = {}
        row, batch, own, handle = self.row, self.batch, self.own, self.handle
        if row.dispatches == torch.bfloat16:
            outputs["rows"], _, outputs["weights"], handle, _ = self.dispatch(batch.x[own])
        elif row.dispatches is not None:
            x = (batch.fp8[own].view(row.dispatches), batch.scales[own])
            (rows, outputs["scales"]), _, outputs["weights"], handle, _ = self.dispatch(x)
            outputs["rows"] = rows.view(torch.uint8)
        if row.combines:
            weights = self.arrived_weights if row.returns_weights else None
            outputs["sums"], weights, _ = self.buffer.combine(self.results, handle, weights)
            if row.returns_weights:
                outputs["returned weights"] = weights

    def expected(self, name: str) -> Tensor:
        batch, own = self.batch, self.own
        if name == "rows":
            return (batch.x if self.row.dispatches == torch.bfloat16 else batch.fp8)[self.tokens]
        if name == "sums":
            return batch.x[own] * batch.gains[own].sum(1, keepdim=True).bfloat16()
        if name == "returned weights":
            return torch.where(batch.ids[own] < 0, 0, batch.weights[own])
        return batch.scales[self.tokens] if name == "scales" else self.weights

    def used(self, name: str) -> Tensor:
        """The part of an output that the call must write."""
        is_received = name in ("rows", "scales", "weights")
        return self.outputs[name][: len(self.tokens)] if is_received else self.outputs[name]

    def poison(self) -> None:
        for name in self.outputs:
            self.used(name).fill_(255 if self.outputs[name].dtype == torch.uint8 else torch.nan)

    def check(self) -> None:
        for name in self.outputs:
            if not torch.equal(self.used(name), self.expected(name)):
                raise RuntimeError(f"the {name} of rank {self.buffer.rank_idx} are wrong")


def capture(case: Case, calls: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        for _ in range(calls):
            case.call()
    finally:
        graph.capture_end()
    return graph


def time_graph(graph: torch.cuda.CUDAGraph, calls: int) -> float:
    event: Any = torch.cuda.Event
    start, end = event(enable_timing=True), event(enable_timing=True)
    # The first replay brings the ranks into step, and lets the host queue the second in time.
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / calls


def time_call(case: Case) -> float:
    start = time.perf_counter()
    case.call()
    return (time.perf_counter() - start) * 1e6


def measure(
    ranks: Ranks, buffers: list[Any], row: Row, ids: Tensor, experts: int, hidden: int
) -> list[float]:
    """The samples of one row."""
    batches = {device: Batch(ids, experts, hidden, device) for device in set(ranks.devices)}
    cases = [
        Case(row, batches[device], buffer)
        for device, buffer in zip(ranks.devices, buffers, strict=True)
    ]
    ranks.together(lambda rank: cases[rank].plan())
    for case in cases if row.combines else ():
        case.run_experts()
    ranks.synchronize()

    graphs = []
    calls = min(max(GRAPH_BYTES // (2 * hidden * (len(ids) + ids.numel())), 1), MOST_CALLS)
    for rank, case in enumerate(cases if ranks.gpus else ()):
        with ranks.acting_as(rank):
            graphs.append(capture(case, calls))
        case.poison()

    def sample(rank: int) -> float:
        return time_graph(graphs[rank], calls) if graphs else time_call(cases[rank])

    samples = []
    for _ in range(SAMPLES):
        samples.append(max(ranks.together(sample)))
        # A call raises the fault of any replay before it.
        ranks.together(lambda rank: buffers[rank].barrier())
    for case in cases:
        case.check()
    return samples


def read_routing(path: Path) -> tuple[Tensor, int]:
    """The `topk_idx` of a safetensors file, and the number of experts."""
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    entry, types = header["topk_idx"], {"I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
    begin, end = entry["data_offsets"]
    ids = torch.frombuffer(data[start + begin : start + end], dtype=types[entry["dtype"]])
    experts = header.get("__metadata__", {}).get("num_experts", ids.max() + 1)
    return ids.view(entry["shape"]).long(), int(experts)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", default="", help="a regular expression for the rows to time")
    parser.add_argument("--list", action="store_true", help="only print the names of those rows")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--tokens", type=int, default=4096, help="a rank's tokens in a large batch")
    parser.add_argument(
        "--routing", type=Path, help="recorded topk_idx, instead of a uniform top-8 of 256"
    )
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    rows = [row for row in all_rows(options.tokens) if re.search(options.rows, row.label)]
    if not rows:
        sys.exit(f"no row matches {options.rows!r}")
    if options.list:
        print(*(row.label for row in rows), sep="\n")
        return 0
    most = max(row.tokens for row in rows)
    if options.routing is None:
        generator, experts = torch.Generator().manual_seed(0), 256
        ids = torch.rand(options.ranks * most, experts, generator=generator).topk(8).indices
    else:
        ids, experts = read_routing(options.routing)
    if len(ids) < options.ranks * most or experts % options.ranks:
        sys.exit(f"{len(ids)} tokens and {experts} experts do not serve {options.ranks} ranks")

    # A collection could free memory on a rank's thread, or during a capture.
    gc.disable()
    gc.freeze()
    ranks, failures = Ranks(options.ranks), 0
    device = torch.cuda.get_device_name(0) if ranks.gpus else "the CPU"
    print(f"{ranks.count} ranks on {device}, hidden {options.hidden}, ", end="")
    print(f"top-{ids.shape[1]} of {experts}\n{'µs':54}{'median':>10}{'least':>10}{'most':>10}")

    @functools.cache
    def buffers(overlaps: bool, rounds_twice: bool) -> list[Any]:
        return ranks.join(
            num_max_tokens_per_rank=most,
            hidden=options.hidden,
            num_topk=ids.shape[1],
            prefer_overlap_with_compute=overlaps,
            allow_multiple_reduction=rounds_twice,
        )

    for row in rows:
        try:
            chosen = ids[: ranks.count * row.tokens]
            samples = measure(
                ranks, buffers(row.overlaps, row.rounds_twice), row, chosen, experts, options.hidden
            )
            times = (statistics.median(samples), min(samples), max(samples))
            print(f"{row.label:54}" + "".join(f"{each:10.1f}" for each in times), flush=True)
        except Exception:
            print(f"{row.label:54}    failed\n{traceback.format_exc()}", flush=True)
            failures += 1
            if failures == MOST_FAILURES:
                break
            # A failure may have ended its group.
            buffers.cache_clear()
        gc.collect()
        if ranks.gpus:
            ranks.synchronize()
            torch.cuda.empty_cache()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
