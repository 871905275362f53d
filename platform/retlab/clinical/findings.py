"""All that a report of `fit` or `validate` says, and its judgements of what held."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from retlab.clinical.assessment import Assessment, Figures
from retlab.clinical.cohorts import Answered
from retlab.clinical.performance import Figure
from retlab.config.fit import Aim, ValidateSettings
from retlab.data.tasks import Task

HELD, AGREES, FAILED, UNKNOWN = "held", "agrees within its interval", "did not hold", "too few to tell"
WIDEST_SHORTFALL = 0.15  # an interval that reaches further below the aim supports nothing
TELLING_SLOPES, TELLING_INTERCEPTS = (0.5, 2), (-1, 1)  # nor does one that reaches beyond these


@dataclass(frozen=True)
class Findings:
    """A model, and its results on each cohort. No two cohorts' results are ever joined."""

    about: Mapping[str, Any]  # model.json
    task: Task
    assessments: list[Assessment]
    settings: ValidateSettings
    warnings: list[str]
    development: Answered | None = None  # with its out-of-fold answers; only `fit` has it
    choices: list[dict[str, Any]] = field(default_factory=list)

    @property
    def profile(self) -> Mapping[str, Any] | None:
        """A model from `evaluate` has none."""
        return self.about.get("development")

    @property
    def aim(self) -> Aim | None:
        if self.about["threshold"] is None:
            return None
        metric = "sensitivity" if self.about.get("sensitivity") else "specificity"
        return metric, self.about[metric]  # type: ignore[return-value]

    def expected(self, outcome: str, metric: str) -> Figure | None:
        """Out of fold, in development."""
        stored = (self.profile or {}).get("out_of_fold", {}).get(outcome, {}).get(metric)
        return Figure(**stored) if stored else None

    def verdicts(self, assessment: Assessment, outcome: str) -> dict[str, str]:
        if self.task.kind == "regression":
            return {}
        figures = assessment.of_photographs(outcome)
        promised = {self.aim[0]: promise_verdict(figures[self.aim[0]], self.aim[1])} if self.aim else {}
        return promised | {"calibration": calibration_verdict(figures)}


def promise_verdict(found: Figure, promised: float) -> str:
    if found.high < promised:
        return FAILED
    if not found.low >= promised - WIDEST_SHORTFALL:
        return UNKNOWN
    return HELD if found.value >= promised else AGREES


def calibration_verdict(figures: Figures) -> str:
    checks = [
        (figures["calibration_slope"], 1, TELLING_SLOPES),
        (figures["calibration_intercept"], 0, TELLING_INTERCEPTS),
    ]
    if any(found.has_interval and not found.covers(right) for found, right, _ in checks):
        return FAILED
    return HELD if all(low <= found.low and found.high <= high for found, _, (low, high) in checks) else UNKNOWN
