"""What an evaluation will do, settled before any feature is computed: its tasks, and who trains and tests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from retlab.config.evaluation import EvaluateSettings
from retlab.data.alterations import Shift
from retlab.data.dataset import Dataset
from retlab.data.labels.layouts import LAYOUTS
from retlab.data.read_plan import Indices
from retlab.data.tasks import Task
from retlab.errors import UserError, some_of
from retlab.evaluation.cohorts import Cohort, CohortPlan, by_name, union
from retlab.evaluation.matching import matched_targets
from retlab.evaluation.splits import CannotSplit
from retlab.evaluation.subgroups import require_columns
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


@dataclass
class Plan(CohortPlan):
    """The datasets and cohorts of an evaluation, whether of labels or of masks."""

    settings: EvaluateSettings
    external: list[str] = field(default_factory=list)  # the datasets that are only ever tested
    masks: dict[str, str] = field(default_factory=dict)  # in a segmentation, the fingerprint of each dataset's
    chosen_among: dict[str, int] = field(default_factory=dict)  # for an encoder that these photographs chose

    @classmethod
    def without_cohorts(
        cls, sources: Sequence[Dataset], external: Sequence[Dataset], settings: EvaluateSettings
    ) -> Plan:
        if external and settings.splits.score_on != "test":
            raise UserError("An external set is only ever tested, so --external needs splits.score_on=test.")
        datasets = by_name([*sources, *external])
        return cls(datasets, settings, external=list(datasets)[len(sources) :])

    @property
    def sources(self) -> list[str]:
        """The datasets that are trained on."""
        return [name for name in self.datasets if name not in self.external]

    @property
    def shifts(self) -> list[Shift]:
        asked = self.settings.shift
        return [Shift(kind, strength) for kind in dict.fromkeys(asked.kinds) for strength in sorted({*asked.strengths})]

    def training_rows(self, dataset: str) -> Indices:
        return union(fold.train for cohort in self.cohorts if cohort.dataset == dataset for fold in cohort.splits.folds)

    def cohort_of(self, cell: Cell) -> Cohort:
        cohorts = {(cohort.dataset, cohort.task.name): cohort for cohort in self.cohorts}
        return cohorts[cell.trained_on, cell.task]

    def weights(self, cohorts: Sequence[Cohort]) -> list[float]:
        """Each cohort's weight in their mean, so that no label of a dataset counts twice.

        Tasks on one label, such as `grade>=1` and `grade>=2`, share a weight of 1. A multi-label task has none if
        all its labels are tasks too. Otherwise it stands for those that are.
        """
        single = [self._labels_of(cohort) for cohort in cohorts if cohort.task.kind != "multilabel"]
        joint = [self._labels_of(cohort) for cohort in cohorts if cohort.task.kind == "multilabel"]
        tasks_on_label = Counter(label for labels in single for label in labels)
        counted_joint = [labels for labels in joint if not labels <= tasks_on_label.keys()]

        def weight(cohort: Cohort) -> float:
            labels = self._labels_of(cohort)
            if cohort.task.kind == "multilabel":
                return float(labels in counted_joint)
            is_in_joint_task = any(labels <= several for several in counted_joint)
            return 0 if is_in_joint_task else 1 / tasks_on_label[min(labels)]

        return [weight(cohort) for cohort in cohorts]

    def _labels_of(self, cohort: Cohort) -> set[tuple[str, str]]:
        """The dataset and column of each label that the task reads. A layout may derive several tasks from one."""
        layout = LAYOUTS.get(self.datasets[cohort.dataset].layout)
        fields = {name: rule.field for name, rule in layout.tasks.items()} if layout else {}
        columns = cohort.task.columns or cohort.task.classes  # masks are in no column
        return {(cohort.dataset, fields.get(column, column)) for column in columns}


def make_plan(
    sources: Sequence[Dataset], external: Sequence[Dataset], tasks: Sequence[str], settings: EvaluateSettings
) -> Plan:
    """The plan for labels. With no `tasks`, each dataset brings all of its own."""
    plan = Plan.without_cohorts(sources, external, settings)
    for task in tasks:
        if all(find_task(dataset, task) is None for dataset in sources):
            offered = dict.fromkeys(name for dataset in sources for name in dataset.tasks)
            raise UserError(f"There is no task '{task}'. The tasks are: {some_of(offered, 20) or 'none'}.")
    require_columns(plan.datasets.values(), settings.report.subgroups)

    for name in plan.sources:
        _add_cohorts(plan, name, tasks)
    if not plan.cohorts:
        raise UserError("\n".join(["No task can be evaluated.", *plan.warnings]))
    _check_probabilities(plan)
    for name in plan.external:
        if not len(plan.rows(name)):
            raise UserError(f"The external set {name} shares no task, by name and classes, with the --data sets.")
    plan.warnings += split_warnings(plan)
    return plan


def split_warnings(plan: Plan) -> list[str]:
    """Where a dataset's own split couldn't be used as it stands."""
    warnings = []
    for name in plan.sources:
        splits = {cohort.task.name: cohort.splits for cohort in plan.cohorts if cohort.dataset == name}
        if tasks := [task for task in splits if splits[task].trains_on_validation]:
            warnings.append(
                f"{name}, {some_of(tasks)}: no training photograph has a label, so the validation split is trained on."
            )
        if dropped := {task: splits[task].dropped for task in splits if splits[task].dropped}:
            bound = "up to " if len(set(dropped.values())) > 1 else ""
            warnings.append(
                f"{name}, {some_of(dropped)}: {bound}{max(dropped.values())} training or validation photographs were "
                "dropped, because a copy or the same patient is held out. The test set is whole."
            )
    return warnings


def tasks_by_reason(skipped: Iterable[tuple[str, str]]) -> dict[str, str]:
    """From pairs of a task and the reason why it is skipped, so that each reason is given once."""
    tasks: dict[str, list[str]] = {}
    for task, reason in dict.fromkeys(skipped):
        tasks.setdefault(reason, []).append(task)
    return {reason: some_of(names, 20) for reason, names in tasks.items()}


def _add_cohorts(plan: Plan, name: str, tasks: Sequence[str]) -> None:
    dataset, settings = plan.datasets[name], plan.settings
    if not tasks and not dataset.tasks:
        has_masks = "has_mask" in dataset.manifest.column_names and any(dataset.manifest["has_mask"].to_pylist())
        hint = " Its masks suit --protocol segment." if has_masks else ""
        raise UserError(
            f"{name} has no labels. Give them with `retlab prepare PHOTOS --labels TABLE --out DATASET`.{hint}"
        )
    chosen = [found for task in dict.fromkeys(tasks or dataset.tasks) if (found := find_task(dataset, task))]
    if not chosen:
        plan.warnings.append(f"{name} is skipped: it has none of the chosen tasks.")

    specificity = settings.probe.specificity or (0.85 if dataset.layout == "refuge" else 0.9)
    skipped = []
    for task, targets in chosen:
        if task.name == MACRO_AVERAGE:
            raise UserError(f"'{MACRO_AVERAGE}' names the mean over tasks. Give that column of {name} another name.")
        try:
            splits = plan.split(name, task.kind, targets, plan.external, settings.splits, settings.seed)
        except CannotSplit as reason:
            skipped.append((task.name, str(reason)))
            continue
        plan.cohorts.append(Cohort(name, task, targets, splits, specificity, _external_targets(plan, task)))
    plan.warnings += [f"{name}, {names} is skipped: {why}." for why, names in tasks_by_reason(skipped).items()]


def _external_targets(plan: Plan, task: Task) -> dict[str, Floats]:
    """The task's targets in each external set that has it."""
    external = {}
    for name in plan.external:
        if (found := find_task(plan.datasets[name], task.name)) is None:
            continue
        their_task, their_targets = found
        matched = matched_targets(task, their_task, their_targets, name)
        if matched is None:
            plan.warnings.append(
                f"{name}, {task.name} is skipped: its classes, {some_of(their_task.classes) or 'none'}, "
                f"aren't among those that are trained on, {some_of(task.classes) or 'none'}."
            )
        else:
            external[name] = matched
    return external


def _check_probabilities(plan: Plan) -> None:
    """Refuses the options that need probabilities if every task is a regression, and warns if some are."""
    needs_probabilities = plan.settings.report.vector_scaling or plan.settings.report.abstention
    regressions = [cohort.task.name for cohort in plan.cohorts if cohort.task.kind == "regression"]
    if needs_probabilities and regressions:
        fault = f"Vector scaling and abstention need probabilities, which a regression lacks: {some_of(regressions)}."
        if len(regressions) == len(plan.cohorts):
            raise UserError(f"{fault} They suit binary, multi-class, ordinal and multi-label tasks.")
        plan.warnings.append(fault)
