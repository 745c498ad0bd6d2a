"""The fields of the reports that `run`, `bench` and `doctor` print with --json."""

from pathlib import Path

import pytest
from command import SMALL, check_fields, report

TWO_NODES = "--nodes 2 --link tcp"

SETTINGS = {
    "device": "cpu",
    "device_name": str,
    "gpus": 0,
    "sms": None,
    "routing": "uniform",
    "ranks": 2,
    "tokens": 4,
    "hidden": 16,
    "experts": 4,
    "topk": 2,
    "wire_rows": int,
}
TIME = {"us": float, "gbps": float}
CALLS = [TIME | {"op": str, "memory": str, "wire_gbps": float, "roofline": float}]
BENCH = SETTINGS | {
    "copy_gbps": float,
    "results": CALLS,
    "socket": {"stream_gbps": float, "one_way_us": float},
}


def names(calls: list[dict[str, str]]) -> set[str]:
    return {f"{call['op']}/{call['memory']}" for call in calls}


@pytest.mark.parametrize(
    "mode, dtype, nodes, link", [("normal", "bf16", 1, None), ("low-latency", "fp8", 2, "tcp")]
)
def test_run(mode: str, dtype: str, nodes: int, link: str | None) -> None:
    result = report(f"run {SMALL} --mode {mode} --dtype {dtype} --nodes {nodes} --link tcp")
    check_fields(result, SETTINGS | {"mode": mode, "dtype": dtype, "nodes": nodes, "link": link})
    check_fields(result, {"verified": True, "dispatch": TIME, "combine": TIME})
    assert (len(result["rows_per_rank"]), len(result["rows_per_expert"])) == (2, 4)
    assert sum(result["rows_per_expert"]) == 2 * 4 * 2


def test_bench_in_normal_mode_as_a_sweep_with_a_chart(tmp_path: Path) -> None:
    shape, chart = "--ranks 2 --hidden 16 --experts 4 --topk 2", tmp_path / "chart.svg"
    result = report(f"bench {shape} {TWO_NODES} --sweep tokens=4 --chart {chart}")
    check_fields(result, BENCH | {"mode": "normal", "dtype": "bf16", "link": "tcp", "tenth": CALLS})
    assert names(result["results"]) >= {
        "layout/caller",
        "dispatch/lent",
        "dispatch/caller",
        "combine/lent",
        "combine/caller",
    }
    assert "<svg" in chart.read_text()


def test_bench_in_low_latency_mode() -> None:
    result = report(f"bench {SMALL} {TWO_NODES} --mode low-latency")
    check_fields(result, BENCH | {"mode": "low-latency", "nodes": 2, "steps": CALLS})
    check_fields(result["dispatch_alone"], {"us": float, "after_idle_us": float})
    assert names(result["steps"]) >= {"step/lent", "step/caller", "split/caller"}


def test_doctor() -> None:
    result, choice = report(f"doctor --ranks 2 {TWO_NODES}"), {"value": str | None, "why": str}
    choices = ("device", "peer_access", "port", "gid", "wire_memory", "tcp_address")
    finding = {"status": str, "topic": str, "detail": str, "advice": str | None, "ranks": list}
    pair = {"link": str, "ranks": [0, 1], "status": str, "detail": str | None, "gbps": list | None}
    expected = {
        "link": choice | {"value": "tcp"},
        "ranks": [{"rank": int, "node": int, "host": str} | dict.fromkeys(choices, choice)],
        "findings": [finding],
        "pairs": [pair],
    }
    check_fields(result, expected)
    for judged in (result, *result["findings"], *result["pairs"]):
        assert judged["status"] in ("ok", "warning")
    topics = {finding["topic"] for finding in result["findings"]}
    assert topics >= {"verbs", "memlock", "gpudirect", "gdrcopy", "nvshmem", "ibgda"}
