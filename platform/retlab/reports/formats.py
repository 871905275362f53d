"""How numbers are written for people: in reports, cards and the terminal. Each function is also a Jinja filter.

`spec` is a Python format specification, such as ".2f", "+.3f" or "g". None and NaN are undefined values.
"""

from __future__ import annotations

import math
from typing import TypeGuard

UNDEFINED = "undefined"


def number(value: float | None, spec: str = ".3f", undefined: str = UNDEFINED) -> str:
    """0.812"""
    return format(value, spec) if _is_defined(value) else undefined


def thousands(value: int) -> str:
    """10,000"""
    return f"{value:,}"


def count_of(count: int, noun: str) -> str:
    """1 step, or 2 steps."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float | None, spec: str = ".1f") -> str:
    """81.2%, of a share between 0 and 1. The spec "g" suits a setting: 90%."""
    return f"{100 * share:{spec}}%" if _is_defined(share) else UNDEFINED


def p_value(value: float | None, undefined: str = "not tested") -> str:
    """0.012"""
    return number(value, ".2g", undefined)


def with_interval(value: float | None, low: float | None, high: float | None, spec: str = ".3f") -> str:
    """0.812 (0.750 to 0.870), or 0.812 (too few cases) where the interval is withheld."""
    if not _is_defined(value):
        return UNDEFINED
    interval = f"{low:{spec}} to {high:{spec}}" if _is_defined(low) else "too few cases"
    return f"{value:{spec}} ({interval})"


def percent_with_interval(share: float | None, low: float | None, high: float | None) -> str:
    """81.2% (75.0 to 87.0%)"""
    interval = f" ({100 * low:.1f} to {percent(high)})" if _is_defined(low) else ""
    return percent(share) + interval


def _is_defined(value: float | None) -> TypeGuard[float]:
    return value is not None and not math.isnan(value)


FILTERS = (number, thousands, percent, p_value, with_interval, percent_with_interval)
