"""Running an evaluation of labels or of masks, and writing its tables, its cards, its report and its MLflow runs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from retlab import tracking
from retlab.cluster.connection import Cluster
from retlab.config.loading import to_yaml
from retlab.data.provenance import describe_photographs, record_training
from retlab.encoders.adapting import vit_alone
from retlab.encoders.encoder import Encoder
from retlab.encoders.tokens import with_random_weights
from retlab.evaluation.cautions import audit_warnings, exposure_warnings, small_sample_warnings
from retlab.evaluation.cells import plan_cells, protocol_inputs
from retlab.evaluation.cohorts import distinct_names
from retlab.evaluation.comparison import too_few_draws
from retlab.evaluation.mask_plan import ALL_CLASSES
from retlab.evaluation.overlap import scored_identity
from retlab.evaluation.plan import Plan
from retlab.evaluation.protocols import Protocol
from retlab.evaluation.result_tables import Tables, all_folds, all_predictions, result_tables
from retlab.evaluation.results import Results
from retlab.io.storage import Location
from retlab.models.folders import fold_folder
from retlab.reports.evaluation_report import evaluation_report
from retlab.reports.evaluation_summary import card_notes, card_table, summarise
from retlab.reports.model_card import write_card
from retlab.reports.segmentation_report import segmentation_report
from retlab.reports.spreadsheet import write_csv
from retlab.reports.terminal import warn
from retlab.workflows.evaluation_grid import SCRATCH, CellRunner
from retlab.workflows.evaluation_tracking import track_evaluation
from retlab.workflows.evaluation_training import MaskHeads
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
    notes = []
    if plan.masks:
        joined = [encoder.name for encoder in encoders if vit_alone(encoder) is not encoder]
        notes = [
            f"'{name}' joins several views. Segmentation reads the patch tokens of its ViT alone." for name in joined
        ]
        encoders = [vit_alone(encoder) for encoder in encoders]
    named = dict(zip(distinct_names([encoder.name for encoder in encoders]), encoders, strict=True))
    cells, skipped = plan_cells(plan, named, protocols)
    inputs = _identity(plan, named) | protocol_inputs(cells, protocols)

    if plan.masks and plan.settings.segment.random_weights:
        control = with_random_weights(named[next(iter(cells)).encoder], plan.settings.seed)
        named[control.name] = control
        cells, _ = plan_cells(plan, named, protocols)
        cells |= {cell: replace(cells[cell], is_control=True) for cell in cells if cell.encoder == control.name}

    work = functools.partial(_run_and_write, CellRunner(cluster, plan, named, cells, folder), [*notes, *skipped])
    experiment = plan.settings.tracking.experiment
    return run_job(folder, "evaluation", inputs, work, tracker=tracker or experiment, scratch=[SCRATCH])


def _identity(plan: Plan, encoders: Mapping[str, Encoder]) -> dict[str, Any]:
    """What must be the same for a folder to be resumed."""
    inputs = {
        "settings": plan.settings.decisive(),
        "encoders": {name: encoder.fingerprint for name, encoder in encoders.items()},
        "data": {name: dataset.fingerprint for name, dataset in plan.datasets.items()},
        "tasks": [f"{' and '.join(cohort.scored_on)}: {cohort.task.name}" for cohort in plan.cohorts],
        "scored": scored_identity(plan),
    }
    return inputs | {"masks": plan.masks} if plan.masks else inputs


def _run_and_write(runner: CellRunner, notes: list[str], job: Job) -> Summary:
    plan, folder, encoders = runner.plan, runner.folder, runner.encoders
    (folder / "config.yaml").write_text(to_yaml(plan.settings))
    warnings = [text for name, encoder in encoders.items() for text in exposure_warnings(plan, name, encoder.origin)]
    warnings += [*plan.warnings, *notes, *audit_warnings(plan)]
    for warning in warnings:
        warn(warning)
    if any(method.saves_model for method in runner.cells.values()):
        _record_training(folder, plan, encoders)

    results = runner.run()
    later_warnings = [] if plan.masks else list(small_sample_warnings(plan, results.scores, results.predictions))
    later_warnings += too_few_draws(results.comparisons, plan.settings.report.draws, plan.chosen_among)
    for warning in later_warnings:
        warn(warning)
    warnings += later_warnings

    tables, summary = result_tables(results), summarise(results) | {"warnings": warnings}
    _write_tables(folder, results, tables)
    _write_cards(folder, results, warnings)
    if isinstance(runner.trained, MaskHeads):
        page = segmentation_report(results, summary, runner.trained.fits, with_photographs=True)
        page_without_photographs = segmentation_report(results, summary, runner.trained.fits, with_photographs=False)
    else:
        page = page_without_photographs = evaluation_report(results, tables, summary, runner.features)
    (folder / "report.html").write_text(page)
    return summary | {"mlflow_run_id": track_evaluation(job, results, encoders, list(tables), page_without_photographs)}


def _record_training(folder: Location, plan: Plan, encoders: Mapping[str, Encoder]) -> None:
    """One set of private tables serves all the evaluation's models."""
    fitted = [describe_photographs(dataset).take(plan.fitted_rows(name)) for name, dataset in plan.datasets.items()]
    inherited = functools.reduce(operator.or_, (encoder.provenance for encoder in encoders.values()))
    record_training(folder, pa.concat_tables(fitted), inherited, labelled=True)


def _write_tables(folder: Location, results: Results, tables: Tables) -> None:
    for name, rows in tables.items():
        write_csv(folder / name, list(rows[0]) if rows else COMPARISON_COLUMNS, [list(row.values()) for row in rows])
    (folder / "predictions.parquet").write_table(all_predictions(results))
    (folder / "folds.parquet").write_table(all_folds(results))


def _write_cards(folder: Location, results: Results, warnings: Sequence[str]) -> None:
    plan = results.plan
    saved = [cell for cell, method in results.methods.items() if method.saves_model]
    by_model = {cell._replace(task=ALL_CLASSES) if plan.masks else cell: cell for cell in saved}
    for model, cell in by_model.items():
        table = card_table(results, cell)
        for fold in range(len(plan.cohort_of(cell).splits.folds)):
            write_card(fold_folder(folder, model, fold), card_notes(results, cell, fold), table, warnings)
