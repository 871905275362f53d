"""A study's tables, as rows for its CSV files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.metrics import roc_curve

from retlab.clinical.cohorts import CROSS_VALIDATION, EXTERNAL, TEST, Answered
from retlab.clinical.findings import Findings
from retlab.clinical.outcomes import Outcome
from retlab.clinical.performance import DECISION_RISKS, net_benefit, risk_groups
from retlab.clinical.profile import differences
from retlab.data.tasks import Kind
from retlab.reports.cohort_table import cohort_table
from retlab.stats.calibration import lowest_positive_risk

Row = dict[str, Any]
ALL_OUTCOMES = "(all)"


def all_tables(findings: Findings) -> dict[str, list[Row]]:
    """By file. Only `predictions.csv` names photographs and patients."""
    tables: dict[str, list[Row]] = {"tables/choices.csv": findings.choices}
    header, *rows = cohort_table(findings)
    tables["tables/cohorts.csv"] = [dict(zip(header, row, strict=True)) for row in rows]
    for assessment in findings.assessments:
        cohort = assessment.cohort
        outcomes = [one for one in cohort.outcomes if len(one) and findings.task.kind != "regression"]
        by_outcome = {ALL_OUTCOMES: {key: (None, one) for key, one in assessment.overall.items()}} | assessment.results
        own = {
            "results.csv": [
                {"outcome": outcome, "level": level, "n": size, "metric": metric, **asdict(figure)}
                for outcome, levels in by_outcome.items()
                for level, (size, figures) in levels.items()
                for metric, figure in figures.items()
            ],
            "predictions.csv": list(_predictions(cohort, findings.settings.report.subgroups)),
            "tables/thresholds.csv": [row for outcome in outcomes for row in _calls(outcome)],
            "tables/flow.csv": [{"step": step, "photographs": count} for step, count in flow(findings, cohort)],
            "tables/subgroups.csv": [
                {"outcome": part.outcome, "column": part.column, "group": group, "photographs": size, "metric": metric}
                | asdict(figures[metric])
                | {"p_of_difference": p_value}
                for part in assessment.breakdowns
                for group, (size, figures) in part.groups.items()
                for metric, p_value in part.p_values.items()
            ],
            "tables/ungradable.csv": [{"class": name, **asdict(one)} for name, one in assessment.flagged.items()],
            "tables/roc.csv": [{"outcome": one.name} | row for one in outcomes for row in roc_points(one)],
            "tables/calibration.csv": [
                {"outcome": one.name, "mean_risk": risk, **asdict(observed)}
                for one in outcomes
                for risk, observed in risk_groups(one)
            ],
            "tables/decision_curve.csv": [
                {"outcome": one.name, "risk": risk, "model": model, "everyone": everyone}
                for one in outcomes
                for risk, model, everyone in zip(DECISION_RISKS, *net_benefit(one), strict=True)
            ],
            "tables/differences.csv": difference_rows(findings, cohort),
        }
        for file, found in own.items():
            tables.setdefault(file, []).extend({"dataset": cohort.name, "role": cohort.role} | row for row in found)
    return {file: rows for file, rows in tables.items() if rows}


def flow(findings: Findings, cohort: Answered) -> list[tuple[str, int]]:
    """The files that were found, those left out for each reason, and what became of the rest."""
    unreadable = cohort.dataset.record.details["problems"].get("unreadable", 0)
    labelled = int(np.sum(~np.isnan(cohort.targets).all(1)))
    developed = findings.development.rows if findings.development and cohort.role != EXTERNAL else cohort.rows[:0]
    if cohort.role == EXTERNAL:
        used = {"Tested": len(cohort.rows)}
    elif np.array_equal(developed, cohort.rows):
        used = {"Developed on and cross-validated": len(cohort.rows)}
    else:
        used = {"Development": len(developed), "Tested" if cohort.role == TEST else "Cross-validated": len(cohort.rows)}
    overlap = "patient or copy " + ("seen in training" if cohort.role == EXTERNAL else "in both training and test")
    return [
        ("Found", len(cohort.targets) + unreadable),
        ("Left out: unreadable", unreadable),
        ("Left out: no label", len(cohort.targets) - labelled),
        (f"Left out: {overlap}", labelled - len(np.union1d(developed, cohort.rows))),
        *used.items(),
    ]


def roc_points(outcome: Outcome) -> list[Row]:
    if len(np.unique(outcome.truth)) < 2:
        return []
    points = zip(*roc_curve(outcome.truth, outcome.log_odds), strict=True)
    return [{"risk": expit(odds), "sensitivity": found, "specificity": 1 - alarms} for alarms, found, odds in points]


def difference_rows(findings: Findings, cohort: Answered) -> list[Row]:
    if not findings.profile or cohort.role in (TEST, CROSS_VALIDATION):
        return []
    return [
        {"measurement": one.measurement}
        | dict(zip(("development_5%", "development_median", "development_95%"), one.development, strict=True))
        | {"median": one.median, "share_below": one.below, "share_above": one.above}
        for one in differences(cohort, findings.profile)
    ]


def _calls(outcome: Outcome) -> Iterator[Row]:
    """The counts at each threshold that called its photographs. A cross-validation has one for each fold."""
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


def _predictions(cohort: Answered, columns: Sequence[str] | None) -> Iterator[Row]:
    """A row for each photograph and outcome, with all that the report's figures are computed from."""
    known = cohort.dataset.manifest.select(["path", "patient", "eye"]).to_pylist()
    groups, more = cohort.subgroups(columns), {}
    for place, row in enumerate(cohort.rows):
        more[row] = cohort.quality[place].cells() | {"case": cohort.units[place]}
        more[row] |= {"distance": cohort.distances[place]} if cohort.distances is not None else {}
        more[row] |= {f"subgroup {column}": name for (column, name), members in groups.items() if members[row]}
    for outcome in cohort.outcomes:
        for place, row in enumerate(outcome.rows):
            yield known[row] | {"outcome": outcome.name} | _answer(outcome, place, cohort.task.kind) | more[row]


def _answer(outcome: Outcome, place: int, kind: Kind) -> Row:
    """Unrounded, since rounding could tie two risks, or carry one across its threshold."""
    truth, log_odds = outcome.truth[place], float(outcome.log_odds[place])
    if kind == "regression":
        return {"truth": truth, "prediction": log_odds}
    threshold = None if outcome.thresholds is None else float(lowest_positive_risk(outcome.thresholds[place]))
    called = bool(outcome.margin[place] > 0)
    return {"truth": int(truth), "risk": expit(log_odds), "called_positive": called, "threshold": threshold}
