"""`retlab fit`: from a dataset and a task to one model and one report."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

import numpy as np

from retlab.clinical.cohorts import labels_in
from retlab.cluster.connection import Cluster
from retlab.config.fit import FitSettings
from retlab.config.loading import Overrides, resolve
from retlab.data.dataset import Dataset
from retlab.encoders.loading import encoders_in_files
from retlab.errors import UserError, some_of
from retlab.evaluation.overlap import Overlap, provenances_of, scored_identity
from retlab.evaluation.plan import distinct_names
from retlab.evaluation.task_rules import find_task
from retlab.io import workspace
from retlab.io.migrations import refuse_other_classes
from retlab.io.records import existing_record
from retlab.io.storage import PathLike
from retlab.workflows.datasets import open_data
from retlab.workflows.features import EncoderLike
from retlab.workflows.fit_encoders import default_vits, named_candidates, view_candidates
from retlab.workflows.fitting import Design, fit_model
from retlab.workflows.jobs import Job, Summary, run_job
from retlab.workflows.study import NewCohort, StudyResult, check_cohorts


def fit(
    data: PathLike,
    task: str | None = None,
    out: PathLike | None = None,
    *,
    encoder: Sequence[EncoderLike] | EncoderLike = (),
    external: Sequence[PathLike] | PathLike = (),
    external_task: Sequence[str] | str = (),
    overrides: Overrides = None,
) -> StudyResult:
    """Choose, fit, calibrate and test one model. The same call again resumes, or returns if it has finished.

    `task` may be left out where the dataset has only one. `external_task` names its match in the external sets.
    """
    if out is None:
        raise UserError("Give `out`, the folder to write.")
    settings, sources = resolve(FitSettings, overrides), [workspace.source(data), *workspace.sources(external)]
    folder = workspace.output(out, outside=sources)
    earlier = existing_record(folder, "fit", {"settings": settings.decisive()})
    given = dict.fromkeys(workspace.several(encoder))
    named = [candidate for name in given for candidate in named_candidates(name, settings)]
    overlap = Overlap(settings, earlier)
    stored_views = (
        [] if named or overlap.is_settled else encoders_in_files([settings.views.encoder, settings.views.lesions])
    )
    starts = [*dict.fromkeys(candidate.source for candidate in named), *stored_views]
    with Cluster(settings=settings.cluster) as cluster:
        datasets = [open_data(cluster, source, settings.prepare, earlier) for source in sources]
        refuse_other_classes(folder, earlier, datasets)
        design = _design(datasets, task, workspace.several(external_task), settings)
        design = design.without_seen(provenances_of(starts), overlap)
        vits = [] if named or (earlier and earlier.complete) else default_vits(settings)

        def work(job: Job) -> Summary:
            candidates = named or view_candidates(cluster, vits, design.untested(settings), settings)
            return fit_model(cluster, job, design, candidates, settings)

        inputs = {
            "settings": settings.decisive(),
            "task": [design.task.name, *(cohort.label for cohort in design.external)],
            "encoders": [candidate.source.fingerprint for candidate in named],
            "weights": [view.fingerprint for view in stored_views],
            "data": [dataset.fingerprint for dataset in datasets],
            "scored": list(scored_identity(design.as_plan()).values()),
        }
        summary = run_job(folder, "fit", inputs, work, tracker=settings.tracking.experiment)
    return StudyResult(str(folder), **summary)


def _design(datasets: list[Dataset], asked: str | None, external_tasks: Sequence[str], settings: FitSettings) -> Design:
    dataset, names = datasets[0], distinct_names([one.name for one in datasets])
    if not dataset.tasks and not asked:
        raise UserError(
            f"{names[0]} has no labels. Give them with `retlab prepare PHOTOS --labels TABLE --out DATASET`."
        )
    if not asked and len(dataset.tasks) > 1:
        raise UserError(f"{names[0]} has several tasks. Choose one with --task: {some_of(dataset.tasks, 20)}.")
    if (found := find_task(dataset, asked := asked or next(iter(dataset.tasks)))) is None:
        close = "".join(f" Did you mean '{one}'?" for one in difflib.get_close_matches(asked.lower(), dataset.tasks, 1))
        raise UserError(f"There is no task '{asked}'. The tasks are: {some_of(dataset.tasks, 20) or 'none'}.{close}")
    task, targets = found
    if task.kind not in ("binary", "multilabel") and (settings.threshold.sensitivity or settings.threshold.specificity):
        raise UserError(f"{task} has no threshold. A rule makes two classes of it, as in --task '{task.name}>=2'.")
    if external_tasks and len(datasets) == 1:
        raise UserError("--external-task names a label of an external set. Add --external.")
    check_cohorts(datasets, dataset.record.inputs["settings"], settings)
    labels = [(task.name, targets), *(labels_in(other, task, external_tasks) for other in datasets[1:])]
    own, *external = (
        NewCohort(name, one, label, known, np.flatnonzero(~np.isnan(known).all(1)))
        for name, one, (label, known) in zip(names, datasets, labels, strict=True)
    )
    return Design.of(task, own, external, settings)
