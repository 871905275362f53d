"""Logistic or ridge regression at every L2 penalty of a grid, as one problem.

A repeated, nested cross-validation fits thousands of small models, and one call of scikit-learn for each would take
minutes. The solutions are scikit-learn's, with balanced class weights.
"""

from __future__ import annotations

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

from retlab.data.tasks import Kind
from retlab.stats.bootstrap import Floats, ratio
from retlab.stats.metrics import NEVER, is_one_of_many

SOLVER = {"gtol": 5e-4, "maxiter": 200}


def fit_path(kind: Kind, outputs: int, inputs: Floats, targets: Floats, c_grid: Floats) -> tuple[Floats, Floats]:
    """Weights [C, features, outputs] and biases [C, 1, outputs] that minimise mean loss + |weights|² / 2C.

    The bias of a class that `targets` lack is minus infinity, and that of a label without both values NaN.
    """
    centre = inputs.mean(0)
    variances, axes = np.linalg.eigh((inputs - centre).T @ (inputs - centre) / len(inputs))
    components = (inputs - centre) @ axes  # uncorrelated, so that the solver needs few steps
    if kind == "regression":
        covariances = components.T @ targets / len(inputs)
        weights = covariances / (variances + 1 / c_grid[:, None])[..., None]
        biases = np.tile(targets.mean(0), (len(c_grid), 1, 1))
    else:
        weights, biases = _logistic(kind, outputs, components, targets, c_grid)
    return axes @ weights, biases - (centre @ axes @ weights)[:, None]


def _logistic(kind: Kind, outputs: int, components: Floats, targets: Floats, c_grid: Floats) -> tuple[Floats, Floats]:
    answers, shares, is_learnt = _balanced(kind, outputs, targets)  # [outputs, 1, ...]: the penalties go between
    design = np.c_[components, np.ones(len(components))]
    penalties = np.outer(1 / c_grid, np.r_[np.ones(components.shape[1]), 0])  # none on the bias
    # The solver sees coefficients in units of the loss's rough curvature, which is lower under a weak penalty.
    flatness = 4 * np.sqrt(1 + c_grid / 100)[:, None]
    steps = 1 / np.sqrt((shares @ design**2 + 1e-12) / flatness + penalties)  # [outputs, C, features + 1]
    steps = np.broadcast_to(steps, (outputs, *penalties.shape))

    def loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        coefficients = parameters.reshape(steps.shape) * steps
        logits = np.tensordot(coefficients, design.T, 1)  # [outputs, C, N]
        if is_one_of_many(kind):
            log_chances = log_softmax(np.where(is_learnt, logits, -NEVER), axis=0)
            losses, chances = -answers * log_chances, np.exp(log_chances)
        else:
            losses, chances = np.logaddexp(0, logits) - answers * logits, expit(logits)
        loss = np.sum(shares * losses) + np.sum(penalties * coefficients**2) / 2
        gradient = np.tensordot(shares * (chances - answers), design, 1) + penalties * coefficients
        return loss, (gradient * steps).ravel()

    solution = minimize(loss_and_gradient, np.zeros(steps.size), jac=True, method="L-BFGS-B", options=SOLVER).x
    coefficients = solution.reshape(steps.shape) * steps
    biases = np.where(is_learnt, coefficients[..., -1:], -np.inf if is_one_of_many(kind) else np.nan)
    return np.moveaxis(coefficients[..., :-1], 0, -1), np.moveaxis(biases, 0, -1)


def _balanced(kind: Kind, outputs: int, targets: Floats) -> tuple[Floats, Floats, np.ndarray]:
    """The right answers, each photograph's share of the loss, and which outputs can be learnt."""
    if is_one_of_many(kind):
        answers = np.arange(outputs)[:, None] == targets.T
        is_learnt = answers.any(1, keepdims=True)
        shares = 1 / (answers.sum(1) @ answers)[None] / is_learnt.sum()
    else:
        answers, denials = targets.T == 1, targets.T == 0
        is_learnt = answers.any(1, keepdims=True) & denials.any(1, keepdims=True)
        by_side = [np.nan_to_num(ratio(side, side.sum(1, keepdims=True))) for side in (answers, denials)]
        shares = is_learnt * sum(by_side) / 2
    return answers[:, None].astype(float), shares[:, None], is_learnt[:, None]
