"""Fails if any of the given reports of `ptxas --verbose` shows a function that spills registers."""

import re
import sys
from pathlib import Path

PROPERTIES = re.compile(
    r"Function properties for (?P<function>\S+)\s+\d+ bytes stack frame, "
    r"(?P<stores>\d+) bytes spill stores, (?P<loads>\d+) bytes spill loads"
)


def problems(report: Path) -> list[str]:
    functions = PROPERTIES.findall(report.read_text())
    # A report in a form that the pattern misses must not pass as one without spills.
    if not functions:
        return [f"{report}: found no function in the report"]
    return [
        f"{report}: {function} spills registers ({stores} bytes stored, {loads} loaded)"
        for function, stores, loads in functions
        if int(stores) or int(loads)
    ]


if __name__ == "__main__":
    found = [problem for report in sys.argv[1:] for problem in problems(Path(report))]
    sys.exit("\n".join(found) or None)
