"""What is fitted on held-out predictions, after a head: its calibration, and its threshold.

Every calibration is `slope * logits + intercept`, fitted by likelihood. The methods differ in what is free:

    temperature scaling   one slope, and no intercept
    vector scaling        a slope and an intercept for each output, held near temperature scaling's
    Platt scaling         the same, on softened labels; classes that exclude each other share their slope

A slope is always positive, so a head that did worse than chance is flattened, and never turned round.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax

from retlab.config.fit import Aim
from retlab.data.tasks import Kind
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import NEVER, against_the_rest, is_one_of_many

SLOPES = (1e-3, 1e3)
VECTOR_PRIOR = 0.1  # the precision of a weak Gaussian prior, which holds a class that has no validation case


class Calibration(NamedTuple):
    """Called on a head's logits [N, outputs], it gives calibrated ones."""

    slope: Floats
    intercept: Floats

    def __call__(self, logits: Floats) -> Floats:
        return self.slope * logits + self.intercept


def log_loss(kind: Kind, truth: Floats, logits: Floats) -> float:
    """Over the answers that the head can give: it has no logit for a class that training lacked. NaN for none."""
    if is_one_of_many(kind):
        losses = -np.take_along_axis(log_softmax(logits, axis=1), truth.astype(np.int64), 1)
    else:
        with np.errstate(invalid="ignore"):
            losses = np.logaddexp(0, (1 - 2 * truth) * logits)
    return float(losses[np.isfinite(losses)].mean()) if np.isfinite(losses).any() else math.nan


def fit_temperature(kind: Kind, truth: Floats, logits: Floats) -> float:
    """1, which changes nothing, unless validation has two classes and a mistake. Without, no temperature is best."""
    if kind == "regression" or math.isnan(log_loss(kind, truth, logits)):
        return 1
    mistakes = logits.argmax(1) != truth[:, 0] if is_one_of_many(kind) else (2 * truth - 1) * logits < 0
    if not mistakes.any() or not any(against_the_rest(kind, truth, logits)):
        return 1
    answers = _answers(kind, truth, logits)
    tiny_prior = 2e-6 * np.sum(answers == 1 if is_one_of_many(kind) else answers >= 0)  # for where the loss is flat
    return float(1 / _most_likely(kind, answers, logits, slopes=1, intercepts=0, prior=tiny_prior).slope[0])


def fit_vector_scaling(kind: Kind, truth: Floats, logits: Floats) -> Calibration:
    """Guo et al. 2017."""
    temperature, outputs = fit_temperature(kind, truth, logits), logits.shape[1]
    answers = _answers(kind, truth, logits)
    slope, intercept = _most_likely(kind, answers, logits / temperature, outputs, outputs, VECTOR_PRIOR)
    return Calibration(slope / temperature, intercept)


def fit_platt_scaling(kind: Kind, truth: Floats, logits: Floats) -> Calibration:
    """Platt 2000, whose softened labels keep the slope finite where the classes don't overlap.

    A regression gets the least-squares line.
    """
    if kind == "regression":
        covariance = np.cov(logits[:, 0], truth[:, 0])
        slope = np.clip([covariance[0, 1] / (covariance[0, 0] or 1)], *SLOPES)
        return Calibration(slope, truth.mean(0) - slope * logits.mean(0))
    outputs, answers = logits.shape[1], _answers(kind, truth, logits)
    positives, negatives = np.sum(answers == 1, 0), np.sum(answers == 0, 0)
    if is_one_of_many(kind):
        doubt = 1 / ((answers == 1) @ positives + 2)[:, None]  # given to the other classes, in equal shares
        others = np.maximum(1, np.sum(answers == 0, 1, keepdims=True))
        softened = answers * (1 - doubt) + (1 - answers) * doubt / others
        has_both_sides = np.count_nonzero(positives) > 1
    else:
        softened = answers * (positives + 1) / (positives + 2) + (1 - answers) / (negatives + 2)
        has_both_sides = (positives > 0) & (negatives > 0)
    slopes = 1 if is_one_of_many(kind) else outputs
    return _most_likely(kind, np.where(has_both_sides, softened, np.nan), logits, slopes, outputs, prior=0)


def threshold_at(truth: Floats, scores: Floats, aim: Aim, midway: bool = True) -> float:
    """The threshold that reaches the aim with least to spare. Scores above it are called positive.

    It lies `midway` between the last score that the aim needs and the next, or else as near to that last as it can.
    NaN where the side that the aim is about has no score.
    """
    metric, wanted = aim
    sign, side = (1, 0) if metric == "specificity" else (-1, 1)  # so that the scores to get right are the low ones
    known = ~np.isnan(truth + scores)
    own_side, everyone = np.sort(sign * scores[known & (truth == side)]), sign * scores[known]
    if not len(own_side):
        return math.nan
    last = own_side[math.ceil(round(wanted * len(own_side), 9)) - 1]
    if not midway:
        return float(last if metric == "specificity" else np.nextafter(-last, -np.inf))
    following = min(everyone[everyone > last], default=last + 1e-3)
    return float(sign * (last + following) / 2)


def lowest_positive_risk(threshold: Floats) -> Floats:
    """Log-odds above a threshold are called positive. So are the risks from this one up, as tables state it."""
    return np.asarray(np.nextafter(expit(threshold), 1))


def _answers(kind: Kind, truth: Floats, logits: Floats) -> Floats:
    """[N, outputs] of 0 and 1. NaN where the label is unknown, or the head has no logit since training lacked it."""
    if not is_one_of_many(kind):
        return np.where(np.isfinite(logits), truth, np.nan)
    is_true, has_logit = truth == np.arange(logits.shape[1]), np.isfinite(logits)
    can_be_right = (is_true & has_logit).any(1, keepdims=True)
    return np.where(has_logit & can_be_right, is_true, np.nan)


def _most_likely(
    kind: Kind, answers: Floats, logits: Floats, slopes: int, intercepts: int, prior: float
) -> Calibration:
    """With so many free `slopes` and `intercepts`. `prior` is a Gaussian's precision, on these and the slopes' logs."""
    rows = ~np.isnan(answers).all(1)
    usable = ~np.isnan(answers[rows])
    answers, logits = np.where(usable, answers[rows], 0), np.where(usable, logits[rows], 0)

    def unpacked(parameters: Floats) -> Calibration:
        return Calibration(np.exp(parameters[:slopes]), parameters[slopes:] if intercepts else np.zeros(1))

    def loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        calibration = unpacked(parameters)
        calibrated = np.where(usable, calibration(logits), -NEVER)
        if is_one_of_many(kind):
            loss, excess = -np.sum(answers * log_softmax(calibrated, 1)), softmax(calibrated, 1) - answers
        else:
            loss, excess = np.sum(np.logaddexp(0, calibrated) - answers * calibrated), expit(calibrated) - answers
        by_log_slope = np.sum(excess * calibration.slope * logits, 0).reshape(slopes, -1).sum(1)
        gradient = np.r_[by_log_slope, excess.sum(0)[:intercepts]]
        return loss + prior * parameters @ parameters / 2, gradient + prior * parameters

    bounds = [np.log(SLOPES)] * slopes + [(None, None)] * intercepts
    return unpacked(minimize(loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds, tol=1e-12).x)
