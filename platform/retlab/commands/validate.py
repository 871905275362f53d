"""`retlab validate`: a saved model on new cohorts. The model itself is never changed."""

from __future__ import annotations

from collections.abc import Sequence

from retlab.clinical.assessment import assess, subgroup_warnings
from retlab.clinical.cohorts import labels_in
from retlab.clinical.findings import StudyFindings
from retlab.clinical.recalibration import recalibrate_on, require_enough_cases
from retlab.cluster.connection import Cluster
from retlab.config.fit import ValidateSettings
from retlab.config.loading import Overrides, resolve
from retlab.data.provenance import Provenance, describe_photographs, provenance_of_model, record_training
from retlab.data.tasks import Task
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.evaluation.cohorts import NO_ROWS, Cohort, by_name, labelled_rows
from retlab.evaluation.overlap import Overlap, scored_identity
from retlab.evaluation.splits import Fold, Splits
from retlab.io import migrations, workspace
from retlab.io.records import existing_record, read_record
from retlab.io.storage import PathLike
from retlab.models.folders import model_folder, model_identity
from retlab.models.loading import load_classifier
from retlab.models.writing import write_model
from retlab.workflows.datasets import open_data
from retlab.workflows.jobs import Job, Summary, run_job
from retlab.workflows.study import MODEL, StudyPlan, StudyResult, publish, score_external

SAME_SOURCE = "Those that are left may come from the same source, and then this is no external test."


def validate(
    model: PathLike,
    data: Sequence[PathLike] | PathLike,
    out: PathLike,
    *,
    task: Sequence[str] | str = (),
    encoder: Encoder | PathLike | None = None,
    recalibrate: bool = False,
    overrides: Overrides = None,
) -> StudyResult:
    """Test a model on each dataset. `task` names the label, or gives the rule, that matches the model's there.

    `recalibrate` also writes a copy of the model, with its calibration and threshold from the one dataset.
    """
    settings, sources, saved = resolve(ValidateSettings, overrides), workspace.sources(data), model_folder(model)
    if not sources:
        raise UserError("Give at least one --data.")
    if recalibrate and len(sources) > 1:
        raise UserError("--recalibrate makes a model for one site, so give it one --data.")
    folder = workspace.output(out, outside=[*sources, saved])
    earlier = existing_record(folder, "validation", {"settings": settings.decisive()})
    loaded = load_classifier(saved, encoder)
    migrations.refuse_refitted_model(folder, earlier, saved)
    as_trained = loaded.manifest.prepare.model_copy(update=settings.prepare.model_dump(exclude_unset=True))
    with Cluster(settings=settings.cluster) as cluster:
        datasets = [
            open_data(cluster, source, settings.prepare if read_record(source) else as_trained, earlier)
            for source in sources
        ]
        plan = StudyPlan(by_name(datasets), settings)
        plan.check(loaded.manifest.prepare.crop_to_field)
        provenance = provenance_of_model(saved, datasets) | loaded.encoder.provenance
        _add_cohorts(plan, loaded.task, workspace.several(task), provenance, Overlap(settings, earlier))
        if recalibrate:
            require_enough_cases(plan.cohorts[0], datasets[0])

        def work(job: Job) -> Summary:
            cohorts = [score_external(cluster, loaded, plan, name) for name in plan.datasets]
            site_manifest = None
            if recalibrate:
                site_model, site = recalibrate_on(cohorts[0], loaded, settings.seed)
                described = describe_photographs(site.dataset).take(site.rows)
                write_model(folder / MODEL, site_model, record_training(folder, described, provenance, labelled=True))
                cohorts, site_manifest = [*cohorts, site], site_model.manifest
            assessments = [assess(cohort, settings) for cohort in cohorts]
            warnings = plan.cautions("the model", provenance) + subgroup_warnings(assessments, settings.report.draws)
            findings = StudyFindings(loaded.manifest, assessments, settings, warnings, site_model=site_manifest)
            return publish(job, findings, folder / MODEL if recalibrate else saved)

        inputs = {
            "settings": settings.decisive(),
            "model": model_identity(saved),
            "weights": loaded.encoder.fingerprint,
            "task": [labels.name for labels in plan.labels.values()],
            "data": [dataset.fingerprint for dataset in datasets],
            "scored": list(scored_identity(plan).values()),
            "recalibrate": recalibrate or None,
        }
        summary = run_job(folder, "validation", inputs, work, tracker=settings.tracking.experiment)
    return StudyResult(str(folder), **summary)


def _add_cohorts(plan: StudyPlan, task: Task, asked: Sequence[str], provenance: Provenance, overlap: Overlap) -> None:
    """Each dataset's labelled photographs are tested, apart from those of the patients behind the model."""
    for name, dataset in plan.datasets.items():
        plan.labels[name] = labels = labels_in(dataset, task, asked)
        unseen = overlap.unseen(name, dataset, labelled_rows(labels.targets), {"the model": provenance})
        only_tested = Splits([Fold(NO_ROWS, NO_ROWS, unseen)], official=True, dropped=0)
        plan.cohorts.append(Cohort(name, task, labels.targets, only_tested))
    if overlap.warnings:
        plan.warnings += [*overlap.warnings, SAME_SOURCE]
