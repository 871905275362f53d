"""`retlab pretrain`: check the request, gather the data, and hand over to a training session."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from retlab import tracking
from retlab.cluster.connection import Cluster
from retlab.cluster.shared_storage import require_shared
from retlab.config.loading import Overrides, default_recipe, parse_overrides
from retlab.config.settings import PretrainSettings
from retlab.data.synthetic import SyntheticTask, cached_synthetic_photographs
from retlab.errors import UserError
from retlab.io import workspace
from retlab.io.migrations import plain_demos_task
from retlab.io.records import Record, existing_record, read_record
from retlab.io.storage import Location, PathLike
from retlab.reports.formats import count_of
from retlab.reports.terminal import say
from retlab.workflows.datasets import run_inputs
from retlab.workflows.jobs import run_job
from retlab.workflows.run_folders import RunRequest
from retlab.workflows.run_sources import open_sources, weights_in_files

DEMO, SUBTLE_DEMO = (768, 128), (384, 224)  # images, and their side


@dataclass(frozen=True)
class PretrainResult:
    """What a pre-training run did. Its `summary.json` holds the same, apart from `out`."""

    out: str
    steps: int  # the ViT's, which are none with `views.train_vit` false
    images_seen: int
    images_per_second: float
    data_wait_share: float
    photographs: int
    synthetic: bool
    workers: int
    device: str
    precision: str
    mlflow_run_id: str
    last_metrics: dict[str, float]
    validation: dict[str, Any] | None = None  # with --eval: what `Validation.judge` returns
    skipped_steps: int = 0  # for a loss or gradient that wasn't finite
    collapsed_at: int | None = None  # the step at which the features were found collapsed
    gpus: int = 0  # that training reserved
    trained_on: str = "CPUs"
    accumulation: int | None = None  # as it was raised to fit the GPUs
    joined_views: bool = False

    @property
    def encoder(self) -> str:
        return f"{self.out}/encoder"

    @property
    def recommended(self) -> str:
        """The start, where --eval found nothing better or a clear loss. Otherwise the exported encoder."""
        found = self.validation or {}
        harmed = found.get("verdict") == "worse" or found.get("beats_start") is False
        return f"{self.out}/start" if harmed else self.encoder

    def __str__(self) -> str:
        kind = "synthetic images" if self.synthetic else "photographs"
        with_timm = f'timm.create_model("local-dir:{self.encoder}", pretrained=True)'
        loader = f'retlab.load_encoder("{self.encoder}")' if self.joined_views else with_timm
        opened_by = ", which `retlab ui` opens" if tracking.is_on_this_machine() else ""
        faults = f"Warning: {self.skipped_steps} steps were skipped as not finite.\n" if self.skipped_steps else ""
        faults += f"Warning: the features had collapsed at step {self.collapsed_at}.\n" if self.collapsed_at else ""
        steps = count_of(self.steps, "step")
        trained = f"Trained {steps} on {self.photographs} {kind}, at {self.images_per_second:.1f} images/s."
        joined = f"Learnt further views from {self.photographs} {kind}, and left the ViT as it was."
        return (
            f"{trained if self.steps else joined}\n"
            f"Hardware: {self.trained_on}\n"
            f"Run:      {self.out}\n"
            f"Picture:  {self.out}/{'preview.png' if self.steps else 'lesions.png'}\n"
            f"Encoder:  {loader if Location(self.out).is_local else self.encoder}\n"
            f"Tracking: {tracking.shown_uri()}{opened_by}\n"
            f"{faults}{self._verdict()}retlab is for research, not for diagnosis."
        )

    def _verdict(self) -> str:
        if self.validation is None:
            return "Whether the encoder improved is unknown: `retlab evaluate` or --eval tells.\n"
        found = self.validation
        lost, rule = ", ".join(found["worse_on"]), "!" * 80
        headline = {
            "better": "The encoder got better.",
            "unclear": "The encoder did not clearly change.",
            "worse": f"{rule}\nTHE ENCODER GOT WORSE on {lost}.\n{rule}",
        }[found["verdict"]]
        lines = [f"Report:   {found['report']}", "", headline, found["answer"]]
        if len(scores := found.get("scores", {})) > 2:
            lines.append(f"Exported {found['exported']}, the best on validation of {len(scores) - 1} that were probed.")
        if found.get("beats_start") is False:
            lines.append("No checkpoint beats the start on validation.")
        if self.synthetic:
            lines.append("These images are synthetic, so this proves only the plumbing.")
        return "\n".join([*lines, f"Recommended: {self.recommended}\n"])


def pretrain(
    recipe: Sequence[PathLike] | PathLike | None = None,
    data: Sequence[PathLike] | PathLike = (),
    out: PathLike | None = None,
    *,
    eval: Sequence[PathLike] | PathLike = (),
    overrides: Overrides = None,
) -> PretrainResult:
    """Pre-train an encoder. The same call again resumes the run, or returns at once if it has finished."""
    sources, labelled, overrides = workspace.sources(data), workspace.sources(eval), parse_overrides(overrides)
    recipes = workspace.several(recipe or default_recipe(bool(sources)))
    request = RunRequest(recipes, overrides, sources + labelled, out)
    folder, settings = request.find_run()
    if not sources and settings.model.pretrained:
        raise UserError(f"The recipe '{recipes[0]}' needs photographs: add --data FOLDER, or try --recipe demo.")
    _refuse_to_lengthen(folder, settings)
    earlier = existing_record(folder, "run", {"settings": settings.decisive()})

    with Cluster(settings=settings.cluster) as cluster:
        session = None
        if earlier is None or not earlier.complete:
            require_shared(cluster, writes=[folder])
            from retlab.workflows.pretraining import PretrainingSession  # imports torch

            session = PretrainingSession(cluster, folder, settings, request.recipe_name)
        if not sources:
            sources = [_synthetic_photographs(cluster, settings, earlier)]
            if not labelled and recipes[0] in ("demo", "demo-views"):
                labelled = sources
        datasets, probed = open_sources(cluster, sources, labelled, settings, earlier)
        inputs = run_inputs(settings, datasets, probed) | weights_in_files([settings])
        existing_record(folder, "run", inputs)
        if session:
            session.choose_photographs(datasets, probed, earlier)
            summary = run_job(folder, "run", inputs, session.run, tracker=session.tracker, scratch=["candidates"])
        else:
            summary = run_job(folder, "run", inputs, lambda _: None)
    return PretrainResult(str(folder), **summary)


def _synthetic_photographs(cluster: Cluster, settings: PretrainSettings, earlier: Record | None) -> Location:
    """Their task is one that the start fails: the views find subtle lesions, and RetMAE alone where the disc is."""
    count, size = SUBTLE_DEMO if settings.views.join else DEMO
    task: SyntheticTask = "subtle" if settings.views.join else plain_demos_task(earlier)
    say(f"No --data: using {count} synthetic images. They say nothing of real eyes.")
    require_shared(cluster, writes=[workspace.cache_folder()])
    return cached_synthetic_photographs(workspace.cache_folder(), count, size, True, task)


def _refuse_to_lengthen(folder: Location, settings: PretrainSettings) -> None:
    """The rates follow a schedule over the whole run, so a finished one has no later steps."""
    record = read_record(folder)
    if record is None or record.kind != "run" or not record.complete:
        return
    changed = record.changes({"settings": settings.decisive()}).keys()
    if changed and changed <= {"settings.train.epochs", "settings.train.steps"}:
        raise UserError(
            f"{folder} has finished, and its length can't change: its learning rate has already run down.\n"
            f"To go on from it, add --set model.encoder={folder} and choose another --out. "
            "Another --out alone trains again from the start."
        )
