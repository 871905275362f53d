"""What is fitted on validation data after a head: a temperature or a vector, and a threshold."""

from __future__ import annotations

import math

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, log_softmax, softmax

from retlab.data.tasks import Kind
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import against_the_rest, is_one_of_many

TEMPERATURE_RANGE = (1e-3, 1e3)
VECTOR_PRIOR = 0.1  # the precision of a weak Gaussian prior, which holds a class that has no validation case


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

    def loss(log_temperature: float) -> float:
        # The tiny penalty stops the search where the loss is flat.
        return log_loss(kind, truth, logits / math.exp(log_temperature)) + 1e-6 * log_temperature**2

    return math.exp(minimize_scalar(loss, bounds=np.log(TEMPERATURE_RANGE), method="bounded").x)


def fit_vector_scaling(kind: Kind, truth: Floats, logits: Floats) -> tuple[Floats, Floats]:
    """A scale and a bias for each output (Guo et al. 2017), from temperature scaling on. A binary task's is Platt's."""
    temperature, many = fit_temperature(kind, truth, logits), is_one_of_many(kind)
    answers = 1.0 * (truth == np.arange(logits.shape[1])) if many else truth
    usable = np.isfinite(logits + answers)
    usable &= (
        (answers * usable).any(1, keepdims=True) if many else True
    )  # no logit can give a class that training lacked
    rows = usable.any(1)
    start, answers, usable = (np.where(usable, values, 0)[rows] for values in (logits / temperature, answers, usable))

    def loss(parameters: Floats) -> tuple[float, Floats]:
        log_scale, bias = parameters.reshape(2, -1)  # a positive scale keeps the order, and an infinite logit's sign
        scaled = np.exp(log_scale) * start
        if many:
            found = np.where(usable, scaled + bias, -1e30)
            total, slope = -(answers * log_softmax(found, 1)).sum(), softmax(found, 1) - answers
        else:
            total = (usable * np.logaddexp(0, (1 - 2 * answers) * (scaled + bias))).sum()
            slope = usable * (expit(scaled + bias) - answers)
        gradient = np.r_[(slope * scaled).sum(0), slope.sum(0)]
        return total + VECTOR_PRIOR * parameters @ parameters / 2, gradient + VECTOR_PRIOR * parameters

    zero = np.zeros(2 * logits.shape[1])
    log_scale, bias = minimize(loss, zero, jac=True, method="L-BFGS-B", bounds=[(-20, 20)] * len(zero)).x.reshape(2, -1)
    return np.exp(log_scale) / temperature, bias


def lowest_positive_risk(threshold: Floats) -> Floats:
    """Log-odds above a threshold are called positive. So are the risks from this one up, as tables state it."""
    return np.asarray(np.nextafter(expit(threshold), 1))


def threshold_at_specificity(truth: Floats, scores: Floats, specificity: float) -> float:
    """The lowest threshold that reaches the specificity, calling scores above it positive. NaN with no negatives."""
    negatives = np.sort(scores[truth == 0])
    return float(negatives[math.ceil(round(specificity * len(negatives), 9)) - 1]) if len(negatives) else math.nan
