"""A release works once it is installed, with nothing of the source tree in reach."""

import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

VERIFIED = "verified  every element equals the reference"


def run(*command: str | Path, cwd: Path) -> str:
    env = {"PATH": "/usr/bin:/bin", "FERRY_DEVICE": "cpu"}
    return subprocess.check_output(command, cwd=cwd, env=env, text=True)


@pytest.fixture(scope="module")
def installed(release: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A new environment that has torch, and then ferry-deep-ep with whatever that asks for."""
    prefix = tmp_path_factory.mktemp("environment")
    venv.create(prefix, symlinks=True, with_pip=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
    pip = [prefix / "bin/python", "-m", "pip"]
    run(*pip, "install", "--no-index", "--find-links", release, "ferry-deep-ep", cwd=prefix)
    return prefix


def test_the_release_is_three_files_and_their_checksums(release: Path, version: str) -> None:
    names = [
        f"ferry-{version}-linux-x86_64.tar.gz",
        f"ferry_deep_ep-{version}-py3-none-any.whl",
        f"ferry_ep-{version}-cp310-abi3-manylinux_2_28_x86_64.whl",
    ]
    assert sorted(path.name for path in release.iterdir()) == ["SHA256SUMS", *names]
    report = run("sha256sum", "--check", "SHA256SUMS", cwd=release)
    assert report.splitlines() == [f"{name}: OK" for name in names]


@pytest.mark.parametrize(
    ("distribution", "module", "others"),
    [("ferry_ep", "ferry_ep", []), ("ferry_deep_ep", "deep_ep", ["hybrid_ep_cpp.py"])],
)
def test_a_wheel_holds_only_its_own_typed_module(
    release: Path, distribution: str, module: str, others: list[str]
) -> None:
    (wheel,) = release.glob(f"{distribution}-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        members = archive.namelist()
    assert f"{module}/py.typed" in members
    assert [name for name in members if not name.startswith((module, f"{distribution}-"))] == others


def test_the_binaries_come_with_the_licences_of_their_crates(installed: Path) -> None:
    (file,) = installed.glob("lib/*/site-packages/ferry_ep-*.dist-info/licenses/LICENSE-CRATES")
    parts = file.read_text("utf-8").split("=" * 80)
    (of_loader,) = (part for part in parts if "\nlibloading 0.9" in part)
    assert "Permission to use, copy, modify, and/or distribute this software" in of_loader


def test_the_installed_modules_import(installed: Path, version: str) -> None:
    program = "import deep_ep, ferry_ep as f; print(f.__version__, f.__file__, deep_ep.__file__)"
    found, *files = run(installed / "bin/python", "-c", program, cwd=installed).split()
    assert found == version
    assert [Path(file).is_relative_to(installed) for file in files] == [True, True]


def test_the_installed_command_runs(installed: Path) -> None:
    assert VERIFIED in run(installed / "bin/ferry", "run", cwd=installed)


def test_the_tarball_s_command_runs(release: Path, version: str, tmp_path: Path) -> None:
    folder = f"ferry-{version}-linux-x86_64"
    run("tar", "-xzf", release / f"{folder}.tar.gz", cwd=tmp_path)
    assert VERIFIED in run(tmp_path / folder / "ferry", "run", cwd=tmp_path)
