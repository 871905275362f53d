"""`retlab evaluate`: compare encoders on labelled photographs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from retlab.cluster.connection import Cluster
from retlab.cluster.shared_storage import require_shared
from retlab.config.evaluation import EvaluateSettings
from retlab.config.loading import Overrides, resolve
from retlab.errors import UserError
from retlab.evaluation.cells import refuse_unsuited_encoders
from retlab.evaluation.mask_plan import plan_masks
from retlab.evaluation.overlap import leave_out_seen
from retlab.evaluation.plan import make_plan
from retlab.evaluation.protocols import PROBE, find_protocols
from retlab.io import workspace
from retlab.io.migrations import refuse_other_classes
from retlab.io.records import existing_record
from retlab.io.storage import PathLike
from retlab.reports.evaluation_summary import terminal_table
from retlab.workflows.datasets import open_data
from retlab.workflows.evaluation import run_evaluation
from retlab.workflows.features import EncoderLike, as_encoder


@dataclass(frozen=True)
class EvaluateResult:
    """`summary.json` holds the same, apart from `out`."""

    out: str
    answer: str
    winner: str | None  # of the broadest internal comparison, if the corrected tests support one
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
    protocols = find_protocols(workspace.several(protocol) or [PROBE])
    predicts_masks = protocols[0].predicts_masks
    if any(chosen.predicts_masks != predicts_masks for chosen in protocols):
        raise UserError("Masks and labels are scored apart. Run the protocol segment alone, with its own --out.")
    sources, outside = workspace.sources(data), workspace.sources(external)
    if not sources or not workspace.several(encoder):
        raise UserError("An evaluation needs at least one --encoder and one --data.")
    folder = workspace.output(out, outside=[*sources, *outside])
    earlier = existing_record(folder, "evaluation", {"settings": settings.decisive()})
    encoders = [as_encoder(given, settings.features) for given in dict.fromkeys(workspace.several(encoder))]
    refuse_unsuited_encoders(encoders, protocols, settings)

    with Cluster(settings=settings.cluster) as cluster:
        workers_write = predicts_masks or any(chosen.trains_encoder for chosen in protocols)
        if workers_write and not (earlier and earlier.complete):
            require_shared(cluster, writes=[folder])
        datasets = [open_data(cluster, source, settings.prepare, earlier) for source in sources]
        external_sets = [open_data(cluster, source, settings.prepare, earlier) for source in outside]
        refuse_other_classes(folder, earlier, datasets)
        planner = plan_masks if predicts_masks else make_plan
        plan = planner(datasets, external_sets, workspace.several(task), settings)
        leave_out_seen(plan, encoders, earlier)
        summary = run_evaluation(cluster, plan, encoders, protocols, folder)
    return EvaluateResult(str(folder), **summary)
