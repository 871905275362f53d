"""From one cell's saved predictions to its metrics and intervals."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from retlab.data.read_plan import Indices
from retlab.data.tasks import Kind
from retlab.evaluation.fitting import POSITIONS, SHIFTED, VECTOR_SCALED, as_matrix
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
    ranking,
)
from retlab.stats.significance import clustered_proportion
from retlab.stats.small_samples import CaseCounts, count_cases, with_few_cases

CALIBRATED = "calibrated "  # before a metric's name
VECTOR = "vector_"  # before the name of a metric after vector scaling
CHANGED_BY_TEMPERATURE = ("brier", "ece", "auce", "nll", "aurc")
SUBGROUP_DRAWS = 2000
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
        rows, truth, logits = self.rows[chosen], self.truth[chosen], self.logits[chosen]
        scaled, overlap = (
            None if self.vector_scaled is None else self.vector_scaled[chosen],
            self.overlap * chosen.mean(),
        )
        return replace(self, rows=rows, truth=truth, logits=logits, overlap=overlap, vector_scaled=scaled)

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


@dataclass(frozen=True)
class Scores:
    """All that is measured of one cell."""

    intervals: dict[str, Interval]
    withheld: dict[str, str]  # for each metric that has no interval, the reason
    estimates: dict[str, Estimate]  # of the primary metric and AUROC, with their draws
    repeats: list[float]  # the primary metric in each fold, or for one fold in each seed
    by_class: dict[int, float]  # AUROC, for the classes or labels in which it is defined
    by_prompt: dict[str, dict[str, float]]
    by_subgroup: dict[tuple[str, str], tuple[Indices, Estimate]]  # its scored rows, and the primary metric
    train_labels: float
    validation_labels: float
    rows: Indices  # of the scored photographs
    cases: CaseCounts
    by_shift: dict[str, tuple[Estimate, dict[str, float]]] = field(default_factory=dict)  # the primary metric, and more


def predictions_by_fit(predictions: pa.Table, prompt: str = ENSEMBLE, logits: str = "logits") -> list[FitPredictions]:
    chosen = predictions.filter(pc.is_in(predictions["prompt"], pa.array(["", prompt])))
    keys, scored = np.column_stack([chosen["fold"], chosen["seed"]]), len(chosen["row"].unique())

    def one_fit(part: pa.Table) -> FitPredictions:
        names = ("fold", "seed", "temperature", "threshold", "train_labels", "validation_labels")
        about, others = {name: part[name][0].as_py() for name in names}, scored - len(part)
        about |= {POSITIONS: part[POSITIONS][0].as_py() or ()} if POSITIONS in part.column_names else {}
        arrays = {
            "rows": part["row"].to_numpy(),
            "truth": as_matrix(part["truth"]),
            "logits": as_matrix(part[logits]),
        }
        arrays |= {"vector_scaled": as_matrix(part[VECTOR_SCALED])} if VECTOR_SCALED in part.column_names else {}
        return FitPredictions(**about, **arrays, overlap=min(1, about["train_labels"] / others) if others else 0)

    return [one_fit(chosen.filter((keys == key).all(1))) for key in np.unique(keys, axis=0)]


def score(kind: Kind, predictions: pa.Table, resampling: Resampling) -> Scores:
    fits, primary, units = predictions_by_fit(predictions), PRIMARY[kind], resampling.units
    metrics = functools.partial(all_metrics, abstention=resampling.abstention)
    estimates = estimate_metrics(kind, fits, units, resampling.draws, resampling.seed, metrics)
    intervals = {name: (found.value, *found.interval()) for name, found in estimates.items()}
    if kind == "binary":
        for name, interval in operating_point(fits, units):
            intervals[name] = intervals[CALIBRATED + name] = interval
    tested = scored_rows(fits)
    many_folds = len({fit.fold for fit in fits}) > 1
    repeats: dict[int, list[FitPredictions]] = {}
    for fit in fits:
        repeats.setdefault(fit.fold if many_folds else fit.seed, []).append(fit)
    prompts = [prompt for prompt in predictions["prompt"].unique().to_pylist() if prompt]
    return Scores(
        intervals=intervals,
        withheld={name: found.withheld for name, found in estimates.items() if found.withheld},
        estimates={name: estimates[name] for name in {primary, "auroc"} & estimates.keys()},
        repeats=[point_values(kind, group)[primary] for group in repeats.values()],
        by_class={} if kind == "regression" else _by_class(kind, fits),
        by_prompt={prompt: point_values(kind, predictions_by_fit(predictions, prompt)) for prompt in prompts},
        by_subgroup={
            key: (tested[members[tested]], _within(kind, fits, members, resampling))
            for key, members in resampling.subgroups.items()
            if members[tested].any()
        },
        train_labels=float(np.mean([fit.train_labels for fit in fits])),
        validation_labels=float(np.mean([fit.validation_labels for fit in fits])),
        rows=tested,
        cases=_cases(kind, fits, units),
        by_shift={
            column.removeprefix(SHIFTED): _shifted(kind, predictions_by_fit(predictions, logits=column), resampling)
            for column in predictions.column_names
            if column.startswith(SHIFTED)
        },
    )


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
        after |= {
            VECTOR + name: found for name, found in calibration(kind, fit.truth, fit.vector_scaled, weights).items()
        }
    return before | {CALIBRATED + name: values for name, values in after.items()}


def primary_metric(kind: Kind, fit: FitPredictions, weights: Weights) -> Metrics:
    name = PRIMARY[kind]
    return {name: (ranking if name == "auroc" else measure)(kind, fit.truth, fit.logits, weights)[name]}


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
    return {
        name: with_few_cases(found, name.removeprefix(CALIBRATED).removeprefix(VECTOR), kind, cases, folds, overlap)
        for name, found in bootstrap(statistics, int(units.max()) + 1, draws, seed).items()
    }


def operating_point(fits: Sequence[FitPredictions], units: Indices) -> Iterator[tuple[str, Interval]]:
    """Counts are pooled over folds, and averaged over fits that saw the same photographs."""
    usable = [fit for fit in fits if not math.isnan(fit.threshold)]
    for name, side in (("sensitivity_at_specificity", 1), ("specificity_reached", 0)):
        parts = [fit.of(chosen) for fit in usable if (chosen := fit.truth[:, 0] == side).any()]
        if not parts:
            yield name, (math.nan,) * 3
            continue
        right = np.concatenate([part.called() == side for part in parts])
        cases, overlap = units[np.concatenate([part.rows for part in parts])], np.mean([fit.overlap for fit in usable])
        yield name, clustered_proportion(right, cases, len(scored_rows(parts)) / (1 + overlap))


def point_values(kind: Kind, fits: Sequence[FitPredictions]) -> dict[str, float]:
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


def _by_class(kind: Kind, fits: list[FitPredictions]) -> dict[int, float]:
    found: dict[int, list[float]] = {}
    for fit in fits:
        for index, _, positive, scores in against_the_rest(kind, fit.truth, fit.logits):
            alone = ranking("binary", positive[:, None].astype(float), scores[:, None], Weights.equal(len(scores)))
            found.setdefault(index, []).append(float(alone["auroc"][0]))
    return {index: float(np.mean(values)) for index, values in sorted(found.items())}


def _shifted(kind: Kind, fits: list[FitPredictions], resampling: Resampling) -> tuple[Estimate, dict[str, float]]:
    """A shift can leave the ranking alone, and still move the probabilities and the decisions at the threshold."""
    found = estimate_metrics(kind, fits, resampling.units, resampling.draws, resampling.seed, primary_metric)
    more = dict.fromkeys(("calibrated_ece", "sensitivity_at_specificity", "specificity_reached"), math.nan)
    if kind != "regression":
        more["calibrated_ece"] = point_values(kind, [replace(f, logits=f.logits / f.temperature) for f in fits])["ece"]
    if kind == "binary":
        more |= {name: interval[0] for name, interval in operating_point(fits, resampling.units)}
    return found[PRIMARY[kind]], more


def _within(kind: Kind, fits: list[FitPredictions], members: Flags, resampling: Resampling) -> Estimate:
    parts = [fit.of(members[fit.rows]) for fit in fits if members[fit.rows].any()]
    units, draws = number_units(resampling.units, scored_rows(parts)), min(SUBGROUP_DRAWS, resampling.draws)
    return estimate_metrics(kind, parts, units, draws, resampling.seed, primary_metric)[PRIMARY[kind]]
