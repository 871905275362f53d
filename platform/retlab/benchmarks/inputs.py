"""What the benchmarks work on: the user's photographs or synthetic ones, and how many."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from retlab.cluster.connection import Cluster
from retlab.config.common import PrepareSettings
from retlab.config.lesion_network import NetworkSettings
from retlab.config.loading import Overrides, load_recipe, resolve
from retlab.config.settings import PretrainSettings
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.photographs import find_photographs
from retlab.data.synthetic import cached_synthetic_photographs, synthetic_eye
from retlab.io import workspace
from retlab.io.storage import Location, PathLike
from retlab.pretraining.monitor import WARM_UP_STEPS
from retlab.workflows.datasets import open_data

CAMERA_SIZE, CAMERA_EYES = (4288, 2848), 32


@dataclass(frozen=True)
class Sizes:
    """How much work each row does."""

    images: int = 256  # synthetic ones, without --data
    batch: int = 32
    large_batch: int = 16  # of the step that is timed alone, and of the paper's ViT-B
    encoder: str = "dinov2-small"
    camera_files: int = 4000
    draws: int = 10_000
    critic_batch: int = 768
    lesion_steps: int = NetworkSettings().steps
    scale: tuple[int, int, int] = (500, 5_000, 50_000)  # the first gives each job's start-up


SIZES = {"cpu": Sizes(), "cuda": Sizes(images=2048, batch=256, large_batch=64)}


@dataclass(frozen=True)
class Setup:
    """The arguments of `retlab benchmark`, and what the rows make from them."""

    recipe: PathLike
    sources: Sequence[Location]
    steps: int
    overrides: Overrides

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    @property
    def sizes(self) -> Sizes:
        return SIZES[self.device.type]

    @functools.cached_property
    def datasets(self) -> list[Dataset]:
        settings, count = PrepareSettings(), max(self.sizes.images, self.settings().train.batch_size)
        sources = self.sources or [cached_synthetic_photographs(workspace.cache_folder(), count, settings.long_side)]
        with Cluster() as cluster:
            return [open_data(cluster, source, settings) for source in sources]

    def settings(self, recipe: PathLike | None = None, batch_size: int | None = None) -> PretrainSettings:
        """A recipe with random weights, in which every timed step is a full one: nothing is frozen or yet to start."""
        length, batch_size = self.steps + WARM_UP_STEPS, batch_size or self.sizes.batch
        train = {"workers": 1, "batch_size": batch_size, "steps": length, "checkpoint_every": length}
        changes = {"model.pretrained": False, "loss.hmi_start": 0, "optimizer.freeze_encoder": 0, "train": train}
        return resolve(PretrainSettings, self.overrides, load_recipe(recipe or self.recipe, changes).model_dump())


def stored_files(dataset: Dataset, folder: Path) -> list[Path]:
    """The dataset's own JPEGs as files, in its order, so that a baseline decodes the same bytes."""
    corpus = Corpus.of([dataset])
    files = [folder / f"{row}.jpg" for row in range(len(corpus))]
    for row, file in enumerate(files):
        file.write_bytes(corpus.read(np.array([row]))[0])
    return files


def camera_files(sources: Sequence[Location], folder: Path, count: int) -> list[Path]:
    """Links to the sources' files or to a few camera-size JPEGs, in two class folders for the audit to check."""
    originals = [source / entry.path for source in sources for entry in find_photographs(source, source.files())]
    if not originals:  # there is no --data, or it is a prepared dataset
        originals = [_synthetic_camera_file(folder / f"{seed}.jpg", seed) for seed in range(min(count, CAMERA_EYES))]
    files = [folder / f"photos/{'ab'[number % len(originals) % 2]}/{number}.jpg" for number in range(count)]
    for original, file in zip(itertools.cycle(originals), files, strict=False):
        file.parent.mkdir(parents=True, exist_ok=True)
        if original.is_local:
            file.symlink_to(original.uri)
        else:
            original.copy_to(Location.of(file))
    return files


def _synthetic_camera_file(file: Path, seed: int) -> Location:
    width, height = CAMERA_SIZE
    frame = Image.new("RGB", CAMERA_SIZE)
    frame.paste(synthetic_eye(seed, height // 4, seed % 7).image.resize((height, height)), ((width - height) // 2, 0))
    frame.save(file, quality=90)
    return Location.of(file)
