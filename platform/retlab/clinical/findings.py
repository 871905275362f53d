"""All that a report of `fit` or `validate` says."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from retlab.clinical.assessment import Assessment
from retlab.clinical.cohorts import RECALIBRATED, ScoredCohort
from retlab.clinical.outcomes import Outcome
from retlab.clinical.performance import Statistic
from retlab.clinical.verdicts import Verdict, calibration_verdict, promise_verdict
from retlab.config.fit import ValidateSettings
from retlab.data.tasks import Task
from retlab.models.manifest import ClassifierManifest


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
