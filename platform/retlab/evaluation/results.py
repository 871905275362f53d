"""A finished evaluation, as the tables that it writes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.stats import rankdata

from retlab.data.read_plan import Indices
from retlab.evaluation.cautions import Headcount
from retlab.evaluation.cells import Method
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
from retlab.evaluation.fitting import as_lists, as_matrix, constant_columns, training_rows
from retlab.evaluation.plan import MACRO_AVERAGE, Cell, Plan
from retlab.evaluation.protocols import Protocol
from retlab.evaluation.scoring import CALIBRATED, Scores, predictions_by_fit
from retlab.evaluation.zero_shot import DESCRIPTIONS, ENSEMBLE
from retlab.stats.abstention import error_at
from retlab.stats.bootstrap import Estimate, mean_of, mean_of_defined
from retlab.stats.metrics import PRIMARY, probabilities
from retlab.stats.significance import delong, summarise_folds

Row = dict[str, Any]
COVERAGES = np.arange(1, 21) / 20
WHY_UNDEFINED = {
    "precision": "no photograph was called positive",
    "r2": "all the scored photographs have the same value",
    "sensitivity_at_specificity": "validation had no negatives, or the scored photographs no positives",
    "specificity_reached": "validation or the scored photographs had no negatives",
}


def note(metric: str, value: float, withheld: str) -> str:
    """Why a figure, or its interval, is empty."""
    if math.isnan(value):
        return f"undefined: {WHY_UNDEFINED.get(metric, 'the scored photographs hold only one class')}"
    return withheld and f"no interval: {withheld}"


@dataclass
class Results:
    """Every cell's predictions and scores, and what follows from them."""

    plan: Plan
    methods: Mapping[Cell, Method]  # of the cells that were fitted: an external set's has its source's
    predictions: dict[Cell, pa.Table]
    scores: dict[Cell, Scores]
    epochs: dict[Cell, list[Row]] = field(default_factory=dict)  # of each fine-tuning, for all its folds

    def metric_of(self, cell: Cell) -> str:
        return PRIMARY[self.plan.cohort_of(cell).task.kind]

    def protocol_of(self, cell: Cell) -> Protocol:
        return self.methods[cell._replace(dataset=cell.trained_on)].protocol

    def labels_used(self, cell: Cell) -> str:
        """Its protocol and budget, in words."""
        alike = {(one.protocol, one.budget): method for one, method in self.methods.items()}
        protocol, budget = alike[cell.protocol, cell.budget]
        has_rivals = any(one.baseline and not one.saves_model for one, _ in alike.values())
        return "probe, " * (has_rivals and not protocol.title) + protocol.describe(budget)

    def headcount(self, cell: Cell, rows: Indices | None = None) -> Headcount:
        """Of the cell's scored photographs, or of some of them."""
        return Headcount.of(self.plan.datasets[cell.dataset], self.scores[cell].rows if rows is None else rows)

    def scored_in(self, group: Cell) -> dict[str, Headcount]:
        """By dataset. A mean over tasks counts each photograph once."""
        rows: dict[str, list[Indices]] = {}
        for cell, scores in self.scores.items():
            is_overall = group.dataset not in self.plan.datasets and not cell.is_external
            is_here = is_overall or (cell.dataset, cell.trained_on) == (group.dataset, group.trained_on)
            if is_here and (cell.task == group.task or (group.task == MACRO_AVERAGE and "auroc" in scores.estimates)):
                rows.setdefault(cell.dataset, []).append(scores.rows)
        return {name: Headcount.of(self.plan.datasets[name], np.unique(np.concatenate(rows[name]))) for name in rows}

    @functools.cached_property
    def primary(self) -> dict[Cell, PrimaryScore]:
        """Of every cell, and then of the macro averages."""
        own = {
            cell: PrimaryScore(self.metric_of(cell), scores.estimates[self.metric_of(cell)], scores.repeats)
            for cell, scores in self.scores.items()
        }
        for mean, weights in self.weights.items():
            aurocs = [self.scores[cell].estimates["auroc"] for cell in weights]
            own[mean] = PrimaryScore("auroc", mean_of(aurocs, list(weights.values())))
        return own

    @functools.cached_property
    def weights(self) -> dict[Cell, dict[Cell, float]]:
        """For each macro average, the weight of each cell in it."""
        aurocs = {cell: s.estimates["auroc"] for cell, s in self.scores.items() if "auroc" in s.estimates}
        return {mean: self._weighted(cells) for mean, cells in macro_members(aurocs).items()}

    @functools.cached_property
    def comparisons(self) -> list[Comparison]:
        baselines = {one.name: one.baseline.name for one, _ in self.methods.values() if one.baseline}
        found = compare(self.primary, baselines, self.plan.chosen_among)
        return [replace(one, delong_p=self._delong(one)) for one in found]

    @functools.cached_property
    def verdicts(self) -> dict[Cell, str]:
        return {
            group: " ".join([verdict(cells, self.primary, self.comparisons), *self.against_baselines(group)])
            for group, cells in rankings(self.primary).items()
        }

    def against_baselines(self, group: Cell) -> list[str]:
        actions = {one.name: one.action for one, _ in self.methods.values()}
        own = (found for found in self.comparisons if found.other_protocol and group_of(found.cell) == group)
        return [against_the_baseline(found, actions[group.protocol]) for found in own]

    @functools.cached_property
    def tables(self) -> dict[str, list[Row]]:
        """By file name. Those that would be empty are left out, apart from the two that scripts rely on."""
        optional = {
            "fold_statistics.csv": self._folds(),
            "prompts.csv": self._prompts(),
            "subgroups.csv": self._subgroups(),
            "abstention.csv": self._abstention(),
            "shift.csv": self._shifts(),
            "ranks.csv": self._ranks(),
            "epochs.csv": (cell._asdict() | row for cell, rows in self.epochs.items() for row in rows),
        }
        always = {"results.csv": list(self._results()), "comparisons.csv": list(self._comparisons())}
        return always | {name: rows for name, found in optional.items() if (rows := list(found))}

    def prediction_table(self) -> pa.Table:
        tables = []
        for cell, table in self.predictions.items():
            kind, logits = self.plan.cohort_of(cell).task.kind, as_matrix(table["logits"])
            dataset, rows = self.plan.datasets[cell.dataset], table["row"].to_numpy()
            scaled = logits / table["temperature"].to_numpy()[:, None]
            columns = {name: dataset.manifest[name].take(rows) for name in ("id", "path", "patient")}
            columns["unit"] = dataset.units[rows]
            columns |= {name: table[name] for name in table.column_names if name != "row"}
            columns["probabilities"] = as_lists(probabilities(kind, logits))
            columns["calibrated_probabilities"] = as_lists(probabilities(kind, scaled))
            tables.append(constant_columns(cell._asdict(), columns))
        return pa.concat_tables(tables, promote_options="default")

    def fold_table(self) -> pa.Table:
        """Each photograph's part in each fold, and each subset of the training labels."""
        plan, tables = self.plan, []
        drawn = ((budget, seed) for protocol, budget in self.methods.values() for seed in range(protocol.seeds()))
        subsets = dict.fromkeys((budget, seed) for budget, seed in drawn if budget.is_subset)
        for cohort in plan.cohorts:
            for number, fold in enumerate(cohort.splits.folds):
                parts = [(part, "1", 0, rows) for part, rows in vars(fold).items()]
                parts += [
                    ("train", str(budget), seed, training_rows(cohort, budget, number, seed, plan.settings))
                    for budget, seed in subsets
                ]
                for part, budget, seed, rows in parts:
                    key = {"dataset": cohort.dataset, "task": cohort.task.name, "fold": number}
                    key |= {"part": part, "budget": budget, "seed": seed}
                    tables.append(
                        constant_columns(key, {"id": plan.datasets[cohort.dataset].manifest["id"].take(rows)})
                    )
        return pa.concat_tables(tables)

    def _weighted(self, cells: list[Cell]) -> dict[Cell, float]:
        return dict(zip(cells, self.plan.weights([self.plan.cohort_of(cell) for cell in cells]), strict=True))

    def _means(self, cell: Cell) -> dict[str, Estimate]:
        return {"auroc": self.primary[cell].estimate}

    def _results(self) -> Iterator[Row]:
        weights = {cell: weight for members in self.weights.values() for cell, weight in members.items()}
        for cell in self.primary:
            scores, key = self.scores.get(cell), cell._asdict()
            means = {} if scores else self._means(cell)
            intervals = scores.intervals if scores else {name: (m.value, *m.interval()) for name, m in means.items()}
            withheld = scores.withheld if scores else {name: mean.withheld for name, mean in means.items()}
            about = {"trained_on": key.pop("trained_on")}
            about |= {name: getattr(scores, name, None) for name in ("train_labels", "validation_labels")}
            people = self.headcount(cell) if scores else None
            about |= {name: getattr(people, name, None) for name in ("photographs", "patients")}
            for name, (value, low, high) in intervals.items():
                metric = name.removeprefix(CALIBRATED)
                figures = {
                    "calibrated": name != metric,
                    "metric": metric,
                    "value": value,
                    "ci_low": low,
                    "ci_high": high,
                }
                said = {"note": note(metric, value, withheld.get(name, ""))}
                more = {"without_patient": people and people.without_patient, "weight": weights.get(cell)}
                yield key | figures | about | said | more

    def _comparisons(self) -> Iterator[Row]:
        for found in self.comparisons:
            figures = {
                name: value for name, value in vars(found).items() if name not in ("cell", "by_fold", "withheld")
            }
            said = {"note": note(found.metric, found.difference, found.withheld)}
            yield found.cell._asdict() | figures | {"winner": found.winner} | found.by_fold | said

    def _folds(self) -> Iterator[Row]:
        for cell, scores in self.scores.items():
            if len(scores.repeats) > 1:
                over = "folds" if len(self.plan.cohort_of(cell).splits.folds) > 1 else "seeds"
                about = {"metric": self.metric_of(cell), "over": over, "count": len(scores.repeats)}
                figures, withheld = summarise_folds(scores.repeats), self.primary[cell].estimate.withheld
                withheld = withheld or ("" if figures["sd"] > 0 else f"the {over} show no spread")
                figures |= dict.fromkeys(("t_low", "t_high", "bca_low", "bca_high") if withheld else (), math.nan)
                yield cell._asdict() | about | figures | {"note": withheld and f"no interval: {withheld}"}

    def _prompts(self) -> Iterator[Row]:
        for cell, scores in self.scores.items():
            for metric in dict.fromkeys([self.metric_of(cell), "auroc"] if scores.by_prompt else []):
                values = {prompt: found.get(metric, math.nan) for prompt, found in scores.by_prompt.items()}
                if alone := [value for prompt, value in values.items() if prompt not in (ENSEMBLE, DESCRIPTIONS)]:
                    values |= {"mean": float(np.mean(alone)), "sd": summarise_folds(alone)["sd"], "worst": min(alone)}
                for prompt, value in values.items():
                    yield cell._asdict() | {"metric": metric, "prompt": prompt, "value": value}

    def _subgroups(self) -> Iterator[Row]:
        for cell, scores in self.scores.items():
            for (column, level), (rows, found) in scores.by_subgroup.items():
                metric, people, (low, high) = self.metric_of(cell), self.headcount(cell, rows), found.interval()
                group = {"column": column, "subgroup": level, "photographs": len(rows), "metric": metric}
                figures = {"value": found.value, "ci_low": low, "ci_high": high}
                yield (
                    cell._asdict()
                    | group
                    | figures
                    | vars(people)
                    | {"note": note(metric, found.value, found.withheld)}
                )

    def _abstention(self) -> Iterator[Row]:
        for cell in (cell for cell, scores in self.scores.items() if "aurc" in scores.intervals):
            kind, fits = self.plan.cohort_of(cell).task.kind, predictions_by_fit(self.predictions[cell])
            curves = [error_at(kind, fit.truth, fit.logits / fit.temperature, COVERAGES) for fit in fits]
            for coverage, error in zip(COVERAGES.tolist(), mean_of_defined(curves).tolist(), strict=True):
                yield cell._asdict() | {"coverage": coverage, "error": error}

    def _shifts(self) -> Iterator[Row]:
        for cell, scores in self.scores.items():
            for shift, (found, more) in scores.by_shift.items():
                (kind, strength), before = shift.split(), self.primary[cell]
                change, row = (
                    found - before.estimate,
                    {"shift": kind, "strength": int(strength), "metric": before.metric},
                )
                row |= dict(zip(("value", "ci_low", "ci_high"), (found.value, *found.interval()), strict=True))
                row["unshifted"] = before.estimate.value
                row |= dict(
                    zip(("change", "change_low", "change_high"), (change.value, *change.interval()), strict=True)
                )
                yield cell._asdict() | row | more | {"note": note(before.metric, found.value, found.withheld)}

    def _ranks(self) -> Iterator[Row]:
        """Each encoder's mean rank over the internal tasks on which all are scored, under one protocol and budget."""
        ranks: dict[tuple[str, str, str], dict[Cell, float]] = {}
        for cells in rankings(self.primary).values():
            values = [-self.primary[cell].estimate.value for cell in cells]
            if len(cells) > 1 and cells[0] in self.scores and not cells[0].is_external and np.isfinite(values).all():
                for cell, rank in zip(cells, rankdata(values), strict=True):
                    ranks.setdefault((cell.protocol, cell.budget, cell.encoder), {})[cell] = rank
        for key, found in ranks.items():
            if len(found) > 1:
                about = dict(zip(("protocol", "budget", "encoder"), key, strict=True))
                mean = np.average(list(found.values()), weights=list(self._weighted(list(found)).values()))
                yield about | {"mean_rank": float(mean), "tasks": len(found)}

    def _delong(self, found: Comparison) -> float:
        if found.withheld or found.cell not in self.scores or self.plan.cohort_of(found.cell).task.kind != "binary":
            return math.nan
        first, second = (predictions_by_fit(self.predictions[cell]) for cell in (found.cell, found.rival))
        if len(first) > 1 or len(second) > 1:
            return math.nan
        return delong(first[0].truth[:, 0] == 1, first[0].logits[:, 0], second[0].logits[:, 0])
