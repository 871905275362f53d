"""Any task as yes-or-no outcomes, for photographs, eyes or patients.

A binary task has one outcome, and a multi-label task one for each label. A multi-class task has each class against
the rest, and an ordinal one each grade or worse. A regression's one column holds its values.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp

from retlab.data.read_plan import Indices
from retlab.data.tasks import Task
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import Flags, is_one_of_many

SURE = 40  # log-odds beyond which a risk is 0 or 1 in float64
UNTELLING_NAMES = {"1", "1.0", "true", "yes", "y", "positive", "present"}
DENIALS = {"false", "no", "n", "negative", "absent"}


@dataclass(frozen=True)
class Outcome:
    """One question about N photographs, eyes or patients, with the model's answers."""

    name: str
    truth: Floats  # 0 or 1
    log_odds: Floats
    margin: Floats  # above zero is called positive
    units: Indices  # each one's independent case
    rows: Indices  # of the manifest; for an eye or a patient, one of its photographs
    overlap: float = 0  # in cross-validation, the share of the other folds that a fold's model was fitted on
    thresholds: Floats | None = None  # on the log-odds, for photographs that are called by one

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def joined(cls, parts: Sequence[Outcome]) -> Outcome:
        """One after the other, without their thresholds."""
        arrays = ("truth", "log_odds", "margin", "units", "rows")
        joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in arrays}
        return replace(parts[0], thresholds=None, **joined)  # type: ignore[arg-type]

    @property
    def rarer_cases(self) -> int:
        return min(self.cases(positive=True), self.cases(positive=False))

    def cases(self, positive: bool | None = None) -> int:
        """How many independent cases there are: in all, or with a positive or a negative photograph."""
        return len(np.unique(self.units if positive is None else self.units[self.truth == positive]))

    def of(self, chosen: Flags) -> Outcome:
        arrays = {key: value[chosen] for key, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)  # type: ignore[arg-type]

    def merged(self, keys: Sequence[Hashable | None], worst: bool, regression: bool = False) -> Outcome:
        """One for each key, which each manifest row has or lacks. It is positive if any of its photographs is."""
        known = self.of(np.array([bool(keys[row]) for row in self.rows], bool))
        numbers: dict[Hashable, int] = {}
        group = np.array([numbers.setdefault(keys[row], len(numbers)) for row in known.rows], np.int64)
        first = np.unique(group, return_index=True)[1]

        def combined(values: Floats, highest: bool) -> Floats:
            if not highest:
                return np.bincount(group, values) / np.bincount(group)
            np.maximum.at(most := values[first], group, values)
            return most

        log_odds, margin = (combined(values, worst and not regression) for values in (known.log_odds, known.margin))
        truth = combined(known.truth, not regression)
        return Outcome(self.name, truth, log_odds, margin, known.units[first], known.rows[first], self.overlap)


def as_reported(task: Task, name: str | None) -> Task:
    """The task under the user's name for it. A rule's classes are "no" and "yes", in place of "not grade>=2"."""
    is_rule = task.kind == "binary" and task.classes[0] == f"not {task.classes[1]}"
    if task.kind == "binary" and (name or is_rule):
        return replace(task, name=name or outcome_names(task)[0], classes=("no", "yes"))
    return replace(task, name=name or task.name)


def class_titles(task: Task) -> list[str]:
    return list(task.classes) if task.kind == "multilabel" else [f"{task.name}: {name}" for name in task.classes]


def outcome_names(task: Task) -> list[str]:
    if task.kind == "binary":
        positive = task.classes[1]
        if positive.casefold() in UNTELLING_NAMES:
            return [task.name]
        needs_column = positive.casefold() in DENIALS or re.fullmatch(r"[\d.]+(,? (or )?[\d.]+)*", positive)
        return [f"{task.columns[0]}={positive}" if needs_column else positive]
    named = [f"{task.name} {name}" if name.replace(".", "").isdecimal() else name for name in task.classes]
    if task.kind == "ordinal":
        return [f"{name} or above" for name in named[1:-1]] + named[-1:]
    return named or [task.name]


def as_outcomes(
    task: Task, truth: Floats, logits: Floats, thresholds: Floats, units: Indices, rows: Indices, overlap: float = 0
) -> list[Outcome]:
    """`logits` are calibrated, and `thresholds` broadcast against them. Unknown labels are left out of each."""
    found = []
    for index, name in enumerate(outcome_names(task)):
        own_thresholds = None
        if is_one_of_many(task.kind):
            classes = np.arange(len(task.classes))
            inside = classes > index if task.kind == "ordinal" else classes == index
            label = np.where(np.isnan(truth[:, 0]), np.nan, np.isin(truth[:, 0], classes[inside]))
            odds = (logsumexp(logits[:, inside], axis=1) - logsumexp(logits[:, ~inside], axis=1)).clip(-SURE, SURE)
            margin = (logits[:, inside].max(1) - logits[:, ~inside].max(1)).clip(-SURE, SURE)
        elif task.kind == "regression":
            label, odds, margin = truth[:, 0], logits[:, 0], logits[:, 0]
        else:
            label, odds = truth[:, index], logits[:, index]
            own_thresholds = np.broadcast_to(thresholds, logits.shape)[:, index]
            margin = odds - own_thresholds
        outcome = Outcome(name, label, odds, margin, units, rows, overlap, own_thresholds)
        found.append(outcome.of(~np.isnan(label + odds)))
    return found
