"""Runs a test's body on every rank of a job, whose processes serve one test after another."""

import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from ferry_ep._rank import Rank

TIMEOUT = 240

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["torch", "deep_ep", "ranks"])


@dataclass(frozen=True)
class Site:
    """Where a test runs: the device, and each rank's node."""

    device: str
    nodes: tuple

    @property
    def ranks(self):
        return len(self.nodes)

    @property
    def rank(self):
        return dist.get_rank()

    @property
    def group(self):
        return dist.group.WORLD

    def put(self, *tensors):
        moved = [tensor.to(self.device, copy=True) for tensor in tensors]
        return moved[0] if len(moved) == 1 else tuple(moved)


SITES = {
    "cpu": Site("cpu", (0, 0, 0, 0)),
    "cpu_nodes": Site("cpu", (0, 0, 1, 1)),
    "cpu_pair": Site("cpu", (0, 0)),
    "cpu_ten": Site("cpu", (0,) * 7 + (1,) * 3),
    "cuda": Site("cuda", (0, 0, 0, 0)),
    "cuda_nodes": Site("cuda", (0, 0, 1, 1)),
    "cuda_pair": Site("cuda", (0, 0)),
}
EVERYWHERE = ("cpu", "cpu_nodes", "cuda", "cuda_nodes")
PAIRS = ("cpu_pair", "cuda_pair")


def poison_outputs():
    """Fills every tensor that Ferry allocates for a result, so that a stale one cannot pass."""

    def poisoned(make):
        def wrapper(*arguments):
            tensor = make(*arguments)
            if tensor is not None:
                tensor.untyped_storage().fill_(0xA5)
            return tensor

        return wrapper

    join, Rank.lend = Rank.__init__, poisoned(Rank.lend)

    def join_and_poison(self, *arguments, **keywords):
        join(self, *arguments, **keywords)
        self.allocate = poisoned(self.allocate)

    Rank.__init__ = join_and_poison


def serve(site, rank, store, pipe):
    os.environ.update(FERRY_DEVICE=site.device, FERRY_NODE_ID=str(site.nodes[rank]))
    os.environ.update(FERRY_LINK="tcp", FERRY_TIMEOUT="60", FERRY_ARENA_BYTES=str(64 << 20))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=site.ranks)
    poison_outputs()
    while True:
        module, name, arguments = pipe.recv()
        try:
            getattr(importlib.import_module(module), name).__wrapped__(site, **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class Job:
    def __init__(self, site):
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(site.ranks):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=serve, args=(site, rank, f"{self.folder.name}/store", theirs)
            )
            process.start()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, *call):
        """Returns the failures. After the first, the other ranks have a moment to add theirs."""
        for pipe in self.pipes:
            pipe.send(call)
        waiting, failures = set(self.pipes), []
        while waiting and (ready := wait(waiting, 1 if failures else TIMEOUT)):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failures += filter(None, [pipe.recv()])
                except EOFError:
                    failures.append(f"rank {self.pipes.index(pipe)} has died")
        return failures or [f"rank {self.pipes.index(pipe)} hangs" for pipe in waiting]

    def end(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


jobs = {}


def end_jobs():
    while jobs:
        jobs.popitem()[1].end()


def on_ranks(*names):
    """The test's first parameter is the `Site`."""

    def decorate(body):
        @functools.wraps(body)
        def test(site, **arguments):
            if site not in jobs:
                jobs[site] = Job(SITES[site])
            failures = jobs[site].run(body.__module__, body.__name__, arguments)
            if failures:
                jobs.pop(site).end()
                pytest.fail("\n".join(failures[:2]), pytrace=False)

        assert next(iter(inspect.signature(body).parameters)) == "site"
        marks = {"cpu": [], "cuda": [pytest.mark.gpu]}
        sites = [pytest.param(name, marks=marks[SITES[name].device]) for name in names]
        return pytest.mark.parametrize("site", sites)(test)

    return decorate
