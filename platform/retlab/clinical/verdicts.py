"""Whether a model's promise and calibration held on a cohort, and if there are too few cases, how many would tell."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from retlab.clinical.performance import Statistic, Statistics
from retlab.stats.bootstrap import LEAST_CASES
from retlab.stats.significance import clopper_pearson

HELD, AGREES, FAILED, UNKNOWN = "held", "agrees within its interval", "did not hold", "too few to tell"
WIDEST_SHORTFALL = 0.15  # an interval that reaches further below the aim supports nothing
# Each one's right value, and the limits beyond which an interval supports nothing
CALIBRATION = {"calibration_slope": (1, 0.5, 2), "calibration_intercept": (0, -1, 1)}


class Verdict(NamedTuple):
    """`more_cases` is for too few to tell: about how many more would, if they gave the same results."""

    word: str
    more_cases: int | None = None


def promise_verdict(found: Statistic, promised: float, cases: int) -> Verdict:
    """`found` is the sensitivity or the specificity, and `cases` counts the patients that it is about."""
    if found.high < promised:
        return Verdict(FAILED)
    if found.low >= promised - WIDEST_SHORTFALL:
        return Verdict(HELD if found.value >= promised else AGREES)
    rate = found.value if cases else promised
    worth = 0  # the independent trials that give an interval as wide as this one
    for trials in itertools.count(1):
        low, high = clopper_pearson(rate * trials, trials)
        worth += high - low >= found.high - found.low - 1e-9
        if high < promised or low >= promised - WIDEST_SHORTFALL:
            break
    return Verdict(UNKNOWN, _rounded(cases * (trials / worth - 1) if worth else trials))


def calibration_verdict(statistics: Statistics, cases: int, rarer: int) -> Verdict:
    """Of the `cases`, `rarer` are on the rarer side."""
    checks = [(statistics[name], *limits) for name, limits in CALIBRATION.items()]
    if any(found.has_interval and not found.covers(right) for found, right, _, _ in checks):
        return Verdict(FAILED)
    if all(low <= found.low and found.high <= high for found, _, low, high in checks):
        return Verdict(HELD)
    if rarer < LEAST_CASES:  # no interval yet
        return Verdict(UNKNOWN, _rounded(cases * (LEAST_CASES / max(rarer, 1) - 1)))
    if not all(found.has_interval for found, *_ in checks):  # the classes don't overlap
        return Verdict(UNKNOWN)
    to_fail = min(_growth(found, abs(found.value - right)) for found, right, _, _ in checks)
    to_hold = max(_growth(found, min(found.value - low, high - found.value)) for found, _, low, high in checks)
    return Verdict(UNKNOWN, _rounded(cases * (min(to_fail, to_hold) - 1)))


def _growth(found: Statistic, half_width: float) -> float:
    """How many times the cases narrow an interval to this. Its width falls with their square root."""
    return ((found.high - found.value) / half_width) ** 2 if half_width > 0 else math.inf


def _rounded(cases: float) -> int:
    """Upwards, to two digits."""
    step = 10 ** max(0, len(str(math.ceil(cases))) - 2)
    return int(max(1, math.ceil(cases / step) * step))
