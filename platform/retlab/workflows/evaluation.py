"""Running an evaluation, and writing its tables, its report and its MLflow runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from retlab import tracking
from retlab.cluster.connection import Cluster
from retlab.config.loading import to_yaml
from retlab.data.provenance import Provenance, describe_photographs, record_training
from retlab.encoders.encoder import Encoder
from retlab.evaluation.cautions import audit_warnings, exposure_warnings, small_sample_warnings
from retlab.evaluation.cells import plan_cells, protocol_inputs
from retlab.evaluation.comparison import too_few_draws
from retlab.evaluation.overlap import scored_identity
from retlab.evaluation.plan import Plan, distinct_names
from retlab.evaluation.protocols import Protocol
from retlab.evaluation.results import Results
from retlab.io.storage import Location
from retlab.models.model import ABOUT
from retlab.models.writing import model_folder
from retlab.reports.evaluation_report import evaluation_report
from retlab.reports.evaluation_summary import summarise
from retlab.reports.model_card import model_card
from retlab.reports.spreadsheet import write_csv
from retlab.reports.terminal import warn
from retlab.workflows.evaluation_grid import SCRATCH, CellRunner
from retlab.workflows.evaluation_tracking import track_evaluation
from retlab.workflows.jobs import Job, Summary, run_job

COMPARISON_COLUMNS = ("dataset", "task", "encoder", "protocol", "budget", "other", "difference", "p_holm", "winner")


def run_evaluation(
    cluster: Cluster,
    plan: Plan,
    encoders: Sequence[Encoder],
    protocols: Sequence[type[Protocol]],
    folder: Location,
    tracker: tracking.Tracker | None = None,
) -> Summary:
    named = dict(zip(distinct_names([encoder.name for encoder in encoders]), encoders, strict=True))
    cells, skipped = plan_cells(plan, named, protocols)
    runner = CellRunner(cluster, plan, named, cells, folder)
    inputs = evaluation_inputs(plan, named) | protocol_inputs(cells, protocols)
    work = functools.partial(_run_and_write, runner, skipped)
    return run_job(
        folder, "evaluation", inputs, work, tracker=tracker or plan.settings.tracking.experiment, scratch=[SCRATCH]
    )


def evaluation_inputs(plan: Plan, encoders: Mapping[str, Encoder]) -> dict[str, Any]:
    return {
        "settings": plan.settings.decisive(),
        "encoders": {name: encoder.fingerprint for name, encoder in encoders.items()},
        "data": {name: dataset.fingerprint for name, dataset in plan.datasets.items()},
        "tasks": [f"{' and '.join(cohort.scored_on)}: {cohort.task.name}" for cohort in plan.cohorts],
        "scored": scored_identity(plan),
    }


def write_tables(folder: Location, results: Results) -> None:
    for name, rows in results.tables.items():
        write_csv(folder / name, list(rows[0]) if rows else COMPARISON_COLUMNS, [list(row.values()) for row in rows])
    (folder / "predictions.parquet").write_table(results.prediction_table())
    (folder / "folds.parquet").write_table(results.fold_table())


def _record_training(folder: Location, plan: Plan, encoders: Mapping[str, Encoder]) -> None:
    """One set of private tables serves all the evaluation's models."""
    fitted = [describe_photographs(dataset).take(plan.fitted_rows(name)) for name, dataset in plan.datasets.items()]
    inherited = functools.reduce(Provenance.__or__, (encoder.provenance for encoder in encoders.values()))
    record_training(folder, pa.concat_tables(fitted), inherited, labelled=True)


def _run_and_write(runner: CellRunner, skipped: list[str], job: Job) -> Summary:
    plan, folder, named = runner.plan, runner.folder, runner.encoders
    (folder / "config.yaml").write_text(to_yaml(plan.settings))
    warnings = [warning for name, one in named.items() for warning in exposure_warnings(plan, name, one.origin)]
    warnings += [*plan.warnings, *skipped, *audit_warnings(plan)]
    for warning in warnings:
        warn(warning)

    if any(method.protocol.saves_model for method in runner.cells.values()):
        _record_training(folder, plan, named)
    results = runner.run()
    few_draws = too_few_draws(results.comparisons, plan.settings.report.draws, plan.chosen_among)
    for warning in (*small_sample_warnings(plan, results.scores, results.predictions), *few_draws):
        warnings.append(warning)
        warn(warning)
    write_tables(folder, results)
    for cell in (cell for cell, method in runner.cells.items() if method.protocol.saves_model):
        for fold in range(len(plan.cohort_of(cell).splits.folds)):
            model = model_folder(folder, cell, fold)
            card = model_card((model / ABOUT).read_json(), results, cell, warnings)
            (model / "README.md").write_text(card)
    summary: dict[str, Any] = summarise(results) | {"warnings": warnings}
    (folder / "report.html").write_text(evaluation_report(results, summary, runner.features))
    return summary | {"mlflow_run_id": track_evaluation(job, results, named, list(results.tables))}
