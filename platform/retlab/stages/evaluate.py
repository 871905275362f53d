"""`retlab evaluate`: check the request, run the grid, and write the tables, the report and the MLflow runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from retlab import tracking, workspace
from retlab.config.evaluation import EvaluateSettings
from retlab.config.loading import Overrides, resolve, to_yaml
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.evaluation.cautions import audit_warnings, exposure_warnings
from retlab.evaluation.plan import FINETUNE, PROBE, PROTOCOLS, Plan, distinct_names, make_plan
from retlab.models.model import ABOUT
from retlab.models.writing import model_folder
from retlab.records import Record, claimed, existing_record
from retlab.reports.evaluation_report import evaluation_report
from retlab.reports.evaluation_summary import summarise, terminal_table
from retlab.reports.model_card import model_card
from retlab.reports.spreadsheet import write_csv
from retlab.reports.terminal import say, warn
from retlab.stages.cluster import Cluster
from retlab.stages.embed import EncoderLike, as_encoder
from retlab.stages.evaluation_grid import Grid
from retlab.stages.evaluation_tracking import track_evaluation
from retlab.stages.prepare import open_data
from retlab.stages.shared_storage import require_shared
from retlab.storage import Location, PathLike

COMPARISON_COLUMNS = ("dataset", "task", "encoder", "protocol", "budget", "other", "difference", "p_holm", "winner")


@dataclass(frozen=True)
class EvaluateResult:
    """`summary.json` holds the same, apart from `out`."""

    out: str
    answer: str
    winner: str | None  # of the broadest comparison, if the corrected tests support one
    leaderboard: list[dict[str, Any]]  # each cell's primary metric
    warnings: list[str]
    synthetic: bool
    mlflow_run_id: str

    def __str__(self) -> str:
        return f"{terminal_table(self.leaderboard)}\n\n{self.answer}\nReport: {self.out}/report.html"


def evaluate(
    encoder: Sequence[EncoderLike] | EncoderLike,
    data: Sequence[PathLike] | PathLike,
    out: PathLike,
    *,
    task: Sequence[str] | str = (),
    external: Sequence[PathLike] | PathLike = (),
    protocol: Sequence[str] | str = (),
    overrides: Overrides = None,
) -> EvaluateResult:
    """Compare encoders on labelled data. The same call again resumes, or returns if the evaluation has finished."""
    settings = resolve(EvaluateSettings, overrides)
    asked = workspace.several(protocol) or (PROBE,)
    if unknown := set(asked) - set(PROTOCOLS):
        raise UserError(f"There is no protocol '{unknown.pop()}'. The protocols are: {', '.join(PROTOCOLS)}.")
    asked += (PROBE,) if FINETUNE in asked else ()  # fine-tuning starts from the probe, and is compared with it
    sources, outside = workspace.sources(data), workspace.sources(external)
    if not sources or not workspace.several(encoder):
        raise UserError("An evaluation needs at least one --encoder and one --data.")
    folder = workspace.output(out, outside=[*sources, *outside])
    earlier = existing_record(folder, "evaluation", {"settings": settings.decisive()})
    encoders = [as_encoder(one, settings.features) for one in dict.fromkeys(workspace.several(encoder))]
    with Cluster() as cluster:
        if FINETUNE in asked and not (earlier and earlier.complete):  # otherwise only this process writes
            require_shared(cluster, writes=[folder])
        datasets = [[open_data(cluster, source, settings.prepare) for source in group] for group in (sources, outside)]
        plan = make_plan(datasets[0], datasets[1], workspace.several(task), settings)
        return run_evaluation(cluster, plan, encoders, [name for name in PROTOCOLS if name in asked], folder)


def run_evaluation(
    cluster: Cluster,
    plan: Plan,
    encoders: Sequence[Encoder],
    protocols: Sequence[str],
    folder: Location,
    tracker: tracking.Tracker | None = None,
) -> EvaluateResult:
    named = dict(zip(distinct_names([encoder.name for encoder in encoders]), encoders, strict=True))
    grid = Grid(cluster, plan, named, protocols, folder)
    inputs = {
        "settings": plan.settings.decisive(),
        "encoders": {name: encoder.fingerprint for name, encoder in named.items()},
        "data": {name: dataset.fingerprint for name, dataset in plan.datasets.items()},
        "tasks": [f"{' and '.join(question.scored_on)}: {question.task.name}" for question in plan.questions],
        "protocols": list(protocols),
        "prompts": grid.prompt_fingerprint,
    }
    earlier = existing_record(folder, "evaluation", inputs)
    if earlier and earlier.complete:
        say("This evaluation has already finished.")
        tracking.send_waiting(folder, warn)
    else:
        tracker = tracker or tracking.Tracker(plan.settings.tracking.experiment, folder, warn)
        with claimed(folder, "evaluation", inputs) as record:
            if not record.complete:
                _run_and_write(grid, named, tracker, record)
    return EvaluateResult(str(folder), **(folder / "summary.json").read_json())


def _run_and_write(grid: Grid, named: dict[str, Encoder], tracker: tracking.Tracker, record: Record) -> None:
    plan, folder = grid.plan, grid.folder
    (folder / "config.yaml").write_text(to_yaml(plan.settings))
    warnings = [warning for name, one in named.items() for warning in exposure_warnings(plan, name, one.origin)]
    warnings += [*plan.warnings, *grid.skipped, *audit_warnings(plan)]
    for warning in warnings:
        warn(warning)

    outcome = grid.run()
    tables = outcome.tables
    for name, rows in tables.items():
        write_csv(folder / name, list(rows[0]) if rows else COMPARISON_COLUMNS, [list(row.values()) for row in rows])
    (folder / "predictions.parquet").write_table(outcome.prediction_table())
    (folder / "folds.parquet").write_table(outcome.fold_table())
    for cell in (cell for cell in grid.cells if cell.protocol in (PROBE, FINETUNE)):
        for fold in range(len(plan.question_of(cell).splits.folds)):
            model = model_folder(folder, cell, fold)
            card = model_card((model / ABOUT).read_json(), outcome, cell, warnings)
            (model / "README.md").write_text(card)
    summary: dict[str, Any] = summarise(outcome) | {"warnings": warnings}
    (folder / "report.html").write_text(evaluation_report(outcome, summary, grid.features, grid.prompts))
    summary["mlflow_run_id"] = track_evaluation(tracker, outcome, named, folder, record, list(tables))
    (folder / "summary.json").write_json(summary)
    record.complete = True
    record.write(folder)
    (folder / "cells").remove()
