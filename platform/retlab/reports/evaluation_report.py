"""An evaluation's `report.html`. It shows no photograph, file name or patient ID."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from retlab.evaluation.cohorts import labelled_rows
from retlab.evaluation.comparison import METRIC_TITLES
from retlab.evaluation.photographs import Features
from retlab.evaluation.plan import Cell
from retlab.evaluation.result_tables import Tables, cell_of
from retlab.evaluation.results import Results, Row
from retlab.evaluation.scoring import SUBGROUP_DRAWS, Interval, interval_of, predictions_by_fit, times_scored
from retlab.reports.evaluation_figures import MIN_PER_BIN, Figures, abstention_figure, shift_figure
from retlab.reports.evaluation_summary import Table, beside_the_answer, leaderboard_table, subject
from retlab.reports.formats import number, with_interval
from retlab.reports.pages import render
from retlab.stats.bootstrap import LEAST_CASES
from retlab.stats.significance import ALPHA, smallest_wilcoxon_p

MAX_PLOTTED_PHOTOGRAPHS = 2000
FeaturesByEncoder = Mapping[str, Mapping[str, Features]]  # and then by dataset
_or_blank = functools.partial(number, undefined="")


def evaluation_report(results: Results, tables: Tables, summary: Mapping[str, Any], features: FeaturesByEncoder) -> str:
    by_subject: dict[str, list[Cell]] = {}
    for cell in results.scores:
        by_subject.setdefault(subject(cell, results.plan.datasets), []).append(cell)
    figures = Figures(list(features))
    return render(
        "evaluation.html",
        title="Which encoder?" if len(features) > 1 else f"Evaluation of {next(iter(features))}",
        summary=summary,
        on_validation=results.scored_part != "test",
        draws=results.plan.settings.report.draws,
        least_cases=LEAST_CASES,
        other_budgets=beside_the_answer(results),
        leaderboard=leaderboard_table(summary["leaderboard"], with_intervals=True),
        weights=[["Task", "Weight"], *_unequal_weights(results)],
        subgroup_draws=min(SUBGROUP_DRAWS, results.plan.settings.report.draws),
        ranks=_ranks(results, tables),
        sections=[_Section(results, tables, cells, figures).describe(features) for cells in by_subject.values()],
    )


def _unequal_weights(results: Results) -> Table:
    """Of the tasks in a mean. Empty if all count alike."""
    members = (pair for weights in results.weights.values() for pair in weights.items())
    by_task = {subject(cell, results.plan.datasets): f"{weight:.3g}" for cell, weight in members}
    return [list(pair) for pair in by_task.items()] if len(set(by_task.values())) > 1 else []


def _ranks(results: Results, tables: Tables) -> Table:
    table = [["Labels", "Encoder", "Mean rank", "Tasks"]]
    for row in tables.get("ranks.csv", []):
        labels = results.labels_used(Cell("", "", "", row["protocol"], row["budget"], ""))
        table.append([labels, row["encoder"], number(row["mean_rank"], ".2f"), str(row["tasks"])])
    return table


class _Section:
    """One task on one dataset. Its details are of each encoder's cell with the most labels."""

    def __init__(self, results: Results, tables: Tables, cells: list[Cell], figures: Figures) -> None:
        self.results, self.tables, self.cells, self.figures = results, tables, cells, figures
        self.cohort = results.plan.cohort_of(cells[0])
        self.task, self.metric = self.cohort.task, results.scores[cells[0]].primary
        self.by_labels = sorted(cells, key=lambda cell: results.scores[cell].train_labels)
        self.main = {cell.encoder: cell for cell in self.by_labels if not results.protocol_of(cell).is_rival}
        self.scores = {name: results.scores[cell] for name, cell in self.main.items()}
        self.first = next(iter(self.main.values()))

    def describe(self, features: FeaturesByEncoder) -> dict[str, Any]:
        """The values that the template shows."""
        results, scores = self.results, self.results.scores[self.first]
        title = subject(self.first, results.plan.datasets)
        groups = [group for group in results.verdicts if subject(group, results.plan.datasets) == title]
        repeats = max(len(results.scores[cell].repeats) for cell in self.cells)
        wilcoxon_is_powerless = repeats > 1 and smallest_wilcoxon_p(repeats) > ALPHA
        left_out = [name for index, name in enumerate(self.task.classes) if index not in scores.by_class]
        return {
            "title": title,
            "task": self.task,
            "design": self._design(),
            "headcount": results.headcount(self.first),
            "scores": scores,
            "specificity": self.cohort.specificity,
            "detail_of": results.labels_used(self.first),
            "verdicts": [(results.labels_used(group), results.whole_verdict(group)) for group in groups],
            "left_out": [] if self.task.kind == "binary" else left_out,
            "notes": dict.fromkeys(filter(None, (results.protocol_of(cell).note() for cell in self.cells))),
            "overviews": self._overviews(),
            "details": self._details(features),
            "comparisons": self._comparisons(),
            "wilcoxon_floor": (repeats, smallest_wilcoxon_p(repeats)) if wilcoxon_is_powerless else None,
            "tables": {
                "All metrics": self._metrics(),
                "AUROC of each class or label": self._by_class(),
                f"Change in {METRIC_TITLES[self.metric]} under shift": self._shifts(),
                "Templates": self._templates(),
            },
            "subgroups": self._subgroups(),
        }

    def _design(self) -> str:
        folds, on_test = len(self.cohort.splits.folds), self.results.scored_part == "test"
        if self.first.is_external:
            return "An external set, only ever tested"
        if folds == 1:
            return "Official split" if on_test else "Validation part"
        lacks_patients = self.results.headcount(self.first).without_patient
        grouping = "with copies kept together" if lacks_patients else "grouped by patient"
        return f"{folds} folds{'' if on_test else ' of the training and validation photographs'}, {grouping}"

    def _overviews(self) -> list[str]:
        """The figures that compare protocols and budgets."""
        scores, metric, images = self.results.scores, METRIC_TITLES[self.metric], []
        if any(method.budget.is_subset for method in self.results.methods.values()):
            points: dict[tuple[str, str], list[tuple[float, Interval]]] = {}
            for cell in self.by_labels:
                line = points.setdefault((cell.encoder, self.results.protocol_of(cell).title), [])
                line.append((scores[cell].train_labels, scores[cell].intervals[self.metric]))
            images.append(self.figures.label_efficiency(metric, dict(sorted(points.items()))))
        if epochs := {cell.encoder: rows for cell in self.cells if (rows := self.results.epochs.get(cell))}:
            validated_by = "Minus squared error" if self.task.kind == "regression" else "AUROC"
            images.append(self.figures.epochs(validated_by, epochs))
        if prompted := {cell.encoder: scores[cell].by_prompt for cell in self.cells if scores[cell].by_prompt}:
            images.append(self.figures.prompts(self.metric, prompted))
        if lines := self._lines("abstention.csv"):
            images.append(abstention_figure(lines))
        if lines := self._lines("shift.csv"):
            images.append(shift_figure(metric, lines))
        return images

    def _details(self, features: FeaturesByEncoder) -> list[tuple[str, str]]:
        """Captions and figures."""
        fits = {name: predictions_by_fit(self.results.predictions[cell]) for name, cell in self.main.items()}
        if self.task.kind == "regression":
            details = [("Predictions against the truth", self.figures.regression(fits))]
        else:
            caption = f"Curves; reliability leaves out bins of fewer than {MIN_PER_BIN} photographs"
            details = [(caption, self.figures.curves(self.task, fits))]
        if self.task.kind not in ("regression", "multilabel"):
            caption = "Confusion at the model's threshold" if self.task.kind == "binary" else "Confusion"
            if times_scored(fits[self.first.encoder]) > 1:
                caption += ", as a mean over fits"
            details.append((caption, self.figures.confusion(self.task, fits)))

        dataset = self.first.dataset
        targets = self.cohort.targets_in(dataset)
        labelled = np.intersect1d(self.results.plan.rows(dataset), labelled_rows(targets))
        rows = np.random.default_rng(0).permutation(labelled)[:MAX_PLOTTED_PHOTOGRAPHS]
        if len(rows) > 2:
            caption = "Principal components of the frozen features"
            if len(rows) < len(labelled):
                caption += f", for {len(rows)} of {len(labelled)} photographs"
            shown = {name: features[name][dataset][rows] for name in self.main}
            details.append((caption, self.figures.components(self.task, shown, targets[rows])))
        return details

    def _lines(self, table: str) -> dict[str, list[Row]]:
        """The rows of each encoder under each protocol, at its largest budget."""
        largest = {(cell.encoder, cell.protocol): cell for cell in self.by_labels}.values()
        lines: dict[str, list[Row]] = {}
        for row in self.tables.get(table, []):
            if (cell := cell_of(row)) in largest:
                lines.setdefault(f"{cell.encoder}, {self.results.labels_used(cell)}", []).append(row)
        return lines

    def _shifts(self) -> Table:
        lines = self._lines("shift.csv")
        table = [["Shift", *lines]]
        for rows in zip(*lines.values(), strict=True):
            changes = [with_interval(row["change"], row["change_low"], row["change_high"]) for row in rows]
            table.append([f"{rows[0]['shift']} {rows[0]['strength']}", *changes])
        return table

    def _comparisons(self) -> Table:
        table = [["Labels", "Pair", "Difference", "p", "Holm p", "DeLong p", "Paired t p", "Wilcoxon p"]]
        for test in (test for test in self.results.comparisons if test.cell in self.cells):
            rival = f"its {test.other_protocol}" if test.other_protocol else test.other
            row = [self.results.labels_used(test.cell), f"{test.cell.encoder} − {rival}"]
            row.append(with_interval(test.difference, test.ci_low, test.ci_high))
            p_values = test.p_value, test.p_holm, test.delong_p, test.by_fold["paired_t_p"], test.by_fold["wilcoxon_p"]
            table.append(row + [_or_blank(p, ".4f") for p in p_values])
        return table

    def _metrics(self) -> Table:
        table = [["Metric", *self.scores]]
        for metric in self.results.scores[self.first].distinct_intervals:
            table.append([metric, *(with_interval(*scores.intervals[metric]) for scores in self.scores.values())])
        return table

    def _by_class(self) -> Table:
        first, table = self.results.scores[self.first], [["", "Cases", *self.scores]]
        for index in first.by_class if self.task.kind != "binary" else ():
            aurocs = [_or_blank(scores.by_class.get(index, math.nan)) for scores in self.scores.values()]
            table.append([self.task.classes[index], number(first.cases.positive[index], ".0f"), *aurocs])
        return table

    def _templates(self) -> Table:
        table = [["Encoder", "Prompt", METRIC_TITLES[self.metric]]]
        for row in self.tables.get("prompts.csv", []):
            if row["metric"] == self.metric and cell_of(row) in self.cells:
                table.append([row["encoder"], row["prompt"], _or_blank(row["value"])])
        return table

    def _subgroups(self) -> Table:
        table = [["Subgroup", "Scored", *self.scores]]
        for key, (rows, _) in self.results.scores[self.first].by_subgroup.items():
            figures = [with_interval(*interval_of(scores.by_subgroup[key].estimate)) for scores in self.scores.values()]
            table.append([": ".join(key), str(self.results.headcount(self.first, rows)), *figures])
        return table
