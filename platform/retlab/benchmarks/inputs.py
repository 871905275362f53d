"""What the benchmarks read: the user's photographs, or synthetic ones."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from retlab.cluster.connection import Cluster
from retlab.config.common import PrepareSettings
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.photographs import find_photographs
from retlab.data.synthetic import cached_synthetic_photographs, synthetic_eye
from retlab.errors import UserError
from retlab.io import workspace
from retlab.io.storage import Location
from retlab.workflows.datasets import open_data

CAMERA_SIZE, CAMERA_EYES = (4288, 2848), 32


def prepared(sources: Sequence[Location], count: int) -> list[Dataset]:
    settings = PrepareSettings()
    sources = sources or [cached_synthetic_photographs(workspace.cache_folder(), count, settings.long_side)]
    with Cluster() as cluster:
        return [open_data(cluster, source, settings) for source in sources]


def stored_files(dataset: Dataset, folder: Path) -> list[Path]:
    """The dataset's own JPEGs as files, in its order, so that a baseline decodes the same bytes."""
    corpus = Corpus.of([dataset])
    files = [folder / f"{row}.jpg" for row in range(len(corpus))]
    for row, file in enumerate(files):
        file.write_bytes(corpus.read(np.array([row]))[0])
    return files


def camera_files(sources: Sequence[Location], folder: Path, count: int) -> list[Path]:
    """Links to a few camera-size JPEGs, in two class folders so that the audit has labels to check."""
    originals = [source / entry.path for source in sources for entry in find_photographs(source, source.files())]
    if sources and not originals:
        raise UserError("Timing `prepare` needs the camera's own files as --data, not a prepared dataset.")
    originals = originals or [_synthetic_camera_file(folder / f"{seed}.jpg", seed) for seed in range(CAMERA_EYES)]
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
