"""The subcommand, flags, variables and JSON fields that 0.2.0 has added."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from command import SMALL, check_fields, ferry, report

# `ferry balance` of 0.2.0 wrote the file, for `LOAD`.
PLACEMENT = Path(__file__).with_name("placement.json")
LOAD = [60, 10, 20, 10]

FILE_FLAGS = "--array --layer --layer-axis"
WORKLOAD_FLAGS = f"""{FILE_FLAGS} --balance --fp8-combine --return-path --link-rate --link-latency
    --layout --fused --weights --scales --round-once"""


@pytest.mark.parametrize(
    "command, flags",
    [
        ("run", WORKLOAD_FLAGS),
        ("bench", f"{WORKLOAD_FLAGS} --only --memory --max-rows --own-gpu --far-data"),
        ("balance", f"{FILE_FLAGS} --experts --counts --ranks --nodes --spare --placement"),
    ],
)
def test_a_command_has_its_flags(command: str, flags: str) -> None:
    assert set(flags.split()) <= set(re.findall(r"--[a-z0-9-]+", ferry(f"{command} --help").stdout))


# The values before --help are checked, and nothing is run.
@pytest.mark.parametrize(
    "flag, choices",
    [
        ("run --link", "libfabric model"),
        ("run --return-path", "direct rail node-sums"),
        ("run --layout", "per-rank per-expert"),
        ("run --scales", "row-major column-major"),
        ("bench --only", "layout dispatch,combine step split plan balance"),
        ("bench --memory", "lent caller"),
        ("bench --sweep", "layout scales fused weights round-once fused=off,on layout=per-expert"),
    ],
)
def test_a_flag_has_its_choices(flag: str, choices: str) -> None:
    assert ferry(f"{flag} unknown --help").returncode == 2
    for choice in choices.split():
        assert ferry(f"{flag} {choice} --help").returncode == 0, choice


@pytest.mark.parametrize(
    "flags, fields",
    [
        ("", {"layout": "per-rank", "fused": False, "weights": False, "round_once": False}),
        ("--layout per-expert --weights", {"layout": "per-expert", "fused": True, "weights": True}),
        ("--fused --round-once", {"fused": True, "round_once": True, "scales": "row-major"}),
        ("--dtype mxfp8 --scales column-major", {"dtype": "mxfp8", "scales": "column-major"}),
        ("--dtype nvfp4 --fp8-combine", {"dtype": "nvfp4", "fp8_combine": True}),
        ("--dtype mxfp4 --mode low-latency --balance 1", {"dtype": "mxfp4", "balance": 1}),
        ("--balance 2", {"balance": 2, "load_per_rank": list}),
        ("--nodes 2 --link tcp --mode low-latency --return-path rail", {"return_path": "rail"}),
        ("--nodes 2 --link model", {"modelled": {"gigabits_per_second": 400, "latency_us": 5}}),
    ],
)
def test_run(flags: str, fields: dict[str, object]) -> None:
    shape = "--ranks 2 --tokens 4 --hidden 256 --experts 4 --topk 2"
    check_fields(report(f"run {shape} {flags}"), fields | {"verified": True})


def test_run_takes_a_layer_of_an_array(tmp_path: Path) -> None:
    ids = np.array([[[0, 1], [2, 3]], [[0, 1], [3, 1]], [[0, 2], [3, -1]]])
    np.savez_compressed(tmp_path / "ids.npz", routed=ids, other=ids, num_experts=6, hidden=24)
    layer = "--array routed --layer 1 --layer-axis 1"
    result = report(f"run --ranks 2 --routing {tmp_path}/ids.npz {layer}")
    check_fields(result, {"array": "routed", "layer": 1, "layers": 2, "layer_axis": 1})
    check_fields(result, {"hidden": 24, "rows_per_expert": [0, 1, 1, 3, 0, 0]})

    with open(tmp_path / "ids.npy", "wb") as file:
        np.save(file, ids[:, 0])
        np.save(file, ids[:, 1])
    result = report(f"run --ranks 2 --routing {tmp_path}/ids.npy")
    check_fields(result, {"arrays": 2, "rows_per_expert": [3, 3, 2, 3]})


def test_bench_times_one_call() -> None:
    result = report(f"bench {SMALL} --fused --only dispatch --memory caller --max-rows 8")
    check_fields(result, {"max_rows": 8, "own_gpu": False, "far_data": False})
    check_fields(result["results"], [{"op": "dispatch", "memory": "caller", "us": float}])

    link = "--nodes 2 --link model --link-rate 200 --link-latency 3"
    result = report(f"bench {SMALL} {link} --only plan")
    check_fields(result["modelled"], {"gigabits_per_second": 200, "latency_us": 3})
    check_fields(result["results"], [{"op": "plan", "of_link": float}])


def test_balance_writes_a_placement_and_a_chart(tmp_path: Path) -> None:
    np.save(tmp_path / "load.npy", LOAD)
    outputs = f"--output {tmp_path}/placement.json --chart {tmp_path}/load.svg"
    result = report(f"balance {tmp_path}/load.npy --counts --ranks 2 {outputs}")
    before = {"load_per_rank": [70, 30], "hottest_rank": 1.4, "hottest_node": 1}
    check_fields(result, {"load": str, "experts": 4, "ranks": 2, "nodes": 1, "before": before})
    assert result["after"]["hottest_rank"] < 1.4
    written = {"format": "ferry-placement", "version": int, "experts": 4, "slots": result["slots"]}
    check_fields(json.loads((tmp_path / "placement.json").read_text()), written)
    assert "<svg" in (tmp_path / "load.svg").read_text()


def test_balance_reads_the_stored_placement(tmp_path: Path) -> None:
    np.save(tmp_path / "ids.npy", [[0, 3], [1, 2], [3, -1]])
    result = report(f"balance {tmp_path}/ids.npy --placement {PLACEMENT}")
    after = {"load_per_rank": [2, 3], "hottest_rank": 1.2, "hottest_node": 1}
    check_fields(result, {"experts": 4, "slots": [[0, 1, 2], [0, 2, 3]], "after": after})


def test_the_doctor_writes_a_file_without_the_secret(tmp_path: Path) -> None:
    path = tmp_path / "report.json"
    assert ferry(f"doctor --ranks 2 --report {path}", FERRY_SECRET="abacus").returncode == 0
    assert "FERRY_SECRET" in path.read_text() and "abacus" not in path.read_text()
    result = json.loads(path.read_text())
    step = {"command": str, "ended": True, "error": None, "log": str, "result": dict, "rates": list}
    check_fields(result, {"format": int, "variables": {"FERRY_DEVICE": "cpu"}, "steps": [step]})
    rate = {"op": str, "path": "memory", "gbps": float, "limit_gbps": float, "low": bool}
    check_fields([each for step in result["steps"] for each in step["rates"]], [rate])


# By the link that reads them.
CHECKED = {
    "tcp": "RETURN_PATH DEPENDENT_LAUNCH MEM_SYNC_DOMAIN MNNVL_ENABLE",
    "verbs": "PORTS_PER_RANK IB_ADAPTIVE_ROUTING IB_AR_THRESHOLD TOPO_FILE",
}


@pytest.mark.parametrize(
    "link, name", [(link, f"FERRY_{name}") for link in CHECKED for name in CHECKED[link].split()]
)
def test_a_variable_that_stops_the_run_is_named(link: str, name: str) -> None:
    process = ferry(f"run {SMALL} --mode low-latency --nodes 2 --link {link}", **{name: "a:b:c"})
    assert process.returncode == 1 and name in process.stderr


def test_good_values_are_accepted() -> None:
    off = {f"FERRY_{name}": "0" for name in ("DEPENDENT_LAUNCH", "MEM_SYNC_DOMAIN", "MNNVL_ENABLE")}
    arguments = f"run {SMALL} --mode low-latency --nodes 2 --link tcp"
    result = report(arguments, FERRY_RETURN_PATH="node-sums", **off)
    check_fields(result, {"verified": True, "return_path": "node-sums"})


@pytest.mark.parametrize("name", [b"IB_ECE_ENABLE", b"NET_GDR_C2C", b"P2P_LEVEL"])
def test_the_command_still_has_the_name_of_a_switch(name: bytes) -> None:
    """These have no effect without GPUs or adapters, so only their names can be looked for."""
    assert name in Path(os.environ["FERRY_PROGRAM"]).read_bytes()
