"""Runs the Python in the README and the tutorial, as those pages tell their reader to."""

import re
import shlex
import subprocess
import sys
from pathlib import Path


def blocks(page: str, language: str) -> list[str]:
    """The contents of the page's fenced blocks in that language."""
    return re.findall(rf"^```{language}\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)


def run(page: str, program: str, folder: Path) -> str:
    """Runs `program` with the page's first torchrun command, and returns what it prints."""
    command = re.search(r"torchrun (--.*? (\w+\.py))", page)
    assert command, "the page does not say how to run its code"
    (folder / command[2]).write_text(program)
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    return subprocess.check_output([*torchrun, *shlex.split(command[1])], cwd=folder, text=True)


def test_the_readme_example_passes_its_own_check_on_both_ranks(tmp_path: Path) -> None:
    page = Path("README.md").read_text()
    (example,) = blocks(page, "python")
    report = "import os; os.write(1, f'{group.rank}:{torch.allclose(y, 2 * x)}\\n'.encode())\n"
    assert sorted(run(page, example + report, tmp_path).split()) == ["0:True", "1:True"]


def test_the_tutorial_prints_the_tables_on_its_page(tmp_path: Path) -> None:
    page = Path("docs/tutorial.md").read_text()
    tables = blocks(page, "text")
    assert tables
    printed = run(page, "\n".join(blocks(page, "python")), tmp_path)
    assert printed.splitlines() == "".join(tables).splitlines()
