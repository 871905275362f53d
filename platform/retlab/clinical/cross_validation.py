"""Repeated cross-validation. Each row's out-of-fold answers are averaged, so that no one division decides a score."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from retlab.data.read_plan import Indices
from retlab.data.tasks import Task
from retlab.evaluation.splits import CannotSplit, partition
from retlab.stats.bootstrap import Floats, mean_of_defined
from retlab.stats.metrics import is_one_of_many

MOST_REPEATS = 25
ENOUGH_ANSWERS = 4000  # photographs times repeats, beyond which the seed matters little


class Division(NamedTuple):
    """The rows that one model is fitted on, and those that it answers."""

    fitted: Indices
    held_out: Indices


Repeats = Sequence[Sequence[Division]]


def usual_repeats(photographs: int) -> int:
    return int(np.clip(ENOUGH_ANSWERS // photographs, 1, MOST_REPEATS))


def divide(task: Task, targets: Floats, units: Indices, rows: Indices, folds: int, repeats: int, seed: int) -> Repeats:
    """For each repeat, stratified folds that never part a patient's photographs."""
    folds = min(folds, max(2, len(np.unique(units[rows]))))
    seeds = np.random.SeedSequence(seed).generate_state(repeats).tolist()
    return [[Division(*pair) for pair in partition(task.kind, targets, units, rows, folds, each)] for each in seeds]


def require_both_classes(task: Task, targets: Floats, units: Indices, rows: Indices) -> None:
    for index, name in enumerate(task.classes if task.kind == "binary" else ()):
        if len(np.unique(units[rows][targets[rows, 0] == index])) < 2:
            raise CannotSplit(
                f"it has too few cases of the class '{name}'. Its calibration and threshold come from "
                "cross-validation, in which one fold's model would have none to learn from"
            )


def out_of_fold(task: Task, repeats: Repeats, fit_and_answer: Callable[[Indices], Floats]) -> Floats:
    """Each row's mean answer from the models that held it out.

    `fit_and_answer` fits on some rows, and answers all: [..., rows, outputs]. A row has no logit for a class or
    label only if none of its models had one.
    """
    by_repeat = []
    for divisions in repeats:
        answers = None
        for fitted, held_out in divisions:
            found = fit_and_answer(fitted)
            answers = np.full(found.shape, np.nan) if answers is None else answers
            answers[..., held_out, :] = found[..., held_out, :]
        by_repeat.append(answers)
    mean = mean_of_finite(np.array(by_repeat))
    return np.where(np.isnan(mean), -np.inf, mean) if is_one_of_many(task.kind) else mean


def mean_of_finite(values: Floats) -> Floats:
    """Along the first axis."""
    return mean_of_defined(np.where(np.isfinite(values), values, np.nan))
