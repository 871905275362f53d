"""Developing a model: choose by cross-validation, refit on everything, and calibrate on out-of-fold predictions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sklearn.utils.extmath import randomized_svd

from retlab.clinical.cross_validation import Repeats, divide, mean_of_finite, out_of_fold, require_both_classes
from retlab.clinical.penalty_path import fit_path
from retlab.config.fit import Aim, FitSettings
from retlab.data.read_plan import Indices
from retlab.data.tasks import Task
from retlab.evaluation.probe import Features, Head, merit
from retlab.stats.bootstrap import Floats
from retlab.stats.calibration import Calibration, fit_platt_scaling, threshold_at
from retlab.stats.metrics import is_one_of_many

PHOTOGRAPH, COVARIATES, COMBINED = "photograph", "covariates", "combined"  # what a model is fitted on
COMPONENTS = 1024  # the penalty leaves little of any weaker direction
USUAL_C = 300
SQUARED_ERRORS_PER_DECADE = 3  # what a C that is ten times from the usual one must gain, in squared standard errors


class FeatureSet(NamedTuple):
    """What a classifier could be fitted on."""

    values: Features  # [rows, features]
    shares: Floats  # each feature's share of the variance that the classifier sees; they sum to 1


class Choice(NamedTuple):
    """One set of features at its best penalty."""

    c: float
    score: float  # out of fold: AUROC, or a regression's mean squared error
    rank: tuple[float, float]  # the highest is chosen


@dataclass(frozen=True)
class Classifier:
    """A developed classifier, with all that was decided on the way to it."""

    chosen: int  # among the feature sets
    choices: list[Choice]
    head: Head  # gives calibrated logits
    thresholds: Floats  # on those, for each output
    rows: Indices  # that it was developed on
    logits: Floats  # calibrated, for every row: out of fold for its own, and the head's for the others

    def spread(self) -> tuple[Floats, Floats]:
        """The mean and standard deviation of each output, out of fold."""
        mean = mean_of_finite(self.logits[self.rows])
        variance = mean_of_finite((self.logits[self.rows] - mean) ** 2)
        return np.nan_to_num(mean), np.sqrt(np.where(variance > 0, variance, 1))


@dataclass(frozen=True)
class Procedure:
    """All the steps from features to a calibrated classifier. It reads the labels of the rows that it is given only."""

    task: Task
    targets: Floats
    units: Indices
    feature_sets: Sequence[FeatureSet]
    settings: FitSettings
    covariates: FeatureSet | None = None

    def divide(self, rows: Indices, repeats: int) -> Repeats:
        return divide(
            self.task, self.targets, self.units, rows, self.settings.choose.folds, repeats, self.settings.seed
        )

    def develop(self, rows: Indices, repeats: int = 1) -> dict[str, Classifier]:
        """The photograph's classifier and, with covariates, theirs and the combined one."""
        require_both_classes(self.task, self.targets, self.units, rows)
        divisions = self.divide(rows, repeats)
        photograph = self._classifier(self.feature_sets, rows, divisions)
        if self.covariates is None:
            return {PHOTOGRAPH: photograph}
        # The photograph joins as its out-of-fold logits, which weigh as much as all the covariates.
        outputs = photograph.logits.shape[1]
        values = _filled(np.hstack([self.covariates.values, photograph.logits]), rows)
        combined = FeatureSet(values, np.r_[self.covariates.shares, np.full(outputs, 1 / outputs)] / 2)
        alone = FeatureSet(values[:, :-outputs], self.covariates.shares)
        return {
            PHOTOGRAPH: photograph,
            COVARIATES: self._classifier([alone], rows, divisions),
            COMBINED: self._classifier([combined], rows, divisions),
        }

    def cross_validate(
        self, final: dict[str, Classifier], repeats: Repeats, advance: Callable[[], object] = lambda: None
    ) -> tuple[dict[str, Floats], Floats]:
        """The whole procedure's out-of-fold logits, for each of the `final` classifiers, and the rows' thresholds.

        Folds that were calibrated apart can't be pooled: one that holds out the clearest cases learns a flatter
        slope and a lower intercept, and ranks them too low. So each fold's logits get the final classifier's mean
        and spread.
        """

        def develop_and_answer(fitted: Indices) -> Floats:
            fold = self.develop(np.intersect1d(fitted, final[PHOTOGRAPH].rows))
            scales = {name: self._common_scale(fold[name], final[name]) for name in final}
            logits = [scales[name](fold[name].logits) for name in final]
            thresholds = scales[PHOTOGRAPH](fold[PHOTOGRAPH].thresholds)
            advance()
            return np.stack([*logits, np.broadcast_to(thresholds, logits[0].shape)])

        *logits, thresholds = out_of_fold(self.task, repeats, develop_and_answer)
        return dict(zip(final, logits, strict=True)), thresholds

    def _common_scale(self, fold: Classifier, final: Classifier) -> Calibration:
        if self.task.kind == "regression":  # its values have a scale already
            return Calibration(np.ones(1), np.zeros(1))
        (mean, deviation), (final_mean, final_deviation) = fold.spread(), final.spread()
        slope = final_deviation / deviation
        return Calibration(slope, final_mean - slope * mean)

    def _classifier(self, feature_sets: Sequence[FeatureSet], rows: Indices, repeats: Repeats) -> Classifier:
        tried = [self._best_penalty(feature_set, rows, repeats) for feature_set in feature_sets]
        choices = [choice for choice, _, _ in tried]
        chosen = max(range(len(choices)), key=lambda place: choices[place].rank)  # the first, in a tie
        _, head, held_out = tried[chosen]

        calibration = fit_platt_scaling(self.task.kind, self.targets[rows], held_out)
        head = Head(head.mean, head.std, head.weight * calibration.slope, calibration(head.bias), head.c)
        logits, held_out = head.logits(feature_sets[chosen].values), calibration(held_out)
        # A fold that holds out all of a rare label's cases can't score them. For the threshold, the head does.
        scores = np.where(np.isnan(held_out), logits[rows], held_out)
        thresholds = thresholds_at(self.task, self.targets[rows], scores, self.settings.threshold.aim)
        logits[rows] = held_out
        return Classifier(chosen, choices, head, thresholds, rows, logits)

    def _best_penalty(self, features: FeatureSet, rows: Indices, repeats: Repeats) -> tuple[Choice, Head, Floats]:
        """The choice, the head that it gives on all the rows, and their out-of-fold logits."""
        kind, grid = self.task.kind, np.sort(self.settings.choose.c_grid)
        outputs = len(self.task.classes) if is_one_of_many(kind) or kind == "multilabel" else 1
        mean, std, basis = _principal_axes(features.values[rows], features.shares)
        inputs = (features.values - mean) / std @ basis

        def fit_and_answer(fitted: Indices) -> Floats:
            weights, biases = fit_path(kind, outputs, inputs[fitted], self.targets[fitted], grid)
            return inputs @ weights + biases

        held_out = out_of_fold(self.task, repeats, fit_and_answer)[:, rows]  # [C, rows, outputs]
        choices = [self._judge(float(c), logits, rows) for c, logits in zip(grid, held_out, strict=True)]
        best = max(range(len(grid)), key=lambda place: choices[place].rank)
        weights, biases = fit_path(kind, outputs, inputs[rows], self.targets[rows], grid)
        return choices[best], Head(mean, std, basis @ weights[best], biases[best, 0], choices[best].c), held_out[best]

    def _judge(self, c: float, logits: Floats, rows: Indices) -> Choice:
        """With few cases the best score is mostly luck, so an unusual penalty must win by more than noise."""
        truth = self.targets[rows]
        score, likelihood = merit(self.task.kind, truth, logits)
        if self.task.kind == "regression":
            variance = -score / len(rows)
        else:
            commonest = np.mean([np.unique(column, return_counts=True)[1].max() for column in truth.T])
            variance = score * (1 - score) / max(1, len(rows) - commonest)
        handicap = SQUARED_ERRORS_PER_DECADE * variance * np.log10(c / USUAL_C) ** 2
        return Choice(c, abs(score), (score - handicap, likelihood))


def thresholds_at(task: Task, truth: Floats, logits: Floats, aim: Aim | None) -> Floats:
    """One for each output. Zero, which is even odds, where there is no aim or the task or a label can have none."""
    if aim is None or task.kind not in ("binary", "multilabel"):
        return np.zeros(logits.shape[1])
    return np.nan_to_num([threshold_at(labels, scores, aim) for labels, scores in zip(truth.T, logits.T, strict=True)])


def _principal_axes(features: Features, shares: Floats) -> tuple[Floats, Floats, Floats]:
    """The features' mean and deviation, and a basis [features, components] of their weighted z-scores."""
    mean, std = features.mean(0, np.float64), features.std(0, np.float64)
    std[std < 1e-8] = 1
    is_used, scales = shares > 0, np.sqrt(shares)
    weighted = ((features - mean) * (scales / std))[:, is_used].astype(np.float32)
    components = min(COMPONENTS, *weighted.shape)
    refinements = 0 if components == min(weighted.shape) else 2  # with every component, it is exact at once
    basis = np.zeros((len(mean), components))
    basis[is_used] = randomized_svd(weighted, components, n_iter=refinements, random_state=0)[2].T
    return mean, std, scales[:, None] * basis


def _filled(values: Floats, rows: Indices) -> Features:
    """What is missing takes its column's mean over these rows."""
    return np.where(np.isfinite(values), values, np.nan_to_num(mean_of_finite(values[rows]))).astype(np.float32)
