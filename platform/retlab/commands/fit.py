"""`retlab fit`: from a dataset and a task to one model and one report."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterator, Sequence

from retlab.clinical.cohorts import Labels, labels_in
from retlab.clinical.covariates import covariate_features
from retlab.cluster.connection import Cluster
from retlab.config.evaluation import SplitSettings
from retlab.config.fit import FitSettings
from retlab.config.loading import Overrides, resolve
from retlab.data.dataset import Dataset
from retlab.data.selection import Selection, rows_in, select_without
from retlab.data.tasks import Task
from retlab.encoders.loading import encoders_in_files
from retlab.errors import UserError, some_of
from retlab.evaluation.cohorts import Cohort, by_name
from retlab.evaluation.overlap import leave_out_seen, scored_identity
from retlab.evaluation.splits import CannotSplit
from retlab.evaluation.task_rules import find_task, graders_targets
from retlab.io import migrations, workspace
from retlab.io.records import existing_record
from retlab.io.storage import PathLike
from retlab.stats.bootstrap import Floats
from retlab.workflows.datasets import open_data
from retlab.workflows.features import EncoderLike
from retlab.workflows.fit_encoders import default_vits, named_candidates, view_candidates
from retlab.workflows.fitting import fit_model
from retlab.workflows.jobs import Job, Summary, run_job
from retlab.workflows.study import StudyPlan, StudyResult


def fit(
    data: PathLike,
    task: str | None = None,
    out: PathLike | None = None,
    *,
    encoder: Sequence[EncoderLike] | EncoderLike = (),
    external: Sequence[PathLike] | PathLike = (),
    external_task: Sequence[str] | str = (),
    covariate: Sequence[str] | str = (),
    name: str | None = None,
    overrides: Overrides = None,
) -> StudyResult:
    """Choose, fit, calibrate and test one model. The same call again resumes, or returns if it has finished.

    `task` may be left out where the dataset has only one. `external_task` names its match in the external sets.
    Each `covariate` is a column to compare the photograph with, and `name` is what the report calls the outcome.
    """
    if out is None:
        raise UserError("Give `out`, the folder to write.")
    settings, sources = resolve(FitSettings, overrides), [workspace.source(data), *workspace.sources(external)]
    covariates, name = list(dict.fromkeys(workspace.several(covariate))), " ".join((name or "").split()) or None
    folder = workspace.output(out, outside=sources)
    earlier = existing_record(folder, "fit", {"settings": settings.decisive()})
    encoders = dict.fromkeys(workspace.several(encoder))
    named = [candidate for given in encoders for candidate in named_candidates(given, settings)]
    needs_views = not named and not migrations.keeps_its_photographs(earlier)
    stored_views = encoders_in_files([settings.views.encoder, settings.views.lesions]) if needs_views else []
    with Cluster(settings=settings.cluster) as cluster:
        datasets = [open_data(cluster, source, settings.prepare, earlier) for source in sources]
        migrations.refuse_other_classes(folder, earlier, datasets)
        plan = _plan(datasets, task, workspace.several(external_task), settings)
        leave_out_seen(plan, [*dict.fromkeys(candidate.source for candidate in named), *stored_views], earlier)
        (cohort,) = plan.cohorts
        if covariates:  # so that a mistake is refused before any work
            covariate_features(datasets[0], cohort.task, covariates, plan.rows(cohort.dataset))
        vits = [] if named or (earlier and earlier.complete) else default_vits(settings)

        def work(job: Job) -> Summary:
            candidates = named or view_candidates(cluster, vits, _untested(plan), settings)
            with _refusing_too_few(cohort.task, cohort.dataset):
                return fit_model(cluster, job, plan, candidates, settings, covariates, name)

        inputs = {
            "settings": settings.decisive(),
            "task": [labels.name for labels in plan.labels.values()],
            "encoders": [candidate.source.fingerprint for candidate in named],
            "weights": [view.fingerprint for view in stored_views],
            "data": [dataset.fingerprint for dataset in datasets],
            "scored": list(scored_identity(plan).values()),
            "covariates": covariates,
            "name": name,
        }
        summary = run_job(folder, "fit", inputs, work, tracker=settings.tracking.experiment)
    return StudyResult(str(folder), **summary)


def _plan(
    datasets: list[Dataset], asked: str | None, external_tasks: Sequence[str], settings: FitSettings
) -> StudyPlan:
    """The first dataset develops the model, and the others are external."""
    plan = StudyPlan(by_name(datasets), settings)
    own, *external = plan.datasets
    task, targets = _chosen_task(datasets[0], asked)
    if task.kind not in ("binary", "multilabel") and (settings.threshold.sensitivity or settings.threshold.specificity):
        raise UserError(f"{task} has no threshold. A rule makes two classes of it, as in --task '{task.name}>=2'.")
    if external_tasks and not external:
        raise UserError("--external-task names a label of an external set. Add --external.")
    plan.check(datasets[0].record.inputs["settings"]["crop_to_field"])
    plan.labels[own] = Labels(task.name, targets, graders_targets(datasets[0], task.name))
    plan.labels |= {name: labels_in(plan.datasets[name], task, external_tasks) for name in external}
    with _refusing_too_few(task, own):
        splits = plan.split(
            own, task.kind, targets, external, SplitSettings(folds=settings.choose.folds), settings.seed
        )
    if splits.dropped:
        plan.warnings.append(
            f"{splits.dropped} photographs were not developed on, since a copy or their patient is tested."
        )
    plan.cohorts.append(
        Cohort(own, task, targets, splits, external={name: plan.labels[name].targets for name in external})
    )
    return plan


def _chosen_task(dataset: Dataset, asked: str | None) -> tuple[Task, Floats]:
    offered = some_of(dataset.tasks, 20) or "none"
    if not asked and not dataset.tasks:
        raise UserError(
            f"{dataset.name} has no labels. Give them with `retlab prepare PHOTOS --labels TABLE --out DATASET`."
        )
    if not asked and len(dataset.tasks) > 1:
        raise UserError(f"{dataset.name} has several tasks. Choose one with --task: {offered}.")
    asked = asked or next(iter(dataset.tasks))
    if found := find_task(dataset, asked):
        return found
    close = "".join(f" Did you mean '{name}'?" for name in difflib.get_close_matches(asked.lower(), dataset.tasks, 1))
    raise UserError(f"There is no task '{asked}'. The tasks are: {offered}.{close}")


def _untested(plan: StudyPlan) -> Selection:
    """The photographs from which views may be learnt: those of no patient in a test split or an external cohort."""
    (cohort,) = plan.cohorts
    own = plan.datasets[cohort.dataset]
    held_out = [rows_in(own, "test"), *((plan.datasets[name], cohort.tested_rows(name)) for name in cohort.external)]
    return select_without([own], held_out, plan.settings.separate_patient_ids)


@contextlib.contextmanager
def _refusing_too_few(task: Task, dataset: str) -> Iterator[None]:
    try:
        yield
    except CannotSplit as reason:
        raise UserError(f"No model can be fitted for {task.name} on {dataset}: {reason}.") from None
