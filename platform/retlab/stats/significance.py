"""Classical intervals and tests, beside the bootstrap."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from retlab.stats.bootstrap import CONFIDENCE, Floats, bootstrap

ALPHA = 0.05


def holm(p_values: Sequence[float]) -> Floats:
    """Adjusted p-values. NaN stays NaN, and doesn't count as a test."""
    raw = np.asarray(p_values, float)
    order = np.argsort(raw)[: np.sum(~np.isnan(raw))]
    adjusted = np.full(len(raw), np.nan)
    adjusted[order] = np.maximum.accumulate(raw[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def draws_warning(tests: int, draws: int, remedy: str, setting: str = "report.draws") -> list[str]:
    """One, if Holm's correction would leave no bootstrap p-value under `ALPHA`, whatever the data."""
    if draws >= (needed := round(2 * tests / ALPHA)):  # no p-value is below 2 / (draws + 1)
        return []
    return [
        f"Among {tests} tests, {draws} bootstrap draws can't show any difference as clear, however large it is. "
        f"{remedy}, or --set {setting}={2 * needed}."
    ]


def clopper_pearson(successes: float, trials: float) -> tuple[float, float]:
    """A mean over seeds may make `successes` fractional."""
    if not trials:
        return math.nan, math.nan
    tail = (1 - CONFIDENCE) / 2
    low = stats.beta.ppf(tail, successes, trials - successes + 1) if successes > 0 else 0
    high = stats.beta.ppf(1 - tail, successes + 1, trials - successes) if successes < trials else 1
    return float(low), float(high)


def clustered_proportion(
    right: NDArray[np.bool_], cases: NDArray[np.int64], trials: float
) -> tuple[float, float, float]:
    """The share, and Clopper and Pearson's interval on as many independent trials as these are worth.

    `right` may list each of the trials several times. Those of one case are worth less, the more they agree.
    """
    share, sizes = float(right.mean()), np.bincount(cases)
    variance = np.sum(np.bincount(cases, right - share) ** 2) / len(right) ** 2
    worth = share * (1 - share) / variance if variance > 1e-15 else len(right) ** 2 / np.sum(sizes**2)
    trials = min(trials, worth)
    return share, *clopper_pearson(share * trials, trials)


def delong(positive: NDArray[np.bool_], first: Floats, second: Floats) -> float:
    """The two-sided p-value for equal AUROCs (DeLong et al. 1988). It takes the photographs as independent."""
    if min(positive.sum(), (~positive).sum()) < 2:
        return math.nan

    def placements(scores: Floats, side: NDArray[np.bool_]) -> Floats:
        """For each score of one side, the share of the other side that lies below it."""
        return np.asarray((stats.rankdata(scores)[side] - stats.rankdata(scores[side])) / (~side).sum())

    changes = [placements(first, side) - placements(second, side) for side in (positive, ~positive)]
    error = math.sqrt(sum(change.var(ddof=1) / len(change) for change in changes))
    if error == 0:
        return 1 if changes[0].mean() == 0 else math.nan
    return float(2 * stats.norm.sf(abs(changes[0].mean()) / error))


def summarise_folds(values: ArrayLike, draws: int = 10_000) -> dict[str, float]:
    """The mean, SD (n - 1), t interval and BCa interval of the folds or seeds in which a metric is defined."""
    known = np.asarray(values, float)
    known = known[~np.isnan(known)]
    if len(known) < 2:
        return dict.fromkeys(("mean", "sd", "t_low", "t_high", "bca_low", "bca_high"), math.nan)
    mean, sd = float(known.mean()), float(known.std(ddof=1))
    half = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(known) - 1)) * sd / math.sqrt(len(known))
    low, high = bootstrap(lambda counts: {"": known @ counts / counts.sum(0)}, len(known), draws, 0)[""].interval()
    return {"mean": mean, "sd": sd, "t_low": mean - half, "t_high": mean + half, "bca_low": low, "bca_high": high}


def compare_folds(differences: ArrayLike) -> dict[str, float]:
    """Paired tests over folds or seeds. They share training data, so these p-values are too small."""
    known = np.asarray(differences, float)
    known = known[~np.isnan(known)]
    varies = len(known) > 1 and np.ptp(known) > 1e-12
    return {
        "paired_t_p": float(stats.ttest_1samp(known, 0).pvalue) if varies else math.nan,
        "wilcoxon_p": float(stats.wilcoxon(known).pvalue) if varies else math.nan,
        "median_difference": float(np.median(known)) if len(known) > 1 else math.nan,
        "cohens_d": float(known.mean() / known.std(ddof=1)) if varies else math.nan,
    }


def smallest_wilcoxon_p(pairs: int) -> float:
    return min(1, 2.0 ** (1 - pairs))
