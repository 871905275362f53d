"""The rows for the default `fit`, and for `embed` and `predict` with the joined views that it makes."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

from retlab.benchmarks.commands import run_retlab
from retlab.benchmarks.inputs import Setup, stored_files
from retlab.benchmarks.timing import Speedup, in_turns, threads
from retlab.cluster.local_ray import local_capacity
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.encoders.encoder import Encoder
from retlab.encoders.loading import load_encoder
from retlab.errors import UserError

BASELINE = "one plain float32 reading of the views"


def fit_rows(setup: Setup) -> str:
    """Each is the whole command, with its start and an empty cache."""
    dataset, sizes = setup.datasets[0], setup.sizes
    if not dataset.tasks:
        raise UserError(f"{dataset.name} has no labels to fit a model to.")
    settings = [f"--set=views.encoder={sizes.encoder}", f"--set=views.network.steps={sizes.lesion_steps}"]
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        model, photos = home / "study/model", home / "photos"
        photos.mkdir()
        count = len(stored_files(dataset, photos))
        commands: dict[str, list[object]] = {
            "fit": ["--data", dataset.folder, "--task", next(iter(dataset.tasks)), "--out", model.parent, *settings],
            "embed": ["--encoder", model / "encoder", "--data", dataset.folder, "--out", home / "features.parquet"],
            "predict": [model, photos, "--out", home / "predictions.csv"],
        }
        rows = []
        for name, arguments in commands.items():
            shutil.rmtree(home / "cache", ignore_errors=True)
            seconds = run_retlab(home, name, *arguments).seconds
            plain_rate = _plain_rate(load_encoder(model / "encoder"), dataset, setup)
            title = f"{name}, with the joined views, {count} photographs: {seconds:.0f} s"
            rows.append(Speedup(title, BASELINE, count / seconds, plain_rate, "images"))
    return "\n".join(map(str, rows))


def _plain_rate(encoder: Encoder, dataset: Dataset, setup: Setup) -> float:
    """Of the bare network, on images that are ready."""
    network = encoder.model.to(setup.device)
    rows = np.arange(min(len(dataset.manifest), setup.sizes.large_batch))
    images = encoder.normalise(torch.tensor(encoder.stored_pixels(Corpus.of([dataset]), rows), device=setup.device))
    with threads(local_capacity().cores), torch.inference_mode():
        (seconds,) = in_turns(lambda: network(images), rounds=2)
    return len(images) / seconds
