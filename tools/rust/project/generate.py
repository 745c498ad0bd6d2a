"""Writes rust-project.json, from which rust-analyzer learns the crate graph.

Usage: generate.py CRATES_STAMP LIBRARIES REPORT
The last two are the outputs of @crates//:cargo_build (see build_crates.sh).
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

Json = dict[str, Any]


def describe_first_party(workspace: Path) -> list[Json]:
    """Runs the aspect over the workspace. A target that does not build is left out."""
    with tempfile.NamedTemporaryFile("r") as events:
        command = [
            os.environ.get("BAZEL", str(workspace / "tools/bazel")),
            "build",
            "--aspects=//tools/rust/project:aspect.bzl%crate_description",
            "--output_groups=crate_descriptions",
            f"--build_event_json_file={events.name}",
            "--keep_going",
            "--show_result=0",
            "//...",
        ]
        environment = os.environ | {"PATH": os.environ["CALLER_PATH"]}
        subprocess.run(command, cwd=workspace, env=environment, check=False)
        paths = {
            unquote(urlparse(file["uri"]).path)
            for event in map(json.loads, events)
            for file in event.get("namedSetOfFiles", {}).get("files", [])
            if file["name"].endswith(".crate.json")
        }
    if not paths:
        sys.exit("error: Bazel described no crate")
    return [json.loads(Path(path).read_text()) for path in sorted(paths)]


def feature_cfgs(features: list[str]) -> list[str]:
    return [f'feature="{feature}"' for feature in features]


def third_party_crates(
    vendor: Path, libraries: Path, report: Path
) -> tuple[dict[str, Json], dict[str, str]]:
    """Returns the crates by Cargo's id, and the ids of the direct dependencies by name."""
    metadata = json.loads((report / "metadata.json").read_text())
    packages = {package["id"]: package for package in metadata["packages"]}
    crates: dict[str, Json] = {}
    for node in metadata["resolve"]["nodes"]:
        package = packages[node["id"]]
        target = next(t for t in package["targets"] if {"lib", "rlib", "proc-macro"} & {*t["kind"]})
        crates[node["id"]] = {
            "display_name": target["name"],
            "root_module": target["src_path"].replace("/crates", str(vendor), 1),
            "edition": target["edition"],
            "deps": {
                dep["name"]: dep["pkg"]
                for dep in node["deps"]
                if any(use["kind"] is None for use in dep["dep_kinds"])
            },
            "cfg": feature_cfgs(node["features"]),
            "env": {
                "CARGO_PKG_VERSION": package["version"],
                "CARGO_PKG_VERSION_PATCH": package["version"].split(".")[2],
            },
            "is_proc_macro": "proc-macro" in target["kind"],
            "is_workspace_member": False,
        }

    for message in map(json.loads, (report / "messages.json").read_text().splitlines()):
        crate = crates.get(message.get("package_id"))
        if crate is None:
            continue
        if message["reason"] == "build-script-executed":
            out_dir = report / Path(message["out_dir"]).relative_to("/build/target/release")
            crate["cfg"] += message["cfgs"]
            crate["env"] |= dict(message["env"], OUT_DIR=str(out_dir))
            crate["source"] = source_folders(crate["root_module"], [out_dir])
        elif message["reason"] == "compiler-artifact" and "proc-macro" in message["target"]["kind"]:
            crate["proc_macro_dylib_path"] = str(libraries / Path(message["filenames"][0]).name)

    direct: dict[str, str] = crates.pop(metadata["resolve"]["root"])["deps"]
    return crates, direct


def source_folders(root_module: str, others: list[Path]) -> Json:
    """Lists where a crate's files are. rust-analyzer reads no file outside these folders."""
    folders = [Path(root_module).parent, *others]
    return {"include_dirs": [str(folder) for folder in folders], "exclude_dirs": []}


def first_party_crate(crate: Json, workspace: Path, execroot: Path, direct: dict[str, str]) -> Json:
    env = {
        name: value.replace("${pwd}/bazel-out", f"{execroot}/bazel-out").replace(
            "${pwd}", str(workspace)
        )
        for name, value in crate["env"].items()
    }
    root_module = str((execroot if crate["generated"] else workspace) / crate["root"])
    included = [Path(value).parent for value in env.values() if value.endswith(".rs")]
    return {
        "display_name": crate["name"],
        "root_module": root_module,
        "edition": crate["edition"],
        "deps": {name: label or direct[name] for name, label in crate["deps"].items()},
        "cfg": feature_cfgs(crate["features"]) + (["test"] if crate["test"] else []),
        "env": env,
        "is_proc_macro": False,
        "is_workspace_member": True,
        "source": source_folders(root_module, included),
    }


def main(crates_stamp: Path, libraries: Path, report: Path) -> None:
    workspace = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"])
    sysroot = Path(os.environ["TOOLCHAIN_STAMP"]).resolve().parent / "env"
    execroot = next(folder.parent for folder in report.parents if folder.name == "bazel-out")

    third_party, direct = third_party_crates(crates_stamp.parent / "vendor", libraries, report)
    # A library and its unit tests share their files. The tests come first so that an editor, which
    # picks one crate per file, sees the code under cfg(test) too.
    descriptions = sorted(describe_first_party(workspace), key=lambda crate: not crate["test"])
    crates = {
        crate["label"]: first_party_crate(crate, workspace, execroot, direct)
        for crate in descriptions
    } | third_party

    index = {key: position for position, key in enumerate(crates)}
    for crate in crates.values():
        crate["deps"] = [{"crate": index[key], "name": name} for name, key in crate["deps"].items()]

    project = {
        "sysroot": str(sysroot),
        "sysroot_src": str(sysroot / "lib/rustlib/src/rust/library"),
        "crates": list(crates.values()),
    }
    output = workspace / "rust-project.json"
    output.write_text(json.dumps(project, indent=2) + "\n")
    print(f"Wrote {len(crates)} crates to {output}")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
