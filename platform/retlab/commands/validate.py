"""`retlab validate`: a saved model on new cohorts. Nothing is fitted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from retlab.clinical.assessment import assess, subgroup_warnings
from retlab.clinical.cohorts import labels_in
from retlab.clinical.findings import Findings
from retlab.cluster.connection import Cluster
from retlab.config.common import PrepareSettings
from retlab.config.fit import ValidateSettings
from retlab.config.loading import Overrides, resolve
from retlab.data.dataset import Dataset
from retlab.data.provenance import Provenance
from retlab.data.stored_provenance import provenance_of_model
from retlab.data.tasks import Task
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.evaluation.cautions import audit_warnings, provenance_warnings
from retlab.evaluation.overlap import Overlap, scored_identity
from retlab.evaluation.plan import distinct_names
from retlab.io import workspace
from retlab.io.records import existing_record, read_record
from retlab.io.storage import PathLike
from retlab.models.model import load_model, model_folder, model_identity
from retlab.workflows.datasets import open_data
from retlab.workflows.earlier_jobs import refuse_newer_model
from retlab.workflows.jobs import Job, Summary, run_job
from retlab.workflows.study import NewCohort, StudyResult, answer, as_plan, check_cohorts, publish

SAME_SOURCE = "Those that are left may come from the same source, and then this is no external test."


def validate(
    model: PathLike,
    data: Sequence[PathLike] | PathLike,
    out: PathLike,
    *,
    task: Sequence[str] | str = (),
    encoder: Encoder | PathLike | None = None,
    overrides: Overrides = None,
) -> StudyResult:
    """Test a model on each dataset. `task` names the label, or gives the rule, that matches the model's there."""
    settings, sources, saved = resolve(ValidateSettings, overrides), workspace.sources(data), model_folder(model)
    if not sources:
        raise UserError("Give at least one --data.")
    folder = workspace.output(out, outside=[*sources, saved])
    earlier = existing_record(folder, "validation", {"settings": settings.decisive()})
    loaded = load_model(saved, encoder)
    refuse_newer_model(folder, earlier, loaded)
    with Cluster(settings=settings.cluster) as cluster:
        as_trained = PrepareSettings(**loaded.about["prepare"] | settings.prepare.model_dump(exclude_unset=True))
        datasets = [
            open_data(cluster, source, settings.prepare if read_record(source) else as_trained, earlier)
            for source in sources
        ]
        check_cohorts(datasets, loaded.about["prepare"], settings)
        provenance = provenance_of_model(saved, datasets) | loaded.encoder.provenance
        overlap = Overlap(settings, earlier)
        cohorts = [
            _unseen_cohort(name, dataset, loaded.task, workspace.several(task), provenance, overlap)
            for name, dataset in zip(distinct_names([dataset.name for dataset in datasets]), datasets, strict=True)
        ]
        plan = as_plan(loaded.task, cohorts)

        def work(job: Job) -> Summary:
            assessments = [assess(answer(cluster, loaded, cohort, settings), settings) for cohort in cohorts]
            warnings = [
                *overlap.warnings,
                *([SAME_SOURCE] if overlap.warnings else []),
                *provenance_warnings(plan, "the model", provenance, settings.separate_patient_ids),
                *audit_warnings(plan),
                *subgroup_warnings(assessments, settings.report.draws),
            ]
            return publish(job, Findings(loaded.about, loaded.task, assessments, settings, warnings), saved)

        inputs = {
            "settings": settings.decisive(),
            "model": model_identity(saved),
            "weights": loaded.encoder.fingerprint,
            "task": [cohort.label for cohort in cohorts],
            "data": [dataset.fingerprint for dataset in datasets],
            "scored": list(scored_identity(plan).values()),
        }
        return StudyResult(
            str(folder), **run_job(folder, "validation", inputs, work, tracker=settings.tracking.experiment)
        )


def _unseen_cohort(
    name: str, dataset: Dataset, task: Task, asked: Sequence[str], provenance: Provenance, overlap: Overlap
) -> NewCohort:
    """The labelled photographs, without those of the patients behind the model."""
    label, targets = labels_in(dataset, task, asked)
    labelled = np.flatnonzero(~np.isnan(targets).all(1))
    return NewCohort(name, dataset, label, targets, overlap.unseen(name, dataset, labelled, {"the model": provenance}))
