"""A module that only `imports` makes reachable."""

AREA = 7
