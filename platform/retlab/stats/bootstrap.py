"""The bootstrap over cases, vectorised: a draw is a column of counts, and a metric is a function of counts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri, stdtr, stdtrit

Floats = NDArray[np.float64]

COUNTS_PER_CHUNK, MOST_KEPT = 2**22, 2**25
COUNTS_IN_CACHE, LEAST_DRAWS = 2**20, 128  # a chunk is worked on in parts, unless they would be too narrow to pay
MAX_JACKKNIFE_BLOCKS = 200  # with more cases, the jackknife leaves out blocks of them
CONFIDENCE = 0.95
Z = float(ndtri((1 + CONFIDENCE) / 2))
LEAST_CASES = 10  # with fewer, there is no interval and no test


@dataclass(frozen=True)
class Estimate:
    """A statistic with its bootstrap draws. The last three fields are for `small_samples` to set."""

    value: float  # NaN where it is undefined
    draws: Floats
    influence: Mapping[int, Floats]  # centred jackknife values, for each independent sample
    cases: float = math.inf  # how many it rests on: for AUROC, those of the rarer class
    margins: tuple[float, float] = (0, 0)  # how far cases that the sample missed could lower it, and raise it
    limits: tuple[float, float] = (-math.inf, math.inf)

    def __sub__(self, other: Estimate) -> Estimate:
        return _weighted_sum([self, other], [1, -1])

    @property
    def withheld(self) -> str:
        """Why it has no interval and no p-value. Empty if it has them."""
        if self.cases >= LEAST_CASES - 1e-9:
            return ""
        return f"too few cases (only {math.floor(self.cases + 1e-9)}, where {LEAST_CASES} are needed)"

    def interval(self) -> tuple[float, float]:
        """Bias-corrected and accelerated (Efron 1987), over the draws in which the value is defined.

        Each arm is stretched as Student's t stretches the normal's, and its margin is added in quadrature.
        """
        draws = self.draws[~np.isnan(self.draws)]
        if np.isnan(self.value) or not len(draws) or self.withheld:
            return np.nan, np.nan
        below = (np.mean(draws < self.value - 1e-12) + np.mean(draws <= self.value + 1e-12)) / 2
        bias = ndtri(np.clip(below, 0.5 / len(draws), 1 - 0.5 / len(draws)))
        influence = np.concatenate(list(self.influence.values()))
        spread = np.sum(influence**2)
        acceleration = np.sum(influence**3) / (6 * spread**1.5) if spread > 1e-24 else 0
        shifted = bias + np.array([-Z, Z])
        arms = np.quantile(draws, ndtr(bias + shifted / (1 - acceleration * shifted))) - self.value
        stretch = stdtrit(self.cases - 1, ndtr(Z)) / Z / math.sqrt(1 - 1 / self.cases)
        low, high = np.clip(self.value + np.hypot(stretch * arms, self.margins) * [-1, 1], *self.limits)
        return float(low), float(high)

    def p_value(self) -> float:
        """Two-sided, against zero. For the difference of two estimates from the same draws, it is the paired test.

        The share of draws beyond zero is too small with few cases, so a t test on their spread must agree.
        """
        draws = self.draws[~np.isnan(self.draws)]
        if np.isnan(self.value) or not len(draws) or self.withheld:
            return np.nan
        rarer_side = min(np.sum(draws <= 1e-12), np.sum(draws >= -1e-12))
        units = max(2, min(self.cases, sum(map(len, self.influence.values()))))
        margin = self.margins[int(self.value < 0)] / stdtrit(units - 1, ndtr(Z))
        error = math.hypot(draws.std() * (units / (units - 1)) ** 0.5, margin, 1e-12)
        return float(min(1, 2 * max((rarer_side + 1) / (len(draws) + 1), stdtr(units - 1, -abs(self.value) / error))))


def mean_of(estimates: Sequence[Estimate], weights: Sequence[float] | None = None) -> Estimate:
    weights = weights or [1] * len(estimates)
    counted = [estimate for estimate, weight in zip(estimates, weights, strict=True) if weight]
    mean = _weighted_sum(counted, [weight / sum(weights) for weight in weights if weight])
    return replace(mean, cases=cases_of_a_mean([estimate.cases for estimate in counted]))


def mean_of_repeats(estimates: Sequence[Estimate]) -> Estimate:
    """Of seeds that were scored on the same cases. All miss the same ones, so their margins don't average out."""
    down, up = np.mean([estimate.margins for estimate in estimates], 0)
    return replace(mean_of(estimates), margins=(down, up))


def cases_of_a_mean(counts: Floats | Sequence[float]) -> float:
    """How many cases give one score the variance of the mean of these. They may overlap, so the most is a cap."""
    known = [float(count) for count in counts if count > 0]
    return min(max(known), len(known) ** 2 / (sum(1 / count for count in known) or 1e-300)) if known else 0


def bootstrap(
    statistics: Callable[[Floats], Mapping[str, Floats]], units: int, draws: int, seed: int
) -> dict[str, Estimate]:
    """`statistics` maps counts [units, B] to values [B]. Calls with equal `units` and `seed` get the same draws."""
    blocks = min(units, MAX_JACKKNIFE_BLOCKS)
    drawn = (_kept_counts if units * draws <= MOST_KEPT else _counts)(units, blocks, draws, seed)
    chunks = [statistics(counts.astype(np.float64)) for counts in drawn]
    estimates = {}
    for name in chunks[0]:
        values = np.concatenate([chunk[name] for chunk in chunks])
        left_out = values[1 : 1 + blocks]
        influence = np.nan_to_num(mean_of_defined(left_out) - left_out)
        estimates[name] = Estimate(float(values[0]), values[1 + blocks :], {seed: influence})
    return estimates


def mean_of_defined(values: Floats | Sequence[Floats]) -> Floats:
    """Along the first axis. NaN, without a warning, where none is defined."""
    stacked = np.asarray(values)
    undefined = np.isnan(stacked)
    return ratio(np.where(undefined, 0, stacked).sum(0), len(stacked) - undefined.sum(0))


def ratio(top: Floats, bottom: Floats) -> Floats:
    """NaN where the bottom is zero."""
    return np.asarray(top / np.where(bottom == 0, np.nan, bottom))


@functools.lru_cache(4)
def _kept_counts(units: int, blocks: int, draws: int, seed: int) -> list[NDArray[np.uint8]]:
    """All the cells of a dataset draw alike. A case is drawn about once, and never 256 times."""
    return [counts.astype(np.uint8) for counts in _counts(units, blocks, draws, seed)]


def _counts(units: int, blocks: int, draws: int, seed: int) -> Iterator[NDArray[Any]]:
    """The sample itself, then the jackknife, then the draws."""
    random = np.random.default_rng(seed)
    width = max(1, COUNTS_PER_CHUNK // units)
    block_of = random.permutation(units) % blocks
    for first in range(-1, blocks, width):
        yield block_of[:, None] != np.arange(first, min(first + width, blocks))
    for first in range(0, draws, width):
        drawn = random.integers(units, size=(units, min(width, draws - first)))
        for part in np.array_split(drawn, max(1, min(drawn.size // COUNTS_IN_CACHE, width // LEAST_DRAWS)), axis=1):
            size = part.shape[1]
            cells = part * size + np.arange(size)
            yield np.bincount(cells.ravel(), minlength=units * size).reshape(units, size)


def _weighted_sum(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    terms = list(zip(estimates, weights, strict=True))
    influence: dict[int, Floats] = {}
    for estimate, weight in terms:
        for sample, values in estimate.influence.items():
            influence[sample] = influence.get(sample, 0) + weight * values
    value = sum(weight * estimate.value for estimate, weight in terms)
    draws = np.sum([weight * estimate.draws for estimate, weight in terms], 0)
    # A negative weight turns a term's margins and limits round.
    margins = [np.multiply(estimate.margins[:: 1 if weight > 0 else -1], weight) for estimate, weight in terms]
    down, up = np.linalg.norm(margins, axis=0)
    low, high = np.sum([np.sort(np.multiply(estimate.limits, weight)) for estimate, weight in terms], 0)
    return Estimate(value, draws, influence, min(estimate.cases for estimate in estimates), (down, up), (low, high))
