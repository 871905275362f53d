"""An evaluation in MLflow: a parent run, and a child with the same parameter and metric names for each cell."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from retlab.encoders.encoder import Encoder
from retlab.evaluation.results import Results
from retlab.evaluation.scoring import CALIBRATED, CHANGED_BY_TEMPERATURE, Scores
from retlab.io.records import flatten
from retlab.tracking import encoder_parameters, job_tags
from retlab.workflows.jobs import Job

CURVES = ("train_loss", "validation")


def track_evaluation(
    job: Job, results: Results, encoders: Mapping[str, Encoder], tables: Sequence[str], report: str | None = None
) -> str:
    """Returns the parent's id. No photograph, file name or patient ID is logged: `report` replaces one with any."""
    settings, folder, tracker = results.plan.settings, job.folder, job.tracker
    parameters = flatten(settings.model_dump(mode="json"))
    parameters |= {"encoders": ", ".join(encoders), "data": ", ".join(results.plan.datasets)}
    tags = job_tags("evaluation", folder, results.plan.synthetic) | {"retlab.scored_on": settings.splits.score_on}
    with job.tracked(parameters, tags) as parent:
        earlier = tracker.children(parent.id)
        recipes = {name: encoder_parameters(encoder.origin.run) for name, encoder in encoders.items()}
        part = "" if settings.splits.score_on == "test" else "validation/"  # so that the two never share a column
        for cell, scores in results.scores.items():
            made_by = encoders[cell.encoder].origin.mlflow_run_id
            where = f"{cell.trained_on} to {cell.dataset}" if cell.is_external else cell.dataset
            name = f"{cell.encoder} · {where} {cell.task} · {cell.protocol} {cell.budget}"
            own = tags | {"retlab.kind": cell.protocol, "mlflow.parentRunId": parent.id} | tracker.link_to(made_by)
            if withheld := results.primary[cell].estimate.withheld:
                own |= {"retlab.no_interval": withheld}
            about = cell._asdict() | {"pretraining_run": made_by or ""} | recipes[cell.encoder]
            with tracker.run(name, about, own, earlier.get(name)) as child:
                counts = {name: count for name, count in vars(results.headcount(cell)).items() if count is not None}
                metrics = _metrics(scores, results.metric_of(cell)) | counts
                child.log_metrics({part + metric: value for metric, value in metrics.items()})
                for number, value in enumerate(scores.repeats):
                    child.log_metrics({f"{part}primary_by_fold_or_seed": value}, number)
                for row in results.epochs.get(cell, ()):
                    curves = {f"fold{row['fold']}/{name}": row[name] for name in CURVES if name in row}
                    child.log_metrics(curves, row["epoch"])
        parent.log_file("report.html", report.encode() if report else (folder / "report.html").read_bytes())
        for name in (*tables, *(["predictions.parquet"] if settings.tracking.predictions else [])):
            parent.log_file(name, (folder / name).read_bytes())
    return parent.id


def _metrics(scores: Scores, primary: str) -> dict[str, float]:
    # The UI's comparison plots the first metric that was logged.
    metrics = dict(zip(("primary", "primary_ci_low", "primary_ci_high"), scores.intervals[primary], strict=True))
    metrics |= {"train_labels": scores.train_labels, "validation_labels": scores.validation_labels}
    for name, (value, _, _) in scores.intervals.items():
        if not name.startswith(CALIBRATED) or name.endswith(CHANGED_BY_TEMPERATURE):
            metrics[name.replace(" ", "_")] = value
    metrics |= {f"shift/{name.replace(' ', '_')}": found.value for name, (found, _) in scores.by_shift.items()}
    return {name: value for name, value in metrics.items() if not math.isnan(value)}
