"""An evaluation's `report.html`. It shows no photograph, file name or patient ID."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from retlab.evaluation.comparison import METRIC_TITLES
from retlab.evaluation.photographs import Features
from retlab.evaluation.plan import Cell
from retlab.evaluation.results import Results
from retlab.evaluation.scoring import (
    CALIBRATED,
    CHANGED_BY_TEMPERATURE,
    SUBGROUP_DRAWS,
    Interval,
    predictions_by_fit,
    times_scored,
)
from retlab.reports.evaluation_figures import MIN_PER_BIN, Figures
from retlab.reports.evaluation_summary import broadest, leaderboard_table, subject, with_interval
from retlab.reports.pages import render
from retlab.reports.robustness_figures import abstention_figure, shift_figure
from retlab.stats.bootstrap import LEAST_CASES
from retlab.stats.significance import ALPHA, smallest_wilcoxon_p

MAX_PLOTTED_PHOTOGRAPHS = 2000
Table = list[list[str]]  # the first row is the header


def evaluation_report(
    results: Results, summary: Mapping[str, Any], features: Mapping[str, Mapping[str, Features]]
) -> str:
    by_subject: dict[str, list[Cell]] = {}
    for cell in results.scores:
        by_subject.setdefault(subject(cell, results.plan.datasets), []).append(cell)
    figures = Figures(list(features))
    return render(
        "evaluation.html",
        title="Which encoder?" if len(features) > 1 else f"Evaluation of {next(iter(features))}",
        summary=summary,
        on_validation=results.plan.settings.splits.score_on != "test",
        draws=results.plan.settings.report.draws,
        least_cases=LEAST_CASES,
        other_budgets=[(results.labels_used(group), results.verdicts[group]) for group in broadest(results)[1:]],
        leaderboard=leaderboard_table(summary["leaderboard"], with_intervals=True),
        weights=[["Task", "Weight"], *_unequal_weights(results)],
        subgroup_draws=min(SUBGROUP_DRAWS, results.plan.settings.report.draws),
        ranks=[["Labels", "Encoder", "Mean rank", "Tasks"], *_ranks(results)],
        sections=[_Section(results, cells, figures).describe(features) for cells in by_subject.values()],
    )


def _unequal_weights(results: Results) -> Table:
    """Of the tasks in a mean. Empty if all count alike."""
    members = (pair for weights in results.weights.values() for pair in weights.items())
    by_task = {subject(cell, results.plan.datasets): f"{weight:.3g}" for cell, weight in members}
    return [list(pair) for pair in by_task.items()] if len(set(by_task.values())) > 1 else []


def _ranks(results: Results) -> Iterator[list[str]]:
    for row in results.tables.get("ranks.csv", []):
        labels = results.labels_used(Cell("", "", "", row["protocol"], row["budget"], ""))
        yield [labels, row["encoder"], f"{row['mean_rank']:.2f}", str(row["tasks"])]


def _number(value: float, digits: int = 3) -> str:
    return "" if math.isnan(value) else f"{value:.{digits}f}"


class _Section:
    """One task on one dataset. Its details are of each encoder's cell with the most labels."""

    def __init__(self, results: Results, cells: list[Cell], figures: Figures) -> None:
        self.results, self.cells, self.figures = results, cells, figures
        self.cohort = results.plan.cohort_of(cells[0])
        self.task, self.metric = self.cohort.task, results.metric_of(cells[0])
        self.by_labels = sorted(cells, key=lambda cell: results.scores[cell].train_labels)
        # A rival of the probe gives way to it, unless it leaves a model of its own.
        rivals = {cell for cell in cells if (one := results.protocol_of(cell)).baseline and not one.saves_model}
        self.main = {cell.encoder: cell for cell in self.by_labels if cell not in rivals}
        self.scores = {name: results.scores[cell] for name, cell in self.main.items()}
        self.first = next(iter(self.main.values()))

    def describe(self, features: Mapping[str, Mapping[str, Features]]) -> dict[str, Any]:
        first, scores, datasets = self.first, self.results.scores[self.first], self.results.plan.datasets
        repeats = max(len(self.results.scores[cell].repeats) for cell in self.cells)
        left_out = [name for index, name in enumerate(self.task.classes) if index not in scores.by_class]
        return {
            "title": subject(first, datasets),
            "task": self.task,
            "design": self._design(),
            "headcount": self.results.headcount(first),
            "scores": scores,
            "specificity": self.cohort.specificity,
            "detail_of": self.results.labels_used(first),
            "verdicts": [
                (self.results.labels_used(group), text)
                for group, text in self.results.verdicts.items()
                if subject(group, datasets) == subject(first, datasets)
            ],
            "left_out": left_out if self.task.kind not in ("binary", "regression") else [],
            "notes": dict.fromkeys(filter(None, (self.results.protocol_of(cell).note() for cell in self.cells))),
            "overviews": self._overviews(),
            "details": self._details(features, first.dataset),
            "comparisons": self._comparisons(),
            "wilcoxon_floor": (repeats, smallest_wilcoxon_p(repeats))
            if repeats > 1 and smallest_wilcoxon_p(repeats) > ALPHA
            else None,
            "tables": {
                "All metrics": self._metrics(),
                "AUROC of each class or label": self._by_class(),
                f"Change in {METRIC_TITLES[self.metric]} under shift": self._shifts(),
                "Templates": self._templates(),
            },
            "subgroups": self._subgroups(),
        }

    def _design(self) -> str:
        splits, on_test = self.cohort.splits, self.results.plan.settings.splits.score_on == "test"
        if self.first.is_external:
            return "An external set, only ever tested"
        if len(splits.folds) == 1:
            return "Official split" if on_test else "Validation part"
        grouping = (
            "with copies kept together" if self.results.headcount(self.first).without_patient else "grouped by patient"
        )
        return (
            f"{len(splits.folds)} folds{'' if on_test else ' of the training and validation photographs'}, {grouping}"
        )

    def _overviews(self) -> list[str]:
        scores, title, found = self.results.scores, METRIC_TITLES[self.metric], []
        if any(method.budget.is_subset for method in self.results.methods.values()):
            points: dict[tuple[str, str], list[tuple[float, Interval]]] = {}
            for cell in self.by_labels:
                line = points.setdefault((cell.encoder, self.results.protocol_of(cell).title), [])
                line.append((scores[cell].train_labels, scores[cell].intervals[self.metric]))
            found.append(self.figures.label_efficiency(title, dict(sorted(points.items()))))
        if epochs := {cell.encoder: rows for cell in self.cells if (rows := self.results.epochs.get(cell))}:
            found.append(
                self.figures.epochs("Minus squared error" if self.task.kind == "regression" else "AUROC", epochs)
            )
        if prompted := {cell.encoder: scores[cell] for cell in self.cells if scores[cell].by_prompt}:
            values = {
                name: {prompt: v[self.metric] for prompt, v in one.by_prompt.items()} for name, one in prompted.items()
            }
            found.append(self.figures.prompts(title, values))
        if lines := self._lines("abstention.csv"):
            found.append(abstention_figure(lines))
        if lines := self._lines("shift.csv"):
            found.append(shift_figure(title, lines))
        return found

    def _lines(self, table: str) -> dict[str, list[dict[str, Any]]]:
        """The rows of each encoder under each protocol, at its largest budget."""
        largest = {(cell.encoder, cell.protocol): cell for cell in self.by_labels}.values()
        lines: dict[str, list[dict[str, Any]]] = {}
        for row in self.results.tables.get(table, []):
            if (cell := Cell(*(row[name] for name in Cell._fields))) in largest:
                lines.setdefault(f"{cell.encoder}, {self.results.labels_used(cell)}", []).append(row)
        return lines

    def _shifts(self) -> Table:
        lines = self._lines("shift.csv")
        return [["Shift", *lines]] + [
            [f"{rows[0]['shift']} {rows[0]['strength']}"]
            + [with_interval(row["change"], row["change_low"], row["change_high"]) for row in rows]
            for rows in zip(*lines.values(), strict=True)
        ]

    def _details(self, features: Mapping[str, Mapping[str, Features]], dataset: str) -> list[tuple[str, str]]:
        fits = {name: predictions_by_fit(self.results.predictions[cell]) for name, cell in self.main.items()}
        if self.task.kind == "regression":
            found = [("Predictions against the truth", self.figures.regression(fits))]
        else:
            found = [
                (
                    f"Curves; reliability leaves out bins of fewer than {MIN_PER_BIN} photographs",
                    self.figures.curves(self.task, fits),
                )
            ]
        if self.task.kind not in ("regression", "multilabel"):
            caption = "Confusion" + " at the model's threshold" * (self.task.kind == "binary")
            caption += ", as a mean over fits" * (times_scored(fits[self.first.encoder]) > 1)
            found.append((caption, self.figures.confusion(self.task, fits)))
        targets, rows = self.cohort.targets_in(dataset), self.results.plan.rows(dataset)
        labelled = rows[~np.isnan(targets[rows]).all(1)]
        rows = np.random.default_rng(0).permutation(labelled)[:MAX_PLOTTED_PHOTOGRAPHS]
        if len(rows) > 2:
            shown = {name: features[name][dataset][rows] for name in self.main}
            caption = "Principal components of the frozen features"
            caption += f", for {len(rows)} of {len(labelled)} photographs" * (len(rows) < len(labelled))
            found.append((caption, self.figures.components(self.task, shown, targets[rows])))
        return found

    def _comparisons(self) -> Table:
        header = ["Labels", "Pair", "Difference", "p", "Holm p", "DeLong p", "Paired t p", "Wilcoxon p"]
        return [header] + [
            [
                self.results.labels_used(found.cell),
                f"{found.cell.encoder} − {f'its {found.other_protocol}' if found.other_protocol else found.other}",
                with_interval(found.difference, found.ci_low, found.ci_high),
                *(_number(p, 4) for p in (found.p_value, found.p_holm, found.delong_p)),
                *(_number(found.by_fold[name], 4) for name in ("paired_t_p", "wilcoxon_p")),
            ]
            for found in self.results.comparisons
            if found.cell in self.cells
        ]

    def _metrics(self) -> Table:
        names = next(iter(self.scores.values())).intervals
        shown = [name for name in names if not name.startswith(CALIBRATED) or name.endswith(CHANGED_BY_TEMPERATURE)]
        return [["Metric", *self.scores]] + [
            [name, *(with_interval(*s.intervals[name]) for s in self.scores.values())] for name in shown
        ]

    def _by_class(self) -> Table:
        first = self.results.scores[self.first]
        return [["", "Cases", *self.scores]] + [
            [self.task.classes[index], f"{first.cases.positive[index]:.0f}"]
            + [_number(s.by_class.get(index, math.nan)) for s in self.scores.values()]
            for index in (first.by_class if self.task.kind != "binary" else ())
        ]

    def _templates(self) -> Table:
        return [["Encoder", "Prompt", METRIC_TITLES[self.metric]]] + [
            [row["encoder"], row["prompt"], _number(row["value"])]
            for row in self.results.tables.get("prompts.csv", [])
            if row["metric"] == self.metric and Cell(*(row[name] for name in Cell._fields)) in self.cells
        ]

    def _subgroups(self) -> Table:
        table = [["Subgroup", "Scored", *self.scores]]
        for key, (rows, _) in self.results.scores[self.first].by_subgroup.items():
            estimates = (scores.by_subgroup[key][1] for scores in self.scores.values())
            shown = (with_interval(found.value, *found.interval()) for found in estimates)
            table.append([": ".join(key), str(self.results.headcount(self.first, rows)), *shown])
        return table
