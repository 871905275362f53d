"""All that is measured of a model on one cohort."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from retlab.clinical.cohorts import Answered
from retlab.clinical.outcomes import Outcome
from retlab.clinical.performance import Figure, at_prevalence, estimates, operating_point, risk_calibration, share
from retlab.config.fit import USUAL_DRAWS, ValidateSettings
from retlab.evaluation.scoring import FitPredictions, estimate_metrics
from retlab.stats.bootstrap import LEAST_CASES, Estimate
from retlab.stats.metrics import measure
from retlab.stats.significance import ALPHA, draws_warning, holm

PHOTOGRAPHS, GRADABLE = "photographs", "gradable photographs"
OVERALL = ("auroc", "macro_f1", "accuracy", "balanced_accuracy", "kappa", "quadratic_kappa")
MOST_DRAWS = 20_000  # which suffice for 32 groups
Figures = dict[str, Figure]


@dataclass(frozen=True)
class Breakdown:
    """One outcome's results for each value of one column."""

    outcome: str
    column: str
    groups: dict[str, tuple[int, Figures]]  # each value's photographs and figures
    p_values: dict[str, float]  # by metric: that no two groups differ
    tests: int  # the most pairs of groups that one of them is corrected for
    draws: int


@dataclass(frozen=True)
class Assessment:
    """A model's results on one cohort."""

    cohort: Answered
    overall: dict[str, Figures]  # by level; for tasks with several outcomes
    results: dict[str, dict[str, tuple[int, Figures]]]  # by outcome and level: how many there are, and the figures
    breakdowns: list[Breakdown]
    flagged: Figures  # the share that is ungradable: of all, and of each class

    def of_photographs(self, outcome: str) -> Figures:
        return self.results[outcome][PHOTOGRAPHS][1]

    @property
    def headline(self) -> Figures:
        return self.overall.get(PHOTOGRAPHS) or self.of_photographs(next(iter(self.results)))


def assess(cohort: Answered, settings: ValidateSettings) -> Assessment:
    worst, outcomes = settings.report.patient_score == "worst", [one for one in cohort.outcomes if len(one)]
    results = {
        outcome.name: {
            level: (
                len(one),
                _figures(cohort, one, settings, _estimates(cohort, one, settings.report.draws, settings.seed)),
            )
            for level, one in cohort.levels(outcome, worst).items()
        }
        for outcome in outcomes
    }
    for outcome in outcomes if cohort.task.kind != "regression" else ():
        results[outcome.name][PHOTOGRAPHS][1].update(risk_calibration(outcome))  # the worst of two is no risk
    breakdowns = [found for outcome in outcomes for found in _breakdowns(cohort, outcome, settings)]
    return Assessment(cohort, dict(_overall(cohort, settings)), results, breakdowns, _flagged(cohort))


def subgroup_warnings(assessments: Sequence[Assessment], draws: int) -> list[str]:
    """Of the column with the most groups, since draws that suffice for it suffice for all."""
    parts = [part for one in assessments for part in one.breakdowns]
    if not parts:
        return []
    widest = max(parts, key=lambda part: part.tests)
    return draws_warning(widest.tests, max(draws, widest.draws), f"Divide '{widest.column}' into fewer subgroups")


def _estimates(cohort: Answered, outcome: Outcome, draws: int, seed: int) -> dict[str, Estimate]:
    units, regression = int(cohort.units.max()) + 1, cohort.task.kind == "regression"
    return estimates(outcome, units, draws, seed, regression)


def _figures(cohort: Answered, outcome: Outcome, settings: ValidateSettings, drawn: dict[str, Estimate]) -> Figures:
    found = {name: Figure.from_estimate(estimate) for name, estimate in drawn.items()}
    if cohort.task.kind == "regression":
        return found | {"mean_error": Figure(float(np.mean(outcome.log_odds - outcome.truth)))}
    found |= operating_point(outcome)
    return found | at_prevalence(found["sensitivity"], found["specificity"], settings.report.prevalence)


def _overall(cohort: Answered, settings: ValidateSettings) -> Iterator[tuple[str, Figures]]:
    kind = cohort.task.kind
    if kind in ("binary", "regression"):
        return
    logits = cohort.logits - cohort.thresholds if kind == "multilabel" else cohort.logits
    fit = FitPredictions(0, 0, np.arange(len(logits)), cohort.targets[cohort.rows], logits, overlap=cohort.overlap)
    gradable = ~cohort.ungradable[cohort.rows]
    levels = {PHOTOGRAPHS: fit} | ({GRADABLE: fit.of(gradable)} if gradable.any() and not gradable.all() else {})
    for level, part in levels.items():
        found = estimate_metrics(
            kind,
            [part],
            cohort.units,
            settings.report.draws,
            settings.seed,
            lambda kind, fit, weights: measure(kind, fit.truth, fit.logits, weights, cohort.task.positions),
        )
        yield level, {name: Figure.from_estimate(found[name]) for name in OVERALL if name in found}


def _breakdowns(cohort: Answered, outcome: Outcome, settings: ValidateSettings) -> Iterator[Breakdown]:
    """Each pair of groups is compared on the same draws, and the smallest p-value is corrected for the pairs."""
    compared = ("mae", "r2") if cohort.task.kind == "regression" else ("auroc", "sensitivity", "specificity")
    for column, pairs in itertools.groupby(cohort.subgroups(settings.report.subgroups).items(), lambda one: one[0][0]):
        parts = {
            value: outcome.of(members[outcome.rows]) for (_, value), members in pairs if members[outcome.rows].any()
        }
        draws = _draws_for(list(parts.values()), settings.report.draws)
        drawn = {value: _estimates(cohort, part, draws, settings.seed) for value, part in parts.items()}
        p_values, most = {}, 0
        for metric in compared:
            tests = holm([(a[metric] - b[metric]).p_value() for a, b in itertools.combinations(drawn.values(), 2)])
            defined = tests[~np.isnan(tests)]
            p_values[metric], most = float(min(defined, default=math.nan)), max(most, len(defined))
        groups = {value: (len(part), _figures(cohort, part, settings, drawn[value])) for value, part in parts.items()}
        if len(groups) > 1:
            yield Breakdown(outcome.name, column, groups, p_values, most, draws)


def _draws_for(groups: Sequence[Outcome], asked: int) -> int:
    """No p-value is below 2 / draws, and Holm's correction multiplies it by the number of pairs."""
    if asked != USUAL_DRAWS:
        return asked
    testable = sum(len(np.unique(group.units)) >= LEAST_CASES for group in groups)
    needed = round(2 * math.comb(testable, 2) / ALPHA)
    return int(np.clip(2 * needed, asked, MOST_DRAWS))


def _flagged(cohort: Answered) -> Figures:
    truth, flags = cohort.targets[cohort.rows], cohort.ungradable[cohort.rows]
    classes = {"all": np.ones(len(flags), bool)}
    for index, name in enumerate(cohort.task.classes):
        multilabel = cohort.task.kind == "multilabel"
        classes[name if multilabel else f"{cohort.task.name}: {name}"] = (
            truth[:, index] == 1 if multilabel else truth[:, 0] == index
        )
    return {name: share(flags[some], cohort.units[some]) for name, some in classes.items() if some.any()}
