"""All that is measured of a model on one cohort."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from retlab.clinical.cohorts import GRADABLE, PHOTOGRAPHS, ScoredCohort
from retlab.clinical.development import COMBINED, COVARIATES, PHOTOGRAPH
from retlab.clinical.graders import GraderComparison, compare_graders
from retlab.clinical.outcomes import Outcome, class_titles
from retlab.clinical.performance import (
    Statistic,
    Statistics,
    at_prevalence,
    estimates,
    operating_point,
    risk_calibration,
    share,
)
from retlab.config.fit import USUAL_DRAWS, ValidateSettings
from retlab.data.tasks import Kind
from retlab.evaluation.scoring import FitPredictions, estimate_metrics
from retlab.stats.bootstrap import LEAST_CASES, Estimate
from retlab.stats.metrics import Metrics, Weights, measure
from retlab.stats.significance import ALPHA, draws_warning, holm

OVERALL = ("auroc", "macro_f1", "accuracy", "balanced_accuracy", "kappa", "quadratic_kappa")
MOST_DRAWS = 20_000  # which suffice for 32 groups
DIFFERENCE = "combined minus covariates"


class Result(NamedTuple):
    """How many photographs, eyes or patients were scored, and how well."""

    size: int | None
    statistics: Statistics


class AddedValue(NamedTuple):
    """What the photograph adds to the covariates, for one outcome."""

    metric: str
    statistics: Statistics  # of each model, and the `DIFFERENCE`
    p_value: float


@dataclass(frozen=True)
class Breakdown:
    """One outcome's results for each value of one column."""

    outcome: str
    column: str
    groups: dict[str, Result]
    p_values: dict[str, float]  # by metric: that no two groups differ
    tests: int  # the most pairs of groups that one of them is corrected for
    draws: int


@dataclass(frozen=True)
class Assessment:
    """A model's results on one cohort."""

    cohort: ScoredCohort
    overall: dict[str, Result]  # by level; for tasks with several outcomes
    results: dict[str, dict[str, Result]]  # by outcome and level
    breakdowns: list[Breakdown]
    added: dict[str, AddedValue]  # by outcome, with covariates
    graders: dict[str, GraderComparison]  # by outcome, with several graders
    flagged: Statistics  # the share that is ungradable: of all, and of each class

    @property
    def outcomes(self) -> list[Outcome]:
        """Those that could be scored."""
        return [outcome for outcome in self.cohort.outcomes if len(outcome)]

    @property
    def headline(self) -> Statistics:
        return (self.overall or next(iter(self.results.values())))[PHOTOGRAPHS].statistics

    def of_photographs(self, outcome: str) -> Statistics:
        return self.results[outcome][PHOTOGRAPHS].statistics


def assess(cohort: ScoredCohort, settings: ValidateSettings) -> Assessment:
    assessment = Assessment(cohort, dict(_overall(cohort, settings)), {}, [], {}, {}, _flagged(cohort))
    for place, outcome in enumerate(cohort.outcomes):
        if not len(outcome):
            continue
        assessment.results[outcome.name] = {
            level: _result(cohort, merged, settings, _estimates(cohort, merged, settings.report.draws, settings.seed))
            for level, merged in cohort.levels(outcome, settings.report.patient_score == "worst").items()
        }
        assessment.breakdowns.extend(_breakdowns(cohort, outcome, settings))
        if cohort.rivals:
            assessment.added[outcome.name] = _added_value(cohort, place, settings)
        if cohort.task.kind != "regression":
            assessment.of_photographs(outcome.name).update(risk_calibration(outcome))  # the worst of two is no risk
            if comparison := compare_graders(cohort, place, settings.report.draws, settings.seed):
                assessment.graders[outcome.name] = comparison
    return assessment


def subgroup_warnings(assessments: Sequence[Assessment], draws: int) -> list[str]:
    """Of the column with the most groups, since draws that suffice for it suffice for all."""
    breakdowns = [breakdown for assessment in assessments for breakdown in assessment.breakdowns]
    if not breakdowns:
        return []
    widest = max(breakdowns, key=lambda breakdown: breakdown.tests)
    return draws_warning(widest.tests, max(draws, widest.draws), f"Divide '{widest.column}' into fewer subgroups")


def _estimates(cohort: ScoredCohort, outcome: Outcome, draws: int, seed: int) -> dict[str, Estimate]:
    """All of a cohort's are on the same draws, so any two can be subtracted."""
    return estimates(outcome, int(cohort.units.max()) + 1, draws, seed, cohort.task.kind == "regression")


def _result(cohort: ScoredCohort, outcome: Outcome, settings: ValidateSettings, drawn: dict[str, Estimate]) -> Result:
    statistics = {name: Statistic.from_estimate(estimate) for name, estimate in drawn.items()}
    if cohort.task.kind == "regression":
        statistics["mean_error"] = Statistic(float(np.mean(outcome.log_odds - outcome.truth)))
    else:
        statistics |= operating_point(outcome)
        statistics |= at_prevalence(statistics["sensitivity"], statistics["specificity"], settings.report.prevalence)
    return Result(len(outcome), statistics)


def _overall(cohort: ScoredCohort, settings: ValidateSettings) -> Iterator[tuple[str, Result]]:
    def metrics(kind: Kind, fit: FitPredictions, weights: Weights) -> Metrics:
        return measure(kind, fit.truth, fit.logits, weights, cohort.task.positions)

    kind = cohort.task.kind
    if kind in ("binary", "regression"):
        return
    logits = cohort.logits - cohort.thresholds if kind == "multilabel" else cohort.logits
    fit = FitPredictions(0, 0, np.arange(len(logits)), cohort.truth, logits, overlap=cohort.outcomes[0].overlap)
    levels, is_gradable = {PHOTOGRAPHS: fit}, ~cohort.ungradable[cohort.rows]
    if is_gradable.any() and not is_gradable.all():
        levels[GRADABLE] = fit.of(is_gradable)
    for level, part in levels.items():
        drawn = estimate_metrics(kind, [part], cohort.units, settings.report.draws, settings.seed, metrics)
        yield level, Result(None, {name: Statistic.from_estimate(drawn[name]) for name in OVERALL if name in drawn})


def _added_value(cohort: ScoredCohort, place: int, settings: ValidateSettings) -> AddedValue:
    metric = "r2" if cohort.task.kind == "regression" else "auroc"
    drawn = {}
    for name, logits in ({PHOTOGRAPH: cohort.logits} | cohort.rivals).items():
        outcome = cohort.outcomes_of(cohort.truth, logits)[place]
        drawn[name] = _estimates(cohort, outcome, settings.report.draws, settings.seed)[metric]
    drawn[DIFFERENCE] = drawn[COMBINED] - drawn[COVARIATES]
    statistics = {name: Statistic.from_estimate(estimate) for name, estimate in drawn.items()}
    return AddedValue(metric, statistics, drawn[DIFFERENCE].p_value())


def _breakdowns(cohort: ScoredCohort, outcome: Outcome, settings: ValidateSettings) -> Iterator[Breakdown]:
    """Each pair of groups is compared on the same draws, and the smallest p-value is corrected for the pairs."""
    compared = ("mae", "r2") if cohort.task.kind == "regression" else ("auroc", "sensitivity", "specificity")
    by_column: dict[str, dict[str, Outcome]] = {}
    for (column, value), members in cohort.subgroups(settings.report.subgroups).items():
        if members[outcome.rows].any():
            by_column.setdefault(column, {})[value] = outcome.of(members[outcome.rows])
    for column, groups in by_column.items():
        if len(groups) < 2:
            continue
        draws = _draws_for(list(groups.values()), settings.report.draws)
        drawn = {value: _estimates(cohort, group, draws, settings.seed) for value, group in groups.items()}
        pairs, p_values, most_tests = list(itertools.combinations(drawn.values(), 2)), {}, 0
        for metric in compared:
            tests = holm([(first[metric] - second[metric]).p_value() for first, second in pairs])
            defined = tests[~np.isnan(tests)]
            p_values[metric] = float(min(defined, default=math.nan))
            most_tests = max(most_tests, len(defined))
        results = {value: _result(cohort, group, settings, drawn[value]) for value, group in groups.items()}
        yield Breakdown(outcome.name, column, results, p_values, most_tests, draws)


def _draws_for(groups: Sequence[Outcome], asked: int) -> int:
    """No p-value is below 2 / draws, and Holm's correction multiplies it by the number of pairs."""
    if asked != USUAL_DRAWS:
        return asked
    testable = sum(group.cases() >= LEAST_CASES for group in groups)
    needed = round(2 * math.comb(testable, 2) / ALPHA)
    return int(np.clip(2 * needed, asked, MOST_DRAWS))


def _flagged(cohort: ScoredCohort) -> Statistics:
    is_flagged = cohort.ungradable[cohort.rows]
    classes = {"all": np.ones(len(is_flagged), bool)}
    for index, title in enumerate(class_titles(cohort.task)):
        classes[title] = (
            cohort.truth[:, index] == 1 if cohort.task.kind == "multilabel" else cohort.truth[:, 0] == index
        )
    return {name: share(is_flagged[rows], cohort.units[rows]) for name, rows in classes.items() if rows.any()}
