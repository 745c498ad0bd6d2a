"""Jobs that do not fit the memory, a stated limit or a `ulimit`."""

import os
import re
import subprocess
from pathlib import Path
from resource import RLIMIT_AS, RLIMIT_DATA, RLIMIT_FSIZE, RLIMIT_NOFILE

import pytest
from launch import PROGRAM, VARIABLES, ferry, job, refusal

SMALL = "--ranks 2 --tokens 4 --hidden 16"
NEEDS = r"needs (\d+) bytes of memory, and (.*) has (\d+) available"


def measure(arguments):
    """The exit status, standard error, and the peak of the bytes in memory."""
    # A child starts with its parent's peak, and that of a shell is small.
    script = '"$0" "$@" >/dev/null & echo $!'
    shell = subprocess.Popen(
        ["/bin/sh", "-c", f"{script}; wait $!", PROGRAM, *arguments.split()],
        env=VARIABLES | {"FERRY_LOG": "ferry_cli=debug"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    status, peak = Path(f"/proc/{int(shell.stdout.readline())}/status"), 0
    while shell.poll() is None:
        try:
            found = re.search(r"VmHWM:\s*(\d+)", status.read_text())
            peak = int(found[1]) << 10 if found else peak
            shell.wait(0.005)
        except (OSError, subprocess.TimeoutExpired):
            pass
    return shell.returncode, shell.communicate()[1], peak


@pytest.mark.parametrize(
    "arguments",
    [
        "run --tokens 8000000 --hidden 65536",
        "run --tokens 8000000 --ranks 64 --model deepseek-v3 --layout per-expert",
        "run --ranks 1024 --nodes 512 --tokens 4096 --hidden 65536",
        "run --mode low-latency --ranks 64 --tokens 65536 --model kimi-k2",
        "run --mode low-latency --ranks 1024 --tokens 65536 --hidden 16777216 --experts 4096",
        "bench --tokens 8000000 --ranks 64",
        "bench --mode low-latency --tokens 65536 --ranks 64",
    ],
)
def test_a_shape_that_cannot_fit_is_refused_before_it_takes_memory(arguments):
    status, errors, peak = measure(arguments)
    needed, _, available = re.search(f"error: this shape {NEEDS}", errors).groups()
    assert status == 1 and int(needed) > int(available) and peak < 100e6


@pytest.mark.parametrize(
    "arguments",
    [
        "run --ranks 2 --tokens 2048 --hidden 4096",
        "run --ranks 2 --tokens 512 --hidden 4096 --layout per-expert --dtype fp8",
        "run --ranks 2 --tokens 64 --mode low-latency --experts 256 --hidden 4096",
        "run --ranks 16 --nodes 8 --tokens 1 --hidden 16",
        "bench --ranks 1 --tokens 512 --mode low-latency --only combine --hidden 8192 --experts 16",
    ],
)
def test_the_estimate_is_a_little_below_what_a_job_takes(arguments):
    status, errors, peak = measure(arguments)
    assert status == 0, errors
    estimate = int(re.search(f"this shape {NEEDS}", errors)[1])
    # The program itself, its stacks and its short-lived buffers are not counted.
    assert 0.8 * peak - 80e6 < estimate <= peak


def test_the_processes_of_a_host_are_added_up():
    line = "run --tokens 1000000 --hidden 1048576"
    alone = int(re.search(NEEDS, refusal(f"{line} --ranks 2"))[1])
    (error,) = {rank.stderr for rank in job(line, line)}
    # The second process has a copy of its own of both ranks' rows, ids and weights.
    copy = 2 * 1000000 * (2 * 1048576 + 12 * 8)
    assert int(re.search(NEEDS, error)[1]) == pytest.approx(alone + copy, rel=1e-3)


def test_a_file_that_cannot_fit_is_not_read():
    Path("sparse").touch()
    os.truncate("sparse", 1 << 43)
    assert "sparse: reading it needs 8796093022208 bytes" in refusal("run --routing sparse")


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("run --mode low-latency --tokens 8000000", "is 8000000, but must be from 1 to 65536"),
        ("bench --mode low-latency --tokens 65537", "is 65537, but must be from 1 to 65536"),
        (
            "run --ranks 512 --tokens 8000000 --hidden 1 --experts 1",
            "a rank would receive about 4096000000 rows, but a call has at most 2147483646",
        ),
        ("bench --fused --max-rows 2147483647", "but a call has at most 2147483646"),
        ("run --tokens 8000000 --nodes 9 --ranks 8", "9 nodes need at least 9 ranks"),
    ],
)
def test_a_shape_past_a_stated_limit_is_refused_before_it_takes_memory(arguments, cause):
    status, errors, peak = measure(arguments)
    assert status == 1 and cause in errors and peak < 100e6


@pytest.mark.parametrize(
    "arguments, limits, words",
    [
        (f"run {SMALL}", {RLIMIT_FSIZE: 1 << 20}, "`ulimit -f` limits this process's files to"),
        (f"bench {SMALL}", {RLIMIT_FSIZE: 0}, "`ulimit -f` limits this process's files to"),
        ("run", {RLIMIT_AS: 300 << 20}, "whose address space `ulimit -v` limits, has"),
        # Either a tensor or the command's own heap may be the first to be refused.
        ("run --tokens 1024", {RLIMIT_DATA: 100 << 20}, "`ulimit -d`"),
        ("run --tokens 40000", {RLIMIT_DATA: 60 << 20}, "`ulimit -d` allows"),
        ("run --ranks 32 --tokens 1", {RLIMIT_DATA: 30 << 20}, "`ulimit -d` allows"),
        ("doctor --ranks 32", {RLIMIT_AS: 60 << 20}, "`ulimit -v`"),
        ("run --tokens 1", {RLIMIT_NOFILE: 8}, "`ulimit -n`"),
        ("run --tokens 1 --nodes 4", {RLIMIT_NOFILE: 40}, "`ulimit -n`"),
    ],
)
def test_a_ulimit_is_named_with_its_value(arguments, limits, words):
    process = ferry(arguments, limits)
    (value,) = limits.values()
    assert process.returncode == 1 and words in process.stderr, process.stderr
    assert f" {value} " in process.stderr


def test_a_report_past_the_limit_on_files_is_an_error():
    with open("report", "w") as file:
        errors = refusal("doctor", limits={RLIMIT_FSIZE: 10}, stdout=file)
    assert "cannot write the report" in errors and "`ulimit -f` allows 10 bytes" in errors


def test_a_job_runs_under_limits_that_it_fits():
    limits = {RLIMIT_FSIZE: 64 << 20, RLIMIT_AS: 2 << 30, RLIMIT_DATA: 256 << 20, RLIMIT_NOFILE: 32}
    assert ferry(f"run {SMALL}", limits).returncode == 0
