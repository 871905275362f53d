"""What `fit` and `validate` share: the plan, a model's answers on a new cohort, and publishing the findings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from retlab import tracking
from retlab.clinical.assessment import DIFFERENCE, Assessment
from retlab.clinical.cohorts import EXTERNAL, Labels, ScoredCohort
from retlab.clinical.development import COMBINED, COVARIATES
from retlab.clinical.findings import StudyFindings
from retlab.clinical.outcomes import as_reported
from retlab.cluster.connection import Cluster
from retlab.cluster.mapping import map_calls
from retlab.cluster.placement import Workload
from retlab.config.fit import ValidateSettings
from retlab.config.loading import to_yaml
from retlab.data.corpus import Corpus
from retlab.data.photographs import decode_stored
from retlab.data.provenance import Provenance
from retlab.data.quality import Quality, measure_quality
from retlab.errors import UserError
from retlab.evaluation.cautions import audit_warnings, provenance_warnings
from retlab.evaluation.cohorts import CohortPlan
from retlab.evaluation.subgroups import require_columns
from retlab.io.records import flatten
from retlab.io.storage import Location
from retlab.models.model import Model
from retlab.reports.model_card import write_card
from retlab.reports.spreadsheet import without_nan, write_rows
from retlab.reports.study_methods import methods
from retlab.reports.study_report import study_report
from retlab.reports.study_tables import all_tables
from retlab.reports.study_text import summary_lines
from retlab.reports.terminal import progress_bar, warn
from retlab.stats.metrics import PRIMARY
from retlab.workflows.feature_precision import quickest_precision
from retlab.workflows.features import features_of
from retlab.workflows.jobs import Job, Summary
from retlab.workflows.result_tracking import LoggedResult, track_results

MODEL, REPORT = "model", "report.html"
ROWS_PER_TASK = 64


@dataclass(frozen=True)
class StudyResult:
    """What `fit` and `validate` return. `summary.json` holds the same, apart from `out`."""

    out: str
    model: str
    answer: str
    cohorts: list[dict[str, Any]]  # each one's main figures by photograph, and what held
    warnings: list[str]
    mlflow_run_id: str

    def __str__(self) -> str:
        ending = f"Model:  {self.model}\nReport: {self.out}/{REPORT}\nretlab is for research, not for diagnosis."
        return f"{self.answer}\n\n{ending}"


@dataclass
class StudyPlan(CohortPlan):
    """`fit` has one cohort, with its external sets. `validate` has one for each dataset, which is only tested."""

    settings: ValidateSettings
    labels: dict[str, Labels] = field(default_factory=dict)  # by dataset

    def check(self, crop_to_field: bool) -> None:
        """`crop_to_field` is how the model's photographs were prepared."""
        for dataset in self.datasets.values():
            if dataset.record.inputs["settings"]["crop_to_field"] != crop_to_field:
                raise UserError(
                    f"{dataset.name} and the model's data differ in crop_to_field. "
                    f"Prepare it with --set crop_to_field={str(crop_to_field).lower()}."
                )
        require_columns(self.datasets.values(), self.settings.report.subgroups or ())

    def cautions(self, who: str, provenance: Provenance) -> list[str]:
        """Who was left out, what the encoder or model may have seen, and what the audits found."""
        exposure = provenance_warnings(self, who, provenance, self.settings.separate_patient_ids)
        return [*self.warnings, *exposure, *audit_warnings(self)]


def score_external(cluster: Cluster, model: Model, plan: StudyPlan, name: str) -> ScoredCohort:
    """The model's answers on a dataset that nothing was fitted on."""
    manifest, dataset, how = model.manifest, plan.datasets[name], plan.settings.features
    rows = plan.rows(name, tested_only=True)
    corpus = Corpus.of([dataset]).take(rows)
    precision = manifest.encoder.precision
    if "precision" in how.model_fields_set:
        precision = quickest_precision(cluster, model.encoder, how.device, how.precision)
    features = features_of(cluster, model.encoder, corpus, how.device, precision)
    features = model.encoder.project(features) if model.projected else features
    return ScoredCohort(
        name=name,
        role=EXTERNAL,
        dataset=dataset,
        task=as_reported(model.task, manifest.outcome),
        labels=plan.labels[name],
        rows=rows,
        logits=model.head.logits(features) / manifest.temperature,
        thresholds=model.thresholds / manifest.temperature,
        quality=quality_of(cluster, corpus),
        distances=model.familiarity.distance(features),
    )


def quality_of(cluster: Cluster, corpus: Corpus) -> list[Quality]:
    stored = np.lexsort([corpus.row, corpus.shard, corpus.source])  # so that each row group is read once
    blocks = np.split(stored, range(ROWS_PER_TASK, len(stored), ROWS_PER_TASK))
    measured = map_calls(
        cluster, _measure_quality, ((corpus.take(rows),) for rows in blocks), Workload("stored", len(corpus))
    )
    found: dict[int, Quality] = {}
    with progress_bar("Checking gradability", len(corpus)) as advance:
        for rows, qualities in zip(blocks, measured, strict=True):
            found.update(zip(rows.tolist(), qualities, strict=True))
            advance(len(found), "")
    return [found[row] for row in range(len(corpus))]


def _measure_quality(corpus: Corpus) -> list[Quality]:
    """As `prepare` measured it, where the dataset holds that."""
    rows = np.arange(len(corpus))
    measured = corpus.read(rows, "quality")
    if all(measured):
        return [Quality(*fields) for fields in measured]
    return [measure_quality(decode_stored(stored)) for stored in corpus.read(rows)]


def publish(job: Job, findings: StudyFindings, model: Location, pretraining: Location | None = None) -> Summary:
    """Writes the report with its tables and figures, and logs what names no photograph or patient.

    `pretraining` is the run that made the model's encoder.
    """
    folder, settings, lines = job.folder, findings.settings, summary_lines(findings)
    for warning in findings.warnings:
        warn(warning)
    tables = all_tables(findings)
    page, page_without_photographs, figures = study_report(findings)
    for name, rows in tables.items():
        write_rows(folder / name, rows)
    for name, content in figures.items():
        (folder / name).write_bytes(content)
    (folder / "config.yaml").write_text(to_yaml(settings))
    (folder / "methods.txt").write_text(" ".join(methods(findings).values()) + "\n")
    (folder / REPORT).write_text(page)
    if is_new_model := model == folder / MODEL:
        write_card(model, notes=[line for line in lines if line], warnings=findings.warnings)

    def logged_files() -> Iterator[tuple[str, bytes]]:
        yield REPORT, (page if settings.tracking.pictures else page_without_photographs).encode()
        names = [name for name in (*tables, *figures) if name != "predictions.csv"]
        if is_new_model and settings.tracking.model:
            names += [f"{MODEL}/{entry.path}" for entry in model.files()]
        yield from ((name, (folder / name).read_bytes()) for name in names)

    parent, *children = _mlflow_runs(job, findings, pretraining)
    return {
        "model": str(model),
        "answer": "\n".join(lines),
        "cohorts": without_nan(_summary(findings, assessment) for assessment in findings.assessments),
        "warnings": findings.warnings,
        "mlflow_run_id": track_results(job, parent, children, logged_files()),
    }


def _summary(findings: StudyFindings, assessment: Assessment) -> dict[str, Any]:
    held, more_cases = {}, {}
    for outcome in assessment.outcomes:
        verdicts = findings.verdicts(assessment, outcome).items()
        held[outcome.name] = {question: verdict.word for question, verdict in verdicts}
        more_cases[outcome.name] = {
            question: verdict.more_cases for question, verdict in verdicts if verdict.more_cases
        }
    who = {"dataset": assessment.cohort.name, "role": assessment.cohort.role}
    return who | _metrics(assessment) | {"held": held, "more_cases": more_cases}


def _metrics(assessment: Assessment) -> dict[str, Any]:
    """Under the names that `evaluate` uses."""
    primary = assessment.headline[PRIMARY[assessment.cohort.task.kind]]
    metrics = {"primary": primary.value, "primary_ci_low": primary.low, "primary_ci_high": primary.high}
    metrics |= {name: statistic.value for name, statistic in assessment.headline.items()}
    metrics |= {"photographs": len(assessment.cohort.rows), "ungradable_share": assessment.flagged["all"].value}
    if len(assessment.added) == 1:
        ((metric, models, _),) = assessment.added.values()
        names = {COVARIATES: COVARIATES, COMBINED: COMBINED, DIFFERENCE: "added"}
        metrics |= {f"{name}_{metric}": models[model].value for model, name in names.items()}
    return metrics


def _mlflow_runs(job: Job, findings: StudyFindings, pretraining: Location | None) -> list[LoggedResult]:
    """The job's own run, and its children. An external cohort beside others is a child, so that none is averaged in."""
    model, kind = findings.model, job.record.kind
    encoder = model.choice["name"] if model.choice else model.encoder.name
    about = {"encoder": encoder, "task": model.task.name, "protocol": kind, "trained_on": model.dataset}
    about |= tracking.encoder_parameters(pretraining)
    runs = [
        LoggedResult(
            name=f"{job.folder.name} · {assessment.cohort.name} {model.task.name} · {kind}, {assessment.cohort.role}",
            parameters=about | {"dataset": assessment.cohort.name},
            metrics=_metrics(assessment),
        )
        for assessment in findings.assessments
    ]
    has_own_result = findings.development is not None or len(runs) == 1
    own = runs.pop(0) if has_own_result else LoggedResult(job.folder.name, about | {"dataset": ""})
    parameters = flatten(findings.settings.model_dump(mode="json")) | dict(own.parameters)
    is_synthetic = all(assessment.cohort.dataset.synthetic for assessment in findings.assessments)
    return [LoggedResult(own.name, parameters, tracking.job_tags(kind, job.folder, is_synthetic), own.metrics), *runs]
