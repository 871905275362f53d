"""A study's tables, as rows for its CSV files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.metrics import roc_curve

from retlab.clinical.assessment import DIFFERENCE, Assessment
from retlab.clinical.cohorts import EXTERNAL, RECALIBRATED, TEST, ScoredCohort
from retlab.clinical.findings import StudyFindings
from retlab.clinical.outcomes import Outcome
from retlab.clinical.performance import DECISION_RISKS, net_benefit, risk_groups
from retlab.clinical.profile import differences
from retlab.evaluation.cohorts import labelled_rows
from retlab.reports.cohort_table import cohort_table
from retlab.stats.calibration import lowest_positive_risk

Row = dict[str, Any]
ALL_OUTCOMES = "(all)"


def all_tables(findings: StudyFindings) -> dict[str, list[Row]]:
    """By file. Only `predictions.csv` names photographs and patients."""
    header, *lines = cohort_table(findings)
    tables: dict[str, list[Row]] = {"tables/choices.csv": findings.choices}
    tables["tables/cohorts.csv"] = [dict(zip(header, line, strict=True)) for line in lines]
    for assessment in findings.assessments:
        cohort = assessment.cohort
        for file, rows in _cohort_tables(findings, assessment).items():
            tables.setdefault(file, []).extend({"dataset": cohort.name, "role": cohort.role} | row for row in rows)
    return {file: rows for file, rows in tables.items() if rows}


def flow(findings: StudyFindings, cohort: ScoredCohort) -> list[tuple[str, int]]:
    """The files that were found, those left out for each reason, and what became of the rest."""
    unreadable = cohort.dataset.record.details["problems"].get("unreadable", 0)
    readable, labelled = len(cohort.labels.targets), len(labelled_rows(cohort.labels.targets))
    if findings.development is None or cohort.role == EXTERNAL:
        used, ends, overlap = len(cohort.rows), {"Tested": len(cohort.rows)}, "seen in training"
    else:
        developed, overlap = findings.development.rows, "in both training and test"
        used = len(np.union1d(developed, cohort.rows))
        ends = {"Development": len(developed), "Tested" if cohort.role == TEST else "Cross-validated": len(cohort.rows)}
        if np.array_equal(developed, cohort.rows):
            ends = {"Developed on and cross-validated": used}
    return [
        ("Found", readable + unreadable),
        ("Left out: unreadable", unreadable),
        ("Left out: no label", readable - labelled),
        (f"Left out: patient or copy {overlap}", labelled - used),
        *ends.items(),
    ]


def roc_points(outcome: Outcome) -> list[Row]:
    if len(np.unique(outcome.truth)) < 2:
        return []
    points = zip(*roc_curve(outcome.truth, outcome.log_odds), strict=True)
    return [{"risk": expit(odds), "sensitivity": found, "specificity": 1 - alarms} for alarms, found, odds in points]


def _cohort_tables(findings: StudyFindings, assessment: Assessment) -> dict[str, list[Row]]:
    cohort = assessment.cohort
    outcomes = assessment.outcomes if findings.task.kind != "regression" else []
    steps = flow(findings, cohort) if cohort.role != RECALIBRATED else []
    return {
        "results.csv": [
            {"outcome": outcome, "level": level, "n": size, "metric": metric, **asdict(statistic)}
            for outcome, levels in ({ALL_OUTCOMES: assessment.overall} | assessment.results).items()
            for level, (size, statistics) in levels.items()
            for metric, statistic in statistics.items()
        ],
        "predictions.csv": list(_predictions(cohort, findings.settings.report.subgroups)),
        "tables/thresholds.csv": [row for outcome in outcomes for row in _calls(outcome)],
        "tables/flow.csv": [{"step": step, "photographs": count} for step, count in steps],
        "tables/subgroups.csv": [
            {"outcome": part.outcome, "column": part.column, "group": group, "photographs": size, "metric": metric}
            | asdict(statistics[metric])
            | {"p_of_difference": p_value}
            for part in assessment.breakdowns
            for group, (size, statistics) in part.groups.items()
            for metric, p_value in part.p_values.items()
        ],
        "tables/covariates.csv": [
            {"outcome": outcome, "model": model, "metric": metric, "value": found.value, "low": found.low}
            | {"high": found.high, "p_value": p_value if model == DIFFERENCE else None}
            for outcome, (metric, models, p_value) in assessment.added.items()
            for model, found in models.items()
        ],
        "tables/graders.csv": list(_graders(assessment)),
        "tables/ungradable.csv": [{"class": name, **asdict(share)} for name, share in assessment.flagged.items()],
        "tables/roc.csv": [{"outcome": outcome.name} | row for outcome in outcomes for row in roc_points(outcome)],
        "tables/calibration.csv": [
            {"outcome": outcome.name, "mean_risk": risk, **asdict(observed)}
            for outcome in outcomes
            for risk, observed in risk_groups(outcome)
        ],
        "tables/decision_curve.csv": [
            {"outcome": outcome.name, "risk": risk, "model": model, "everyone": everyone}
            for outcome in outcomes
            for risk, model, everyone in zip(DECISION_RISKS, *net_benefit(outcome), strict=True)
        ],
        "tables/differences.csv": differences(cohort, findings.model.development),
    }


def _calls(outcome: Outcome) -> Iterator[Row]:
    """The counts at each threshold that called its photographs. A cross-validation has many."""
    if outcome.thresholds is None:
        return
    for threshold in np.unique(outcome.thresholds):
        part = outcome.of(outcome.thresholds == threshold)
        counts = Counter(zip(part.truth == 1, part.margin > 0, strict=True))
        yield {
            "outcome": outcome.name,
            "threshold": float(lowest_positive_risk(threshold)),
            "true_positives": counts[True, True],
            "false_negatives": counts[True, False],
            "false_positives": counts[False, True],
            "true_negatives": counts[False, False],
        }


def _graders(assessment: Assessment) -> Iterator[Row]:
    for outcome, comparison in assessment.graders.items():
        lines = [("(all)", "graders", comparison.agreement)]
        for grader, (own, model) in comparison.graders.items():
            lines += [(grader, "grader", own), (grader, "model", model)]
        for grader, caller, statistics in lines:
            for metric, found in statistics.items():
                yield {"outcome": outcome, "grader": grader, "called_by": caller, "metric": metric, **asdict(found)}


def _predictions(cohort: ScoredCohort, columns: Sequence[str] | None) -> Iterator[Row]:
    """A row for each photograph and outcome, with all that the report's figures are computed from."""
    identity = ["path", "patient", "eye", *(["visit"] if cohort.dataset.has_visits else [])]
    known, groups = cohort.dataset.manifest.select(identity).to_pylist(), cohort.subgroups(columns)
    details: dict[int, Row] = {}
    for place, row in enumerate(cohort.rows):
        details[row] = cohort.quality[place].cells() | {"case": cohort.units[place]}
        details[row] |= {"distance": cohort.distances[place]} if cohort.distances is not None else {}
        details[row] |= {f"subgroup {column}": name for (column, name), members in groups.items() if members[row]}
    rivals = {name: cohort.outcomes_of(cohort.truth, logits) for name, logits in cohort.rivals.items()}
    is_regression = cohort.task.kind == "regression"
    for index, outcome in enumerate(cohort.outcomes):
        for name, outcomes in rivals.items():
            for row, odds in zip(outcomes[index].rows, outcomes[index].log_odds, strict=True):
                details[row] |= {f"{name}_prediction": odds} if is_regression else {f"{name}_risk": expit(odds)}
        for place, row in enumerate(outcome.rows):
            yield known[row] | {"outcome": outcome.name} | _answer(outcome, place, is_regression) | details[row]


def _answer(outcome: Outcome, place: int, is_regression: bool) -> Row:
    """Unrounded, since rounding could tie two risks, or carry one across its threshold."""
    truth, log_odds = outcome.truth[place], float(outcome.log_odds[place])
    if is_regression:
        return {"truth": truth, "prediction": log_odds}
    threshold = None if outcome.thresholds is None else float(lowest_positive_risk(outcome.thresholds[place]))
    called = bool(outcome.margin[place] > 0)
    return {"truth": int(truth), "risk": expit(log_odds), "called_positive": called, "threshold": threshold}
