"""Any task as yes-or-no outcomes, for photographs, eyes or patients.

A binary task has one outcome, and a multi-label task one for each label. A multi-class task has each class against
the rest, and an ordinal one each grade or worse. A regression's one column holds its values.
"""

from __future__ import annotations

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

    def of(self, chosen: Flags) -> Outcome:
        arrays = {key: value[chosen] for key, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)  # type: ignore[arg-type]

    def merged(self, keys: Sequence[Hashable | None], worst: bool, regression: bool = False) -> Outcome:
        """One for each key, which each manifest row has or lacks. It is positive if any of its photographs is."""
        known = self.of(np.array([keys[row] is not None for row in self.rows], bool))
        numbers: dict[Hashable, int] = {}
        group = np.array([numbers.setdefault(keys[row], len(numbers)) for row in known.rows], np.int64)
        first = np.unique(group, return_index=True)[1]

        def combined(values: Floats, highest: bool) -> Floats:
            if not highest:
                return np.bincount(group, values) / np.bincount(group)
            np.maximum.at(most := values[first], group, values)
            return most

        scores = (combined(values, worst and not regression) for values in (known.log_odds, known.margin))
        truth = combined(known.truth, not regression)
        return Outcome(
            self.name, truth, next(scores), next(scores), known.units[first], known.rows[first], self.overlap
        )


def outcome_names(task: Task) -> list[str]:
    if task.kind == "binary":
        return [task.name if task.classes[1].casefold() in UNTELLING_NAMES else task.classes[1]]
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
            label = inside[truth[:, 0].astype(np.int64)].astype(float)
            odds = (logsumexp(logits[:, inside], axis=1) - logsumexp(logits[:, ~inside], axis=1)).clip(-SURE, SURE)
            margin = (logits[:, inside].max(1) - logits[:, ~inside].max(1)).clip(-SURE, SURE)
        elif task.kind == "regression":
            label, odds, margin = truth[:, 0], logits[:, 0], logits[:, 0]
        else:
            label, odds = truth[:, index], logits[:, index]
            own_thresholds = np.broadcast_to(thresholds, logits.shape)[:, index]
            margin = odds - own_thresholds
        found.append(
            Outcome(name, label, odds, margin, units, rows, overlap, own_thresholds).of(~np.isnan(label + odds))
        )
    return found
