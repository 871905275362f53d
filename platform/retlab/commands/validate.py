"""`retlab validate`: a saved model on new cohorts. Nothing is fitted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from retlab import workspace
from retlab.config.fit import ValidateSettings
from retlab.config.loading import Overrides, resolve
from retlab.config.settings import PrepareSettings
from retlab.data.copies import as_signatures, copy_pairs
from retlab.data.dataset import Dataset
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.evaluation.cautions import audit_warnings
from retlab.evaluation.plan import distinct_names
from retlab.models.model import HEAD, SEEN, Model, load_model, model_folder
from retlab.records import existing_record, fingerprint, read_record
from retlab.runtime.cluster import Cluster
from retlab.storage import Location, PathLike
from retlab.study.assessment import assess, subgroup_warnings
from retlab.study.cohorts import labels_in
from retlab.study.findings import Findings
from retlab.workflows.datasets import open_data
from retlab.workflows.jobs import Job, Summary, run_job
from retlab.workflows.study import DEVELOPED_ON, NewCohort, StudyResult, answer, as_plan, check_cohorts, publish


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
    with Cluster(settings=settings.cluster) as cluster:
        as_trained = PrepareSettings(**loaded.about["prepare"] | settings.prepare.model_dump(exclude_unset=True))
        datasets = [
            open_data(cluster, source, settings.prepare if read_record(source) else as_trained, earlier)
            for source in sources
        ]
        check_cohorts(datasets, loaded.about["prepare"], settings)
        named = zip(distinct_names([one.name for one in datasets]), datasets, strict=True)
        cohorts = [_unseen(name, dataset, loaded, saved, workspace.several(task)) for name, dataset in named]

        def work(job: Job) -> Summary:
            assessments = [assess(answer(cluster, loaded, cohort, settings), settings) for cohort in cohorts]
            warnings = [*_overlap_warnings(cohorts, saved), *audit_warnings(as_plan(loaded.task, cohorts))]
            warnings += subgroup_warnings(assessments, settings.report.draws)
            return publish(job, Findings(loaded.about, loaded.task, assessments, settings, warnings), saved)

        inputs = {
            "settings": settings.decisive(),
            "model": fingerprint((saved / HEAD).read_bytes()),
            "task": [cohort.label for cohort in cohorts],
            "data": [dataset.fingerprint for dataset in datasets],
        }
        return StudyResult(
            str(folder), **run_job(folder, "validation", inputs, work, tracker=settings.tracking.experiment)
        )


def _unseen(name: str, dataset: Dataset, model: Model, saved: Location, asked: Sequence[str]) -> NewCohort:
    """The labelled photographs, without the model's own and their patients'.

    The model's folder knows exact copies. Resized ones are known from a file beside it, which isn't for publishing.
    """
    label, targets = labels_in(dataset, model.task, asked)
    own = (saved / SEEN).read_json() if (saved / SEEN).is_file() else []
    seen = np.isin(dataset.manifest["fingerprint"].to_pylist(), own)
    if (signatures := saved.parent / DEVELOPED_ON).is_file() and own:
        pairs = copy_pairs(dataset.signatures(), as_signatures(signatures.read_table()["signature"].to_pylist()))
        seen[[row for row, _ in pairs]] = True
    rows = np.flatnonzero(~np.isnan(targets).all(1) & ~np.isin(dataset.units, dataset.units[seen]))
    if not len(rows):
        raise UserError(f"The model was developed on all the labelled patients of {name}, so they can't test it.")
    return NewCohort(name, dataset, label, targets, rows)


def _overlap_warnings(cohorts: list[NewCohort], saved: Location) -> list[str]:
    if not (saved / SEEN).is_file():
        return [
            "This model doesn't list the photographs that it was fitted on. If any are here, the scores are too high."
        ]
    left_out = {one.name: int(np.sum(~np.isnan(one.targets).all(1))) - len(one.rows) for one in cohorts}
    return [
        f"{count} photographs of {name} are left out, since the model was developed on them or on their patient. "
        "The rest may come from the same source, and then this is no external test."
        for name, count in left_out.items()
        if count
    ]
