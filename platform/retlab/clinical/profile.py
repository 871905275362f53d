"""What a model remembers of its development data, and how another cohort differs from that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from retlab.clinical.cohorts import EXTERNAL, ScoredCohort
from retlab.clinical.performance import operating_point
from retlab.stats.bootstrap import Floats

QUANTILES = (0.05, 0.5, 0.95)
NOTABLE_SHARE = 0.25  # of a cohort beyond one end of the usual range, where 0.05 is expected
WORDS = {
    "brightness": ("darker", "brighter"),
    "detail": ("less sharp", "sharper"),
    "redness": ("less red", "redder"),
    "coverage": ("more cropped", "less cropped"),
    "width in pixels": ("smaller", "larger"),
}


def profile_of(development: ScoredCohort) -> dict[str, Any]:
    """For `model.json`. It holds nothing of any one photograph."""
    measured = _measured(development)
    return {
        **asdict(development.headcount),
        "ungradable": int(development.ungradable.sum()),
        "measurements": {name: np.quantile(values, QUANTILES).tolist() for name, values in measured.items()},
        "out_of_fold": out_of_fold_rates(development),
    }


def out_of_fold_rates(cohort: ScoredCohort) -> dict[str, Any]:
    """Each outcome's operating point, which another cohort's is compared with."""
    return {
        outcome.name: {name: asdict(rate) for name, rate in operating_point(outcome).items() if rate.of}
        for outcome in cohort.outcomes
        if len(outcome) and cohort.task.kind != "regression"
    }


def differences(cohort: ScoredCohort, profile: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """For an external cohort, each measurement then and now. A model from `evaluate` has no profile."""
    if profile is None or cohort.role != EXTERNAL:
        return []
    rows = []
    for name, values in _measured(cohort).items():
        low, median, high = profile["measurements"][name]
        slack = 0.02 * abs(high)  # one camera's photographs hardly differ in size or cropping
        then = {"development_5%": low, "development_median": median, "development_95%": high}
        outside = {"share_below": np.mean(values < low - slack), "share_above": np.mean(values > high + slack)}
        rows.append({"measurement": name, **then, "median": np.median(values), **outside})
    return rows


def notable_words(rows: list[dict[str, Any]]) -> list[str]:
    """Such as "darker", for each of the `differences` that is large."""
    return [
        WORDS[row["measurement"]][int(row["share_above"] > row["share_below"])]
        for row in rows
        if max(row["share_below"], row["share_above"]) > NOTABLE_SHARE
    ]


def _measured(cohort: ScoredCohort) -> dict[str, Floats]:
    found = {name: np.array([getattr(quality, name) for quality in cohort.quality]) for name in list(WORDS)[:-1]}
    return found | {"width in pixels": cohort.dataset.manifest["width"].to_numpy()[cohort.rows].astype(float)}
