"""Linear centred kernel alignment (Kornblith et al. 2019), exactly, from running sums."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from retlab.stats.bootstrap import CONFIDENCE, LEAST_CASES

Matrix = NDArray[np.floating]
Pair = tuple[str, str]


class LinearCka:
    """Between pairs of named features [N, D] of the same photographs. Its size doesn't depend on N."""

    def __init__(self, pairs: Sequence[Pair], groups: int = 1) -> None:
        """Sums are kept for each of `groups` sets of patients, for the jackknife."""
        self._products: list[dict[Pair, Matrix]] = [{} for _ in range(groups)]
        self._sums: list[dict[str, Matrix]] = [{} for _ in range(groups)]
        self._counts = np.zeros(groups, np.int64)
        self._names = list(dict.fromkeys(name for pair in pairs for name in pair))
        self._pairs = {*pairs, *((name, name) for name in self._names)}
        self._origins: dict[str, Matrix] = {}

    def add(self, features: Mapping[str, Matrix], groups: NDArray[np.int64] | None = None) -> None:
        # Measured from the first block's mean, the sums keep their precision in float32.
        self._origins = self._origins or {name: features[name].mean(0) for name in self._names}
        shifted = {name: (features[name] - origin).astype(np.float32) for name, origin in self._origins.items()}
        groups = np.zeros(len(features[self._names[0]]), np.int64) if groups is None else groups
        for group in np.unique(groups):
            part = {name: matrix[groups == group] for name, matrix in shifted.items()}
            sums, products = self._sums[group], self._products[group]
            self._counts[group] += np.sum(groups == group)
            sums |= {name: sums.get(name, 0) + matrix.sum(0, np.float64) for name, matrix in part.items()}
            products |= {(a, b): products.get((a, b), 0) + part[a].T @ part[b] for a, b in self._pairs}

    def value(self, pair: Pair, groups: Iterable[int] | None = None) -> float:
        """NaN where one side's features don't vary."""
        used = [group for group in (range(len(self._counts)) if groups is None else groups) if self._counts[group]]

        def norm(a: str, b: str) -> float:
            first, second = (np.sum([self._sums[group][name] for group in used], 0) for name in (a, b))
            products = sum(self._products[group][a, b] for group in used)
            return float(np.linalg.norm(products - np.outer(first, second) / self._counts[used].sum()))

        scale = norm(pair[0], pair[0]) * norm(pair[1], pair[1])
        return norm(*pair) ** 2 / scale if scale > 1e-18 else math.nan

    def interval(self, pair: Pair) -> tuple[float, float, float]:
        """The value, and a t interval from leaving out one group at a time. Too few groups give none."""
        groups, value = np.flatnonzero(self._counts).tolist(), self.value(pair)
        if len(groups) < LEAST_CASES:
            return value, math.nan, math.nan
        left_out = [self.value(pair, set(groups) - {group}) for group in groups]
        reach = stdtrit(len(groups) - 1, (1 + CONFIDENCE) / 2) * np.sqrt(np.var(left_out) * (len(groups) - 1))
        return value, float(np.clip(value - reach, 0, 1)), float(np.clip(value + reach, 0, 1))
