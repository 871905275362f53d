"""The page of `fit` or `validate`, with its tables and figures."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import expit

from retlab.clinical.assessment import Assessment, Breakdown, Result
from retlab.clinical.cohorts import RECALIBRATED, ScoredCohort
from retlab.clinical.findings import StudyFindings
from retlab.clinical.graders import GraderComparison
from retlab.clinical.outcomes import Outcome
from retlab.clinical.performance import Statistic
from retlab.clinical.profile import differences
from retlab.data.corpus import Corpus
from retlab.evaluation.subgroups import SMALLEST_CELL, is_free_text
from retlab.reports import study_text as text
from retlab.reports.cohort_table import cohort_table
from retlab.reports.figures import Drawing
from retlab.reports.formats import number, p_value, percent
from retlab.reports.pages import render, thumbnail
from retlab.reports.study_figures import curves, flow_chart, forest_plot
from retlab.reports.study_methods import LEFT_TO_AUTHORS, methods, tripod_items
from retlab.reports.study_tables import flow
from retlab.stats.bootstrap import LEAST_CASES
from retlab.stats.metrics import is_one_of_many

Table = list[list[Any]]
DRAWN_OUTCOMES = 16  # the tables have all of them
ERROR_SIDE = 336
RATES = ("sensitivity", "specificity")
SHARES = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}
NAMES = text.TITLES | SHARES | {"auprc": "AUPRC", "macro_f1": "Macro F1"}


class FigureFiles(dict[str, bytes]):
    """The page's figures, each also as a file of its own."""

    def keep(self, drawing: Drawing, *names: str) -> str:
        """Returns what the page shows."""
        stem = "-".join(re.sub(r"\W+", "_", name).strip("_")[:30] for name in names)
        self[f"figures/{len(self) + 1:02d}-{stem}.svg"] = drawing.content
        return drawing.uri


def study_report(findings: StudyFindings) -> tuple[str, str, dict[str, bytes]]:
    """The page, the same without photographs and file names, and each figure by its file's name."""
    files = FigureFiles()
    page = functools.partial(
        render,
        "study.html",
        title=f"{'A model' if findings.development else 'A test of the model'} for {findings.task.name}",
        does=text.what_it_does(findings),
        warnings=findings.warnings,
        cohorts=[_cohort_section(findings, assessment, files) for assessment in findings.assessments],
        cohort_table=cohort_table(findings),
        choices=_choices(findings),
        methods=" ".join(methods(findings).values()),
        tripod=tripod_items(findings),
        left_to_authors=LEFT_TO_AUTHORS,
        drawn_outcomes=DRAWN_OUTCOMES,
        smallest_cell=SMALLEST_CELL,
        least_cases=LEAST_CASES,
        free_text=_free_text(findings),
    )
    return page(shows_photographs=bool(findings.settings.report.errors)), page(shows_photographs=False), files


def _cohort_section(findings: StudyFindings, assessment: Assessment, files: FigureFiles) -> dict[str, Any]:
    cohort = assessment.cohort
    is_new = cohort.role != RECALIBRATED  # whose photographs have a section already
    return {
        "title": cohort.title,
        "is_new": is_new,
        "on_whom": text.on_whom(findings, assessment),
        "how_well": text.how_well(findings, assessment),
        "held": list(text.what_held(findings, assessment)),
        "flow": is_new and files.keep(flow_chart(cohort.name, flow(findings, cohort)), cohort.name, "flow"),
        "overall": _by_level(findings, cohort, assessment.overall),
        "by_outcome": _by_outcome(assessment),
        "confusion": _confusion(cohort),
        "outcomes": [
            _outcome_section(findings, assessment, outcome, files, is_drawn=place < DRAWN_OUTCOMES)
            for place, outcome in enumerate(assessment.outcomes)
        ],
        "flagged": [["Class", "Flagged"], *([name, _share(found)] for name, found in assessment.flagged.items())],
        "reasons": Counter(quality.reason for quality in cohort.quality if quality.reason).most_common(),
        "differences": _differences(findings, cohort),
    }


def _outcome_section(
    findings: StudyFindings, assessment: Assessment, outcome: Outcome, files: FigureFiles, is_drawn: bool
) -> dict[str, Any]:
    cohort, everyone = assessment.cohort, assessment.of_photographs(outcome.name)
    breakdowns = [breakdown for breakdown in assessment.breakdowns if breakdown.outcome == outcome.name]
    drawings = curves(assessment, outcome) if is_drawn else {}
    drawings |= {"subgroups": forest_plot(breakdowns, everyone)} if is_drawn and breakdowns else {}
    pictures = {kind: files.keep(drawing, cohort.name, outcome.name, kind) for kind, drawing in drawings.items()}
    return {
        "name": outcome.name,
        "held": list(text.held_of(findings, assessment, outcome)),
        "drawn": is_drawn,
        "called": text.how_called(findings, assessment, outcome),
        "results": _by_level(findings, cohort, assessment.results[outcome.name]),
        "forest": pictures.pop("subgroups", None),
        "curves": list(pictures.values()),
        "added": _added(findings, assessment, outcome),
        "graders": _graders(assessment.graders.get(outcome.name)),
        "subgroups": _subgroups(breakdowns),
        "errors": dict(_worst_errors(cohort, outcome, findings.settings.report.errors if is_drawn else 0)),
    }


def _free_text(findings: StudyFindings) -> list[str]:
    """The kept columns that the report passes over."""
    datasets = [assessment.cohort.dataset for assessment in findings.assessments]
    columns = {column for dataset in datasets for column in dataset.label_columns if is_free_text(dataset, column)}
    return sorted(columns - {*findings.task.columns, *(findings.settings.report.subgroups or ())})


def _share(found: Statistic) -> str:
    return f"{found.count} of {found.of}\n{text.proportion(found)}" if found.of else "none"


def _cell(metric: str, found: Statistic | None) -> str:
    if found is None:
        return ""
    if metric in SHARES:
        return _share(found)
    if metric in ("brier", "mean_error"):
        return number(found.value, ".3g")
    return text.proportion(found) if metric.endswith("prevalence") else text.estimate(found)


def _by_level(findings: StudyFindings, cohort: ScoredCohort, levels: dict[str, Result]) -> Table:
    stated = f"at {percent(findings.settings.report.prevalence, 'g')} prevalence"
    names = NAMES | {"ppv_at_prevalence": f"PPV {stated}", "npv_at_prevalence": f"NPV {stated}"}
    columns = [result.statistics for result in levels.values()]
    rows = [
        [names.get(metric, metric.replace("_", " ").capitalize()), *(_cell(metric, own.get(metric)) for own in columns)]
        for metric in dict.fromkeys(name for column in columns for name in column if name != "mean_risk")
    ]
    header = [
        f"{size} {text.level_title(cohort, level)}" if size else level.capitalize()
        for level, (size, _) in levels.items()
    ]
    return [["", *header], *rows] if rows else []


def _by_outcome(assessment: Assessment) -> Table:
    metrics = ("auroc", *RATES)
    rows = [
        [name, *(_cell(metric, assessment.of_photographs(name).get(metric)) for metric in metrics)]
        for name in assessment.results
    ]
    return [["", *map(NAMES.get, metrics)], *rows] if len(rows) > 1 else []


def _added(findings: StudyFindings, assessment: Assessment, outcome: Outcome) -> Table:
    if outcome.name not in assessment.added:
        return []
    metric, models, _ = assessment.added[outcome.name]
    covariates = f"the covariates ({', '.join(findings.covariates)})"
    titles = ["The photograph alone", f"Only {covariates}", "Both combined", "Combined, minus the covariates alone"]
    return [["Model", NAMES[metric]], *map(list, zip(titles, map(text.estimate, models.values()), strict=True))]


def _graders(comparison: GraderComparison | None) -> Table:
    if comparison is None:
        return []
    rows = [
        [grader, *(_share(point[rate]) for rate in RATES for point in points)]
        for grader, points in comparison.graders.items()
    ]
    return [["Grader", *(f"{whose} {rate}" for rate in RATES for whose in ("Their", "The model's"))], *rows]


def _subgroups(breakdowns: list[Breakdown]) -> Table:
    rows: Table = []
    for breakdown in breakdowns:
        for value, (size, found) in breakdown.groups.items():
            rows.append([f"{breakdown.column}: {value}", size, *(_cell(key, found[key]) for key in breakdown.p_values)])
        tests = (p_value(p, "too few cases") for p in breakdown.p_values.values())
        rows.append([f"Do they differ by {breakdown.column}? (p-value)", "", *tests])
    return [["", "Photographs", *map(NAMES.get, breakdowns[0].p_values)], *rows] if breakdowns else []


def _confusion(cohort: ScoredCohort) -> Table:
    if not is_one_of_many(cohort.task.kind):
        return []
    classes = cohort.task.classes
    counts = Counter(zip(cohort.truth[:, 0].tolist(), cohort.logits.argmax(1).tolist(), strict=True))
    rows = ([name, *(counts[true, called] for called in range(len(classes)))] for true, name in enumerate(classes))
    return [["True class", *(f"called {name}" for name in classes)], *rows]


def _differences(findings: StudyFindings, cohort: ScoredCohort) -> Table:
    measured = differences(cohort, findings.model.development)
    rows = [
        [name, f"{usual:.4g} ({low:.4g} to {high:.4g})", f"{median:.4g}", percent(below), percent(above)]
        for name, low, usual, high, median, below, above in map(dict.values, measured)
    ]
    header = ["", "Development: median (5th to 95th percentile)", "Median here", "Below that range", "Above it"]
    return [header, *rows] if rows else []


def _choices(findings: StudyFindings) -> Table:
    rows = [
        [choice["features"], f"{choice['c']:g}", number(choice["score"]), "chosen" if choice["chosen"] else ""]
        for choice in findings.choices
    ]
    score = "Mean squared error" if findings.task.kind == "regression" else "AUROC"
    return [["Features", "C", score, ""], *rows] if rows else []


def _worst_errors(cohort: ScoredCohort, outcome: Outcome, most: int) -> Iterator[tuple[str, list[dict[str, str]]]]:
    """For each kind of error, its title and its photographs, the worst first."""
    is_regression = cohort.task.kind == "regression"
    if is_regression:
        excess = outcome.log_odds - outcome.truth
        kinds = {"Most underestimated": (excess < 0, excess), "Most overestimated": (excess >= 0, -excess)}
    else:
        is_positive, is_called = outcome.truth == 1, outcome.margin > 0
        kinds = {
            "Missed": (is_positive & ~is_called, outcome.log_odds),
            "False alarms": (is_called & ~is_positive, -outcome.log_odds),
        }
    corpus, qualities = Corpus.of([cohort.dataset]), dict(zip(cohort.rows, cohort.quality, strict=True))

    def shown(place: int, stored: bytes) -> dict[str, str]:
        row, value = outcome.rows[place], outcome.log_odds[place]
        said = f"{value:.4g} for {outcome.truth[place]:.4g}" if is_regression else f"risk {percent(expit(value))}"
        if qualities[row].ungradable:
            said += f", flagged as {qualities[row].reason}"
        return {
            "uri": thumbnail(stored, ERROR_SIDE),
            "path": cohort.dataset.manifest["path"][row].as_py(),
            "said": said,
        }

    for title, (is_error, mildness) in kinds.items():
        worst = sorted(np.flatnonzero(is_error).tolist(), key=mildness.__getitem__)[:most]
        if worst:
            yield title, list(map(shown, worst, corpus.read(outcome.rows[worst])))
