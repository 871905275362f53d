"""One fit of a protocol, from features to a table of predictions. Everything later is computed from those tables."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from retlab.config.evaluation import EvaluateSettings
from retlab.data.read_plan import Indices
from retlab.errors import UserError
from retlab.evaluation.cohorts import Cohort
from retlab.evaluation.photographs import Features, Photographs
from retlab.evaluation.probe import Head
from retlab.evaluation.protocols.base import Predictor, Protocol
from retlab.evaluation.protocols.probe import Probe
from retlab.evaluation.splits import Budget, few_shot_subset
from retlab.evaluation.zero_shot import ENSEMBLE
from retlab.stats.bootstrap import Floats
from retlab.stats.calibration import fit_temperature, fit_vector_scaling, threshold_at
from retlab.stats.metrics import is_one_of_many

Inputs = Mapping[str, Photographs]  # by dataset, a row for each of its manifest's
SHIFTED, VECTOR_SCALED = (
    "logits under ",
    "vector_scaled_logits",
)  # columns of the predictions; a shift follows the first
POSITIONS = "positions"  # a column too: where an ordinal task's classes lie on its scale


@dataclass(frozen=True)
class Fit:
    """One predictor's logits, with the temperature and threshold that validation gave it."""

    fold: int
    seed: int
    head: Head | None  # if the predictor is a linear one
    temperature: float
    threshold: float  # on the logit before temperature scaling; NaN unless the task is binary
    train_labels: int
    validation_labels: int
    logits: dict[str, Floats]  # of the tested rows of each dataset
    prompt: str = ""  # the predictor's name, where a protocol gives several
    variants: Mapping[str, dict[str, Floats]] = field(default_factory=dict)  # more such logits, by their column


def training_rows(cohort: Cohort, budget: Budget, fold: int, seed: int, settings: EvaluateSettings) -> Indices:
    train = cohort.splits.folds[fold].train
    return few_shot_subset(cohort.task.kind, cohort.targets, train, budget, [settings.seed, fold, seed])


def fit_protocol(protocol: Protocol, cohort: Cohort, inputs: Inputs, budget: Budget, fold: int, seed: int) -> list[Fit]:
    own, rows = inputs[cohort.dataset], training_rows(cohort, budget, fold, seed, protocol.settings)
    train = own.labelled(rows, cohort.targets, with_views=True)
    fitted = copy.copy(protocol).fit(train, own.labelled(cohort.splits.folds[fold].val, cohort.targets))
    named = fitted if isinstance(fitted, Mapping) else {"": fitted}
    if not all(map(callable, named.values())) or named.keys().isdisjoint(["", ENSEMBLE]):
        raise UserError(f"`fit` of {protocol.name} must return a function from photographs to logits.")
    return [calibrated_fit(protocol, cohort, inputs, one, fold, seed, len(rows), name) for name, one in named.items()]


def probe_fit(
    cohort: Cohort, features: Mapping[str, Features], budget: Budget, fold: int, seed: int, settings: EvaluateSettings
) -> Fit:
    """For those who probe outside an evaluation. `features` has a row for each row of each dataset's manifest."""
    inputs = {name: Photographs(found) for name, found in features.items()}
    return fit_protocol(Probe(cohort.task, "", settings), cohort, inputs, budget, fold, seed)[0]


def calibrated_fit(
    protocol: Protocol,
    cohort: Cohort,
    inputs: Inputs,
    predictor: Predictor,
    fold: int,
    seed: int,
    train_labels: int,
    prompt: str = "",
) -> Fit:
    kind, val = cohort.task.kind, cohort.splits.folds[fold].val

    def logits(dataset: str, rows: Indices, shift: str = "") -> Floats:
        photographs = inputs[dataset].shifted[shift] if shift else inputs[dataset]
        found, shape = np.asarray(predictor(photographs.take(rows)), np.float64), (len(rows), protocol.outputs)
        if found.shape != shape:
            raise UserError(f"{protocol.name} gave logits of shape {found.shape} for {cohort.task}, not {shape}.")
        # Minus infinity is a class, and NaN a label, that training lacked.
        lacking = np.isnan(found) if kind == "multilabel" else np.isneginf(found) & is_one_of_many(kind)
        if not (np.isfinite(found) | lacking).all():
            raise UserError(
                f"{protocol.name} gave logits that aren't finite for {cohort.task}. Clip its probabilities."
            )
        return found

    truth, held_out = cohort.targets[val], logits(cohort.dataset, val)
    threshold = math.nan
    if kind == "binary":
        threshold = threshold_at(truth[:, 0], held_out[:, 0], ("specificity", cohort.specificity), midway=False)
    tested = {name: logits(name, cohort.tested_rows(name, fold)) for name in cohort.scored_on}
    head, temperature = predictor if isinstance(predictor, Head) else None, fit_temperature(kind, truth, held_out)
    variants = {
        SHIFTED + shift: {name: logits(name, cohort.tested_rows(name, fold), shift) for name in tested}
        for shift in inputs[cohort.dataset].shifted
    }
    if protocol.settings.report.vector_scaling and kind != "regression":
        scale, bias = fit_vector_scaling(kind, truth, held_out)
        variants[VECTOR_SCALED] = {name: scale * found + bias for name, found in tested.items()}
    return Fit(fold, seed, head, temperature, threshold, train_labels, len(val), tested, prompt, variants)


def prediction_table(cohort: Cohort, fits: list[Fit]) -> pa.Table:
    """A row for each fit and tested photograph. `row` is the photograph's place in its dataset's manifest."""
    tables = []
    for fit in fits:
        for dataset, logits in fit.logits.items():
            rows = cohort.tested_rows(dataset, fit.fold)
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
            columns = {"row": rows, "truth": as_lists(cohort.targets_in(dataset)[rows]), "logits": as_lists(logits)}
            columns |= {name: as_lists(variant[dataset]) for name, variant in fit.variants.items()}
            if positions := cohort.task.positions:
                columns[POSITIONS] = pa.array([positions] * len(rows))
            tables.append(constant_columns(constants, columns))
    return pa.concat_tables(tables)


def constant_columns(constants: Mapping[str, object], columns: Mapping[str, Indices | pa.Array]) -> pa.Table:
    length = len(next(iter(columns.values())))
    return pa.table({name: pa.repeat(value, length) for name, value in constants.items()} | dict(columns))


def as_lists(matrix: Floats) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(0, matrix.size + 1, matrix.shape[1]), matrix.ravel())


def as_matrix(column: pa.ChunkedArray) -> Floats:
    return np.asarray(column.combine_chunks().flatten().to_numpy().reshape(len(column), -1))
