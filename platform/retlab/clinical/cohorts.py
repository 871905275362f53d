"""The photographs of one dataset that a study uses: who they are, and who was left out and why."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retlab.clinical.outcomes import Outcome, as_outcomes
from retlab.data.dataset import Dataset
from retlab.data.labels.positive import with_positive
from retlab.data.quality import Quality
from retlab.data.read_plan import Indices
from retlab.data.tasks import Task
from retlab.errors import UserError, some_of
from retlab.evaluation.cautions import Headcount
from retlab.evaluation.matching import matched_targets
from retlab.evaluation.subgroups import is_free_text, subgroups
from retlab.evaluation.task_rules import find_task
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import Flags

DEVELOPMENT, TEST, CROSS_VALIDATION, EXTERNAL = "development", "test split", "cross-validation", "external"


@dataclass(frozen=True)
class Answered:
    """A cohort with the model's answers."""

    name: str  # the dataset's
    role: str
    dataset: Dataset
    task: Task  # the model's
    label: str  # what stands for it in this dataset
    targets: Floats  # for all the manifest's rows
    rows: Indices  # those that are scored; the fields below have an entry for each
    logits: Floats  # calibrated
    thresholds: Floats
    quality: list[Quality]
    distances: Floats | None = None  # from the development photographs
    overlap: float = 0

    @property
    def title(self) -> str:
        return f"{self.name}, {self.role}"

    @property
    def headcount(self) -> Headcount:
        return Headcount.of(self.dataset, self.rows)

    @functools.cached_property
    def units(self) -> Indices:
        return np.unique(self.dataset.units[self.rows], return_inverse=True)[1]

    @functools.cached_property
    def outcomes(self) -> list[Outcome]:
        truth = self.targets[self.rows]
        return as_outcomes(self.task, truth, self.logits, self.thresholds, self.units, self.rows, self.overlap)

    @functools.cached_property
    def ungradable(self) -> Flags:
        """For all the manifest's rows."""
        flagged = np.zeros(len(self.targets), bool)
        flagged[self.rows] = [one.ungradable for one in self.quality]
        return flagged

    def levels(self, outcome: Outcome, worst: bool) -> dict[str, Outcome]:
        """Eyes and patients are left out where unknown, and gradable photographs where all are."""
        patients, eyes = (self.dataset.manifest[name].to_pylist() for name in ("patient", "eye"))
        keys = {
            "eyes": [pair if all(pair) else None for pair in zip(patients, eyes, strict=True)],
            "patients": patients,
        }
        gradable = outcome.of(~self.ungradable[outcome.rows])
        found = {"photographs": outcome} | ({"gradable photographs": gradable} if len(gradable) < len(outcome) else {})
        found |= {name: outcome.merged(key, worst, self.task.kind == "regression") for name, key in keys.items()}
        return {name: one for name, one in found.items() if len(one)}

    def subgroups(self, columns: Sequence[str] | None) -> dict[tuple[str, str], Flags]:
        return subgroups(self.dataset, describing_columns(self.dataset, self.task) if columns is None else columns)


def describing_columns(dataset: Dataset, task: Task) -> list[str]:
    """The columns that are no task's label, and no free text."""
    labels = {column for one in (task, *dataset.tasks.values()) for column in one.columns}
    kept = [name for name in dataset.label_columns if name not in labels]
    varied = [name for name in kept if len(dataset.manifest[name].drop_null().unique()) > 1]
    return [name for name in varied if not is_free_text(dataset, name)]


def labels_in(dataset: Dataset, task: Task, asked: Sequence[str]) -> tuple[str, Floats]:
    """What stands for the model's task in another dataset, and its targets. `asked` may name a task or a rule."""
    for name in asked or [task.name]:
        if (found := find_task(dataset, name)) is None:
            continue
        theirs, targets = found
        same = matched_targets(task, theirs, targets, dataset.name, bool(asked))
        if same is not None and not np.isnan(same).all():
            if theirs.kind != "binary" or not theirs.values:
                return name, same
            was_turned = not np.array_equal(same, targets, equal_nan=True)
            return str(with_positive(theirs, theirs.classes[0]) if was_turned else theirs), same
        rule = f" A rule such as '{name}>0' makes two classes of it." * (task.kind == "binary" != theirs.kind)
        raise UserError(
            f"The model's task is {task}, with classes {some_of(task.classes) or 'none'}. In {dataset.name} it is "
            f"{theirs}, with classes {some_of(theirs.classes) or 'none'}. Name the label that matches.{rule}"
        )
    offered = some_of(map(str, dataset.tasks.values()), 20) or "none"
    raise UserError(
        f"{dataset.name} has no label '{(asked or [task.name])[0]}'. Its tasks are: {offered}. "
        "Name the one that matches, or give a rule such as 'grade>0'."
    )
