"""Developing a model: choose by cross-validation, refit on everything, and calibrate on out-of-fold predictions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from sklearn.utils.extmath import randomized_svd

from retlab.config.fit import FitSettings
from retlab.data.read_plan import Indices
from retlab.data.tasks import Kind, Task
from retlab.evaluation.probe import Features, Head, merit, penalty_path
from retlab.evaluation.splits import CannotSplit, partition
from retlab.stats.bootstrap import Floats
from retlab.stats.calibration import fit_platt_scaling, threshold_at
from retlab.stats.metrics import is_one_of_many

COMPONENTS = 1024  # the penalty leaves little of any weaker direction
SCALE = 30  # on the inputs, so that the solver's tolerance, which is absolute, stops it late enough


@dataclass(frozen=True)
class Trial:
    """One candidate at its best penalty."""

    c: float
    merit: tuple[float, float]  # as `probe.merit` gives it, out of fold


@dataclass(frozen=True)
class Developed:
    """A classifier, with all that was decided on the way to it."""

    chosen: int  # into the candidates
    head: Head  # gives calibrated logits
    thresholds: Floats  # on those, for each label; empty where the likeliest class is called
    trials: list[Trial]
    folds: list[tuple[Indices, Indices]]  # places among the development rows: fitted, and held out
    out_of_fold: Floats  # calibrated logits of the development rows


def develop(
    task: Task,
    candidates: Iterable[tuple[Features, Floats]],
    targets: Floats,
    units: Indices,
    settings: FitSettings,
    advance: Callable[[], object] = lambda: None,
) -> Developed:
    """Each candidate is its features, and their shares of the variance. Test data never comes here."""
    kind, outputs, grid = task.kind, output_count(task), sorted(settings.choose.c_grid)
    parts = min(settings.choose.folds, max(2, len(np.unique(units))))
    folds = partition(kind, targets, units, np.arange(len(targets)), parts, settings.seed)
    if kind == "binary":
        _require_both_classes(task, targets, folds)
    trials: list[Trial] = []
    for features, shares in candidates:
        reduction, inputs = _reduce(features, shares, settings.seed)
        logits = np.empty((len(grid), len(targets), outputs))
        for fitted, held in folds:
            for place, (weight, bias) in enumerate(_path(kind, outputs, inputs[fitted], targets[fitted], grid)):
                logits[place, held] = inputs[held] @ weight + bias
        merits = [merit(kind, targets, one) for one in logits]
        place = merits.index(max(merits))
        if all(merits[place] > trial.merit for trial in trials):
            chosen, (mean, std, basis), chosen_inputs, out_of_fold = len(trials), reduction, inputs, logits[place]
        trials.append(Trial(grid[place], merits[place]))
        advance()

    c = trials[chosen].c
    weight, bias = _path(kind, outputs, chosen_inputs, targets, [one for one in grid if one <= c])[-1]
    slope, intercept = fit_platt_scaling(kind, targets, out_of_fold)
    calibrated = out_of_fold * slope + intercept
    head = Head(mean, std, basis @ weight * slope, bias * slope + intercept, c)
    # A fold that holds out all of a rare label's cases can't score them. For the threshold, the final model does.
    in_sample = (chosen_inputs @ weight + bias) * slope + intercept
    scored = np.where(np.isnan(calibrated), in_sample, calibrated)
    labels = zip(targets.T, scored.T, strict=True) if kind in ("binary", "multilabel") else ()
    thresholds = np.nan_to_num([threshold_at(truth, scores, settings.threshold.aim) for truth, scores in labels])
    return Developed(chosen, head, thresholds, trials, folds, calibrated)


def output_count(task: Task) -> int:
    return len(task.classes) if is_one_of_many(task.kind) or task.kind == "multilabel" else 1


def _require_both_classes(task: Task, targets: Floats, folds: list[tuple[Indices, Indices]]) -> None:
    for index, name in enumerate(task.classes):
        if any(index not in targets[fitted] for fitted, _ in folds):
            raise CannotSplit(
                f"it has too few cases of the class '{name}'. Its calibration and threshold come from "
                "cross-validation, in which one fold's model would have none to learn from"
            )


def _reduce(features: Features, shares: Floats, seed: int) -> tuple[tuple[Floats, Floats, Floats], Floats]:
    """Mean, deviation and basis [D, k] of the weighted z-scores' principal components, and those [N, k]."""
    mean, std = features.mean(0, np.float64), features.std(0, np.float64)
    std[std < 1e-8] = 1
    used, scales = shares > 0, SCALE * np.sqrt(shares)
    weighted = ((features - mean) * (scales / std))[:, used].astype(np.float32)
    basis = np.zeros((len(mean), min(COMPONENTS, *weighted.shape)))
    basis[used] = randomized_svd(weighted, basis.shape[1], n_iter=2, random_state=seed)[2].T
    return (mean, std, scales[:, None] * basis), weighted @ basis[used]


def _path(kind: Kind, outputs: int, inputs: Floats, targets: Floats, grid: list[float]) -> list[tuple[Floats, Floats]]:
    """The penalty is on the mean loss, so that the final model's logits have the scale of the folds' models'."""
    return penalty_path(kind, outputs, inputs, targets, [c / (len(inputs) * SCALE**2) for c in grid])
