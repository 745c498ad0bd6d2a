"""The benchmarks run, on small shapes, and find their outputs right."""

import os
import subprocess
import sys

import pytest

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def run(device, name, *arguments):
    variables = dict(FERRY_DEVICE=device, FERRY_TIMEOUT="60", PYTHONPATH=os.pathsep.join(sys.path))
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("device", DEVICES)
def test_every_row_of_the_elastic_benchmark(device):
    lines = run(device, "elastic", "--ranks=4", "--hidden=256", "--tokens=200")
    assert len(lines) == 2 + 26
    assert all(float(line.split()[-3]) > 0 for line in lines[2:])


@pytest.mark.parametrize("device", DEVICES)
def test_the_hosts_time_includes_a_serving_dispatch(device):
    assert any("ElasticBuffer.dispatch, expanded" in line for line in run(device, "host_time"))
