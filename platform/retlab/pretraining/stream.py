"""The stages of the training stream, as plain functions on columns: read and decode, augment, then objectives' own.

A row depends only on the seed, the epoch and the photograph, never on its batch or its worker.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retlab.config.settings import PretrainSettings
from retlab.data.augment import View, apply_views
from retlab.data.corpus import Corpus
from retlab.data.photographs import decode_stored
from retlab.data.read_plan import Indices, ReadPlan
from retlab.encoders.preprocessing import Preprocessing

Columns = dict[str, NDArray[Any]]
Stage = Callable[[Columns], Columns]  # from rows to further columns for them
SECOND = "second_"  # begins the names of the second augmentation's columns


@dataclass(frozen=True)
class Term:
    """An objective's place in one run. It holds nothing of torch's, since stages get it too."""

    name: str
    weight: float
    options: Mapping[str, Any]
    settings: PretrainSettings
    patch_size: int

    def generators(self, rows: Columns) -> list[np.random.Generator]:
        """For a stage's random draws: one for each row, and the same again when the run is resumed."""
        own, pairs = zlib.crc32(self.name.encode()), zip(rows["epoch"], rows["key"], strict=True)
        return [np.random.default_rng([self.settings.seed, epoch, key, own]) for epoch, key in pairs]


@dataclass(frozen=True)
class ViewStages:
    """The stages that every run has."""

    settings: PretrainSettings
    patch_size: int
    second_image: bool = False  # whether each photograph is augmented twice
    has_further_stages: bool = False  # which need the augmented image, so that it can't be left to the device

    def decode(self, corpus: Corpus, epochs: Indices, photographs: Indices) -> Columns:
        square = Preprocessing(self.settings.model.image_size * self.settings.train.oversampling)
        return {
            "photograph": photographs,
            "epoch": epochs,
            "key": np.array(corpus.seeds(photographs)),
            "image": np.stack([square.pixels(decode_stored(jpeg, square.size)) for jpeg in corpus.read(photographs)]),
        }

    def augment(self, rows: Columns) -> Columns:
        """Also draws `shuffled`, the patches in random order. The first ones are visible."""
        pairs = zip(rows["epoch"], rows["key"], strict=True)
        generators = [np.random.default_rng([self.settings.seed, epoch, key]) for epoch, key in pairs]
        columns = self._draw(rows["image"], generators)
        if self.second_image:
            columns |= {SECOND + name: column for name, column in self._draw(rows["image"], generators).items()}
        return rows | columns

    def _draw(self, photographs: NDArray[np.uint8], generators: list[np.random.Generator]) -> Columns:
        """One augmentation of each photograph: as `image`, or as the numbers of a `view` that the device applies."""
        train, patches = self.settings.train, (self.settings.model.image_size // self.patch_size) ** 2
        views = [View.draw(random, self.settings.augment) for random in generators]
        shuffled = np.stack([random.permutation(patches) for random in generators])
        if train.views_on_device and not self.has_further_stages:
            return {"view": np.stack([view.as_numbers() for view in views]), "shuffled": shuffled}
        return {"image": apply_views(photographs, views, train.oversampling), "shuffled": shuffled}


def stream_without_ray(
    stages: ViewStages, own: Mapping[str, Stage], corpus: Corpus, plan: ReadPlan, steps: range
) -> Iterator[Columns]:
    """A lone worker's passes of these steps. On a thread of their own they would stall torch's, which costs more."""
    train = stages.settings.train
    size = train.batch_size // train.accumulation
    for first in range(steps.start * train.batch_size, steps.stop * train.batch_size, size):
        rows = stages.augment(stages.decode(corpus, *plan.share(np.arange(first, first + size), 0, 1)))
        for stage in own.values():
            rows = rows | stage(rows)
        yield rows
