"""The cohorts of a segmentation. Each class of mask is a task, and a dataset's classes share their folds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from retlab.config.evaluation import EvaluateSettings, SegmentSettings
from retlab.data.annotations import ALWAYS_IN_VIEW, Annotations
from retlab.data.dataset import Dataset
from retlab.data.masks.classes import ANATOMY_WORDS, DISC, LESION_WORDS, LESIONS, SECOND_OBSERVER, VESSELS
from retlab.data.tasks import Task
from retlab.errors import UserError, some_of
from retlab.evaluation.cohorts import Cohort
from retlab.evaluation.plan import MACRO_AVERAGE, Plan, split_warnings
from retlab.evaluation.splits import CannotSplit
from retlab.io.records import fingerprint

MISSING_MASKS = "--set segment.missing_masks"
ALL_CLASSES = "masks"  # the task of a head, which learns all of a dataset's classes at once


def plan_masks(
    sources: Sequence[Dataset], external: Sequence[Dataset], tasks: Sequence[str], settings: EvaluateSettings
) -> Plan:
    """The plan for masks. A cohort's target says whether each photograph has its class, and is NaN where unknown."""
    plan = Plan.without_cohorts(sources, external, settings)
    _refuse_options_for_labels(settings)
    annotations = {name: _annotations_of(name, dataset) for name, dataset in plan.datasets.items()}
    offered = list(dict.fromkeys(marked for name in plan.sources for marked in annotations[name].present))
    if unknown := [task for task in tasks if task not in offered]:
        raise UserError(f"The masks mark no '{unknown[0]}'. Give --task one of: {some_of(offered, 20)}.")
    for name, dataset in plan.datasets.items():
        used = [marked for marked in annotations[name].present if marked in (tasks or offered)]
        annotations[name], notes = settle_missing_masks(annotations[name], used, name, dataset.layout, settings.segment)
        plan.masks[name] = annotations[name].fingerprint
        plan.warnings += notes

    for name in plan.sources:
        _add_cohorts(plan, name, annotations, tasks)
    if not plan.cohorts:
        raise UserError("\n".join(["No masks can be evaluated.", *plan.warnings]))
    for name in plan.external:
        if not len(plan.rows(name)):
            raise UserError(
                f"The masks of {name} mark {some_of(annotations[name].present)}, and those of --data "
                f"{some_of(offered)}. A folder of masks that is called `vessels`, say, gives them that name."
            )
    plan.warnings += split_warnings(plan)
    return plan


def joint_cohort(plan: Plan, dataset: str) -> Cohort:
    """A dataset's classes as one multi-label task."""
    cohorts = [cohort for cohort in plan.cohorts if cohort.dataset == dataset]
    task = Task(ALL_CLASSES, "multilabel", (), classes=tuple(cohort.task.name for cohort in cohorts))
    external = {}
    for name in plan.external:
        if any(name in cohort.external for cohort in cohorts):
            unknown = np.full((len(plan.datasets[name].manifest), 1), np.nan)
            external[name] = np.hstack([cohort.external.get(name, unknown) for cohort in cohorts])
    return replace(cohorts[0], task=task, targets=np.hstack([cohort.targets for cohort in cohorts]), external=external)


def _refuse_options_for_labels(settings: EvaluateSettings) -> None:
    options = {
        "report.subgroups": settings.report.subgroups,
        "report.vector_scaling": settings.report.vector_scaling,
        "report.abstention": settings.report.abstention,
        "shift.kinds": settings.shift.kinds,
    }
    for key, value in options.items():
        if value:
            raise UserError(f"{key} is for the protocols that predict labels, and not for segment. Leave it unset.")


def _annotations_of(name: str, dataset: Dataset) -> Annotations:
    annotations = Annotations.of(dataset)
    if not annotations.present:
        hint = " Its labels suit probe, few-shot, knn, attentive and finetune." if dataset.tasks else ""
        raise UserError(f"{name} has no masks to segment. Give them with `retlab prepare PHOTOS --masks FOLDER`.{hint}")
    return annotations


def _add_cohorts(plan: Plan, name: str, annotations: Mapping[str, Annotations], tasks: Sequence[str]) -> None:
    present, settings = annotations[name].present, plan.settings
    set_aside = set() if tasks else _set_aside(set(present))
    classes = [marked for marked in present if marked in (tasks or present) and marked not in set_aside]
    if set_aside:
        listed = some_of(sorted(set_aside))
        plan.warnings.append(f"{name} also has masks of: {listed}. They are left out, unless --task names them.")
    if not classes:
        plan.warnings.append(f"{name} is skipped: its masks mark none of the chosen classes.")
        return
    if MACRO_AVERAGE in classes:
        raise UserError(f"'{MACRO_AVERAGE}' names the mean over classes. Give those masks of {name} another name.")
    try:
        targets = np.column_stack([present[marked] for marked in classes])
        splits = plan.split(name, "multilabel", targets, plan.external, settings.splits, settings.seed, False)
    except CannotSplit as reason:
        plan.warnings.append(f"{name} is skipped: {reason}.")
        return

    for marked in classes:
        having = [other for other in plan.external if marked in annotations[other].present]
        external = {other: annotations[other].present[marked][:, None] for other in having}
        task = Task(marked, "multilabel", (), classes=(marked,))
        plan.cohorts.append(Cohort(name, task, present[marked][:, None], splits, external=external))
    for part, rows_by_fold, effect in (
        ("training", [fold.train for fold in splits.folds], "it can't be learnt"),
        ("validation", [fold.val for fold in splits.folds], "its threshold is a probability of 0.5"),
    ):
        if lacking := [marked for marked in classes if not all(1 in present[marked][rows] for rows in rows_by_fold)]:
            plan.warnings.append(f"{name}: a {part} part has no photograph with {' or '.join(lacking)}, so {effect}.")


def _set_aside(classes: set[str]) -> set[str]:
    """The classes that are only trained on request: the disc beside lesions, and a second observer's vessels."""
    unwanted = {DISC} if classes & set(LESIONS) else set()
    if VESSELS in classes:
        unwanted.add(SECOND_OBSERVER)
    return classes & unwanted


def settle_missing_masks(
    annotations: Annotations, classes: Sequence[str], dataset: str, layout: str, settings: SegmentSettings
) -> tuple[Annotations, list[str]]:
    """The annotations with a 0 where a missing mask means "none", and a sentence for each class that lacks some."""
    present, identity, notes = dict(annotations.present), annotations.fingerprint, []
    for name in classes:
        missing = annotations.without_mask(name)
        if not missing.any():
            continue
        fact = f"{dataset}: {missing.sum()} of {annotations.has_mask.sum()} outlined photographs have no mask of {name}"
        meaning = _meaning_of_no_file(name, (present[name] == 0).any(), layout, settings.missing_masks)
        if meaning == "empty":
            present[name] = np.where(missing, 0, present[name])
            notes.append(f"{fact}, and count as having none. If nobody looked, add {MISSING_MASKS}=unknown.")
        elif meaning == "unknown":
            notes.append(f"{fact}. They are neither trained on nor scored for it.")
            identity = identity if name in ALWAYS_IN_VIEW else fingerprint([identity, name])
        else:
            raise UserError(
                f"{fact}. If they show none, add {MISSING_MASKS}=empty. "
                f"If they weren't outlined, add {MISSING_MASKS}=unknown."
            )
    return replace(annotations, present=present, fingerprint=identity), notes


def _meaning_of_no_file(name: str, has_empty_masks: bool, layout: str, asked: str) -> str | None:
    """Every eye has its anatomy. A lesion that is absent has no file, unless the set saves empty masks for that."""
    is_lesion = bool(LESION_WORDS.search(name))
    if ANATOMY_WORDS.search(name) and not is_lesion:
        return "unknown"
    if asked != "auto":
        return asked
    if has_empty_masks and layout != "idrid-lesions":
        return "unknown"
    return "empty" if is_lesion else None
