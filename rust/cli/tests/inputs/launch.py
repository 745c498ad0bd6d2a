"""Starting the `ferry` command, which is at `FERRY_PROGRAM`, on the CPU executor."""

import json
import os
import resource
import shlex
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

PROGRAM = os.path.abspath(os.environ["FERRY_PROGRAM"])
VARIABLES = {"FERRY_DEVICE": "cpu", "FERRY_LINK": "tcp", "FERRY_TIMEOUT": "60"}


def ferry(arguments, limits=None, stdout=subprocess.PIPE, **variables):
    """`limits` maps resources to their values. The command sees no other variables."""

    def set_limits():
        for which, value in limits.items():
            resource.setrlimit(which, (value, value))

    return subprocess.run(
        [PROGRAM, *shlex.split(arguments)],
        env=VARIABLES | variables,
        preexec_fn=set_limits if limits else None,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        timeout=50,
    )


def report(arguments):
    """Also returns what went to standard error."""
    process = ferry(f"{arguments} --json")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout), process.stderr


def refusal(arguments, **options):
    process = ferry(arguments, **options)
    assert process.returncode == 1 and not process.stdout, process
    return process.stderr


def job(*arguments):
    """Runs a process for each command line, as the ranks of one torchrun."""
    count, name = str(len(arguments)), uuid.uuid4().hex
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "TORCHELASTIC_RUN_ID": name}

    def rank(index):
        return ferry(arguments[index], RANK=str(index), LOCAL_RANK=str(index), **shared)

    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(rank, range(len(arguments))))
