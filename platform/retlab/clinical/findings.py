"""All that a report of `fit` or `validate` says, and its verdicts on what held."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from retlab.clinical.assessment import Assessment
from retlab.clinical.cohorts import RECALIBRATED, ScoredCohort
from retlab.clinical.outcomes import Outcome
from retlab.clinical.performance import Statistic, Statistics
from retlab.config.fit import ValidateSettings
from retlab.data.tasks import Task
from retlab.models.manifest import ClassifierManifest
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


@dataclass(frozen=True)
class StudyFindings:
    """A model, and its results on each cohort. No two cohorts' results are ever joined."""

    model: ClassifierManifest
    assessments: list[Assessment]
    settings: ValidateSettings
    warnings: list[str]
    development: ScoredCohort | None = None  # `fit`'s, with its out-of-fold answers
    choices: list[dict[str, Any]] = field(default_factory=list)
    covariates: list[str] = field(default_factory=list)
    site_model: ClassifierManifest | None = None  # from `validate --recalibrate`

    @property
    def task(self) -> Task:
        """As the report words it."""
        return self.assessments[0].cohort.task

    @property
    def tests(self) -> list[Assessment]:
        """Those of the model itself, and not of a recalibrated copy."""
        return [assessment for assessment in self.assessments if assessment.cohort.role != RECALIBRATED]

    def expected(self, outcome: str, metric: str) -> Statistic | None:
        """Out of fold, where the model's threshold was set. A model from `evaluate` has none."""
        stored = (self.model.development or {}).get("out_of_fold", {}).get(outcome, {}).get(metric)
        return Statistic(**stored) if stored else None

    def verdicts(self, assessment: Assessment, outcome: Outcome) -> dict[str, Verdict]:
        if self.task.kind == "regression":
            return {}
        statistics, verdicts = assessment.of_photographs(outcome.name), {}
        if self.model.aim:
            metric, promised = self.model.aim
            cases = outcome.cases(positive=metric == "sensitivity")
            verdicts[metric] = promise_verdict(statistics[metric], promised, cases)
        return verdicts | {"calibration": calibration_verdict(statistics, outcome.cases(), outcome.rarer_cases)}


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
