"""What is fitted on out-of-fold predictions: a slope and an intercept on the logits, and a threshold."""

from __future__ import annotations

import math

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from retlab.config.fit import Aim
from retlab.data.tasks import Kind
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import is_one_of_many

SLOPES = (1e-3, 1e3)  # always positive: a classifier that did worse than chance is flattened, not turned round


def fit_recalibration(kind: Kind, truth: Floats, logits: Floats) -> tuple[Floats, Floats]:
    """A slope and an intercept for each output. Classes that exclude each other share their slope."""
    if is_one_of_many(kind):
        slope, intercepts = _platt(truth[:, 0].astype(np.int64), logits)
        return np.full(logits.shape[1], slope), intercepts
    if kind == "regression":
        covariance = np.cov(logits[:, 0], truth[:, 0])
        slopes = np.clip([covariance[0, 1] / (covariance[0, 0] or 1)], *SLOPES)
        return slopes, truth.mean(0) - slopes * logits.mean(0)
    found = []
    for labels, scores in zip(truth.T, logits.T, strict=True):
        known = ~np.isnan(labels + scores)
        slope, intercepts = _platt(labels[known].astype(np.int64), np.c_[np.zeros(known.sum()), scores[known]])
        found.append((slope, intercepts[1] - intercepts[0]))
    slopes, intercepts = np.transpose(found)
    return slopes, intercepts


def threshold_at(truth: Floats, scores: Floats, aim: Aim) -> float:
    """Scores above it are called positive. It lies midway to the next score, and reaches the aim with least to spare.

    Zero for a label that lacks the side that the aim is about. The model gives such a label no score at all.
    """
    sign, side = (1, 0) if aim[0] == "specificity" else (-1, 1)
    known = ~np.isnan(truth + scores)
    own, everyone = np.sort(sign * scores[known & (truth == side)]), sign * scores[known]
    if not len(own):
        return 0
    last = own[math.ceil(round(aim[1] * len(own), 9)) - 1]
    return float(sign * (last + min(everyone[everyone > last], default=last + 1e-3)) / 2)


def _platt(classes: np.ndarray, logits: Floats) -> tuple[float, Floats]:
    """Platt scaling (2000), whose softened targets keep the slope finite where the classes don't overlap."""
    learnt = np.asarray(np.isfinite(logits).any(0))
    usable = np.isfinite(logits[:, learnt]).all(1) & learnt[classes]
    scores, count = logits[usable][:, learnt], int(learnt.sum())
    targets = (classes[usable, None] == np.flatnonzero(learnt)).astype(float)
    intercepts = np.zeros(logits.shape[1])
    if targets.any(0).sum() < 2:
        return 1, intercepts
    doubt = 1 / (targets @ targets.sum(0) + 2)[:, None]
    targets = targets * (1 - doubt) + (1 - targets) * doubt / (count - 1)

    def loss(parameters: Floats) -> tuple[float, Floats]:
        log_chances = log_softmax(parameters[0] * scores + parameters[1:], axis=1)
        excess = np.exp(log_chances) - targets
        return -float(np.sum(targets * log_chances)), np.r_[np.sum(excess * scores), excess.sum(0)]

    found = minimize(loss, np.r_[1, np.zeros(count)], jac=True, bounds=[SLOPES, *[(None, None)] * count]).x
    intercepts[learnt] = found[1:]
    return float(found[0]), intercepts
