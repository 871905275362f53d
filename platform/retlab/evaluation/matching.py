"""Matching a model's task to a label of another cohort by what the two mean, however each is coded."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from retlab.data.labels.positive import has_bare_classes, is_turned, positive_is_healthy
from retlab.data.labels.values import class_key
from retlab.data.tasks import GradeRule, Task
from retlab.errors import UserError
from retlab.stats.bootstrap import Floats


def matched_targets(task: Task, theirs: Task, targets: Floats, cohort: str, asked: bool = False) -> Floats | None:
    """The targets of `theirs`, numbered as those of `task`. None if the two don't have the same classes.

    `asked` says that the user named `theirs` as the match. Where the meaning is in doubt, this raises a UserError.
    """
    kinds = {task.kind, theirs.kind}
    if kinds == {"regression"}:
        return targets
    if kinds == {"multilabel"}:
        return _matched_labels(task, theirs, targets)
    if kinds & {"regression", "multilabel"}:
        return None
    if kinds == {"binary"}:
        return _matched_binary(task, theirs, targets, cohort, asked)
    if theirs.kind == "binary" and has_bare_classes(theirs):
        return None  # a yes is no grade 1
    by_name = _renumbered(task.classes, theirs.classes, targets)
    if by_name is None and len(task.values) == len(theirs.values):
        return _renumbered(task.values, theirs.values, targets)
    return by_name


def _matched_labels(task: Task, theirs: Task, targets: Floats) -> Floats | None:
    """A label that the cohort lacks is unknown there, not negative."""
    columns = dict(zip(map(class_key, theirs.classes), targets.T, strict=True))
    unknown = np.full(len(targets), np.nan)
    aligned = np.column_stack([columns.get(class_key(label), unknown) for label in task.classes])
    return None if np.isnan(aligned).all() else aligned


def _matched_binary(task: Task, theirs: Task, targets: Floats, cohort: str, asked: bool) -> Floats | None:
    """Classes such as `normal` and `glaucoma` match by name. For 0 and 1, the positive classes match."""
    mine, own = ([class_key(name) for name in side.classes] for side in (task, theirs))
    same_classes, is_rule = set(mine) == set(own), not theirs.values
    if not asked and isinstance(task, GradeRule) and isinstance(theirs, GradeRule):
        _refuse_shifted_grades(task, theirs, cohort)
    if same_classes and not has_bare_classes(theirs):
        return _renumbered(mine, own, targets)
    if is_rule:
        return targets
    if not asked and not same_classes and set(task.values) != set(theirs.values):
        return None

    is_crossed = not has_bare_classes(theirs) and (mine[0] == own[1] or mine[1] == own[0])
    # A column of the same name may have been coded alike, and prepared without the model's --positive.
    may_lack_positive = task.columns == theirs.columns and is_turned(task) and not is_turned(theirs)
    if is_crossed or may_lack_positive or positive_is_healthy(task) != positive_is_healthy(theirs):
        rules = " or ".join(f"'{theirs.columns[0]}={value}'" for value in theirs.values)
        raise UserError(
            f"The model's task is {task}, and in {cohort} the label is {theirs}. Their positive classes may not "
            f"mean the same. Say which is the model's, as {rules}, with `validate --task` or `fit --external-task`. "
            f"Or prepare {cohort} with the other --positive."
        )
    return targets


def _refuse_shifted_grades(task: GradeRule, theirs: GradeRule, cohort: str) -> None:
    """As from 0-4 to 1-5. A cohort that only lacks the highest or the lowest grade has the same scale."""
    (low, high), (their_low, their_high) = ((rule.grades[0], rule.grades[-1]) for rule in (task, theirs))
    if (their_low - low) * (their_high - high) > 0:
        raise UserError(
            f"'{task.name}' was stated for grades from {low} to {high}, and those of {cohort} run from {their_low} to "
            f"{their_high}. Give the rule that is positive there, with `validate --task` or `fit --external-task`."
        )


def _renumbered(mine: Sequence[object], theirs: Sequence[object], targets: Floats) -> Floats | None:
    """None unless all their classes are among mine."""
    place = {class_key(str(name)): index for index, name in enumerate(mine)}
    keys = [class_key(str(name)) for name in theirs]
    if not set(keys) <= place.keys():
        return None
    places = np.array([*(place[key] for key in keys), np.nan])
    return np.asarray(places[np.nan_to_num(targets, nan=-1).astype(np.int64)])
