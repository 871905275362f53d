"""The tables that an evaluation writes. docs/formats.md describes their columns."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from scipy.stats import rankdata

from retlab.evaluation.columns import constant_columns
from retlab.evaluation.comparison import rankings
from retlab.evaluation.fitting import training_rows
from retlab.evaluation.plan import Cell
from retlab.evaluation.results import Results, Row
from retlab.evaluation.scoring import CALIBRATED, interval_of, predictions_by_fit
from retlab.evaluation.zero_shot import DESCRIPTIONS, ENSEMBLE
from retlab.stats.abstention import error_at
from retlab.stats.bootstrap import Estimate, mean_of_defined
from retlab.stats.significance import summarise_folds

COVERAGES = np.arange(1, 21) / 20
Tables = dict[str, list[Row]]  # by file name


def result_tables(results: Results) -> Tables:
    """Those that would be empty are left out, apart from the two that scripts rely on."""
    always = {"results.csv": list(_metrics(results)), "comparisons.csv": list(_comparisons(results))}
    optional = {
        "fold_statistics.csv": list(_fold_statistics(results)),
        "prompts.csv": list(_prompts(results)),
        "subgroups.csv": list(_subgroups(results)),
        "abstention.csv": list(_abstention(results)),
        "shift.csv": list(_shifts(results)),
        "ranks.csv": list(_ranks(results)),
        "epochs.csv": [cell._asdict() | row for cell, rows in results.epochs.items() for row in rows],
    }
    return always | {name: rows for name, rows in optional.items() if rows}


def cell_of(row: Row) -> Cell:
    return Cell(*(row[name] for name in Cell._fields))


def all_predictions(results: Results) -> pa.Table:
    """`predictions.parquet`: a row for each fit and scored photograph."""
    tables = []
    for cell, table in results.predictions.items():
        dataset, rows = results.plan.datasets[cell.dataset], table["row"].to_numpy()
        identity = ["id", "path", "patient", "visit"] if dataset.has_visits else ["id", "path", "patient"]
        columns = {name: dataset.manifest[name].take(rows) for name in identity}
        columns["unit"] = dataset.units[rows]
        columns |= {name: table[name] for name in table.column_names if name != "row"}
        columns |= results.scorer.derived_columns(results.plan.cohort_of(cell).task, table)
        tables.append(constant_columns(cell._asdict(), columns))
    return pa.concat_tables(tables, promote_options="default")


def all_folds(results: Results) -> pa.Table:
    """`folds.parquet`: each photograph's part in each fold, and each subset of the training labels."""
    plan, tables = results.plan, []
    drawn = ((method.budget, seed) for method in results.methods.values() for seed in range(method.protocol.seeds()))
    subsets = dict.fromkeys((budget, seed) for budget, seed in drawn if budget.is_subset)
    for cohort in plan.cohorts:
        ids = plan.datasets[cohort.dataset].manifest["id"]
        for number, fold in enumerate(cohort.splits.folds):
            parts = [(part, "1", 0, rows) for part, rows in vars(fold).items()]
            for subset, seed in subsets:
                parts.append(("train", str(subset), seed, training_rows(cohort, subset, number, seed, plan.settings)))
            for part, budget, seed, rows in parts:
                key = {"dataset": cohort.dataset, "task": cohort.task.name, "fold": number}
                key |= {"part": part, "budget": budget, "seed": seed}
                tables.append(constant_columns(key, {"id": ids.take(rows)}))
    return pa.concat_tables(tables)


def _with_interval(estimate: Estimate, names: tuple[str, str, str] = ("value", "ci_low", "ci_high")) -> Row:
    return dict(zip(names, interval_of(estimate), strict=True))


def _metrics(results: Results) -> Iterator[Row]:
    weights = {cell: weight for members in results.weights.values() for cell, weight in members.items()}
    for cell in results.primary:
        scores = results.scores.get(cell)  # a mean over tasks has none
        headcount = results.headcount(cell) if scores else None
        withheld = scores.withheld if scores else {name: mean.withheld for name, mean in results.means[cell].items()}
        for name, (value, low, high) in results.intervals(cell).items():
            metric = name.removeprefix(CALIBRATED)
            yield {
                **{key: part for key, part in cell._asdict().items() if key != "trained_on"},
                "calibrated": name != metric,
                "metric": metric,
                "value": value,
                "ci_low": low,
                "ci_high": high,
                "trained_on": cell.trained_on,
                "train_labels": scores and scores.train_labels,
                "validation_labels": scores and scores.validation_labels,
                "photographs": headcount and headcount.photographs,
                "patients": headcount and headcount.patients,
                "note": results.note(metric, value, withheld.get(name, "")),
                "without_patient": headcount and headcount.without_patient,
                "weight": weights.get(cell),
            }


def _comparisons(results: Results) -> Iterator[Row]:
    for test in results.comparisons:
        figures = {name: value for name, value in vars(test).items() if name not in ("cell", "by_fold", "withheld")}
        note = results.note(test.metric, test.difference, test.withheld)
        yield test.cell._asdict() | figures | {"winner": test.winner} | test.by_fold | {"note": note}


def _fold_statistics(results: Results) -> Iterator[Row]:
    for cell, scores in results.scores.items():
        if len(scores.repeats) < 2:
            continue
        over = "folds" if len(results.plan.cohort_of(cell).splits.folds) > 1 else "seeds"
        figures = summarise_folds(scores.repeats)
        withheld = scores.withheld.get(scores.primary, "" if figures["sd"] > 0 else f"the {over} show no spread")
        if withheld:
            figures |= dict.fromkeys(("t_low", "t_high", "bca_low", "bca_high"), math.nan)
        about = {"metric": scores.primary, "over": over, "count": len(scores.repeats)}
        yield cell._asdict() | about | figures | {"note": withheld and f"no interval: {withheld}"}


def _prompts(results: Results) -> Iterator[Row]:
    for cell, scores in results.scores.items():
        for metric in dict.fromkeys([scores.primary, "auroc"]):
            values = {prompt: metrics.get(metric, math.nan) for prompt, metrics in scores.by_prompt.items()}
            if alone := [value for prompt, value in values.items() if prompt not in (ENSEMBLE, DESCRIPTIONS)]:
                values |= {"mean": float(np.mean(alone)), "sd": summarise_folds(alone)["sd"], "worst": min(alone)}
            for prompt, value in values.items():
                yield cell._asdict() | {"metric": metric, "prompt": prompt, "value": value}


def _subgroups(results: Results) -> Iterator[Row]:
    for cell, scores in results.scores.items():
        for (column, level), (rows, estimate) in scores.by_subgroup.items():
            headcount = results.headcount(cell, rows)
            row = {"column": column, "subgroup": level, "photographs": len(rows), "metric": scores.primary}
            row |= _with_interval(estimate)
            row |= {"patients": headcount.patients, "without_patient": headcount.without_patient}
            yield cell._asdict() | row | {"note": results.note(scores.primary, estimate.value, estimate.withheld)}


def _abstention(results: Results) -> Iterator[Row]:
    for cell in (cell for cell, scores in results.scores.items() if "aurc" in scores.intervals):
        kind, fits = results.plan.cohort_of(cell).task.kind, predictions_by_fit(results.predictions[cell])
        curves = [error_at(kind, fit.truth, fit.logits / fit.temperature, COVERAGES) for fit in fits]
        for coverage, error in zip(COVERAGES.tolist(), mean_of_defined(curves).tolist(), strict=True):
            yield cell._asdict() | {"coverage": coverage, "error": error}


def _shifts(results: Results) -> Iterator[Row]:
    for cell, scores in results.scores.items():
        unshifted = scores.estimates[scores.primary]
        for shift, (estimate, others) in scores.by_shift.items():
            kind, strength = shift.split()
            row: Row = {"shift": kind, "strength": int(strength), "metric": scores.primary}
            row |= _with_interval(estimate) | {"unshifted": unshifted.value}
            row |= _with_interval(estimate - unshifted, ("change", "change_low", "change_high")) | others
            yield cell._asdict() | row | {"note": results.note(scores.primary, estimate.value, estimate.withheld)}


def _ranks(results: Results) -> Iterator[Row]:
    """Each encoder's mean rank over the internal tasks on which all are scored, under one protocol and budget."""
    ranks: dict[tuple[str, str, str], dict[Cell, float]] = {}
    for group, cells in rankings(results.primary).items():
        values = np.array([results.primary[cell].estimate.value for cell in cells])
        is_internal_task = cells[0] in results.scores and not group.is_external
        if is_internal_task and len(cells) > 1 and np.isfinite(values).all():
            for cell, rank in zip(cells, rankdata(-values), strict=True):
                ranks.setdefault((cell.protocol, cell.budget, cell.encoder), {})[cell] = rank
    for (protocol, budget, encoder), by_task in ranks.items():
        if len(by_task) > 1:
            mean = float(np.average(list(by_task.values()), weights=results.weights_of(list(by_task))))
            yield {"protocol": protocol, "budget": budget, "encoder": encoder, "mean_rank": mean, "tasks": len(by_task)}
