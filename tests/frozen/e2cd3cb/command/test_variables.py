"""The FERRY_* variables."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from command import SMALL, check_fields, ferry, report

# By the link that reads them.
CHECKED = {
    "tcp": "TIMEOUT ARENA_BYTES SOCKET_IFNAME SOCKET_FAMILY SOCKET_NTHREADS",
    "verbs": """IB_DISABLE IB_HCA IB_GID_INDEX IB_ADDR_FAMILY IB_ADDR_RANGE IB_ROCE_VERSION_NUM
        IB_SL IB_TC IB_TIMEOUT IB_RETRY_CNT IB_PKEY IB_PCI_RELAXED_ORDERING IB_QPS_PER_CONNECTION
        NET_GDR_LEVEL""",
}


@pytest.mark.parametrize(
    "link, name", [(link, f"FERRY_{name}") for link in CHECKED for name in CHECKED[link].split()]
)
def test_a_variable_that_stops_the_run_is_named(link: str, name: str) -> None:
    process = ferry(f"run {SMALL} --nodes 2 --link {link}", **{name: "a:b:c"})
    assert process.returncode == 1 and name in process.stderr


def test_good_values_are_accepted() -> None:
    variables = {
        "FERRY_LINK": "tcp",
        "FERRY_TIMEOUT": "60.5",
        "FERRY_ARENA_BYTES": "0",
        "FERRY_SOCKET_IFNAME": "lo",
        "FERRY_SOCKET_FAMILY": "AF_INET",
        "FERRY_SOCKET_NTHREADS": "1",
    }
    check_fields(report(f"run {SMALL} --nodes 2", **variables), {"verified": True, "link": "tcp"})


@pytest.mark.parametrize("name", ["FERRY_DEVICE", "FERRY_LINK"])
def test_an_unknown_choice_is_refused(name: str) -> None:
    process = ferry(f"run {SMALL} --nodes 2", **{name: "abacus"})
    assert process.returncode != 0 and "abacus" in process.stderr


def test_the_doctor_reports_that_gdrcopy_is_turned_off() -> None:
    result = report("doctor --ranks 2", FERRY_GDRCOPY_ENABLE="0")
    assert "FERRY_GDRCOPY_ENABLE=0" in json.dumps(result)


def test_the_command_still_has_the_name_of_the_switch_for_peer_access() -> None:
    """FERRY_P2P_DISABLE has no effect without GPUs, so only its name can be looked for."""
    assert b"P2P_DISABLE" in Path(os.environ["FERRY_PROGRAM"]).read_bytes()


def test_the_log_has_a_filter() -> None:
    arguments = f"run {SMALL} --nodes 2 --link tcp"
    assert "INFO" in ferry(arguments, FERRY_LOG="info").stderr
    assert "INFO" not in ferry(arguments).stderr


def test_launched_ranks_meet_at_the_rendezvous_with_the_secret() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    arguments = "run --tokens 4 --link tcp --json"

    def launch(rank: str, secret: str = "frozen") -> tuple[int, str, str]:
        variables = {"FERRY_RENDEZVOUS": address, "FERRY_SECRET": secret, "FERRY_NODE_ID": rank}
        process = ferry(arguments, RANK=rank, WORLD_SIZE="2", **variables)
        return process.returncode, process.stdout, process.stderr

    status, _, errors = launch("0", secret="")
    assert status == 1 and "FERRY_SECRET" in errors
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(launch, "01")
    assert (first[0], second[:2]) == (0, (0, "")), (first, second)
    check_fields(json.loads(first[1]), {"verified": True, "ranks": 2, "nodes": 2})
