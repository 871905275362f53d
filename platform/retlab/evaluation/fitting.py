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
from retlab.evaluation.columns import POSITIONS, SHIFTED, VECTOR_SCALED, as_lists, constant_columns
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
    """One `Fit` for each predictor that the protocol returns."""
    photographs, rows = inputs[cohort.dataset], training_rows(cohort, budget, fold, seed, protocol.settings)
    train = photographs.labelled(rows, cohort.targets, with_augmented=True)
    validation = photographs.labelled(cohort.splits.folds[fold].val, cohort.targets)
    fitted = copy.copy(protocol).fit(train, validation)
    predictors = fitted if isinstance(fitted, Mapping) else {"": fitted}
    if not all(map(callable, predictors.values())) or predictors.keys().isdisjoint(["", ENSEMBLE]):
        raise UserError(f"`fit` of {protocol.name} must return a function from photographs to logits.")
    return [
        calibrated_fit(protocol, cohort, inputs, predictor, fold, seed, len(rows), name)
        for name, predictor in predictors.items()
    ]


def probe_fit(
    cohort: Cohort, features: Mapping[str, Features], budget: Budget, fold: int, seed: int, settings: EvaluateSettings
) -> Fit:
    """For those who probe outside an evaluation. `features` has a row for each row of each dataset's manifest."""
    inputs = {name: Photographs(values) for name, values in features.items()}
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
    """Sets a predictor's temperature and threshold on validation, and then runs it on the tested photographs."""
    kind, val = cohort.task.kind, cohort.splits.folds[fold].val
    truth, logits = cohort.targets[val], _checked_logits(protocol, predictor, inputs[cohort.dataset].take(val))
    temperature, threshold = fit_temperature(kind, truth, logits), math.nan
    if kind == "binary":
        threshold = threshold_at(truth[:, 0], logits[:, 0], ("specificity", cohort.specificity), midway=False)

    def tested_logits(of: Inputs) -> dict[str, Floats]:
        tested = {name: of[name].take(cohort.tested_rows(name, fold)) for name in cohort.scored_on}
        return {name: _checked_logits(protocol, predictor, photographs) for name, photographs in tested.items()}

    tested, variants = tested_logits(inputs), {}
    for shift in inputs[cohort.dataset].shifted:
        variants[SHIFTED + shift] = tested_logits({name: inputs[name].shifted[shift] for name in cohort.scored_on})
    if protocol.settings.report.vector_scaling and kind != "regression":
        calibrate = fit_vector_scaling(kind, truth, logits)
        variants[VECTOR_SCALED] = {name: calibrate(tested[name]) for name in tested}
    head = predictor if isinstance(predictor, Head) else None
    return Fit(fold, seed, head, temperature, threshold, train_labels, len(val), tested, prompt, variants)


def _checked_logits(protocol: Protocol, predictor: Predictor, photographs: Photographs) -> Floats:
    task, shape = protocol.task, (len(photographs.features), protocol.outputs)
    logits = np.asarray(predictor(photographs), np.float64)
    if logits.shape != shape:
        raise UserError(f"{protocol.name} gave logits of shape {logits.shape} for {task}, not {shape}.")
    # Minus infinity is a class, and NaN a label, that training lacked.
    is_unlearnt = np.isnan(logits) if task.kind == "multilabel" else np.isneginf(logits) & is_one_of_many(task.kind)
    if not (np.isfinite(logits) | is_unlearnt).all():
        raise UserError(f"{protocol.name} gave logits that aren't finite for {task}. Clip its probabilities.")
    return logits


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
