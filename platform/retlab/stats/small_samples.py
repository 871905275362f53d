"""How many cases each metric rests on, and what the bootstrap can't see when they are few.

A case is a patient, or a photograph with its copies where no patient is known. The bootstrap only reuses the cases
that it was given: if ten positives all rank first, so they do in every draw. docs/statistics.md checks these rules.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from retlab.data.tasks import Kind
from retlab.stats.bootstrap import Estimate, Floats, cases_of_a_mean
from retlab.stats.metrics import Flags, is_one_of_many

UNSEEN = 4  # a kind of case that makes up four in a sample's size is missed by 2% of samples
# A case that is misjudged moves these about half as far as the others.
HALF_WAY = ("auroc", "brier", "ece", "auce", "aurc")
LIMITS = {"kappa": (-1, 1), "quadratic_kappa": (-1, 1), "mae": (0, math.inf), "r2": (-math.inf, 1)}
LIMITS |= {"nll": (0, math.inf)}


@dataclass(frozen=True)
class CaseCounts:
    """The scored cases: in all, and for each class or label those that have it, lack it and are called it."""

    total: float
    positive: Floats
    negative: Floats
    called: Floats

    @property
    def rarer(self) -> Floats:
        return np.minimum(self.positive, self.negative)

    def behind(self, metric: str) -> Floats:
        """The cases that a metric rests on. For a mean over classes or labels, those of each that has any."""
        by_metric = dict.fromkeys(("auroc", "auprc", "macro_f1", "balanced_accuracy"), self.rarer)
        by_metric |= dict.fromkeys(("kappa", "quadratic_kappa"), self.rarer.max(keepdims=True))
        by_metric |= {"sensitivity": self.positive, "specificity": self.negative, "precision": self.called}
        counts = by_metric.get(metric, np.array([self.total]))
        return np.asarray(counts[counts > 0])


def count_cases(kind: Kind, fits: Sequence[tuple[Floats, Floats, NDArray[np.int64]]], repeats: float) -> CaseCounts:
    """From each fit's truth, logits and cases. Between them, the fits score each photograph `repeats` times."""
    counts = sum(
        np.array([[len(np.unique(cases[column])) for column in side.T] for side in _sides(kind, truth, logits)])
        for truth, logits, cases in fits
    )
    by_class = np.asarray(counts) / repeats
    if kind == "multilabel":  # a label with one value is left out of every metric
        by_class *= by_class[:2].all(0)
    return CaseCounts(len(np.unique(np.concatenate([cases for *_, cases in fits]))), *by_class)


def with_few_cases(
    found: Estimate, metric: str, kind: Kind, counts: CaseCounts, folds: int, overlap: float
) -> Estimate:
    """`overlap` is the share of the other folds' scored photographs on which a fit was trained."""
    by_class, value = counts.behind(metric), found.value
    cases, reach = cases_of_a_mean(by_class), 0.5 if metric in HALF_WAY else 1
    low, high = LIMITS.get(metric, (0, 2 if metric == "brier" and is_one_of_many(kind) else 1))
    room = [abs(value - (metric == "r2")) * 1.5] * 2 if kind == "regression" else [value - low, high - value]
    room = [value, 1] if metric == "nll" else room  # it has no upper limit, and a misjudged case costs a nat or more
    margins = reach * np.multiply(room, UNSEEN / (cases + UNSEEN))  # had the unseen cases gone the other way
    if len(by_class) > 1:  # a class of one or two cases shows none of its variance
        margins = np.maximum(margins, reach * np.linalg.norm(np.minimum(1, 1.5 / by_class)) / len(by_class))
    per_fold = max(1, cases / folds)  # noise alone raises the next three, and most in a small fold
    noise = 2 / math.sqrt(per_fold)
    biases = {"auprc": ((1 - value) / (2 * per_fold), 0), "ece": (noise, noise / 4), "auce": (value, noise)}
    down, up = margins + biases.get(metric, (0, 0))
    # Each fold trains on the others' test cases, which adds up to `overlap` to the variance of their mean. And a fold
    # of few cases shows too little of its own.
    spread = math.sqrt((1 + overlap) * (1 + min(1, (folds - 1) / max(1, cases))))
    draws = found.draws if spread == 1 else value + spread * (found.draws - value)
    return replace(found, draws=draws, cases=cases, margins=(down, up), limits=(low, high))


def _sides(kind: Kind, truth: Floats, logits: Floats) -> tuple[Flags, Flags, Flags]:
    """[N, classes or labels] each: has it, lacks it, is called it."""
    if is_one_of_many(kind):
        classes = np.arange(logits.shape[1])
        return truth == classes, truth != classes, logits.argmax(1)[:, None] == classes
    known = ~np.isnan(truth + logits)
    return known & (truth == 1), known & (truth == 0), known & (logits > 0)
