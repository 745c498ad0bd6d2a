"""The command's flags, and the routing files that it reads."""

import re
from pathlib import Path

import pytest
from command import SMALL, check_fields, ferry, report

ROUTING = Path(__file__).with_name("routing")

MACHINE_FLAGS = "--ranks --nodes --link --device --json"
WORKLOAD_FLAGS = "--routing --model --tokens --hidden --experts --topk --dtype --mode --sms"

# Hidden size, experts and top-k.
MODELS = {
    "deepseek-v3": (7168, 256, 8),
    "deepseek-v4-flash": (4096, 256, 6),
    "glm-4.5": (5120, 160, 8),
    "glm-4.5-air": (4096, 128, 8),
    "gpt-oss-20b": (2880, 32, 4),
    "gpt-oss-120b": (2880, 128, 4),
    "granite-1b": (1024, 32, 8),
    "granite-3b": (1536, 40, 8),
    "kimi-k2": (7168, 384, 8),
    "llama-4-maverick": (5120, 128, 1),
    "llama-4-scout": (5120, 16, 1),
    "mixtral-8x7b": (4096, 8, 2),
    "olmoe-1b-7b": (2048, 64, 8),
    "qwen3-30b": (2048, 128, 8),
    "qwen3-235b": (4096, 128, 8),
    "qwen3-next-80b": (2048, 512, 10),
}


@pytest.mark.parametrize(
    "command, flags",
    [
        ("run", f"{MACHINE_FLAGS} {WORKLOAD_FLAGS}"),
        ("bench", f"{MACHINE_FLAGS} {WORKLOAD_FLAGS} --sweep --chart"),
        ("doctor", MACHINE_FLAGS),
    ],
)
def test_a_command_has_its_flags(command: str, flags: str) -> None:
    assert set(flags.split()) <= set(re.findall(r"--[a-z-]+", ferry(f"{command} --help").stdout))


# The values before --help are checked, and nothing is run.
@pytest.mark.parametrize(
    "flag, choices",
    [
        ("run --link", "auto verbs tcp nvshmem"),
        ("run --device", "auto cuda cpu"),
        ("run --dtype", "bf16 fp8"),
        ("run --mode", "normal low-latency"),
        ("bench --sweep", "tokens ranks sms model tokens=1,2 ranks=2 sms=4,16 model=kimi-k2"),
    ],
)
def test_a_flag_has_its_choices(flag: str, choices: str) -> None:
    assert ferry(f"{flag} unknown --help").returncode == 2
    for choice in choices.split():
        assert ferry(f"{flag} {choice} --help").returncode == 0, choice


def test_the_version_is_printed() -> None:
    for flag in ("-V", "--version"):
        assert re.match(r"ferry \d+\.\d+\.\d+", ferry(flag).stdout)


def test_run_has_its_defaults() -> None:
    shape = {"ranks": 8, "nodes": 1, "tokens": 256, "hidden": 1024, "experts": 32, "topk": 8}
    check_fields(report("run"), shape | {"verified": True, "mode": "normal", "dtype": "bf16"})


def test_run_succeeds_without_json() -> None:
    process = ferry(f"run {SMALL} --sms 4")
    assert process.returncode == 0 and process.stdout


@pytest.mark.parametrize("model", MODELS)
def test_a_model_has_its_shape(model: str) -> None:
    result = report(f"run --model {model} --ranks 1 --tokens 1")
    assert (result["hidden"], result["experts"], result["topk"]) == MODELS[model]


# The `Recorder` of examples/granite.py wrote recorded.safetensors, from a tiny untrained model.
@pytest.mark.parametrize(
    "name, hidden, rows_per_expert",
    [
        ("recorded.safetensors", 16, [4, 7, 5, 4]),
        ("ids_only.safetensors", 1024, [3, 2, 2, 4]),
        ("bf16_weights.safetensors", 24, [3, 2, 2, 4, 0, 0]),
        ("int64.npy", 1024, [3, 2, 2, 4]),
        ("big_endian_fortran_int16.npy", 1024, [3, 2, 2, 4]),
        ("uint8.npy", 1024, [3, 2, 3, 4]),
    ],
)
def test_a_routing_file_is_read(name: str, hidden: int, rows_per_expert: list[int]) -> None:
    expected = {"verified": True, "topk": 2, "hidden": hidden, "rows_per_expert": rows_per_expert}
    check_fields(report(f"run --ranks 2 --routing {ROUTING / name}"), expected)
