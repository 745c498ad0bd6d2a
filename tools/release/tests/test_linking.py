"""The wheel's binaries load on any manylinux_2_28 machine.

Above all they need no libibverbs, CUDA, NVSHMEM, libpython or torch to do so.
"""

import re
import subprocess
import zipfile
from pathlib import Path

import pytest

SYSTEM_LIBRARIES = {
    "ld-linux-x86-64.so.2",
    "libc.so.6",
    "libdl.so.2",
    "libgcc_s.so.1",
    "libm.so.6",
    "libpthread.so.0",
    "librt.so.1",
    "libutil.so.1",
}


@pytest.fixture(params=["/_native.abi3.so", "/scripts/ferry"], ids=["extension", "command"])
def binary(request: pytest.FixtureRequest, release: Path, tmp_path: Path) -> str:
    (wheel,) = release.glob("ferry_ep-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        (member,) = [name for name in archive.namelist() if name.endswith(request.param)]
        return archive.extract(member, tmp_path)


def binutils(program: str, *arguments: str) -> str:
    return subprocess.check_output([f"x86_64-conda-linux-gnu-{program}", *arguments], text=True)


def test_only_system_libraries_are_needed(binary: str) -> None:
    section = binutils("readelf", "--dynamic", binary)
    needed = set(re.findall(r"\(NEEDED\).*\[(.*)\]", section))
    assert "libc.so.6" in needed
    assert needed <= SYSTEM_LIBRARIES
    assert not re.search(r"\((RPATH|RUNPATH)\)", section)


def test_symbols_come_from_the_system_or_from_python(binary: str) -> None:
    """A shared object can also need a library by leaving its symbols undefined."""
    listing = binutils("nm", "--dynamic", "--undefined-only", binary)
    required = re.findall(r" U (\S+)", listing)
    assert required
    assert [name for name in required if not re.search(r"^_?Py|@(GLIBC|GCC)_", name)] == []


def test_glibc_2_28_is_enough(binary: str) -> None:
    minors = re.findall(r"GLIBC_2\.(\d+)", binutils("readelf", "--version-info", binary))
    assert max(map(int, minors)) <= 28
