"""One fit of the grid, from features to a table of predictions. Everything later is computed from those tables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from retlab.config.evaluation import EvaluateSettings
from retlab.evaluation.plan import Question
from retlab.evaluation.probe import Features, Head, fit_probe
from retlab.evaluation.splits import Budget, few_shot_subset
from retlab.stats.bootstrap import Floats
from retlab.stats.calibration import fit_temperature, threshold_at_specificity


@dataclass(frozen=True)
class Fit:
    fold: int
    seed: int
    head: Head | None  # None for zero-shot
    temperature: float
    threshold: float  # on the logit before temperature scaling; NaN unless the task is binary
    train_labels: int
    validation_labels: int
    logits: dict[str, Floats]  # of the tested rows of each dataset
    prompt: str = ""


def training_rows(question: Question, budget: Budget, fold: int, seed: int, settings: EvaluateSettings) -> np.ndarray:
    train = question.splits.folds[fold].train
    return few_shot_subset(question.task.kind, question.targets, train, budget, [settings.seed, fold, seed])


def probe_fit(
    question: Question,
    features: Mapping[str, Features],
    budget: Budget,
    fold: int,
    seed: int,
    settings: EvaluateSettings,
    views: Sequence[Mapping[str, Features]] = (),
) -> Fit:
    """`features` has a row for each row of each dataset's manifest. `views` are the same, of augmented photographs."""
    own, targets = features[question.dataset], question.targets
    train, val = training_rows(question, budget, fold, seed, settings), question.splits.folds[fold].val
    inputs = np.concatenate([found[question.dataset][train] for found in (features, *views)])
    sides = (inputs, np.tile(targets[train], (1 + len(views), 1))), (own[val], targets[val])
    head = fit_probe(question.task.kind, question.outputs, *sides, settings.probe.c_grid)
    return calibrated_fit(question, features, head, fold, seed, len(train))


def calibrated_fit(
    question: Question, features: Mapping[str, Features], head: Head, fold: int, seed: int, train_labels: int
) -> Fit:
    own, val = features[question.dataset], question.splits.folds[fold].val
    tested = {name: head.logits(features[name][question.tested_rows(name, fold)]) for name in question.scored_on}
    return Fit(fold, seed, head, *_calibrate(question, fold, head.logits(own[val])), train_labels, len(val), tested)


def zero_shot_fit(question: Question, logits: Mapping[str, Floats], fold: int, prompt: str) -> Fit:
    """Only the temperature and the threshold use labels."""
    val = question.splits.folds[fold].val
    tested = {name: logits[name][question.tested_rows(name, fold)] for name in question.scored_on}
    return Fit(fold, 0, None, *_calibrate(question, fold, logits[question.dataset][val]), 0, len(val), tested, prompt)


def prediction_table(question: Question, fits: list[Fit]) -> pa.Table:
    """A row for each fit and tested photograph. `row` is the photograph's place in its dataset's manifest."""
    tables = []
    for fit in fits:
        for dataset, logits in fit.logits.items():
            rows = question.tested_rows(dataset, fit.fold)
            constants = {
                "dataset": dataset,
                "prompt": fit.prompt,
                "fold": fit.fold,
                "seed": fit.seed,
                "c": float(fit.head.c) if fit.head else math.nan,
                "temperature": float(fit.temperature),
                "threshold": fit.threshold,
                "train_labels": fit.train_labels,
                "validation_labels": fit.validation_labels,
            }
            columns = {"row": rows, "truth": as_lists(question.targets_in(dataset)[rows]), "logits": as_lists(logits)}
            tables.append(pa.table({name: pa.repeat(value, len(rows)) for name, value in constants.items()} | columns))
    return pa.concat_tables(tables)


def as_lists(matrix: Floats) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(0, matrix.size + 1, matrix.shape[1]), matrix.ravel())


def as_matrix(column: pa.ChunkedArray) -> Floats:
    return np.asarray(column.combine_chunks().flatten().to_numpy().reshape(len(column), -1))


def _calibrate(question: Question, fold: int, logits: Floats) -> tuple[float, float]:
    kind, truth = question.task.kind, question.targets[question.splits.folds[fold].val]
    threshold = (
        threshold_at_specificity(truth[:, 0], logits[:, 0], question.specificity) if kind == "binary" else math.nan
    )
    return fit_temperature(kind, truth, logits), threshold
