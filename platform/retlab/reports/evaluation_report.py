"""An evaluation's `report.html`. It shows no photograph, file name or patient ID."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from retlab.evaluation.comparison import METRIC_TITLES, contests
from retlab.evaluation.outcome import Outcome
from retlab.evaluation.plan import FEW_SHOT, PROBE, ZERO_SHOT, Cell
from retlab.evaluation.probe import Features
from retlab.evaluation.scoring import CALIBRATED, replicates_of
from retlab.evaluation.zero_shot import Prompts
from retlab.reports.evaluation_figures import Figures
from retlab.reports.evaluation_summary import broadest, labels_used, leaderboard_table, subject, with_interval
from retlab.reports.pages import render
from retlab.stats.significance import ALPHA, smallest_wilcoxon_p

MAX_PLOTTED_PHOTOGRAPHS = 2000
Table = list[list[str]]  # the first row is the header


def evaluation_report(
    outcome: Outcome,
    summary: Mapping[str, Any],
    features: Mapping[str, Mapping[str, Features]],
    prompts: Mapping[tuple[str, str], Prompts],
) -> str:
    ranked = contests(outcome.standings)
    by_subject: dict[str, list[Cell]] = {}
    for cell in outcome.scores:
        by_subject.setdefault(subject(cell), []).append(cell)
    figures = Figures(list(features))
    return render(
        "evaluation.html",
        title="Which encoder?" if len(features) > 1 else f"Evaluation of {next(iter(features))}",
        summary=summary,
        on_validation=outcome.plan.settings.splits.score_on != "test",
        draws=outcome.plan.settings.report.draws,
        other_budgets=[(labels_used(contest), outcome.verdicts[contest]) for contest in broadest(list(ranked))[1:]],
        leaderboard=leaderboard_table(summary["leaderboard"], with_intervals=True),
        sections=[_Section(outcome, cells, figures).describe(features, prompts) for cells in by_subject.values()],
    )


def _number(value: float, digits: int = 3) -> str:
    return "" if math.isnan(value) else f"{value:.{digits}f}"


class _Section:
    """One task on one dataset. Its details are of each encoder's cell with the most labels."""

    def __init__(self, outcome: Outcome, cells: list[Cell], figures: Figures) -> None:
        self.outcome, self.cells, self.figures = outcome, cells, figures
        self.question = outcome.plan.question_of(cells[0])
        self.task, self.metric = self.question.task, outcome.metric_of(cells[0])
        self.main = {cell.encoder: cell for cell in sorted(cells, key=lambda cell: outcome.scores[cell].train_labels)}
        self.scores = {name: outcome.scores[cell] for name, cell in self.main.items()}

    def describe(
        self, features: Mapping[str, Mapping[str, Features]], prompts: Mapping[tuple[str, str], Prompts]
    ) -> dict[str, Any]:
        first, scores = next(iter(self.main.values())), next(iter(self.scores.values()))
        wording = prompts.get((first.trained_on, first.task))
        repeats = max(len(self.outcome.scores[cell].repeats) for cell in self.cells)
        left_out = [name for index, name in enumerate(self.task.classes) if index not in scores.by_class]
        return {
            "title": subject(first),
            "task": self.task,
            "splits": self.question.splits,
            "external": first.dataset != first.trained_on,
            "scores": scores,
            "specificity": self.question.specificity,
            "detail_of": labels_used(first),
            "verdicts": [
                (labels_used(contest), text)
                for contest, text in self.outcome.verdicts.items()
                if subject(contest) == subject(first)
            ],
            "left_out": left_out if self.task.kind not in ("binary", "regression") else [],
            "prompt_words": list(zip(self.task.classes, wording.words[-len(self.task.classes) :], strict=True))
            if wording
            else [],
            "overviews": self._overviews(),
            "details": self._details(features, first.dataset),
            "comparisons": self._comparisons(),
            "wilcoxon_floor": (repeats, smallest_wilcoxon_p(repeats))
            if repeats > 1 and smallest_wilcoxon_p(repeats) > ALPHA
            else None,
            "tables": {
                "All metrics": self._metrics(),
                "AUROC of each class or label": self._by_class(),
                "Templates": self._templates(),
            },
            "subgroups": self._subgroups(),
        }

    def _overviews(self) -> list[str]:
        scores, title, found = self.outcome.scores, METRIC_TITLES[self.metric], []
        zero_shot = {cell.encoder: scores[cell] for cell in self.cells if cell.protocol == ZERO_SHOT}
        if any(cell.protocol == FEW_SHOT for cell in self.cells):
            fitted = [cell for cell in self.cells if cell.protocol in (PROBE, FEW_SHOT)]
            points = {
                name: sorted(
                    (scores[c].train_labels, scores[c].intervals[self.metric]) for c in fitted if c.encoder == name
                )
                for name in self.main
            }
            levels = {name: one.intervals[self.metric][0] for name, one in zero_shot.items()}
            found.append(self.figures.label_efficiency(title, points, levels))
        if epochs := {cell.encoder: rows for cell in self.cells if (rows := self.outcome.epochs.get(cell))}:
            found.append(
                self.figures.epochs("Minus squared error" if self.task.kind == "regression" else "AUROC", epochs)
            )
        if zero_shot:
            values = {
                name: {prompt: v[self.metric] for prompt, v in one.by_prompt.items()} for name, one in zero_shot.items()
            }
            found.append(self.figures.prompts(title, values))
        return found

    def _details(self, features: Mapping[str, Mapping[str, Features]], dataset: str) -> list[tuple[str, str]]:
        fits = {name: replicates_of(self.outcome.predictions[cell]) for name, cell in self.main.items()}
        if self.task.kind == "regression":
            found = [("Predictions against the truth", self.figures.regression(fits))]
        else:
            found = [("Curves", self.figures.curves(self.task, fits))]
        if self.task.kind not in ("regression", "multilabel"):
            found.append(("Confusion, summed over fits", self.figures.confusion(self.task, fits)))
        targets, rows = self.question.targets_in(dataset), self.outcome.plan.rows(dataset)
        rows = np.random.default_rng(0).permutation(rows[~np.isnan(targets[rows]).all(1)])[:MAX_PLOTTED_PHOTOGRAPHS]
        if len(rows) > 2:
            shown = {name: features[name][dataset][rows] for name in self.main}
            found.append(
                (
                    "Principal components of the frozen features",
                    self.figures.components(self.task, shown, targets[rows]),
                )
            )
        return found

    def _comparisons(self) -> Table:
        header = ["Labels", "Pair", "Difference", "p", "Holm p", "DeLong p", "Paired t p", "Wilcoxon p"]
        return [header] + [
            [
                labels_used(found.cell),
                f"{found.cell.encoder} − {f'its {found.other_protocol}' if found.other_protocol else found.other}",
                with_interval(found.difference, found.ci_low, found.ci_high),
                *(_number(p, 4) for p in (found.p_value, found.p_holm, found.delong_p)),
                *(_number(found.by_fold[name], 4) for name in ("paired_t_p", "wilcoxon_p")),
            ]
            for found in self.outcome.comparisons
            if found.cell in self.cells
        ]

    def _metrics(self) -> Table:
        names = next(iter(self.scores.values())).intervals
        shown = [name for name in names if not name.startswith(CALIBRATED) or name.endswith(("brier", "ece", "auce"))]
        return [["Metric", *self.scores]] + [
            [name, *(with_interval(*s.intervals[name]) for s in self.scores.values())] for name in shown
        ]

    def _by_class(self) -> Table:
        defined = next(iter(self.scores.values())).by_class if self.task.kind != "binary" else {}
        return [["", *self.scores]] + [
            [self.task.classes[index], *(_number(s.by_class.get(index, math.nan)) for s in self.scores.values())]
            for index in defined
        ]

    def _templates(self) -> Table:
        return [["Encoder", "Prompt", METRIC_TITLES[self.metric]]] + [
            [row["encoder"], row["prompt"], _number(row["value"])]
            for row in self.outcome.tables.get("prompts.csv", [])
            if row["metric"] == self.metric and Cell(*(row[name] for name in Cell._fields)) in self.cells
        ]

    def _subgroups(self) -> Table:
        groups = next(iter(self.scores.values())).by_subgroup
        return [["Subgroup", "Photographs", *self.scores]] + [
            [": ".join(key), str(count), *(with_interval(*s.by_subgroup[key][1]) for s in self.scores.values())]
            for key, (count, _) in groups.items()
        ]
