"""Serves steps while a rank is killed and replaced, and checks every result.

Run it with `python replace_a_rank.py`. It starts its own processes, and so plays the supervisor
that an engine has. The ranks take the GPUs in turn, or run on the CPU if there is none.
"""

import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
from multiprocessing.queues import Queue

import torch
import torch.distributed as dist

import ferry_ep

RANKS, EXPERTS, TOKENS, HIDDEN = 3, 6, 16, 64
VICTIM, FATAL_STEP, STEPS_AFTERWARDS = 0, 10, 10


def serve_step(group: ferry_ep.Group, step: int) -> None:
    """One layer, in which expert `e` multiplies by `e + 1`. A masked rank's experts add nothing."""
    random = torch.Generator().manual_seed(step * RANKS + group.rank)
    x = torch.randn(TOKENS, HIDDEN, generator=random).to(group.device)
    weights, ids = torch.rand(TOKENS, EXPERTS, generator=random).to(group.device).topk(2)
    arrived = group.dispatch(x, ids, weights, EXPERTS)
    gains = torch.tensor(group.local_experts(EXPERTS), device=group.device) + 1
    results = arrived.rows * gains.repeat_interleave(arrived.rows_per_expert)[:, None]
    y = group.combine(results, arrived.plan, arrived.weights)
    group.synchronize()
    is_lost = torch.isin(ids // (EXPERTS // RANKS), ids.new_tensor(group.masked))
    torch.testing.assert_close(y, x * (weights * (ids + 1) * ~is_lost).sum(1, keepdim=True))


def serve(group: ferry_ep.Group, invitations: "Queue[str]") -> None:
    """Serves until the group has been whole again for a while."""
    step = group.first_step
    last = step + STEPS_AFTERWARDS if step else sys.maxsize
    while step < last:
        if (group.rank, step, group.first_step) == (VICTIM, FATAL_STEP, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            serve_step(group, step)
            step += 1
            # This costs a barrier, and changes nothing until a new process is ready.
            if group.masked and (admitted := group.admit(step)):
                print(f"rank {group.rank} has admitted {admitted} before step {step}")
                last = step + STEPS_AFTERWARDS
        except ferry_ep.errors.PeerError as error:
            step = group.recover(step)
            print(f"rank {group.rank} goes on without {group.masked} from step {step}: {error}")
            if group.rank == next(rank for rank in itertools.count() if rank not in group.masked):
                invitations.put(group.invite(VICTIM))
    print(f"rank {group.rank} has checked every step from {group.first_step} to {last - 1}")
    group.close()


def run(rank: int, rendezvous: str, is_new: bool, invitations: "Queue[str]") -> None:
    """`rendezvous` is an invitation for a new process, and otherwise torch's `init_method`."""
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    if not is_new:
        dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    serve(ferry_ep.Group(rendezvous if is_new else None, masking=True), invitations)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    invitations: Queue[str] = context.Queue()

    def start(rank: int, rendezvous: str, is_new: bool) -> multiprocessing.process.BaseProcess:
        process = context.Process(target=run, args=(rank, rendezvous, is_new, invitations))
        process.start()
        return process

    with tempfile.TemporaryDirectory() as folder:
        processes = [start(rank, f"file://{folder}/store", False) for rank in range(RANKS)]
        processes[VICTIM].join()
        if processes[VICTIM].exitcode != -signal.SIGKILL:
            sys.exit(f"rank {VICTIM} has ended before its time")
        processes[VICTIM] = start(VICTIM, invitations.get(timeout=60), True)
        for process in processes:
            process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
