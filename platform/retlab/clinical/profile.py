"""What a model remembers of its development data, and how another cohort differs from that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from retlab.clinical.cohorts import ScoredCohort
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


@dataclass(frozen=True)
class Difference:
    """One measurement of the photographs, then and now."""

    measurement: str
    development: tuple[float, ...]  # at `QUANTILES`
    median: float
    below: float  # the share under the development photographs' 5th percentile
    above: float

    @property
    def word(self) -> str:
        """Empty for a small difference."""
        is_notable = max(self.below, self.above) > NOTABLE_SHARE
        return WORDS[self.measurement][self.above > self.below] if is_notable else ""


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


def differences(cohort: ScoredCohort, profile: Mapping[str, Any] | None) -> Iterator[Difference]:
    """A model from `evaluate` has no profile."""
    if profile is None:
        return
    for name, values in _measured(cohort).items():
        low, _, high = usual = tuple(profile["measurements"][name])
        slack = 0.02 * abs(high)  # one camera's photographs hardly differ in size or cropping
        below, above = float(np.mean(values < low - slack)), float(np.mean(values > high + slack))
        yield Difference(name, usual, float(np.median(values)), below, above)


def _measured(cohort: ScoredCohort) -> dict[str, Floats]:
    found = {name: np.array([getattr(quality, name) for quality in cohort.quality]) for name in list(WORDS)[:-1]}
    return found | {"width in pixels": cohort.dataset.manifest["width"].to_numpy()[cohort.rows].astype(float)}
