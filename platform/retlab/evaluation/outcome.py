"""A finished evaluation, as the tables that it writes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from retlab.evaluation.comparison import (
    Comparison,
    Standing,
    against_the_probe,
    compare,
    contest_of,
    contests,
    macro_averages,
    verdict,
)
from retlab.evaluation.fitting import as_lists, as_matrix, training_rows
from retlab.evaluation.plan import FEW_SHOT, Cell, Plan
from retlab.evaluation.scoring import CALIBRATED, Scores, replicates_of
from retlab.evaluation.zero_shot import DESCRIPTIONS, ENSEMBLE
from retlab.stats.metrics import PRIMARY, probabilities
from retlab.stats.significance import delong, summarise_folds

Row = dict[str, Any]
WHY_UNDEFINED = {
    "precision": "no photograph was called positive",
    "r2": "all the scored photographs have the same value",
    "sensitivity_at_specificity": "validation had no negatives, or the scored photographs no positives",
    "specificity_reached": "validation or the scored photographs had no negatives",
}


@dataclass
class Outcome:
    plan: Plan
    predictions: dict[Cell, pa.Table]
    scores: dict[Cell, Scores]
    epochs: dict[Cell, list[Row]] = field(default_factory=dict)  # of each fine-tuning, for all its folds

    def metric_of(self, cell: Cell) -> str:
        return PRIMARY[self.plan.question_of(cell).task.kind]

    @functools.cached_property
    def standings(self) -> dict[Cell, Standing]:
        """Of every cell, and then of the macro averages."""
        own = {
            cell: Standing(self.metric_of(cell), scores.estimates[self.metric_of(cell)], scores.repeats)
            for cell, scores in self.scores.items()
        }
        aurocs = {cell: s.estimates["auroc"] for cell, s in self.scores.items() if "auroc" in s.estimates}
        return own | macro_averages(aurocs)

    @functools.cached_property
    def comparisons(self) -> list[Comparison]:
        return [replace(found, delong_p=self._delong(found)) for found in compare(self.standings)]

    @functools.cached_property
    def verdicts(self) -> dict[Cell, str]:
        return {
            key: " ".join([verdict(cells, self.standings, self.comparisons), *self.finetuning_effects(key)])
            for key, cells in contests(self.standings).items()
        }

    def finetuning_effects(self, contest: Cell) -> list[str]:
        return [against_the_probe(c) for c in self.comparisons if c.other_protocol and contest_of(c.cell) == contest]

    @functools.cached_property
    def tables(self) -> dict[str, list[Row]]:
        """By file name. Those that would be empty are left out, apart from the two that scripts rely on."""
        optional = {
            "fold_statistics.csv": self._folds(),
            "prompts.csv": self._prompts(),
            "subgroups.csv": self._subgroups(),
            "epochs.csv": (cell._asdict() | row for cell, rows in self.epochs.items() for row in rows),
        }
        always = {"results.csv": list(self._results()), "comparisons.csv": list(self._comparisons())}
        return always | {name: rows for name, found in optional.items() if (rows := list(found))}

    def prediction_table(self) -> pa.Table:
        tables = []
        for cell, table in self.predictions.items():
            kind, logits = self.plan.question_of(cell).task.kind, as_matrix(table["logits"])
            dataset, rows = self.plan.datasets[cell.dataset], table["row"].to_numpy()
            scaled = logits / table["temperature"].to_numpy()[:, None]
            columns = {name: pa.repeat(value, len(table)) for name, value in cell._asdict().items()}
            columns |= {name: dataset.manifest[name].take(rows) for name in ("id", "path", "patient")}
            columns |= {"unit": dataset.units[rows]} | {
                name: table[name] for name in table.column_names if name != "row"
            }
            columns["probabilities"] = as_lists(probabilities(kind, logits))
            columns["calibrated_probabilities"] = as_lists(probabilities(kind, scaled))
            tables.append(pa.table(columns))
        return pa.concat_tables(tables)

    def fold_table(self) -> pa.Table:
        """Each photograph's part in each fold, and each few-shot subset."""
        plan, tables = self.plan, []
        budgets = plan.budgets(FEW_SHOT) if any(cell.protocol == FEW_SHOT for cell in self.scores) else []
        for question in plan.questions:
            for number, fold in enumerate(question.splits.folds):
                parts = [(part, "1", 0, rows) for part, rows in vars(fold).items()]
                parts += [
                    ("train", str(budget), seed, training_rows(question, budget, number, seed, plan.settings))
                    for budget in budgets
                    for seed in range(plan.settings.few_shot.seeds)
                ]
                for part, budget, seed, rows in parts:
                    key = {"dataset": question.dataset, "task": question.task.name, "fold": number}
                    key |= {"part": part, "budget": budget, "seed": seed}
                    ids = plan.datasets[question.dataset].manifest["id"].take(rows)
                    tables.append(
                        pa.table({name: pa.repeat(value, len(rows)) for name, value in key.items()} | {"id": ids})
                    )
        return pa.concat_tables(tables)

    def _results(self) -> Iterator[Row]:
        for cell, standing in self.standings.items():
            scores = self.scores.get(cell)
            intervals = (
                scores.intervals if scores else {"auroc": (standing.estimate.value, *standing.estimate.interval())}
            )
            key = cell._asdict()
            trained_on = key.pop("trained_on")
            for name, (value, low, high) in intervals.items():
                metric = name.removeprefix(CALIBRATED)
                why = WHY_UNDEFINED.get(metric, "the scored photographs hold only one class")
                yield key | {
                    "calibrated": name != metric,
                    "metric": metric,
                    "value": value,
                    "ci_low": low,
                    "ci_high": high,
                    "trained_on": trained_on,
                    **{
                        count: getattr(scores, count, None)
                        for count in ("train_labels", "validation_labels", "photographs", "patients")
                    },
                    "note": f"undefined: {why}" if math.isnan(value) else "",
                }

    def _comparisons(self) -> Iterator[Row]:
        for found in self.comparisons:
            figures = {name: value for name, value in vars(found).items() if name not in ("cell", "by_fold")}
            yield found.cell._asdict() | figures | {"winner": found.winner} | found.by_fold

    def _folds(self) -> Iterator[Row]:
        for cell, scores in self.scores.items():
            if len(scores.repeats) > 1:
                over = "folds" if len(self.plan.question_of(cell).splits.folds) > 1 else "seeds"
                about = {"metric": self.metric_of(cell), "over": over, "count": len(scores.repeats)}
                yield cell._asdict() | about | summarise_folds(scores.repeats)

    def _prompts(self) -> Iterator[Row]:
        for cell, scores in self.scores.items():
            for metric in dict.fromkeys([self.metric_of(cell), "auroc"] if scores.by_prompt else []):
                values = {prompt: found[metric] for prompt, found in scores.by_prompt.items()}
                alone = [value for prompt, value in values.items() if prompt not in (ENSEMBLE, DESCRIPTIONS)]
                values |= {"mean": float(np.mean(alone)), "sd": summarise_folds(alone)["sd"], "worst": min(alone)}
                for prompt, value in values.items():
                    yield cell._asdict() | {"metric": metric, "prompt": prompt, "value": value}

    def _subgroups(self) -> Iterator[Row]:
        for cell, scores in self.scores.items():
            for (column, level), (count, (value, low, high)) in scores.by_subgroup.items():
                group = {"column": column, "subgroup": level, "photographs": count, "metric": self.metric_of(cell)}
                yield cell._asdict() | group | {"value": value, "ci_low": low, "ci_high": high}

    def _delong(self, found: Comparison) -> float:
        if found.cell not in self.scores or self.plan.question_of(found.cell).task.kind != "binary":
            return math.nan
        first, second = (replicates_of(self.predictions[cell]) for cell in (found.cell, found.rival))
        if len(first) > 1:
            return math.nan
        return delong(first[0].truth[:, 0] == 1, first[0].logits[:, 0], second[0].logits[:, 0])
