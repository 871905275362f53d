"""The rows for work on photographs: token scores, augmentation and `prepare`."""

from __future__ import annotations

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from retlab.benchmarks.baselines import kornia_augmentation, kornia_token_scores, pillow_reduce
from retlab.benchmarks.commands import run_retlab
from retlab.benchmarks.inputs import Setup, camera_files
from retlab.benchmarks.timing import Speedup, in_turns, relative_difference, seconds_of, threads
from retlab.cluster.local_ray import local_capacity
from retlab.config.common import PrepareSettings
from retlab.data.corpus import Corpus
from retlab.encoders.fast_cpu import keeping_freed_memory
from retlab.frequency.scores import token_scores
from retlab.pretraining.start import patch_size_of, starting_encoder
from retlab.pretraining.stream import Stages

BATCH, PLAIN_FILES = 32, 100


class StreamBatch:
    """One batch of the training stream. Each method repeats one stage's work on it."""

    def __init__(self, setup: Setup) -> None:
        self.settings, self.corpus = setup.settings(), Corpus.of(setup.datasets)
        self.stages = Stages(self.settings, patch_size_of(starting_encoder(self.settings)))
        self.rows = np.arange(BATCH) % len(self.corpus)
        self.decoded = self.decode()
        self.scoring = (self.augment()["image"], self.stages.patch_size, self.settings.frequency)

    def decode(self) -> Any:
        return self.stages.read(self.corpus, np.zeros_like(self.rows), self.rows)

    def augment(self) -> Any:
        return self.stages.augment(self.decoded)

    def score(self) -> Any:
        return token_scores(*self.scoring)


def _rates_on_one_core(*works: Any) -> list[float]:
    """Images a second, as in a Ray Data task. Freed memory is kept, or page faults would halve the baselines' speed."""
    with threads(1), keeping_freed_memory(torch.device("cpu")):
        return [BATCH / seconds for seconds in in_turns(*works, rounds=15)]


def scores_row(setup: Setup) -> Speedup:
    batch = StreamBatch(setup)
    ours, theirs = _rates_on_one_core(batch.score, lambda: kornia_token_scores(*batch.scoring))
    difference = relative_difference(batch.score(), kornia_token_scores(*batch.scoring))
    return Speedup("Token scores, on one core", "kornia's blurs and a complex FFT", ours, theirs, "images", difference)


def augment_row(setup: Setup) -> Speedup:
    batch = StreamBatch(setup)
    stock = kornia_augmentation(batch.settings.model.image_size, batch.settings.augment)
    ours, theirs = _rates_on_one_core(batch.augment, lambda: stock(batch.decoded["image"]))
    return Speedup("Augmentation, on one core", "kornia's AugmentationSequential", ours, theirs, "images")


def stream_row(setup: Setup) -> str:
    """How many cores feed a GPU."""
    batch = StreamBatch(setup)
    decode, augment, score = _rates_on_one_core(batch.decode, batch.augment, batch.score)
    together = 1 / (1 / decode + 1 / augment + 1 / score)
    return (
        f"Images a second on one core: decode {decode:.0f}, augment {augment:.0f}, score {score:.0f}, "
        f"together {together:.0f}\n  Cores for each 1,000 images/s that a GPU takes: "
        f"{1000 / together:.1f}, or {1000 / decode:.1f} with train.views_on_device"
    )


def prepare_row(setup: Setup) -> Speedup:
    """retlab's time is the whole command's, with its start and its audit."""
    cores, side = local_capacity().cores, PrepareSettings().long_side
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(cores) as pool:  # Pillow releases the GIL
        home = Path(scratch)
        files = camera_files(setup.sources, home, setup.sizes.camera_files)
        sample = files[:PLAIN_FILES]

        def plainly() -> None:
            list(pool.map(lambda file: pillow_reduce(file, home / f"plain-{file.name}", side), sample))

        plain_seconds = seconds_of(plainly)
        seconds = run_retlab(home, "prepare", home / "photos", "--out", home / "dataset").seconds
        plain_seconds += seconds_of(plainly)
        kilobytes = np.mean([file.stat().st_size for file in sample]) / 1000
    title = f"prepare, {len(files)} files of {kilobytes:.0f} kB, on {cores} cores"
    ours, theirs = len(files) / seconds, 2 * len(sample) / plain_seconds
    return Speedup(title, "Pillow's full decode, resize and save", ours, theirs, "images")
