"""Writes a .tar.gz whose bytes depend only on the names and contents of its members.

Usage: archive.py MANIFEST OUTPUT
MANIFEST is JSON: `root` is the top folder's name, `files` maps a path under it to the file or
folder to put there, and `links` maps a path under it to the target of a symbolic link.
"""

import gzip
import json
import sys
import tarfile
from pathlib import Path


def add(archive: tarfile.TarFile, name: str, source: Path) -> None:
    if source.is_dir():
        for child in sorted(source.iterdir()):
            add(archive, f"{name}/{child.name}", child)
        return
    # A new TarInfo has no owner and no time.
    member = tarfile.TarInfo(name)
    status = source.stat()
    member.size = status.st_size
    member.mode = 0o755 if status.st_mode & 0o100 else 0o644
    with source.open("rb") as contents:
        archive.addfile(member, contents)


def main(manifest_path: str, output: str) -> None:
    manifest = json.loads(Path(manifest_path).read_text())
    root = manifest["root"]
    with (
        open(output, "wb") as file,
        gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for name, source in sorted(manifest["files"].items()):
            add(archive, f"{root}/{name}", Path(source))
        for name, target in sorted(manifest["links"].items()):
            link = tarfile.TarInfo(f"{root}/{name}")
            link.type = tarfile.SYMTYPE
            link.linkname = target
            archive.addfile(link)


if __name__ == "__main__":
    main(*sys.argv[1:])
