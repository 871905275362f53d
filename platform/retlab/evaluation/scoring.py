"""From one cell's saved predictions to its metrics and intervals."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from retlab.data.read_plan import Indices
from retlab.data.tasks import Kind
from retlab.evaluation.fitting import as_matrix
from retlab.evaluation.zero_shot import ENSEMBLE
from retlab.stats.bootstrap import Estimate, Floats, bootstrap, mean_of_defined
from retlab.stats.metrics import (
    PRIMARY,
    Metrics,
    Weights,
    against_the_rest,
    calibration,
    is_one_of_many,
    measure,
    ranking,
)
from retlab.stats.significance import clopper_pearson

CALIBRATED = "calibrated "  # before a metric's name
SUBGROUP_DRAWS = 2000
Interval = tuple[float, float, float]  # value, low, high


@dataclass(frozen=True)
class Replicate:
    """One fit's predictions on one dataset."""

    fold: int
    seed: int
    rows: Indices
    truth: Floats
    logits: Floats
    temperature: float
    threshold: float
    train_labels: int
    validation_labels: int


@dataclass(frozen=True)
class Sample:
    """The tested patients of a dataset. All its cells resample them alike, so any two can be compared or averaged."""

    units: Indices  # for each row of the manifest; -1 where it is never tested
    seed: int
    draws: int
    subgroups: Mapping[tuple[str, str], NDArray[np.bool_]]  # (column, value): rows of the manifest


@dataclass(frozen=True)
class Scores:
    intervals: dict[str, Interval]
    estimates: dict[str, Estimate]  # of the primary metric and AUROC, with their draws
    repeats: list[float]  # the primary metric in each fold, or for one fold in each seed
    by_class: dict[int, float]  # AUROC, for the classes or labels in which it is defined
    by_prompt: dict[str, dict[str, float]]
    by_subgroup: dict[tuple[str, str], tuple[int, Interval]]
    train_labels: float
    validation_labels: float
    photographs: int
    patients: int


def replicates_of(predictions: pa.Table, prompt: str = ENSEMBLE) -> list[Replicate]:
    chosen = predictions.filter(pc.is_in(predictions["prompt"], pa.array(["", prompt])))
    keys = np.column_stack([chosen["fold"], chosen["seed"]])

    def replicate(part: pa.Table) -> Replicate:
        fold, seed, *rest = (
            part[name][0].as_py()
            for name in ("fold", "seed", "temperature", "threshold", "train_labels", "validation_labels")
        )
        return Replicate(fold, seed, part["row"].to_numpy(), as_matrix(part["truth"]), as_matrix(part["logits"]), *rest)

    return [replicate(chosen.filter((keys == key).all(1))) for key in np.unique(keys, axis=0)]


def score(kind: Kind, predictions: pa.Table, sample: Sample) -> Scores:
    replicates, primary = replicates_of(predictions), PRIMARY[kind]
    estimates = estimate(kind, replicates, sample.units, sample.draws, sample.seed)
    intervals = {name: (found.value, *found.interval()) for name, found in estimates.items()}
    if kind == "binary":
        for name, interval in _operating_point(replicates):
            intervals[name] = intervals[CALIBRATED + name] = interval
    tested = np.unique(np.concatenate([replicate.rows for replicate in replicates]))
    many_folds = len({replicate.fold for replicate in replicates}) > 1
    repeats: dict[int, list[Replicate]] = {}
    for replicate in replicates:
        repeats.setdefault(replicate.fold if many_folds else replicate.seed, []).append(replicate)
    prompts = [prompt for prompt in predictions["prompt"].unique().to_pylist() if prompt]
    return Scores(
        intervals=intervals,
        estimates={name: estimates[name] for name in {primary, "auroc"} & estimates.keys()},
        repeats=[point_values(kind, group)[primary] for group in repeats.values()],
        by_class={} if kind == "regression" else _by_class(kind, replicates),
        by_prompt={prompt: point_values(kind, replicates_of(predictions, prompt)) for prompt in prompts},
        by_subgroup={
            key: (int(members[tested].sum()), _within(kind, replicates, members, sample))
            for key, members in sample.subgroups.items()
            if members[tested].any()
        },
        train_labels=float(np.mean([replicate.train_labels for replicate in replicates])),
        validation_labels=float(np.mean([replicate.validation_labels for replicate in replicates])),
        photographs=len(tested),
        patients=len(np.unique(sample.units[tested])),
    )


def estimate(kind: Kind, replicates: list[Replicate], units: Indices, draws: int, seed: int) -> dict[str, Estimate]:
    """Each draw resamples the patients once, and averages over the folds and seeds."""

    def statistics(counts: Floats) -> Metrics:
        parts = [_before_and_after(kind, replicate, Weights(counts, units[replicate.rows])) for replicate in replicates]
        return {name: mean_of_defined([part[name] for part in parts]) for name in parts[0]}

    return bootstrap(statistics, int(units.max()) + 1, draws, seed)


def point_values(kind: Kind, replicates: list[Replicate]) -> dict[str, float]:
    parts = [measure(kind, replicate.truth, replicate.logits) for replicate in replicates]
    return {name: float(mean_of_defined([part[name] for part in parts])[0]) for name in parts[0]}


def number_units(units: Indices, rows: Indices) -> Indices:
    """The units of these rows, numbered from 0, and -1 for the other rows."""
    numbered = np.full(len(units), -1)
    numbered[rows] = np.unique(units[rows], return_inverse=True)[1]
    return numbered


def _before_and_after(kind: Kind, replicate: Replicate, weights: Weights) -> Metrics:
    before = measure(kind, replicate.truth, replicate.logits, weights)
    if kind == "regression":
        return before
    scaled = replicate.logits / replicate.temperature
    after = before | calibration(kind, replicate.truth, scaled, weights)
    if is_one_of_many(kind):  # only a softmax over three or more classes can reorder photographs
        after |= ranking(kind, replicate.truth, scaled, weights)
    return before | {CALIBRATED + name: values for name, values in after.items()}


def _operating_point(replicates: list[Replicate]) -> Iterator[tuple[str, Interval]]:
    """Counts are pooled over folds, and averaged over fits that saw the same photographs."""
    usable = [replicate for replicate in replicates if not math.isnan(replicate.threshold)]
    for name, side in (("sensitivity_at_specificity", 1), ("specificity_reached", 0)):
        right = [((r.logits[:, 0] > r.threshold) == side)[r.truth[:, 0] == side] for r in usable]
        trials = len({row for r in usable for row in r.rows[r.truth[:, 0] == side].tolist()})
        share = float(np.concatenate(right).mean()) if trials else math.nan
        yield name, (share, *clopper_pearson(share * trials, trials))


def _by_class(kind: Kind, replicates: list[Replicate]) -> dict[int, float]:
    found: dict[int, list[float]] = {}
    for replicate in replicates:
        for index, _, positive, scores in against_the_rest(kind, replicate.truth, replicate.logits):
            auroc = ranking("binary", positive[:, None].astype(float), scores[:, None], Weights.equal(len(scores)))[
                "auroc"
            ]
            found.setdefault(index, []).append(float(auroc[0]))
    return {index: float(np.mean(values)) for index, values in sorted(found.items())}


def _within(kind: Kind, replicates: list[Replicate], members: NDArray[np.bool_], sample: Sample) -> Interval:
    parts = [
        Replicate(r.fold, r.seed, r.rows[inside], r.truth[inside], r.logits[inside], r.temperature, r.threshold, 0, 0)
        for r in replicates
        if (inside := members[r.rows]).any()
    ]
    units = number_units(sample.units, np.concatenate([part.rows for part in parts]))
    found = estimate(kind, parts, units, min(SUBGROUP_DRAWS, sample.draws), sample.seed)[PRIMARY[kind]]
    return found.value, *found.interval()
