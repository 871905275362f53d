"""An evaluation in MLflow: a parent run, and a child with the same parameter and metric names for each cell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from retlab.encoders.encoder import Encoder
from retlab.evaluation.plan import Cell
from retlab.evaluation.results import Results
from retlab.io.records import flatten
from retlab.tracking import encoder_parameters, job_tags
from retlab.workflows.jobs import Job
from retlab.workflows.result_tracking import LoggedResult, track_results

CURVES = ("train_loss", "validation")


def track_evaluation(
    job: Job, results: Results, encoders: Mapping[str, Encoder], tables: Sequence[str], report: str
) -> str:
    """Returns the parent's id. No photograph, file name or patient ID is logged, so `report` must have none."""
    plan, settings = results.plan, results.plan.settings
    parameters = flatten(settings.model_dump(mode="json"))
    parameters |= {"encoders": ", ".join(encoders), "data": ", ".join(plan.datasets)}
    tags = job_tags("evaluation", job.folder, plan.synthetic) | {"retlab.scored_on": settings.splits.score_on}

    recipes = {name: encoder_parameters(encoder.origin.run) for name, encoder in encoders.items()}
    children = (_child(job, results, cell, encoders[cell.encoder], recipes[cell.encoder]) for cell in results.scores)
    names = [*tables, "predictions.parquet"] if settings.tracking.predictions else tables
    files = [("report.html", report.encode()), *((name, (job.folder / name).read_bytes()) for name in names)]
    return track_results(job, LoggedResult(job.folder.name, parameters, tags), children, files)


def _child(job: Job, results: Results, cell: Cell, encoder: Encoder, recipe: Mapping[str, Any]) -> LoggedResult:
    scores, pretraining_run = results.scores[cell], encoder.origin.mlflow_run_id
    where = f"{cell.trained_on} to {cell.dataset}" if cell.is_external else cell.dataset
    name = f"{cell.encoder} · {where} {cell.task} · {cell.protocol} {cell.budget}"
    parameters = {**cell._asdict(), "pretraining_run": pretraining_run or "", **recipe}
    tags = {"retlab.kind": cell.protocol} | job.tracker.link_to(pretraining_run)
    if scores.primary in scores.withheld:
        tags["retlab.no_interval"] = scores.withheld[scores.primary]

    metrics = dict(zip(("primary", "primary_ci_low", "primary_ci_high"), scores.intervals[scores.primary], strict=True))
    metrics |= {"train_labels": scores.train_labels, "validation_labels": scores.validation_labels}
    metrics |= {metric: value for metric, (value, _, _) in scores.distinct_intervals.items()}
    metrics |= {f"shift/{shift}": shifted.estimate.value for shift, shifted in scores.by_shift.items()}
    metrics |= {kind: count for kind, count in vars(results.headcount(cell)).items() if count is not None}
    prefix = "" if results.scored_part == "test" else "validation/"  # so that the two never share a column
    metrics = {prefix + metric.replace(" ", "_"): value for metric, value in metrics.items()}

    curves = [(number, {f"{prefix}primary_by_fold_or_seed": value}) for number, value in enumerate(scores.repeats)]
    for row in results.epochs.get(cell, ()):
        curves.append((row["epoch"], {f"fold{row['fold']}/{curve}": row[curve] for curve in CURVES if curve in row}))
    return LoggedResult(name, parameters, tags, metrics, curves)
