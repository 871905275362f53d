"""A finished evaluation: every cell's predictions and scores, and the means, tests and verdicts that follow."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from retlab.data.read_plan import Indices
from retlab.evaluation.cautions import Headcount
from retlab.evaluation.cells import Method
from retlab.evaluation.cohorts import union
from retlab.evaluation.comparison import (
    Comparison,
    PrimaryScore,
    against_the_baseline,
    compare,
    group_of,
    macro_members,
    rankings,
    verdict,
)
from retlab.evaluation.plan import MACRO_AVERAGE, Cell, Plan
from retlab.evaluation.protocols import Protocol
from retlab.evaluation.scoring import Interval, Scorer, Scores, interval_of, predictions_by_fit
from retlab.stats.bootstrap import Estimate, mean_of
from retlab.stats.significance import delong

Row = dict[str, Any]


@dataclass
class Results:
    """Of labels or of masks. A mean over tasks is a cell too, but has no `predictions` and no `scores`."""

    plan: Plan
    methods: Mapping[Cell, Method]  # of the cells that were fitted: an external set's has its source's
    predictions: dict[Cell, pa.Table]
    scores: dict[Cell, Scores]
    epochs: dict[Cell, list[Row]] = field(default_factory=dict)  # of each cell that trains a network, for all its folds

    @property
    def scorer(self) -> Scorer:
        """All of an evaluation's protocols have the same."""
        return next(iter(self.methods.values())).protocol.scorer

    @property
    def scored_part(self) -> str:
        return "test" if self.plan.settings.splits.score_on == "test" else "validation"

    def protocol_of(self, cell: Cell) -> Protocol:
        return self.methods[cell._replace(dataset=cell.trained_on)].protocol

    def labels_used(self, cell: Cell) -> str:
        """Its protocol and budget, in words. The probe is only named beside a rival."""
        by_name = {(fitted.protocol, fitted.budget): method for fitted, method in self.methods.items()}
        own = by_name[cell.protocol, cell.budget]
        has_rivals = any(method.protocol.is_rival for method in by_name.values())
        prefix = "probe, " if has_rivals and not own.protocol.title else ""
        return prefix + own.protocol.describe(own.budget)

    def headcount(self, cell: Cell, rows: Indices | None = None) -> Headcount:
        """Of the cell's scored photographs, or of some of them."""
        return Headcount.of(self.plan.datasets[cell.dataset], self.scores[cell].rows if rows is None else rows)

    def scored_in(self, group: Cell) -> dict[str, Headcount]:
        """By dataset. A mean over tasks counts each photograph once."""
        cells = [cell for cell in self.primary if group_of(cell) == group]
        if group.task == MACRO_AVERAGE:
            cells = [member for mean in cells for member in self.weights[mean]]
        rows: dict[str, list[Indices]] = {}
        for cell in cells:
            rows.setdefault(cell.dataset, []).append(self.scores[cell].rows)
        return {name: Headcount.of(self.plan.datasets[name], union(parts)) for name, parts in rows.items()}

    def intervals(self, cell: Cell) -> dict[str, Interval]:
        """Of every metric."""
        if cell in self.scores:
            return self.scores[cell].intervals
        return {metric: interval_of(mean) for metric, mean in self.means[cell].items()}

    def note(self, metric: str, value: float, withheld: str) -> str:
        """Why a figure, or its interval, is empty."""
        if math.isnan(value):
            return f"undefined: {self.scorer.why_undefined(metric)}"
        return f"no interval: {withheld}" if withheld else ""

    def weights_of(self, cells: Sequence[Cell]) -> list[float]:
        return self.plan.weights([self.plan.cohort_of(cell) for cell in cells])

    @functools.cached_property
    def weights(self) -> dict[Cell, dict[Cell, float]]:
        """For each mean over tasks, the weight of each cell in it. A task whose metric is undefined is left out."""
        metric = self.scorer.averaged[0]
        values = {cell: scores.estimates.get(metric) for cell, scores in self.scores.items()}
        defined = [cell for cell, estimate in values.items() if estimate and not math.isnan(estimate.value)]
        members = macro_members(defined, self.scorer.averages_datasets)
        return {mean: dict(zip(cells, self.weights_of(cells), strict=True)) for mean, cells in members.items()}

    @functools.cached_property
    def means(self) -> dict[Cell, dict[str, Estimate]]:
        """For each mean over tasks, its metrics."""
        return {
            mean: {
                metric: mean_of([self.scores[cell].estimates[metric] for cell in weights], list(weights.values()))
                for metric in self.scorer.averaged
            }
            for mean, weights in self.weights.items()
        }

    @functools.cached_property
    def primary(self) -> dict[Cell, PrimaryScore]:
        """Of every cell, and then of the means. A mean of masks is ranked by AUPRC if any of its classes is."""
        primary = {
            cell: PrimaryScore(scores.primary, scores.estimates[scores.primary], scores.repeats)
            for cell, scores in self.scores.items()
        }
        for mean, estimates in self.means.items():
            has_lesions = any(primary[cell].metric == "auprc" for cell in self.weights[mean])
            metric = "auprc" if has_lesions else self.scorer.averaged[0]
            primary[mean] = PrimaryScore(metric, estimates[metric])
        return primary

    @functools.cached_property
    def comparisons(self) -> list[Comparison]:
        protocols = [method.protocol for method in self.methods.values()]
        baselines = {protocol.name: protocol.baseline.name for protocol in protocols if protocol.baseline}
        comparisons = compare(self.primary, baselines, self.plan.chosen_among)
        return [replace(comparison, delong_p=self._delong(comparison)) for comparison in comparisons]

    @functools.cached_property
    def verdicts(self) -> dict[Cell, str]:
        """For each group of rival encoders, which is ahead."""
        ranked = rankings(self.primary)
        return {group: verdict(cells, self.primary, self.comparisons) for group, cells in ranked.items()}

    def against_baselines(self, group: Cell) -> list[str]:
        """For each of a group's encoders, what its protocol gains on the protocol's baseline."""
        actions = {method.protocol.name: method.protocol.action for method in self.methods.values()}
        return [
            against_the_baseline(comparison, actions[group.protocol])
            for comparison in self.comparisons
            if comparison.other_protocol and group_of(comparison.cell) == group
        ]

    def whole_verdict(self, group: Cell) -> str:
        return " ".join([self.verdicts[group], *self.against_baselines(group)])

    def _delong(self, comparison: Comparison) -> float:
        """DeLong's test suits one pair of fits on a binary task."""
        cell = comparison.cell
        if comparison.withheld or cell not in self.scores or self.plan.cohort_of(cell).task.kind != "binary":
            return math.nan
        first, second = (predictions_by_fit(self.predictions[side]) for side in (cell, comparison.rival))
        if len(first) > 1 or len(second) > 1:
            return math.nan
        return delong(first[0].truth[:, 0] == 1, first[0].logits[:, 0], second[0].logits[:, 0])
