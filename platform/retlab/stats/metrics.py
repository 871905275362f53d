"""Every metric, for many bootstrap draws at once. An undefined one is NaN.

`truth` is [N, 1] class indices or numbers, or [N, labels] of 0, 1 and NaN. `logits` is [N, classes], [N, labels],
or [N, 1] for a binary task or a regression.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array
from scipy.special import expit, logsumexp, softmax

from retlab.data.tasks import Kind
from retlab.stats.bootstrap import LEAST_DRAWS, Floats, mean_of_defined, ratio

Metrics = dict[str, Floats]
Flags = NDArray[np.bool_]

CALIBRATION_BINS = 15
MOST_DENSE_BINS = 32  # up to which a dense product beats a sparse one
NEVER = 1e30  # finite log-odds against a class that training lacked
MOST_SURPRISE = -np.log(np.finfo(float).eps)  # where scikit-learn cuts a log-likelihood off too
PRIMARY: dict[Kind, str] = {
    "binary": "auroc",
    "multilabel": "auroc",
    "multiclass": "macro_f1",
    "ordinal": "macro_f1",
    "regression": "r2",
}


@dataclass(frozen=True)
class Weights:
    """How much each photograph counts in each draw."""

    counts: Floats  # [units, B]: how often each draw holds each case
    units: NDArray[np.int64]  # [N]: each photograph's case

    @classmethod
    def equal(cls, photographs: int) -> Weights:
        return cls(np.ones((1, 1)), np.zeros(photographs, np.int64))

    def of(self, rows: Flags) -> Weights:
        return Weights(self.counts, self.units[rows])

    def tally(self, bins: ArrayLike, size: int, values: ArrayLike = 1.0) -> Floats:
        """[size, B]: in each draw, the sum of the values of the photographs in each bin."""
        cases, zero = len(self.counts), np.zeros(len(self.units), np.int64)
        bins, values = zero + np.asarray(bins, np.int64), zero + np.asarray(values, float)
        if size <= MOST_DENSE_BINS:
            return np.bincount(bins * cases + self.units, values, size * cases).reshape(size, cases) @ self.counts
        order, ends = np.argsort(bins, kind="stable"), np.bincount(bins, minlength=size).cumsum()
        return np.asarray(csr_array((values[order], self.units[order], np.r_[0, ends]), (size, cases)) @ self.counts)

    def mean(self, values: ArrayLike) -> Floats:
        return ratio(self.tally(0, 1, values)[0], self.tally(0, 1)[0])


def measure(
    kind: Kind, truth: Floats, logits: Floats, weights: Weights | None = None, positions: Sequence[int] = ()
) -> Metrics:
    """`positions` are those of an ordinal task's classes on its scale. Without them, they are evenly spaced."""
    weights = weights or Weights.equal(len(truth))
    if kind == "regression":
        return _regression(truth[:, 0], logits[:, 0], weights)
    return (
        ranking(kind, truth, logits, weights)
        | decisions(kind, truth, logits, weights, positions)
        | calibration(kind, truth, logits, weights)
    )


def probabilities(kind: Kind, logits: Floats) -> Floats:
    """The same shape as the logits. A regression's values pass through."""
    if kind == "regression":
        return logits
    return np.asarray(softmax(logits, axis=1) if is_one_of_many(kind) else expit(logits))


def is_one_of_many(kind: Kind) -> bool:
    return kind in ("multiclass", "ordinal")


def against_the_rest(kind: Kind, truth: Floats, logits: Floats) -> Iterator[tuple[int, Flags, Flags, Floats]]:
    """For each class or label that has both values and a prediction: its index, known rows, truth and log-odds."""
    for index in range(logits.shape[1]):
        if is_one_of_many(kind):
            known, positive = np.ones(len(truth), bool), truth[:, 0] == index
            scores = logits[:, index] - logsumexp(np.delete(logits, index, 1), axis=1)  # no ties from rounding to 1
            scores = scores.clip(-NEVER, NEVER)
        else:
            known = ~np.isnan(truth[:, index]) & ~np.isnan(logits[:, index])
            positive, scores = truth[known, index] == 1, logits[known, index]
        if 0 < positive.sum() < len(positive):
            yield index, known, positive, scores


def ranking(kind: Kind, truth: Floats, logits: Floats, weights: Weights) -> Metrics:
    parts = [
        _ranking(positive, scores, weights.of(known))
        for _, known, positive, scores in against_the_rest(kind, truth, logits)
    ]
    return _macro(parts, ("auroc", "auprc"), weights)


def decisions(kind: Kind, truth: Floats, logits: Floats, weights: Weights, positions: Sequence[int] = ()) -> Metrics:
    """Of the most probable class, which no temperature changes."""
    if kind == "multilabel":
        parts = [
            _from_confusion(_confusion(positive, scores > 0, 2, weights.of(known)), kind)
            for _, known, positive, scores in against_the_rest(kind, truth, logits)
        ]
        names = ("macro_f1", "accuracy", "balanced_accuracy", "sensitivity", "specificity", "precision", "kappa")
        return _macro(parts, names, weights)
    predicted = logits.argmax(1) if is_one_of_many(kind) else logits[:, 0] > 0
    return _from_confusion(_confusion(truth[:, 0], predicted, max(2, logits.shape[1]), weights), kind, positions)


def calibration(kind: Kind, truth: Floats, logits: Floats, weights: Weights) -> Metrics:
    if is_one_of_many(kind):
        chances = probabilities(kind, logits)
        squared = ((chances - (truth == np.arange(logits.shape[1]))) ** 2).sum(1)
        surprise = logsumexp(logits, axis=1) - np.take_along_axis(logits, truth.astype(np.int64), 1)[:, 0]
        return _calibration(squared, surprise, chances.max(1), logits.argmax(1) == truth[:, 0], weights)
    if kind == "binary":
        return _binary_calibration(truth[:, 0] == 1, logits[:, 0], weights)
    sides = against_the_rest(kind, truth, logits)
    parts = [_binary_calibration(positive, scores, weights.of(known)) for _, known, positive, scores in sides]
    return _macro(parts, ("brier", "ece", "auce", "nll"), weights)


def confidence_bins(confidence: Floats) -> NDArray[np.int64]:
    return np.clip(np.ceil(confidence * CALIBRATION_BINS).astype(np.int64) - 1, 0, CALIBRATION_BINS - 1)


def _macro(parts: list[Metrics], names: tuple[str, ...], weights: Weights) -> Metrics:
    undefined = np.full(weights.counts.shape[1], np.nan)
    return {name: mean_of_defined([undefined, *(part[name] for part in parts)]) for name in names}


def _ranking(positive: Flags, scores: Floats, weights: Weights) -> Metrics:
    """Sorted once: the levels are the positives' scores, from the highest, and each negative lies under some."""
    levels, level_of = np.unique(-scores[positive], return_inverse=True)
    above, at_or_above = (np.searchsorted(levels, -scores[~positive], side) for side in ("left", "right"))
    hits = weights.of(positive).tally(level_of, len(levels))  # [levels, B]
    false_alarms = weights.of(~positive).tally(above, len(levels) + 1)
    false_alarms, found = _running_sum(false_alarms), _running_sum(hits.copy())  # with a threshold at each level
    all_hits, all_negatives = found[-1], false_alarms[-1]
    misordered = np.einsum("lb,lb->b", hits, false_alarms[:-1])
    if (tied := at_or_above > above).any():  # each counts half
        misordered -= np.einsum("lb,lb->b", hits, weights.of(~positive).of(tied).tally(above[tied], len(levels))) / 2
    precision = found / np.maximum(found + false_alarms[:-1], 1)
    return {
        "auroc": ratio(all_hits * all_negatives - misordered, all_hits * all_negatives),
        "auprc": ratio(np.einsum("lb,lb->b", hits, precision), all_hits * (all_negatives > 0)),  # average precision
    }


def _running_sum(rows: Floats) -> Floats:
    """Down the rows, in place. NumPy's own goes a column at a time, which is several times slower for many draws."""
    if rows.shape[1] < LEAST_DRAWS:
        return rows.cumsum(0)
    for above, row in itertools.pairwise(rows):
        row += above
    return rows


def _confusion(truth: ArrayLike, predicted: ArrayLike, classes: int, weights: Weights) -> Floats:
    """[true class, predicted class, B]."""
    cells = np.asarray(truth, np.int64) * classes + np.asarray(predicted, np.int64)
    return weights.tally(cells, classes**2).reshape(classes, classes, -1)


def _from_confusion(confusion: Floats, kind: Kind, positions: Sequence[int] = ()) -> Metrics:
    right, actual, called = np.einsum("iib->ib", confusion), confusion.sum(1), confusion.sum(0)
    total = actual.sum(0)
    needs_two_classes = np.where((actual > 0).sum(0) > 1, 1, np.nan)
    recall, f1 = ratio(right, actual), ratio(2 * right, actual + called)
    by_class = {
        "sensitivity": recall,
        "specificity": ratio(total - actual - called + right, total - actual),
        "precision": ratio(right, called),
    }
    scale = positions or range(len(confusion))
    distance = np.subtract.outer(scale, scale)

    def kappa(cost: Floats) -> Floats:
        by_chance = np.einsum("ib,ib->b", cost.T @ actual, called)
        return np.asarray((1 - ratio(np.einsum("ij,ijb->b", cost, confusion) * total, by_chance)) * needs_two_classes)

    metrics = {
        "macro_f1": (f1[1] if kind == "multilabel" else mean_of_defined(f1)) * needs_two_classes,
        "accuracy": ratio(right.sum(0), total),
        "balanced_accuracy": mean_of_defined(recall) * needs_two_classes,
        **{name: mean_of_defined(values) if is_one_of_many(kind) else values[1] for name, values in by_class.items()},
        "kappa": kappa((distance != 0).astype(float)),
    }
    return metrics | ({"quadratic_kappa": kappa(distance**2.0)} if kind == "ordinal" else {})


def _binary_calibration(positive: Flags, scores: Floats, weights: Weights) -> Metrics:
    surprise = np.logaddexp(0, np.where(positive, -scores, scores))
    return _calibration(
        (expit(scores) - positive) ** 2, surprise, expit(np.abs(scores)), (scores > 0) == positive, weights
    )


def _calibration(
    squared_error: Floats, surprise: Floats, confidence: Floats, correct: Flags, weights: Weights
) -> Metrics:
    used, bins = np.unique(confidence_bins(confidence), return_inverse=True)
    size = len(used)
    sizes = weights.tally(bins, size)
    gaps, total = np.abs(weights.tally(bins, size, correct - confidence)), sizes.sum(0)
    return {
        "brier": ratio(weights.tally(0, 1, squared_error)[0], total),
        "ece": ratio(gaps.sum(0), total),
        "auce": ratio((gaps / np.where(sizes > 0, sizes, 1)).sum(0), (sizes > 0).sum(0)),
        "nll": ratio(weights.tally(0, 1, surprise.clip(max=MOST_SURPRISE))[0], total),
    }


def _regression(truth: Floats, predicted: Floats, weights: Weights) -> Metrics:
    centred = truth - truth.mean()
    variance = weights.mean(centred**2) - weights.mean(centred) ** 2
    variance[variance <= 1e-12 * np.mean(truth**2)] = 0
    return {
        "mae": weights.mean(np.abs(truth - predicted)),
        "r2": 1 - ratio(weights.mean((truth - predicted) ** 2), variance),
    }
