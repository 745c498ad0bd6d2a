"""Lets pip build Ferry's wheels from a source tree, by asking Bazel for them (PEP 517)."""

import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

# A backend must lie inside the folder that pip builds, so deep_ep/ has a link to this file.
ROOT = Path(__file__).resolve().parents[2]

# pip sets these for the backend's sake. They would misdirect the pip that fetches NVCC.
PIP_ISOLATION = {"PYTHONPATH", "PIP_BUILD_TRACKER"}


@dataclass(frozen=True)
class Backend:
    """The hooks for the wheel that one Bazel target makes."""

    target: str

    class UnsupportedOperation(Exception):
        """Tells a front end to build the wheel straight from the source tree."""

    def build_wheel(
        self,
        wheel_directory: str,
        config_settings: object = None,
        metadata_directory: str | None = None,
    ) -> str:
        # pip deletes its clone afterwards, so no server and no outputs may stay behind for it.
        with tempfile.TemporaryDirectory(prefix="ferry-build-") as work:
            bazel = [str(ROOT / "tools/bazel"), "--batch", f"--output_base={work}/output"]
            subprocess.run(
                [*bazel, "build", f"--symlink_prefix={work}/", self.target],
                check=True,
                cwd=ROOT,
                env={key: value for key, value in os.environ.items() if key not in PIP_ISOLATION},
            )
            (wheel,) = Path(work, "bin/tools/release").glob("*.whl")
            shutil.copyfile(wheel, Path(wheel_directory, wheel.name))
            return wheel.name

    def build_sdist(self, sdist_directory: str, config_settings: object = None) -> NoReturn:
        raise self.UnsupportedOperation("Ferry has no source distribution; build from its Git tree")


ferry_ep = Backend("//tools/release:ferry_ep_wheel")
deep_ep = Backend("//tools/release:deep_ep_wheel")
