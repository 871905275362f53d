"""The study's three data sets: which photographs are held out, and which tasks are scored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from retlab.data.labels.reader import ALL_LABELS, Labelling
from retlab.data.tasks import Task
from retlab.errors import UserError

VALIDATION_EVERY, TEST_EVERY = 5, 3
COMMON_SHARE = 0.05  # of the abnormal training photographs


def _idrid(found: Labelling) -> Labelling:
    """The official test set, and every fifth training photograph of each grade for validation."""
    split, grades = list(found.columns["split"]), found.columns["dr_grade"]
    training = [row for row, part in enumerate(split) if part == "train" and grades[row] is not None]
    for row in sorted(training, key=lambda row: (grades[row], found.paths[row]))[::VALIDATION_EVERY]:
        split[row] = "val"
    return _with(found, {"split": split}, [_task(found, "referable_dr"), _task(found, "dr_grade")])


def _odir(found: Labelling) -> Labelling:
    """Patients whose number divides by three are tested, and a fifth of the others validate."""

    def part(patient: str | None) -> str:
        if patient is None or not patient.isdigit():
            return "train"
        third, remainder = divmod(int(patient), TEST_EVERY)
        return "test" if remainder == 0 else "val" if third % VALIDATION_EVERY == 0 else "train"

    return _with(found, {"split": list(map(part, found.columns["patient"]))}, [_task(found, "diagnosis")])


def _rfmid2(found: Labelling) -> Labelling:
    """Its normal photographs come from another camera, so they lose their labels. Pre-training still uses them."""
    abnormal, split = found.columns[_task(found, "abnormal").name], found.columns["split"]
    training = [row for row, part in enumerate(split) if part == "train" and abnormal[row] == 1]
    common = tuple(
        label
        for label in _task(found, ALL_LABELS).columns
        if sum(found.columns[label][row] == 1 for row in training) >= max(1, COMMON_SHARE * len(training))
    )
    if not common:
        raise UserError("RFMiD 2.0 has no disease that is common among its abnormal training photographs.")
    labels = {
        label: [value if flag == 1 else None for value, flag in zip(found.columns[label], abnormal, strict=True)]
        for label in common
    }
    return _with(found, labels, [Task("common_diseases", "multilabel", common, classes=common)])


STUDY_SETS: dict[str, Callable[[Labelling], Labelling]] = {"idrid": _idrid, "odir": _odir, "rfmid2": _rfmid2}


def _task(found: Labelling, name: str) -> Task:
    for task in found.tasks:
        if task.name == name:
            return task
    raise UserError(f"The study needs the task '{name}' of the layout '{found.layout}'. Is its label table there?")


def _with(found: Labelling, columns: dict[str, list[Any]], tasks: list[Task]) -> Labelling:
    return replace(found, columns=found.columns | columns, tasks=tasks)
