"""Writes the licences of the vendored crates as one text, in which each wording stands once.

Usage: crate_licenses.py CRATES_STAMP OUTPUT
"""

import sys
from collections import defaultdict
from pathlib import Path

import tomllib

PREFACE = """\
Ferry is built with the Rust crates below, and its binaries hold code of some of them. They also
hold Rust's standard library, which is by the Rust Project's contributors, under MIT OR Apache-2.0.
"""
NAMES = ("licen", "unlicen", "copying", "copyright", "notice")


def texts_of(crate: Path, authors: list[str]) -> list[str]:
    files = [path for path in sorted(crate.iterdir()) if path.name.lower().startswith(NAMES)]
    texts = [path.read_text("utf-8", "replace").strip() for path in files if path.is_file()]
    return texts or ["\n".join(["The package has no licence file. Its authors:", *authors])]


def main(stamp: str, output: str) -> None:
    users: defaultdict[str, list[str]] = defaultdict(list)
    for crate in sorted((Path(stamp).resolve().parent / "vendor").iterdir()):
        package = tomllib.loads((crate / "Cargo.toml").read_text("utf-8"))["package"]
        for text in texts_of(crate, package.get("authors", [])):
            users[text].append(f"{package['name']} {package['version']}: {package['license']}")
    parts = ("\n".join(["=" * 80, *crates, "", text, ""]) for text, crates in users.items())
    Path(output).write_text("\n".join([PREFACE, *parts]), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
