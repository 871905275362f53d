"""From one cell's saved predictions to its metrics and intervals, and the scorer of labels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from retlab.data.read_plan import Indices
from retlab.data.tasks import Kind, Task
from retlab.evaluation.columns import POSITIONS, SHIFTED, VECTOR_SCALED, as_lists, as_matrix
from retlab.evaluation.zero_shot import ENSEMBLE
from retlab.stats.abstention import aurc
from retlab.stats.bootstrap import Estimate, Floats, bootstrap, mean_of_defined
from retlab.stats.metrics import (
    PRIMARY,
    Flags,
    Metrics,
    Weights,
    against_the_rest,
    calibration,
    is_one_of_many,
    measure,
    probabilities,
    ranking,
)
from retlab.stats.significance import clustered_proportion
from retlab.stats.small_samples import CaseCounts, count_cases, with_few_cases

CALIBRATED = "calibrated "  # before a metric's name
VECTOR = "vector_"  # before the name of a metric after vector scaling
CHANGED_BY_TEMPERATURE = ("brier", "ece", "auce", "nll", "aurc")
SUBGROUP_DRAWS = 2000
WHY_UNDEFINED = {
    "precision": "no photograph was called positive",
    "r2": "all the scored photographs have the same value",
    "sensitivity_at_specificity": "validation had no negatives, or the scored photographs no positives",
    "specificity_reached": "validation or the scored photographs had no negatives",
}
Interval = tuple[float, float, float]  # value, low, high


@dataclass(frozen=True)
class FitPredictions:
    """One fit's predictions on one dataset."""

    fold: int
    seed: int
    rows: Indices
    truth: Floats
    logits: Floats
    temperature: float = 1
    threshold: float = math.nan
    train_labels: int = 0
    validation_labels: int = 0
    overlap: float = 0  # the share of the other folds' scored photographs that it was trained on
    vector_scaled: Floats | None = None
    positions: Sequence[int] = ()  # of an ordinal task's classes

    def of(self, chosen: Flags) -> FitPredictions:
        """The same fit, on some of its photographs."""
        return replace(
            self,
            rows=self.rows[chosen],
            truth=self.truth[chosen],
            logits=self.logits[chosen],
            overlap=self.overlap * chosen.mean(),
            vector_scaled=None if self.vector_scaled is None else self.vector_scaled[chosen],
        )

    def called(self) -> Indices:
        """Each photograph's class, as the saved model decides it."""
        if self.logits.shape[1] > 1:
            return np.asarray(self.logits.argmax(1))
        return np.asarray(self.logits[:, 0] > np.nan_to_num(self.threshold), np.int64)


@dataclass(frozen=True)
class Resampling:
    """How a dataset's scored cases are drawn. All its cells draw alike, so any two can be compared or averaged."""

    units: Indices  # each manifest row's case; -1 where it is never tested
    seed: int
    draws: int
    subgroups: Mapping[tuple[str, str], Flags]  # (column, value): rows of the manifest
    abstention: bool = False

    @property
    def cases(self) -> int:
        return int(self.units.max()) + 1


class SubgroupScore(NamedTuple):
    """The primary metric on some of the scored photographs."""

    rows: Indices
    estimate: Estimate


class ShiftScore(NamedTuple):
    """The primary metric on shifted photographs, and those that can move while it doesn't."""

    estimate: Estimate
    others: dict[str, float]


@dataclass(frozen=True)
class Scores:
    """All that is measured of one cell."""

    primary: str  # the metric by which encoders are ranked
    intervals: dict[str, Interval]
    withheld: dict[str, str]  # for each metric that has no interval, the reason
    estimates: dict[str, Estimate]  # with their draws, of the metrics that are compared or averaged
    repeats: list[float]  # the primary metric in each fold, or for one fold in each seed
    train_labels: float
    validation_labels: float
    rows: Indices  # of the scored photographs
    cases: CaseCounts
    by_class: dict[int, float] = field(default_factory=dict)  # AUROC, for the classes or labels in which it is defined
    by_prompt: dict[str, dict[str, float]] = field(default_factory=dict)
    by_subgroup: dict[tuple[str, str], SubgroupScore] = field(default_factory=dict)
    by_shift: dict[str, ShiftScore] = field(default_factory=dict)

    @classmethod
    def of(cls, estimates: Mapping[str, Estimate], primary: str, averaged: Sequence[str], **others: Any) -> Scores:
        """Takes every metric's interval, and keeps only the draws that are needed later."""
        intervals = {name: interval_of(estimate) for name, estimate in estimates.items()}
        withheld = {name: estimate.withheld for name, estimate in estimates.items() if estimate.withheld}
        kept = {name: estimate for name, estimate in estimates.items() if name in (primary, *averaged)}
        return cls(primary, intervals, withheld, kept, **others)

    @property
    def distinct_intervals(self) -> dict[str, Interval]:
        """Without the calibrated copies of the metrics that a temperature leaves as they are."""
        return {
            name: interval
            for name, interval in self.intervals.items()
            if not name.startswith(CALIBRATED) or name.endswith(CHANGED_BY_TEMPERATURE)
        }


@dataclass(frozen=True)
class Scorer:
    """How a protocol's saved predictions are scored. There is one for labels, and one for masks."""

    score: Callable[[Task, pa.Table, Resampling], Scores]
    derived_columns: Callable[[Task, pa.Table], dict[str, Any]]  # which `predictions.parquet` has besides
    why_undefined: Callable[[str], str]  # for a metric's name
    averaged: tuple[str, ...]  # the metrics of a mean over tasks
    averages_datasets: bool = True  # whether there is also a mean over all datasets


def interval_of(estimate: Estimate) -> Interval:
    return (estimate.value, *estimate.interval())


def predictions_by_fit(predictions: pa.Table, prompt: str = ENSEMBLE, logits: str = "logits") -> list[FitPredictions]:
    """Divides a cell's table by fold and seed. `logits` names the column to take them from."""
    chosen = predictions.filter(pc.is_in(predictions["prompt"], pa.array(["", prompt])))
    keys, scored = np.column_stack([chosen["fold"], chosen["seed"]]), len(chosen["row"].unique())
    fits = []
    for key in np.unique(keys, axis=0):
        part = chosen.filter((keys == key).all(1))
        constants, in_other_folds = part.slice(0, 1).to_pylist()[0], scored - len(part)
        fit = FitPredictions(
            fold=constants["fold"],
            seed=constants["seed"],
            rows=part["row"].to_numpy(),
            truth=as_matrix(part["truth"]),
            logits=as_matrix(part[logits]),
            temperature=constants["temperature"],
            threshold=constants["threshold"],
            train_labels=constants["train_labels"],
            validation_labels=constants["validation_labels"],
            overlap=min(1, constants["train_labels"] / in_other_folds) if in_other_folds else 0,
            vector_scaled=as_matrix(part[VECTOR_SCALED]) if VECTOR_SCALED in constants else None,
            positions=constants.get(POSITIONS) or (),
        )
        fits.append(fit)
    return fits


def score(kind: Kind, predictions: pa.Table, resampling: Resampling) -> Scores:
    """Every metric of a cell that predicts labels."""
    fits, primary, units = predictions_by_fit(predictions), PRIMARY[kind], resampling.units
    metrics = functools.partial(all_metrics, abstention=resampling.abstention)
    tested = scored_rows(fits)
    prompts = [prompt for prompt in predictions["prompt"].unique().to_pylist() if prompt]
    shifts = [column.removeprefix(SHIFTED) for column in predictions.column_names if column.startswith(SHIFTED)]
    scores = Scores.of(
        estimate_metrics(kind, fits, units, resampling.draws, resampling.seed, metrics),
        primary,
        averaged=LABELS.averaged,
        repeats=[point_values(kind, repeat)[primary] for repeat in _repeats(fits)],
        train_labels=float(np.mean([fit.train_labels for fit in fits])),
        validation_labels=float(np.mean([fit.validation_labels for fit in fits])),
        rows=tested,
        cases=_cases(kind, fits, units),
        by_class={} if kind == "regression" else _by_class(kind, fits),
        by_prompt={prompt: point_values(kind, predictions_by_fit(predictions, prompt)) for prompt in prompts},
        by_subgroup={
            key: _within(kind, fits, members, resampling)
            for key, members in resampling.subgroups.items()
            if members[tested].any()
        },
        by_shift={
            shift: _shifted(kind, predictions_by_fit(predictions, logits=SHIFTED + shift), resampling)
            for shift in shifts
        },
    )
    if kind == "binary":
        for name, interval in operating_point(fits, units).items():
            scores.intervals[name] = scores.intervals[CALIBRATED + name] = interval
    return scores


def all_metrics(kind: Kind, fit: FitPredictions, weights: Weights, abstention: bool = False) -> Metrics:
    """Before and after temperature scaling."""
    before = measure(kind, fit.truth, fit.logits, weights, fit.positions)
    if kind == "regression":
        return before
    scaled = fit.logits / fit.temperature
    after = before | calibration(kind, fit.truth, scaled, weights)
    if is_one_of_many(kind):  # only a softmax over three or more classes can reorder photographs
        after |= ranking(kind, fit.truth, scaled, weights)
    if abstention:
        before["aurc"] = aurc(kind, fit.truth, fit.logits, weights)
        after["aurc"] = aurc(kind, fit.truth, scaled, weights) if is_one_of_many(kind) else before["aurc"]
    if fit.vector_scaled is not None:
        vector_scaled = calibration(kind, fit.truth, fit.vector_scaled, weights)
        after |= {VECTOR + name: values for name, values in vector_scaled.items()}
    return before | {CALIBRATED + name: values for name, values in after.items()}


def primary_metric(kind: Kind, fit: FitPredictions, weights: Weights) -> Metrics:
    name = PRIMARY[kind]
    compute = ranking if name == "auroc" else measure  # the first is much less work
    return {name: compute(kind, fit.truth, fit.logits, weights)[name]}


def estimate_metrics(
    kind: Kind,
    fits: Sequence[FitPredictions],
    units: Indices,
    draws: int,
    seed: int,
    metrics: Callable[[Kind, FitPredictions, Weights], Metrics] = all_metrics,
) -> dict[str, Estimate]:
    """Each draw resamples the cases once, and averages over the folds and seeds."""

    def statistics(counts: Floats) -> Metrics:
        parts = [metrics(kind, fit, Weights(counts, units[fit.rows])) for fit in fits]
        return {name: mean_of_defined([part[name] for part in parts]) for name in parts[0]}

    cases, folds = _cases(kind, fits, units), round(len(fits) / times_scored(fits))
    overlap = float(np.mean([fit.overlap for fit in fits]))
    estimates = {}
    for name, estimate in bootstrap(statistics, int(units.max()) + 1, draws, seed).items():
        metric = name.removeprefix(CALIBRATED).removeprefix(VECTOR)
        estimates[name] = with_few_cases(estimate, metric, kind, cases, folds, overlap)
    return estimates


def operating_point(fits: Sequence[FitPredictions], units: Indices) -> dict[str, Interval]:
    """At each fit's threshold. Counts are pooled over folds, and averaged over fits that saw the same photographs."""
    usable = [fit for fit in fits if not math.isnan(fit.threshold)]

    def share_called_rightly(label: int) -> Interval:
        parts = [fit.of(fit.truth[:, 0] == label) for fit in usable if label in fit.truth]
        if not parts:
            return math.nan, math.nan, math.nan
        is_right = np.concatenate([part.called() == label for part in parts])
        cases = units[np.concatenate([part.rows for part in parts])]
        overlap = float(np.mean([fit.overlap for fit in usable]))
        return clustered_proportion(is_right, cases, len(scored_rows(parts)) / (1 + overlap))

    return {"sensitivity_at_specificity": share_called_rightly(1), "specificity_reached": share_called_rightly(0)}


def point_values(kind: Kind, fits: Sequence[FitPredictions]) -> dict[str, float]:
    """Each metric's mean over the fits, without an interval."""
    parts = [measure(kind, fit.truth, fit.logits, positions=fit.positions) for fit in fits]
    return {name: float(mean_of_defined([part[name] for part in parts])[0]) for name in parts[0]}


def scored_rows(fits: Sequence[FitPredictions]) -> Indices:
    return np.unique(np.concatenate([fit.rows for fit in fits]))


def times_scored(fits: Sequence[FitPredictions]) -> float:
    """By how many fits each photograph is scored: every seed does, and in an external set every fold."""
    return sum(len(fit.rows) for fit in fits) / len(scored_rows(fits))


def number_units(units: Indices, rows: Indices) -> Indices:
    """The units of these rows, numbered from 0, and -1 for the other rows."""
    numbered = np.full(len(units), -1)
    numbered[rows] = np.unique(units[rows], return_inverse=True)[1]
    return numbered


def _cases(kind: Kind, fits: Sequence[FitPredictions], units: Indices) -> CaseCounts:
    return count_cases(kind, [(fit.truth, fit.logits, units[fit.rows]) for fit in fits], times_scored(fits))


def _repeats(fits: Sequence[FitPredictions]) -> list[list[FitPredictions]]:
    """The fits of each fold or, if there is only one, of each seed."""
    has_folds = len({fit.fold for fit in fits}) > 1
    repeats: dict[int, list[FitPredictions]] = {}
    for fit in fits:
        repeats.setdefault(fit.fold if has_folds else fit.seed, []).append(fit)
    return list(repeats.values())


def _by_class(kind: Kind, fits: list[FitPredictions]) -> dict[int, float]:
    aurocs: dict[int, list[float]] = {}
    for fit in fits:
        for index, _, positive, scores in against_the_rest(kind, fit.truth, fit.logits):
            alone = ranking("binary", positive[:, None].astype(float), scores[:, None], Weights.equal(len(scores)))
            aurocs.setdefault(index, []).append(float(alone["auroc"][0]))
    return {index: float(np.mean(values)) for index, values in sorted(aurocs.items())}


def _shifted(kind: Kind, fits: list[FitPredictions], resampling: Resampling) -> ShiftScore:
    """A shift can leave the ranking alone, and still move the probabilities and the decisions at the threshold."""
    estimates = estimate_metrics(kind, fits, resampling.units, resampling.draws, resampling.seed, primary_metric)
    others = dict.fromkeys(("calibrated_ece", "sensitivity_at_specificity", "specificity_reached"), math.nan)
    if kind != "regression":
        calibrated = [replace(fit, logits=fit.logits / fit.temperature) for fit in fits]
        others["calibrated_ece"] = point_values(kind, calibrated)["ece"]
    if kind == "binary":
        others |= {name: value for name, (value, _, _) in operating_point(fits, resampling.units).items()}
    return ShiftScore(estimates[PRIMARY[kind]], others)


def _within(kind: Kind, fits: list[FitPredictions], members: Flags, resampling: Resampling) -> SubgroupScore:
    parts = [fit.of(members[fit.rows]) for fit in fits if members[fit.rows].any()]
    rows, draws = scored_rows(parts), min(SUBGROUP_DRAWS, resampling.draws)
    units = number_units(resampling.units, rows)
    estimates = estimate_metrics(kind, parts, units, draws, resampling.seed, primary_metric)
    return SubgroupScore(rows, estimates[PRIMARY[kind]])


def _probability_columns(task: Task, predictions: pa.Table) -> dict[str, pa.Array]:
    logits = as_matrix(predictions["logits"])
    calibrated = logits / predictions["temperature"].to_numpy()[:, None]
    return {
        "probabilities": as_lists(probabilities(task.kind, logits)),
        "calibrated_probabilities": as_lists(probabilities(task.kind, calibrated)),
    }


LABELS = Scorer(
    score=lambda task, predictions, resampling: score(task.kind, predictions, resampling),
    derived_columns=_probability_columns,
    why_undefined=lambda metric: WHY_UNDEFINED.get(metric, "the scored photographs hold only one class"),
    averaged=("auroc",),
)
