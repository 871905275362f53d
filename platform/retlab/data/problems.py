"""What is wrong with a data set, one row at a time."""

from __future__ import annotations

from typing import NamedTuple


class Problem(NamedTuple):
    path: str
    problem: str
    detail: str
