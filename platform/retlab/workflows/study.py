"""What `fit` and `validate` share: a saved model's answers on a new cohort, and writing and tracking the findings."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from retlab import tracking
from retlab.clinical.assessment import Assessment
from retlab.clinical.cohorts import EXTERNAL, Answered
from retlab.clinical.findings import Findings
from retlab.cluster.connection import Cluster
from retlab.config.evaluation import EvaluateSettings
from retlab.config.fit import ValidateSettings
from retlab.config.loading import to_yaml
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.read_plan import Indices
from retlab.data.tasks import Task
from retlab.errors import UserError
from retlab.evaluation.plan import Cohort, Plan
from retlab.evaluation.splits import Fold, Splits
from retlab.io.records import flatten
from retlab.io.storage import Location
from retlab.models.model import Model
from retlab.reports.spreadsheet import without_nan, write_rows
from retlab.reports.study_methods import methods
from retlab.reports.study_report import study_report
from retlab.reports.study_tables import all_tables
from retlab.reports.study_text import summary_lines
from retlab.reports.terminal import warn
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import PRIMARY
from retlab.workflows.features import features_of
from retlab.workflows.jobs import Job, Summary
from retlab.workflows.quality import quality_of

MODEL, REPORT = "model", "report.html"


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


@dataclass(frozen=True)
class NewCohort:
    """Labelled photographs on which nothing is fitted."""

    name: str
    dataset: Dataset
    label: str
    targets: Floats
    rows: Indices


def answer(cluster: Cluster, model: Model, cohort: NewCohort, settings: ValidateSettings) -> Answered:
    corpus, precision = Corpus.of([cohort.dataset]).take(cohort.rows), model.about["encoder"]["precision"]
    precision = settings.features.precision if "precision" in settings.features.model_fields_set else precision
    features = features_of(cluster, model.encoder, corpus, settings.features.device, precision)
    features = model.encoder.project(features) if model.projected else features
    temperature = model.about["temperature"]
    return Answered(
        cohort.name,
        EXTERNAL,
        cohort.dataset,
        model.task,
        cohort.label,
        cohort.targets,
        cohort.rows,
        model.head.logits(features) / temperature,
        model.thresholds / temperature,
        quality_of(cluster, corpus),
        model.familiarity.distance(features),
    )


def check_cohorts(datasets: list[Dataset], prepared: dict[str, Any], settings: ValidateSettings) -> None:
    for dataset in datasets:
        if dataset.record.inputs["settings"]["crop_to_field"] != (cropped := prepared["crop_to_field"]):
            raise UserError(
                f"{dataset.name} and the model's data differ in crop_to_field. "
                f"Prepare it with --set crop_to_field={str(cropped).lower()}."
            )
    for column in settings.report.subgroups or ():
        if all(column not in dataset.label_columns for dataset in datasets):
            raise UserError(f"No dataset has a column '{column}' for subgroups. Keep it with `prepare --keep`.")


def as_plan(task: Task, cohorts: list[NewCohort], own: tuple[NewCohort, Splits] | None = None) -> Plan:
    """The study as an evaluation, whose cautions about the data and the encoder hold for it too."""
    nobody = np.empty(0, np.int64)
    first, splits = own or (None, Splits([Fold(nobody, nobody, nobody)], True, 0))
    external = {
        one.name: np.where(np.isin(np.arange(len(one.targets)), one.rows)[:, None], one.targets, np.nan)
        for one in cohorts
    }
    cohort = Cohort(
        first.name if first else "", task, first.targets if first else np.empty(0), splits, math.nan, external
    )
    return Plan({one.name: one.dataset for one in (first, *cohorts) if one}, EvaluateSettings(), [cohort])


def publish(job: Job, findings: Findings, model: Location, pretraining: Location | None = None) -> Summary:
    """Writes the report with its tables and figures, and logs what names no photograph or patient.

    `pretraining` is the run that made the model's encoder.
    """
    folder, settings = job.folder, findings.settings
    for warning in findings.warnings:
        warn(warning)
    tables = all_tables(findings)
    page, without_photographs, figures = study_report(findings)
    for name, rows in tables.items():
        write_rows(folder / name, rows)
    for name, content in figures.items():
        (folder / name).write_bytes(content)
    (folder / "config.yaml").write_text(to_yaml(settings))
    (folder / "methods.txt").write_text(" ".join(methods(findings).values()) + "\n")
    (folder / REPORT).write_text(page)
    synthetic = all(one.cohort.dataset.synthetic for one in findings.assessments)
    shared = {name: (folder / name).read_bytes() for name in (*tables, *figures) if name != "predictions.csv"}
    shared[REPORT] = (page if settings.tracking.pictures else without_photographs).encode()
    return {
        "model": str(model),
        "answer": "\n".join(summary_lines(findings)),
        "cohorts": without_nan(_main_figures(findings, one) for one in findings.assessments),
        "warnings": findings.warnings,
        "mlflow_run_id": _track(job, findings, model, shared, synthetic, pretraining),
    }


def _main_figures(findings: Findings, assessment: Assessment) -> dict[str, Any]:
    cohort, outcomes = assessment.cohort, assessment.results
    verdicts = {outcome: findings.verdicts(assessment, outcome) for outcome in outcomes}
    return {"dataset": cohort.name, "role": cohort.role, **_metrics(findings, assessment), "held": verdicts}


def _metrics(findings: Findings, assessment: Assessment) -> dict[str, float]:
    """Under the names that `evaluate` uses."""
    figures, headcount = assessment.headline, assessment.cohort.headcount
    primary = figures[PRIMARY[findings.task.kind]]
    found = {"primary": primary.value, "primary_ci_low": primary.low, "primary_ci_high": primary.high}
    found |= {name: figure.value for name, figure in figures.items()} | {"photographs": headcount.photographs}
    return found | {"ungradable_share": assessment.flagged["all"].value}


def _track(
    job: Job,
    findings: Findings,
    model: Location,
    files: dict[str, bytes],
    synthetic: bool,
    pretraining: Location | None,
) -> str:
    """`fit`'s own run has its internal results. Each external cohort is a child run, so that none is averaged in."""
    about, settings, kind = findings.about, findings.settings, job.record.kind
    encoder = about["choice"]["name"] if "choice" in about else about["encoder"]["name"]
    shown = {"encoder": encoder, "task": findings.task.name, "protocol": kind, "trained_on": about["dataset"]}
    shown |= tracking.encoder_parameters(pretraining)
    tags, first = tracking.job_tags(kind, job.folder, synthetic), findings.assessments[0]
    own = [first] if findings.development or len(findings.assessments) == 1 else []
    parameters = flatten(settings.model_dump(mode="json")) | shown | {"dataset": first.cohort.name * bool(own)}

    def name(of: Assessment) -> str:
        return f"{job.folder.name} · {of.cohort.name} {findings.task.name} · {kind}, {of.cohort.role}"

    def defined(of: Assessment) -> dict[str, float]:
        return {key: value for key, value in _metrics(findings, of).items() if not math.isnan(value)}

    with job.tracked(parameters, tags, name(first) if own else None) as run:
        run.log_metrics(defined(first) if own else {})
        earlier = job.tracker.children(run.id)
        for one in findings.assessments[len(own) :]:
            child = shown | {"dataset": one.cohort.name}, tags | {"mlflow.parentRunId": run.id}
            with job.tracker.run(name(one), *child, earlier.get(name(one))) as logged:
                logged.log_metrics(defined(one))
        for file, content in files.items():
            run.log_file(file, content)
        for entry in model.files() if findings.development and settings.tracking.model else ():
            run.log_file(f"{MODEL}/{entry.path}", (model / entry.path).read_bytes())
    return run.id
