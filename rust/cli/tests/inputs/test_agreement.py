"""Processes of one job that were started with different files or flags."""

import re

import numpy as np
import pytest
from launch import job

SMALL = "--tokens 4 --hidden 16"


def common_error(ranks):
    assert [rank.returncode for rank in ranks] == [1] * len(ranks), ranks
    (error,) = {rank.stderr for rank in ranks}
    return error


@pytest.mark.parametrize(
    "usual, odd, difference",
    [
        ("run --tokens 4", "run --tokens 8", "--tokens: rank 0 has 4, rank 2 has 8"),
        ("bench --tokens 4", "bench", "--tokens: rank 0 has 4, rank 2 has 2048"),
        ("run", "run --hidden 64", "--hidden: rank 0 has 1024, rank 2 has 64"),
        ("run --experts 8", "run --experts 9", "--experts: rank 0 has 8, rank 2 has 9"),
        ("run --topk 2", "run --topk 3", "--topk: rank 0 has 2, rank 2 has 3"),
        ("run", "run --dtype fp8", "--dtype: rank 0 has BF16, rank 2 has FP8"),
        ("run", "run --weights", "--weights: rank 0 has it off, rank 2 has it on"),
        ("run", "run --nodes 3", "--nodes: rank 0 has none, rank 2 has 3"),
        ("run", "run --link auto", "--link: rank 0 has tcp, rank 2 has auto"),
        ("bench", "bench --only combine", "--only: rank 0 has none, rank 2 has combine"),
        (
            f"run {SMALL}",
            f"run {SMALL} --mode low-latency",
            "--mode: rank 0 has normal, rank 2 has low-latency",
        ),
        (
            f"run {SMALL} --topk 2",
            f"bench {SMALL} --topk 2",
            "the command: rank 0 has run, rank 2 has bench",
        ),
        (
            "bench --sweep tokens=1,2",
            "bench --sweep tokens=1",
            "--sweep: rank 0 has tokens 1, tokens 2, rank 2 has tokens 1",
        ),
    ],
)
def test_a_flag_that_differs_is_named_on_every_rank(usual, odd, difference):
    assert common_error(job(usual, usual, odd)).endswith(f"ranks disagree on {difference}\n")


@pytest.mark.parametrize("command", ["run", "bench --only layout"])
def test_routing_files_are_compared_by_their_contents(command):
    ids = np.random.default_rng(0).integers(0, 8, (40, 2))
    np.save("a.npy", ids)
    np.savez_compressed("same.npz", ids.astype(np.uint8))
    ids[39, 1] = -1
    np.save("b.npy", ids)
    line = f"{command} --hidden 8 --routing"
    assert [rank.returncode for rank in job(f"{line} a.npy", f"{line} same.npz")] == [0, 0]
    file = r"(\w\.npy) \(40 tokens with the hash (\w+)\)"
    error = common_error(job(f"{line} a.npy", f"{line} b.npy"))
    words = f"error: ranks disagree on the routing: rank 0 has {file}, rank 1 has {file}\n"
    first, first_hash, second, second_hash = re.fullmatch(words, error).groups()
    assert (first, second) == ("a.npy", "b.npy") and first_hash != second_hash


def test_flags_that_come_to_the_same_agree():
    ranks = job(f"run {SMALL} --model mixtral-8x7b --json", f"run {SMALL} --experts 8 --topk 2")
    assert [rank.returncode for rank in ranks] == [0, 0], ranks


@pytest.mark.parametrize(
    "command, flags, cause",
    [
        ("run", "--routing absent", "absent: No such file"),
        ("run", "--ranks 5", "--ranks is 5, but the launcher has started 2"),
        ("bench", "--sms 2 --sweep sms", "--sweep sms is for an option that is set already"),
    ],
)
def test_a_rank_that_cannot_start_tells_the_others_why(command, flags, cause):
    healthy, odd = job(command, f"{command} {flags}")
    assert odd.returncode == 1 and odd.stderr.startswith(f"error: {cause}")
    assert healthy.returncode == 1
    assert re.match(f"error: rank 1 on .* cannot start: {cause}", healthy.stderr)


@pytest.mark.parametrize(
    "flags, difference",
    [
        ("--link auto", "the link is auto, and rank 0 has tcp"),
        ("--nodes 2", "--nodes is 2, and rank 0 has none"),
    ],
)
def test_the_doctor_names_a_difference_on_every_rank(flags, difference):
    error = common_error(job("doctor", f"doctor {flags}"))
    assert error == f"error: 1 check failed; on rank 1, {difference}\n"
