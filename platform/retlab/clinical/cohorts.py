"""A study's cohorts: their labels, and the model's answers for them."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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
from retlab.evaluation.task_rules import find_task, graders_targets
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import Flags

# A cohort's role
DEVELOPMENT, TEST, CROSS_VALIDATION, EXTERNAL = "development", "test split", "cross-validation", "external"
RECALIBRATED = "recalibrated"
# The levels at which it is scored
PHOTOGRAPHS, GRADABLE, EYES, PATIENTS = "photographs", "gradable photographs", "eyes", "patients"


class Labels(NamedTuple):
    """A dataset's answers to the model's task, with a row for each of its manifest's."""

    name: str  # of the label or rule that stands for the task there
    targets: Floats
    graders: dict[str, Floats]  # each grader's own targets, where several graded


@dataclass(frozen=True)
class ScoredCohort:
    """Labelled photographs of one dataset, with the model's answers."""

    name: str  # the dataset's
    role: str
    dataset: Dataset
    task: Task  # the model's, as the report words it
    labels: Labels
    rows: Indices  # of the manifest; the fields below have an entry for each
    logits: Floats  # calibrated
    thresholds: Floats  # broadcast against the logits
    quality: list[Quality]
    distances: Floats | None = None  # from the development photographs
    rivals: dict[str, Floats] = field(default_factory=dict)  # the logits of the models with covariates

    @property
    def title(self) -> str:
        return f"{self.name}, {self.role}"

    @property
    def is_out_of_fold(self) -> bool:
        return self.role in (CROSS_VALIDATION, RECALIBRATED)

    @property
    def truth(self) -> Floats:
        return self.labels.targets[self.rows]

    @functools.cached_property
    def headcount(self) -> Headcount:
        return Headcount.of(self.dataset, self.rows)

    @functools.cached_property
    def units(self) -> Indices:
        """Each photograph's independent case, numbered from 0. A patient is one case, over all their visits."""
        return np.unique(self.dataset.units[self.rows], return_inverse=True)[1]

    @functools.cached_property
    def outcomes(self) -> list[Outcome]:
        return self.outcomes_of(self.truth, self.logits)

    @functools.cached_property
    def ungradable(self) -> Flags:
        """For all the manifest's rows."""
        flagged = np.zeros(len(self.labels.targets), bool)
        flagged[self.rows] = [quality.ungradable for quality in self.quality]
        return flagged

    def outcomes_of(self, truth: Floats, logits: Floats) -> list[Outcome]:
        """With another reference, such as one grader's, or another model's answers."""
        overlap = float(self.role == CROSS_VALIDATION)
        return as_outcomes(self.task, truth, logits, self.thresholds, self.units, self.rows, overlap)

    def levels(self, outcome: Outcome, worst: bool) -> dict[str, Outcome]:
        """An eye or a patient is scored at each visit. A level that is unknown, or adds nothing, is left out."""
        patients, eyes = (self.dataset.manifest[name].to_pylist() for name in ("patient", "eye"))
        people = zip(patients, self.dataset.visits, strict=True)
        visits: list[Hashable] = [patient and (patient, visit) for patient, visit in people]
        keys = {
            EYES: [visit and eye and (visit, eye) for visit, eye in zip(visits, eyes, strict=True)],
            PATIENTS: visits,
        }
        levels = {PHOTOGRAPHS: outcome}
        if self.ungradable[outcome.rows].any():
            levels[GRADABLE] = outcome.of(~self.ungradable[outcome.rows])
        levels |= {level: outcome.merged(key, worst, self.task.kind == "regression") for level, key in keys.items()}
        return {level: merged for level, merged in levels.items() if len(merged)}

    def subgroups(self, columns: Sequence[str] | None) -> dict[tuple[str, str], Flags]:
        return subgroups(self.dataset, describing_columns(self.dataset, self.task) if columns is None else columns)


def describing_columns(dataset: Dataset, task: Task) -> list[str]:
    """The columns that are no task's label, and no free text."""
    labels = {column for other in (task, *dataset.tasks.values()) for column in other.columns}
    kept = [name for name in dataset.label_columns if name not in labels]
    varied = [name for name in kept if len(dataset.manifest[name].drop_null().unique()) > 1]
    return [name for name in varied if not is_free_text(dataset, name)]


def labels_in(dataset: Dataset, task: Task, asked: Sequence[str]) -> Labels:
    """What stands for the model's task in another dataset. `asked` may name a task or a rule there."""
    names = asked or [task.name]
    for name in names:
        if found := find_task(dataset, name):
            break
    else:
        offered = some_of(map(str, dataset.tasks.values()), 20) or "none"
        raise UserError(
            f"{dataset.name} has no label '{names[0]}'. Its tasks are: {offered}. "
            "Name the one that matches, or give a rule such as 'grade>0'."
        )
    theirs, targets = found
    graders = graders_targets(dataset, name)
    matched = matched_targets(task, theirs, np.vstack([targets, *graders.values()]), dataset.name, bool(asked))
    if matched is None or np.isnan(matched).all():
        rule = f" A rule such as '{name}>0' makes two classes of it." if task.kind == "binary" != theirs.kind else ""
        raise UserError(
            f"The model's task is {task}, with classes {some_of(task.classes) or 'none'}. In {dataset.name} it is "
            f"{theirs}, with classes {some_of(theirs.classes) or 'none'}. Name the label that matches.{rule}"
        )
    reference, *votes = np.split(matched, 1 + len(graders))
    if theirs.kind == "binary" and theirs.values:  # say which class is taken for the positive one
        was_turned = not np.array_equal(reference, targets, equal_nan=True)
        name = str(with_positive(theirs, theirs.classes[0]) if was_turned else theirs)
    return Labels(name, reference, dict(zip(graders, votes, strict=True)))
