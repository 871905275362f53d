"""The report of `fit` or `validate`, with its figures, and the card in the model's folder."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import expit

from retlab.clinical.assessment import Assessment, Breakdown
from retlab.clinical.cohorts import Answered
from retlab.clinical.findings import Findings
from retlab.clinical.outcomes import Outcome
from retlab.clinical.performance import Figure
from retlab.data.corpus import Corpus
from retlab.evaluation.subgroups import SMALLEST_CELL, is_free_text
from retlab.reports import study_text as text
from retlab.reports.cohort_table import cohort_table
from retlab.reports.figures import Drawing
from retlab.reports.model_card import as_text
from retlab.reports.pages import render, thumbnail
from retlab.reports.study_figures import TITLES, curves, flow_chart, forest_plot
from retlab.reports.study_methods import LEFT_TO_AUTHORS, methods, tripod_items
from retlab.reports.study_tables import difference_rows, flow
from retlab.stats.metrics import is_one_of_many

Table = list[list[Any]]
DRAWN_OUTCOMES = 16  # the tables have all of them
ERROR_SIDE = 336
SHARES = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}
NAMES = TITLES | SHARES | {"auprc": "AUPRC", "macro_f1": "Macro F1"}


def study_report(findings: Findings) -> tuple[str, str, dict[str, bytes]]:
    """The page, the same without photographs and file names, and each figure by its file's name."""
    files: dict[str, bytes] = {}

    def kept(drawing: Drawing, *names: str) -> str:
        stem = "-".join(re.sub(r"\W+", "_", name).strip("_")[:30] for name in names)
        files[f"figures/{len(files) + 1:02d}-{stem}.svg"] = drawing.content
        return drawing.uri

    def outcome_section(assessment: Assessment, outcome: Outcome, drawn: bool) -> dict[str, Any]:
        names, everyone = (assessment.cohort.name, outcome.name), assessment.of_photographs(outcome.name)
        parts = [part for part in assessment.breakdowns if part.outcome == outcome.name]
        return {
            "name": outcome.name,
            "held": list(text.held_of(findings, assessment, outcome.name)),
            "drawn": drawn,
            "called": text.how_called(findings, assessment, outcome),
            "results": _by_level(findings, assessment.results[outcome.name]),
            "curves": [kept(one, *names, key) for key, one in (curves(assessment, outcome) if drawn else {}).items()],
            "subgroups": _subgroups(parts),
            "forest": kept(forest_plot(parts, everyone), *names, "subgroups") if parts and drawn else None,
            "errors": dict(_worst_errors(assessment.cohort, outcome, findings.settings.report.errors * drawn)),
        }

    cohorts = [
        {
            "title": one.cohort.title,
            "on_whom": text.on_whom(findings, one),
            "how_well": text.how_well(findings, one),
            "held": list(text.what_held(findings, one)),
            "flow": kept(flow_chart(one.cohort.name, flow(findings, one.cohort)), one.cohort.name, "flow"),
            "overall": _by_level(findings, {level: (None, found) for level, found in one.overall.items()}),
            "by_outcome": _by_outcome(one),
            "confusion": _confusion(one.cohort),
            "outcomes": [
                outcome_section(one, outcome, place < DRAWN_OUTCOMES)
                for place, outcome in enumerate(filter(len, one.cohort.outcomes))
            ],
            "flagged": [["Class", "Flagged"], *([name, _share(found)] for name, found in one.flagged.items())],
            "reasons": Counter(quality.reason for quality in one.cohort.quality if quality.reason).most_common(),
            "differences": _differences(findings, one.cohort),
        }
        for one in findings.assessments
    ]
    choices = [
        [row["features"], f"{row['c']:g}", f"{row['score']:.3f}", "chosen" * row["chosen"]] for row in findings.choices
    ]
    score = "Mean squared error" if findings.task.kind == "regression" else "AUROC"
    page = functools.partial(
        render,
        "study.html",
        title=f"{'A model' if findings.development else 'A test of the model'} for {findings.task.name}",
        does=text.what_it_does(findings),
        warnings=findings.warnings,
        cohorts=cohorts,
        cohort_table=cohort_table(findings),
        choices=[["Features", "C", score, ""], *choices] if choices else None,
        methods=" ".join(methods(findings).values()),
        tripod=tripod_items(findings),
        left_to_authors=LEFT_TO_AUTHORS,
        drawn_outcomes=DRAWN_OUTCOMES,
        smallest_cell=SMALLEST_CELL,
        free_text=_free_text(findings),
    )
    return page(shows_photographs=bool(findings.settings.report.errors)), page(shows_photographs=False), files


def study_card(findings: Findings) -> str:
    """It holds no photograph, file name or patient ID."""
    encoder = findings.about["encoder"]
    where = "Its weights are in this folder" if encoder["stored"] else "It is loaded by name, and verified"
    paragraphs = [
        f"# A model for {as_text(findings.task.name)}",
        "**For research, not for diagnosis.** Other cameras and populations need their own test: `retlab validate`.",
        *map(as_text, filter(None, text.summary_lines(findings))),
        *(f"Warning: {as_text(warning)}" for warning in findings.warnings),
        f"The encoder is {as_text(encoder['name'])}. {where}. Its licence applies to this model.",
        "To use it: `retlab predict THIS_FOLDER PHOTOS --out predictions.csv`",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _free_text(findings: Findings) -> list[str]:
    """The kept columns that the report passes over."""
    datasets, asked = (
        [assessment.cohort.dataset for assessment in findings.assessments],
        findings.settings.report.subgroups,
    )
    columns = {column for dataset in datasets for column in dataset.label_columns if is_free_text(dataset, column)}
    return sorted(columns - {*findings.task.columns, *(asked or ())})


def _share(figure: Figure) -> str:
    return f"{text.counted(figure)}\n{text.proportion(figure)}" if figure.of else "none"


def _cell(metric: str, figure: Figure | None) -> str:
    if figure is None:
        return ""
    if metric in SHARES:
        return _share(figure)
    if metric in ("brier", "mean_error"):
        return f"{figure.value:.3g}"
    return text.proportion(figure) if metric.endswith("prevalence") else text.number(figure)


def _by_level(findings: Findings, levels: dict[str, tuple[Any, dict[str, Figure]]]) -> Table:
    stated = f"at {100 * findings.settings.report.prevalence:g}% prevalence"
    names = NAMES | {"ppv_at_prevalence": f"PPV {stated}", "npv_at_prevalence": f"NPV {stated}"}
    metrics = dict.fromkeys(name for _, figures in levels.values() for name in figures if name != "mean_risk")
    rows = [
        [
            names.get(metric, metric.replace("_", " ").capitalize()),
            *(_cell(metric, one.get(metric)) for _, one in levels.values()),
        ]
        for metric in metrics
    ]
    header = [f"{size} {level}" if size else level.capitalize() for level, (size, _) in levels.items()]
    return [["", *header], *rows] if rows else []


def _by_outcome(assessment: Assessment) -> Table:
    metrics = ("auroc", "sensitivity", "specificity")
    if len(assessment.results) < 2:
        return []
    rows = (
        [name, *(_cell(key, assessment.of_photographs(name)[key]) for key in metrics)] for name in assessment.results
    )
    return [["", *map(NAMES.get, metrics)], *rows]


def _subgroups(parts: list[Breakdown]) -> Table:
    rows: Table = []
    for part in parts:
        for value, (size, figures) in part.groups.items():
            rows.append([f"{part.column}: {value}", size, *(_cell(key, figures[key]) for key in part.p_values)])
        tests = ("too few cases" if math.isnan(p) else f"p = {p:.2g}" for p in part.p_values.values())
        rows.append([f"Do they differ by {part.column}?", "", *tests])
    return [["", "Photographs", *map(NAMES.get, parts[0].p_values)], *rows] if parts else []


def _confusion(cohort: Answered) -> Table:
    if not is_one_of_many(cohort.task.kind):
        return []
    classes = cohort.task.classes
    counts = Counter(zip(cohort.targets[cohort.rows, 0].tolist(), cohort.logits.argmax(1).tolist(), strict=True))
    rows = ([name, *(counts[true, called] for called in range(len(classes)))] for true, name in enumerate(classes))
    return [["True class", *(f"called {name}" for name in classes)], *rows]


def _differences(findings: Findings, cohort: Answered) -> Table:
    rows = [
        [name, f"{usual:.4g} ({low:.4g} to {high:.4g})", f"{median:.4g}", text.percent(below), text.percent(above)]
        for name, low, usual, high, median, below, above in map(dict.values, difference_rows(findings, cohort))
    ]
    header = ["", "Development: median (5th to 95th percentile)", "Median here", "Below that range", "Above it"]
    return [header, *rows] if rows else []


def _worst_errors(cohort: Answered, outcome: Outcome, most: int) -> Iterator[tuple[str, list[dict[str, str]]]]:
    regression = cohort.task.kind == "regression"
    excess = outcome.log_odds - outcome.truth if regression else outcome.log_odds
    wrong = np.ones(len(outcome), bool) if regression else (outcome.margin > 0) != (outcome.truth == 1)
    under = excess < 0 if regression else outcome.truth == 1
    titles = ("Most underestimated", "Most overestimated") if regression else ("Missed", "False alarms")
    corpus, reasons = Corpus.of([cohort.dataset]), dict(zip(cohort.rows, cohort.quality, strict=True))
    for title, side, sign in zip(titles, (under, ~under), (1, -1), strict=True):
        places = np.flatnonzero(wrong & side)
        places = places[np.argsort(sign * excess[places], kind="stable")[:most]]
        shown = []
        for place, stored in zip(places, corpus.read(outcome.rows[places]), strict=True):
            row, value = outcome.rows[place], outcome.log_odds[place]
            said = f"{value:.4g} for {outcome.truth[place]:.4g}" if regression else f"risk {text.percent(expit(value))}"
            said += f", flagged as {reasons[row].reason}" * reasons[row].ungradable
            shown.append(
                {
                    "uri": thumbnail(stored, ERROR_SIDE),
                    "path": cohort.dataset.manifest["path"][row].as_py(),
                    "said": said,
                }
            )
        if shown:
            yield title, shown
