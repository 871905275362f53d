"""The bootstrap over patients, vectorised: a draw is a column of counts, and a metric is a function of counts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri, stdtr

Floats = NDArray[np.float64]

COUNTS_PER_CHUNK = 2**22
COUNTS_IN_CACHE, LEAST_DRAWS = 2**17, 128  # a chunk is worked on in parts, unless they would be too narrow to pay
MAX_JACKKNIFE_BLOCKS = 200  # with more patients, the jackknife leaves out blocks of them
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    value: float  # NaN where it is undefined
    draws: Floats
    influence: Mapping[int, Floats]  # centred jackknife values, for each independent sample

    def __sub__(self, other: Estimate) -> Estimate:
        return _weighted_sum([self, other], [1, -1])

    def interval(self) -> tuple[float, float]:
        """Bias-corrected and accelerated (Efron 1987), over the draws in which the value is defined."""
        draws = self.draws[~np.isnan(self.draws)]
        if np.isnan(self.value) or not len(draws):
            return np.nan, np.nan
        below = (np.mean(draws < self.value - 1e-12) + np.mean(draws <= self.value + 1e-12)) / 2
        bias = ndtri(np.clip(below, 0.5 / len(draws), 1 - 0.5 / len(draws)))
        influence = np.concatenate(list(self.influence.values()))
        spread = np.sum(influence**2)
        acceleration = np.sum(influence**3) / (6 * spread**1.5) if spread > 1e-24 else 0
        shifted = bias + ndtri((1 + np.array([-CONFIDENCE, CONFIDENCE])) / 2)
        low, high = np.quantile(draws, ndtr(bias + shifted / (1 - acceleration * shifted)))
        return float(low), float(high)

    def p_value(self) -> float:
        """Two-sided, against zero. For the difference of two estimates from the same draws, it is the paired test.

        The share of draws beyond zero is too small with few patients, so a t test on their spread must agree.
        """
        draws = self.draws[~np.isnan(self.draws)]
        if np.isnan(self.value) or not len(draws):
            return np.nan
        rarer_side = min(np.sum(draws <= 1e-12), np.sum(draws >= -1e-12))
        units = max(2, sum(map(len, self.influence.values())))
        error = max(1e-12, draws.std() * (units / (units - 1)) ** 0.5)
        return float(min(1, 2 * max((rarer_side + 1) / (len(draws) + 1), stdtr(units - 1, -abs(self.value) / error))))


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    return _weighted_sum(estimates, [1 / len(estimates)] * len(estimates))


def bootstrap(
    statistics: Callable[[Floats], Mapping[str, Floats]], units: int, draws: int, seed: int
) -> dict[str, Estimate]:
    """`statistics` maps counts [units, B] to values [B]. Calls with equal `units` and `seed` get the same draws."""
    blocks = min(units, MAX_JACKKNIFE_BLOCKS)
    chunks = [statistics(counts) for counts in _counts(units, blocks, draws, seed)]
    estimates = {}
    for name in chunks[0]:
        values = np.concatenate([chunk[name] for chunk in chunks])
        left_out = values[1 : 1 + blocks]
        influence = np.nan_to_num(mean_of_defined(left_out) - left_out)
        estimates[name] = Estimate(float(values[0]), values[1 + blocks :], {seed: influence})
    return estimates


def mean_of_defined(values: Floats | Sequence[Floats]) -> Floats:
    """Along the first axis. NaN, without a warning, where none is defined."""
    return ratio(np.nansum(values, 0), np.sum(~np.isnan(values), 0))


def ratio(top: Floats, bottom: Floats) -> Floats:
    """NaN where the bottom is zero."""
    return np.asarray(top / np.where(bottom == 0, np.nan, bottom))


def _counts(units: int, blocks: int, draws: int, seed: int) -> Iterator[Floats]:
    """The sample itself, then the jackknife, then the draws."""
    random = np.random.default_rng(seed)
    width = max(1, COUNTS_PER_CHUNK // units)
    block_of = random.permutation(units) % blocks
    for first in range(-1, blocks, width):
        yield (block_of[:, None] != np.arange(first, min(first + width, blocks))).astype(np.float64)
    for first in range(0, draws, width):
        drawn = random.integers(units, size=(units, min(width, draws - first)))
        for part in np.array_split(drawn, max(1, min(drawn.size // COUNTS_IN_CACHE, width // LEAST_DRAWS)), axis=1):
            size = part.shape[1]
            cells = part * size + np.arange(size)
            yield np.bincount(cells.ravel(), minlength=units * size).reshape(units, size).astype(np.float64)


def _weighted_sum(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    influence: dict[int, Floats] = {}
    for estimate, weight in zip(estimates, weights, strict=True):
        for sample, values in estimate.influence.items():
            influence[sample] = influence.get(sample, 0) + weight * values
    value = sum(weight * estimate.value for estimate, weight in zip(estimates, weights, strict=True))
    draws = np.sum([weight * estimate.draws for estimate, weight in zip(estimates, weights, strict=True)], 0)
    return Estimate(value, draws, influence)
