import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_a_child_process_imports_from_any_folder(tmp_path: Path) -> None:
    command = [sys.executable, "-c", "import sample; print(sample.AREA)"]
    assert subprocess.check_output(command, cwd=tmp_path) == b"7\n"


def test_a_program_runs_from_its_rootpath() -> None:
    assert subprocess.check_output([os.environ["PROGRAM"]]) == b"7\n"


@pytest.mark.gpu
def test_marked_cases_get_enough_hardware_queues() -> None:
    assert os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] == "32"
