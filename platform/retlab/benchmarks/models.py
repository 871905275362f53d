"""The rows for the commands that read photographs with an encoder: `embed`, `fit` and `predict`."""

from __future__ import annotations

import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

from retlab.benchmarks.commands import run_retlab
from retlab.benchmarks.inputs import Setup, stored_files
from retlab.benchmarks.timing import Speedup, in_turns, relative_difference, threads
from retlab.cluster.local_ray import local_capacity
from retlab.data.corpus import Corpus
from retlab.encoders.encoder import Encoder
from retlab.encoders.loading import load_encoder
from retlab.encoders.precision import choose_dtype
from retlab.errors import UserError
from retlab.io.storage import Location


class BareNetwork:
    """The baseline: an encoder's float32 forward pass, on a batch of images that are ready."""

    def __init__(self, encoder: Encoder, setup: Setup, batch: int) -> None:
        corpus = Corpus.of(setup.datasets[:1])
        pixels = encoder.stored_pixels(corpus, np.arange(min(len(corpus), batch)))
        self.network = encoder.model.to(setup.device)
        self.images = encoder.normalise(torch.tensor(pixels, device=setup.device))

    def features(self) -> torch.Tensor:
        with torch.inference_mode():
            return torch.as_tensor(self.network(self.images)).cpu()

    def images_per_second(self) -> float:
        with threads(local_capacity().cores):
            (seconds,) = in_turns(self.features, rounds=3)
        return len(self.images) / seconds


def embed_row(setup: Setup) -> Speedup:
    """The whole command, with its start and an empty cache. The published weights decide the precision's effect."""
    name, device, dataset = setup.sizes.encoder, setup.device, setup.datasets[0]
    bare, count = BareNetwork(load_encoder(name), setup, setup.sizes.batch), len(dataset.manifest)
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        rate_before = bare.images_per_second()
        cost = run_retlab(home, "embed", "--encoder", name, "--data", dataset.folder, "--out", home / "out.parquet")
        bare_rate = statistics.harmonic_mean([rate_before, bare.images_per_second()])
        table = Location.of(home / "out.parquet").read_table(["features"])
    difference = relative_difference(table["features"][: len(bare.images)].to_pylist(), bare.features())
    dtype = choose_dtype(table.schema.metadata[b"retlab.precision"].decode(), device)
    title = f"embed, {name}, {count} photographs, {dtype} on {device.type}"
    return Speedup(title, "timm's float32 forward pass", count / cost.seconds, bare_rate, "images", difference)


def fit_rows(setup: Setup) -> str:
    """The default `fit`, then its model. Each is the whole command, with its start and an empty cache."""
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
            bare_rate = BareNetwork(load_encoder(model / "encoder"), setup, sizes.large_batch).images_per_second()
            title = f"{name}, with the joined views, {count} photographs: {seconds:.0f} s"
            rows.append(Speedup(title, "one plain float32 reading of the views", count / seconds, bare_rate, "images"))
    return "\n".join(map(str, rows))
