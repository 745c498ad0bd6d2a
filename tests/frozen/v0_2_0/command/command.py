"""Starting the `ferry` command, which is at `FERRY_PROGRAM`, on the CPU executor."""

import json
import os
import subprocess
from typing import Any

SMALL = "--ranks 2 --tokens 4 --hidden 16 --experts 4 --topk 2"


def ferry(arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    """The command sees no variables but these."""
    command = [os.environ["FERRY_PROGRAM"], *arguments.split()]
    variables = {"FERRY_DEVICE": "cpu", "FERRY_TIMEOUT": "60"} | variables
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def report(arguments: str, **variables: str) -> Any:
    process = ferry(f"{arguments} --json", **variables)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def check_fields(value: Any, expected: Any, path: str = "the report") -> None:
    """Compares JSON with a pattern, in which an object names only the fields that it needs.

    A type, or a union of types, stands for any value of it. A list of one object is the pattern
    for every element of a list that is not empty.
    """
    if isinstance(expected, dict):
        for name, pattern in expected.items():
            assert name in value, f"{path} has no {name}"
            check_fields(value[name], pattern, f"{path}.{name}")
    elif isinstance(expected, list) and isinstance(expected[0], dict):
        assert isinstance(value, list) and value, f"{path} is {value!r}"
        for element in value:
            check_fields(element, expected[0], f"{path}[]")
    elif isinstance(expected, type | type(int | str)):
        assert isinstance(value, expected), f"{path} is {value!r}, not of {expected}"
    else:
        assert value == expected, f"{path} is {value!r}, not {expected!r}"
