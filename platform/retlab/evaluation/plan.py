"""What an evaluation will do, settled before any feature is computed: its tasks, and who trains and tests."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from retlab.config.evaluation import EvaluateSettings
from retlab.data.alterations import Shift
from retlab.data.copies import copy_pairs
from retlab.data.dataset import Dataset
from retlab.data.labels.layouts import LAYOUTS
from retlab.data.read_plan import Indices
from retlab.data.tasks import Task
from retlab.errors import UserError, some_of
from retlab.evaluation.matching import matched_targets
from retlab.evaluation.splits import CannotSplit, Splits, make_splits
from retlab.evaluation.task_rules import find_task
from retlab.stats.bootstrap import Floats

MACRO_AVERAGE = "macro_average"  # stands for a task in the tables


class Cell(NamedTuple):
    """One line of the leaderboard."""

    dataset: str  # where it is scored
    task: str
    encoder: str
    protocol: str
    budget: str
    trained_on: str  # differs from `dataset` for an external set

    @property
    def is_external(self) -> bool:
        return self.dataset != self.trained_on


@dataclass(frozen=True)
class Cohort:
    """The photographs of one dataset that have one task's label, and how they are split."""

    dataset: str
    task: Task
    targets: Floats
    splits: Splits
    specificity: float
    external: dict[str, Floats]  # the same task's targets in each external set

    def tested_rows(self, dataset: str, fold: int) -> Indices:
        if dataset == self.dataset:
            return self.splits.folds[fold].test
        return np.flatnonzero(~np.isnan(self.external[dataset]).all(1))

    def targets_in(self, dataset: str) -> Floats:
        return self.targets if dataset == self.dataset else self.external[dataset]

    @property
    def scored_on(self) -> list[str]:
        return [self.dataset, *self.external]


@dataclass
class Plan:
    """The datasets and cohorts of an evaluation."""

    datasets: dict[str, Dataset]  # the external ones too
    settings: EvaluateSettings
    cohorts: list[Cohort] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    chosen_among: dict[str, int] = field(default_factory=dict)  # for an encoder that these photographs chose

    @property
    def synthetic(self) -> bool:
        return all(dataset.synthetic for dataset in self.datasets.values())

    @property
    def shifts(self) -> list[Shift]:
        asked = self.settings.shift
        return [Shift(kind, strength) for kind in dict.fromkeys(asked.kinds) for strength in sorted({*asked.strengths})]

    def rows(self, dataset: str, tested_only: bool = False) -> Indices:
        """The photographs of a dataset that any cohort uses."""
        parts = [np.empty(0, np.int64)]
        for cohort in (cohort for cohort in self.cohorts if dataset in cohort.scored_on):
            for number, fold in enumerate(cohort.splits.folds):
                parts.append(cohort.tested_rows(dataset, number))
                parts += [fold.train, fold.val] if dataset == cohort.dataset and not tested_only else []
        return np.unique(np.concatenate(parts))

    def training_rows(self, dataset: str) -> Indices:
        folds = [fold for cohort in self.cohorts if cohort.dataset == dataset for fold in cohort.splits.folds]
        return np.unique(np.concatenate([np.empty(0, np.int64), *(fold.train for fold in folds)]))

    def cohort_of(self, cell: Cell) -> Cohort:
        return next(one for one in self.cohorts if (one.dataset, one.task.name) == (cell.trained_on, cell.task))

    def weights(self, cohorts: Sequence[Cohort]) -> list[float]:
        """Each one's weight in their mean, so that no label of a dataset counts twice.

        Tasks on one label, such as `grade>=1` and `grade>=2`, share a weight of 1. A multi-label task has none if
        all its labels are tasks too. Otherwise it stands for those that are.
        """
        labels = [self._labels_of(cohort) for cohort in cohorts]
        is_joint = [cohort.task.kind == "multilabel" for cohort in cohorts]
        alone = Counter(label for own, joint in zip(labels, is_joint, strict=True) if not joint for label in own)
        needed = [own for own, joint in zip(labels, is_joint, strict=True) if joint and not own <= alone.keys()]
        weights = []
        for own, joint in zip(labels, is_joint, strict=True):
            if joint:
                weights.append(float(own in needed))
            elif any(own <= several for several in needed):
                weights.append(0)
            else:
                weights.append(1 / alone[min(own)])
        return weights

    def _labels_of(self, cohort: Cohort) -> set[tuple[str, str]]:
        """The dataset and column of each label that the task reads. A layout may derive several tasks from one."""
        layout = LAYOUTS.get(self.datasets[cohort.dataset].layout)
        fields = {name: rule.field for name, rule in layout.tasks.items()} if layout else {}
        columns = cohort.task.columns or cohort.task.classes  # masks are in no column
        return {(cohort.dataset, fields.get(column, column)) for column in columns}


def distinct_names(names: Sequence[str]) -> list[str]:
    """A repeated name gets its number: `start`, `start-2`."""
    found: list[str] = []
    for name in names:
        options = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        found.append(next(option for option in options if option not in found))
    return found


def make_plan(
    sources: Sequence[Dataset], external: Sequence[Dataset], tasks: Sequence[str], settings: EvaluateSettings
) -> Plan:
    names = distinct_names([dataset.name for dataset in (*sources, *external)])
    plan = Plan(dict(zip(names, (*sources, *external), strict=True)), settings)
    outside = {name: plan.datasets[name] for name in names[len(sources) :]}
    if outside and settings.splits.score_on != "test":
        raise UserError("An external set is only ever tested, so --external needs splits.score_on=test.")
    for task in tasks:
        if all(find_task(dataset, task) is None for dataset in sources):
            offered = dict.fromkeys(name for dataset in sources for name in dataset.tasks)
            raise UserError(f"There is no task '{task}'. The tasks are: {some_of(offered, 20) or 'none'}.")
    for column in settings.report.subgroups:
        if all(column not in dataset.label_columns for dataset in plan.datasets.values()):
            raise UserError(f"No dataset has a column '{column}' for subgroups. Keep it with `prepare --keep`.")
    for name, dataset in zip(names, sources, strict=False):
        _add_cohorts(plan, name, dataset, tasks, outside)
    if not plan.cohorts:
        raise UserError("\n".join(["No task can be evaluated.", *plan.warnings]))
    asked = settings.report.vector_scaling or settings.report.abstention
    if asked and (numbers := [cohort.task.name for cohort in plan.cohorts if cohort.task.kind == "regression"]):
        fault = f"Vector scaling and abstention need probabilities, which a regression lacks: {some_of(numbers)}."
        if len(numbers) == len(plan.cohorts):
            raise UserError(f"{fault} They suit binary, multi-class, ordinal and multi-label tasks.")
        plan.warnings.append(fault)
    for name in outside:
        if not len(plan.rows(name)):
            raise UserError(f"The external set {name} shares no task, by name and classes, with the --data sets.")
    return plan


def _add_cohorts(plan: Plan, name: str, dataset: Dataset, tasks: Sequence[str], outside: dict[str, Dataset]) -> None:
    if not tasks and not dataset.tasks:
        has_masks = "has_mask" in dataset.manifest.column_names and any(dataset.manifest["has_mask"].to_pylist())
        raise UserError(
            f"{name} has no labels. Give them with `retlab prepare PHOTOS --labels TABLE --out DATASET`."
            + " Its masks suit --protocol segment." * has_masks
        )
    found = list(filter(None, map(functools.partial(find_task, dataset), dict.fromkeys(tasks or dataset.tasks))))
    if not found:
        plan.warnings.append(f"{name} is skipped: it has none of the chosen tasks.")
    tested_elsewhere = np.zeros(len(dataset.manifest), bool)
    for other in outside.values():
        tested_elsewhere[[row for row, _ in copy_pairs(dataset.signatures(), other.signatures())]] = True
    split, settings = dataset.manifest["split"].to_pylist(), plan.settings
    dropped: dict[int, list[str]] = {}  # the tasks that lose so many photographs
    for task, targets in found:
        if task.name == MACRO_AVERAGE:
            raise UserError(f"'{MACRO_AVERAGE}' names the mean over tasks. Give that column of {name} another name.")
        try:
            splits = make_splits(
                task.kind, targets, split, dataset.units, settings.splits, settings.seed, tested_elsewhere
            )
        except CannotSplit as reason:
            plan.warnings.append(f"{name}, {task.name} is skipped: {reason}.")
            continue
        if splits.trains_on_validation:
            plan.warnings.append(
                f"{name}, {task.name}: no training photograph has a label, so the validation split is trained on."
            )
        dropped.setdefault(splits.dropped, []).append(task.name)
        external = _external_targets(plan, task, outside)
        specificity = settings.probe.specificity or (0.85 if dataset.layout == "refuge" else 0.9)
        plan.cohorts.append(Cohort(name, task, targets, splits, specificity, external))
    for count in filter(None, dropped):
        plan.warnings.append(
            f"{name}, {some_of(dropped[count])}: {count} training or validation photographs were dropped, "
            "because a copy or the same patient is held out. The test set is whole."
        )


def _external_targets(plan: Plan, task: Task, outside: dict[str, Dataset]) -> dict[str, Floats]:
    """The task's targets in each external set that has it."""
    external = {}
    for name, dataset in outside.items():
        found = find_task(dataset, task.name)
        matched = matched_targets(task, *found, name) if found else None
        if matched is not None:
            external[name] = matched
        elif found:
            plan.warnings.append(
                f"{name}, {task.name} is skipped: its classes, {some_of(found[0].classes) or 'none'}, "
                f"aren't among those that are trained on, {some_of(task.classes) or 'none'}."
            )
    return external
