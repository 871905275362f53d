"""Results in MLflow, for `evaluate`, `fit` and `validate`: the job's own run, with a child for each further result."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from retlab.tracking import TrackedRun
from retlab.workflows.jobs import Job


@dataclass(frozen=True)
class LoggedResult:
    """What one MLflow run holds. Undefined metrics are left out."""

    name: str
    parameters: Mapping[str, Any]
    tags: Mapping[str, str] = field(default_factory=dict)  # a child has its parent's too
    metrics: Mapping[str, float] = field(default_factory=dict)  # the UI's comparison plots the first
    curves: Sequence[tuple[int, Mapping[str, float]]] = ()  # metrics by step


def track_results(
    job: Job, parent: LoggedResult, children: Iterable[LoggedResult], files: Iterable[tuple[str, bytes]]
) -> str:
    """Returns the parent's id. A job that is run again goes on with its earlier runs."""
    with job.tracked(parent.parameters, parent.tags, parent.name) as run:
        _log_metrics(run, parent)
        earlier = job.tracker.children(run.id)
        for child in children:
            tags = {**parent.tags, **child.tags, "mlflow.parentRunId": run.id}
            with job.tracker.run(child.name, child.parameters, tags, earlier.get(child.name)) as child_run:
                _log_metrics(child_run, child)
        for path, content in files:
            run.log_file(path, content)
    return run.id


def _log_metrics(run: TrackedRun, result: LoggedResult) -> None:
    run.log_metrics({name: value for name, value in result.metrics.items() if not math.isnan(value)})
    for step, metrics in result.curves:
        run.log_metrics(metrics, step)
