"""The packages import, here and in the processes that torchrun starts."""

import re
import subprocess
import sys
from pathlib import Path

import ferry_ep

RANK_PROGRAM = """
import os, pathlib, sys
import torch, torch.distributed as dist
import deep_ep, ferry_ep

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
pathlib.Path(sys.argv[1], os.environ["RANK"]).write_text(f"{ferry_ep.__version__} {total}")
dist.destroy_process_group()
"""


def test_the_version_is_a_release_number() -> None:
    assert re.fullmatch(r"\d+\.\d+\.\d+", ferry_ep.__version__)
    assert ferry_ep.__version__ != "0.0.0"


def test_ranks_under_torchrun_import_the_packages(tmp_path: Path) -> None:
    program = tmp_path / "rank.py"
    program.write_text(RANK_PROGRAM)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, program, tmp_path], check=True, cwd=tmp_path)
    for rank in "01":
        assert (tmp_path / rank).read_text() == f"{ferry_ep.__version__} 3"
