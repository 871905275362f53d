"""The work on photographs: token scores, augmentation, `prepare` and `embed`."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch

from retlab.benchmarks.baselines import kornia_augmentation, kornia_token_scores, loader, pillow_reduce
from retlab.benchmarks.commands import run_command
from retlab.benchmarks.inputs import camera_files, stored_files
from retlab.benchmarks.rows import Speedup, has_bfloat16, in_turns, own_device, seconds_of, threads
from retlab.cluster.local_ray import environment, local_capacity
from retlab.cluster.resources import DATA_TASKS_PER_GPU
from retlab.commands.embed import embed
from retlab.config.common import PrepareSettings
from retlab.config.settings import PretrainSettings
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.encoders.encoder import BATCH_SIZES
from retlab.encoders.fast_cpu import keeping_freed_memory
from retlab.encoders.loading import load_encoder
from retlab.encoders.precision import choose_dtype
from retlab.frequency.scores import token_scores, top_tokens
from retlab.io.storage import Location
from retlab.pretraining.start import patch_size_of, starting_encoder
from retlab.pretraining.stream import ViewStages

BATCH, CPU = 32, torch.device("cpu")
PREPARED_FILES, PLAIN_FILES = 4000, 100


class StreamStages:
    """One batch at each stage of the training stream, timed on one thread, as in a Ray Data task.

    Freed memory is kept, or page faults would more than halve the baselines' speed.
    """

    def __init__(self, settings: PretrainSettings, dataset: Dataset) -> None:
        self.settings, self.corpus = settings, Corpus.of([dataset])
        self.stages = ViewStages(settings, patch_size_of(starting_encoder(settings)))
        self.rows = np.arange(BATCH) % len(self.corpus)
        self.decoded = self._decode()
        self.augmented = self.stages.augment(self.decoded)

    def scores_row(self) -> Speedup:
        arguments = self.augmented["image"], self.stages.patch_size, self.settings.frequency
        with threads(1), keeping_freed_memory(CPU):
            ours, theirs = in_turns(
                lambda: token_scores(*arguments), lambda: kornia_token_scores(*arguments), rounds=15
            )
        difference = np.abs(token_scores(*arguments) - kornia_token_scores(*arguments).numpy()).max()
        baseline, notes = "kornia's blurs and a complex FFT", [f"The scores differ by at most {difference:.1e}"]
        return Speedup("Token scores, on one core", baseline, BATCH / ours, BATCH / theirs, "images", 8, notes)

    def augmentation_row(self) -> Speedup:
        stock = kornia_augmentation(self.settings.model.image_size, self.settings.augment)
        with threads(1), keeping_freed_memory(CPU):
            ours, theirs = in_turns(self._augment, lambda: stock(self.decoded["image"]), rounds=15)
        baseline = "kornia's AugmentationSequential"
        return Speedup("Augmentation, on one core", baseline, BATCH / ours, BATCH / theirs, "images", 3)

    def cores_needed(self) -> str:
        with threads(1):
            seconds = in_turns(self._decode, self._augment, self._score, rounds=15)
        decode, augment, score = (BATCH / one for one in seconds)
        return (
            f"Images a second on one core: decode {decode:.0f}, augment {augment:.0f}, score {score:.0f}, "
            f"together {BATCH / sum(seconds):.0f}\n  Cores for each 1,000 images/s that a GPU takes: "
            f"{1000 * sum(seconds) / BATCH:.1f}, or {1000 / decode:.1f} with train.views_on_device"
        )

    def _decode(self) -> Any:
        return self.stages.decode(self.corpus, 0 * self.rows, self.rows)

    def _score(self) -> Any:
        scores = token_scores(self.augmented["image"], self.stages.patch_size, self.settings.frequency)
        return top_tokens(scores, self.settings.frequency.ratio)

    def _augment(self) -> Any:
        return self.stages.augment(self.decoded)


def prepare_row(sources: Sequence[Location], count: int = PREPARED_FILES) -> Speedup:
    """retlab's time is the whole command's, with Python's and Ray's start."""
    cores, side = local_capacity().cores, PrepareSettings().long_side
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(cores) as pool:  # Pillow releases the GIL
        home = Path(scratch)
        files = camera_files(sources, home, count)
        some = files[:PLAIN_FILES]

        def plainly() -> None:
            list(pool.map(lambda file: pillow_reduce(file, home / f"plain-{file.name}", side), some))

        theirs = seconds_of(plainly)
        ours = run_command(home, "prepare", home / "photos", "--out", home / "dataset").seconds
        theirs += seconds_of(plainly)
        kilobytes = np.mean([file.stat().st_size for file in some]) / 1000
    title = f"prepare, {count} files of {kilobytes:.0f} kB, on {cores} cores, with its audit"
    return Speedup(title, "Pillow's full decode, resize and save", count / ours, 2 * len(some) / theirs, "images", 6)


def embed_row(name: str, dataset: Dataset) -> Speedup:
    """With published weights, on which the precision's effect depends. Each of retlab's turns has an empty cache."""
    device, encoder, found = own_device(), load_encoder(name), {}
    model, fit = load_encoder(name).model.to(device), encoder.preprocessing
    pad = timm.data.create_transform(fit.size, interpolation="bicubic", crop_pct=1, crop_mode="border")
    with tempfile.TemporaryDirectory() as scratch, threads(local_capacity().cores):
        files = stored_files(dataset, Path(scratch))
        batches = loader(
            files, pad, BATCH_SIZES[device.type], device, DATA_TASKS_PER_GPU if device.type == "cuda" else 1
        )

        @torch.inference_mode()
        def plainly() -> None:
            torch.cat([model(images.to(device)).cpu() for images in batches])

        def with_retlab() -> None:
            with tempfile.TemporaryDirectory() as home, environment({"RETLAB_HOME": home}):
                file = Location.of(embed(encoder, dataset.folder, f"{home}/features.parquet").out)
                found["features"] = torch.tensor(file.read_table(["features"])["features"].to_pylist()[:BATCH])

        seconds = [seconds_of(work) for work in (plainly, with_retlab, with_retlab, plainly)]
        with torch.inference_mode():
            pixels = encoder.stored_pixels(Corpus.of([dataset]), np.arange(len(found["features"])))
            exact = model(encoder.normalise(torch.tensor(pixels, device=device))).cpu()
    cosine = torch.cosine_similarity(exact, found["features"]).min()
    precision = str(choose_dtype("auto", device)).removeprefix("torch.")
    ours, theirs = 2 * len(files) / (seconds[1] + seconds[2]), 2 * len(files) / (seconds[0] + seconds[3])
    title, notes = f"embed, {name}, {precision} on {device.type}", [f"Least cosine to float32: {cosine:.6f}"]
    return Speedup(
        title, "a timm float32 loop with a DataLoader", ours, theirs, "images", 3.5 if has_bfloat16() else 1.8, notes
    )
