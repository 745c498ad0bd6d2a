"""Runs a test's body on two ranks, each a process on the CPU executor."""

import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

Body = Callable[[int], None]


@pytest.fixture(autouse=True)
def variables(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("FERRY_DEVICE", "cpu")
    monkeypatch.setenv("FERRY_TIMEOUT", "60")
    monkeypatch.setenv("FERRY_ARENA_BYTES", str(16 << 20))
    monkeypatch.setenv("FERRY_LINK", "tcp")
    monkeypatch.setenv("FERRY_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Autograd would otherwise start the driver of a GPU that these tests do not use.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def nodes() -> int:
    """A test that has a parameter of this name may choose 2, for a node for each rank."""
    return 1


@pytest.fixture
def on_two_ranks(tmp_path: Path, nodes: int) -> Callable[[Body], None]:
    """A decorator that runs a function of the rank at once."""

    def start(body: Body, rank: int) -> None:
        os.environ["FERRY_NODE_ID"] = str(rank % nodes)
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        body(rank)
        dist.barrier()

    def run(body: Body) -> None:
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=start, args=(body, rank), daemon=True) for rank in (0, 1)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0, 0]

    return run
