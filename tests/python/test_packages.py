"""The packages under torchrun, on a machine with no compiler and nowhere to write."""

import os
import re
import subprocess
import sys

import pytest

import ferry_ep

RANK_PROGRAM = """
import os, sys
import torch, torch.distributed as dist
import deep_ep, ferry_ep

assert not torch.cuda.is_initialized()
dist.init_process_group("gloo")
os.environ.update(PATH="", HOME="/nonexistent", TMPDIR="/nonexistent")
group = ferry_ep.Group()
x, ids = torch.full((1, 1), group.rank + 1.0), torch.tensor([[0, 1]])
arrived = group.dispatch(x.to(group.device), ids.to(group.device), ids.float().to(group.device), 2)
total = group.combine(arrived.rows, arrived.plan)
os.write(1, f"{group.rank}:{total.device.type}:{total.item()}\\n".encode())
"""


def test_the_version_is_a_release_number():
    assert re.fullmatch(r"\d+\.\d+\.\d+", ferry_ep.__version__)
    assert ferry_ep.__version__ != "0.0.0"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ranks_run_and_exit_without_closing(device, tmp_path):
    (tmp_path / "rank.py").write_text(RANK_PROGRAM)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {"FERRY_DEVICE": device}
    output = subprocess.check_output(
        [*torchrun, "rank.py"], cwd=tmp_path, env=environment, text=True
    )
    assert sorted(output.split()) == [f"0:{device}:2.0", f"1:{device}:4.0"]
    assert os.listdir(tmp_path) == ["rank.py"]
