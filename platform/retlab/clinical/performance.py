"""How well one outcome is answered: ranking, the operating point, risk calibration and net benefit."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, stdtrit

from retlab.clinical.outcomes import Outcome
from retlab.data.read_plan import Indices
from retlab.data.tasks import Kind
from retlab.evaluation.scoring import FitPredictions, estimate_metrics
from retlab.stats.bootstrap import CONFIDENCE, LEAST_CASES, Estimate, Floats
from retlab.stats.metrics import Flags, Metrics, Weights, decisions, measure, ranking
from retlab.stats.significance import clustered_proportion

RISK_GROUPS, PER_RISK_GROUP = 10, 15  # at most, and at least
DECISION_RISKS = np.arange(1, 96) / 100


@dataclass(frozen=True)
class Statistic:
    """A value with its 95% interval. A share also has its counts."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    count: int | None = None
    of: int | None = None

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> Statistic:
        return cls(estimate.value, *estimate.interval())

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.low)

    def covers(self, value: float) -> bool:
        return self.low <= value <= self.high


Statistics = dict[str, Statistic]


def share(hits: Flags, units: Indices, overlap: float = 0) -> Statistic:
    """Its interval allows for photographs of one patient agreeing."""
    if not len(hits):
        return Statistic(count=0, of=0)
    return Statistic(*clustered_proportion(hits, units, len(hits) / (1 + overlap)), int(hits.sum()), len(hits))


def estimates(outcome: Outcome, units: int, draws: int, seed: int, regression: bool) -> dict[str, Estimate]:
    """Calls with the same number of `units` and seed share their draws, so their estimates can be subtracted."""

    def metrics(kind: Kind, fit: FitPredictions, weights: Weights) -> Metrics:
        if regression:
            return measure(kind, fit.truth, outcome.log_odds[:, None], weights)
        called = decisions(kind, fit.truth, fit.logits, weights)
        ranked = ranking(kind, fit.truth, outcome.log_odds[:, None], weights)
        return ranked | {name: called[name] for name in ("sensitivity", "specificity")}

    places = np.arange(len(outcome))
    fit = FitPredictions(0, 0, places, outcome.truth[:, None], outcome.margin[:, None], overlap=outcome.overlap)
    cases = np.r_[outcome.units, units - 1]  # the last entry only says how many there are to draw from
    return estimate_metrics("regression" if regression else "binary", [fit], cases, draws, seed, metrics)


def kappa(outcome: Outcome, draws: int, seed: int) -> Statistic:
    """Of the calls against the truth."""
    fit = FitPredictions(0, 0, np.arange(len(outcome)), outcome.truth[:, None], outcome.margin[:, None])
    cases = np.unique(outcome.units, return_inverse=True)[1]
    return Statistic.from_estimate(estimate_metrics("binary", [fit], cases, draws, seed)["kappa"])


def operating_point(outcome: Outcome) -> Statistics:
    positive, called = outcome.truth == 1, outcome.margin > 0
    among = {"sensitivity": positive, "specificity": ~positive, "ppv": called, "npv": ~called}
    right = positive == called
    found = {name: share(right[some], outcome.units[some], outcome.overlap) for name, some in among.items()}
    return found | {"prevalence": share(positive, outcome.units)}


def at_prevalence(sensitivity: Statistic, specificity: Statistic, prevalence: float) -> Statistics:
    """By Bayes' rule. Each end takes that end of both intervals, which errs on the wide side."""
    found, cleared = (np.array([rate.value, rate.low, rate.high]) for rate in (sensitivity, specificity))
    hits, passes = prevalence * found, (1 - prevalence) * cleared
    with np.errstate(invalid="ignore"):
        ppv, npv = hits / (hits + 1 - prevalence - passes), passes / (passes + prevalence - hits)
    return {"ppv_at_prevalence": Statistic(*ppv.tolist()), "npv_at_prevalence": Statistic(*npv.tolist())}


def risk_calibration(outcome: Outcome) -> Statistics:
    """The slope is 1 and the intercept 0 for risks that are right (Cox 1958). The intercept's slope is fixed at 1."""
    odds, ones = outcome.log_odds, np.ones(len(outcome))
    return {
        "calibration_slope": _logistic(outcome, np.c_[odds, ones], 0 * odds),
        "calibration_intercept": _logistic(outcome, ones[:, None], odds),
        "mean_risk": Statistic(float(expit(odds).mean())),
        "brier": Statistic(float(np.mean((expit(odds) - outcome.truth) ** 2))),
    }


def risk_groups(outcome: Outcome) -> list[tuple[float, Statistic]]:
    """For equally large groups by predicted risk, the mean of that and the share that is positive."""
    count = int(np.clip(len(outcome) // PER_RISK_GROUP, 1, RISK_GROUPS))
    groups = np.array_split(np.argsort(outcome.log_odds, kind="stable"), count)
    risks = expit(outcome.log_odds)
    return [(float(risks[rows].mean()), share(outcome.truth[rows] == 1, outcome.units[rows])) for rows in groups]


def net_benefit(outcome: Outcome) -> tuple[Floats, Floats]:
    """At each of `DECISION_RISKS`, of acting on the model's risk, and on everyone (Vickers and Elkin 2006)."""
    odds = DECISION_RISKS / (1 - DECISION_RISKS)
    worth = np.where(outcome.truth[:, None] == 1, 1, -odds)
    return (worth * (expit(outcome.log_odds)[:, None] >= DECISION_RISKS)).mean(0), worth.mean(0)


def _logistic(outcome: Outcome, inputs: Floats, offset: Floats) -> Statistic:
    """The first coefficient, with a sandwich interval over cases. Undefined where the classes don't overlap."""
    truth, coefficients = outcome.truth, np.zeros(inputs.shape[1])
    for _ in range(200):  # Newton's method, with its steps capped
        risks = expit(inputs @ coefficients + offset)
        inverse = np.linalg.pinv((inputs.T * risks * (1 - risks)) @ inputs)
        scores = inputs * (truth - risks)[:, None]
        step = inverse @ scores.sum(0)
        coefficients += step / max(1, np.abs(inputs @ step).mean())
        if np.abs(step).max() < 1e-8:
            break
    cases = outcome.rarer_cases
    if np.abs(step).max() >= 1e-8 or not cases or np.abs(truth - risks).max() < 1e-6:
        return Statistic()
    if cases < LEAST_CASES:
        return Statistic(float(coefficients[0]))
    error = math.sqrt((1 + outcome.overlap) * np.sum(np.bincount(outcome.units, scores @ inverse[0]) ** 2))
    half = float(stdtrit(cases - 1, (1 + CONFIDENCE) / 2)) * error
    return Statistic(value := float(coefficients[0]), value - half, value + half)
