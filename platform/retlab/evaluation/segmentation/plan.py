"""What a segmentation will do: its classes, its canvas, and who trains and tests. Each class is a task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from retlab.config.evaluation import EvaluateSettings
from retlab.data.annotations import Annotations, read_annotated
from retlab.data.copies import copy_pairs
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.mask_classes import DISC, LESIONS, SECOND_OBSERVER, VESSELS
from retlab.data.tasks import Task
from retlab.errors import UserError, some_of
from retlab.evaluation.mask_heads.canvas import Canvas
from retlab.evaluation.plan import MACRO_AVERAGE, Cohort, Plan, distinct_names
from retlab.evaluation.segmentation.missing_masks import settle_missing_masks
from retlab.evaluation.splits import CannotSplit, make_splits
from retlab.stats.bootstrap import Floats

MEASURED = 32  # photographs, for the size of the canvas


@dataclass
class SegmentationPlan(Plan):
    """One head learns all of a dataset's classes, so their cohorts share its folds."""

    joint: dict[str, Cohort] = field(default_factory=dict)  # by dataset: its classes as one multi-label task
    canvases: dict[str, Canvas] = field(default_factory=dict)
    masks: dict[str, str] = field(default_factory=dict)  # each dataset's fingerprint of them


def plan_segmentation(
    sources: Sequence[Dataset], external: Sequence[Dataset], tasks: Sequence[str], settings: EvaluateSettings
) -> SegmentationPlan:
    names = distinct_names([dataset.name for dataset in (*sources, *external)])
    plan = SegmentationPlan(dict(zip(names, (*sources, *external), strict=True)), settings)
    if external and settings.splits.score_on != "test":
        raise UserError("An external set is only ever tested, so --external needs splits.score_on=test.")
    for_labels = {
        f"report.{key}": getattr(settings.report, key) for key in ("subgroups", "vector_scaling", "abstention")
    }
    if asked := [key for key, value in (for_labels | {"shift.kinds": settings.shift.kinds}).items() if value]:
        raise UserError(f"{asked[0]} is for the protocols that predict labels, and not for segment. Leave it unset.")
    annotations = {name: Annotations.of(dataset) for name, dataset in plan.datasets.items()}
    for name, found in annotations.items():
        if not found.present:
            suited = " Its labels suit probe, few-shot, knn, attentive and finetune." * bool(plan.datasets[name].tasks)
            raise UserError(
                f"{name} has no masks to segment. Give them with `retlab prepare PHOTOS --masks FOLDER`.{suited}"
            )
    inside = names[: len(sources)]
    offered = list(dict.fromkeys(one for name in inside for one in annotations[name].present))
    if unknown := [task for task in tasks if task not in offered]:
        raise UserError(f"The masks mark no '{unknown[0]}'. Give --task one of: {some_of(offered, 20)}.")
    for name, found in annotations.items():
        used = [marked for marked in found.present if marked in (tasks or offered)]
        annotations[name], notes = settle_missing_masks(found, used, name, plan.datasets[name].layout, settings.segment)
        plan.masks[name] = annotations[name].fingerprint
        plan.warnings += notes
    outside = {name: annotations[name] for name in names[len(sources) :]}
    for name in inside:
        _add_dataset(plan, name, annotations[name], tasks, outside)
    if not plan.cohorts:
        raise UserError("\n".join(["No masks can be evaluated.", *plan.warnings]))
    for name in outside:
        if not len(plan.rows(name)):
            raise UserError(
                f"The masks of {name} mark {some_of(outside[name].present)}, and those of --data {some_of(offered)}. "
                "A folder of masks that is called `vessels`, say, gives them that name."
            )
    return plan


def _add_dataset(
    plan: SegmentationPlan, name: str, found: Annotations, tasks: Sequence[str], outside: dict[str, Annotations]
) -> None:
    dataset, settings = plan.datasets[name], plan.settings
    aside = {DISC} if found.present.keys() & LESIONS else set()
    aside |= {SECOND_OBSERVER} if VESSELS in found.present else set()
    classes = tuple(one for one in found.present if (one in tasks if tasks else one not in aside))
    if not tasks and (left := sorted(found.present.keys() & aside)):
        plan.warnings.append(f"{name} also has masks of: {some_of(left)}. They are left out, unless --task names them.")
    if not classes:
        plan.warnings.append(f"{name} is skipped: its masks mark none of the chosen classes.")
        return
    if MACRO_AVERAGE in classes:
        raise UserError(f"'{MACRO_AVERAGE}' names the mean over classes. Give those masks of {name} another name.")
    targets, tested_elsewhere = _targets(found, classes), np.zeros(len(dataset.manifest), bool)
    for other in outside:
        tested_elsewhere[[row for row, _ in copy_pairs(dataset.signatures(), plan.datasets[other].signatures())]] = True
    split = dataset.manifest["split"].to_pylist()
    try:
        splits = make_splits(
            "multilabel", targets, split, dataset.units, settings.splits, settings.seed, tested_elsewhere, False
        )
    except CannotSplit as reason:
        plan.warnings.append(f"{name} is skipped: {reason}.")
        return
    if splits.dropped:
        plan.warnings.append(
            f"{name}: {splits.dropped} training or validation photographs were dropped, "
            "because a copy or the same patient is held out. The test set is whole."
        )
    external = {key: _targets(other, classes) for key, other in outside.items() if other.present.keys() & classes}
    joint = plan.joint[name] = Cohort(
        name, Task("masks", "multilabel", (), classes=classes), targets, splits, 0, external
    )
    for place, one in enumerate(classes):
        for part, fault in (("train", "training"), ("val", "validation")):
            if not all((targets[getattr(fold, part), place] == 1).any() for fold in splits.folds):
                effect = "it can't be learnt" if part == "train" else "its threshold is a probability of 0.5"
                plan.warnings.append(f"{name}: a {fault} part has no photograph with {one}, so {effect}.")
        own = {key: theirs[:, [place]] for key, theirs in external.items() if one in outside[key].present}
        task = Task(one, "multilabel", (), classes=(one,))
        plan.cohorts.append(replace(joint, task=task, targets=targets[:, [place]], external=own))
    corpus, rows = Corpus.of([dataset]), plan.training_rows(name)
    fields = [read_annotated(corpus, row, ())[1] for row in rows[:: 1 + len(rows) // MEASURED]]
    plan.canvases[name] = Canvas.around(fields, settings.segment.field_width)


def _targets(found: Annotations, classes: Sequence[str]) -> Floats:
    unknown = np.full_like(next(iter(found.present.values())), np.nan)
    return np.column_stack([found.present.get(name, unknown) for name in classes])
