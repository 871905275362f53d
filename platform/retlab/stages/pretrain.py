"""`retlab pretrain`: check the request, gather the data, and hand over to a training session."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from retlab import tracking, workspace
from retlab.config.loading import Overrides, load_recipe
from retlab.config.settings import PretrainSettings
from retlab.data.dataset import Dataset
from retlab.data.selection import Selection, select_for_pretraining
from retlab.data.synthetic import cached_synthetic_photographs
from retlab.errors import UserError
from retlab.records import claim, existing_record, fingerprint
from retlab.reports.terminal import say
from retlab.stages.cluster import Cluster
from retlab.stages.prepare import open_data
from retlab.storage import Location, PathLike

DEMO_IMAGES, DEMO_IMAGE_SIZE = 512, 128


@dataclass(frozen=True)
class PretrainResult:
    """`summary.json` holds the same, apart from `out`."""

    out: str
    steps: int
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

    @property
    def encoder(self) -> str:
        return f"{self.out}/encoder"

    def __str__(self) -> str:
        kind = "synthetic images" if self.synthetic else "photographs"
        with_timm = f'timm.create_model("local-dir:{self.encoder}", pretrained=True)'
        opened_by = ", which `retlab ui` opens" if tracking.is_on_this_machine() else ""
        return (
            f"Trained {self.steps} steps on {self.photographs} {kind}, at {self.images_per_second:.1f} images/s.\n"
            f"Run:      {self.out}\n"
            f"Picture:  {self.out}/preview.png\n"
            f"Encoder:  {with_timm if Location(self.out).is_local else self.encoder}\n"
            f"Tracking: {tracking.shown_uri()}{opened_by}\n"
            "retlab is for research, not for diagnosis."
        )


def pretrain(
    recipe: PathLike | None = None,
    data: Sequence[PathLike] | PathLike = (),
    out: PathLike | None = None,
    *,
    overrides: Overrides = None,
) -> PretrainResult:
    """Pre-train an encoder. The same call again resumes the run, or returns at once if it has finished."""
    sources = workspace.sources(data)
    recipe = recipe or ("small" if sources else "demo")
    settings = load_recipe(recipe, overrides)
    if not sources and settings.model.pretrained:
        raise UserError(f"The recipe '{recipe}' needs photographs: add --data FOLDER, or try --recipe demo.")
    inputs = {"settings": settings.decisive()}
    default_name = f"{Path(str(recipe)).stem}-{fingerprint([inputs, [str(source) for source in sources]])[:6]}"
    folder = workspace.output(out, outside=sources) if out else workspace.runs_folder() / default_name
    earlier = existing_record(folder, "run", inputs)

    with Cluster() as cluster:
        session = None
        if earlier is None or not earlier.complete:
            from retlab.stages.pretraining_session import PretrainingSession  # imports torch

            session = PretrainingSession(cluster, folder, settings)
        synthetic = not sources
        if synthetic:
            say(f"No --data: using {DEMO_IMAGES} synthetic fundus-like images.")
            sources = [cached_synthetic_photographs(workspace.cache_folder(), DEMO_IMAGES, DEMO_IMAGE_SIZE)]
        datasets = [open_data(cluster, source, settings.prepare) for source in sources]
        inputs["data"] = {
            "photographs": sum(len(dataset.manifest) for dataset in datasets),
            "fingerprint": fingerprint([dataset.fingerprint for dataset in datasets]),
        }
        existing_record(folder, "run", inputs)
        if session is None:
            say("This run has already finished.")
        else:
            selection = _select(datasets, settings)
            session.run(claim(folder, "run", inputs), datasets, selection)

    return PretrainResult(str(folder), **(folder / "summary.json").read_json())


def _select(datasets: list[Dataset], settings: PretrainSettings) -> Selection:
    selection = select_for_pretraining(datasets, settings.train.use_held_out)
    count = len(selection.corpus)
    if left_out := ", ".join(f"{number} {reason}" for reason, number in selection.left_out.items() if number):
        say(f"Training on {count} photographs. Left out: {left_out}.")
    if count < settings.train.batch_size:
        smaller = f", or --set train.batch_size={count} or less" if count > 1 else ""
        raise UserError(
            f"There are {count} photographs to train on, fewer than one batch of {settings.train.batch_size}. "
            f"Add data{smaller}."
        )
    return selection
