"""The linear probe: logistic or ridge regression on z-scored features, with its penalty chosen on validation."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from retlab.data.read_plan import Indices
from retlab.data.tasks import Kind
from retlab.evaluation.photographs import Features as Features
from retlab.evaluation.photographs import Photographs
from retlab.stats.bootstrap import Floats
from retlab.stats.calibration import log_loss
from retlab.stats.metrics import Weights, is_one_of_many, ranking

SKEW = 1.5  # classes are balanced when the largest is more than this many times the smallest
MAX_ITERATIONS = 500


@dataclass(frozen=True)
class Head:
    """logits = (features - mean) / std @ weight + bias.

    A class that training lacked has a bias of minus infinity. A label without both values in training has NaN.
    """

    mean: Floats
    std: Floats
    weight: Floats  # [D, outputs]
    bias: Floats
    c: float

    def logits(self, features: Features) -> Floats:
        return np.asarray((features - self.mean) / self.std @ self.weight + self.bias)

    def __call__(self, photographs: Photographs) -> Floats:
        return self.logits(photographs.features)


def fit_probe(
    kind: Kind, outputs: int, train: tuple[Features, Floats], val: tuple[Features, Floats], c_grid: Sequence[float]
) -> Head:
    """`train` and `val` are features and targets. Test data never comes here."""
    features, targets = train[0].astype(np.float64), train[1]
    mean, std = features.mean(0), features.std(0)
    std[std < 1e-8] = 1
    inputs = (features - mean) / std
    # An L2-penalised solution lies in the span of the photographs. With fewer of them than features, fit there.
    basis = np.linalg.svd(inputs, full_matrices=False)[2].T if len(inputs) < inputs.shape[1] else None
    grid = sorted(c_grid)
    path = penalty_path(kind, outputs, inputs if basis is None else inputs @ basis, targets, grid)
    if basis is not None:
        path = [(basis @ weight, bias) for weight, bias in path]
    heads = [Head(mean, std, weight, bias, c) for c, (weight, bias) in zip(grid, path, strict=True)]
    return max(heads, key=lambda head: merit(kind, val[1], head.logits(val[0])))


def merit(kind: Kind, truth: Floats, logits: Floats) -> tuple[float, float]:
    """AUROC, and then log-likelihood, which also decides where AUROC is undefined."""
    if kind == "regression":
        return -float(np.mean((truth - logits) ** 2)), 0
    auroc = ranking(kind, truth, logits, Weights.equal(len(truth)))["auroc"][0]
    return round(float(np.nan_to_num(auroc)), 12), -float(np.nan_to_num(log_loss(kind, truth, logits)))


def is_skewed(class_sizes: Indices) -> bool:
    """Whether the classes are weighted to count equally."""
    return bool(class_sizes.max() > SKEW * class_sizes.min())


def penalty_path(
    kind: Kind, outputs: int, inputs: Floats, targets: Floats, grid: list[float]
) -> list[tuple[Floats, Floats]]:
    """The weight and bias at each C."""
    from sklearn.linear_model import Ridge  # a second to import, and `predict` needs only `Head`

    if kind == "regression":
        ridges = (Ridge(alpha=1 / c).fit(inputs, targets[:, 0]) for c in grid)
        return [(ridge.coef_[:, None], np.array([ridge.intercept_])) for ridge in ridges]
    weights = np.zeros((len(grid), inputs.shape[1], outputs))
    biases = np.full((len(grid), outputs), -np.inf if is_one_of_many(kind) else np.nan)
    for label, column in enumerate(targets.T):
        known = ~np.isnan(column)
        models = _logistic_path(inputs[known], column[known], grid)
        for weight, bias, model in zip(weights, biases, models, strict=False):
            places = model.classes_ if is_one_of_many(kind) else [label]
            fitted = places[-len(model.coef_) :]  # of two classes, scikit-learn keeps only the second's row
            bias[places] = 0
            weight[:, fitted], bias[fitted] = model.coef_.T, model.intercept_
    return list(zip(weights, biases, strict=True))


def _logistic_path(inputs: Floats, classes: Floats, grid: list[float]) -> Iterator[Any]:
    """One model, refitted from its last solution at each C. Nothing, for a single class."""
    from sklearn import config_context
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    sizes = np.unique(classes, return_counts=True)[1]
    if len(sizes) < 2:
        return
    balance = "balanced" if is_skewed(sizes) else None
    model = LogisticRegression(class_weight=balance, max_iter=MAX_ITERATIONS, warm_start=True)
    for c in grid:
        with warnings.catch_warnings(), config_context(assume_finite=c != grid[0], skip_parameter_validation=True):
            warnings.simplefilter("ignore", ConvergenceWarning)  # at the weakest penalties, which validation judges
            warnings.filterwarnings("ignore", "The number of unique classes")  # one photograph for each is meant
            model.C = c
            model.fit(inputs, classes.astype(np.int64))
        yield model
